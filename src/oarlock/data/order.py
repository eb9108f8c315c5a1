"""Decide which samples make up each step and each micro-batch. Nothing here depends on the hardware."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler

from oarlock import seeds
from oarlock.data.permutation import Permutation
from oarlock.errors import BadInput

LONGEST_ARRAY = 2**24


@dataclass(frozen=True)
class Batching:
    """How an epoch is split into steps, and a step into micro-batches."""

    batch_size: int
    micro_batch_size: int
    drop_last: bool = False
    join_lone_sample: bool = False
    """BatchNorm cannot normalise one sample, so a one-sample tail joins the micro-batch before it."""

    def take(self, remaining: int) -> int:
        """Return how many of the `remaining` samples the next step takes. 0 ends the epoch."""
        if self.drop_last:
            return self.batch_size if remaining >= self.batch_size else 0
        return remaining if self._joins(remaining, self.batch_size) else min(remaining, self.batch_size)

    def steps(self, samples: int) -> int:
        """Count the steps in an epoch of `samples`."""
        full = max(0, samples // self.batch_size - 1)
        remaining = samples - full * self.batch_size
        while taken := self.take(remaining):
            full, remaining = full + 1, remaining - taken
        return full

    def cut(self, samples: int) -> list[range]:
        """Split a step of `samples` into micro-batches, as ranges of offsets."""
        spans, start = [], 0
        while remaining := samples - start:
            size = self.micro_batch_size
            stop = samples if remaining <= size or self._joins(remaining, size) else start + size
            spans.append(range(start, stop))
            start = stop
        return spans

    def _joins(self, remaining: int, size: int) -> bool:
        return self.join_lone_sample and self.micro_batch_size > 1 and size > 1 and remaining == size + 1


def shuffled(
    length: int, seed: int, epoch: int, always_array: bool = False
) -> NDArray[np.int64] | Permutation:
    """Return the epoch's permutation of the indices. The first releases made an array of any length."""
    if length > LONGEST_ARRAY and not always_array:
        return Permutation(length, seeds.derive(seed, "order", epoch))
    # RandomState's stream is frozen, so an upgrade of NumPy or torch cannot change a resumed run.
    return np.random.RandomState(seeds.derive(seed, "order", epoch) % 2**32).permutation(length)


class SeededSampler:
    """Wraps a task's sampler, so that its order depends only on the seed and the epoch."""

    def __init__(self, sampler: Iterable[int], length: int, seed: int) -> None:
        if isinstance(sampler, DistributedSampler):
            raise BadInput(
                "sampler() returned a DistributedSampler, but Oarlock divides the samples among the ranks itself; "
                "return None, or a sampler over the whole dataset"
            )
        if iter(sampler) is sampler:
            raise BadInput(
                "sampler() returned an iterator, which one epoch uses up; return a list or a Sampler"
            )
        self._sampler, self._length = sampler, length
        generator = getattr(sampler, "generator", None)
        self._generator = generator if isinstance(generator, torch.Generator) else None
        self._seed = seed

    def order(self, epoch: int) -> NDArray[np.int64]:
        seed = seeds.derive(self._seed, "sampler", epoch)
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)
        if self._generator:
            self._generator.manual_seed(seed)
        with seeds.seeded(seed):
            indices = np.asarray(list(self._sampler))
        valid = indices.ndim == 1 and indices.dtype.kind in "iu" and len(indices) > 0
        if not valid or indices.min() < 0 or indices.max() >= self._length:
            raise BadInput(f"sampler() should give single indices from 0 to {self._length - 1}, at least one")
        return indices.astype(np.int64)
