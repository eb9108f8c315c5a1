"""The one step of every layout: add up gradients and counts, divide once, clip by the global norm, decide
together whether to skip, update."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from oarlock.data.batch import Batch, MicroBatch
from oarlock.errors import BadInput, Diverged, listing
from oarlock.task import Mean
from oarlock.training import consistency
from oarlock.training.executors import pipeline as pipelined
from oarlock.training.metrics import MetricAccumulator, means
from oarlock.training.reports import Report
from oarlock.training.trainer import Job

OVERFLOW = "fp16 overflowed, and the loss scale was halved"


class Step:
    """One update in the making. `batch` is None if the user loads the data."""

    def __init__(self, job: Job, batch: Batch | None) -> None:
        self._job, self.first_batch, self._seed = job, batch, job.draw_seed
        self._batch: Batch | None = None
        job.saving.check()
        job.laid_out.begin_gradients()
        self._check_roll_call = consistency.start(job.world.everyone, "step()")
        self._scales_loss = job.resolved.precision == "fp16"
        # The true count is known only afterwards; an estimate keeps fp16 gradients in range until then.
        estimate = job.progress.expected_count(batch.samples if batch else job.mesh.data.size)
        units = job.progress.loss_scale if self._scales_loss else 1
        self._scale = units / (estimate or 1)
        if compressor := job.laid_out.compressor:
            compressor.begin_step(job.progress.updates, units)
        self._measures = MetricAccumulator(job.mesh.reports, job.world.device)
        self.passes = 0
        self.take(batch)

    def take(self, batch: Batch | None) -> None:
        """The data position after this step is that of the last batch taken."""
        if batch and batch is not self._batch:
            self._batch = batch
            self._measures.add_bad_samples(batch)

    def run(self, batch: Batch) -> None:
        """All of this rank's micro-batches."""
        job = self._job
        job.laid_out.begin_passes()
        if pipeline := job.laid_out.pipeline:
            pipelined.train(job, pipeline, batch, self._measures, self._scale)
        for micro, last in () if pipeline else job.passes.each(batch):
            with job.laid_out.running(micro.index):
                self._pass(micro, last)
        if towers := job.laid_out.towers:
            job.laid_out.gradients.before_backward(last=True, real=True)
            towers.merge()
        if job.passes.saw_collective and len(batch.rounds) > 1:
            job.world.say_once(
                f"{'a synchronised BatchNorm' if job.synchronised else 'a collective in the task'} spans only the "
                "micro-batches that run at the same time, not the whole batch; to span it, give each rank one "
                "micro-batch"
            )

    def _pass(self, micro: MicroBatch, last: bool) -> None:
        job = self._job
        if self.passes:
            job.laid_out.buffers.restore()
        job.laid_out.seeds.begin_pass(self._seed, job.progress.steps, micro.index)
        with job.timing.phase("forward"):
            loss, _ = job.passes.forward(self._measures, micro)
        with job.timing.phase("backward"):
            self.backward(loss, micro.samples, last)

    def backward(self, loss: Mean, samples: int, last: bool) -> None:
        """A filler has no samples, and its backward pass adds zeros."""
        laid_out = self._job.laid_out
        self.passes += 1
        laid_out.buffers.count_forward(samples)
        self._measures.add_loss(loss, samples)
        # A constant is how a task says that a micro-batch has nothing to learn from.
        if isinstance(loss.total, Tensor) and loss.total.requires_grad:
            real = samples > 0 and not self._job.passes.loss_was_constant
            laid_out.gradients.before_backward(last, real)
            with self._job.passes.backward_of(samples):
                loss.total.backward(torch.full_like(loss.total, self._scale if samples else 0))
        elif laid_out.sharding:
            raise BadInput(
                "under zero=2 and zero=3 every rank must run a backward pass, and this loss depends on no "
                "parameter; for a micro-batch with nothing to learn from, use 0 * output.sum()"
            )
        self._job.passes.loss_was_constant = False

    def finish(self, clip_norm: float | None = None) -> Report:
        job, progress = self._job, self._job.progress
        sums = self._share()
        count, samples = sums.get("count/loss", 0.0), sums.get("samples", 0.0)
        correction = self._correction(sums)
        norm, lr = math.sqrt(sums.get("squared_norm", 0.0)) * correction, job.updater.lr
        if skipped := self._reason_to_skip(sums, count, norm):
            job.laid_out.buffers.restore()
        else:
            limit = job.settings.clip_norm if clip_norm is None else clip_norm
            self._update(sums, correction * (min(1.0, limit / (norm + 1e-6)) if limit else 1.0))
            job.laid_out.buffers.commit(sums, samples)
        if job.laid_out.compressor:
            job.laid_out.compressor.end_step(None if skipped else correction)
        job.laid_out.end_step()
        epoch = progress.epochs_done + 1
        self._advance(samples, count)
        if skipped and skipped != OVERFLOW:
            self._report_skip(skipped)
        loss, metrics = means(sums)
        counts = {name: sums.get(f"count/{name}", 0.0) for name in ("loss", *metrics)}
        bad = int(sums.get("bad_samples", 0))
        sent = round(sums["bytes_sent"] / job.world.size) if "bytes_sent" in sums else None
        return Report(
            "train", progress.steps, epoch, loss, int(samples), metrics, lr, norm, skipped, bad, counts, sent
        )

    def _correction(self, sums: Mapping[str, float]) -> float:
        """What turns the sums of the gradients into the loss's gradient."""
        if "samples" not in sums and "bad_samples" not in sums:
            raise BadInput("update() came with no gradients; call engine.backward(loss), not loss.backward()")
        count = sums.get("count/loss", 0.0)
        return 1 / (self._scale * count) if count > 0 else 0.0

    def _share(self) -> dict[str, float]:
        """Finish the gradients' reduction, and sum all else that the decision needs in one collective."""
        laid_out, tally = self._job.laid_out, self._job.tally
        self._check_roll_call()
        numbers = self._measures.sums | laid_out.gradients.finish() | laid_out.buffers.changes()
        numbers["squared_norm"] = laid_out.squared_gradient_norm()
        numbers["bytes_sent"] = laid_out.bytes_sent
        sums = tally.sum(numbers)
        if any(name.startswith("late/") for name in sums):
            laid_out.gradients.settle(sums)
            sums["squared_norm"] = tally.sum({"norm": laid_out.squared_gradient_norm()}).get("norm", 0.0)
        return sums

    def _reason_to_skip(self, sums: Mapping[str, float], count: float, norm: float) -> str | None:
        progress = self._job.progress
        if not math.isfinite(sums.get("total/loss", 0.0)):
            finite = self._job.world.everyone.announce(
                math.isfinite(self._measures.sums.get("total/loss", 0))
            )()
            reason = f"the loss was not finite on rank {listing(r for r, ok in enumerate(finite) if not ok)}"
        elif not count > 0:
            return "nothing in the batch counted towards the loss"
        elif not all(math.isfinite(value) for name, value in sums.items() if name.startswith("buffers/")):
            reason = "a buffer of the model was not finite"
        elif math.isfinite(norm):
            progress.bad_steps_in_a_row = 0
            return None
        elif self._scales_loss and progress.back_off(self._job.settings):
            return OVERFLOW
        else:
            reason = "the gradient was not finite"
        progress.bad_steps_in_a_row += 1
        return reason

    def _update(self, sums: Mapping[str, float], factor: float) -> None:
        job = self._job
        unused = [name for name in job.laid_out.plain.trainable if f"used/{name}" not in sums]
        if len(unused) == len(job.laid_out.plain.trainable):
            raise BadInput(
                "the loss does not depend on any trainable parameter; compute it from the model's output with "
                "torch operations, outside torch.no_grad() and without .item(), .detach() or NumPy"
            )
        if unused and job.progress.updates == 0:
            job.world.say(f"the first step did not use {listing(unused, 8)}; what is unused is left as it is")
        with job.timing.phase("update"), job.laid_out.updating(unused, factor):
            job.updater.step()
        job.progress.updates += 1
        if self._scales_loss:
            job.progress.grow_scale_in_time(job.settings.loss_scale_window)

    def _advance(self, samples: float, count: float) -> None:
        progress, batch = self._job.progress, self._batch
        progress.steps += 1
        if math.isfinite(count):
            progress.samples, progress.counted = progress.samples + samples, progress.counted + count
        if batch and batch.epoch == progress.epochs_done:
            progress.steps_in_epoch = batch.number + 1
            if batch.ends_epoch:
                progress.end_epoch()

    def _report_skip(self, reason: str) -> None:
        job, progress = self._job, self._job.progress
        if progress.bad_steps_in_a_row >= job.settings.max_skipped_steps:
            raise Diverged(
                f"{progress.bad_steps_in_a_row} steps in a row were not finite, up to step {progress.steps} "
                f"({reason}); lower --lr, add --clip-norm or --warmup-steps, or look for NaN in the data"
            )
        job.world.say(f"step {progress.steps} was skipped on all ranks: {reason}")
