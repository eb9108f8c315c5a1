"""A step's statistics: each rank adds up its own, and one small all-reduce gives all ranks the sums.

Losses and metrics are kept as totals and counts, and divided once, so they do not depend on how samples are dealt.
On a GPU, what the hosts know is summed between the hosts, and the rest stays on the device until it is read.
"""

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock import tallies
from oarlock.comm.host import start_copy
from oarlock.data.batch import Batch
from oarlock.parallel.expert.load import FIGURES, Load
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


def perplexity(loss: float) -> float:
    return tallies.value("perplexity", {"loss": loss, "tokens": 1})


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
    needs_host: bool
    """Some rank cannot leave it to its device whether to skip the update."""
    hooked: bool
    """Some rank has hooks on parameters."""
    loss_by_rank: list[float]


class PendingStats(NamedTuple):
    unread: Any
    """`Stats` that hold tensors for all that the device has computed. To use them, nobody has to wait."""
    read: Callable[[], Stats]


@dataclass(frozen=True)
class GradientStats:
    """What a rank adds to `Stats` after its backward passes."""

    squared_norm: Number = 0.0
    bytes_sent: float = 0.0
    buffer_changes: Sequence[Number] = ()
    used: Set[str] = frozenset()
    late: Set[str] = frozenset()
    needs_host: bool = False
    hooked: bool = False


class _RunningSum:
    def __init__(self, defer_host_reads: bool) -> None:
        self._defers, self._on_host = defer_host_reads, 0.0
        # One for each device, since a copy would make towers wait for each other.
        self._on_devices: dict[torch.device, Tensor] = {}

    def add(self, number: Number) -> None:
        if not isinstance(number, Tensor):
            self._on_host += number
        elif self._defers:
            term = number.detach().to(torch.float64, copy=True).reshape(())
            earlier = self._on_devices.get(number.device)
            self._on_devices[number.device] = term if earlier is None else earlier + term
        else:
            self._on_host += number.item()

    def on(self, device: torch.device) -> Number:
        terms = [each.to(device, non_blocking=device.type == "cuda") for each in self._on_devices.values()]
        return terms[0] if len(terms) == 1 and not self._on_host else sum(terms, self._on_host)


class MetricAccumulator:
    """One rank's totals over the micro-batches of a step or an evaluation."""

    def __init__(self, mesh: Mesh) -> None:
        self._reports, self._defers, self._device = (
            mesh.reports,
            mesh.policy.defer_host_reads,
            mesh.world.device,
        )
        self.samples = self.bad_samples = 0
        self.expert_load: Load | None = None
        """In a mixture's training step. All ranks have one, or none."""
        self._sums: dict[str, tuple[_RunningSum, _RunningSum]] = {}

    def add(self, loss: Loss, samples: int) -> None:
        """Add a micro-batch. Of ranks that see the same samples, only one counts them."""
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
        self._group, self._device, self.defers = (
            mesh.world.everyone,
            mesh.world.device,
            mesh.policy.defer_host_reads,
        )
        self._parameters, self._buffer_kinds = parameters, buffer_kinds
        self._names = ["loss"]

    def start(self, metrics: MetricAccumulator, gradients: GradientStats | None = None) -> PendingStats:
        totals, gradients = metrics.totals(), gradients or GradientStats()
        new_names = [name for name in totals if name not in self._names]
        known = [bool(new_names), *self._known(metrics, totals, gradients)]
        computed, load = self._computed(totals, gradients), metrics.expert_load
        sums = self._all_reduce(known) if self.defers else self._all_reduce([*known, *computed], load)
        if sums[0]:
            self._names += sorted(set(itertools.chain(*self._group.all_gather_json(new_names))))
            return self.start(metrics, gradients)
        names = list(self._names)

        def unpack(computed: Sequence[Any]) -> Stats:
            return self._unpack(names, iter(sums[1 : len(known)]), iter(computed))

        if not self.defers:
            stats = unpack(sums[len(known) :])
            return PendingStats(stats, lambda: stats)
        vector = self._all_reduce_on_device(computed, load)
        read = _start_reading(vector)
        return PendingStats(unpack(vector.unbind()), lambda: unpack(read()))

    def _known(
        self, metrics: MetricAccumulator, totals: Mapping[str, Any], gradients: GradientStats
    ) -> list[float]:
        """What this rank's host knows without asking its device."""
        numbers = [
            metrics.samples,
            metrics.bad_samples,
            gradients.bytes_sent,
            gradients.needs_host,
            gradients.hooked,
        ]
        for flagged in (gradients.used, gradients.late):
            numbers += [name in flagged for name in self._parameters]
        return [*numbers, *(name in totals for name in self._names)]

    def _computed(
        self, totals: Mapping[str, tuple[Number, Number]], gradients: GradientStats
    ) -> list[Number]:
        loss_by_rank: list[Number] = [0.0] * self._group.size
        loss_by_rank[self._group.rank] = totals.get("loss", (0, 0))[0]
        pairs = (number for name in self._names for number in totals.get(name, (0, 0)))
        return [gradients.squared_norm, *gradients.buffer_changes, *pairs, *loss_by_rank]

    def _unpack(self, names: list[str], known: Iterator[float], computed: Iterator[Any]) -> Stats:
        samples, bad_samples, bytes_sent, needs_host, hooked = itertools.islice(known, 5)
        used, late = ({name for name in self._parameters if next(known)} for _ in range(2))
        seen = {name for name in names if next(known)}
        squared_norm, *buffer_changes = itertools.islice(computed, 1 + self._buffer_kinds)
        totals = {name: Total(next(computed), next(computed)) for name in names}
        loss = totals.pop("loss")
        metrics = {name: totals[name] for name in sorted(totals.keys() & seen)}
        loss_by_rank = list(itertools.islice(computed, self._group.size))
        if of_experts := list(computed):
            *figures, layers = of_experts
            for name, total in zip(FIGURES, figures, strict=True):
                metrics.setdefault(name, Total(total, layers))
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
            bool(needs_host),
            bool(hooked),
            loss_by_rank,
        )

    def _all_reduce(self, numbers: Sequence[Number], load: Load | None = None) -> list[float]:
        floats = list(map(float, numbers))
        if self._group.size == 1 and load is None:
            return floats
        return self._summed(torch.tensor(floats, dtype=torch.float64), load).tolist()

    def _summed(self, vector: Tensor, load: Load | None) -> Tensor:
        """The experts' counts are summed with `vector`, and their metrics follow it in the result."""
        if load is None:
            self._group.all_reduce(vector)
            return vector
        counts, sizes = (each.to(vector.device) for each in load)
        self._group.all_reduce(both := torch.cat([vector, counts.flatten()]))
        return torch.cat([both[: len(vector)], Load(both[len(vector) :].view_as(counts), sizes).figures()])

    def _all_reduce_on_device(self, numbers: Sequence[Number], load: Load | None) -> Tensor:
        on_device = {
            place: number.reshape(()).double()
            for place, number in enumerate(numbers)
            if isinstance(number, Tensor) and number.device == self._device
        }
        on_host = [0.0 if place in on_device else float(number) for place, number in enumerate(numbers)]
        vector = start_copy(torch.tensor(on_host, dtype=torch.float64), self._device)
        if on_device:
            places = start_copy(torch.tensor(list(on_device)), self._device)
            vector.index_copy_(0, places, torch.stack(list(on_device.values())))
        return self._summed(vector, load)


def _start_reading(vector: Tensor) -> Callable[[], list[float]]:
    """Start a copy to the host. Unlike `tolist`, the returned function does not wait for later kernels."""
    if not vector.is_cuda:
        return vector.tolist
    on_host = vector.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(vector.device).record_event()

    def read() -> list[float]:
        copied.synchronize()
        return on_host.tolist()

    return read
