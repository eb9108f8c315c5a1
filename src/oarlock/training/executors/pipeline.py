"""Run a batch's micro-batches through this rank's pipeline stages, in the order of the schedule."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock.comm.api.scope import Scope
from oarlock.comm.group import Wait
from oarlock.data.batch import Batch, MicroBatch
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.model import ParallelModel
from oarlock.parallel.pipeline import schedules
from oarlock.parallel.rng import Key
from oarlock.task import Task
from oarlock.training.executors.sequential import Executor, MicroBatchFunction, Scale
from oarlock.training.forward import ForwardLoss
from oarlock.training.logging.profiler import Profiler
from oarlock.training.metrics import MetricAccumulator


class _Forwarded(NamedTuple):
    """What one stage's forward pass leaves for its backward pass."""

    received: list[Tensor]
    result: Any
    """The tensors that it sent on or, on the last stage, the function's result."""
    sending: Wait | None


class PipelineExecutor(Executor):
    def __init__(
        self,
        model: ParallelModel,
        mesh: Mesh,
        scope: Scope,
        profiler: Profiler,
        lockstep: bool,
        task: Task,
        gpipe: bool,
    ) -> None:
        super().__init__(model, mesh, scope, profiler, lockstep)
        assert model.pipeline
        self._pipeline, self._task, self._gpipe = model.pipeline, task, gpipe
        self._last_stage = len(model.pipeline.stages) - 1

    def forward_backward(
        self, batch: Batch, forward_loss: ForwardLoss, key: Key, scale: Scale
    ) -> MetricAccumulator:
        pipeline, metrics, is_first_batch = self._pipeline, self._begin(batch), self._model.is_first_pass()
        micro_batches, actions = self._schedule(batch, self._gpipe)
        in_flight: dict[tuple[int, int], _Forwarded] = {}
        sending_back: list[Wait] = []
        for action in actions:
            micro, first = micro_batches[action.micro], is_first_batch and action.micro == 0
            place = action.stage, action.micro
            if not action.backward:
                self._buffers.restore()
                in_flight[place] = self._forward_stage(action.stage, forward_loss, batch, micro, key, first)
                self._count_buffer_changes(micro)
                if action.stage == self._last_stage:
                    self._check_no_backward(batch, in_flight[place].result)
                    metrics.add(in_flight[place].result, micro.samples)
                continue
            gradients = self._backward_stage(
                in_flight.pop(place), micro, scale(), action is actions[-1], first
            )
            self._count_backward(micro)
            if action.stage:
                sending_back.append(pipeline.upstream.send(gradients))
                # Frees what was sent. Round a ring of stages, waiting could block the rank that is waited for.
                if len(sending_back) > pipeline.ranks == len(pipeline.stages):
                    sending_back.pop(0)()
        for wait in sending_back:
            wait()
        if actions:
            self._model.end_first_pass(training=True)
        return metrics

    def forward_only(
        self, batch: Batch, function: MicroBatchFunction, key: Key
    ) -> Iterator[tuple[MicroBatch, Any]]:
        (micro_batches, actions), is_first_batch = (
            self._schedule(batch, gpipe=True, training=False),
            self._model.is_first_pass(),
        )
        sending = []
        for _, stage, number in (action for action in actions if not action.backward):
            micro = micro_batches[number]
            done = self._forward_stage(stage, function, batch, micro, key, is_first_batch and number == 0)
            if done.sending:
                sending.append(done.sending)
            else:
                yield micro, done.result
        for wait in sending:
            wait()
        if actions:
            self._model.end_first_pass(training=False)
        self._model.end_step()

    def _schedule(
        self, batch: Batch, gpipe: bool, training: bool = True
    ) -> tuple[list[MicroBatch], list[schedules.Action]]:
        micro_batches = [micro for micro in batch.rounds if micro.samples or self._lockstep]
        return micro_batches, self._pipeline.begin(len(micro_batches), gpipe, training)

    def _forward_stage(
        self, index: int, function: MicroBatchFunction, batch: Batch, micro: MicroBatch, key: Key, first: bool
    ) -> _Forwarded:
        micro = self.on_device(micro, batch)
        received = self._pipeline.downstream.receive() if index else []
        self._model.rng.begin_pass(*key, micro.index)
        stage = self._pipeline.stage(index, received, self._model.rng)
        if index == self._last_stage:
            return _Forwarded(received, self.forward(function, stage, micro, first), None)
        sent = self.forward(self._output, stage, micro, first)
        return _Forwarded(received, sent, self._pipeline.downstream.send(sent))

    def _output(self, stage: Any, micro: MicroBatch) -> Any:
        with self._model.expert_load.in_forward(is_dummy=not micro.samples):
            return self._task.forward(stage, micro.data)

    def _backward_stage(
        self, done: _Forwarded, micro: MicroBatch, scale: float, last: bool, first: bool
    ) -> list[Tensor]:
        """Returns the gradients of what the stage received."""
        if done.sending:
            gradients = self._pipeline.upstream.receive()
            done.sending()
            outputs = [each for each in done.result if each.requires_grad]
            self.backward(outputs, gradients, not micro.samples, last, first)
        else:
            self.backward_loss(done.result, micro.samples, scale, last, first)
        return [
            torch.zeros_like(each) if each.grad is None else each.grad
            for each in done.received
            if each.requires_grad
        ]
