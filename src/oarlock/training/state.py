"""What a run keeps beside its weights, and the registry through which checkpoints and silos save it.

To keep something more, such as an average of the weights, write a `Stateful` and add it in `Trainer`.
"""

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from oarlock.checkpoint.folder import Checkpoint
from oarlock.checkpoint.hugging_face import Assets
from oarlock.checkpoint.save import Snapshot
from oarlock.config.training import TrainingSettings
from oarlock.data.batch import Batch
from oarlock.shards import ModelState


class Stateful:
    """Something that a checkpoint holds: tensors as `Part`s of named whole tensors, and the rest as JSON."""

    def save(self, snapshot: Snapshot) -> None:
        raise NotImplementedError

    def check(self, checkpoint: Checkpoint) -> None:
        """Raise if this run cannot continue from the checkpoint. It must change nothing."""

    def load(self, checkpoint: Checkpoint) -> None:
        raise NotImplementedError

    def reset(self) -> None:
        """Go back to the state before the first step. A silo does so before it loads a round's state."""


class StateRegistry:
    def __init__(self) -> None:
        self._entries: list[Stateful] = []
        self.run_only: list[Stateful] = []
        """Those that a silo leaves out, because its coordinator and its own files decide them."""

    def add(self, entry: Stateful, run_only: bool = False) -> None:
        self._entries.append(entry)
        if run_only:
            self.run_only.append(entry)

    def _without(self, left_out: Collection[Stateful]) -> list[Stateful]:
        return [entry for entry in self._entries if not any(entry is each for each in left_out)]

    def snapshot(
        self, model: ModelState, assets: Assets | None = None, without: Collection[Stateful] = ()
    ) -> Snapshot:
        snapshot = Snapshot(model, assets)
        for entry in self._without(without):
            entry.save(snapshot)
        return snapshot

    def check(self, checkpoint: Checkpoint) -> None:
        for entry in self._entries:
            entry.check(checkpoint)

    def load(self, checkpoint: Checkpoint, without: Collection[Stateful] = ()) -> None:
        for entry in self._without(without):
            entry.load(checkpoint)

    def reset(self) -> None:
        for entry in self._entries:
            entry.reset()


class LoopState(dict[str, Any], Stateful):
    """The built-in loop's own notes, as JSON."""

    def save(self, snapshot: Snapshot) -> None:
        snapshot.training["loop"] = self

    def load(self, checkpoint: Checkpoint) -> None:
        self.clear()
        self.update(checkpoint.training["loop"])


@dataclass
class TrainState(Stateful):
    """How far a run has come, the same on every rank. The names of the fields are in stored checkpoints."""

    steps: int = 0
    updates: int = 0
    """Steps that were not skipped. The schedule follows these."""
    epochs_done: int = 0
    steps_in_epoch: int = 0
    steps_over: int = 0
    """Those made beyond what the epochs done would take now, if the data's length has changed."""
    samples: float = 0
    counted: float = 0
    """The sum of the losses' counts, from which the next count is estimated."""
    bad_steps_in_a_row: int = 0
    loss_scale: float = 2.0**16
    """Used under fp16 only."""
    updates_at_this_scale: int = 0
    overflows: int = 0
    """Since the scale last grew."""

    def __post_init__(self) -> None:
        self._first = dataclasses.asdict(self)
        self.loads = 0
        """Rises whenever the position jumps, so that an iterator over the batches can follow."""

    def save(self, snapshot: Snapshot) -> None:
        snapshot.training["progress"] = dataclasses.asdict(self)

    def load(self, checkpoint: Checkpoint) -> None:
        self._become(dataclasses.asdict(TrainState(**checkpoint.training["progress"])))

    def reset(self) -> None:
        self._become(self._first)

    def _become(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        self.loads += 1

    def count(self, samples: int, count: float, updated: bool) -> None:
        """A step's outcome, which may be known only during the next one. `count` is the loss's."""
        self.updates += updated
        if math.isfinite(count):
            self.samples, self.counted = self.samples + samples, self.counted + count

    def advance(self, batch: Batch | None) -> None:
        """By one step. `batch` is the last one that it took, unless the user loads the data."""
        self.steps += 1
        if batch and batch.epoch == self.epochs_done:
            self.steps_in_epoch = batch.number + 1
            if batch.ends_epoch:
                self.end_epoch()

    @property
    def epoch(self) -> int:
        """That of the last batch, from 1."""
        return self.epochs_done + (self.steps_in_epoch > 0)

    def end_epoch(self) -> None:
        self.epochs_done, self.steps_in_epoch = self.epochs_done + 1, 0

    def expected_count(self, samples: int) -> float:
        return samples * self.counted / self.samples if self.counted > 0 else samples

    def back_off(self, settings: TrainingSettings) -> bool:
        """Halve the loss scale after an overflow. False once the scale cannot be what caused it."""
        if self.loss_scale <= settings.least_loss_scale or not settings.loss_scale_window:
            return False
        self.overflows, self.updates_at_this_scale = self.overflows + 1, 0
        if self.overflows >= settings.loss_scale_hysteresis:
            self.loss_scale = max(settings.least_loss_scale, self.loss_scale / 2)
        return True

    def grow_scale_in_time(self, window: int) -> None:
        self.updates_at_this_scale += 1
        if window and self.updates_at_this_scale >= window:
            self.loss_scale, self.updates_at_this_scale, self.overflows = self.loss_scale * 2, 0, 0
