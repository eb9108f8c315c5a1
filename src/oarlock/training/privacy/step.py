"""The training step under DP-SGD. The update depends on the samples only through their noisy gradient sum."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from oarlock.data.batch import Batch
from oarlock.errors import BadInput
from oarlock.training.metrics import Stats
from oarlock.training.privacy.account import Account
from oarlock.training.privacy.gradients import check_model
from oarlock.training.step import PendingReport, TrainStep


class PrivateStep(TrainStep):
    """Charges each step to the privacy account, divides by the expected batch size, and never skips."""

    def __init__(self, account: Account, expected_batch_size: Callable[[], float], *step: Any) -> None:
        super().__init__(*step)
        self._account, self._expected_batch_size = account, expected_batch_size

    def train_step(self, batch: Batch, seed: int) -> PendingReport:
        if not batch.is_fresh_draw:
            raise BadInput("DP-SGD counts on a fresh draw for each step; step each of engine.batches() once")
        check_model(self.model.module)
        self._account.charge()
        batch.is_fresh_draw = False
        report = replace(super().train_step(batch, seed)(), epsilon=self._account.epsilon)
        return lambda: report

    def _device_can_decide(self, unread: Stats) -> bool:
        return False

    def _unscale(self, stats: Stats, scale: float) -> float:
        return 1 / self._expected_batch_size()

    def _reason_to_skip(self, stats: Stats, norm: float) -> str | None:
        if not math.isfinite(stats.loss.total):
            self._world.say_once(
                "a loss was not finite; under DP-SGD such samples add nothing, and no step is skipped"
            )
        return None
