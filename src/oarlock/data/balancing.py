"""Decide from the ranks' measured speeds when to change their shares. There are no clocks or collectives here.

New shares are held against each of the last steps: would that step have been faster with them? A large gain needs few
steps of evidence, and a small one many, so a rank that turns slow is relieved soon, and noise changes nothing.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.data.shares import Shares


class _Evidence(NamedTuple):
    """Of the last `steps`, at least `wins` would have been `gain` times as fast."""

    steps: int
    wins: int
    gain: float


_ENOUGH = (_Evidence(4, 4, 1.4), _Evidence(12, 11, 1.15), _Evidence(48, 34, 1.04))
_MEMORY = 200
"""For each two changes within so many steps, the quickest kind of evidence no longer counts."""


class Balancer:
    def __init__(self, ranks: int) -> None:
        self.shares = self._equal = Shares((1,) * ranks, one_each=True)
        self._costs: deque[NDArray[np.float64]] = deque(maxlen=_ENOUGH[-1].steps)
        self._steps, self._changed_at = 0, deque[int](maxlen=2 * len(_ENOUGH) - 2)
        self.speeds = (1.0,) * ranks
        """Relative to the fastest rank's, in the steps that led to the last change."""

    def add(self, costs: Sequence[float]) -> None:
        """One step's seconds for a sample, on each rank."""
        self._steps += 1
        # Steps differ in their work, so only the proportions count.
        self._costs.append(np.array(costs) / np.median(costs))

    def steady_speeds(self) -> tuple[float, ...] | None:
        """None until the shares have lasted for a while."""
        return _speeds(np.array(self._costs)) if len(self._costs) == self._costs.maxlen else None

    def rebalance(self, sizes: Sequence[int]) -> bool:
        """Change `shares` if there is enough evidence, for batches with micro-batches of these `sizes`."""
        recent = sum(self._steps - step < _MEMORY for step in self._changed_at)
        for evidence in _ENOUGH[recent // 2 :]:
            if len(self._costs) < evidence.steps:
                break
            costs = np.array(self._costs)[-evidence.steps :]
            if better := self._better(costs, sizes, evidence):
                self.shares, self.speeds = better, _speeds(costs)
                self._costs.clear()
                self._changed_at.append(self._steps)
                return True
        return False

    def _better(self, costs: NDArray[np.float64], sizes: Sequence[int], evidence: _Evidence) -> Shares | None:
        def seconds(shares: Shares) -> NDArray[np.float64]:
            samples = np.bincount(shares.owners(len(sizes)), sizes, minlength=costs.shape[1])
            return np.asarray((costs * samples).max(axis=1))

        counts = Shares(_speeds(costs), one_each=True).counts(len(sizes))
        if not all(counts):
            return None
        best, gain = Shares(counts, one_each=True), evidence.gain
        # A rank that has recovered gets all its work back, however little that gains.
        if np.median(seconds(self._equal) / seconds(best)) < _ENOUGH[-1].gain:
            best, gain = self._equal, 1.0 if evidence is _ENOUGH[-1] else gain
        wins = np.count_nonzero(seconds(self.shares) > gain * seconds(best))
        return best if wins >= evidence.wins else None


def _speeds(costs: NDArray[np.float64]) -> tuple[float, ...]:
    usual = np.median(costs, axis=0)
    return tuple((usual.min() / usual).tolist())
