"""Clip a silo's change to an L2 norm, and add Gaussian noise to it, for silo-level differential privacy."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from oarlock import secret_random
from oarlock.federation import flat_files
from oarlock.federation.flat_files import FlatFile, Readable, narrow, wide
from oarlock.federation.plan import Clipping
from oarlock.federation.protocol import ModelSchema


def covered(schema: ModelSchema, private: bool) -> list[str]:
    """The names of the tensors that are clipped.

    Under noise nothing else may change, so the running statistics of normalisation layers are then included.
    """
    statistics = [name for name in schema.of("buffer") if name.endswith(("running_mean", "running_var"))]
    return [*schema.of("parameter"), *(statistics if private else ())]


def factor(update: Readable, model: FlatFile, names: Collection[str], limit: float) -> float:
    """The scale, at most 1, that brings the norm of `update - model` within `limit`."""
    squares = sum(
        float((wide(update.read(name, block)) - wide(model.read(name, block))).square_().sum())
        for name in names
        for block in flat_files.blocks(model.specs[name])
    )
    return min(1.0, limit / (math.sqrt(squares) or limit))


def noise_like(change: Tensor, deviation: float) -> Tensor:
    """Gaussian noise from a cryptographic generator."""
    return secret_random.normal(change.numel()).view(change.shape).mul_(deviation)


def kept_valid(name: str, values: Tensor, before: Tensor) -> Tensor:
    """Keep noise from taking a running variance to zero, or below it."""
    return torch.maximum(values, before / 10) if name.endswith("running_var") else values


def clip_in_place(update: FlatFile, model: FlatFile, schema: ModelSchema, clipping: Clipping) -> None:
    """Clip an update's file at the silo, and add the silo's noise, if any."""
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
    """Step back by one unit in the last place wherever rounding to a narrow dtype would undo the clipping."""
    if after.is_complex():
        return torch.view_as_complex(
            _no_farther(torch.view_as_real(after), torch.view_as_real(before), change)
        )
    return torch.where((wide(after) - wide(before)).abs() > change.abs(), after.nextafter(before), after)
