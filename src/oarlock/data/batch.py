"""One step's data as this rank sees it, and moving nested data to a device."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oarlock.data.shares import Assigner
from oarlock.errors import BadInput


@dataclass(frozen=True)
class MicroBatch:
    """The collated samples of one forward and backward pass."""

    index: int
    """Its position among the step's micro-batches, over all ranks."""
    samples: int
    """0 for a dummy micro-batch, which exists only so that this rank joins the collectives."""
    data: Any
    bad_samples: tuple[str, ...] = ()
    """The errors of the unreadable samples that were left out."""
    kept: tuple[tuple[int, Any], ...] = ()
    """For a replay of a stream, which cannot be read twice: each sample's position, and the sample."""

    def pin_memory(self) -> "MicroBatch":
        return dataclasses.replace(
            self,
            data=map_tensors(
                lambda each: each.pin_memory() if each.is_cpu else each, self.data, "pin_memory"
            ),
        )


@dataclass(frozen=True)
class Unfinished:
    """A micro-batch's data in a compact form. `to_device` moves `data`, and then calls `finish` on it."""

    data: Any
    finish: Callable[[Any], Any]


@dataclass
class Batch:
    """What `Engine.batches()` yields. With one micro-batch a rank, it unpacks like a DataLoader's batch."""

    epoch: int
    number: int
    """Its position in the epoch, from 0."""
    samples: int
    """The number of samples over all ranks."""
    ends_epoch: bool
    rounds: list[MicroBatch]
    """This rank's micro-batches, padded with dummy ones so that every rank has equally many.

    With an `assigner` ranks have unequal numbers, and a dummy only if they would have none.
    """
    full_rounds: int
    """How many of the first `rounds` are sure to be real on every rank."""
    dummy: Callable[[], Any]
    """Returns the data to run in place of a dummy micro-batch."""
    hand_out: Callable[["Batch", int], Any] | None = None
    """Set by the engine: prepares one of `rounds` for a user's own loop, and returns its data."""
    is_fresh_draw: bool = False
    """Whether it was Poisson-sampled for DP-SGD, and no step has used it yet."""
    bookmark: Any = None
    """For a stream with a `state_dict`, the `Bookmark` of where the next batch begins."""
    assigner: Assigner | None = None
    """Set under `--rank-shares`."""
    sizes: tuple[int, ...] = ()
    """For the assigner: those of all ranks' micro-batches."""
    around_pass: Callable[["Batch", MicroBatch], AbstractContextManager[None]] | None = None
    """Set by the engine: surrounds what a user's own loop does with one of `rounds`."""

    def micro_batches(self) -> Iterator[Any]:
        """For a loop of your own: each of this rank's micro-batches, on its device."""
        for turn, micro in enumerate(self.rounds):
            with self.around_pass(self, micro) if self.around_pass else nullcontext():
                yield self._handed_out(turn)

    def _handed_out(self, turn: int) -> Any:
        assert self.hand_out is not None
        return self.hand_out(self, turn)

    def _only(self) -> Any:
        if self.assigner or len(self.rounds) > 1:
            cause = f"this rank runs {len(self.rounds)} micro-batches in this step"
            raise BadInput(
                f"{'under rank_shares, ranks run unequal numbers of micro-batches' if self.assigner else cause}; "
                "loop over batch.micro_batches(), and call engine.backward(loss) for each"
            )
        return self._handed_out(0)

    def __iter__(self) -> Iterator[Any]:
        yield from self._only()

    def __getitem__(self, key: Any) -> Any:
        return self._only()[key]

    def keys(self) -> Any:
        return self._only().keys()


def to_device(data: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Move nested data to `device`, and cast its floating-point tensors to `dtype`, that of the weights."""
    if isinstance(data, Unfinished):
        data = data.finish(_moved(data.data, device, None))
    return _moved(data, device, dtype)


def _moved(data: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    def move(tensor: Tensor) -> Tensor:
        # A non-blocking copy to the CPU could be read before it is done.
        return tensor.to(
            device, dtype if tensor.is_floating_point() else None, non_blocking=device.type == "cuda"
        )

    return map_tensors(move, data, "to", device)


def map_tensors(change: Callable[[Tensor], Tensor], data: Any, method: str = "", *arguments: Any) -> Any:
    """Apply `change` to each tensor in nested data. On an object that has `method`, call that instead."""

    def visit(item: Any) -> Any:
        if isinstance(item, Tensor):
            return change(item)
        changed: Any
        if isinstance(item, MutableMapping):
            changed = copy.copy(item)
            for key, value in item.items():
                changed[key] = visit(value)
            return changed
        if isinstance(item, Mapping):
            return {key: visit(value) for key, value in item.items()}
        if hasattr(item, method):
            return getattr(item, method)(*arguments)
        if isinstance(item, tuple) and hasattr(item, "_fields"):
            return type(item)(*map(visit, item))
        if isinstance(item, tuple | list):
            return type(item)(map(visit, item))
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            changed = copy.copy(item)
            for field in dataclasses.fields(item):
                object.__setattr__(changed, field.name, visit(getattr(item, field.name)))
            return changed
        return item

    return visit(data)
