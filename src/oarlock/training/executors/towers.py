"""Deal micro-batches to the towers of one process, as they would be dealt to ranks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from oarlock.data.batch import Batch, MicroBatch
from oarlock.errors import BadInput
from oarlock.parallel.rng import Key
from oarlock.parallel.towers import Towers
from oarlock.training.executors.sequential import Executor, Scale
from oarlock.training.forward import ForwardLoss
from oarlock.training.metrics import MetricAccumulator


class TowerExecutor(Executor):
    @property
    def _towers(self) -> Towers:
        assert self._model.towers
        return self._model.towers

    def forward_backward(
        self, batch: Batch, forward_loss: ForwardLoss, key: Key, scale: Scale
    ) -> MetricAccumulator:
        metrics = super().forward_backward(batch, forward_loss, key, scale)
        # Through autograd, whose hooks tell the step which parameters were used.
        for parameters, gradients in self._towers.merge():
            self.backward(parameters, gradients)
        return metrics

    def _begin_passes(self) -> None:
        super()._begin_passes()
        self._towers.begin()

    def _device_of(self, micro: MicroBatch) -> torch.device:
        return self._towers.device_of(micro.index)

    @contextmanager
    def _running(self, micro: MicroBatch) -> Iterator[None]:
        """The model holds the tensors of this micro-batch's tower meanwhile."""
        rng = self._model.rng
        first_tower = rng.device, self._buffers
        try:
            with self._towers.running(micro.index) as (rng.device, self._buffers):
                yield
        finally:
            rng.device, self._buffers = first_tower

    def _before_collective(self) -> None:
        if len(self._towers.devices) > 1:
            raise BadInput(
                "towers run one after another, so a collective or a synchronised BatchNorm cannot span them; "
                "use --nproc in place of --towers"
            )
        super()._before_collective()
