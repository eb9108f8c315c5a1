"""DP-SGD's passes: clip each sample's gradient, add them up, and add noise to the sum."""

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import replace
from operator import itemgetter

from torch import Tensor

from oarlock.comm.api.scope import Scope
from oarlock.data.batch import Batch, MicroBatch, map_tensors
from oarlock.errors import BadInput, listing
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.model import ParallelModel
from oarlock.parallel.rng import Key
from oarlock.torch_private import tree_flatten
from oarlock.training.executors.sequential import Executor, Scale
from oarlock.training.forward import ForwardLoss, Loss
from oarlock.training.logging.profiler import Profiler
from oarlock.training.metrics import MetricAccumulator
from oarlock.training.privacy.gradients import NotBySample, PrivateGradients

Clipped = tuple[Loss, int, dict[Tensor, Tensor]]
"""A pass's loss, its number of samples, and each parameter's sum of their clipped gradients."""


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
        self._is_probed = False
        self._why_by_sample: str | None = None

    def forward_backward(
        self, batch: Batch, forward_loss: ForwardLoss, key: Key, scale: Scale
    ) -> MetricAccumulator:
        metrics = self._begin(batch)
        for micro, _ in self._micro_batches(batch):
            with self.assigned(batch, micro, forward_loss.task):
                for loss, samples, clipped in self._passes(micro, forward_loss):
                    metrics.add(loss, samples)
                    if clipped:
                        self.backward(list(clipped), list(clipped.values()))
        for parameter, noise in self._gradients.noise(self._mesh.data.size):
            self.backward([parameter], [noise])
        return metrics

    def _passes(self, micro: MicroBatch, forward_loss: ForwardLoss) -> Iterator[Clipped]:
        """One for the micro-batch or, where Opacus cannot tell its samples apart, one for each."""
        if micro.samples > 1 and not self._why_by_sample:
            try:
                # A layer's rows may be positions, and be as many as the samples by chance.
                if not self._is_probed and (singles := _singles(micro)):
                    self._clipped(singles[0], forward_loss, with_hooks=True)
                self._is_probed = True
                yield self._clipped(micro, forward_loss, with_hooks=True)
                return
            except NotBySample as reason:
                self._why_by_sample = str(reason)
        if not (singles := _singles(micro) if micro.samples > 1 else [micro]):
            raise BadInput(
                f"DP-SGD must run this model on one sample at a time, since {self._why_by_sample}, and cannot "
                "cut this batch into its samples; give --micro-batch-size 1"
            )
        if self._why_by_sample:
            self._mesh.world.say_once(
                f"DP-SGD runs one sample at a time, which is slower: {self._why_by_sample}"
            )
        for single in singles:
            yield self._clipped(single, forward_loss, with_hooks=False)

    def _clipped(self, micro: MicroBatch, forward_loss: ForwardLoss, with_hooks: bool) -> Clipped:
        # Dropout's masks would go by a sample's place in the batch, which depends on who else is in it.
        self._model.rng.begin_pass(secrets.randbits(63))
        clipped = {}
        with self._gradients.recording(with_hooks):
            loss = self.forward(forward_loss, self._model.module, micro, self._model.is_first_pass())
            if loss.is_constant:
                self._mesh.world.say_once(
                    "warning: a loss did not depend on the model, so its samples add nothing"
                )
            elif micro.samples:
                assert isinstance(loss.total, Tensor)
                with self._profiler.phase("backward"):
                    clipped = self._gradients.clipped_sum(loss.total, micro.samples)
        # Changes to buffers would carry the samples past the noise.
        self._buffers.discard()
        self._model.end_first_pass(training=True)
        if self.saw_collective:
            raise BadInput(
                "a collective in the task mixes samples, so DP-SGD cannot bound what one of them does"
            )
        if written := self._model.written_weights:
            raise BadInput(
                f"the forward pass changes {listing(sorted(written))} in place, past DP-SGD's noise; "
                "leave it to the update"
            )
        return loss, micro.samples, clipped


def _singles(micro: MicroBatch) -> list[MicroBatch]:
    """Its samples. None unless it is only tensors with a row for each."""
    leaves = tree_flatten(dict(micro.data) if isinstance(micro.data, Mapping) else micro.data)[0]
    if not all(isinstance(each, Tensor) and each.shape[:1] == (micro.samples,) for each in leaves):
        return []
    return [
        replace(micro, samples=1, data=map_tensors(itemgetter(slice(row, row + 1)), micro.data))
        for row in range(micro.samples)
    ]
