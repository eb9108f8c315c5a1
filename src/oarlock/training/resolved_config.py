"""Resolve a run's settings: the user's over a checkpoint's over the task's defaults, then the hardware's choices."""

import dataclasses
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from oarlock.checkpoint import references
from oarlock.checkpoint.folder import Checkpoint
from oarlock.checkpoint.save import Snapshot
from oarlock.config import resuming
from oarlock.config.layout import Layout
from oarlock.config.resolve import as_json, checked, flag, layered, names, only
from oarlock.config.resuming import OF_COMPRESSION, OF_THE_JOB, SAVED, spelled
from oarlock.config.training import Precision, Settings, TaskSettings, Values
from oarlock.errors import BadInput
from oarlock.parallel.mesh import Mesh
from oarlock.task import Task, own_parts
from oarlock.training import rank_shares
from oarlock.training.state import Stateful, TrainState

_TASK_DEFAULTS = (SAVED - names(TaskSettings) - {"callbacks"}) | {
    "workers",
    "bucket_mb",
    "compile",
    "deterministic",
    "recompute",
    "activation_checkpointing",
    "init_from",
}
_OVER_OWN_OPTIMIZER = frozenset({"lr", "weight_decay", "momentum", "nesterov"})
_GROUP_KEYS = {"lr_scaling": "lr", "momentum": "betas", "beta2": "betas", "adam_epsilon": "eps"}
_OF_FP16 = {"loss_scale", "loss_scale_window", "loss_scale_hysteresis", "least_loss_scale"}


def defaults_of(task: Task) -> Values:
    """Return the task's `defaults()`, refusing those that depend on where it runs."""
    source = f"{type(task).__name__}.defaults()"
    values = checked(task.defaults(), source)
    if "callbacks" in values:
        raise BadInput(f"{source} sets callbacks; return them from the task's callbacks()")
    if others := values.keys() - _TASK_DEFAULTS:
        raise BadInput(
            f"{source} sets {min(others)}, which depends on where the task runs; give it as a flag"
        )
    return values


@dataclass(frozen=True)
class Resolved:
    """The values that depend on the hardware unless they are set. A resume takes them from its checkpoint."""

    batch_size: int
    micro_batch_size: int
    precision: Precision
    lr_factor: float


class ResolvedConfig(Stateful):
    """A run's merged settings. They are saved in checkpoints, and checked against them on resume."""

    resolved: Resolved
    """Known after `resolve`, since it depends on the model."""
    has_default_micro_batch: bool

    def __init__(
        self,
        task: Task,
        explicit: Values,
        resumed: Checkpoint | None = None,
        *,
        begun: dict[str, Any] | None = None,
        defaults: Values | None = None,
        pinned: Resolved | None = None,
    ) -> None:
        """Merge the layers of settings.

        `begun` is `described()` from an earlier attempt that ended before its first checkpoint. `defaults` replaces
        the task's own, and `pinned` replaces what the hardware would decide.
        """
        self._task, self._resumed, self._begun, self._pinned = type(task), resumed, begun, pinned
        earlier = resumed.training if resumed else begun
        saved, explicit_before = saved_layers(earlier) if earlier else ({}, {})
        compression = only(_job_of(earlier), OF_COMPRESSION) if earlier else {}
        self.values = layered(
            defaults_of(task) if defaults is None else defaults, saved, compression, explicit
        )
        self._given = frozenset(layered(explicit_before, explicit))
        # An earlier flag cannot be left out, so it is never refused: like a default, it counts where it applies.
        still_binding = _OVER_OWN_OPTIMIZER if own_parts(type(task))[0] else frozenset()
        self.explicit = frozenset(explicit) | (self._given & still_binding)
        """The settings that the user asks for, not the task. Each must be honoured or refused."""
        self.settings = Settings(**self.values)

    def resolve(self, mesh: Mesh, model_precision: Precision, least_micro_batch: int) -> Resolved:
        """Decide the batch sizes, the precision and the learning-rate factor, and store them in `resolved`."""
        settings, world = self.settings, mesh.world
        rank_shares.check(settings, world.size)
        found = self._pinned or _resolve(
            settings, mesh.layout, world.device, model_precision, least_micro_batch
        )
        if self._begun:
            # With no work to lose, settings that contradict the earlier attempt simply replace it.
            with suppress(BadInput):
                found = _continued(found, settings, self._begun)
        self.resolved = _continued(found, settings, self._resumed.training) if self._resumed else found
        if self.resolved.precision != "fp16" and not settings.amp:
            for name in sorted(self.explicit & _OF_FP16):
                world.say_once(f"{flag(name)} applies to fp16, and this run is in {self.resolved.precision}")
        is_inherited = self._resumed or self._pinned or self._begun
        self.has_default_micro_batch = not (settings.micro_batch_size or is_inherited)
        if self._resumed:
            self._announce(self._resumed, world.say)
        return self.resolved

    def _announce(self, resumed: Checkpoint, say: Callable[[str], None]) -> None:
        training = resumed.training
        among = SAVED | OF_THE_JOB if "job" in training else SAVED
        if changes := resuming.changes(saved_layers(training)[0] | _job_of(training), self.values, among):
            say(f"this resume continues with {', '.join(changes)}")
        if (
            self.settings.init_from
            and "init_from" in self.explicit
            and references.KEY not in resumed.manifest
        ):
            say(f"--init-from is not used, since the weights come from {resumed.path}")

    def check_length(self, state: TrainState) -> None:
        """Refuse a new length that the resumed run has passed already."""
        changed = self.changed_since(self._resumed) if self._resumed else set()
        for name, reached in (("steps", state.steps), ("epochs", state.epoch)):
            if name in changed and (wanted := getattr(self.settings, name)) < reached:
                raise BadInput(
                    f"the run is past {flag(name)} {wanted}; give {reached} or more, "
                    "or name an earlier checkpoint after --resume"
                )

    def described(self, wanted: frozenset[str] = SAVED) -> dict[str, Any]:
        """Return the `wanted` settings and the resolved values, as a checkpoint stores them."""
        return {
            "task": self._task.__name__,
            "built_in": self._task.__module__.startswith("oarlock.tasks."),
            "settings": as_json(only(self.values, wanted)),
            "given": sorted(self._given & wanted),
            "job": as_json(only(self.values, OF_THE_JOB)),
            "resolved": dataclasses.asdict(self.resolved),
        }

    def changed_since(self, checkpoint: Checkpoint) -> set[str]:
        """The names of the changed settings, and of the keys that they set in an optimizer's groups."""
        before = saved_layers(checkpoint.training)[0]
        changed = {name for name, value in self.values.items() if before.get(name) != value}
        return changed | {_GROUP_KEYS[name] for name in changed & _GROUP_KEYS.keys()}

    def save(self, snapshot: Snapshot) -> None:
        snapshot.training.update(self.described())

    def check(self, checkpoint: Checkpoint) -> None:
        precision = _continued(self.resolved, self.settings, checkpoint.training).precision
        if precision != self.resolved.precision:
            raise BadInput(f"{checkpoint.path} was trained in {precision}; give the Engine that precision")

    def load(self, checkpoint: Checkpoint) -> None:
        self.resolved = _continued(self.resolved, self.settings, checkpoint.training)


def _resolve(
    settings: Settings,
    layout: Layout,
    device: torch.device,
    model_precision: Precision,
    least_micro_batch: int,
) -> Resolved:
    ranks = len(settings.towers.split(",")) if settings.towers else layout.dp or 1
    per_rank = settings.batch_size_per_rank
    batch_size = per_rank * ranks if per_rank else settings.batch_size
    # A pipeline is full only with several micro-batches for each of its ranks.
    passes = ranks * (2 * layout.pp if layout.pp > 1 else 1)
    if settings.rank_shares:
        passes *= rank_shares.MICRO_BATCHES_A_RANK
    micro_batch_size = settings.given_micro_batch_size or max(
        least_micro_batch, math.ceil(batch_size / passes)
    )
    precision = _best_half(device) if settings.amp else settings.precision or model_precision
    lr_factor = {None: 1.0, "linear": float(ranks), "sqrt": math.sqrt(ranks)}[settings.lr_scaling]
    return Resolved(batch_size, min(micro_batch_size, batch_size), precision, lr_factor)


def _best_half(device: torch.device) -> Precision:
    return "fp16" if device.type == "cuda" and not torch.cuda.is_bf16_supported(False) else "bf16"


def saved_layers(training: dict[str, Any]) -> tuple[Values, Values]:
    """Return a checkpoint's settings: all that were set, and those that the user set explicitly."""
    every = checked(training["settings"], "the checkpoint")
    # Never stored, and a stranger's folder must not send metrics anywhere.
    every.pop("wandb", None)
    return every, only(every, frozenset(training["given"]))


def _job_of(training: dict[str, Any]) -> Values:
    """Checkpoints of the first releases have none. A later release's may have settings that this one lacks."""
    return checked(only(training.get("job", {}), OF_THE_JOB), "the checkpoint")


def _continued(now: Resolved, settings: Settings, training: dict[str, Any]) -> Resolved:
    """Return the values to resume a checkpoint with. Raises if the settings contradict it."""
    before, resolved = Settings(**saved_layers(training)[0]), Resolved(**training["resolved"])

    def changed(*names: str) -> bool:
        return any(getattr(settings, name) != getattr(before, name) for name in names)

    conflicts = [
        (spelled(name, getattr(before, name)), spelled(name, getattr(settings, name)))
        for name in resuming.conflicts(before, settings)
    ]
    if changed("batch_size", "batch_size_per_rank") and now.batch_size != resolved.batch_size:
        name = "batch_size_per_rank" if settings.batch_size_per_rank else "batch_size"
        conflicts.append((spelled("batch_size", resolved.batch_size), spelled(name, getattr(settings, name))))
    if conflicts:
        old, new = conflicts[0]
        raise BadInput(
            f"the checkpoint was trained with {old}, and cannot continue with {new}; "
            "keep that value, or start a new run from its weights with --init-from"
        )
    asked_for_micro_batch = changed("micro_batch_size") and settings.micro_batch_size is not None
    return Resolved(
        resolved.batch_size,
        now.micro_batch_size if asked_for_micro_batch else resolved.micro_batch_size,
        now.precision if changed("precision", "amp") else resolved.precision,
        now.lr_factor if changed("lr_scaling") else resolved.lr_factor,
    )
