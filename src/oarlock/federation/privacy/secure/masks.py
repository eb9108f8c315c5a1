"""Encode changes as fixed-point integers that wrap, under masks that cancel in their sum.

All of it works block by block.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oarlock import secret_random
from oarlock.checkpoint.tensor_files import DTYPES
from oarlock.federation import flat_files
from oarlock.federation.flat_files import FlatFile, wide
from oarlock.federation.plan import RunConfig
from oarlock.federation.privacy.secure.messages import Claim
from oarlock.federation.protocol import CONTROL, TensorSpec

Mask = tuple[bytes, int]
"""A mask's seed, and the sign with which it is added."""
BUFFER_RANGE = 2.0**30
_TOP = {"I32": 2.0**30, "I64": 2.0**60}


def _unsigned(words: Tensor) -> NDArray[Any]:
    """A view as unsigned integers, since only those are sure to wrap."""
    return words.numpy().view(np.uint32 if words.itemsize == 4 else np.uint64)


class FixedPoint:
    """The fixed-point encoding of a run's updates. `specs` describes a masked file.

    Each silo encodes its change times its share of the cohort's weight, so no sum of them can leave the range.
    """

    def __init__(self, run_config: RunConfig) -> None:
        assert run_config.secure_range
        self._run_config, self._range = run_config, run_config.secure_range
        self._plain, self._buffers = (
            run_config.outline.round_tensors(run_config.local_rule),
            run_config.outline.of("buffer"),
        )
        self._places = {name: place for place, name in enumerate(sorted(self._plain))}
        self.specs = {
            name: TensorSpec(
                dtype="I64" if name in self._buffers or spec.dtype == "F64" else "I32",
                shape=[math.prod(spec.shape) * self._width(name)],
            )
            for name, spec in self._plain.items()
        }

    def _width(self, name: str) -> int:
        return 1 + DTYPES[self._plain[name].dtype].is_complex

    def _limit(self, name: str) -> float:
        return BUFFER_RANGE if name in self._buffers else self._range

    def unit(self, name: str) -> float:
        """The value of the integer 1."""
        return self._limit(name) / _TOP[self.specs[name].dtype]

    def words(self, name: str, block: slice) -> slice:
        """Where a block of values lies in the masked tensor. A complex value takes two integers."""
        return slice(block.start * self._width(name), block.stop * self._width(name))

    def share(self, name: str, some: Collection[Claim], cohort: Collection[Claim]) -> float:
        """The fraction of the cohort's weight that `some` have.

        Under FedNova, a parameter's weight is divided by the silo's distance.
        """
        by_distance = self._run_config.is_normalised and name not in self._buffers

        def total(claims: Collection[Claim]) -> float:
            divisors = ((claim.distance or math.inf) if by_distance else 1 for claim in claims)
            return math.fsum(claim.weight / divisor for claim, divisor in zip(claims, divisors, strict=True))

        return total(some) / (total(cohort) or 1)

    def _change(self, update: FlatFile, model: FlatFile, name: str, block: slice) -> Tensor:
        after = wide(update.read(name, block)).view(-1)
        if name.startswith(CONTROL):
            return after
        before = wide(model.read(name, block)).view(-1)
        if name not in self._buffers:
            return after.sub_(before)
        # Unchanged infinities, as in an attention mask, are a change of 0.
        return torch.where((after == before) | (after.isnan() & before.isnan()), 0, after - before)

    def out_of_range(self, update: FlatFile, model: FlatFile) -> str | None:
        """A complaint if a change is too large to encode, or None."""
        for name, spec in self._plain.items():
            for block in flat_files.blocks(spec):
                low, high = map(float, self._change(update, model, name, block).aminmax())
                if not (-self._limit(name) <= low and high <= self._limit(name)):
                    limit = "what a masked buffer can hold" if name in self._buffers else "--secure-range"
                    # Not by how much, since this goes to the coordinator.
                    return f"{name} changed by more than {limit}, {self._limit(name):g}"
        return None

    def add_masks(self, words: Tensor, name: str, block: slice, masks: Sequence[Mask]) -> Tensor:
        total = _unsigned(words)
        for seed, sign in masks:
            stream = secret_random.stream(seed, (self._places[name], block.start), len(words), words.dtype)
            (np.add if sign > 0 else np.subtract)(total, _unsigned(stream), out=total)
        return words

    def write_masked(
        self,
        update: FlatFile,
        model: FlatFile,
        path: Path,
        claims: tuple[Claim, Sequence[Claim]],
        masks: Sequence[Mask],
    ) -> None:
        """Encode and mask `update - model` into `path`. `claims` are this silo's claim, and those of the cohort."""
        masked = FlatFile.create(path, self.specs)
        for name, spec in self._plain.items():
            scale = self.share(name, claims[:1], claims[1]) / self.unit(name)
            dtype = DTYPES[self.specs[name].dtype]
            for block in flat_files.blocks(spec):
                words = self._change(update, model, name, block).mul_(scale).round_().to(dtype)
                masked.write(name, self.words(name, block), self.add_masks(words, name, block, masks))


@dataclass(frozen=True)
class Unmasked:
    """A view of the masked uploads that reads like one update in float64: the survivors' weighted mean."""

    fixed: FixedPoint
    model: FlatFile
    uploads: Sequence[FlatFile]
    survivors: Sequence[Claim]
    cohort: Sequence[Claim]
    masks: Sequence[Mask]
    """The masks that remove what has not cancelled: survivors' own masks, and their pairwise ones with dropouts."""

    def read(self, name: str, span: slice) -> Tensor:
        starts = range(span.start, span.stop, flat_files.BLOCK)
        sums = [self._sum(name, slice(start, min(span.stop, start + flat_files.BLOCK))) for start in starts]
        share = self.fixed.share(name, self.survivors, self.cohort)
        change = torch.cat(sums).double().mul_(self.fixed.unit(name) / (share or 1))
        before = self.model.read(name, span)
        if before.is_complex():
            change = torch.view_as_complex(change.view(-1, 2))
        elif not before.is_floating_point():
            # An integer must not be rounded up for the fixed point's own error.
            return flat_files.apply_integer_change(before, change.round_(decimals=6))
        return change if name.startswith(CONTROL) else change.add_(before)

    def _sum(self, name: str, block: slice) -> Tensor:
        words = self.fixed.words(name, block)
        total = self.uploads[0].read(name, words)
        for upload in self.uploads[1:]:
            np.add(_unsigned(total), _unsigned(upload.read(name, words)), out=_unsigned(total))
        return self.fixed.add_masks(total, name, block, self.masks)
