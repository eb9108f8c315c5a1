"""Run the model over a data set, and collect its outputs in order, each sample once, on any number of ranks."""

import json
import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock.checkpoint.files import replace_file
from oarlock.checkpoint.tensor_files import serialised, widest_first
from oarlock.comm import serialization
from oarlock.data.batch import MicroBatch, map_tensors
from oarlock.errors import BadInput
from oarlock.parallel.logits.lazy import computed
from oarlock.parallel.mesh import Mesh
from oarlock.task import Task
from oarlock.training import evaluate
from oarlock.training.executors.sequential import Executor
from oarlock.training.loaders import Loader

Rows = Tensor | list[Any] | dict[str, "Rows"] | tuple["Rows", ...]
"""Each tensor or list in it has an item for each sample."""


def predictions(
    loader: Loader, executor: Executor, task: Task, mesh: Mesh, seed: int
) -> Generator[Rows, None, None]:
    """Yield each micro-batch's predictions, in order and on every rank, and then close the loader."""
    everyone = mesh.world.everyone

    def predict(model: Any, micro: MicroBatch) -> Any:
        output = task.forward(model, micro.data)
        heads = isinstance(output, list) and all(
            isinstance(each, Tensor) and each.shape[:1] == (micro.samples,) for each in output
        )
        # A model's list of heads must not pass for a list of samples.
        kept = task.predictions(output, micro.data)
        return computed(tuple(kept) if heads and kept is output else kept, "predictions()")

    with closing(loader), executor.evaluating():
        for batch in loader.epoch(0):
            mine = {
                micro.index: _rows(picked, micro.samples, "the output")
                for micro, picked in executor.forward_only(batch, predict, (seed, "val", batch.number))
                if micro.samples and mesh.reports
            }
            if everyone.size > 1:
                messages = everyone.all_gather_bytes(_encoded(mine))
                mine = {index: rows for each in messages for index, rows in _decoded(each).items()}
            yield from (mine[index] for index in sorted(mine))


def _encoded(rows: dict[int, Rows]) -> bytes:
    try:
        return serialization.encode(rows)
    except serialization.Unsupported as error:
        raise _not_plain(error) from None


def _decoded(message: bytes) -> Any:
    try:
        return serialization.decode(message, torch.device("cpu"))
    except serialization.Unsupported as error:
        raise _not_plain(error) from None


def _not_plain(error: Exception) -> BadInput:
    return BadInput(
        f"the predictions hold objects that ranks cannot exchange ({error}); keep plain data and tensors"
    )


def _rows(value: Any, samples: int, name: str) -> Rows:
    """Copy `value` to the CPU, checking that each tensor or list in it has a row for each sample."""
    if isinstance(value, Mapping) and value:
        return {
            key: _rows(item, samples, f"{name}[{key!r}]") for key, item in value.items() if item is not None
        }
    if isinstance(value, tuple) and value:
        return tuple(_rows(item, samples, f"{name}[{place}]") for place, item in enumerate(value))
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value.copy()) if value.dtype.kind in "biufc" else value.tolist()
    if isinstance(value, Tensor) and value.ndim and len(value) == samples:
        return evaluate.kept(value)
    if isinstance(value, list) and len(value) == samples:
        return list(map_tensors(evaluate.kept, value))
    kind = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
    raise BadInput(
        f"{name} {kind}, where a tensor or list with a row for each of {samples} samples is due; "
        "choose what to keep in the task's predictions(output, batch)"
    )


def joined(chunks: Sequence[Any]) -> Any:
    """Concatenate micro-batches' predictions. Tensors whose other dimensions differ become a list of samples."""
    if not chunks:
        raise BadInput("there is nothing to predict: the stream gave no sample")
    first = chunks[0]
    if any(_form(chunk) != _form(first) for chunk in chunks):
        raise BadInput("the predictions have other parts in some micro-batches than in others; keep one form")
    if isinstance(first, dict):
        return {key: joined([chunk[key] for chunk in chunks]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(joined, zip(*chunks, strict=True)))
    if all(isinstance(chunk, Tensor) and chunk.shape[1:] == first.shape[1:] for chunk in chunks):
        return torch.cat(list(chunks))
    return [sample for chunk in chunks for sample in chunk]


def _form(rows: Rows) -> object:
    return set(rows) if isinstance(rows, dict) else len(rows) if isinstance(rows, tuple) else None


def check_file(path: Path) -> None:
    """Refuse an output path that exists or has an unknown suffix, and create its folder."""
    if path.suffix not in (".jsonl", ".safetensors"):
        raise BadInput(f"--output should end in .jsonl or .safetensors, not be {path}")
    if path.exists():
        raise BadInput(f"{path} exists; remove it, or name another with --output")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}; name another with --output") from None


def write_file(chunks: Iterable[Rows], path: Path) -> int:
    """Write predictions atomically, as .jsonl or .safetensors. Returns the number of samples."""
    samples = 0

    def lines() -> Iterator[bytes]:
        nonlocal samples
        for columns in map(_columns, chunks):
            for row in zip(*columns.values(), strict=True):
                samples += 1
                yield json.dumps(dict(zip(columns, map(_plain, row), strict=True))).encode() + b"\n"

    if path.suffix == ".jsonl":
        replace_file(path, lines())
        return samples
    columns = _columns(joined(list(chunks)))
    for name in (name for name, column in columns.items() if not isinstance(column, Tensor)):
        raise BadInput(
            f"the predictions' {name} is not one tensor over all samples; write a .jsonl file instead"
        )
    specs = widest_first({name: (column.dtype, column.shape) for name, column in columns.items()})
    replace_file(path, serialised(specs, (columns[name] for name in specs), {}))
    return len(next(iter(columns.values())))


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
