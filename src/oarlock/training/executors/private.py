"""DP-SGD's passes: clip each sample's gradient, add them up, and add noise to the sum."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from oarlock.comm.api.scope import Scope
from oarlock.data.batch import Batch, MicroBatch
from oarlock.errors import BadInput
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.model import ParallelModel
from oarlock.parallel.rng import Key
from oarlock.training.executors.sequential import Executor, Scale
from oarlock.training.forward import ForwardLoss, Loss
from oarlock.training.logging.profiler import Profiler
from oarlock.training.metrics import MetricAccumulator
from oarlock.training.privacy.gradients import PrivateGradients


class PrivateExecutor(Executor):
    def __init__(
        self,
        model: ParallelModel,
        mesh: Mesh,
        scope: Scope,
        profiler: Profiler,
        lockstep: bool,
        gradients: PrivateGradients,
    ) -> None:
        super().__init__(model, mesh, scope, profiler, lockstep)
        self._gradients = gradients

    def forward_backward(
        self, batch: Batch, forward_loss: ForwardLoss, key: Key, scale: Scale
    ) -> MetricAccumulator:
        # Dropout's masks go by a sample's place in the batch, which depends on who else is in it.
        metrics = super().forward_backward(batch, forward_loss, (secrets.randbits(63),), scale)
        for parameter, noise in self._gradients.noise(self._mesh.data.size):
            self.backward([parameter], [noise])
        return metrics

    @contextmanager
    def _running(self, micro: MicroBatch) -> Iterator[None]:
        if self._model.rng.in_evaluation:
            yield
            return
        with self._gradients.recording():
            yield
        if self.saw_collective:
            raise BadInput(
                "a collective in the task mixes samples, so DP-SGD cannot bound what one of them does"
            )

    def _count_buffer_changes(self, micro: MicroBatch) -> None:
        """They would carry the samples past the noise, so they are dropped."""

    def backward_loss(self, loss: Loss, samples: int, scale: float, last: bool | None, first: bool) -> None:
        if not samples:
            return
        if loss.is_constant:
            self._mesh.world.say_once(
                "warning: a loss did not depend on the model, so its samples add nothing"
            )
            return
        assert isinstance(loss.total, Tensor)
        with self._profiler.phase("backward"):
            clipped = self._gradients.clipped_sum(loss.total, samples)
        self.backward(list(clipped), list(clipped.values()))
