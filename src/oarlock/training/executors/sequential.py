"""Run this rank's micro-batches one after another. The other executors build on its `forward` and `backward`.

A rank that has run out of samples may still be needed in the others' collectives: FSDP's, a synchronised BatchNorm's
or the task's own. It then runs a dummy micro-batch, which gets zero weight.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from oarlock import seeds
from oarlock.comm import stats
from oarlock.comm.api.scope import Scope
from oarlock.data.batch import Batch, MicroBatch, to_device
from oarlock.data.copy_streams import CopyStreams
from oarlock.errors import BadInput, listing
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.model import ParallelModel
from oarlock.parallel.rng import Key
from oarlock.training.backends import naming_nondeterminism
from oarlock.training.executors.unequal import UnequalPasses
from oarlock.training.forward import ForwardLoss, Loss
from oarlock.training.logging.profiler import Profiler
from oarlock.training.metrics import MetricAccumulator

Scale = Callable[[], float]
"""Gives the factor of the loss's total. It may wait for the device, so it is called as late as can be."""
MicroBatchFunction = Callable[[Any, MicroBatch], Any]
"""Calls the model, which it gets first, on a micro-batch."""


class Executor:
    def __init__(
        self, model: ParallelModel, mesh: Mesh, scope: Scope, profiler: Profiler, lockstep: bool
    ) -> None:
        """With `lockstep`, ranks without samples are known to be needed. Otherwise the first collective tells."""
        self._model, self._mesh, self._scope, self._profiler = model, mesh, scope, profiler
        self._buffers = model.buffers
        self._lockstep = lockstep or model.syncs_batch_norm or model.fsdp is not None or mesh.experts.size > 1
        self._to_device = CopyStreams().to_device if mesh.policy.experimental else to_device
        self._undecided = False
        self.unequal = UnequalPasses(model, scope)
        self.saw_collective = False
        self.whole_count: float | None = None
        """The step's count, if it is known before the backward pass. Hooks then see a plain loop's gradients."""

    def keep_in_lockstep(self) -> None:
        self._lockstep = True

    def forward_backward(
        self, batch: Batch, forward_loss: ForwardLoss, key: Key, scale: Scale
    ) -> MetricAccumulator:
        """Add the gradients of the loss's total, times `scale`, to the parameters. `key` seeds the dropout."""
        metrics = self._begin(batch)
        for turn, (micro, last) in enumerate(self._micro_batches(batch)):
            with self._running(micro), self.dealt(batch, micro, forward_loss.task):
                if turn:
                    self._buffers.restore()
                first = self._model.is_first_pass()
                self._model.rng.begin_pass(*key, micro.index)
                loss = self.forward(forward_loss, self._model.module, micro, first)
                self._count_buffer_changes(micro)
                self._check_no_backward(batch, loss)
                metrics.add(loss, micro.samples)
                # In half precision the scale decides the rounding, which must not depend on the ranks.
                if (
                    self._mesh.data.size == 1
                    and micro.samples == batch.samples
                    and not self._model.precision.half
                ):
                    is_on_device = isinstance(loss.counted, Tensor) and self._mesh.policy.defer_host_reads
                    self.whole_count = None if is_on_device else float(loss.counted)
                self.backward_loss(loss, micro.samples, scale(), last, first)
                self._count_backward(micro)
                self._model.end_first_pass(training=True)
        return metrics

    def forward_only(
        self, batch: Batch, function: MicroBatchFunction, key: Key
    ) -> Iterator[tuple[MicroBatch, Any]]:
        """Yields each micro-batch whose output appears on this rank, with the result of `function`."""
        for micro, _ in self._micro_batches(batch):
            with self._running(micro), self.dealt(batch, micro):
                self._model.rng.begin_pass(*key, micro.index)
                result = self.forward(function, self._model.module, micro, self._model.is_first_pass())
            self._model.end_first_pass(training=False)
            yield micro, result
        self._model.end_step()
        if batch.dealer:
            batch.dealer.finished(batch.sizes, None)

    def dealt(self, batch: Batch, micro: MicroBatch, task: object = None) -> AbstractContextManager[None]:
        """Surrounds a micro-batch's passes under `--rank-shares`. For those of training, give the `task`."""
        return self.unequal.running(batch.dealer, micro.samples, task) if batch.dealer else nullcontext()

    def forward(self, function: MicroBatchFunction, model: Any, micro: MicroBatch, first: bool) -> Any:
        self._model.rng.seed("task")
        stats.current().progress += 1
        refusal = self._scope.before_collective if self.unequal.is_in_pass else None
        self._scope.dummy, self._scope.before_collective = (
            not micro.samples,
            refusal or self._before_collective,
        )
        try:
            with (
                naming_nondeterminism(),
                self._profiler.forward(micro, first) if torch.is_grad_enabled() else nullcontext(),
                self._model.watching_buffers(self._buffers, micro.samples),
            ):
                result = self._model.forward(function, model, micro, first=first)
        finally:
            self._scope.dummy, self._scope.before_collective = False, refusal
        self._decide(False)
        return result

    def _check_no_backward(self, batch: Batch, loss: Loss) -> None:
        """A task's own `backward()` adds gradients of another scale than the step's, unless on the whole batch."""
        model = self._model
        if not (stray := model.grad_sync.stray):
            return
        is_cleared = not model.fsdp and all(model.trainable[name].grad is None for name in stray)
        is_plain = (
            isinstance(loss.counted, int)
            and loss.counted == batch.samples
            and not model.precision.scales_loss
        )
        if len(batch.rounds) > 1 or not (is_cleared or is_plain):
            raise BadInput(
                f"the task's own backward() gives {listing(sorted(stray))} a gradient, which cannot be summed with "
                "those of other micro-batches; use torch.autograd.grad, and return the whole loss"
            )
        model.grad_sync.used -= stray if is_cleared else set()

    def backward_loss(self, loss: Loss, samples: int, scale: float, last: bool | None, first: bool) -> None:
        """Run backward for one micro-batch. A dummy one gets zero weight, and only joins the collectives."""
        if isinstance(loss.total, Tensor) and loss.total.requires_grad:
            if self._lockstep or not loss.is_constant:
                # The ranks along cp all compute this loss, and their gradients are summed.
                weight = torch.full_like(loss.total, scale / self._mesh.context.size if samples else 0)
                self.backward([loss.total], [weight], not samples, last, first, real=not loss.is_constant)
        elif self._model.fsdp:
            raise BadInput(
                "under zero=2 and zero=3 every rank must run a backward pass, and this loss depends on no "
                "parameter; for a micro-batch with nothing to learn from, use 0 * output.sum()"
            )

    def backward(
        self,
        outputs: Sequence[Tensor],
        gradients: Sequence[Tensor],
        dummy: bool = False,
        last: bool | None = None,
        first: bool = False,
        real: bool = True,
    ) -> None:
        """Run a backward pass, for any executor. In the step's `last` pass, buckets are sent as soon as they are full.

        None says that it is not known whether more passes follow.
        """
        self._model.grad_sync.before_backward(last, real and not dummy)
        # A block that is recomputed must know that it ran on a dummy.
        was_dummy, self._scope.dummy = self._scope.dummy, dummy
        try:
            with naming_nondeterminism(), self._profiler.phase("backward"):
                self._model.backward(outputs, gradients, first)
        finally:
            self._scope.dummy = was_dummy

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode. Afterwards each module has its own mode again, so a frozen BatchNorm stays frozen."""
        model = self._model
        modes = [(module, module.training) for module in model.module.modules()]
        model.module.eval()
        self._begin_passes()
        model.rng.in_evaluation = True
        try:
            with torch.no_grad(), seeds.generators_preserved(self._mesh.world.device):
                yield
            if model.buffers.in_place.weights and not model.is_plain:
                if model.towers:
                    model.towers.merge_buffers()
                model.buffers.discard(merge_weights=True)
        finally:
            model.rng.in_evaluation = False
            model.buffers.discard()
            model.reshard()
            # Through train(), which may do work, such as taking a folded adapter out again. Parents come first.
            for module, training in modes:
                if module.training != training:
                    module.train(training)
            for module, training in modes:
                module.training = training

    def on_device(self, micro: MicroBatch, batch: Batch) -> MicroBatch:
        data = micro.data if micro.samples else batch.dummy()
        moved = self._to_device(data, self._device_of(micro), self._model.precision.master)
        self._model.kernel_search.note(moved)
        if self._model.head:
            self._model.head.shared.host_copies.remember(data, moved)
        return replace(micro, data=moved)

    def _device_of(self, micro: MicroBatch) -> torch.device:
        return self._mesh.world.device

    def _running(self, micro: MicroBatch) -> AbstractContextManager[None]:
        """Surrounds a micro-batch's forward and backward pass."""
        return nullcontext()

    def _count_buffer_changes(self, micro: MicroBatch) -> None:
        self._buffers.count_forward(micro.samples)

    def _count_backward(self, micro: MicroBatch) -> None:
        self._buffers.count_backward(micro.samples)

    def _begin_passes(self) -> None:
        self._model.buffers.begin_step()

    def _begin(self, batch: Batch) -> MetricAccumulator:
        self._begin_passes()
        (metrics := MetricAccumulator(self._mesh)).add_bad_samples(batch)
        return metrics

    def _micro_batches(self, batch: Batch) -> Iterator[tuple[MicroBatch, bool]]:
        """This rank's micro-batches, with dummies where they are needed, and whether each is the batch's last."""
        for turn, micro in enumerate(batch.rounds):
            # Under unequal shares no rank is needed in another's passes, so none waits to hear of that.
            self._undecided = turn >= batch.full_rounds and not (self._lockstep or batch.dealer)
            if not micro.samples:
                self._decide(False)
            if micro.samples or (self._lockstep and not batch.dealer):
                yield self.on_device(micro, batch), turn == len(batch.rounds) - 1

    def _decide(self, entering_collective: bool) -> None:
        """A rank with no samples waits here, to hear whether the others need it in a collective."""
        if self._undecided:
            self._undecided = False
            self._lockstep = any(self._scope.group.announce(entering_collective)())

    def _before_collective(self) -> None:
        self.saw_collective = True
        self._decide(True)
