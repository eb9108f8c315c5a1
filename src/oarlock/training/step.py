"""The training step, the same in every layout.

Gradients and the loss's counts are summed over all micro-batches and ranks, and divided once. All ranks then have the
same statistics, so they clip by the same norm and decide alike whether to skip the update.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from oarlock import seeds
from oarlock.comm.world import World
from oarlock.config.training import Settings
from oarlock.data.batch import Batch
from oarlock.errors import BadInput, Diverged, listing
from oarlock.parallel.model import ParallelModel
from oarlock.training import consistency
from oarlock.training.executors.sequential import Executor
from oarlock.training.forward import ForwardLoss
from oarlock.training.metrics import GradientStats, MetricAccumulator, ScalarReducer, Stats
from oarlock.training.optim.group import OptimizerGroup
from oarlock.training.reports import Report
from oarlock.training.state import TrainState

OVERFLOW = "fp16 overflowed, and the loss scale was halved"


class TrainStep:
    def __init__(
        self,
        model: ParallelModel,
        executor: Executor,
        forward_loss: ForwardLoss,
        optimizers: OptimizerGroup,
        reducer: ScalarReducer,
        state: TrainState,
        settings: Settings,
        world: World,
    ) -> None:
        self.model, self.executor, self.forward_loss, self.optimizers = (
            model,
            executor,
            forward_loss,
            optimizers,
        )
        self.reducer, self.state, self._settings, self._world = reducer, state, settings, world
        self._check_same_call: Callable[[], object] = lambda: None
        self.is_open = False
        """From `begin` until the update is over, so also after an error. Collectives may be under way."""

    def train_step(self, batch: Batch, seed: int) -> Report:
        """Run this rank's micro-batches, and update the weights. `seed` is that of the dropout masks."""
        with seeds.generators_preserved(self._world.device), torch.enable_grad():
            scale = self.begin(batch)
            metrics = self.executor.forward_backward(
                batch, self.forward_loss, (seed, self.state.steps), scale
            )
            self._remark_on_collectives(batch)
            return self.update(metrics, scale, batch, self._settings.clip_norm)

    def update(
        self, metrics: MetricAccumulator, scale: float, batch: Batch | None, clip_norm: float | None
    ) -> Report:
        """The step's second half. The gradients so far are those of the loss's total, times `scale`."""
        self._check_same_call()
        self.model.grad_sync.finish()
        stats = self.reduce(metrics)
        unscale = self._unscale(stats, scale)
        norm, lr = math.sqrt(stats.squared_norm) * unscale, self.optimizers.lr
        if skipped := self._reason_to_skip(stats, norm, metrics):
            self.model.buffers.restore()
        else:
            clip = min(1.0, clip_norm / (norm + 1e-6)) if clip_norm else 1.0
            self.optimizers.step(scale=unscale * clip, unused=self._unused(stats))
            self.model.buffers.commit(stats.buffer_changes, stats.samples)
        self.optimizers.end_step(None if skipped else unscale)
        self.model.end_step(updated=not skipped)
        self.is_open = False
        return self._report(stats, batch, lr, norm, skipped)

    def begin(self, batch: Batch | None) -> float:
        """Clear the gradients. Returns what to multiply the loss's total by in the backward passes."""
        self.model.begin_step()
        self._check_same_call, self.is_open = consistency.start(self._world.everyone, "step()"), True
        loss_scale = self.state.loss_scale if self.model.precision.scales_loss else 1
        self.optimizers.begin_step(self.state.updates, loss_scale)
        # The true count is known only afterwards; an estimate keeps fp16 gradients in range until then.
        return loss_scale / (self.state.expected_count(batch.samples if batch else self.model.replicas) or 1)

    def reduce(self, metrics: MetricAccumulator) -> Stats:
        """Sum all that the decision needs over the ranks, in one collective."""
        grad_sync, shards = self.model.grad_sync, self.optimizers.shards
        norm, buffers = shards.squared_gradient_norm(), self.model.buffers.changes()
        stats = self.reducer.reduce(
            metrics, GradientStats(norm, shards.bytes_sent, buffers, grad_sync.used, grad_sync.late)
        )
        if not stats.late:
            return stats
        grad_sync.add_late(stats.late)
        return replace(stats, squared_norm=self.reducer.all_reduce([shards.squared_gradient_norm()])[0])

    def _unscale(self, stats: Stats, scale: float) -> float:
        """What turns the summed gradients into the gradient of the loss's mean."""
        if not (stats.samples or stats.bad_samples):
            raise BadInput("update() came with no gradients; call engine.backward(loss), not loss.backward()")
        return 1 / (scale * stats.loss.count) if stats.loss.count > 0 else 0.0

    def _reason_to_skip(self, stats: Stats, norm: float, metrics: MetricAccumulator) -> str | None:
        if not math.isfinite(stats.loss.total):
            finite = self._world.everyone.announce(math.isfinite(metrics.totals().get("loss", (0, 0))[0]))()
            reason = (
                f"the loss was not finite on rank {listing(rank for rank, ok in enumerate(finite) if not ok)}"
            )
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

    def _remark_on_collectives(self, batch: Batch) -> None:
        if self.executor.saw_collective and len(batch.rounds) > 1:
            what = "a synchronised BatchNorm" if self.model.syncs_batch_norm else "a collective in the task"
            self._world.say_once(
                f"{what} spans only the micro-batches that run at the same time, not the whole batch; to span it, "
                "give each rank one micro-batch"
            )

    def _report(
        self, stats: Stats, batch: Batch | None, lr: float, norm: float, skipped: str | None
    ) -> Report:
        """Count the step in the run's state, and describe it."""
        state, epoch = self.state, self.state.epochs_done + 1
        state.count_step(stats.samples, stats.loss.count, batch, updated=not skipped)
        if not skipped and self.model.precision.scales_loss:
            state.grow_scale_in_time(self._settings.loss_scale_window)
        if skipped and skipped != OVERFLOW:
            if state.bad_steps_in_a_row >= self._settings.max_skipped_steps:
                of_fp16 = "lower --least-loss-scale, " * (
                    self.model.precision.scales_loss and self._settings.least_loss_scale > 1
                )
                raise Diverged(
                    f"{state.bad_steps_in_a_row} steps in a row were not finite, up to step {state.steps} "
                    f"({skipped}); {of_fp16}lower --lr, add --clip-norm or --warmup-steps, or look for NaN in the data"
                )
            self._world.say(f"step {state.steps} was skipped on all ranks: {skipped}")
        return Report(
            "train",
            state.steps,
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
