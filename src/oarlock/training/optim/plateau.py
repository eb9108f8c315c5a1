"""Step `ReduceLROnPlateau` schedulers after each validation, and keep their counters in checkpoints."""

import math
from collections.abc import Sequence
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from oarlock.errors import BadInput
from oarlock.training.reports import Report, best_metric_in

_COUNTERS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


class Plateaus:
    def __init__(self, schedulers: Sequence[ReduceLROnPlateau], best_metric: str) -> None:
        """Each follows the best metric if it looks in that direction, and otherwise the validation loss."""
        name, _, mode = best_metric.rpartition(":")
        if mode == "min" and any(each.mode == "max" for each in schedulers):
            raise BadInput(
                f'the task\'s ReduceLROnPlateau has mode="max", and --best-metric is {best_metric}; '
                "name the metric that it should follow, as --best-metric NAME:max"
            )
        self._followed = [(each, name if each.mode == mode else "loss") for each in schedulers]

    def __bool__(self) -> bool:
        return bool(self._followed)

    def step(self, report: Report) -> None:
        for scheduler, name in self._followed:
            scheduler.step(best_metric_in(report, name))

    def state(self) -> list[dict[str, Any]]:
        """The counters as JSON. `best` is left out while it is still infinite."""
        return [
            {"follows": f"{name}:{scheduler.mode}"}
            | {key: value for key in _COUNTERS if math.isfinite(value := getattr(scheduler, key))}
            for scheduler, name in self._followed
        ]

    def load(self, states: Sequence[dict[str, Any]]) -> None:
        """Restore the counters, except of a scheduler that now follows another metric."""
        for (scheduler, name), state in zip(self._followed, states, strict=False):
            if state["follows"] == f"{name}:{scheduler.mode}":
                vars(scheduler).update({key: state[key] for key in _COUNTERS if key in state})
