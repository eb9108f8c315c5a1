"""A thread in each rank that notices when the job stands still, says why, and ends it at the timeout.

It is the only timekeeper. Collectives have no limit of their own, so a debugger or a slow disk can take its time.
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
from collections.abc import Callable
from functools import partial

import torch.distributed as dist

from oarlock import torch_private
from oarlock.comm import stalls, stats
from oarlock.comm.stalls import Standing
from oarlock.errors import TrainingFailed

NOTICE_SECONDS, DEADLOCK_SECONDS, LOOK_SECONDS = 30.0, 5.0, 1.0
_DISK_PATIENCE = 10


def _tell(error: TrainingFailed) -> None:
    print(f"oarlock: error: {error}", file=sys.stderr, flush=True)


last_words: Callable[[TrainingFailed], None] = _tell
"""A launcher puts its own way of reporting here."""
_running: list["Watchdog"] = []


def watch(timeout: float) -> None:
    """Over the calling thread."""
    if _running and _running[0].watched != threading.get_ident():
        stop()
    if not _running:
        store = (
            dist.PrefixStore("oarlock/watchdog", torch_private.default_store().clone())
            if dist.is_initialized()
            else None
        )
        _running.append(Watchdog(store))
        atexit.register(stop)
    _running[0].timeout = timeout


def let_go_of_store() -> None:
    """Before the store's rank exits: torch prints a stack trace for each client that it cuts off."""
    if dist.is_initialized():
        torch_private.default_store().set("oarlock/watchdog/closing", "")
        time.sleep(1.2 * LOOK_SECONDS)


def stop() -> None:
    while _running:
        _running.pop().stop()


class Watchdog:
    timeout = float("inf")

    def __init__(self, store: dist.Store | None) -> None:
        self._store = store
        self._rank, self._size = (dist.get_rank(), dist.get_world_size()) if store else (0, 1)
        self.watched, self._account = threading.get_ident(), stats.current()
        self._moved_at = self._entered_at = time.monotonic()
        self._progress, self._collective = -1, tuple[object, ...]()
        self._longest_pause, self._notice_at, self._excused_at = 0.0, 0.0, 0.0
        self._was_stepping = False
        self._heard: dict[int, tuple[bytes, float]] = {}
        self._stopped = threading.Event()
        self._errands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._errand_is_done = threading.Event()
        self._errand_is_done.set()
        self._runner = threading.Thread(target=self._run_errands, name="oarlock-watchdog-store", daemon=True)
        self._runner.start()
        self._thread = threading.Thread(target=self._run, name="oarlock-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        self._errands.put(None)
        # A thread that frees the store while Python shuts down aborts the process.
        self._runner.join(2)

    def _run_errands(self) -> None:
        while errand := self._errands.get():
            errand()
            self._errand_is_done.set()

    def _run(self) -> None:
        while True:
            slept_at = time.monotonic()
            if self._stopped.wait(min(LOOK_SECONDS, self.timeout / 8)):
                return
            # A job that was suspended has not stalled.
            if (absent := time.monotonic() - slept_at) > 3 * LOOK_SECONDS:
                self._moved_at, self._entered_at = self._moved_at + absent, self._entered_at + absent
            if (mine := self._standing()) is None:
                return
            stalled = mine.still if mine.is_stepping else mine.waiting
            # Two ranks judge, so that one of them can be the one that is lost. The others only back them up.
            listens = stalled > (min(2, self.timeout / 4) if self._rank < 2 else self.timeout + 5)
            standings = self._exchange(mine, listens)
            if listens:
                self._judge(standings)

    def _standing(self) -> Standing | None:
        if (frame := torch_private.frame_of(self.watched)) is None:
            return None
        account, now = self._account, time.monotonic()
        inside, call, place, excuse = stalls.look_at(frame, account.inside)
        if account.progress != self._progress or excuse == "debugger":
            if self._was_stepping and not excuse:
                self._longest_pause = max(self._longest_pause, now - self._moved_at)
            self._was_stepping = account.is_stepping
            self._progress, self._moved_at, self._notice_at = account.progress, now, 0.0
        if (
            not inside
            or (collective := (inside, call, account.collectives, account.progress)) != self._collective
        ):
            self._collective, self._entered_at = collective if inside else (), now
        return Standing(
            now - self._moved_at, inside, now - self._entered_at, place, excuse, account.is_stepping
        )

    def _exchange(self, mine: Standing, listens: bool) -> dict[int, Standing]:
        """In a further thread, since a store behind a cut link never answers."""

        def errand(store: dist.Store) -> None:
            try:
                if store.check(["closing"]):
                    self._store = None
                    return
                store.set(str(self._rank), json.dumps([time.monotonic(), dataclasses.astuple(mine)]))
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

        if self._store and self._errand_is_done.is_set():
            self._errand_is_done.clear()
            self._errands.put(partial(errand, self._store))
            self._errand_is_done.wait(2)
        recent = time.monotonic() - min(10, max(1, self.timeout / 2))
        heard = {
            rank: Standing(*json.loads(text)[1])
            for rank, (text, at) in dict(self._heard).items()
            if at > recent
        }
        return heard | {self._rank: mine}

    def _judge(self, standings: dict[int, Standing]) -> None:
        excuses, now = {each.excuse for each in standings.values()}, time.monotonic()
        stalled = stalls.stalled_for(standings)
        if "debugger" in excuses or ("disk" in excuses and stalled < _DISK_PATIENCE * self.timeout):
            self._excused_at = now
            return
        if "disk" not in excuses:
            stalled = min(stalled, now - self._excused_at)
        if stalled >= self.timeout:
            story = stalls.described(standings, self._size)
            # The first of those that judge gets to speak.
            time.sleep(0 if self._rank == min(standings) else 3)
            with contextlib.suppress(Exception):
                last_words(
                    TrainingFailed(
                        f"no step for {stalled:.0f} s: {story}\nIf it is only slow, raise --timeout"
                    )
                )
            os._exit(1)
        due = max(NOTICE_SECONDS, 3 * self._longest_pause, 4 * self._notice_at)
        stuck = not self._notice_at and stalls.is_deadlock(
            standings, self._size, max(DEADLOCK_SECONDS, 2 * self._longest_pause)
        )
        if (stalled >= due or stuck) and self._rank == min(standings):
            self._notice_at = max(stalled, NOTICE_SECONDS)
            story = stalls.described(standings, self._size)
            print(
                f"oarlock: no step for {stalled:.0f} s: {story}\nThe job stops at --timeout, {self.timeout:g} s",
                file=sys.stderr,
                flush=True,
            )
