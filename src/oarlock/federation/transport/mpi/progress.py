"""The thread that moves bytes between the ranks of an MPI job."""

import queue
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from oarlock.errors import BadInput

if TYPE_CHECKING:
    from mpi4py import MPI

VERSION = 1
"""The transport's version, which is sent as each message's tag."""
_SHORTEST_PAUSE, _LONGEST_PAUSE, _FLUSH_SECONDS = 1e-4, 0.02, 2.0


class ProgressThread:
    """Sends and receives byte buffers.

    One thread makes all the MPI calls, and sleeps where MPI's own waits would spin.
    """

    def __init__(
        self, ranks: "MPI.Comm", deliver: Callable[[int, bytes], None], fail: Callable[[BaseException], None]
    ) -> None:
        """`deliver` is called on this thread with each message's sender and content, and `fail` with any error."""
        self._ranks, self._deliver, self._fail = ranks, deliver, fail
        self._outgoing: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
        self._sending: list[tuple[MPI.Request, bytes]] = []
        self._receiving: list[tuple[MPI.Request, int, bytearray]] = []
        self._stirred, self._ends_at = threading.Event(), float("inf")
        self._thread = threading.Thread(target=self._run, name="oarlock-mpi", daemon=True)

    def __enter__(self) -> "ProgressThread":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ends_at = time.monotonic() + _FLUSH_SECONDS
        self._stirred.set()
        self._thread.join()

    def send(self, rank: int, message: bytes) -> None:
        self._outgoing.put((rank, message))
        self._stirred.set()

    def _run(self) -> None:
        try:
            busy_at = time.monotonic()
            while (now := time.monotonic()) < self._ends_at:
                self._stirred.clear()
                is_ending = self._ends_at < float("inf")
                # A large message moves only while both ends keep calling MPI.
                if self._begin_transfers() | self._end_transfers():
                    busy_at = now
                elif is_ending:
                    return
                self._stirred.wait(min(_LONGEST_PAUSE, _SHORTEST_PAUSE + (now - busy_at) / 10))
        except Exception as error:
            self._fail(error)

    def _begin_transfers(self) -> bool:
        from mpi4py import MPI

        while not self._outgoing.empty():
            rank, message = self._outgoing.get()
            self._sending.append((self._ranks.Isend([message, MPI.BYTE], rank, VERSION), message))
        status = MPI.Status()
        while found := self._ranks.Improbe(MPI.ANY_SOURCE, MPI.ANY_TAG, status):
            if status.Get_tag() != VERSION:
                raise BadInput(
                    f"rank {status.Get_source()} has another version of Oarlock; use one on all hosts"
                )
            buffer = bytearray(status.Get_count(MPI.BYTE))
            self._receiving.append((found.Irecv([buffer, MPI.BYTE]), status.Get_source(), buffer))
        return bool(self._sending or self._receiving)

    def _end_transfers(self) -> bool:
        self._sending = [each for each in self._sending if not each[0].Test()]
        arriving, self._receiving = self._receiving, []
        for request, rank, buffer in arriving:
            if request.Test():
                self._deliver(rank, bytes(buffer))
            else:
                self._receiving.append((request, rank, buffer))
        return bool(self._sending or self._receiving)
