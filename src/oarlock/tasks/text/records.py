"""Read the records of a JSON Lines, JSON, CSV, TSV or Parquet file, and take the text out of one."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import oarlock

JSON_LINES = (".jsonl", ".ndjson")
SUFFIXES = (*JSON_LINES, ".json", ".csv", ".tsv", ".parquet")
COMPRESSED = (".gz", ".zst", ".bz2")
_LONGEST_CELL = 2**31 - 1
_OF_CHAT = (
    ["messages"],
    ["conversations"],
    ["prompt", "completion"],
    ["instruction"],
    ["chosen", "rejected"],
)
Records = Iterator[tuple[Any, str]]
"""Each with its place in the file."""


def kind_of(file: Path) -> str:
    """Return the file's suffix, ignoring that of any compression."""
    return (Path(file.stem) if file.suffix.lower() in COMPRESSED else file).suffix.lower()


def of_lines(file: Path, lines: Iterable[str]) -> Records:
    """Parse the lines of a CSV, TSV or JSON file, which must keep their line ends."""
    # Byte-order marks turn up on any line, where files were joined.
    lines = (line.lstrip("\ufeff") for line in lines)
    return (_rows if kind_of(file) in (".csv", ".tsv") else _objects)(file, lines)


def of_parquet(file: Path, stream: Any) -> Records:
    import pyarrow
    from pyarrow import parquet

    try:
        batches = parquet.ParquetFile(stream).iter_batches(256, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((_without_nulls(row), f"row {number}") for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise oarlock.BadInput(
            f"{file} is not a whole Parquet file ({error}); copy or write it again"
        ) from None


def _without_nulls(value: Any) -> Any:
    """Drop null fields, since Parquet gives each object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _objects(file: Path, lines: Iterator[str]) -> Iterator[tuple[Any, str]]:
    for number, line in enumerate(lines, 1):
        if kind_of(file) == ".json" and line.lstrip().startswith("["):
            array = _parsed("".join(itertools.chain([line], lines)), file, number)
            yield from ((record, f"item {place}") for place, record in enumerate(array, 1))
        elif line.strip():
            yield _parsed(line.strip(), file, number), f"line {number}"


def _parsed(text: str, file: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = ""
        if isinstance(error, json.JSONDecodeError):
            line, cause = line + error.lineno - 1, f" ({error.msg}: column {error.colno})"
        raise oarlock.BadInput(
            f"{file}, line {line}: not valid JSON{cause}; put one whole object on each line"
        ) from None


def _rows(file: Path, lines: Iterator[str]) -> Iterator[tuple[Any, str]]:
    # The module's own limit is 128 kB, which a document may well exceed.
    csv.field_size_limit(_LONGEST_CELL)
    reader = csv.reader(lines, "excel-tab" if kind_of(file) == ".tsv" else "excel", strict=True)
    rows = (row for row in reader if "".join(row).strip())
    fix = "separate cells by commas, or in a .tsv by tabs, "
    fix += 'put each cell that holds a separator or a quote in quotes, and write a quote in it as ""'
    try:
        header = [name.strip() for name in next(rows, [])]
        for row in rows:
            if len(row) > 1 and row == header:  # where files were joined
                continue
            if len(row) != len(header):
                raise oarlock.BadInput(
                    f"{file}, line {reader.line_num}: {len(row)} cells under the header {header[:8]}; {fix}"
                )
            yield dict(zip(header, row, strict=True)), f"line {reader.line_num}"
    except csv.Error as error:
        raise oarlock.BadInput(f"{file}, line {reader.line_num}: {error}; {fix}") from None


def field_of(record: Any, field: str, where: str) -> str | NDArray[Any]:
    """Return a record's text, or its token ids."""
    if not isinstance(record, dict):
        raise oarlock.BadInput(f'{where}: not a JSON object; write each line as {{"{field}": "..."}}')
    field = "input_ids" if field == "text" and field not in record and "input_ids" in record else field
    if field not in record and any(all(key in record for key in keys) for keys in _OF_CHAT):
        raise oarlock.BadInput(
            f"{where}: it has {list(record)[:8]}, and no {field!r}; train on conversations with "
            "oarlock train chat --data-dir DATA --set model=NAME"
        )
    if field not in record:
        raise oarlock.BadInput(
            f"{where}: no field {field!r} among {list(record)[:8]}; name the text's with --set field=NAME"
        )
    text = record[field]
    if isinstance(text, list) and text and all(type(each) is int and 0 <= each < 2**31 for each in text):
        return np.array(text, np.int32)
    if isinstance(text, list) and text and isinstance(text[0], dict):
        raise oarlock.BadInput(
            f"{where}: {field!r} is a list of messages; train on those with oarlock train chat"
        )
    if not isinstance(text, str):
        raise oarlock.BadInput(
            f"{where}: {field!r} is {json.dumps(text, default=repr)[:40]}, not a string; repair the line, "
            "or name another field with --set field=NAME"
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise oarlock.BadInput(
            f"{where}: {text[error.start]!a} is half of a character; repair or remove the line"
        ) from None
    return text
