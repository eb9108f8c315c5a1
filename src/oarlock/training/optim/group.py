"""The task's optimizers with their schedulers, stepped as one, and their state under the plain model's names."""

import copy
import warnings
from collections.abc import Callable, Sequence, Set
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from oarlock import torch_private
from oarlock.checkpoint import values
from oarlock.checkpoint.folder import Checkpoint
from oarlock.checkpoint.save import Snapshot
from oarlock.config.training import Settings
from oarlock.errors import BadInput
from oarlock.parallel.granularity import CheckedHook, has_modes
from oarlock.parallel.optimizer_sharding import OptimizerShards
from oarlock.task import own_parts
from oarlock.training.logging.profiler import Profiler
from oarlock.training.optim import factory, muon, states
from oarlock.training.optim.changes import ChangedRates, GroupChanges, plain_values
from oarlock.training.optim.plateau import Plateaus
from oarlock.training.optim.schedules import Schedule
from oarlock.training.state import Stateful


class OptimizerGroup(Stateful):
    """One optimizer or several, each over parameters of its own. They share one gradient norm and skip together."""

    def __init__(
        self, optimizers: Sequence[Optimizer], shards: OptimizerShards, schedule: Schedule, profiler: Profiler
    ) -> None:
        self.optimizers, self.shards, self._schedule, self._profiler = optimizers, shards, schedule, profiler
        self.kind = "+".join(type(each).__name__ for each in optimizers)
        self._first_values = list(map(plain_values, self.param_groups))
        self._changes = list(map(self._changes_of, self.param_groups))
        self._loaded_by_hand: list[dict[str, Any]] = []
        self._loaded_plateaus: list[dict[str, Any]] = []
        self.rates = ChangedRates(self._changed_rates)
        self._schedulers: list[LRScheduler] = []
        """Those that step after each update."""
        self._built_in: list[LRScheduler] = []
        self.own_schedulers: list[str] = []
        """The classes of the task's own."""
        self.plateaus = Plateaus([], schedule.settings.best_metric)
        self.has_callbacks: Callable[[], bool] = lambda: False
        self._stepping = False
        self._with_modes: list[Any] = list(filter(has_modes, optimizers))
        self._is_training: bool | None = None
        self._added: list[dict[str, Any]] = []
        """The parameter groups that came after `optimizer()`, so that a resume can add them again."""
        self._first_states = [_copied(each.state) for each in optimizers]
        self._first_counters = list(map(states.counters, self.param_groups))
        for optimizer in optimizers:
            optimizer.register_step_pre_hook(self._refuse_direct_step)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def lr(self) -> float:
        return float(self.optimizers[0].param_groups[0]["lr"])

    def describe(self) -> list[str]:
        """For the banner: which parameters `--optimizer muon` has given to which optimizer."""
        if not isinstance(self.optimizers[0], muon.Muon):
            return []
        held = {type(each).__name__: self.shards.held_by[each] for each in self.optimizers}
        return muon.describe(held, self.shards.model.spec.shapes)

    def peak_rates(self, lr_factor: float) -> list[float]:
        """Each group's learning rate, before any schedule. A one-cycle schedule sets its own."""
        return [
            float(group.get("max_lr") or (first["lr"] * lr_factor if "lr" in first else group["lr"]))
            for group, first in zip(self.param_groups, self._first_values, strict=True)
        ]

    def begin_step(self, update: int, loss_scale: float) -> None:
        self._adopt_groups()
        self._check_hooks()
        self.set_mode(training=True)
        self.shards.zero_grad()
        if self.shards.compressor:
            self.shards.compressor.begin_step(update, loss_scale)

    def _check_hooks(self) -> None:
        if not self.shards.is_divided:
            return
        ours, layout = (self._refuse_direct_step, factory.start_late), str(self.shards.model.mesh.layout)
        for table in (table for each in self.optimizers for table in torch_private.own_step_hooks(each)):
            for key, hook in table.items():
                if not (isinstance(hook, CheckedHook) or hook in ours):
                    table[key] = CheckedHook(hook, layout)

    def _adopt_groups(self) -> None:
        known = self.shards.groups
        if not (names := self.shards.adopt_groups()):
            return
        places = [
            (number, group) for number, each in enumerate(self.optimizers) for group in each.param_groups
        ]
        new = [place for place, (_, group) in enumerate(places) if not any(group is each for each in known)]
        for place, parameters in zip(new, names, strict=True):
            first = plain_values(places[place][1])
            self._added.append({"optimizer": places[place][0], "parameters": parameters, "values": first})
            self._first_values.insert(place, first)
            self._first_counters.insert(place, states.counters(places[place][1]))
            self._join_schedule(*places[place])
            self._changes.insert(place, self._changes_of(places[place][1]))

    def _join_schedule(self, number: int, group: dict[str, Any]) -> None:
        """A new group follows the settings' schedule from where that is. A task's own scheduler is the task's."""
        for scheduler in self._built_in:
            if isinstance(scheduler, LambdaLR) and scheduler.optimizer is self.optimizers[number]:
                factor, group["initial_lr"] = scheduler.lr_lambdas[0], group["lr"]
                scheduler.lr_lambdas.append(factor)
                scheduler.base_lrs.append(group["lr"])
                group["lr"] = group["lr"] * factor(scheduler.last_epoch)

    @property
    def has_modes(self) -> bool:
        return bool(self._with_modes)

    def set_mode(self, training: bool) -> None:
        """Switch the optimizers that have `train()` and `eval()`. All ranks call it together."""
        if self._with_modes and self._is_training != training:
            self.shards.model.reshard()
            with self.shards.changing_weights():
                for optimizer in self._with_modes:
                    optimizer.train() if training else optimizer.eval()
            self._is_training = training

    @property
    def can_skip_on_device(self) -> bool:
        """Whether all are fused optimizers with no hooks, which would run even in a skipped step."""
        return self.shards.is_on_device and all(map(self._is_bare_fused, self.optimizers))

    def _is_bare_fused(self, optimizer: Optimizer) -> bool:
        ours = (self._refuse_direct_step, factory.start_late)
        return (
            type(optimizer) in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
            # With dampening, a first step differs from later ones, and the host decides which it is.
            and all(group["fused"] and not group.get("dampening") for group in optimizer.param_groups)
            and all(hook in ours for hook in torch_private.step_hooks(optimizer))
        )

    @property
    def is_seen_by_task(self) -> bool:
        """Whether the task may hold an optimizer or a scheduler, and read its rate in a forward pass."""
        return bool(self._schedulers) and any(own_parts(type(self._schedule.task)))

    def step(self, scale: Tensor | float, unused: Set[str], skip: Tensor | None = None) -> None:
        """Update the weights with the summed gradients times `scale`, unless `skip`, a flag on the device."""
        with self._profiler.phase("update"), self.shards.updating(scale, unused):
            self._stepping = True
            try:
                for optimizer in self.optimizers:
                    factory.give_fused_sgd_its_buffers(optimizer)
                    with nullcontext() if skip is None else torch_private.skipping(optimizer, skip):
                        optimizer.step()
            finally:
                self._stepping = False

    def advance_schedules(self) -> None:
        if not self._schedulers:
            return
        with ExitStack() as contexts:
            for changes, group in zip(self._changes, self.param_groups, strict=False):
                contexts.enter_context(changes.kept(group))
            for scheduler in self._schedulers:
                scheduler.step()
        if any(changes.compounds for changes in self._changes):
            self.shards.model.mesh.world.say_once(
                "warning: a callback multiplies the learning rate at every step, and the changes compound; "
                "for one factor on the schedule, multiply once"
            )

    def _changes_of(self, group: dict[str, Any]) -> GroupChanges:
        return GroupChanges(group, lambda: self.has_callbacks() or bool(self.plateaus))

    def end_step(self, unscale: float | None) -> None:
        """`unscale` turns the step's sums into true gradients. It is None for a skipped step."""
        if self.shards.compressor:
            self.shards.compressor.end_step(unscale)

    def _refuse_direct_step(self, *_: Any) -> None:
        if not self._stepping:
            raise BadInput(
                "optimizer.step() would use gradients that the ranks have not shared; "
                "call engine.backward(loss) and then engine.update()"
            )

    def start_schedule(
        self,
        lr_factor: float,
        total_steps: int | None,
        steps_per_epoch: int | None,
        updates: int,
        overruled: Set[str] = frozenset(),
    ) -> None:
        """Bring new schedulers to where they are after `updates`, and restore what a callback had set by hand.

        A scheduler is replayed, not saved, because its state can hold functions. Settings that the user changed for
        this resume are `overruled`, and win over values set by hand.
        """
        for group, first in zip(self.param_groups, self._first_values, strict=True):
            group.pop("initial_lr", None)
            group.update(first)
            group["lr"] = group["lr"] * lr_factor
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*lr_scheduler.step")
            own, self._built_in = self._schedule.start(self.optimizers, total_steps, steps_per_epoch, updates)
        self.own_schedulers = list(dict.fromkeys(type(each).__name__ for each in own))
        made = [*own, *self._built_in]
        self._schedulers = [each for each in made if not isinstance(each, ReduceLROnPlateau)]
        plateaus = [each for each in made if isinstance(each, ReduceLROnPlateau)]
        self.plateaus = Plateaus(plateaus, self._schedule.settings.best_metric)
        self.plateaus.load(self._loaded_plateaus)
        self._changes = list(map(self._changes_of, self.param_groups))
        by_hand, rates = dict(enumerate(self._loaded_by_hand)), dict(enumerate(self.rates.take()))
        for place, (changes, group) in enumerate(zip(self._changes, self.param_groups, strict=True)):
            kept = {key: value for key, value in by_hand.get(place, {}).items() if key not in overruled}
            changes.restore(group, kept, None if "lr" in overruled else rates.get(place))
            # Earlier releases stored the rate there, also long after such a scheduler had overwritten it.
            if "lr" in kept and any(isinstance(each, LambdaLR) for each in self._schedulers):
                changes.overlook(group)
        self._loaded_by_hand, self._loaded_plateaus, self._is_training = [], [], None

    def overridden(self, settings: Settings, explicit: Set[str]) -> list[str]:
        """The explicit settings whose values a task's own schedule, such as OneCycleLR, has replaced."""
        group = self.param_groups[0]
        held = {
            "lr": (self._first_values[0]["lr"], "initial_lr", "max_lr"),
            "momentum": (settings.momentum, "base_momentum", "max_momentum"),
        }
        return [
            name
            for name, (value, *keys) in held.items()
            if name in explicit and keys[1] in group and value not in map(group.get, keys)
        ]

    def _changed_rates(self) -> list[dict[str, Any] | None]:
        self._adopt_groups()
        return [changes.rate(group) for changes, group in zip(self._changes, self.param_groups, strict=True)]

    def save(self, snapshot: Snapshot) -> None:
        self._adopt_groups()
        if self.plateaus:
            snapshot.training["plateaus"] = self.plateaus.state()
        if self._added:
            snapshot.training["added_groups"] = values.encode(self._added, "an optimizer group")
        if any(own := [self._own_entries(each) for each in self.optimizers]):
            snapshot.training["optimizer_entries"] = own
        if self._with_modes:
            snapshot.training["optimizer_is_training"] = bool(self._is_training)
        by_hand = [
            changes.values(group) for changes, group in zip(self._changes, self.param_groups, strict=True)
        ]
        snapshot.training.update(
            optimizer=self.kind, optimizer_groups=values.encode(by_hand, "an optimizer group")
        )
        if any(counters := list(map(states.counters, self.param_groups))):
            snapshot.training["optimizer_counters"] = values.encode(counters, "an optimizer group")
        states.save(self.optimizers, self.shards.optimized, snapshot)

    def _own_entries(self, optimizer: Optimizer) -> dict[str, Any]:
        """What a subclass adds to `state_dict()`. A tensor might be this rank's shard, so none is taken."""
        if type(optimizer).state_dict is Optimizer.state_dict:
            return {}
        entries = {}
        for key, value in optimizer.state_dict().items():
            leaves = torch_private.tree_flatten(value)[0]
            if key in ("state", "param_groups"):
                continue
            if all(isinstance(each, str | int | float | None) for each in leaves):
                entries[key] = values.encode(value, key)
            else:
                self.shards.model.mesh.world.say_once(
                    f"warning: checkpoints lack {key} of {type(optimizer).__name__}'s state_dict(), so a resume resets "
                    "it; keep tensors in the optimizer's state of each parameter"
                )
        return entries

    def check(self, checkpoint: Checkpoint) -> None:
        if self.kind != checkpoint.training["optimizer"]:
            raise BadInput(
                f"{checkpoint.path} was trained with {checkpoint.training['optimizer']}, and cannot continue with "
                f"{self.kind}; start a new run from its weights with --init-from"
            )

    def load(self, checkpoint: Checkpoint) -> None:
        """Call `start_schedule` afterwards."""
        files, parts = checkpoint.tensors("optimizer"), self.shards.optimized
        if "optimizer" not in checkpoint.training and not files.specs:
            return  # a silo's round that kept no optimizer
        self._add_again(values.decode(checkpoint.training.get("added_groups", [])))
        for optimizer in self.optimizers:
            optimizer.state.clear()
        # Without any state, this only sets their flags. Checkpoints of the first releases are in training mode.
        self._is_training = None
        self.set_mode(checkpoint.training.get("optimizer_is_training", True))
        stored = states.read(checkpoint, parts)
        names = {part.tensor: name for name, part in parts.items()}
        own = checkpoint.training.get("optimizer_entries") or [{}] * len(self.optimizers)
        for optimizer, entries in zip(self.optimizers, own, strict=True):
            in_order = [names.get(tensor) for group in optimizer.param_groups for tensor in group["params"]]
            # torch's own loader puts each state on the device, and in the dtype, that the optimizer wants.
            state_dict = optimizer.state_dict() | {key: values.decode(each) for key, each in entries.items()}
            state_dict["state"] = {
                place: stored[name] for place, name in enumerate(in_order) if name in stored
            }
            optimizer.load_state_dict(state_dict)
        self.shards.follow_reload()
        counters = values.decode(checkpoint.training.get("optimizer_counters", []))
        for group, wanted in zip(self.param_groups, counters, strict=False):
            states.set_counters(group, wanted)
        self._loaded_by_hand = values.decode(checkpoint.training.get("optimizer_groups", []))
        self._loaded_plateaus = checkpoint.training.get("plateaus", [])

    def _add_again(self, groups: list[dict[str, Any]]) -> None:
        self._adopt_groups()
        for group in groups[len(self._added) :]:
            parameters = list(map(self.shards.model.module.get_parameter, group["parameters"]))
            self.optimizers[group["optimizer"]].add_param_group({**group["values"], "params": parameters})
            self._adopt_groups()

    def reset(self) -> None:
        """As if no optimizer had ever stepped."""
        for optimizer, first in zip(self.optimizers, self._first_states, strict=True):
            optimizer.state.clear()
            optimizer.state.update(_copied(first))
        for group, counters in zip(self.param_groups, self._first_counters, strict=False):
            states.set_counters(group, counters)


def _copied(by_tensor: dict[Tensor, Any]) -> dict[Tensor, Any]:
    return {tensor: copy.deepcopy(state) for tensor, state in by_tensor.items()}
