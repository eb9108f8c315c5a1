"""Aggregate a round's updates into the next global model.

Updates are streamed from disk block by block and summed in float64, in the order of the silos' names, so the result
does not depend on who answered first. Parameters go through the algorithm's server optimizer; buffers take the
weighted mean.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from oarlock.comm import host
from oarlock.errors import BadInput, TrainingFailed
from oarlock.federation import flat_files
from oarlock.federation.flat_files import (
    Bucket,
    FlatFile,
    Readable,
    apply_integer_change,
    narrow,
    read_bucket,
    wide,
)
from oarlock.federation.privacy import clipping
from oarlock.federation.protocol import CONTROL, ModelSchema, TensorSpec
from oarlock.federation.strategies.base import Aggregator, Change, weighted_sum
from oarlock.federation.strategies.robust import krum, trimmed_mean
from oarlock.federation.strategies.scaffold import ControlShares

MODEL, STATE = "model.safetensors", "state.safetensors"


@dataclass(frozen=True)
class Update:
    """One input to the aggregation: a silo's trained model, or the combined model of all silos."""

    silo: str
    weight: float
    distance: float
    file: Readable
    scale: float = 1.0
    """The factor on its change from the global model, as from clipping."""


@dataclass(frozen=True)
class Guards:
    """The clipping, noise and robust rule that the coordinator applies."""

    clip: float | None = None
    private: bool = False
    """Under differential privacy, only the tensors that are clipped may change."""
    noise: float = 0.0
    """The standard deviation of the noise on the sum."""
    divisor: float | None = None
    """Replaces the sum of the weights. Under noise, the divisor must not depend on who took part."""
    robust: str | None = None
    faulty: int = 0


def state_specs(schema: ModelSchema, aggregator: Aggregator) -> dict[str, TensorSpec]:
    """The tensors of the server optimizer's state, named "parameter/state_name"."""
    return {
        f"{name}/{key}": TensorSpec(
            dtype=spec.dtype if spec.dtype in ("F64", "C64") else "F32", shape=spec.shape
        )
        for name, spec in schema.of("parameter").items()
        for key in aggregator.state_names
    }


class Aggregation:
    """One round's aggregation, from the model and optimizer state in the folder `before` to those in `after`."""

    def __init__(
        self,
        before: Path,
        after: Path,
        updates: Sequence[Update],
        schema: ModelSchema,
        aggregator: Aggregator,
        guards: Guards,
    ) -> None:
        self._schema, self._aggregator, self._guards = schema, aggregator, guards
        self._covered = clipping.covered(schema, guards.private)
        self._updates = sorted(updates, key=lambda update: update.silo)
        self._model, self._state = FlatFile(before / MODEL), FlatFile(before / STATE)
        self._new_model = FlatFile.create(after / MODEL, self._model.specs)
        self._new_state = FlatFile.create(after / STATE, self._state.specs)
        if limit := guards.clip:
            self._updates = [
                replace(each, scale=clipping.factor(each.file, self._model, self._covered, limit))
                for each in self._updates
            ]
        self.chosen: str | None = None
        """The silo that Krum has chosen."""
        if guards.robust == "krum":
            self.chosen = self._updates[krum(self._rows_of_changes(), len(updates), guards.faulty)].silo
        self._total = total = guards.divisor or sum(update.weight for update in self._updates)
        self._shares = [update.weight / total for update in self._updates]
        self._parameter_shares = aggregator._parameter_shares(
            self._shares, [update.distance for update in self._updates]
        )

    @property
    def used(self) -> list[Update]:
        """The updates, with the scales that clipping gave them."""
        return self._updates

    def _rows_of_changes(self) -> Iterator[Tensor]:
        """For Krum: each block's changes, as a matrix with a row for each silo."""
        for name in self._covered:
            for block in flat_files.blocks(self._model.specs[name]):
                current = wide(self._model.read(name, block))
                yield torch.stack(
                    [each.tensor.view(-1) for each in self._changes({name: block}, current, [-1])]
                )

    def _changes(
        self,
        bucket: Bucket,
        current: Tensor,
        shape: Sequence[int],
        shares: Sequence[float] | None = None,
    ) -> Iterator[Change]:
        for update, share in zip(self._updates, shares or [0.0] * len(self._updates), strict=True):
            change = wide(read_bucket(update.file, bucket).view(shape)).sub_(current)
            yield Change(update.silo, share, change if update.scale == 1 else change.mul_(update.scale))

    def _combined(self, changes: Iterable[Change], mean: Callable[[Iterable[Change]], Tensor]) -> Tensor:
        """Combine one block's changes by the robust rule, or else by `mean`, plus any noise."""
        guards = self._guards
        if guards.robust:
            # Krum does not measure buffers, so they take the median.
            rule = "median" if guards.robust == "krum" else guards.robust
            return trimmed_mean(rule, [change.tensor for change in changes], guards.faulty)
        combined = mean(changes)
        return (
            combined + clipping.noise_like(combined, guards.noise / self._total) if guards.noise else combined
        )

    def run(self, control: ControlShares) -> None:
        """Write the new model and the server optimizer's new state."""
        buckets, write = self._buckets(), partial(self._write, control=control)
        is_plain = (
            all(isinstance(update.file, FlatFile) for update in self._updates) and not self._guards.robust
        )
        # Every silo waits for this, so it takes a few cores. A user's rule may count on one call at a time.
        if is_plain and self._is_built_in:
            with ThreadPoolExecutor(min(4, host.cores())) as pool:
                while some := list(itertools.islice(buckets, 64)):
                    list(pool.map(write, some))
        else:
            for bucket in buckets:
                write(bucket)
        self._new_model.sync()
        self._new_state.sync()

    def _write(self, bucket: Bucket, control: ControlShares) -> None:
        name = next(iter(bucket))
        if self._schema.roles.get(name) == "parameter":
            values = self._parameter(bucket)
        elif name.startswith(CONTROL):
            values = self._control(bucket, control)
        elif self._guards.private:
            values = self._private_buffer(name, bucket[name])
        else:
            values = self._buffer(bucket)
        self._new_model.write_bucket(bucket, values)

    @cached_property
    def _is_built_in(self) -> bool:
        methods = self._aggregator.combine, self._aggregator.step
        return all(each.__module__.startswith("oarlock.") for each in methods)

    def _buckets(self) -> Iterator[Bucket]:
        """Small tensors share a bucket, unless their rule may depend on their names or shapes."""
        aggregator, roles, shared = self._aggregator, self._schema.roles, {}
        for name, spec in self._model.specs.items():
            is_parameter = roles.get(name) == "parameter"
            if is_parameter and not aggregator.element_wise:
                yield from ({name: block} for block in flat_files.blocks(spec, None))
            elif self._guards.robust or (not self._is_built_in if is_parameter else self._guards.private):
                yield from ({name: block} for block in flat_files.blocks(spec))
            else:
                shared[name] = spec
        yield from flat_files.buckets(shared, roles.get)

    def _sent(self, bucket: Bucket, shares: Sequence[float]) -> Iterator[tuple[str, float, Tensor]]:
        for update, share in zip(self._updates, shares, strict=True):
            yield update.silo, share, read_bucket(update.file, bucket)

    def _parameter(self, bucket: Bucket) -> Tensor:
        aggregator, spec = self._aggregator, self._model.specs[name := next(iter(bucket))]
        shape = [-1] if aggregator.element_wise else spec.shape
        current = wide(self._model.read_bucket(bucket).view(shape))
        changes = self._changes(bucket, current, shape, self._parameter_shares)
        if self.chosen:
            combined = next(change.tensor for change in changes if change.silo == self.chosen)
        else:
            combined = self._combined(changes, partial(aggregator.combine, name))
        places = {
            key: {f"{each}/{key}": block for each, block in bucket.items()} for key in aggregator.state_names
        }
        state = {key: wide(self._state.read_bucket(place).view(shape)) for key, place in places.items()}
        step = aggregator.step(name, combined, state)
        if state.keys() != set(aggregator.state_names) or not all(
            isinstance(each, Tensor) and each.shape == current.shape for each in (step, *state.values())
        ):
            raise BadInput(
                f"{type(aggregator).__name__} should give {name} a step of shape {list(current.shape)}, and keep "
                "state of that shape under its state_names only"
            )
        for key, value in state.items():
            self._new_state.write_bucket(places[key], narrow(value, self._state.specs[f"{name}/{key}"]))
        values = narrow(current + step, spec)
        if not (wide(values).sum().isfinite() or values.isfinite().all()):
            name = next(
                key for key, each in flat_files.split(bucket, values).items() if not each.isfinite().all()
            )
            raise TrainingFailed(
                f"{name} is not finite after the server optimizer's step; the last round's model is intact"
            )
        return values

    def _control(self, bucket: Bucket, control: ControlShares) -> Tensor:
        sent = self._sent(bucket, [control.shares[update.silo] for update in self._updates])
        change = weighted_sum(Change(silo, share, wide(values)) for silo, share, values in sent)
        return narrow(
            change.add_(wide(self._model.read_bucket(bucket)), alpha=control.kept),
            self._model.specs[next(iter(bucket))],
        )

    def _private_buffer(self, name: str, block: slice) -> Tensor:
        """Under noise, treat normalisation statistics like parameters, and leave other buffers unchanged."""
        if name not in self._covered:
            return self._model.read(name, block)
        before = wide(self._model.read(name, block))
        change = self._combined(self._changes({name: block}, before, [-1], self._shares), weighted_sum)
        return narrow(clipping.kept_valid(name, before + change, before), self._model.specs[name])

    def _buffer(self, bucket: Bucket) -> Tensor:
        current, sent = self._model.read_bucket(bucket), self._sent(bucket, self._shares)
        if not (current.is_floating_point() or current.is_complex()):
            changes = (
                Change(silo, share, (values.long() - current.long()).double()) for silo, share, values in sent
            )
            return apply_integer_change(current, self._combined(changes, weighted_sum))
        before = wide(current)
        unchanged = torch.ones_like(before, dtype=torch.bool)

        def each_silos() -> Iterator[Change]:
            for silo, share, values in sent:
                unchanged.logical_and_(wide(values) == before)
                yield Change(silo, share, wide(values))

        mean = self._combined(each_silos(), weighted_sum)
        # A constant keeps its bits, which a mean of rounded shares would not.
        return narrow(torch.where(unchanged, before, mean), self._model.specs[next(iter(bucket))])
