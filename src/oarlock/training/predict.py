"""The model's outputs for a data set: in its order, each sample once, however it divides among the ranks."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock import seeds
from oarlock.comm import serialization
from oarlock.data.batch import MicroBatch, map_tensors
from oarlock.errors import BadInput
from oarlock.training import consistency, evaluate
from oarlock.training.trainer import Job

Rows = Tensor | list[Any] | dict[str, "Rows"] | tuple["Rows", ...]
"""Each tensor or list in it has an item for each sample."""


def predictions(job: Job, data: Any) -> Generator[Rows, None, None]:
    """Those of each micro-batch, on every rank. `data` is a split's name, or a data set."""
    everyone = job.world.everyone
    consistency.take(everyone, "predict()")

    def keep(micro: MicroBatch, through: Any) -> Rows | None:
        def pick(output: Any) -> Any:
            heads = isinstance(output, list) and all(
                isinstance(each, Tensor) and each.shape[:1] == (micro.samples,) for each in output
            )
            # A model's list of heads must not pass for a list of samples.
            kept = job.task.predictions(output, micro.data)
            return tuple(kept) if heads and kept is output else kept

        picked = job.passes.forward_only(micro, through, pick)
        return _rows(picked, micro.samples, "the output") if micro.samples and job.mesh.reports else None

    with (
        closing(job.loaders.for_prediction(data)) as feed,
        evaluate.evaluating(job.laid_out),
        seeds.generators_preserved(job.world.device),
    ):
        for batch in feed.epoch(0):
            mine = {
                micro.index: rows for micro, rows in evaluate.each_pass(job, batch, keep) if rows is not None
            }
            job.laid_out.end_step()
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


def joined(pieces: Sequence[Any]) -> Any:
    """Tensors whose other dimensions differ, as padded sequences do, become a list of samples."""
    if not pieces:
        raise BadInput("there is nothing to predict: the stream gave no sample")
    first = pieces[0]
    if any(_form(piece) != _form(first) for piece in pieces):
        raise BadInput("the predictions have other parts in some micro-batches than in others; keep one form")
    if isinstance(first, dict):
        return {key: joined([piece[key] for piece in pieces]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(joined, zip(*pieces, strict=True)))
    if all(isinstance(piece, Tensor) and piece.shape[1:] == first.shape[1:] for piece in pieces):
        return torch.cat(list(pieces))
    return [sample for piece in pieces for sample in piece]


def _form(rows: Rows) -> object:
    return set(rows) if isinstance(rows, dict) else len(rows) if isinstance(rows, tuple) else None
