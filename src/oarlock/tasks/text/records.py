"""Take the text out of each record of a JSON Lines, JSON, CSV or TSV file."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import oarlock

JSON_LINES = (".jsonl", ".ndjson")
SUFFIXES = (*JSON_LINES, ".json", ".csv", ".tsv")
_LONGEST_CELL = 2**31 - 1


def documents(file: Path, lines: Iterable[str], field: str) -> Iterator[str]:
    """Yield `field` of each record. The lines keep their ends."""
    # Byte-order marks turn up on any line, where files were joined.
    lines = (line.lstrip("\ufeff") for line in lines)
    read = _rows if file.suffix.lower() in (".csv", ".tsv") else _objects
    for record, where in read(file, lines):
        yield _field_of(record, field, f"{file}, {where}")


def _objects(file: Path, lines: Iterator[str]) -> Iterator[tuple[Any, str]]:
    for number, line in enumerate(lines, 1):
        if file.suffix.lower() == ".json" and line.lstrip().startswith("["):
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
    reader = csv.reader(lines, "excel-tab" if file.suffix.lower() == ".tsv" else "excel", strict=True)
    rows = (row for row in reader if "".join(row).strip())
    fix = 'put each cell that holds a separator or a quote in quotes, and write a quote in it as ""'
    try:
        header = [name.strip() for name in next(rows, [])]
        for row in rows:
            if len(row) != len(header):
                raise oarlock.BadInput(
                    f"{file}, line {reader.line_num}: {len(row)} cells under the header {header[:8]}; {fix}"
                )
            yield dict(zip(header, row, strict=True)), f"line {reader.line_num}"
    except csv.Error as error:
        raise oarlock.BadInput(f"{file}, line {reader.line_num}: {error}; {fix}") from None


def _field_of(record: Any, field: str, where: str) -> str:
    if not isinstance(record, dict):
        raise oarlock.BadInput(f'{where}: not a JSON object; write each line as {{"{field}": "..."}}')
    if field not in record:
        raise oarlock.BadInput(
            f"{where}: no field {field!r} among {list(record)[:8]}; name the text's with --set field=NAME"
        )
    text = record[field]
    if not isinstance(text, str):
        raise oarlock.BadInput(
            f"{where}: {field!r} is {json.dumps(text)[:40]}, not a string; repair the line, or name another "
            "field with --set field=NAME"
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise oarlock.BadInput(
            f"{where}: {text[error.start]!a} is half of a character; repair or remove the line"
        ) from None
    return text
