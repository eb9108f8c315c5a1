"""Unix sockets between the ranks of one host: the control channel of the shared-memory back end.

They order accesses to shared memory, pass its file descriptors, and close when a rank dies, so that nobody waits
for a dead rank.
"""

import os
import secrets
import select
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from oarlock.comm.group import Group
from oarlock.errors import LostRank, TrainingFailed

_MESSAGE = struct.Struct("<16sq")
_SPIN_SECONDS, _CONNECT_SECONDS = 0.005, 300
_CREDENTIALS = struct.Struct("iII")


class PeerSockets:
    """A socket to every other rank of a group. Only processes of the same user may connect."""

    def __init__(self, group: Group, timeout: float | None = None) -> None:
        """Connect all ranks. `timeout` limits each wait, in seconds; without one, that is left to the watchdog."""
        self._rank, self._ranks, self._timeout = group.rank, group.ranks, timeout
        self._peers: dict[int, socket.socket] = {}
        # An abstract address leaves no file behind.
        address = f"\0oarlock-{secrets.token_hex(16)}"
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address)
            listener.listen(group.size)
            listener.settimeout(_CONNECT_SECONDS)
            addresses = group.all_gather_json(address)
            for peer in range(group.rank):
                self._peers[peer] = connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                connection.connect(addresses[peer])
                connection.send(_MESSAGE.pack(b"hello", group.rank))
            while len(self._peers) < group.size - 1:
                connection, _ = listener.accept()
                credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if _CREDENTIALS.unpack(credentials)[1] == os.geteuid():
                    self._peers[_MESSAGE.unpack(connection.recv(_MESSAGE.size))[1]] = connection
                else:
                    connection.close()
        self._poll = select.poll()
        for connection in self._peers.values():
            connection.settimeout(timeout)
            self._poll.register(connection, select.POLLIN)

    def post(self, operation: bytes, number: int) -> None:
        """Send a tagged number to every other rank, without waiting for them."""
        message = _MESSAGE.pack(operation, number)
        for peer, connection in self._peers.items():
            try:
                connection.send(message)
            except OSError:
                raise self._lost(peer) from None

    def all_posted(self) -> bool:
        """Whether `collect` would return without waiting."""
        return len(self._poll.poll(0)) == len(self._peers)

    def collect(self, operation: bytes, number: int) -> list[int]:
        """Wait for every rank's posted number, with `number` as this rank's own.

        Raises if one posted another operation.
        """
        # Waking from sleep takes longer than most waits do. Yielding lets any other work have the core.
        deadline = time.perf_counter() + _SPIN_SECONDS
        while not self.all_posted() and time.perf_counter() < deadline:
            os.sched_yield()
        numbers = [number] * len(self._ranks)
        for peer, connection in self._peers.items():
            try:
                message = connection.recv(_MESSAGE.size)
            except TimeoutError:
                raise self._give_up(peer) from None
            except OSError:
                raise self._lost(peer) from None
            if not message:
                raise self._lost(peer)
            theirs, numbers[peer] = _MESSAGE.unpack(message)
            if (theirs := theirs.rstrip(b"\0")) != operation:
                raise self._mismatch(operation.decode(), peer, theirs.decode())
        return numbers

    def barrier(self, operation: bytes, size: int) -> None:
        """Wait for all ranks, and check that they are in the same operation on the same number of bytes."""
        self.post(operation, size)
        for peer, theirs in enumerate(self.collect(operation, size)):
            if theirs != size:
                raise self._mismatch(f"{operation.decode()} of {size} bytes", peer, f"one of {theirs} bytes")

    @contextmanager
    def exchange_fds(self, descriptor: int) -> Iterator[list[int]]:
        """All-gather file descriptors. Yields them in rank order, open until the block ends."""
        received = {}
        try:
            for connection in self._peers.values():
                socket.send_fds(connection, [b"d"], [descriptor])
            for peer, connection in self._peers.items():
                _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
                if not descriptors:
                    raise self._lost(peer)
                received[peer] = descriptors[0]
            yield [received.get(rank, descriptor) for rank in range(len(self._ranks))]
        finally:
            for theirs in received.values():
                os.close(theirs)

    def _give_up(self, peer: int) -> TrainingFailed:
        # Otherwise the late rank's message would be taken for part of the next collective.
        for connection in self._peers.values():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        return TrainingFailed(
            f"rank {self._ranks[self._rank]} waited {self._timeout:g} s for rank {self._ranks[peer]} in a "
            "collective; all ranks must call it, and if one is only slow, raise the process group's timeout"
        )

    def _lost(self, peer: int) -> LostRank:
        return LostRank(f"rank {self._ranks[peer]} ended while rank {self._ranks[self._rank]} waited for it")

    def _mismatch(self, mine: str, peer: int, theirs: str) -> TrainingFailed:
        return TrainingFailed(
            f"rank {self._ranks[self._rank]} entered {mine} while rank {self._ranks[peer]} entered {theirs}; "
            "all ranks must run the same collectives in the same order"
        )
