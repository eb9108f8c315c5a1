"""Deal a step's micro-batches to the data-parallel ranks, in equal or unequal shares.

A micro-batch's samples and seeds go by its index, so the shares decide only who runs it.
"""

import heapq
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache


@dataclass(frozen=True)
class Shares:
    weights: tuple[float, ...]
    """One for each rank. Only their proportions matter."""
    one_each: bool = False
    """No rank gets a second micro-batch before all have one, so that each can be timed."""

    @classmethod
    def equal(cls, ranks: int) -> "Shares":
        """Micro-batch i goes to rank i mod `ranks`."""
        return cls((1,) * ranks)

    def owners(self, micro_batches: int) -> tuple[int, ...]:
        """The rank of each micro-batch."""
        return _owners(self, micro_batches)

    def of_rank(self, rank: int, micro_batches: int) -> list[int]:
        """The indices of its micro-batches."""
        return [index for index, owner in enumerate(self.owners(micro_batches)) if owner == rank]

    def counts(self, micro_batches: int) -> tuple[int, ...]:
        """How many each rank gets."""
        return _counts(self, micro_batches)

    def efficiency(self, micro_batches: int) -> float:
        """How busy the ranks are, up to 1, if their speeds are the weights. Whole micro-batches leave some idle."""
        pairs = zip(self.counts(micro_batches), self.weights, strict=True)
        return micro_batches / sum(self.weights) / max(count / weight for count, weight in pairs if weight)


@lru_cache(maxsize=64)
def _owners(shares: Shares, micro_batches: int) -> tuple[int, ...]:
    """Each goes to the rank that would finish it first (D'Hondt's method), so no other dealing ends sooner."""
    weights = shares.weights
    owners = list(range(min(len(weights), micro_batches))) if shares.one_each else []
    first = 1 + shares.one_each
    finishes = [(first / weight, rank, first) for rank, weight in enumerate(weights) if weight]
    heapq.heapify(finishes)
    while len(owners) < micro_batches:
        _, rank, count = finishes[0]
        heapq.heapreplace(finishes, ((count + 1) / weights[rank], rank, count + 1))
        owners.append(rank)
    return tuple(owners)


@lru_cache(maxsize=64)
def _counts(shares: Shares, micro_batches: int) -> tuple[int, ...]:
    counted = Counter(shares.owners(micro_batches))
    return tuple(counted[rank] for rank in range(len(shares.weights)))


class Assigner:
    """Holds the shares of `--rank-shares`, which all of a run's loaders read. These are fixed; see `AutoAssigner`."""

    def __init__(self, shares: Shares) -> None:
        self.shares = shares
        """The same on every rank."""
        self.measured: tuple[int, ...] | None = None
        """Under auto, once it has timed a batch: how many micro-batches of it each rank now gets."""

    def timing(self, samples: int | None) -> AbstractContextManager[None]:
        """Around the passes of a micro-batch of `samples`, or with None around loading."""
        return nullcontext()

    def finished(self, sizes: tuple[int, ...], step: int | None) -> None:
        """All ranks call it after each step, or with None after scoring a batch, with its micro-batches' `sizes`."""
