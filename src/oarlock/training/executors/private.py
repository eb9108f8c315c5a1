"""The step under DP-SGD. Nothing that it does to the weights depends on the samples, but for their clipped sum."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from oarlock.data.batch import Batch, MicroBatch
from oarlock.errors import BadInput
from oarlock.task import Mean
from oarlock.training.privacy import gradients
from oarlock.training.reports import Report
from oarlock.training.step import Step
from oarlock.training.trainer import Job


class PrivateStep(Step):
    def __init__(self, job: Job, batch: Batch) -> None:
        assert job.private_gradients and job.account
        self._gradients, self._account = job.private_gradients, job.account
        if not batch.is_fresh_draw:
            raise BadInput("DP-SGD counts on a fresh draw for each step; step each of engine.batches() once")
        gradients.check_model(job.laid_out.model)
        self._account.charge()
        batch.is_fresh_draw = False
        super().__init__(job, batch)
        # Dropout's masks go by a sample's place in the batch, which depends on who else is in it.
        self._seed = secrets.randbits(63)

    def run(self, batch: Batch) -> None:
        super().run(batch)
        self._job.laid_out.gradients.before_backward(last=False, real=True)
        self._gradients.add_noise(self._job.mesh.data.size)

    def _pass(self, micro: MicroBatch, last: bool) -> None:
        with self._gradients.recording():
            super()._pass(micro, last)
        if self._job.passes.saw_collective:
            raise BadInput(
                "a collective in the task mixes samples, so DP-SGD cannot bound what one of them does"
            )

    def backward(self, loss: Mean, samples: int, last: bool) -> None:
        self.passes += 1
        self._measures.add_loss(loss, samples)
        if samples and isinstance(loss.total, Tensor) and loss.total.requires_grad:
            self._job.laid_out.gradients.before_backward(last=False, real=True)
            self._gradients.add_clipped(loss.total, samples)
        elif samples:
            self._job.world.say_once(
                "warning: a loss did not depend on the model, so its samples add nothing"
            )

    def _correction(self, sums: Mapping[str, float]) -> float:
        return 1 / self._job.loaders.expected_batch_size

    def _reason_to_skip(self, sums: Mapping[str, float], count: float, norm: float) -> str | None:
        if not math.isfinite(sums.get("total/loss", 0.0)):
            self._job.world.say_once(
                "a loss was not finite; under DP-SGD such samples add nothing, and no step is skipped"
            )
        return None

    def finish(self, clip_norm: float | None = None) -> Report:
        return replace(super().finish(clip_norm), epsilon=self._account.epsilon)
