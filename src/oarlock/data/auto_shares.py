"""`--rank-shares auto`: time each rank's own work, and every few steps let rank 0 decide on the shares.

Only loading and the passes are timed, so no wait for another rank counts. On a GPU, events time the stream, and are
read once they have passed: the host never waits for one.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import torch

from oarlock.comm import stats
from oarlock.comm.group import Group
from oarlock.data.balancing import Balancer
from oarlock.data.shares import Dealer, Shares

_WINDOW = 4
_LEAST_EFFICIENCY = 0.75
Mark = float | torch.cuda.Event


class _Span(NamedTuple):
    start: Mark
    end: Mark
    samples: int | None

    @property
    def has_passed(self) -> bool:
        return isinstance(self.end, float) or self.end.query()

    @property
    def seconds(self) -> float:
        start, end = cast(Any, self.start), cast(Any, self.end)
        return float(end - start if isinstance(end, float) else start.elapsed_time(end) / 1e3)


def host_seconds() -> float:
    """A clock that stands still during collectives."""
    return time.perf_counter() - stats.current().waited


class AutoDealer(Dealer):
    def __init__(
        self, group: Group, device: torch.device, first_pass_waits: bool, say: Callable[[str], None]
    ) -> None:
        """`first_pass_waits` says that a step's first forward pass waits for the other ranks' new weights."""
        self._balancer = Balancer(group.size)
        super().__init__(self._balancer.shares)
        self._group, self._device, self._first_pass_waits, self._say = group, device, first_pass_waits, say
        self._spans: list[_Span] = []
        self._unread: deque[list[_Span]] = deque()
        self._costs = [deque[float]() for _ in range(group.size)]
        """On rank 0: those of steps that another rank's device has yet to finish."""
        self._sizes: tuple[int, ...] = ()
        self._steps, self._is_training, self._has_advised = 0, False, False

    def _now(self) -> Mark:
        if self._device.type != "cuda":
            return host_seconds()
        (event := torch.cuda.Event(enable_timing=True)).record(torch.cuda.current_stream(self._device))
        return event

    @contextmanager
    def timing(self, samples: int | None) -> Iterator[None]:
        start = self._now()
        yield
        self._spans.append(_Span(start, self._now(), samples))

    def finished(self, sizes: tuple[int, ...], step: int | None) -> None:
        spans, self._spans = self._spans, []
        # Validation may have other proportions, and would pull the shares back and forth.
        if step is None and self._is_training:
            return
        self._is_training = step is not None
        self._unread.append(spans)
        self._steps += 1
        self._sizes = max(self._sizes, sizes, key=sum)
        if self._steps % _WINDOW == 0:
            self._rebalance(step)
            self._sizes = ()

    def _cost(self, spans: list[_Span]) -> float:
        """Seconds for a sample, or 0 if this rank had none."""
        if not (passes := [span for span in spans if span.samples]):
            return 0.0
        loading = sum(span.seconds for span in spans if span.samples is None)
        clean = passes[1:] if self._first_pass_waits and len(passes) > 1 else passes
        return loading / _samples(passes) + sum(span.seconds for span in clean) / _samples(clean)

    def _rebalance(self, step: int | None) -> None:
        mine = []
        while self._unread and all(span.has_passed for span in self._unread[0][-1:]):
            mine.append(self._cost(self._unread.popleft()))
        everyones = self._group.all_gather_json(mine)
        # One rank decides, since hosts may round differently.
        decided = self._decide(everyones, step) if self._group.rank == 0 else None
        if weights := self._group.all_gather_json(decided)[0]:
            self.shares = Shares(tuple(weights), one_each=True)
        self.measured = self.shares.counts(len(self._sizes))

    def _decide(self, everyones: list[list[float]], step: int | None) -> tuple[float, ...] | None:
        balancer, count = self._balancer, len(self._sizes)
        for queue, costs in zip(self._costs, everyones, strict=True):
            queue.extend(costs)
        while all(self._costs):
            if min(costs := [queue.popleft() for queue in self._costs]) > 0:
                balancer.add(costs)
        if not balancer.rebalance(self._sizes):
            self._advise(count)
            return None
        when = "" if step is None else f"after step {step}, "
        dealt = ",".join(map(str, balancer.shares.counts(count)))
        self._say(f"{when}--rank-shares auto divides the micro-batches {dealt}: {_slowest(balancer.speeds)}")
        return balancer.shares.weights

    def _advise(self, micro_batches: int) -> None:
        if self._has_advised or not (speeds := self._balancer.steady_speeds()) or micro_batches < len(speeds):
            return
        if (efficiency := Shares(speeds, one_each=True).efficiency(micro_batches)) < _LEAST_EFFICIENCY:
            self._has_advised = True
            self._say(
                f"{_slowest(speeds)}, and {micro_batches} micro-batches a step are too few for --rank-shares auto to "
                f"even that out, so the ranks idle {1 - efficiency:.0%} of the time; lower --micro-batch-size, or "
                "raise --batch-size"
            )


def _samples(passes: list[_Span]) -> int:
    return sum(span.samples or 0 for span in passes)


def _slowest(speeds: tuple[float, ...]) -> str:
    if min(speeds) > 0.9:
        return "the ranks are about equally fast"
    slowest, fastest = speeds.index(min(speeds)), speeds.index(max(speeds))
    return f"rank {slowest} takes {1 / min(speeds):.1f} times as long as rank {fastest}"
