"""Find the training and validation files of a corpus, and read their text or records in chunks."""

import io
import logging
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import oarlock
from oarlock.tasks.file_tree import SPLIT_NAMES, entries, find_split, walk
from oarlock.tasks.text import records
from oarlock.tasks.text.decoding import HEAD_BYTES, decode, encodings_for, tidy
from oarlock.tasks.text.records import Records

_log = logging.getLogger(__name__)
_OF_IDS = (".npy", ".bin")
_SHARD = re.compile(r"(\w+)-\d+-of-\d+[\w.-]*")
_IF_TEXT = "if one is text, save it as UTF-8, or name its encoding, as in --set encoding=utf-16-le"
PIECE = 1 << 24
"""A larger file is read in pieces of about this many bytes."""


class Passage(NamedTuple):
    """The text of one file, or of one record."""

    text: Any
    """A string, or an array of token ids."""
    is_document: bool
    """Whether a separator follows it. Plain text runs on into the next file."""


class Unfinished(Passage):
    """A chunk of a large file, which the next passage continues."""


def read_splits(
    path: Path, encoding: str | None = None, field: str | None = None
) -> dict[str, Iterator[Passage]]:
    """Return the passages for "train", and for "val" if it has files. Files are read lazily."""
    return {split: corpus.passages() for split, corpus in corpora(path, encoding, field).items()}


def corpora(
    path: Path, encoding: str | None, field: str | None, are_records: bool = False
) -> dict[str, "Corpus"]:
    """Find the "train" files, and any "val" files. With `are_records`, other kinds of file are left out."""
    if not path.exists():
        raise oarlock.BadInput(f"{path} does not exist; give --data-dir a text file or a folder of them")
    train, val = (_find(path, split) if path.is_dir() else None for split in ("train", "val"))
    if train and (unused := [path / e.name for e in entries(path) if path / e.name not in (train, val)]):
        _log.warning("training on %s, and leaving out %s", train, _some(unused))
    roots = {"train": train or path} | ({"val": val} if val else {})
    files = {split: list(map(Path, walk(root))) if root.is_dir() else [root] for split, root in roots.items()}
    if val:
        files["train"] = [file for file in files["train"] if not file.is_relative_to(val)]
    if not (train or val) and path.is_dir():
        files = _by_shards(path, files["train"]) or files
        roots = dict.fromkeys(files, path)
    if val and not files["train"]:
        raise oarlock.BadInput(f"{path} has {val.name}, and nothing to train on; put a train file beside it")
    if are_records:
        files = {split: _only_records(roots[split], listed) for split, listed in files.items()}
    else:
        files = {
            split: _without_metadata(listed, encoding, field or "text") for split, listed in files.items()
        }
    documents = any(_has_records(file) for listed in files.values() for file in listed)
    if field is not None and not documents:
        raise oarlock.BadInput(
            f"field={field} has no use, as {path} has no JSON or CSV records with it; drop it"
        )
    field = (field or "text") if documents else None
    return {split: Corpus(root, files[split], encoding, field) for split, root in roots.items()}


def other_corpus(
    path: Path, split: str, encoding: str | None, field: str | None, are_records: bool = False
) -> "Corpus | None":
    """The file or folder in `path` that is named for a split such as "test"."""
    if not (path.is_dir() and _find(path, "train") and (root := _find(path, split))):
        return None  # without a train file, training has read every file
    return corpora(root, encoding, field, are_records)["train"]


def _find(path: Path, split: str) -> Path | None:
    for kinds in (("", ".txt", *records.JSON_LINES), (*records.SUFFIXES, *_OF_IDS)):
        suffixes = [kind + packed for kind in kinds for packed in ("", *records.COMPRESSED)]
        if found := find_split(path, split, kinds) or find_split(path, split, suffixes):
            return found
    return None


def _by_shards(root: Path, files: list[Path]) -> dict[str, list[Path]] | None:
    """Sort files with the hub's shard names, such as train-00000-of-00002.parquet, into splits."""
    shards = {file: found[1].lower() for file in files if (found := _SHARD.fullmatch(file.name))}
    splits = {
        split: [file for file in shards if shards[file] in names] for split, names in SPLIT_NAMES.items()
    }
    if not splits["train"]:
        return None
    if unused := [
        file for file in files if not any(shards.get(file) in names for names in SPLIT_NAMES.values())
    ]:
        _log.warning("training on the train shards in %s, and leaving out %s", root, _some(unused))
    return {split: listed for split, listed in splits.items() if listed}


def _has_records(file: Path) -> bool:
    return records.kind_of(file) in records.SUFFIXES


def _only_records(root: Path, files: list[Path]) -> list[Path]:
    if not (kept := list(filter(_has_records, files))):
        raise oarlock.BadInput(
            f"{root} has no .jsonl, .json, .csv or .parquet file; give --data-dir one, under such a name"
        )
    if len(kept) < len(files):
        _log.warning(
            "left out %s: not a file of records", _some([each for each in files if not _has_records(each)])
        )
    return kept


def _without_metadata(files: list[Path], encoding: str | None, field: str) -> list[Path]:
    """Leave out the JSON and CSV files whose first record has no text, unless there is nothing else to read."""
    reasons: dict[Path, oarlock.BadInput] = {}
    for file in files:
        if _has_records(file) and records.kind_of(file) not in (*records.JSON_LINES, ".parquet"):
            try:
                next(Corpus(file, [file], encoding, field).passages())
            except oarlock.BadInput as error:
                reasons[file] = error
    if not reasons or len(reasons) == len(files):
        return files
    _log.warning("left out %s: %s", _some(list(reasons)), next(iter(reasons.values())))
    return [file for file in files if file not in reasons]


class Corpus:
    """The files of one split. With a `field`, each record and each file is a document."""

    def __init__(self, root: Path, files: list[Path], encoding: str | None, field: str | None) -> None:
        self.root, self._files, self._encoding, self._field = root, files, encoding, field
        self._done = 0
        self._raw: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_raw": None}

    def identity(self) -> list[Any]:
        """JSON that changes when a file does, without reading all of it."""
        found: list[Any] = [self._encoding, self._field]
        for file in filter(Path.is_file, self._files):
            with _reading(file), file.open("rb") as stream:
                stat = file.stat()
                # The first bytes tell apart two versions that were written within one tick of the clock.
                found.append(
                    [
                        str(file.absolute()),
                        stat.st_size,
                        stat.st_mtime_ns,
                        stat.st_ctime_ns,
                        zlib.crc32(stream.read(HEAD_BYTES)),
                    ]
                )
        return found

    @cached_property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self._files if file.is_file())

    @property
    def position(self) -> int:
        """The bytes of `size` that have been read."""
        return self._done + (self._raw.tell() if self._raw and not self._raw.closed else 0)

    def _in_turn(self) -> Iterator[Path]:
        self._done = 0
        for file in self._files:
            yield file
            self._done += file.stat().st_size if file.is_file() else 0

    @contextmanager
    def _open(self, file: Path) -> Iterator[Any]:
        with _reading(file), file.open("rb") as raw:
            self._raw = raw
            if (suffix := file.suffix.lower()) not in records.COMPRESSED:
                yield raw
                return
            import pyarrow

            method = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}[suffix]
            yield io.BufferedReader(pyarrow.input_stream(raw, compression=method))

    def _encodings(self, file: Path) -> list[str]:
        """Return a file's encodings, or none for a binary file that may be left out."""
        encodings = []
        # A pipe could not give every rank the same text.
        if file.is_file() or not file.exists():
            with self._open(file) as stream:
                encodings = encodings_for(stream.read(HEAD_BYTES), self._encoding)
        if not encodings and (file == self.root or records.kind_of(file) == ".txt" or _has_records(file)):
            raise oarlock.BadInput(
                f"{file} is not plain text; unpack it or save it as UTF-8, or name its encoding, "
                "as in --set encoding=utf-16-le"
            )
        return encodings

    def records(self) -> Records:
        """Yield the records of all files, each with its file and line."""
        empty = True
        for file in self._in_turn():
            for record in self._records_of(file):
                empty = False
                yield record
        if empty:
            raise oarlock.BadInput(
                f"{self.root} holds no records; give --data-dir a file with one on each line"
            )

    def _records_of(self, file: Path) -> Records:
        is_parquet = records.kind_of(file) == ".parquet"
        encodings = [] if is_parquet else self._encodings(file)
        with self._open(file) as stream:
            if is_parquet:
                found = records.of_parquet(file, stream if stream is self._raw else io.BytesIO(stream.read()))
            else:
                found = records.of_lines(file, _lines(stream, encodings, file))
            yield from ((record, f"{file}, {where}") for record, where in found)

    def passages(self, vocabulary: int = 256, as_documents: bool = False) -> Iterator[Passage]:
        """Yield the text or ids of all files. A file's text ends in a newline. `vocabulary` bounds the ids."""
        empty, binary = True, []
        has_only_ids = all(file.suffix.lower() in _OF_IDS for file in self._files)
        for file in self._in_turn():
            if has_only_ids:
                found = _ids_in(file, vocabulary)
            elif self._field is not None and _has_records(file):
                found = _documents(self._records_of(file), self._field, vocabulary)
            elif encodings := self._encodings(file):
                found = self._pieces(file, encodings, as_documents or self._field is not None)
            else:
                binary.append(file)
                continue
            for passage in found:
                empty = False
                yield passage
        if empty:
            others = f", only binary files ({_some(binary)})" if binary else ""
            advice = f"; {_IF_TEXT}" if binary else ""
            raise oarlock.BadInput(
                f"{self.root} holds no text{others}; give --data-dir plain text files{advice}"
            )
        if binary:
            _log.warning("left out files that are not plain text: %s; %s", _some(binary), _IF_TEXT)

    def _pieces(self, file: Path, encodings: list[str], is_document: bool) -> Iterator[Passage]:
        with self._open(file) as stream:
            line = 1
            while data := stream.read(PIECE if encodings[0] == "utf-8" else -1):
                # No token spans the start of a line that begins with a word.
                data += stream.readline()
                data += b"".join(
                    iter(lambda: stream.readline() if stream.peek(1)[:1].isspace() else b"", b"")
                )
                text, line = tidy(decode(data, encodings, file, line)), line + data.count(b"\n")
                if stream.peek(1):
                    yield Unfinished(text, is_document)
                elif text:
                    yield Passage(text if text.endswith("\n") else text + "\n", is_document)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise oarlock.BadInput(
            f"cannot read {file}: {error.strerror or error}; repair or remove it"
        ) from error


def _documents(found: Records, field: str, vocabulary: int) -> Iterator[Passage]:
    for record, where in found:
        if not isinstance(value := records.field_of(record, field, where), str):
            yield Passage(_checked(value, vocabulary, where), is_document=True)
        elif text := tidy(value):
            yield Passage(text, is_document=True)


def _ids_in(file: Path, vocabulary: int) -> Iterator[Passage]:
    """Read token ids from a .npy file, or from a .bin file of 2 bytes each (4 for a vocabulary over 65,536)."""
    try:
        with _reading(file):
            is_bare = file.suffix.lower() == ".bin"
            ids = (
                np.memmap(file, "<u2" if vocabulary <= 2**16 else "<u4", "r")
                if is_bare
                else np.load(file, "r")
            )
        if ids.dtype.kind not in "iu":
            raise ValueError(f"it holds {ids.dtype}")
    except (ValueError, EOFError, AttributeError) as error:
        raise oarlock.BadInput(
            f"{file} is not an array of token ids ({error}); write it with numpy.save"
        ) from None
    for start in range(0, ids.size, PIECE):
        yield Passage(
            _checked(np.array(ids.reshape(-1)[start : start + PIECE]), vocabulary, str(file)),
            is_document=False,
        )


def _checked(ids: Any, vocabulary: int, where: str) -> Any:
    if len(outside := ids[(ids < 0) | (ids.astype(np.int64) >= vocabulary)]):
        raise oarlock.BadInput(
            f"{where} has the token id {outside[0]}, and the model has {vocabulary} tokens; name the model whose "
            "tokenizer made them, with --set model=NAME"
        )
    return ids


def _lines(stream: Any, encodings: list[str], file: Path) -> Iterator[str]:
    """Yield the lines with their ends: LF, CRLF or CR."""
    if encodings[0] != "utf-8":  # in UTF-16 and UTF-32, a line does not end at the byte 0x0a
        yield from io.StringIO(decode(stream.read(), encodings, file), newline="")
        return
    for number, line in enumerate((line for chunk in stream for line in chunk.splitlines(True)), 1):
        yield decode(line, encodings, file, first_line=number)


def _some(files: Sequence[Path]) -> str:
    return ", ".join(map(str, files[:3])) + (f" and {len(files) - 3} more" if len(files) > 3 else "")
