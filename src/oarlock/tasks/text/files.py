"""Read training and validation text from plain files or files of records, skipping binary files."""

import codecs
import io
import logging
import math
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import oarlock
from oarlock.tasks.file_tree import entries, find_split, walk
from oarlock.tasks.text import records

_log = logging.getLogger(__name__)

# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_HEAD_BYTES = 8192
_CONTROLS = frozenset(map(chr, range(32))) - frozenset("\t\n\v\f\r\x1a\x1b")


class Passage(NamedTuple):
    """The text of one file, or of one record."""

    text: str
    is_document: bool
    """Whether a separator follows it. Plain text runs on into the next file."""


def read_splits(
    path: Path, encoding: str | None = None, field: str | None = None
) -> dict[str, Iterator[Passage]]:
    """Return the passages for "train", and for "val" if it has files. Files are read lazily."""
    if not path.exists():
        raise oarlock.BadInput(f"{path} does not exist; give --data-dir a text file or a folder of them")
    train = val = None
    if path.is_dir():
        train, val = (
            find_split(path, split, ("", ".txt", *records.JSON_LINES))
            or find_split(path, split, records.SUFFIXES)
            for split in ("train", "val")
        )
    if train and (unused := [path / e.name for e in entries(path) if path / e.name not in (train, val)]):
        _log.warning("training on %s, and leaving out %s", train, _some(unused))
    roots = {"train": train or path} | ({"val": val} if val else {})
    files = {split: list(map(Path, walk(root))) if root.is_dir() else [root] for split, root in roots.items()}
    if val:
        files["train"] = [file for file in files["train"] if not file.is_relative_to(val)]
    files = {split: _without_metadata(listed, encoding, field or "text") for split, listed in files.items()}
    documents = any(_has_records(file) for listed in files.values() for file in listed)
    if field is not None and not documents:
        raise oarlock.BadInput(
            f"field={field} has no use, as {path} has no JSON or CSV records with it; drop it"
        )
    if documents and field is None:
        field = "text"
    return {split: _read(root, files[split], encoding, field) for split, root in roots.items()}


def _read(root: Path, files: list[Path], encoding: str | None, field: str | None) -> Iterator[Passage]:
    """Yield each file's text, ending in a newline. With a `field`, each record and each file is a document."""
    empty, binary = True, []
    for file in files:
        try:
            encodings = _encodings_of(file, encoding)
            if encodings:
                for text in _texts(file, encodings, field):
                    empty = False
                    yield Passage(text, is_document=field is not None)
        except OSError as error:
            raise oarlock.BadInput(f"cannot read {file}: {error.strerror}; repair or remove it") from error
        if not encodings:
            if file == root or file.suffix.lower() == ".txt" or _has_records(file):
                raise oarlock.BadInput(
                    f"{file} is not plain text; unpack it or save it as UTF-8, or name its encoding "
                    "with --set encoding=NAME"
                )
            binary.append(file)
    if empty:
        found = f", only binary files ({_some(binary)})" if binary else ""
        raise oarlock.BadInput(f"{root} holds no text{found}; give --data-dir plain text files")
    if binary:
        _log.warning("left out files that are not plain text: %s", _some(binary))


def _has_records(file: Path) -> bool:
    return file.suffix.lower() in records.SUFFIXES


def _without_metadata(files: list[Path], encoding: str | None, field: str) -> list[Path]:
    """Leave out the JSON and CSV files whose first record has no text, unless there is nothing else to read."""
    reasons: dict[Path, oarlock.BadInput] = {}
    for file in files:
        if _has_records(file) and file.suffix.lower() not in records.JSON_LINES:
            try:
                next(_read(file, [file], encoding, field))
            except oarlock.BadInput as error:
                reasons[file] = error
    if not reasons or len(reasons) == len(files):
        return files
    _log.warning("left out %s: %s", _some(list(reasons)), next(iter(reasons.values())))
    return [file for file in files if file not in reasons]


def _texts(file: Path, encodings: list[str], field: str | None) -> Iterator[str]:
    if field is not None and _has_records(file):
        yield from filter(None, map(_tidy, records.documents(file, _lines(file, encodings), field)))
    elif text := _tidy(_decode(file.read_bytes(), encodings, file)):
        yield text if text.endswith("\n") else text + "\n"


def _lines(file: Path, encodings: list[str]) -> Iterator[str]:
    """Yield the lines with their ends: LF, CRLF or CR."""
    if encodings[0] != "utf-8":  # in UTF-16 and UTF-32, a line does not end at the byte 0x0a
        yield from io.StringIO(_decode(file.read_bytes(), encodings, file), newline="")
        return
    with file.open("rb") as stream:
        for number, line in enumerate((line for chunk in stream for line in chunk.splitlines(True)), 1):
            yield _decode(line, encodings, file, first_line=number)


def _decode(data: bytes, encodings: list[str], file: Path, first_line: int = 1) -> str:
    for encoding in encodings:
        try:
            return data.decode(encoding)
        except UnicodeDecodeError as error:
            offset = error.start
    line = first_line + data[:offset].decode(encoding, "replace").count("\n")
    raise oarlock.BadInput(
        f"{file}, line {line}: byte 0x{data[offset]:02x} is not valid {encoding.upper()}; save the file "
        "as UTF-8, or name its encoding, for example with --set encoding=cp1252"
    )


def _encodings_of(file: Path, fallback: str | None) -> list[str]:
    if file.exists() and not file.is_file():
        return []  # a pipe could not give every rank the same text
    with file.open("rb") as stream:
        return _encodings(stream.read(_HEAD_BYTES), fallback)


def _encodings(head: bytes, fallback: str | None) -> list[str]:
    """Return the encodings to try on a file that starts with `head`: none for a binary file."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return [encoding]
    # A stray NUL does not make UTF-8 text binary.
    if b"\0" not in head or _is_prose(head, "utf-8"):
        if head.startswith(b"%PDF-") or not _is_prose(head, "latin-1"):
            return []
        return ["utf-8", fallback] if fallback else ["utf-8"]
    if fallback and codecs.lookup(fallback).name.startswith(("utf-16", "utf-32")):
        return [fallback] if _is_prose(head, fallback) else []
    # In UTF-16 without a mark, spaces and line ends show the byte order, in any script.
    little, big = (
        sum(map(head.decode(order, "replace").count, " \n")) for order in ("utf-16-le", "utf-16-be")
    )
    order = "utf-16-le" if little > big else "utf-16-be"
    return [order] if max(little, big) > len(head) / 400 and _is_prose(head, order) else []


def _is_prose(head: bytes, encoding: str) -> bool:
    """Return whether `head` decodes to text with at most 2% control characters."""
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(head)
    except UnicodeError:
        return False
    return sum(map(text.count, _CONTROLS)) <= math.ceil(len(text) / 50)


def _tidy(text: str) -> str:
    """Normalise line ends and Unicode, and drop byte-order marks."""
    # Marks turn up inside files too, where several were joined. DOS tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    for line_end in ("\r\r\n", "\r\n", "\r"):
        text = text.replace(line_end, "\n")
    return unicodedata.normalize("NFC", text)


def _some(files: Sequence[Path]) -> str:
    return ", ".join(map(str, files[:3])) + (f" and {len(files) - 3} more" if len(files) > 3 else "")
