"""Profile a few steps for --profile, and time every step for `stragglers.py`.

On a GPU, phases are timed by events in its stream, which are read at the end. Waiting for the device after each phase
would destroy the overlap that is being measured.
"""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import torch

from oarlock.checkpoint.files import writing
from oarlock.comm import stats
from oarlock.comm.world import World
from oarlock.data.batch import Batch, MicroBatch
from oarlock.parallel.mesh import Mesh
from oarlock.training.logging.flops import FlopCounter
from oarlock.training.logging.stragglers import Stragglers

PHASES = ("data", "forward", "backward", "communication", "update", "other")
_WARM_UP, _PROFILED = 2, 5


class _Mark(NamedTuple):
    time: float
    waited: float
    """The host's seconds in collectives so far."""
    event: torch.cuda.Event | None


class Profiler:
    """Times each step, and its phases while a profile is being recorded."""

    def __init__(self, mesh: Mesh) -> None:
        self._world: World = mesh.world
        self.stragglers, self._steps = Stragglers(mesh), 0
        self._folder: Path | None = None
        self._trace: torch.profiler.profile | None = None
        self._spans: list[tuple[str, _Mark, _Mark]] = []
        self._profiled = 0
        self.flops: FlopCounter | None = None
        """Set it to have the first micro-batch's counted."""

    def profile_into(self, folder: Path) -> None:
        self._folder = folder

    def phase(self, name: str) -> AbstractContextManager[None]:
        if name == "communication":
            self.stragglers.clock.computed()
        return self._timed(name) if self._trace else contextlib.nullcontext()

    @contextlib.contextmanager
    def forward(self, micro: MicroBatch, first: bool) -> Iterator[None]:
        """Around a forward pass of training."""
        with (
            self.phase("forward"),
            self.flops.counting(micro) if self.flops and first else contextlib.nullcontext(),
        ):
            yield

    def _now(self) -> _Mark:
        event = None
        if self._trace and self._world.device.type == "cuda":
            event = torch.cuda.current_stream(self._world.device).record_event(
                torch.cuda.Event(enable_timing=True)
            )
        return _Mark(time.perf_counter(), stats.current().waited, event)

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        started = self._now()
        with torch.profiler.record_function(f"oarlock: {name}"):
            yield
        self._spans.append((name, started, self._now()))

    def _milliseconds(self) -> dict[str, float]:
        """Of an average step, and of each phase in it."""
        totals = dict.fromkeys((*PHASES, "step"), 0.0)
        for name, start, end in self._spans:
            if start.event and end.event:
                end.event.synchronize()
                totals[name] += start.event.elapsed_time(end.event)
                continue
            # On a CPU, a wait for other ranks can lie inside any phase.
            took, waited = 1e3 * (end.time - start.time), 1e3 * (end.waited - start.waited)
            totals[name] += took if name == "step" else took - waited
            totals["communication"] += waited * (name == "step")
        totals["other"] = totals["step"] - sum(totals[name] for name in PHASES)
        return {name: total / self._profiled for name, total in totals.items()}

    def batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield `batches`, timing each load and arming the watchdog. Call `stepped` after each batch's step."""
        counters, pending, is_first = stats.current(), iter(batches), True
        try:
            while True:
                if self._folder and not self._trace and self._steps >= _WARM_UP:
                    # Otherwise each rank prints the profiler's own log lines.
                    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
                    self._trace = torch.profiler.profile()
                    self._trace.start()
                counters.progress += 1
                # The first batch of a resumed stream comes only after all before it have been read again.
                counters.is_stepping, self._began = not is_first, self._now()
                self.stragglers.clock.began()
                with self.phase("data"):
                    batch = next(pending, None)
                if batch is None:
                    return
                counters.progress += 1
                counters.is_stepping, is_first = True, False
                yield batch
        finally:
            counters.is_stepping = False

    def stepped(self) -> None:
        """End the timing of a step. Every few steps this is a collective, which compares the ranks' speeds."""
        stats.current().is_stepping = False
        now, began = self._now(), self._began
        self._steps += 1
        if self._trace:
            self._spans.append(("step", began, now))
            self._profiled += 1
            if self._profiled == _PROFILED:
                self.finish()
        self.stragglers.stepped(now.time - began.time - (now.waited - began.waited))

    def finish(self) -> None:
        """Stop profiling, write each rank's trace, and print the table of phases. All ranks must call it."""
        trace, folder, self._trace, self._folder = self._trace, self._folder, None, None
        if trace:
            trace.stop()
        if folder and not (trace and self._profiled):
            self._world.say(f"--profile begins after {_WARM_UP} steps, and there were no more")
        if not (trace and folder and self._profiled):
            return
        with writing(folder):
            trace.export_chrome_trace(str(folder / f"trace-rank-{self._world.rank}.json"))
        mine = self._milliseconds()
        rows = self._world.everyone.all_gather_json([mine[name] for name in PHASES])
        if self._world.rank == 0:
            lines = [
                f"Milliseconds a step, over {self._profiled} steps; the traces are {folder / 'trace-rank-N.json'}"
            ]
            lines.append("rank" + "".join(f"{name:>15}" for name in PHASES))
            lines += [
                f"{rank:>4}" + "".join(f"{each:>15,.2f}" for each in row)
                for rank, row in enumerate(rows[:16])
            ]
            print("\n".join(lines), flush=True)

    def close(self) -> None:
        if self._trace:
            self._trace.stop()
            self._trace = None
