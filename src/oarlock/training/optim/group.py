"""The optimizer and its schedule: stepping them, and their state under the plain model's names."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Mapping, Set
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from oarlock.checkpoint import values
from oarlock.checkpoint.folder import Checkpoint
from oarlock.checkpoint.tensor_files import read_whole
from oarlock.config.resolve import flag
from oarlock.config.training import Settings
from oarlock.errors import BadInput
from oarlock.shards import Part, Region
from oarlock.task import Task
from oarlock.training.optim import factory, schedules


class Updater:
    def __init__(self, optimizer: Optimizer, trainable: Mapping[str, Part]) -> None:
        self.optimizer, self._trainable = optimizer, trainable
        self._first_values = self._group_values()
        self._scheduled = self._group_values()
        self._by_hand: list[set[str]] = [set() for _ in optimizer.param_groups]
        self._scheduler: LRScheduler | None = None
        self._stepping = False
        self._first_state = {tensor: copy.deepcopy(state) for tensor, state in optimizer.state.items()}
        optimizer.register_step_pre_hook(self._refuse_direct_step)

    def _refuse_direct_step(self, *_: Any) -> None:
        if not self._stepping:
            raise BadInput(
                "optimizer.step() would use gradients that the ranks have not shared; "
                "call engine.backward(loss) and then engine.update()"
            )

    def _group_values(self) -> list[dict[str, Any]]:
        return [
            {key: value for key, value in group.items() if isinstance(value, int | float | tuple)}
            for group in self.optimizer.param_groups
        ]

    def start_schedule(
        self,
        task: Task,
        settings: Settings,
        explicit: Set[str],
        lr_factor: float,
        lengths: tuple[int | None, int | None],
        updates: int,
    ) -> None:
        """Bring a new schedule to where it is after `updates`. `lengths` are of the run and of an epoch."""
        for group, first in zip(self.optimizer.param_groups, self._first_values, strict=True):
            group.pop("initial_lr", None)
            group.update(first)
            group["lr"] = group["lr"] * lr_factor
        self._scheduler = self._own_schedule(task, lengths[0], explicit)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*lr_scheduler.step")
            if self._scheduler:
                # Replayed, because a scheduler's own state can hold functions.
                for _ in range(updates):
                    self._scheduler.step()
            elif factor := built_in_factor(settings, explicit, lengths):
                self._scheduler = LambdaLR(self.optimizer, lambda update: factor(update + updates))
        self._scheduled = self._group_values()

    def _own_schedule(self, task: Task, total_steps: int | None, explicit: Set[str]) -> LRScheduler | None:
        if type(task).schedule is Task.schedule:
            return None
        if total_steps is None:
            raise BadInput(
                "the task's schedule() needs the run's length, and the data set has none; add --steps"
            )
        scheduler = task.schedule(self.optimizer, total_steps)
        if scheduler is None:
            return None
        if not isinstance(scheduler, LRScheduler) or isinstance(scheduler, ReduceLROnPlateau):
            raise BadInput(
                f"schedule() should return a torch scheduler that steps once per update, not a "
                f"{type(scheduler).__name__}; a callback can change the rate after an evaluation"
            )
        for name in explicit & set(schedules.SETTINGS):
            raise BadInput(f"the task has its own schedule(); leave out {flag(name)}")
        return scheduler

    def overridden(self, settings: Settings, explicit: Set[str]) -> list[str]:
        """The given settings whose values a task's own schedule, such as OneCycleLR, has replaced."""
        group = self.optimizer.param_groups[0]
        held = {
            "lr": (self._first_values[0]["lr"], "initial_lr", "max_lr"),
            "momentum": (settings.momentum, "base_momentum", "max_momentum"),
        }
        return [
            name
            for name, (value, *keys) in held.items()
            if name in explicit and keys[1] in group and value not in map(group.get, keys)
        ]

    @property
    def lr(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def step(self) -> None:
        factory.give_fused_sgd_its_buffers(self.optimizer)
        self._stepping = True
        try:
            self.optimizer.step()
        finally:
            self._stepping = False
        if self._scheduler:
            self._note_changes_by_hand()
            self._scheduler.step()
            self._scheduled = self._group_values()

    def forget(self) -> None:
        """As if the optimizer had never stepped."""
        self.optimizer.state.clear()
        self.optimizer.state.update(
            {tensor: copy.deepcopy(state) for tensor, state in self._first_state.items()}
        )

    def _note_changes_by_hand(self) -> None:
        for keys, now, scheduled in zip(self._by_hand, self._group_values(), self._scheduled, strict=False):
            keys.update(key for key, value in now.items() if scheduled.get(key) != value)

    def changed_by_hand(self) -> Any:
        """Values, such as a rate, that a callback has put in the optimizer's groups."""
        self._note_changes_by_hand()
        groups = zip(self._by_hand, self.optimizer.param_groups, strict=False)
        return values.encode(
            [{key: group[key] for key in keys} for keys, group in groups], "an optimizer group"
        )

    def state(self) -> tuple[dict[str, Part], dict[str, Any]]:
        """Tensors and other values, each under PARAMETER/NAME."""
        tensors, others = {}, {}
        for name, part in self._trainable.items():
            # One of the ranks that share a parameter saves what is not split with it.
            saves_unsplit = part.owned and all(spans and spans[0][0] == 0 for spans in part.region.spans)
            for key, value in self.optimizer.state.get(part.tensor, {}).items():
                if isinstance(value, Tensor) and value.shape == part.tensor.shape:
                    tensors[f"{name}/{key}"] = Part(value, part.region, part.owned)
                elif isinstance(value, Tensor):
                    tensors[f"{name}/{key}"] = Part(value, Region.whole(value.shape), saves_unsplit)
                elif saves_unsplit:
                    others[f"{name}/{key}"] = value
        return tensors, others

    def load(self, checkpoint: Checkpoint, changed_by_hand: Any, overruled: Set[str]) -> None:
        """Settings that were changed for this resume are `overruled`, and win over values set by hand."""
        files = checkpoint.tensors("optimizer")
        states: dict[str, dict[str, Any]] = defaultdict(dict)
        self.optimizer.state.clear()
        for stored, (dtype, shape) in files.specs.items():
            name, _, key = stored.rpartition("/")
            # A scalar parameter's `step` must not follow it to the GPU, where each update would wait to read it.
            if (part := self._trainable.get(name)) and shape and tuple(shape) == part.region.shape:
                states[name][key] = local = torch.empty_like(part.tensor, dtype=dtype, requires_grad=False)
                files.read_into(stored, part.region, local)
            elif part:
                states[name][key] = read_whole(files, stored)
        for stored, value in checkpoint.manifest["optimizer_values"].items():
            name, _, key = stored.rpartition("/")
            states[name][key] = values.decode(value)
        names = {part.tensor: name for name, part in self._trainable.items()}
        in_order = [names.get(tensor) for group in self.optimizer.param_groups for tensor in group["params"]]
        # torch's own loader puts each state on the device, and in the dtype, that the optimizer wants.
        whole = self.optimizer.state_dict()
        whole["state"] = {place: states[name] for place, name in enumerate(in_order) if name in states}
        self.optimizer.load_state_dict(whole)
        for group, changed in zip(self.optimizer.param_groups, values.decode(changed_by_hand), strict=False):
            group.update({key: value for key, value in changed.items() if key not in overruled})


def built_in_factor(
    settings: Settings, explicit: Set[str], lengths: tuple[int | None, int | None]
) -> schedules.Factor | None:
    for name in (
        explicit & {"decay_steps", "decay_epochs", "decay_factor"} if settings.schedule != "step" else ()
    ):
        raise BadInput(f"{flag(name)} applies to the step schedule; add --schedule step")
    warms_up = settings.warmup_steps or settings.warmup_epochs or settings.warmup_shape != "linear"
    for name, applies, advice in [
        (
            "warmup_shape",
            settings.schedule in ("constant", "linear", "cosine"),
            "the constant, linear and cosine schedules",
        ),
        ("warmup_from", warms_up and settings.schedule not in ("noam", "one-cycle"), "a plain warm-up"),
        ("decay_to", settings.schedule in ("linear", "cosine"), "the linear and cosine schedules"),
        ("schedule_steps", settings.schedule in ("linear", "cosine", "one-cycle"), "a schedule that ends"),
    ]:
        if name in explicit and not applies:
            raise BadInput(f"{flag(name)} applies to {advice}; leave it out")
    if settings.schedule == "constant" and not warms_up:
        return None
    return schedules.factor(settings, *lengths)
