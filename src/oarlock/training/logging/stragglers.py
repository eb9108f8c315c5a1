"""Warn of a rank that is steadily slower than the others of its pipeline stage, which have the same work."""

import statistics
from collections import Counter, deque
from pathlib import Path

import torch

from oarlock.config.layout import AUTO
from oarlock.parallel.mesh import Mesh

_WINDOW, _WINDOWS_IN_A_ROW, _SLOWER, _LEAST_SECONDS = 5, 3, 1.3, 0.005


class HostClock:
    """On a CPU, a rank's work is its step less its time in collectives."""

    def __init__(self, world_is_one_host: bool) -> None:
        self._seconds: list[float] = []
        # Which of one host's ranks must wait for a core is chance. Between hosts, a busy one is worth naming.
        self._queued = _seconds_queued if world_is_one_host else float
        self._queued_before = self._queued()

    def began(self) -> None:
        pass

    def computed(self) -> None:
        pass

    def stepped(self, outside_collectives: float) -> None:
        self._seconds.append(outside_collectives)

    def read(self) -> tuple[float, float]:
        """The seconds of an average step since the last call, and how many of them are not this rank's fault."""
        seconds, self._seconds = self._seconds, []
        before, self._queued_before = self._queued_before, self._queued()
        return statistics.fmean(seconds), (self._queued_before - before) / len(seconds)


def _seconds_queued() -> float:
    """How long this thread has waited for a core so far. Only Linux tells."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        return 0.0


class StreamClock:
    """On a GPU the host only launches kernels, so events time the stream, from a step's start to the end of backward.

    After that the stream waits for the other ranks' gradients. The host never waits for an event.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start: torch.cuda.Event | None = None
        self._spans: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()

    def _now(self) -> torch.cuda.Event:
        (event := torch.cuda.Event(enable_timing=True)).record(torch.cuda.current_stream(self._device))
        return event

    def began(self) -> None:
        self._start = self._now()

    def computed(self) -> None:
        if self._start:
            self._spans.append((self._start, self._now()))
        self._start = None

    def stepped(self, outside_collectives: float) -> None:
        pass

    def read(self) -> tuple[float, float]:
        seconds = []
        while self._spans and self._spans[0][1].query():
            start, end = self._spans.popleft()
            seconds.append(start.elapsed_time(end) / 1e3)
        return statistics.fmean(seconds or [0]), 0.0


class Stragglers:
    def __init__(self, mesh: Mesh) -> None:
        self._world, on_gpu = mesh.world, mesh.world.device.type == "cuda"
        self._peers = [
            group for group in mesh.layout.rank_groups(*(mesh.layout.sizes.keys() - {"pp"})) if len(group) > 1
        ]
        # A stream's time includes its waits for other stages, so the wrong rank would be named.
        if on_gpu and mesh.layout.pp > 1:
            self._peers = []
        self.clock = (
            StreamClock(mesh.world.device)
            if on_gpu and self._peers
            else HostClock(len(set(mesh.world.hosts)) == 1)
        )
        self._steps, self._can_have_shares = 0, mesh.layout.keeps_whole_model
        self.rank_shares: str | None = None
        """The setting. Work is timed by the step, so shares that even it out leave nothing to warn of."""
        self._slow_windows: Counter[int] = Counter()

    def stepped(self, outside_collectives: float) -> None:
        """Every few steps this is a collective, which compares the ranks."""
        if not self._peers:
            return
        self.clock.stepped(outside_collectives)
        self._steps += 1
        if self._steps % _WINDOW == 0:
            # Two counts of microseconds in one integer.
            busy, excused = (min(max(0, int(each * 1e6)), 2**31 - 1) for each in self.clock.read())
            everyones = self._world.everyone.announce(busy << 32 | excused)()
            # auto says itself whom it finds slow, and what it cannot even out.
            if self._world.rank == 0 and self.rank_shares != AUTO:
                self._compare(
                    [(each >> 32) / 1e6 for each in everyones], [each % 2**32 / 1e6 for each in everyones]
                )

    def _compare(self, busy: list[float], excused: list[float]) -> None:
        shares = self.rank_shares.split(",") if self.rank_shares else []
        for peers in self._peers:
            group = [rank for rank in peers if not shares or float(shares[rank])]
            usual = statistics.median_low(busy[rank] for rank in group)
            for rank in group:
                is_slow = busy[rank] - excused[rank] > max(usual * _SLOWER, usual + _LEAST_SECONDS)
                if usual and self._slow_windows[rank] < _WINDOWS_IN_A_ROW:
                    self._slow_windows[rank] = self._slow_windows[rank] + 1 if is_slow else 0
                    if self._slow_windows[rank] == _WINDOWS_IN_A_ROW:
                        self._world.say(
                            f"rank {rank} is steadily slower: it works {busy[rank] * 1e3:,.0f} ms a step, and the "
                            f"others {usual * 1e3:,.0f} ms; {self._advice()}"
                        )

    def _advice(self) -> str:
        if self.rank_shares:
            return f"give it less than in --rank-shares {self.rank_shares}, or give --rank-shares auto"
        where = "" if self._can_have_shares else ", under dp or zero=1 alone"
        return (
            f"look at its machine and its data, or give it fewer micro-batches with --rank-shares auto{where}"
        )
