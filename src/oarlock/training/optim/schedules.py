"""Learning-rate schedules: the task's own, or a built-in factor on the rate as a function of the updates so far."""

import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from oarlock.config.resolve import flag
from oarlock.config.training import Settings
from oarlock.errors import BadInput
from oarlock.task import Task

Factor = Callable[[int], float]
SETTINGS = (
    "schedule",
    "warmup_steps",
    "warmup_epochs",
    "warmup_ratio",
    "plateau_patience",
    "decay_steps",
    "decay_epochs",
    "decay_factor",
    "warmup_shape",
    "warmup_from",
    "decay_to",
    "schedule_steps",
)


@dataclass(frozen=True)
class Schedule:
    task: Task
    settings: Settings
    explicit: Set[str]

    def start(
        self,
        optimizers: Sequence[Optimizer],
        total_steps: int | None,
        steps_per_epoch: int | None,
        updates: int,
    ) -> tuple[list[LRScheduler], list[LRScheduler]]:
        """The task's schedulers, and the settings' for its other optimizers, after `updates` steps.

        A `ReduceLROnPlateau` among them is new, and is not to be stepped after updates.
        """
        own = [self._own(optimizer, total_steps) for optimizer in optimizers]
        schedulers = [each for each in own if each]
        by_update = [each for each in schedulers if not isinstance(each, ReduceLROnPlateau)]
        for _ in range(updates if by_update else 0):
            for scheduler in by_update:
                scheduler.step()
        if all(own):
            if unused := self.explicit & set(SETTINGS):
                raise BadInput(f"the task has its own schedule(); leave out {flag(min(unused))}")
            return schedulers, []
        at = built_in_factor(self.settings, self.explicit, (total_steps, steps_per_epoch))
        others = [optimizer for optimizer, each in zip(optimizers, own, strict=True) if not each]
        built_in: list[LRScheduler] = []
        if self.settings.schedule == "plateau":
            built_in += map(self._plateau, others)
        if at:
            built_in += [LambdaLR(optimizer, lambda update: at(update + updates)) for optimizer in others]
        return schedulers, built_in

    def _plateau(self, optimizer: Optimizer) -> ReduceLROnPlateau:
        settings = self.settings
        least = [settings.decay_to * float(group["lr"]) for group in optimizer.param_groups]
        return ReduceLROnPlateau(
            optimizer,
            "max" if settings.best_metric.endswith(":max") else "min",
            settings.decay_factor,
            settings.plateau_patience,
            min_lr=least if len(set(least)) > 1 else least[0],
        )

    def _own(self, optimizer: Optimizer, total_steps: int | None) -> LRScheduler | None:
        if type(self.task).schedule is Task.schedule:
            return None
        if total_steps is None:
            raise BadInput(
                "the task's schedule() needs the run's length, and the dataset has none; add --steps"
            )
        try:
            scheduler = self.task.schedule(optimizer, total_steps)
        except ValueError as error:
            if not self.settings.no_decay:
                raise
            raise BadInput(
                f"schedule() failed ({error}), perhaps because --no-decay has added parameter groups; "
                "give the scheduler one value for all groups, or leave out --no-decay"
            ) from error
        if scheduler is None:
            return None
        if not isinstance(scheduler, LRScheduler):
            raise BadInput(f"schedule() should return a torch scheduler, not a {type(scheduler).__name__}")
        return scheduler


def built_in_factor(
    settings: Settings, explicit: Set[str], lengths: tuple[int | None, int | None]
) -> Factor | None:
    """None for a constant rate. Refuses the explicit settings that this schedule has no use for."""
    of_step = explicit & {"decay_steps", "decay_epochs", "decay_factor"}
    if settings.schedule == "plateau":
        of_step -= {"decay_factor"}
        if settings.decay_factor >= 1:
            raise BadInput(
                f"the plateau schedule needs a --decay-factor below 1, not {settings.decay_factor:g}"
            )
    if of_step and settings.schedule != "step":
        raise BadInput(f"{flag(min(of_step))} applies to the step schedule; add --schedule step")
    length = settings.warmup_steps or settings.warmup_epochs or settings.warmup_ratio
    warms_up = length or settings.warmup_shape.startswith("deepspeed")
    for name, applies, advice in [
        (
            "warmup_shape",
            settings.schedule in ("constant", "linear", "cosine", "plateau"),
            "the constant, linear, cosine and plateau schedules",
        ),
        ("warmup_from", warms_up and settings.schedule not in ("noam", "one-cycle"), "a plain warm-up"),
        (
            "decay_to",
            settings.schedule in ("linear", "cosine", "plateau"),
            "the linear, cosine and plateau schedules",
        ),
        (
            "schedule_steps",
            settings.schedule in ("linear", "cosine", "one-cycle") or settings.warmup_ratio,
            "a schedule that ends",
        ),
        ("plateau_patience", settings.schedule == "plateau", "--schedule plateau"),
    ]:
        if name in explicit and not applies:
            raise BadInput(f"{flag(name)} applies to {advice}; leave it out")
    if settings.schedule in ("constant", "plateau") and not warms_up:
        return None
    return factor(settings, *lengths)


def factor(settings: Settings, total_steps: int | None, steps_per_epoch: int | None) -> Factor:
    kind = settings.schedule

    def in_steps(name: str) -> int:
        if not (epochs := getattr(settings, f"{name}_epochs")):
            return int(getattr(settings, f"{name}_steps") or 0)
        if steps_per_epoch is None:
            raise BadInput(f"--{name}-epochs needs a dataset with a length; use --{name}-steps")
        return max(1, round(float(epochs) * steps_per_epoch))

    warmup, total_steps = in_steps("warmup"), settings.schedule_steps or total_steps
    if settings.warmup_ratio and not warmup:
        if total_steps is None:
            raise BadInput("--warmup-ratio needs the run's length, and the dataset has none; add --steps")
        warmup = math.ceil(settings.warmup_ratio * total_steps)
    low, last, as_deepspeed = (
        settings.warmup_from,
        settings.decay_to,
        settings.warmup_shape.startswith("deepspeed"),
    )
    warmup = max(2, warmup) if as_deepspeed else warmup

    def warmed_up(after: Factor) -> Factor:
        def at(update: int) -> float:
            if not as_deepspeed:
                done = update + (settings.warmup_shape == "linear")
                return low + (1 - low) * (done / warmup) if update < warmup else after(update)
            # Its scheduler first steps after the first update, and its cosine one starts from nothing.
            if (count := update - 1) < 0:
                return 0.0 if kind == "cosine" else low
            if count >= warmup:
                return after(count + (kind == "cosine"))
            is_log = settings.warmup_shape == "deepspeed-log"
            return low + (1 - low) * (math.log(count + 1, warmup) if is_log else count / warmup)

        return at

    if kind == "noam":
        if not warmup:
            raise BadInput("the noam schedule needs a warm-up; add --warmup-steps")
        return lambda update: min((update + 1) / warmup, math.sqrt(warmup / (update + 1)))
    if kind in ("constant", "plateau"):
        return warmed_up(lambda update: 1.0)
    if kind == "step":
        if not (period := in_steps("decay")):
            raise BadInput(
                "the step schedule needs to know when to drop; add --decay-epochs or --decay-steps"
            )
        return warmed_up(lambda update: settings.decay_factor ** (update // period))
    if total_steps is None:
        raise BadInput(f"the {kind} schedule needs the run's length, and the dataset has none; add --steps")
    if kind == "one-cycle":
        return _one_cycle(peak=(warmup or 0.3 * total_steps) - 1, last=total_steps - 1)
    length = max(1, total_steps - warmup)
    if kind == "linear":
        return warmed_up(lambda update: last + (1 - last) * max(0.0, 1 - (update - warmup) / length))
    return warmed_up(lambda update: _cosine(1, last, (update - warmup) / length))


def _cosine(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(share, 1))) / 2


def _one_cycle(peak: float, last: int) -> Factor:
    """The rates of torch's OneCycleLR with its defaults. That class fails on very short runs."""

    def at(update: int) -> float:
        if update < peak:
            return _cosine(1 / 25, 1, update / peak)
        return _cosine(1, 1 / 25e4, (update - peak) / (last - peak)) if last > max(peak, 0) else 1.0

    return at
