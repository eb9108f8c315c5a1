"""What both kinds of feed need to know about a split."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from oarlock.comm.group import Group
from oarlock.data.order import Batching


@dataclass(frozen=True)
class LoaderConfig:
    split: str
    batching: Batching
    collate: Callable[[list[Any]], Any] | None
    """None for torch's default."""
    seed: int
    group: Group
    """The data-parallel ranks."""
    workers: int
    pin: bool
    skip_bad_samples: bool


def tell_epoch(dataset: Any, epoch: int) -> None:
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
