"""What a callback or the plateau schedule has changed in a parameter group, kept through the schedulers' steps.

Most schedulers compute the rate from its first value, and would undo a change. So they see only their own rate, and a
change to it is kept as a factor on that. Any other value stays as it was set.

In a run without either, a change comes from the user's own loop, and the schedulers treat it as in a plain loop.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from oarlock.checkpoint.folder import Checkpoint
from oarlock.checkpoint.save import Snapshot
from oarlock.training.state import Stateful

Group = dict[str, Any]


def plain_values(group: Group) -> dict[str, Any]:
    return {key: value for key, value in group.items() if isinstance(value, int | float | tuple)}


class GroupChanges:
    def __init__(self, group: Group, are_kept: Callable[[], bool]) -> None:
        """`group` is as its scheduler has left it."""
        self._are_kept = are_kept
        self._last_factor, self._ratio, self._repeats = 1.0, 1.0, 0
        self._keys: set[str] = set()
        self._factor: float | None = None
        self._scheduled = float(group["lr"]) if isinstance(group["lr"], int | float) else None
        """None for a rate that is a tensor, which schedulers change in place."""
        self._last = plain_values(group)

    def _note(self, group: Group) -> None:
        if self._scheduled is not None:
            group["lr"] = float(group["lr"])  # a callback may have computed it with torch or NumPy
        now = plain_values(group)
        changed = {key for key, value in now.items() if self._last.get(key) != value}
        has_new_rate = "lr" in changed and (self._are_kept() or self._factor is not None)
        if has_new_rate and self._scheduled:
            self._factor = now["lr"] / self._scheduled
            self._keys.discard("lr")
            changed.remove("lr")
        elif has_new_rate:
            self._factor = None  # none leads away from 0, so this rate stays as it is
        self._keys |= changed
        self._last = now

    @property
    def compounds(self) -> bool:
        """Whether the rate was multiplied by one number after each of the last steps."""
        return self._repeats >= 4

    @contextmanager
    def kept(self, group: Group) -> Iterator[None]:
        """Around the schedulers' step."""
        self._note(group)
        ratio = (self._factor or 1) / self._last_factor
        self._repeats = (1 + self._repeats * math.isclose(ratio, self._ratio)) * (ratio != 1)
        self._ratio, self._last_factor = ratio, self._factor or 1
        by_hand, factor = {key: group[key] for key in self._keys if self._are_kept()}, self._factor
        if factor is not None:
            group["lr"] = self._scheduled
        yield
        if self._scheduled is not None:
            self._scheduled = float(group["lr"])
        if factor is not None:
            group["lr"] *= factor
        group.update(by_hand)
        self._last = plain_values(group)

    def values(self, group: Group) -> dict[str, Any]:
        """The changed ones, apart from a rate that is kept."""
        self._note(group)
        return {key: group[key] for key in sorted(self._keys) if key != "lr" or not self._are_kept()}

    def rate(self, group: Group) -> dict[str, Any] | None:
        """A changed rate, for `restore`."""
        self._note(group)
        if self._factor is None and not ("lr" in self._keys and self._are_kept()):
            return None
        return {"lr": group["lr"], "scheduled": self._scheduled, "factor": self._factor}

    def overlook(self, group: Group) -> None:
        """Let the schedulers' next step undo what has changed since the last."""
        self._last = plain_values(group)

    def restore(self, group: Group, values: Mapping[str, Any], rate: Mapping[str, Any] | None) -> None:
        group.update(values)
        self._keys |= values.keys() - {"lr"}
        if rate and rate["factor"] is None:
            self._keys.add("lr")
            group["lr"] = self._last["lr"] = rate["lr"]
        elif rate and self._scheduled is not None:
            self._factor = rate["factor"]
            is_same = rate["scheduled"] == self._scheduled
            group["lr"] = self._last["lr"] = rate["lr"] if is_same else self._scheduled * rate["factor"]


class ChangedRates(Stateful):
    """Saved apart from the optimizers, so that a silo keeps them although its optimizers start afresh."""

    def __init__(self, current: Callable[[], list[dict[str, Any] | None]]) -> None:
        self._current = current
        self._loaded: list[dict[str, Any] | None] = []

    def save(self, snapshot: Snapshot) -> None:
        if any(rates := self._current()):
            snapshot.training["changed_rates"] = rates

    def load(self, checkpoint: Checkpoint) -> None:
        self._loaded = checkpoint.training.get("changed_rates", [])

    def take(self) -> list[dict[str, Any] | None]:
        """Those that were loaded since the last call."""
        loaded, self._loaded = self._loaded, []
        return loaded
