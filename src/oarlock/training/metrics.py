"""A step's statistics: each rank adds up its own, and one small all-reduce gives all ranks the sums.

Losses and metrics are kept as totals and counts, and divided once, so they do not depend on how samples are dealt.
On a GPU everything stays on the device until the sums are read, which is the step's only wait for it.
"""

import itertools
import math
import sys
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

import torch
from torch import Tensor

from oarlock.comm.stats import communicating
from oarlock.data.batch import Batch
from oarlock.parallel.mesh import Mesh
from oarlock.task import Mean
from oarlock.training.forward import Loss

Number = Tensor | float


@dataclass(frozen=True)
class Total:
    """A loss or a metric, summed over all ranks."""

    total: float
    count: float

    @property
    def mean(self) -> float:
        """NaN if nothing was counted."""
        return self.total / (self.count or math.nan)


@dataclass(frozen=True)
class Stats:
    """The sums over all ranks, for one step or one evaluation. Every rank has the same, so all decide alike."""

    samples: int
    bad_samples: int
    loss: Total
    metrics: dict[str, Total]
    squared_norm: float
    """Of the summed gradients, before they are divided by the loss's count."""
    bytes_sent: float
    buffer_changes: list[float]
    used: set[str]
    late: set[str]
    """The parameters that any rank used; and those with a gradient that missed its bucket on any rank."""


@dataclass(frozen=True)
class GradientStats:
    """What a rank adds to `Stats` after its backward passes."""

    squared_norm: Number = 0.0
    bytes_sent: float = 0.0
    buffer_changes: Sequence[Number] = ()
    used: Set[str] = frozenset()
    late: Set[str] = frozenset()


class _RunningSum:
    def __init__(self, defer_host_reads: bool) -> None:
        self._defers, self._on_host = defer_host_reads, 0.0
        # One for each device, since a copy would make towers wait for each other.
        self._on_devices: dict[torch.device, Tensor] = {}

    def add(self, number: Number) -> None:
        if not isinstance(number, Tensor):
            self._on_host += number
        elif self._defers:
            term = number.detach().double().reshape(())
            self._on_devices[number.device] = self._on_devices.get(number.device, 0) + term
        else:
            self._on_host += number.item()

    def on(self, device: torch.device) -> Number:
        terms = (each.to(device, non_blocking=device.type == "cuda") for each in self._on_devices.values())
        return sum(terms, self._on_host)


class MetricAccumulator:
    """One rank's totals over the micro-batches of a step or an evaluation."""

    def __init__(self, mesh: Mesh) -> None:
        self._reports, self._defers, self._device = (
            mesh.reports,
            mesh.policy.defer_host_reads,
            mesh.world.device,
        )
        self.samples = self.bad_samples = 0
        self._sums: dict[str, tuple[_RunningSum, _RunningSum]] = {}

    def add(self, loss: Loss, samples: int) -> None:
        """Ranks that see the same samples leave the counting to one of them."""
        if not (samples and self._reports):
            return
        self.samples += samples
        self._add("loss", loss.total, loss.counted)
        for name, metric in loss.metrics.items():
            if isinstance(metric, Mean):
                self._add(name, metric.total, metric.count)

    def _add(self, name: str, total: Number, count: Number) -> None:
        if name not in self._sums:
            self._sums[name] = _RunningSum(self._defers), _RunningSum(self._defers)
        self._sums[name][0].add(total)
        self._sums[name][1].add(count)

    def add_bad_samples(self, batch: Batch) -> None:
        if self._reports:
            for complaint in (each for micro in batch.rounds for each in micro.bad_samples):
                print(f"oarlock: left out a sample: {complaint}", file=sys.stderr, flush=True)
                self.bad_samples += 1

    def totals(self) -> dict[str, tuple[Number, Number]]:
        """The total and the count of the loss and of each metric."""
        return {
            name: (total.on(self._device), count.on(self._device))
            for name, (total, count) in self._sums.items()
        }


class ScalarReducer:
    """Sums statistics over all ranks, as one float64 vector of fixed layout.

    A rank cannot know which metrics the others report. When one meets a new name, it raises a flag in the vector, all
    ranks exchange their names, and the layout grows.
    """

    def __init__(self, mesh: Mesh, parameters: Sequence[str] = (), buffer_kinds: int = 0) -> None:
        self._group, self._device, self._defers = (
            mesh.world.everyone,
            mesh.world.device,
            mesh.policy.defer_host_reads,
        )
        self._parameters, self._buffer_kinds = parameters, buffer_kinds
        self._names = ["loss"]

    def reduce(self, metrics: MetricAccumulator, gradients: GradientStats | None = None) -> Stats:
        totals, gradients = metrics.totals(), gradients or GradientStats()
        new_names = [name for name in totals if name not in self._names]
        *sums, ranks_with_new_names = self.all_reduce(
            [*self._pack(metrics, totals, gradients), bool(new_names)]
        )
        if not ranks_with_new_names:
            return self._unpack(iter(sums))
        self._names += sorted(set(itertools.chain(*self._group.all_gather_json(new_names))))
        return self.reduce(metrics, gradients)

    def _pack(
        self,
        metrics: MetricAccumulator,
        totals: Mapping[str, tuple[Number, Number]],
        gradients: GradientStats,
    ) -> list[Number]:
        numbers = [metrics.samples, metrics.bad_samples, gradients.squared_norm, gradients.bytes_sent]
        numbers += gradients.buffer_changes
        for flagged in (gradients.used, gradients.late):
            numbers += [name in flagged for name in self._parameters]
        for name in self._names:
            numbers += [name in totals, *totals.get(name, (0, 0))]
        return numbers

    def _unpack(self, sums: Iterator[float]) -> Stats:
        samples, bad_samples, squared_norm, bytes_sent = itertools.islice(sums, 4)
        buffer_changes = list(itertools.islice(sums, self._buffer_kinds))
        used, late = ({name for name in self._parameters if next(sums)} for _ in range(2))
        rows = {name: tuple(itertools.islice(sums, 3)) for name in self._names}
        loss = Total(*rows.pop("loss")[1:])
        metrics = {name: Total(total, count) for name, (seen, total, count) in sorted(rows.items()) if seen}
        return Stats(
            int(samples),
            int(bad_samples),
            loss,
            metrics,
            squared_norm,
            bytes_sent,
            buffer_changes,
            used,
            late,
        )

    @communicating
    def all_reduce(self, numbers: Sequence[Number]) -> list[float]:
        if self._group.size == 1 and not self._defers:
            return list(map(float, numbers))
        deferred = {
            place: number.reshape(()).double()
            for place, number in enumerate(numbers)
            if self._defers and isinstance(number, Tensor) and number.device == self._device
        }
        on_host = [0.0 if place in deferred else float(number) for place, number in enumerate(numbers)]
        vector = torch.tensor(on_host, dtype=torch.float64).to(self._device, non_blocking=True)
        if deferred:
            places = torch.tensor(list(deferred)).to(self._device, non_blocking=True)
            vector.index_copy_(0, places, torch.stack(list(deferred.values())))
        self._group.all_reduce(vector)
        return vector.tolist()
