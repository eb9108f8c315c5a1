"""Run the model over a dataset, and collect its outputs in order, each sample once, on any number of ranks."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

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
                messages = everyone.all_gather_bytes(encoded(mine))
                mine = {index: rows for each in messages for index, rows in decoded(each).items()}
            yield from (mine[index] for index in sorted(mine))


def encoded(rows: Rows | dict[int, Rows]) -> bytes:
    try:
        return serialization.encode(rows)
    except serialization.Unsupported as error:
        raise _not_plain(error) from None


def decoded(message: bytes) -> Any:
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
