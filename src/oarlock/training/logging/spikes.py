"""Notice a step whose loss or gradient norm leaps or is not finite, and print the command that replays it.

It reads only the reports that the loop has read anyway.
"""

import itertools
import math
import shlex
import statistics
from collections import deque
from collections.abc import Callable
from pathlib import Path

from oarlock.training.reports import Report
from oarlock.training.step import OVERFLOW

_LEAST_HISTORY, _HISTORY = 4, 100
_QUIET_STEPS, _MOST_NOTICES = 10, 3


class _Series:
    """The earlier values of the loss, or of the gradient norm."""

    def __init__(self, least_leap: float, is_resumed: bool) -> None:
        self._least_leap, self._is_resumed = least_leap, is_resumed
        self._recent: deque[float] = deque(maxlen=_HISTORY)
        self._peak, self._leapt = 0.0, False

    @property
    def usual(self) -> float:
        return statistics.median(self._recent)

    def leaps_to(self, value: float, share: float) -> bool:
        """Take the next value, of a batch that has `share` of the full size."""
        # One hard sample weighs more in a short last batch.
        leaps = self._is_leap(value * share)
        # A lone leap is not kept, as it would hide the next. A new level is.
        if not leaps or self._leapt:
            self._recent.append(value)
            self._peak = max(self._peak, value)
        self._leapt = leaps
        return leaps

    def _is_leap(self, value: float) -> bool:
        recent = self._recent
        if len(recent) < _LEAST_HISTORY or value <= self._least_leap * max(recent) or self.usual <= 0:
            return False
        # A few values say little about the noise.
        doubt = 1 + 20 / len(recent)
        # A well-fitted model's batches differ by orders of magnitude, but stay near the untrained one's at worst.
        if value > 2 * doubt * self._peak * (10 if self._is_resumed else 1):
            return True
        if min(recent) <= 0:
            return False
        noise = statistics.fmean(abs(math.log(new / old)) for old, new in itertools.pairwise(recent))
        return math.log(value / self.usual) > 6 * doubt * noise


class Spikes:
    def __init__(self, run: Path, first_step: int, say: Callable[[str], None]) -> None:
        # The command is often run later, and from another directory.
        self._run, self._say = shlex.quote(str(run.absolute())), say
        self._series = {"loss": _Series(1.5, first_step > 0), "gradient norm": _Series(5, first_step > 0)}
        self._full_batch = 0
        self._noticed: dict[str, list[int]] = {"leap": [], "not finite": []}
        self._first_bad_step: int | None = None

    def add(self, report: Report) -> None:
        # DP-SGD's steps cannot be replayed.
        if report.epsilon is not None or report.counts.get("loss") == 0:
            return
        # fp16's gradients overflow as a matter of course, but the loss of such a step may still be a spike.
        if report.skipped not in (None, OVERFLOW):
            if self._first_bad_step is None:
                self._first_bad_step = report.step
                self._notice("not finite", report.step, "was not finite")
            return
        self._first_bad_step, self._full_batch = None, max(self._full_batch, report.samples)
        share = report.samples / self._full_batch
        values = zip(self._series.items(), (report.loss, report.grad_norm or 0.0), strict=True)
        leaps = [
            f"{name} {value:.4g} (usually {series.usual:.4g})"
            for (name, series), value in values
            if math.isfinite(value) and series.leaps_to(value, share)
        ]
        if leaps:
            self._notice("leap", report.step, f"is a spike: {' and '.join(leaps)}")

    def diverged(self, step: int) -> None:
        """The run ends at `step`, whose report never came. Name the first of its bad steps, if that is still due."""
        if (first := self._first_bad_step or step) not in self._noticed["not finite"]:
            self._say(self._message(first, "was not finite"))

    def _notice(self, kind: str, step: int, what: str) -> None:
        earlier = self._noticed[kind]
        if len(earlier) < _MOST_NOTICES and not (earlier and step - earlier[-1] <= _QUIET_STEPS):
            earlier.append(step)
            is_last = len(earlier) == _MOST_NOTICES
            self._say(self._message(step, what + ", the last such step to be pointed out" * is_last))

    def _message(self, step: int, what: str) -> str:
        return f"step {step} {what}; to see its samples, run\n  oarlock replay {self._run} --step {step}"
