"""The training step, the same in every layout.

Gradients and the loss's counts are summed over all micro-batches and ranks, and divided once. All ranks then have the
same statistics, so they clip by the same norm and decide alike whether to skip the update.

On a GPU with fused optimizers, the device clips and skips by itself, and the host does not wait for it. The host's own
part of the step (schedules, loss scale, report) then follows when the report is asked for, or the next step needs it.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from oarlock import seeds
from oarlock.comm.world import World
from oarlock.config.training import Settings
from oarlock.data.batch import Batch
from oarlock.errors import BadInput, Diverged, listing
from oarlock.parallel.model import ParallelModel
from oarlock.training import consistency
from oarlock.training.executors.sequential import Executor, Scale
from oarlock.training.forward import ForwardLoss
from oarlock.training.logging.profiler import Profiler
from oarlock.training.metrics import GradientStats, MetricAccumulator, PendingStats, ScalarReducer, Stats
from oarlock.training.optim.average import WeightAverage
from oarlock.training.optim.group import OptimizerGroup
from oarlock.training.reports import Report
from oarlock.training.state import TrainState

OVERFLOW = "fp16 overflowed, and the loss scale was halved"
UNKNOWN_COUNT = (
    "warning: the loss has a mean over masked tokens or weighted labels in it, but its count cannot be told, so "
    "micro-batches weigh as their samples do, and the result depends on their size; return oarlock.Mean(total, count)"
)
OTHER_TERMS = (
    "the model adds other terms to its cross-entropy; each micro-batch computes its own, "
    "so the result may depend on --micro-batch-size"
)
BALANCING_LOSS = (
    "each micro-batch computes its own balancing loss, so the result may depend on --micro-batch-size"
)
_CHECKED_STEPS = (1, 2)
PendingReport = Callable[[], Report]
Outcome = tuple[Stats, float, str | None]
"""A step's statistics, its gradient's norm, and why it was skipped."""


class TrainStep:
    def __init__(
        self,
        model: ParallelModel,
        executor: Executor,
        forward_loss: ForwardLoss,
        optimizers: OptimizerGroup,
        average: WeightAverage,
        reducer: ScalarReducer,
        state: TrainState,
        settings: Settings,
        world: World,
        profiler: Profiler,
        check: Callable[[], None],
    ) -> None:
        self.model, self.executor, self.forward_loss, self.optimizers = (
            model,
            executor,
            forward_loss,
            optimizers,
        )
        self.reducer, self.state, self._settings, self._world = reducer, state, settings, world
        self._profiler, self._average = profiler, average
        self._check_same_call: Callable[[], object] = lambda: None
        self._conclude_last: Callable[[], object] = lambda: None
        self._has_updated, self._steps_begun, self._check = False, 0, check
        self.is_open = False
        """From `begin` until the update is over, so also after an error. Collectives may be under way."""

    def train_step(self, batch: Batch, seed: int) -> PendingReport:
        """Run this rank's micro-batches, and update the weights. `seed` is that of the dropout masks.

        Call the result before anything but another step.
        """
        # Callbacks have had their turn by now, and no update has yet mixed what they did on each rank.
        self.check_if_early()
        with seeds.generators_preserved(self._world.device), torch.enable_grad():
            scale = self.begin(batch)
            with self.model.expert_load.in_step() as load:
                metrics = self.executor.forward_backward(
                    batch, self.forward_loss, (seed, self.state.steps), scale
                )
            metrics.expert_load = load
            self._warn_about_micro_batches(batch)
            return self.update(metrics, scale(), batch, self._settings.clip_norm)

    def update(
        self, metrics: MetricAccumulator, scale: float, batch: Batch | None, clip_norm: float | None
    ) -> PendingReport:
        """The step's second half. The gradients so far are those of the loss's total, times `scale`."""
        self._check_same_call()
        with self._profiler.phase("communication"):
            self.model.finish_gradients()
        stats = self.reduce(metrics, scale)
        describe = partial(self._report, self.state.steps + 1, self.state.epochs_done + 1, self.optimizers.lr)
        if self._device_can_decide(stats.unread):
            self._update_on_device(stats.unread, scale, clip_norm)
            outcome = None
        else:
            outcome = self._update_on_host(stats.read(), scale, clip_norm)
        self.model.end_step(self._has_updated)
        self.state.advance(batch)
        if batch and batch.dealer:
            batch.dealer.finished(batch.sizes, self.state.steps)
        self.is_open = False
        report = cache(lambda: describe(*outcome or self._follow_device(stats.read, scale)))
        if outcome:
            report()
        else:
            self._conclude_last = report
        return report

    def check_if_early(self) -> None:
        """Between two of the first steps, check that the ranks hold one model."""
        if self._steps_begun in _CHECKED_STEPS:
            consistency.take(self._world.everyone, "step()")
            self._check()

    def begin(self, batch: Batch | None) -> Scale:
        """Clear the gradients. The result gives what to multiply the loss's total by in the backward passes."""
        self._steps_begun += 1
        self.model.begin_step()
        self.executor.whole_count = None
        if self.optimizers.is_seen_by_task:
            self._conclude_last()
        self._check_same_call, self.is_open = consistency.start(self._world.everyone, "step()"), True
        self._average.take_out()
        self.optimizers.begin_step(self.state.updates, self._loss_scale)
        self.model.remember_weights()

        @cache
        def scale() -> float:
            # By now this step's first forward pass keeps the device busy.
            self._conclude_last()
            # The true count is mostly known only afterwards; an estimate keeps fp16 gradients in range until then.
            samples = batch.samples if batch else self.model.replicas
            return self._loss_scale / (self.executor.whole_count or self.state.expected_count(samples) or 1)

        return scale

    @property
    def _loss_scale(self) -> float:
        return self.state.loss_scale if self.model.precision.scales_loss else 1

    def reduce(self, metrics: MetricAccumulator, scale: float) -> PendingStats:
        """Sum all that the decision needs over the ranks."""
        grad_sync, shards = self.model.grad_sync, self.optimizers.shards
        norm, buffers = shards.squared_gradient_norm(), self.model.buffers.changes()
        needs_host = not (
            self.reducer.defers and self.optimizers.can_skip_on_device and not self.model.buffers.needs_host
        )
        mine = GradientStats(
            norm,
            shards.bytes_sent,
            buffers,
            grad_sync.used,
            grad_sync.late,
            needs_host,
            bool(self.model.hooks),
        )
        stats = self.reducer.start(metrics, mine)

        def again() -> PendingStats:
            return self.reducer.start(metrics, replace(mine, squared_norm=shards.squared_gradient_norm()))

        if stats.unread.late:
            grad_sync.add_late(stats.unread.late)
            stats = again()
        # A hook that clips would hide an overflow.
        if stats.unread.hooked and math.isfinite((read := stats.read()).squared_norm):
            if unscale := self._unscale(read, scale):
                shards.run_hooks(unscale, read.used)
            stats = again()
        return stats

    def _update_on_host(self, stats: Stats, scale: float, clip_norm: float | None) -> Outcome:
        unscale = self._unscale(stats, scale)
        norm = math.sqrt(stats.squared_norm) * unscale
        if skipped := self._reason_to_skip(stats, norm):
            self.model.buffers.discard(merge_weights=bool(stats.buffer_changes[-1]))
        else:
            clip = min(1.0, clip_norm / (norm + 1e-6)) if clip_norm else 1.0
            self.model.buffers.commit(stats.buffer_changes, stats.samples)
            self.optimizers.step(scale=unscale * clip, unused=self._unused(stats))
            self._average.update()
            self.optimizers.advance_schedules()
            self._has_updated = True
        self.optimizers.end_step(None if skipped else unscale)
        return stats, norm, skipped

    def _device_can_decide(self, unread: Stats) -> bool:
        """Whether the GPU may clip and skip by itself. Not if the step may raise, which all ranks must do together."""
        return (
            self._has_updated
            and bool(unread.used and unread.samples)
            and self.state.bad_steps_in_a_row + 1 < self._settings.max_skipped_steps
            and not unread.needs_host
        )

    def _update_on_device(self, unread: Any, scale: float, clip_norm: float | None) -> None:
        """`_update_on_host` and `_reason_to_skip`, in tensors."""
        unscale = (unread.loss.count * scale).reciprocal()
        norm = unread.squared_norm.sqrt() * unscale
        is_finite = torch.stack([unread.loss.total, norm, *unread.buffer_changes]).isfinite().all()
        skip = ~(is_finite & (unread.loss.count > 0))
        clipped = unscale * (clip_norm / (norm + 1e-6)).clamp(max=1) if clip_norm else unscale
        self.optimizers.step(scale=clipped, unused=self._unused(unread), skip=skip)
        self.model.buffers.commit_unless(skip, unread.samples)
        self._average.update(skip)

    def _follow_device(self, read: Callable[[], Stats], scale: float) -> Outcome:
        stats = read()
        norm = math.sqrt(stats.squared_norm) * self._unscale(stats, scale)
        if not (skipped := self._reason_to_skip(stats, norm)):
            self.optimizers.advance_schedules()
        return stats, norm, skipped

    def _unscale(self, stats: Stats, scale: float) -> float:
        """What turns the summed gradients into the gradient of the loss's mean."""
        if not (stats.samples or stats.bad_samples):
            raise BadInput("update() came with no gradients; call engine.backward(loss), not loss.backward()")
        return 1 / (scale * stats.loss.count) if stats.loss.count > 0 else 0.0

    def _reason_to_skip(self, stats: Stats, norm: float) -> str | None:
        if not math.isfinite(stats.loss.total):
            ranks = (rank for rank, total in enumerate(stats.loss_by_rank) if not math.isfinite(total))
            reason = f"the loss was not finite on rank {listing(ranks)}"
        elif not stats.loss.count > 0:
            return "nothing in the batch counted towards the loss"
        elif not all(map(math.isfinite, stats.buffer_changes)):
            reason = "a buffer of the model was not finite"
        elif math.isfinite(norm):
            self.state.bad_steps_in_a_row = 0
            return None
        elif self.model.precision.scales_loss and self.state.back_off(self._settings):
            return OVERFLOW
        else:
            reason = "the gradient was not finite"
        self.state.bad_steps_in_a_row += 1
        return reason

    def _unused(self, stats: Stats) -> set[str]:
        if not stats.used:
            raise BadInput(
                "the loss does not depend on any trainable parameter; compute it from the model's output with "
                "torch operations, outside torch.no_grad() and without .item(), .detach() or NumPy"
            )
        unused = [name for name in self.model.spec.trainable if name not in stats.used]
        if unused and self.state.updates == 0:
            self._world.say(
                f"the first step did not use {listing(unused, 8)}; what is unused is left as it is"
            )
        return set(unused)

    def _warn_about_micro_batches(self, batch: Batch) -> None:
        if batch.rounds and batch.samples > batch.rounds[0].samples:
            self.model.buffers.remark_on_averages()
            if self.forward_loss.weighting.is_unknown:
                self._world.say_once(UNKNOWN_COUNT, self.model.mesh.first_reporter)
            elif self.forward_loss.weighting.has_balancing_loss:
                self._world.say_once(BALANCING_LOSS, self.model.mesh.first_reporter)
            elif self.forward_loss.weighting.has_other_terms:
                self._world.say_once(OTHER_TERMS, self.model.mesh.first_reporter)
        if self.executor.saw_collective and len(batch.rounds) > 1:
            what = "a synchronised BatchNorm" if self.model.syncs_batch_norm else "a collective in the task"
            self._world.say_once(
                f"{what} spans only the micro-batches that run at the same time, not the whole batch; to span it, "
                "give each rank one micro-batch"
            )

    def _report(
        self, step: int, epoch: int, lr: float, stats: Stats, norm: float, skipped: str | None
    ) -> Report:
        """Count the step in the run's state, and describe it."""
        state = self.state
        state.count(stats.samples, stats.loss.count, updated=not skipped)
        if not skipped and self.model.precision.scales_loss:
            state.grow_scale_in_time(self._settings.loss_scale_window)
        if skipped and skipped != OVERFLOW:
            if state.bad_steps_in_a_row >= self._settings.max_skipped_steps:
                of_fp16 = "lower --least-loss-scale, " * (
                    self.model.precision.scales_loss and self._settings.least_loss_scale > 1
                )
                raise Diverged(
                    f"{state.bad_steps_in_a_row} steps in a row were not finite, up to step {step} "
                    f"({skipped}); {of_fp16}lower --lr, add --clip-norm or --warmup-steps, or look for NaN in the data"
                )
            self._world.say(f"step {step} was skipped on all ranks: {skipped}")
        return Report(
            "train",
            step,
            epoch,
            stats.loss.mean,
            stats.samples,
            {name: each.mean for name, each in stats.metrics.items()},
            lr,
            norm,
            skipped,
            stats.bad_samples,
            counts={name: each.count for name, each in {"loss": stats.loss, **stats.metrics}.items()},
            bytes_sent=round(stats.bytes_sent / self._world.size) if stats.bytes_sent else None,
        )
