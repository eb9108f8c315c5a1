"""The norm of a silo's change, and which tensors a private update may change."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from oarlock import secret_random
from oarlock.federation import flat_files
from oarlock.federation.flat_files import FlatFile, Readable, narrow, wide
from oarlock.federation.protocol import Clipping, ModelSchema


def covered(schema: ModelSchema, private: bool) -> list[str]:
    """What is clipped. Under noise that is all that may change, so it takes in the statistics of normalisation."""
    statistics = [name for name in schema.of("buffer") if name.endswith(("running_mean", "running_var"))]
    return [*schema.of("parameter"), *(statistics if private else ())]


def factor(update: Readable, model: FlatFile, names: Collection[str], limit: float) -> float:
    """What brings the change within the limit."""
    squares = sum(
        float((wide(update.read(name, block)) - wide(model.read(name, block))).square_().sum())
        for name in names
        for block in flat_files.blocks(model.specs[name])
    )
    return min(1.0, limit / (math.sqrt(squares) or limit))


def noise_like(change: Tensor, deviation: float) -> Tensor:
    return secret_random.normal(change.numel()).view(change.shape).mul_(deviation)


def kept_valid(name: str, values: Tensor, before: Tensor) -> Tensor:
    """Noise must not take a variance to zero, or below it."""
    return torch.maximum(values, before / 10) if name.endswith("running_var") else values


def clip_in_place(update: FlatFile, model: FlatFile, schema: ModelSchema, clipping: Clipping) -> None:
    names = set(covered(schema, clipping.private))
    scale = factor(update, model, names, clipping.norm)
    for name, spec in schema.of("parameter", "buffer").items():
        for block in flat_files.blocks(spec):
            if name in names:
                before = wide(original := model.read(name, block))
                change = (wide(update.read(name, block)) - before).mul_(scale)
                if clipping.noise:
                    change += noise_like(change, clipping.noise * clipping.norm)
                after = narrow(kept_valid(name, before + change, before), spec)
                update.write(name, block, after if clipping.noise else _no_farther(after, original, change))
            elif clipping.private:
                update.write(name, block, model.read(name, block))


def _no_farther(after: Tensor, before: Tensor, change: Tensor) -> Tensor:
    """Rounding to a narrow dtype must not undo the clipping."""
    if after.is_complex():
        return torch.view_as_complex(
            _no_farther(torch.view_as_real(after), torch.view_as_real(before), change)
        )
    return torch.where((wide(after) - wide(before)).abs() > change.abs(), after.nextafter(before), after)
