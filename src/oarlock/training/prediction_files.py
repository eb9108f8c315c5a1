"""Write predictions as JSON lines, CSV or safetensors."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from oarlock.checkpoint.files import replace_file
from oarlock.checkpoint.tensor_files import serialised, widest_first
from oarlock.checkpoint.weights import CLASSES
from oarlock.errors import BadInput
from oarlock.training.predict import Rows, joined

PROBABILITIES = "probabilities"
"""The part of the predictions that has a column for each class."""
_LARGEST_HEADER = 99_000_000  # safetensors opens no file with more than 100 MB
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
# A spreadsheet that expects semicolons or tabs ignores our quotes, and so begins a cell after each of those.
_FORMULA = re.compile(r'(?:^|(?<=[;\t\r\n]))(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])|^(?=[\t\r])')


def check_file(path: Path) -> None:
    """Refuse an output path that exists or has an unknown suffix, and create its folder."""
    if path.suffix.lower() not in (".jsonl", ".csv", ".safetensors"):
        raise BadInput(f"--output should end in .jsonl, .csv or .safetensors, not be {path}")
    if path.exists():
        raise BadInput(f"{path} exists; remove it, or name another with --output")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}; name another with --output") from None


def write_file(chunks: Iterable[Rows], path: Path, classes: Sequence[str] | None = None) -> int:
    """Write predictions atomically, in the format of the path's suffix. Returns the number of samples."""
    samples = 0

    def counted() -> Iterator[dict[str, Any]]:
        nonlocal samples
        for columns in map(_columns, chunks):
            samples += len(next(iter(columns.values())))
            yield columns

    if path.suffix.lower() == ".jsonl":
        replace_file(path, _json_lines(counted()))
    elif path.suffix.lower() == ".csv":
        replace_file(path, _csv_lines(counted(), classes))
    else:
        replace_file(path, _safetensors(joined(list(counted())), classes))
    return samples


def has_classes(columns: Any, classes: Sequence[str] | None) -> bool:
    """Whether the predictions have probabilities, with a column for each of `classes`."""
    column = columns.get(PROBABILITIES) if isinstance(columns, dict) else None
    return classes is not None and isinstance(column, Tensor) and column.shape[1:] == (len(classes),)


def _json_lines(chunks: Iterable[dict[str, Any]]) -> Iterator[bytes]:
    for columns in chunks:
        for row in zip(*columns.values(), strict=True):
            yield json.dumps(dict(zip(columns, map(_plain, row), strict=True))).encode() + b"\n"


def _csv_lines(chunks: Iterable[dict[str, Any]], classes: Sequence[str] | None) -> Iterator[bytes]:
    header = None
    for columns in chunks:
        cells, text = _spread(columns, classes), io.StringIO()
        writer = csv.writer(text)
        if header is None:
            writer.writerow(map(_cell, header := list(cells)))
        if cells.keys() != set(header):
            raise BadInput(
                "the predictions have other columns for some samples than for others; write a .jsonl file"
            )
        writer.writerows(map(_cell, row) for row in zip(*(cells[name] for name in header), strict=True))
        # A file's name need not be UTF-8.
        yield text.getvalue().encode(errors="backslashreplace")


def _spread(columns: dict[str, Any], classes: Sequence[str] | None) -> dict[str, list[Any]]:
    """Give each column of a matrix a name of its own. Logits are left out beside named probabilities."""
    cells: dict[str, list[Any]] = {}
    named = classes if has_classes(columns, classes) else None
    for name, column in columns.items():
        if named and name == "output":
            continue
        if isinstance(column, Tensor) and column.ndim == 2:
            labels = named if named and name == PROBABILITIES else range(column.shape[1])
            cells |= {f"{name}.{label}": each for label, each in zip(labels, _plain(column.T), strict=True)}
        else:
            cells[name] = _plain(column)
    return cells


def _cell(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    return _FORMULA.sub("'", value) if isinstance(value, str) and not _NUMBER.fullmatch(value) else value


def _safetensors(columns: dict[str, Any], classes: Sequence[str] | None) -> Iterator[bytes | memoryview]:
    """Columns of text go into the metadata, as JSON."""
    tensors = {name: column for name, column in columns.items() if isinstance(column, Tensor)}
    notes = {CLASSES: json.dumps(classes)} if has_classes(columns, classes) else {}
    for name in columns.keys() - tensors.keys():
        if not (tensors and all(isinstance(item, str) for item in columns[name])):
            raise BadInput(
                f"the predictions' {name} is not one tensor over all samples; write a .jsonl file instead"
            )
        notes[name] = json.dumps(columns[name])
    if len(json.dumps(notes)) > _LARGEST_HEADER:
        raise BadInput(
            "the predictions have more text than a .safetensors file holds; write a .jsonl file instead"
        )
    specs = widest_first({name: (column.dtype, column.shape) for name, column in tensors.items()})
    return serialised(specs, (tensors[name] for name in specs), notes)


def _columns(rows: Rows, name: str = "") -> dict[str, Any]:
    """Flatten nested predictions into columns with dotted names."""
    if isinstance(rows, dict):
        named = [(f"{name}.{key}" if name else str(key), item) for key, item in rows.items()]
    elif isinstance(rows, tuple):
        named = [(f"{name or 'output'}.{place}", item) for place, item in enumerate(rows)]
    else:
        return {name or "output": rows}
    return {key: column for inner, item in named for key, column in _columns(item, inner).items()}


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if not isinstance(value, str | int | float | None):
        raise BadInput(f"JSON cannot hold a {type(value).__name__}; convert it in the task's predictions()")
    return None if isinstance(value, float) and not math.isfinite(value) else value
