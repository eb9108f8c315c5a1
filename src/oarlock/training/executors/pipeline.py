"""Run a batch's micro-batches through a pipeline's schedule."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oarlock.comm.group import Wait
from oarlock.data.batch import Batch, MicroBatch
from oarlock.parallel.pipeline import schedules
from oarlock.parallel.pipeline.runtime import Pipeline
from oarlock.training.forward import LastPass
from oarlock.training.metrics import MetricAccumulator
from oarlock.training.trainer import Job


class _Flight:
    """One batch on its way through this rank's stages."""

    def __init__(
        self, job: Job, pipeline: Pipeline, batch: Batch, key: tuple[int | str, ...], last_pass: LastPass
    ):
        self._job, self._pipeline, self._batch = job, pipeline, batch
        self._key, self._last_pass = key, last_pass
        self.micro_batches = [micro for micro in batch.rounds if micro.samples or job.passes.keeps_step]
        self.sends: dict[tuple[int, int], Wait] = {}

    def order(self, gpipe: bool) -> list[schedules.Action]:
        pipeline = self._pipeline
        stages_per_rank = len(pipeline.stages) // pipeline.ranks
        return schedules.actions(
            pipeline.rank, pipeline.ranks, stages_per_rank, len(self.micro_batches), gpipe
        )

    def forward(self, stage: int, number: int) -> tuple[list[Tensor], Any]:
        """What the stage received; and what it sent, or the last pass's result."""
        job, pipeline = self._job, self._pipeline
        micro = job.passes.on_device(self.micro_batches[number], self._batch)
        received = pipeline.downstream.receive() if stage else []
        job.laid_out.seeds.begin_pass(*self._key, micro.index)

        def run(forward: Callable[[], Any]) -> Any:
            return pipeline.run_stage(stage, forward, received, job.laid_out.seeds)

        if stage == len(pipeline.stages) - 1:
            return received, self._last_pass(micro, run)
        sent = job.passes.forward_only(micro, run)
        self.sends[stage, number] = pipeline.downstream.send(sent)
        return received, sent


def train(job: Job, pipeline: Pipeline, batch: Batch, measures: MetricAccumulator, scale: float) -> None:
    key, laid_out = (job.draw_seed, job.progress.steps), job.laid_out
    flight = _Flight(job, pipeline, batch, key, partial(job.passes.forward, measures))
    actions, kept, waits = flight.order(pipeline.gpipe), {}, []
    for action in actions:
        place, samples = (action.stage, action.micro), flight.micro_batches[action.micro].samples
        is_last_stage = action.stage == len(pipeline.stages) - 1
        if not action.backward:
            laid_out.buffers.restore()
            with job.timing.phase("forward"):
                received, result = flight.forward(*place)
            laid_out.buffers.count_forward(samples)
            if is_last_stage:
                measures.add_loss(result[0], samples)
            kept[place] = received, [result[0].total] if is_last_stage else result
            del result
            continue
        received, outputs = kept.pop(place)
        outputs = [each for each in outputs if isinstance(each, Tensor) and each.requires_grad]
        if is_last_stage:
            gradients = [torch.full_like(total, scale if samples else 0) for total in outputs]
        else:
            gradients = pipeline.upstream.receive()
            flight.sends.pop(place)()
        laid_out.gradients.before_backward(last=action is actions[-1], real=samples > 0)
        with job.timing.phase("backward"), job.passes.backward_of(samples):
            pipeline.backward_stage(outputs, gradients)
        if action.stage:
            wanted = (each for each in received if each.requires_grad)
            waits.append(
                pipeline.upstream.send([torch.zeros_like(x) if x.grad is None else x.grad for x in wanted])
            )
            # Frees what was sent. Round a ring of stages, waiting could block the rank that is waited for.
            if len(waits) > pipeline.ranks == len(pipeline.stages):
                waits.pop(0)()
    for wait in waits:
        wait()


def evaluate(
    job: Job, pipeline: Pipeline, batch: Batch, key: tuple[int | str, ...], last_pass: LastPass
) -> Iterator[tuple[MicroBatch, Any]]:
    """Yields on the last stage only."""
    flight = _Flight(job, pipeline, batch, key, last_pass)
    for _, stage, number in (action for action in flight.order(gpipe=True) if not action.backward):
        _, result = flight.forward(stage, number)
        if stage == len(pipeline.stages) - 1:
            yield flight.micro_batches[number], result
    for wait in flight.sends.values():
        wait()
