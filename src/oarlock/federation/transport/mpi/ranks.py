"""The MPI job: its ranks, how one of them aborts all, and the thread that moves bytes between them."""

import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

from oarlock import extras
from oarlock.errors import BadInput, Interrupted
from oarlock.federation.pki.roster import numbered_silos


class Ranks:
    """Starts MPI, and holds this process's rank, name and place on its host."""

    def __init__(self) -> None:
        extras.require("mpi", "a federation on MPI")
        try:
            # Importing it starts MPI.
            from mpi4py import MPI
        except (ImportError, RuntimeError):
            raise BadInput(
                "mpi4py finds no MPI library; install Open MPI or MPICH, or load its module"
            ) from None
        if MPI.COMM_WORLD.Get_size() < 2:
            raise BadInput(
                "fed mpi needs a rank for the coordinator and one for each silo; start it with mpirun -n 3 or the "
                "like, from the MPI that mpi4py uses"
            )
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            raise BadInput("this MPI was started without threads; give it MPI_THREAD_SERIALIZED or more")
        # The task's own messages, if it has any, must not meet ours.
        self.all = MPI.COMM_WORLD.Dup()
        self.rank, self.size = self.all.Get_rank(), self.all.Get_size()
        near = self.all.Split_type(MPI.COMM_TYPE_SHARED if self.rank else MPI.UNDEFINED)
        self.place_on_host, self.silos_on_host = (near.Get_rank(), near.Get_size()) if self.rank else (0, 0)
        self.names = ["coordinator", *numbered_silos(self.size - 1)]
        self.name = self.names[self.rank]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Abort the job if the block raises. An error on one rank alone would leave the others waiting for ever."""
        try:
            yield
        except BaseException as error:
            self.end_all(error)

    def end_all(self, cause: BaseException) -> NoReturn:
        """Print the error, and abort every rank with its exit code."""
        # Imported late, since it brings torch, which the transport itself does not need.
        from oarlock.launch import exit_status

        error = exit_status.described(cause, self.name)
        if isinstance(cause, KeyboardInterrupt):
            error = Interrupted("stopped at once; the same command goes on")
        # Where all ranks have the same error, the first one's end spares the user the copies.
        time.sleep(min(2.0, 0.3 * self.rank))
        label = "" if isinstance(error, Interrupted) else "error: "
        sys.stdout.flush()
        print(f"oarlock: {label}rank {self.rank}, {self.name}: {error}", file=sys.stderr, flush=True)
        self.all.Abort(error.exit_code)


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
