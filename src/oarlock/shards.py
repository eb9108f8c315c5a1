"""Describe which part of a full, unsharded tensor a rank holds.

Every layout presents its model and optimizer as `Part`s under the unwrapped model's keys, so that checkpoints
and exports need to know nothing of layouts.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Span = tuple[int, int]
Box = tuple[slice, ...]


def raw_bytes(tensor: Tensor) -> memoryview:
    """Return a tensor's bytes in row-major order: a view if it is contiguous on the CPU, and otherwise a copy."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    # A tensor of one value counts as contiguous with any stride, but cannot be viewed as bytes so.
    return flat.as_strided((len(flat),), (1,)).view(torch.uint8).numpy().data


@dataclass(frozen=True)
class Region:
    """The part of a full tensor of `shape` that a local tensor holds.

    `spans` lists (start, stop) ranges for each dimension, which the local tensor holds end to end. A rank's
    share of a fused QKV weight, for example, is three spans of rows.
    """

    shape: tuple[int, ...]
    spans: tuple[tuple[Span, ...], ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Region":
        """Return the region that covers the full tensor."""
        return cls(tuple(shape), tuple(((0, size),) for size in shape))

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in spans) for spans in self.spans)

    @property
    def is_whole(self) -> bool:
        return self == Region.whole(self.shape)

    def take(self, dim: int, wanted: Iterable[Span]) -> "Region":
        """Shard further: return the region left after keeping the `wanted` spans of the local tensor along `dim`."""
        kept = []
        for low, high in wanted:
            for (start, _), local in _laid_end_to_end(self.spans[dim]):
                first, last = max(low, local.start), min(high, local.stop)
                if first < last:
                    kept.append((start + first - local.start, start + last - local.start))
        return Region(self.shape, (*self.spans[:dim], tuple(kept), *self.spans[dim + 1 :]))

    def boxes(self) -> Iterator[tuple[Box, Box]]:
        """Yield each rectangular chunk, as its index in the full tensor and its index in the local one."""
        for corner in itertools.product(*(_laid_end_to_end(spans) for spans in self.spans)):
            yield tuple(slice(*span) for span, _ in corner), tuple(local for _, local in corner)

    def cut(self, whole: Tensor) -> Tensor:
        """Copy this region out of the full tensor."""
        local = whole.new_empty(self.local_shape)
        for in_full, in_local in self.boxes():
            local[in_local] = whole[in_full]
        return local


def _laid_end_to_end(spans: Iterable[Span]) -> Iterator[tuple[Span, slice]]:
    offset = 0
    for start, stop in spans:
        yield (start, stop), slice(offset, offset + stop - start)
        offset += stop - start


@dataclass(frozen=True)
class Part:
    """This rank's shard of one named tensor."""

    tensor: Tensor
    region: Region
    owned: bool
    """Of the ranks that hold the same values, one owns them: it saves them, and counts them in norms."""


@dataclass(frozen=True)
class ModelState:
    """This rank's view of a parallelized model, under the unwrapped model's state-dict keys."""

    shapes: dict[str, tuple[int, ...]]
    """The full shape of every tensor, in state-dict order, whether or not this rank holds any of it."""
    aliases: dict[str, str]
    """For tied tensors, each later key mapped to the first key of the same tensor."""
    parts: dict[str, Part]
    """This rank's shards. A tied tensor is listed once, under its first key."""
    extra: dict[str, Any] = field(default_factory=dict)
    """Modules' `get_extra_state()` values."""
