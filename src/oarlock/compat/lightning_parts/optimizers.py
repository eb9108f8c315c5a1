"""`configure_optimizers`: its forms, and schedulers that step by the epoch in a loop that steps them by the update."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from oarlock.errors import BadInput, listing, suggest

_KEYS = {"scheduler", "interval", "frequency", "monitor", "strict", "name", "reduce_on_plateau"}
_OF_SCHEDULERS = ("initial_lr", "max_lr", "min_lr")
_PLACE = "lightning_group"


@dataclass(frozen=True)
class _Entry:
    scheduler: Any
    interval: str
    frequency: int
    monitor: str | None


class Configured:
    """The module's optimizer, and its schedulers as they were made. Each start or resume gets copies of those."""

    def __init__(self, module: Any) -> None:
        self._module, made = module, module.configure_optimizers()
        optimizers, schedulers, monitor = _unpacked(made)
        if len(optimizers) != 1 or not isinstance(optimizers[0], Optimizer):
            raise BadInput(
                "configure_optimizers() should give one torch optimizer, as Lightning's automatic optimization "
                f"needs, not {listing(type(each).__name__ for each in optimizers) or None}"
            )
        self.optimizer: Optimizer = optimizers[0]
        self._entries = [_entry(each, monitor) for each in schedulers]
        if any(entry.scheduler.optimizer is not self.optimizer for entry in self._entries):
            raise BadInput("configure_optimizers() gives a scheduler of an optimizer that it does not return")
        plateaus = [entry for entry in self._entries if isinstance(entry.scheduler, ReduceLROnPlateau)]
        if plateaus and (self._entries[1:] or (plateaus[0].interval, plateaus[0].frequency) != ("epoch", 1)):
            raise BadInput(
                "ReduceLROnPlateau steps after each validation here, and alone; leave out its interval, its "
                "frequency and other schedulers"
            )
        self.monitor = plateaus[0].monitor if plateaus else None
        self._first = [dict(group) for group in self.optimizer.param_groups]
        # A warm-up has lowered the learning rate already, and --lr must act on the peak.
        for place, group in enumerate(self.optimizer.param_groups):
            if self._entries:
                # --no-decay may yet split a group, and both halves follow its schedule.
                group.update({"lr": _peak(group), _PLACE: place})
                for key in _OF_SCHEDULERS:
                    group.pop(key, None)

    def scheduler(self, steps_per_epoch: int | None) -> LRScheduler | None:
        if not self._entries:
            return None
        if self.monitor:
            return self._copied(self.optimizer)[0].scheduler  # type: ignore[no-any-return]
        if steps_per_epoch is None and any(entry.interval == "epoch" for entry in self._entries):
            raise BadInput('a scheduler with the interval "epoch" needs a dataset with a length; use "step"')
        stand_in = copy.copy(self.optimizer)
        stand_in.param_groups = [dict(group) for group in self._first]
        return LightningSchedule(self.optimizer, stand_in, self._copied(stand_in), steps_per_epoch)

    def _copied(self, optimizer: Optimizer) -> list[_Entry]:
        return copy.deepcopy(self._entries, {id(self.optimizer): optimizer, id(self._module): self._module})


def _peak(group: Mapping[str, Any]) -> Any:
    return group.get("max_lr", group.get("initial_lr", group["lr"]))


class LightningSchedule(LRScheduler):
    """Steps the module's schedulers when Lightning would, on a stand-in, and passes what they change on."""

    def __init__(
        self,
        optimizer: Optimizer,
        stand_in: Optimizer,
        entries: Sequence[_Entry],
        steps_per_epoch: int | None,
    ) -> None:
        self.optimizer, self._entries, self._per_epoch, self._updates = optimizer, entries, steps_per_epoch, 0
        self._pairs = [
            (each, stand_in.param_groups[each[_PLACE]]) for each in optimizer.param_groups if _PLACE in each
        ]
        self._factors = [ours["lr"] / _peak(theirs) if _peak(theirs) else 1 for ours, theirs in self._pairs]
        for (ours, theirs), factor in zip(self._pairs, self._factors, strict=True):
            ours["lr"] = theirs["lr"] * factor

    def _is_due(self, entry: _Entry) -> bool:
        epoch, index = divmod(self._updates, self._per_epoch) if self._per_epoch else (0, self._updates)
        if entry.interval == "step":
            return (index + 1) % entry.frequency == 0
        return index + 1 == self._per_epoch and (epoch + 1) % entry.frequency == 0

    def step(self, epoch: int | None = None) -> None:
        due = [entry.scheduler for entry in self._entries if self._is_due(entry)]
        self._updates += 1
        if not due:
            return
        before = [dict(theirs) for _, theirs in self._pairs]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*optimizer.step")  # the stand-in never steps
            for scheduler in due:
                scheduler.step()
        for (ours, theirs), old, factor in zip(self._pairs, before, self._factors, strict=True):
            for key in theirs.keys() - {"params", *_OF_SCHEDULERS}:
                if theirs[key] != old.get(key):
                    ours[key] = theirs[key] * factor if key == "lr" else theirs[key]


def _unpacked(made: Any) -> tuple[list[Any], list[Any], str | None]:
    """The optimizers, the schedulers, and a monitor that is named beside them."""
    if isinstance(made, list | tuple) and len(made) == 1:
        [made] = made
    if isinstance(made, Mapping):
        if others := made.keys() - {"optimizer", "lr_scheduler", "monitor"}:
            raise BadInput(
                f"configure_optimizers() gives the key {min(others)}, which Lightning ignores too; a scheduler "
                'and its interval go under "lr_scheduler"'
            )
        schedulers = [made["lr_scheduler"]] if "lr_scheduler" in made else []
        return [made.get("optimizer")], schedulers, made.get("monitor")
    if isinstance(made, list | tuple) and len(made) == 2 and isinstance(made[0], list):
        return made[0], made[1] if isinstance(made[1], list) else [made[1]], None
    return list(made) if isinstance(made, list | tuple) else [made], [], None


def _entry(given: Any, monitor: str | None) -> _Entry:
    config = given if isinstance(given, Mapping) else {"scheduler": given}
    entry = _Entry(
        config.get("scheduler"),
        config.get("interval", "epoch"),
        config.get("frequency", 1),
        config.get("monitor", monitor),
    )
    if others := config.keys() - _KEYS:
        raise BadInput(
            f"the scheduler's configuration has the key {min(others)}{suggest(min(others), _KEYS)}"
        )
    if not isinstance(entry.scheduler, LRScheduler):
        raise BadInput(
            f"configure_optimizers() gives a {type(entry.scheduler).__name__} as a scheduler; use torch's"
        )
    if entry.interval not in ("epoch", "step") or not (
        isinstance(entry.frequency, int) and entry.frequency > 0
    ):
        raise BadInput('a scheduler\'s interval should be "epoch" or "step", and its frequency 1 or more')
    if isinstance(entry.scheduler, ReduceLROnPlateau) and not entry.monitor:
        raise BadInput('ReduceLROnPlateau needs a "monitor" in configure_optimizers()')
    if config.get("reduce_on_plateau") and not isinstance(entry.scheduler, ReduceLROnPlateau):
        raise BadInput("reduce_on_plateau is for a ReduceLROnPlateau here; derive the scheduler from that")
    return entry
