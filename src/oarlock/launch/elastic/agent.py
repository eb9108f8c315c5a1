"""The elastic agent: one node's launcher in a job of several nodes, or in one that restarts.

It connects to the rendezvous server, hosting it if it can, starts this node's ranks when told to, and reports how
they ended. It repeats that until the server ends the job.
"""

import contextlib
import errno
import os
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from oarlock import torch_private
from oarlock.comm import network
from oarlock.errors import BadInput, Interrupted, LostRank, OarlockError, TrainingFailed
from oarlock.launch import exit_status, local
from oarlock.launch.elastic import server
from oarlock.launch.elastic.connection import JsonConnection, Message
from oarlock.launch.elastic.rendezvous import RendezvousParameters
from oarlock.training import signals

OWNED = "OARLOCK_OWNED"
"""The variable that is set for agents that `--hosts` has started. That command, not they, reports the result."""
HEARTBEAT_TIMEOUT = 15.0


@dataclass(frozen=True)
class RendezvousClient:
    """Where the rendezvous server is, and how to connect to it. `timeout` is the job's `--timeout`."""

    host: str
    port: int
    params: RendezvousParameters
    timeout: float

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def heartbeat_timeout(self) -> float:
        """Seconds of silence after which a node is lost.

        A job that cannot regroup gains nothing by giving up early.
        """
        return (
            min(HEARTBEAT_TIMEOUT, self.timeout) if self.params.regroups else self.timeout + HEARTBEAT_TIMEOUT
        )

    def connect(self, node: dict[str, Any] | None, **known: Any) -> JsonConnection | None:
        """Connect as `node`, or as the job's owner if that is None. Returns None if nobody answers."""
        with contextlib.suppress(OSError):
            connection = JsonConnection(socket.create_connection((self.host, self.port), 2))
            connection.send("hello", terms=server.terms(self.params), node=node, **known)
            connection.start_heartbeat()
            return connection
        return None

    def unreachable(self) -> TrainingFailed:
        return TrainingFailed(
            f"no launcher answered at {self} within {self.params.join_timeout:g} s; check that the first node was "
            "started, and that --rdzv-endpoint is its address and an open port, or raise --join-timeout"
        )


class Agent:
    def __init__(
        self, work: Callable[[], Any], nproc: int, node_rank: int | None, rendezvous: RendezvousClient
    ) -> None:
        self._work, self._nproc, self._node_rank, self._rendezvous = work, nproc, node_rank, rendezvous
        self._server: server.RendezvousServer | None = None
        self._known: dict[str, Any] = {"launch": None, "restarts": 0}
        self._inbox: list[Message] = []
        self._request = signals.Request()
        self._passed_on = False

    def run(self) -> Any:
        """Take part in the job until it ends. Returns the first rank's result, or raises the job's error."""
        torch_private.preload()
        # A pod's name may resolve later, but that of a host which ssh has reached will not.
        if OWNED not in os.environ:
            network.resolved(self._rendezvous.host, self._rendezvous.params.join_timeout)
        try:
            with signals.handled(self._request):
                while True:
                    with contextlib.closing(self._connect()) as connection:
                        if status := self._serve(connection):
                            break
                    if self._request.received or not self._rendezvous.params.regroups or self._server:
                        raise TrainingFailed(
                            f"lost the launcher at {self._rendezvous}: it was killed, or the link is cut. "
                            f"--resume continues from the last checkpoint"
                        )
                    print(
                        f"oarlock: lost the launcher at {self._rendezvous}; looking for it again",
                        file=sys.stderr,
                    )
        finally:
            if self._server:
                self._server.close()
        if "result" in status:
            return status["result"]
        error = exit_status.error_of(status)
        error.was_told = OWNED in os.environ
        raise error

    def _connect(self) -> JsonConnection:
        """Connect to the server within `--join-timeout`, trying to host it where this node may."""
        deadline, told = time.monotonic() + self._rendezvous.params.join_timeout, False
        while time.monotonic() < deadline:
            if self._request.received:
                raise Interrupted("interrupted while no rank was running")
            if (
                not self._server
                and (not self._node_rank or self._known["launch"])
                and not (OWNED in os.environ and self._known["launch"])
            ):
                self._try_hosting()
            node = {
                "name": socket.gethostname(),
                "rank": self._node_rank,
                "nproc": self._nproc,
                "hosts_hub": bool(self._server),
            }
            if connection := self._rendezvous.connect(node, **self._known):
                return connection
            if not told and deadline - time.monotonic() < self._rendezvous.params.join_timeout - 10:
                told = True
                print(f"oarlock: waiting for the first node at {self._rendezvous}", file=sys.stderr)
            time.sleep(0.1)
        raise self._rendezvous.unreachable()

    def _try_hosting(self) -> None:
        """Host the server if this node can listen at the endpoint.

        Node 0 must, even if the address reaches it by NAT.
        """
        rendezvous = self._rendezvous
        try:
            try:
                listener = network.listen(rendezvous.host, rendezvous.port)
            except OSError as error:
                if error.errno != errno.EADDRNOTAVAIL or self._node_rank != 0:
                    raise
                listener = socket.create_server(("", rendezvous.port), backlog=1024)
        except (OSError, BadInput) as error:
            if self._node_rank == 0 and not (self._known["launch"] or rendezvous.params.regroups):
                reason = os.strerror(error.errno or 0) if isinstance(error, OSError) else error
                raise BadInput(
                    f"node 0 cannot listen at {rendezvous} ({reason}); give another --rdzv-endpoint"
                ) from None
            return
        self._rendezvous = RendezvousClient(
            rendezvous.host, listener.getsockname()[1], rendezvous.params, rendezvous.timeout
        )
        self._server = server.RendezvousServer(
            listener, rendezvous.params, rendezvous.heartbeat_timeout, OWNED in os.environ
        )

    def _next(self, connection: JsonConnection, seconds: float) -> Message | None:
        """Peek at the server's next message, waiting up to `seconds`. Also passes Ctrl-C on, and prints notices."""
        if self._request.received and not self._passed_on:
            self._passed_on = True
            connection.send("interrupt")
            signals.acknowledge()
        self._inbox += connection.receive(0 if self._inbox else seconds)
        while self._inbox and self._inbox[0]["kind"] == "say":
            print(f"oarlock: {self._inbox.pop(0)['text']}", file=sys.stderr, flush=True)
        if self._inbox:
            return self._inbox[0]
        # Give up sooner than the server does, so that these ranks are gone before others take over their folder.
        return {"kind": "lost"} if connection.is_lost(self._rendezvous.heartbeat_timeout * 2 / 3) else None

    def _serve(self, connection: JsonConnection) -> exit_status.ExitStatus | None:
        """Run the ranks each time the server says so.

        Returns the job's exit status, or None if the connection is lost.
        """
        while True:
            with network.listen(
                self._rendezvous.host
                if network.is_loopback(connection.local_address)
                else connection.local_address,
                0,
            ) as listener:
                connection.send("ready", port=listener.getsockname()[1])
                while (message := self._next(connection, 0.05)) is None or message["kind"] in (
                    "save",
                    "kill",
                ):
                    del self._inbox[:1]
                del self._inbox[:1]
                if message["kind"] != "start":
                    return message.get("outcome")
                self._known = {"launch": message["seat"]["launch"], "restarts": message["restarts"]}
                connection.send(
                    "ended", outcome=self._run_ranks(connection, local.WorkerEnv(**message["seat"]), listener)
                )

    def _run_ranks(
        self, connection: JsonConnection, env: local.WorkerEnv, listener: socket.socket
    ) -> exit_status.ExitStatus:
        def wants_save() -> bool:
            if (message := self._next(connection, 0)) and message["kind"] != "save":
                raise LostRank("another node has failed")
            del self._inbox[:1]
            return message is not None

        try:
            return {"result": local.run_workers(self._work, self._nproc, env, listener, wants_save)[0]}
        except OarlockError as error:
            return exit_status.of_error(error)
