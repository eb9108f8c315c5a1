"""Each sample's loss and gradient norm at the weights of one step, in any layout, without an update.

A sample costs one forward and backward pass through the step's own executor. It first runs alone. If those losses do
not add up to the step's, because of dropout, BatchNorm or mixup, each micro-batch runs again for each of its samples,
as in the step, and the loss sees only that sample's rows. Whichever adds up is reported.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from oarlock import seeds, torch_private
from oarlock.data.batch import Batch, MicroBatch, map_tensors
from oarlock.data.samples import Sample
from oarlock.errors import BadInput
from oarlock.parallel.logits.lazy import none_of
from oarlock.training.forward import ForwardLoss, Loss, as_mean
from oarlock.training.trainer import Trainer


class Measure(NamedTuple):
    total: float
    counted: float
    grad_norm: float
    """Of the mean loss, before clipping."""

    @property
    def loss(self) -> float:
        return self.total / (self.counted or math.nan)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.total) and math.isfinite(self.grad_norm)


class Place(NamedTuple):
    """Where a sample is in the step."""

    turn: int
    rank: int
    """Among the data-parallel ranks."""
    row: int


@dataclass(frozen=True)
class Measured:
    step: Measure
    samples: dict[Place, Measure]
    method: Literal["alone", "in batch"]
    adds_up: bool
    """Whether the samples' losses, weighted by their counts, give the step's."""


class _Failed(Exception):
    """The task cannot compute a loss in this way. All ranks raise it together."""


@dataclass(frozen=True)
class _OneSample(ForwardLoss):
    """The loss of some `rows` of a micro-batch, or of all."""

    rows: slice | list[int] | None
    is_wanted: bool
    """If not, this rank only takes part in the collectives."""
    failures: list[str]

    def __call__(self, model: nn.Module, micro: MicroBatch) -> Loss:
        with (counts := self.weighting.for_forward()) or nullcontext():
            output = self.task.forward(model, micro.data)
        outputs = [each for each in torch_private.tree_flatten(output)[0] if isinstance(each, Tensor)]
        # Other ranks may need this one in their backward pass, whatever the loss does.
        nothing = sum(none_of(each).sum() for each in outputs if each.requires_grad)
        data, samples = micro.data, micro.samples
        try:
            if self.rows is not None and samples > 1:
                if any(each.ndim == 0 for each in outputs) or all(len(each) != samples for each in outputs):
                    raise BadInput("the model's output has no row for each sample")
                output, data = _rows_of((output, data), self.rows, samples)
                samples = 1 if isinstance(self.rows, slice) else len(self.rows)
            loss = as_mean(self.weighting.loss(output, data, counts), samples, "the loss")
        except Exception as error:  # the user's code, on shapes that it may never have seen
            self.failures.append(f"{type(error).__name__}: {error}")
            return Loss(nothing, 0)
        if not self.is_wanted:
            return Loss(0 * loss.total + nothing, 0)
        is_attached = isinstance(loss.total, Tensor) and loss.total.requires_grad
        return Loss(loss.total if is_attached else loss.total + nothing, loss.count)


def _rows_of(data: Any, rows: slice | list[int], samples: int) -> Any:
    return map_tensors(lambda each: each[rows] if each.ndim and len(each) == samples else each, data)


class SampleGradients:
    """All ranks make the same calls, between two steps."""

    def __init__(self, trainer: Trainer, batch: Batch, samples: Sequence[Sequence[Sample]]) -> None:
        """`samples` has those of each of this rank's micro-batches."""
        self._trainer, self._samples, self._rank = trainer, samples, trainer.mesh.data.rank
        self._batch = replace(batch, rounds=[replace(micro, bad_samples=()) for micro in batch.rounds])
        sizes = trainer.mesh.data.all_gather_json([len(each) for each in samples])
        self._places = [
            Place(turn, rank, row)
            for turn in range(len(samples))
            for rank, theirs in enumerate(sizes)
            for row in range(theirs[turn])
        ]
        self._norms = [
            each for each in trainer.model.module.modules() if isinstance(each, torch_private.BatchNorm)
        ]

    def measure(self) -> Measured:
        step = self._run(self._batch, self._trainer.forward_loss)
        precision = self._trainer.precision
        tight = 1e-10 if precision.master == torch.float64 else 1e-5
        loose = 3e-2 if precision.half else 100 * tight

        def adds_up(samples: dict[Place, Measure], tolerance: float) -> bool:
            totals = [each.total for each in samples.values()]
            return abs(sum(totals) - step.total) <= tolerance * sum(map(abs, totals))

        try:
            alone, failure = self._each(self._alone), ""
        except _Failed as error:
            alone, failure = None, str(error)
        if alone is not None and adds_up(alone, tight):
            return Measured(step, alone, "alone", True)
        # Within a micro-batch, one NaN would reach every sample's gradient.
        if step.is_finite or alone is None:
            try:
                in_batch = self._each(self._in_batch)
            except _Failed:
                in_batch = None
            if in_batch is not None and (adds_up(in_batch, loose) or alone is None):
                return Measured(step, in_batch, "in batch", adds_up(in_batch, loose))
        if alone is None:
            raise BadInput(
                f"the task cannot give the loss of one sample, so it cannot be replayed: {failure}"
            )
        return Measured(step, alone, "alone", adds_up(alone, loose))

    def _each(self, measure: Any) -> dict[Place, Measure]:
        """Code that squeezes a tensor fails on one sample, and gives the same mean for two copies of it."""
        try:
            return {place: measure(place, 1) for place in self._places}
        except _Failed:
            return {place: measure(place, 2) for place in self._places}

    def _alone(self, place: Place, copies: int) -> Measure:
        # Without running statistics, BatchNorm needs two values.
        copies = 2 if any(each.running_mean is None for each in self._norms) else copies
        micro, is_mine = self._batch.rounds[place.turn], place.rank == self._rank
        data = self._samples[place.turn][place.row].collated(copies) if is_mine else None
        batch = replace(
            self._batch,
            samples=copies,
            rounds=[MicroBatch(micro.index, copies * is_mine, data)],
            full_rounds=0,
        )
        with _in_evaluation_mode(self._norms):
            total, counted, norm = self._of_sample(batch, None, is_mine)
        return Measure(total / copies, counted / copies, norm)

    def _in_batch(self, place: Place, copies: int) -> Measure:
        """The other ranks run their own micro-batches beside it, as a synchronised BatchNorm needs."""
        micro, is_mine = self._batch.rounds[place.turn], place.rank == self._rank
        row = place.row * is_mine
        batch = replace(self._batch, rounds=[micro], full_rounds=0)
        measure = self._of_sample(batch, slice(row, row + 1) if copies == 1 else [row] * copies, is_mine)
        copies = copies if sum(each[:2] == place[:2] for each in self._places) > 1 else 1
        return Measure(measure.total / copies, measure.counted / copies, measure.grad_norm)

    def _of_sample(self, batch: Batch, rows: slice | list[int] | None, is_mine: bool) -> Measure:
        usual, world = self._trainer.forward_loss, self._trainer.world
        forward_loss = _OneSample(**vars(usual), rows=rows, is_wanted=is_mine, failures=[])
        try:
            measure = self._run(batch, forward_loss)
        except (RuntimeError, ValueError, IndexError) as error:
            # Other ranks would be left in the middle of a pass.
            if world.size > 1:
                raise
            raise _Failed(f"{type(error).__name__}: {error}") from None
        if failures := [
            each for theirs in world.everyone.all_gather_json(forward_loss.failures) for each in theirs
        ]:
            raise _Failed(failures[0])
        return measure

    def _run(self, batch: Batch, forward_loss: ForwardLoss) -> Measure:
        """Under fp16 the loss is scaled as in the step, and by less if that overflows."""
        state = self._trainer.state
        if not self._trainer.precision.scales_loss:
            return self._passes(batch, forward_loss, 1.0)
        scale = state.loss_scale / (state.expected_count(self._batch.samples) or 1)
        for shrunk in (scale, scale / 2**8, scale / 2**16):
            measure = self._passes(batch, forward_loss, shrunk)
            if measure.is_finite or not math.isfinite(measure.total):
                break
        return measure

    def _passes(self, batch: Batch, forward_loss: ForwardLoss, scale: float) -> Measure:
        """A step up to its update."""
        trainer, model = self._trainer, self._trainer.model
        with (
            seeds.generators_preserved(trainer.world.device),
            torch.enable_grad(),
            model.grad_sync.uncompressed(),
            _counters_preserved([trainer.task, *model.module.modules()]),
        ):
            model.begin_step()
            trainer.optimizers.set_mode(training=True)
            trainer.optimizers.shards.zero_grad()
            model.remember_weights()
            key = (trainer.settings.seed, trainer.state.steps)
            metrics = trainer.executor.forward_backward(batch, forward_loss, key, lambda: scale)
            model.finish_gradients()
            stats = trainer.step.reduce(metrics, scale).read()
            model.buffers.discard(merge_weights=bool(stats.buffer_changes[-1]))
            model.end_step()
        count = stats.loss.count
        return Measure(
            stats.loss.total, count, math.sqrt(stats.squared_norm) / (scale * count) if count else 0.0
        )


@contextmanager
def _in_evaluation_mode(modules: Sequence[nn.Module]) -> Iterator[None]:
    modes = [module.training for module in modules]
    for module in modules:
        module.training = False
    try:
        yield
    finally:
        for module, training in zip(modules, modes, strict=True):
            module.training = training


@contextmanager
def _counters_preserved(owners: Sequence[object]) -> Iterator[None]:
    """A task or a module may count its passes, and these are not the run's."""
    numbers = [
        {name: value for name, value in vars(owner).items() if type(value) in (int, float)}
        for owner in owners
    ]
    try:
        yield
    finally:
        for owner, before in zip(owners, numbers, strict=True):
            vars(owner).update(before)
