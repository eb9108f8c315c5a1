"""Find the file of a split, and read it as named columns of text.

The csv module parses, because it refuses an unclosed quote and knows each row's line. Arrow holds the cells.
The separator and the header's line are those under which the columns that the task needs appear.
"""

import codecs
import csv
import difflib
import gzip
import itertools
import re
import unicodedata
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from numpy.typing import NDArray

import oarlock

_SUFFIXES = (".csv", ".tsv", ".parquet", ".csv.gz", ".tsv.gz")
_OTHER_NAMES = {"train": ("training",), "val": ("valid", "validation", "dev")}
_SEPARATORS = ",;\t|"
_HEAD_LINES, _ROWS_AT_ONCE, _LONGEST_CELL = 100, 20_000, 2**31 - 1
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt):?", re.IGNORECASE)

Cells = Any
"""An Arrow array of strings, with "" for an empty cell."""
Indices = NDArray[np.int64]


def tidy(text: str) -> str:
    """Normalise Unicode and white space, whose differences nobody sees in a spreadsheet."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\ufeff", "").split())


def folded(text: str) -> str:
    """Return the form in which names are compared: tidied and without case."""
    return unicodedata.normalize("NFKC", tidy(text)).casefold()


def shown(names: Iterable[str], most: int = 8) -> str:
    """Quote users' text for a message, so that it stays on one line."""
    quoted = [repr(name if len(name) <= 40 else f"{name[:40]}...") for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if len(quoted) > most else "")


@dataclass(frozen=True)
class Sheet:
    """A file's rows, without the empty ones."""

    path: Path
    names: list[str]
    columns: list[Cells | None]
    """None for one of Parquet's lists or blobs."""
    lines: Indices
    """The line on which each row begins. For Parquet, its number."""
    separator: str | None = None
    typed: Collection[str] = ()
    """The columns that the file stores as numbers."""
    decimal_marks: list[set[str]] = field(default_factory=list)
    """A cache."""

    def __len__(self) -> int:
        return len(self.lines)

    def find(self, name: str) -> str | None:
        """The file's spelling of a column's name. Case counts only where it must."""
        found = [each for each in self.names if each == tidy(name)]
        found = found or [each for each in self.names if folded(each) == folded(name)]
        if len(found) > 1:
            raise oarlock.BadInput(f"{self.path} has {len(found)} columns named {shown([name])}; rename them")
        return found[0] if found else None

    def name(self, name: str) -> str:
        """Like `find`, for a column that must be there."""
        if (found := self.find(name)) is None:
            raise _no_column(self.path, name, self.names)
        return found

    def cells(self, name: str) -> Cells:
        if (column := self.columns[self.names.index(self.name(name))]) is None:
            raise oarlock.BadInput(
                f"the column {shown([name])} of {self.path} holds neither numbers nor text; "
                "flatten it, or leave it out with --set ignore="
            )
        return column

    @property
    def unit(self) -> str:
        return "line" if self.separator else "row"

    def where(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.lines[row]}"

    def holds(self, name: str, row: int) -> str:
        """The start of a message about one cell."""
        return f"{self.where(row)}: {shown([name])} is {shown([self.cells(name)[int(row)].as_py()])}"


def tables_in(folder: Path) -> list[Path]:
    try:
        return sorted(
            each
            for each in folder.iterdir()
            if each.name.lower().endswith(_SUFFIXES) and not each.name.startswith((".", "~$"))
        )
    except OSError as error:
        raise oarlock.BadInput(
            f"cannot read {folder}: {error.strerror}; give --data-dir a table, or a folder with train.csv"
        ) from None


def split_of(file: Path) -> str:
    name = file.name.lower().removesuffix(".gz").rpartition(".")[0]
    return next((split for split, others in _OTHER_NAMES.items() if name in others), name)


def file_of(folder: Path, split: str) -> Path | None:
    found = [each for each in tables_in(folder) if split_of(each) == split.lower()]
    if len(found) > 1:
        raise oarlock.BadInput(f"{folder} has both {found[0].name} and {found[1].name}; keep one of them")
    return found[0] if found else None


def read(path: Path, wanted: Sequence[str], encoding: str | None) -> Sheet:
    """Read a CSV, TSV or Parquet file. The header is the row that has the column names in `wanted`."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers", ".json", ".jsonl"):
        raise oarlock.BadInput(f"{path} is not CSV, TSV or Parquet; save it as CSV in UTF-8")
    try:
        sheet = _parquet(path) if path.suffix.lower() == ".parquet" else _delimited(path, wanted, encoding)
    except UnicodeError:
        raise oarlock.BadInput(
            f"{path} is not {encoding or 'UTF-8'} text; save it as UTF-8, or name its encoding, as in "
            "--set encoding=cp1252 or encoding=utf-16"
        ) from None
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise oarlock.BadInput(f"cannot read {path} ({reason}); check it, or save it again") from None
    if not len(sheet):
        raise oarlock.BadInput(f"{path} has no rows below its header; save it again with its data")
    return sheet


def _parquet(path: Path) -> Sheet:
    with path.open("rb") as file:
        table = pyarrow.parquet.ParquetFile(file).read(use_threads=False)
    names, numbers = [tidy(name) for name in table.column_names], np.arange(1, len(table) + 1)
    typed = {
        name
        for name, kind in zip(names, table.schema.types, strict=True)
        if pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    }
    return Sheet(path, names, [_as_text(each) for each in table.columns], numbers, typed=typed)


def _as_text(column: Any) -> Cells | None:
    try:
        text = column.cast(pa.large_string()).combine_chunks()
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        return None
    if pa.types.is_floating(column.type):
        text = pc.if_else(pc.equal(text, "nan"), None, text)
    return pc.utf8_trim_whitespace(text.fill_null(""))


def _opened(path: Path, encoding: str | None) -> TextIO:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    is_utf8 = encoding is None or codecs.lookup(encoding).name == "utf-8"
    file: TextIO = opener(path, "rt", encoding="utf-8-sig" if is_utf8 else encoding, newline="")
    return file


@dataclass(frozen=True)
class _Header:
    separator: str
    names: list[str]
    lines_above: int
    merit: tuple[int, int, int]
    """The wanted names in it, all its names, and the rows below that it is wide enough for."""


def _header(head: list[str], separator: str, wanted: set[str]) -> _Header:
    """Find the header under this separator: the first row with a wanted name that is too wide to be a title."""
    reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
    records, above = [], 0
    for cells in reader:
        records.append((above, cells, sum(bool(each.strip()) for each in cells)))
        above = reader.line_num
    usual = np.median([filled for _, _, filled in records if filled] or [0])
    found = []
    for place, (above, cells, filled) in enumerate(records):
        if 2 * filled > usual:
            fitting = sum(len(others) <= len(cells) for _, others, _ in records[place:])
            merit = len(wanted.intersection(map(folded, cells))), filled, fitting
            found.append(_Header(separator, [tidy(each) for each in cells], above, merit))
    named = [each for each in found if each.merit[0]]
    # Export details may name a column too, as in "Target,price". The header is then the wider row.
    most = max((each.merit[0] for each in named), default=0)
    candidates = [each for each in named or found if each.merit[0] == most]
    wide = (each for each in candidates if len(each.names) >= usual)
    return next(wide, candidates[0] if candidates else _Header(separator, [], 0, (0, 0, 0)))


class _PlainTabs(Exception):
    """A file with tabs has quotes that are only text, as in most corpora."""


def _delimited(path: Path, wanted: Sequence[str], encoding: str | None) -> Sheet:
    csv.field_size_limit(_LONGEST_CELL)
    with _opened(path, encoding) as file:
        head = list(itertools.islice(file, _HEAD_LINES))
    separators = "\t" + _SEPARATORS if ".tsv" in path.name.lower() else _SEPARATORS
    keys = set(map(folded, wanted))
    header = max((_header(head, each, keys) for each in separators), key=lambda each: each.merit)
    if not header.names:
        raise oarlock.BadInput(f"{path} is empty; save it again with a header and rows")
    if wanted and not header.merit[0]:
        raise _no_column(path, wanted[0], header.names)
    try:
        return _body(path, encoding, header, csv.QUOTE_MINIMAL)
    except _PlainTabs:
        return _body(path, encoding, header, csv.QUOTE_NONE)


def _body(path: Path, encoding: str | None, header: _Header, quoting: int) -> Sheet:
    # A first column without a name is the index that pandas and R write.
    named = [place for place, name in enumerate(header.names) if name]
    chunks: list[list[Cells]] = [[] for _ in named]
    lines: list[int] = []
    with _opened(path, encoding) as file:
        records = _records(file, path, header, quoting)
        while some := list(itertools.islice(records, _ROWS_AT_ONCE)):
            lines += [line for line, _ in some]
            rows = pa.array([cells for _, cells in some], pa.list_(pa.large_string()))
            for place, chunk in zip(named, chunks, strict=True):
                chunk.append(pc.utf8_trim_whitespace(pc.list_element(rows, place)))
    columns = [pa.chunked_array(each, pa.large_string()).combine_chunks() for each in chunks]
    names = [header.names[place] for place in named]
    sheet = Sheet(path, names, columns, np.array(lines, np.int64), header.separator)
    _check_for_totals(sheet)
    return sheet


def _records(file: TextIO, path: Path, header: _Header, quoting: Any) -> Iterator[tuple[int, list[str]]]:
    """Each row with its first line, without empty rows and repeats of the header."""
    names, separator = header.names, header.separator
    named = [place for place, name in enumerate(names) if name]
    first, width = named[0], named[-1] + 1
    unnamed = [place for place in range(first, width) if not names[place]]
    body = itertools.islice(file, header.lines_above, None)
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True, quoting=quoting)
    may_be_plain, done = separator == "\t" and quoting != csv.QUOTE_NONE, 0
    try:
        for cells in reader:
            line, is_long, is_header = header.lines_above + done + 1, reader.line_num > done + 1, not done
            done = reader.line_num
            if is_long and may_be_plain and any("\t" in each and "\n" in each for each in cells):
                raise _PlainTabs
            if is_header or not "".join(cells).strip():
                continue
            if len(cells) < width or "".join(cells[width:]).strip():
                fix = (
                    "put quotes around cells that hold it"
                    if len(cells) > width
                    else "add those that it lacks"
                )
                raise oarlock.BadInput(
                    f"{path}, line {line} has {len(cells)} cells, and the header on line {header.lines_above + 1} "
                    f"has {width}; the separator is {separator!r}, so {fix}, or delete the line"
                )
            if stray := [place for place in unnamed if cells[place].strip()]:
                raise oarlock.BadInput(
                    f"{path}, line {line} has a value in column {stray[0] + 1}, which has no name; give it one"
                )
            if names[first] not in cells[first] or list(map(tidy, cells[:width])) != names[:width]:
                yield line, cells
    except csv.Error as error:
        if may_be_plain:
            raise _PlainTabs from None
        raise oarlock.BadInput(
            f"{path}, line {header.lines_above + done + 1} has a quote that is not closed properly ({error}); "
            "close it, and double any quote inside a cell"
        ) from None


def _check_for_totals(sheet: Sheet) -> None:
    """Refuse a last row of totals, which would pass for a sample."""
    if len(sheet) <= 2:
        return
    for name, column in zip(sheet.names, sheet.columns, strict=False):
        assert column is not None
        if not (last := column[-1].as_py()):
            continue
        if _TOTAL.fullmatch(last) and pc.sum(pc.equal(column, last)).as_py() == 1:
            raise oarlock.BadInput(
                f"{sheet.where(-1)} looks like a row of totals, as {shown([name])} is {last!r}; "
                "delete it, or move it up if it is a sample"
            )
        return


def _no_column(path: Path, name: str, names: list[str]) -> oarlock.BadInput:
    near = difflib.get_close_matches(name, names, n=1)
    hint = f"did you mean {shown(near)}?" if near else "its header must name that column"
    return oarlock.BadInput(
        f"{path} has no column {shown([name])}, only {shown(filter(None, names), 12)}; {hint}"
    )
