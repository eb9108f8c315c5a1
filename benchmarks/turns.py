"""Contenders stay alive and take short turns, so that drift in the machine hits all alike. It imports no Oarlock."""

import os
import select
import struct
import time
from dataclasses import dataclass

import torch

WARM_UP = 3
TIMEOUT = 600


@dataclass(frozen=True)
class Turns:
    """The ranks' ends of the pipes on which they hear to go on, and tell their times."""

    go: list[int]
    times: int
    steps: int
    rounds: int

    @property
    def total_steps(self):
        return WARM_UP + self.rounds * (self.steps + 1)

    def clock(self, device, rank=None):
        """A `tick()` to call after every step. It sleeps after the warm-up and after each turn, until it is woken."""
        times = []

        def tick():
            # Each turn starts with one step that is not timed, to fill the caches again.
            place = (len(times) + 1 - WARM_UP) % (self.steps + 1)
            if device == "cuda" and place < 2:
                torch.cuda.synchronize()
            times.append(time.perf_counter())
            if len(times) >= WARM_UP and place == 0:
                os.write(self.times, struct.pack("d", times[-1] - times[max(-self.steps - 1, -len(times))]))
                if not os.read(self.go[int(os.environ.get("RANK", 0)) if rank is None else rank], 1):
                    raise SystemExit("the benchmark has ended")

        return tick


class Pipes:
    """The measuring process's ends. Hand `theirs` to the contender, then call `close_theirs`."""

    def __init__(self, name, ranks):
        self._name = name
        self._times, times = os.pipe()
        go, self._go = zip(*(os.pipe() for _ in range(ranks)), strict=True)
        self.theirs = list(go), times

    def close_theirs(self):
        go, times = self.theirs
        for end in (*go, times):
            os.close(end)

    def wake(self, ranks):
        for go in self._go[:ranks]:
            os.write(go, b".")

    def wait(self, ranks):
        """The seconds of the slowest rank's turn."""
        return max(self._one_time() for _ in range(ranks))

    def _one_time(self):
        if not (select.select([self._times], [], [], TIMEOUT)[0] and (told := os.read(self._times, 8))):
            raise SystemExit(f"{self._name} failed")
        return struct.unpack("d", told)[0]
