"""Take the documents out of JSON Lines."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import oarlock

SUFFIXES = (".jsonl", ".ndjson")


def documents(file: Path, lines: Iterable[str], field: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        # Byte-order marks turn up on any line, where files were joined.
        if record := line.lstrip("\ufeff").strip():
            yield _text(record, field, f"{file}, line {number}")


def _text(line: str, field: str, where: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f" ({error.msg}: column {error.colno})" if isinstance(error, json.JSONDecodeError) else ""
        raise oarlock.BadInput(f"{where}: not valid JSON{cause}; put one whole object on each line") from None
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
