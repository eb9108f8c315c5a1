"""`--patience`: count the validations since the best metric last improved."""

import math
from typing import Any

from oarlock.training.reports import Report, best_metric_in


class Patience:
    """Early stopping. It keeps its own best value, since best.safetensors may be newer than a resumed checkpoint."""

    def __init__(self, limit: int | None, rule: str, notes: dict[str, Any]) -> None:
        """Checkpoints hold `notes`. It counts without a `limit` too, which a resume may add."""
        self._limit, self._notes = limit, notes
        self._name, _, self._direction = rule.rpartition(":")
        if notes.get("rule") != rule:
            notes.update(rule=rule, best=None, since=0)

    def count(self, report: Report) -> None:
        value, best = best_metric_in(report, self._name), self._notes["best"]
        sign = 1 if self._direction == "max" else -1
        if math.isfinite(value) and (best is None or sign * value > sign * best):
            self._notes.update(best=value, since=0)
        else:
            self._notes["since"] += 1

    @property
    def has_run_out(self) -> bool:
        return self._limit is not None and self._notes["since"] >= self._limit

    def __str__(self) -> str:
        since = self._notes["since"]
        return f"{self._name} has not improved in {since} validation{'s' * (since != 1)}"
