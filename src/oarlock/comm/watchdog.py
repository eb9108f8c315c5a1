"""The watchdog: a thread in each rank that notices a stall, says where each rank is, and exits at `--timeout`.

It samples the training thread's stack and publishes a `RankStatus` in the job's store. It is the only timeout: the
process groups have none of their own, so that a debugger or a slow disk can take its time.
"""

import atexit
import contextlib
import dataclasses
import json
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch.distributed as dist

from oarlock import torch_private
from oarlock.comm import flight_recorder, stalls, stats
from oarlock.comm.stalls import RankStatus
from oarlock.errors import LostRank, TrainingFailed

NOTICE_SECONDS, DEADLOCK_SECONDS, POLL_SECONDS = 30.0, 5.0, 1.0
_SLOW_TIMEOUT_FACTOR = 10


def _print_error(error: TrainingFailed) -> None:
    print(f"oarlock: error: {error}", file=sys.stderr, flush=True)


on_timeout: Callable[[TrainingFailed], None] = _print_error
"""Reports the error just before the process exits. A launcher replaces it."""
_running: list["Watchdog"] = []


def _exit(error: TrainingFailed) -> None:
    with contextlib.suppress(Exception):
        on_timeout(error)
    os._exit(1)


def watch(timeout: float) -> None:
    """Start watching the calling thread, or change the timeout if it is watched already."""
    if _running and _running[0].watched != threading.get_ident():
        stop()
    if not _running:
        store = (
            dist.PrefixStore("oarlock/watchdog", torch_private.default_store().clone())
            if dist.is_initialized()
            else None
        )
        _running.append(Watchdog(store))
    _running[0].timeout = timeout


def disconnect_clients() -> None:
    """Tell all watchdogs to stop using the store, and give them time to.

    The rank that hosts the store calls this before it exits, because torch prints a stack trace for each client
    that is cut off.
    """
    if dist.is_initialized():
        torch_private.default_store().set("oarlock/watchdog/closing", "")
        time.sleep(1.2 * POLL_SECONDS)


def announce_failure() -> None:
    """Tell the other ranks that this one exits after an error. Under NCCL they would not notice before the timeout."""
    if _running:
        _running[0].publish("failed")


@atexit.register
def stop() -> None:
    while _running:
        _running.pop().stop()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Stop the watchdog during a wait that may take any time. To the other ranks, this one looks exited meanwhile."""
    timeout = _running[0].timeout if _running else None
    stop()
    try:
        yield
    finally:
        if timeout is not None:
            watch(timeout)


class Watchdog:
    """Watches the thread that constructs it. `store` is None in a job of one rank."""

    timeout = float("inf")

    def __init__(self, store: dist.Store | None) -> None:
        self._store = store
        self._rank, self._size = (dist.get_rank(), dist.get_world_size()) if store else (0, 1)
        self.watched, self._counters = threading.get_ident(), stats.current()
        self._earlier_threads = set(torch_private.frames())
        self._moved_at = self._entered_at = time.monotonic()
        self._progress, self._collective = -1, tuple[object, ...]()
        self._longest_pause, self._notice_at, self._exempt_at = 0.0, 0.0, 0.0
        self._was_stepping = self._has_dumped = False
        self._failed_rank: int | None = None
        self._heard: dict[int, tuple[bytes, float]] = {}
        self._stopped = threading.Event()
        self._requests: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._request_is_done = threading.Event()
        self._request_is_done.set()
        self._runner = threading.Thread(target=self._run_requests, name="oarlock-watchdog-store", daemon=True)
        self._runner.start()
        self._thread = threading.Thread(target=self._run, name="oarlock-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        self._requests.put(None)
        # A thread that frees the store while Python shuts down aborts the process.
        self._runner.join(2)

    def publish(self, key: str) -> None:
        """Set `key` to this rank's number, without waiting for the store."""

        def request() -> None:
            with contextlib.suppress(RuntimeError):
                if self._store:
                    self._store.set(key, str(self._rank))

        self._requests.put(request)

    def _run_requests(self) -> None:
        while request := self._requests.get():
            request()
            self._request_is_done.set()

    @property
    def _poll_seconds(self) -> float:
        return min(POLL_SECONDS, self.timeout / 8)

    def _run(self) -> None:
        while True:
            slept_at = time.monotonic()
            if self._stopped.wait(self._poll_seconds):
                return
            # A job that was suspended has not stalled.
            if (absent := time.monotonic() - slept_at) > 3 * POLL_SECONDS:
                self._moved_at, self._entered_at = self._moved_at + absent, self._entered_at + absent
            if (own := self._own_status()) is None:
                return
            stalled = own.since_progress if own.is_stepping else own.waiting
            # Ranks 0 and 1 both check, in case one of them is the lost one. The others join in only after the timeout.
            listens = stalled > (min(2, self.timeout / 4) if self._rank < 2 else self.timeout + 5)
            statuses = self._exchange(own, listens)
            if self._failed_rank is not None and stalled > 2 * DEADLOCK_SECONDS and not own.exemption:
                _exit(
                    LostRank(
                        f"rank {self._failed_rank} has exited after an error, so rank {self._rank} stops"
                    )
                )
            if listens:
                self._check(statuses)

    def _own_status(self) -> RankStatus | None:
        """Sample the watched thread. None once it has ended."""
        if not (frames := stalls.stack_of(self.watched, self._earlier_threads)):
            return None
        counters, now = self._counters, time.monotonic()
        inside, call, location, exemption = stalls.inspect_stack(frames, counters.inside)
        if counters.progress != self._progress or exemption == "debugger":
            if self._was_stepping and not exemption:
                self._longest_pause = max(self._longest_pause, now - self._moved_at)
            self._was_stepping = counters.is_stepping
            self._progress, self._moved_at, self._notice_at = counters.progress, now, 0.0
        if (
            not inside
            or (collective := (inside, call, counters.collectives, counters.progress)) != self._collective
        ):
            self._collective, self._entered_at = collective if inside else (), now
        return RankStatus(
            now - self._moved_at, inside, now - self._entered_at, location, exemption, counters.is_stepping
        )

    def _exchange(self, own: RankStatus, listens: bool) -> dict[int, RankStatus]:
        """Publish this rank's status and, if `listens`, read the others'. Returns those that are recent.

        A second thread talks to the store, because a call over a cut link never returns.
        """

        def request(store: dist.Store) -> None:
            try:
                if store.check(["failed"]):
                    self._failed_rank = int(store.get("failed"))
                if store.check(["closing"]):
                    self._store = None
                    return
                if store.check(["dump"]):
                    self._dump()
                store.set(str(self._rank), json.dumps([time.monotonic(), dataclasses.astuple(own)]))
                known = [
                    rank
                    for rank in range(self._size * listens)
                    if rank in self._heard or store.check([str(rank)])
                ]
                for rank, text in zip(
                    known, store.multi_get(list(map(str, known))) if known else (), strict=True
                ):
                    if text != self._heard.get(rank, (None,))[0]:
                        self._heard[rank] = text, time.monotonic()
            except RuntimeError:
                self._store = None

        if self._store and self._request_is_done.is_set():
            self._request_is_done.clear()
            self._requests.put(partial(request, self._store))
            self._request_is_done.wait(2)
        recent = time.monotonic() - min(10, max(1, self.timeout / 2))
        heard = {
            rank: RankStatus(*json.loads(text)[1])
            for rank, (text, at) in dict(self._heard).items()
            if at > recent
        }
        return heard | {self._rank: own}

    def _dump(self) -> None:
        if not self._has_dumped:
            self._has_dumped = True
            flight_recorder.dump(self._rank, 2)

    def _check(self, statuses: dict[int, RankStatus]) -> None:
        """Warn of a long stall or a deadlock, and exit the process at the timeout."""
        exemptions, now = {each.exemption for each in statuses.values()}, time.monotonic()
        stalled = stalls.stalled_for(statuses)
        if "debugger" in exemptions or (
            "slow" in exemptions and stalled < _SLOW_TIMEOUT_FACTOR * self.timeout
        ):
            self._exempt_at = now
            return
        if "slow" not in exemptions:
            stalled = min(stalled, now - self._exempt_at)
        if stalled >= self.timeout:
            report = stalls.describe(statuses, self._size)
            if self._size > 1 and (path := flight_recorder.path_of("N")):
                report += f"\nEach rank's last collectives are in {path}"
                # The launcher kills the others as soon as this rank exits.
                self.publish("dump")
                self._dump()
                time.sleep(1.2 * self._poll_seconds)
            # Let the lowest rank that still answers report first.
            time.sleep(0 if self._rank == min(statuses) else 3)
            _exit(
                TrainingFailed(f"no step for {stalled:.0f} s: {report}\nIf it is only slow, raise --timeout")
            )
        due = max(NOTICE_SECONDS, 3 * self._longest_pause, 4 * self._notice_at)
        stuck = not self._notice_at and stalls.is_deadlock(
            statuses, self._size, max(DEADLOCK_SECONDS, 2 * self._longest_pause)
        )
        if (stalled >= due or stuck) and self._rank == min(statuses):
            self._notice_at = max(stalled, NOTICE_SECONDS)
            report = stalls.describe(statuses, self._size)
            print(
                f"oarlock: no step for {stalled:.0f} s: {report}\nThe job stops at --timeout, {self.timeout:g} s",
                file=sys.stderr,
                flush=True,
            )
