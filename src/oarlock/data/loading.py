"""The configuration that all loaders share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from oarlock.comm.group import Group
from oarlock.data.batch import MicroBatch
from oarlock.data.order import Batching
from oarlock.data.shares import Dealer, Shares


@dataclass(frozen=True)
class LoaderConfig:
    """How to load one split, such as "train"."""

    split: str
    batching: Batching
    collate: Callable[[list[Any]], Any] | None
    """None for `default_collate`."""
    seed: int
    group: Group
    """The data-parallel ranks."""
    workers: int
    pin: bool
    skip_bad_samples: bool
    finish: Callable[[Any], Any] | None = None
    """Set if the dataset is a compact twin: what completes a collated micro-batch on the device."""
    dealer: Dealer | None = None

    @property
    def shares(self) -> Shares:
        """As they are now."""
        return self.dealer.shares if self.dealer else Shares.equal(self.group.size)

    def padded(self, mine: list[MicroBatch], most: int) -> list[MicroBatch]:
        """`Batch.rounds`, from this rank's micro-batches and the `most` that any rank has."""
        turns = range(len(mine), 1 if self.dealer else most)
        return mine + [MicroBatch(turn * self.group.size + self.group.rank, 0, None) for turn in turns]


def tell_epoch(dataset: Any, epoch: int) -> None:
    """Call the dataset's `set_epoch`, if it has one."""
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
