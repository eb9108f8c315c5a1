"""The settings that decide the result, and how a resume keeps them."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from oarlock.config.layout import Layout
from oarlock.config.resolve import checked, flag, names, only
from oarlock.config.training import (
    BatchSettings,
    LoopSettings,
    Precision,
    PrivacySettings,
    Settings,
    TaskSettings,
    TrainingSettings,
    Values,
)
from oarlock.errors import BadInput
from oarlock.task import Task

_PORTABLE = names(
    BatchSettings,
    TrainingSettings,
    PrivacySettings,
    LoopSettings,
) - {"overwrite", "profile", "wandb"}
SAVED = _PORTABLE | names(TaskSettings)
"""What a resume takes from its checkpoint, unless it is given again."""
_TASK_DEFAULTS = _PORTABLE | {"workers", "bucket_mb", "compile", "activation_checkpointing", "init_from"}
# The data position and the optimizer's state mean nothing under other values of these.
_FIXED = ("seed", "shuffle", "drop_last", "optimizer")


def defaults_of(task: Task) -> Values:
    source = f"{type(task).__name__}.defaults()"
    values = checked(task.defaults(), source)
    for name in values.keys() - _TASK_DEFAULTS:
        raise BadInput(f"{source} sets {name}, which depends on where the task runs; give it as a flag")
    return values


@dataclass(frozen=True)
class Resolved:
    """What the settings left to the hardware. A resume takes these from its checkpoint."""

    batch_size: int
    micro_batch_size: int
    precision: Precision
    lr_factor: float


def resolve(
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
    micro_batch_size = settings.micro_batch_size or max(least_micro_batch, math.ceil(batch_size / passes))
    precision = _best_half(device) if settings.amp else settings.precision or model_precision
    lr_factor = {None: 1.0, "linear": float(ranks), "sqrt": math.sqrt(ranks)}[settings.lr_scaling]
    return Resolved(batch_size, min(micro_batch_size, batch_size), precision, lr_factor)


def _best_half(device: torch.device) -> Precision:
    return "fp16" if device.type == "cuda" and not torch.cuda.is_bf16_supported(False) else "bf16"


def saved_layers(training: dict[str, Any]) -> tuple[Values, Values]:
    """A checkpoint's settings: all that were set, and those that the user gave."""
    every = checked(training["settings"], "the checkpoint")
    return every, only(every, frozenset(training["given"]))


def continued(now: Resolved, settings: Settings, training: dict[str, Any]) -> Resolved:
    """What to go on with from a checkpoint. Raises if the settings contradict it."""
    before, resolved = Settings(**saved_layers(training)[0]), Resolved(**training["resolved"])

    def changed(*names: str) -> bool:
        return any(getattr(settings, name) != getattr(before, name) for name in names)

    conflicts = [(name, getattr(before, name), getattr(settings, name)) for name in _FIXED if changed(name)]
    if changed("batch_size", "batch_size_per_rank") and now.batch_size != resolved.batch_size:
        conflicts.append(("batch_size", resolved.batch_size, now.batch_size))
    for name, old, new in conflicts:
        raise BadInput(
            f"the checkpoint was trained with {flag(name)} {old}, and cannot go on with {new}; "
            "keep that value, or start a new run from its weights with --init-from"
        )
    asked_for_micro_batch = changed("micro_batch_size") and settings.micro_batch_size is not None
    return Resolved(
        resolved.batch_size,
        now.micro_batch_size if asked_for_micro_batch else resolved.micro_batch_size,
        now.precision if changed("precision", "amp") else resolved.precision,
        now.lr_factor if changed("lr_scaling") else resolved.lr_factor,
    )
