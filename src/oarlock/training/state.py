"""How far a run has come. All of it is the same on every rank, and is saved in checkpoints."""

from dataclasses import dataclass

from oarlock.config.training import TrainingSettings


@dataclass
class TrainState:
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
