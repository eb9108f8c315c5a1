"""Write predictions as JSON lines or as safetensors."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from oarlock.checkpoint.files import replace_file
from oarlock.checkpoint.tensor_files import serialised, widest_first
from oarlock.errors import BadInput
from oarlock.training.predict import Rows, joined


def check(path: Path) -> None:
    if path.suffix not in (".jsonl", ".safetensors"):
        raise BadInput(f"--output should end in .jsonl or .safetensors, not be {path}")
    if path.exists():
        raise BadInput(f"{path} exists; remove it, or name another with --output")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}; name another with --output") from None


def write(pieces: Iterable[Rows], path: Path) -> int:
    """Returns the number of samples. The file appears only when it is whole."""
    samples = 0

    def lines() -> Iterator[bytes]:
        nonlocal samples
        for columns in map(_columns, pieces):
            for row in zip(*columns.values(), strict=True):
                samples += 1
                yield json.dumps(dict(zip(columns, map(_plain, row), strict=True))).encode() + b"\n"

    if path.suffix == ".jsonl":
        replace_file(path, lines())
        return samples
    columns = _columns(joined(list(pieces)))
    for name in (name for name, column in columns.items() if not isinstance(column, Tensor)):
        raise BadInput(
            f"the predictions' {name} is not one tensor over all samples; write a .jsonl file instead"
        )
    specs = widest_first({name: (column.dtype, column.shape) for name, column in columns.items()})
    replace_file(path, serialised(specs, (columns[name] for name in specs), {}))
    return len(next(iter(columns.values())))


def _columns(rows: Rows, name: str = "") -> dict[str, Any]:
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
