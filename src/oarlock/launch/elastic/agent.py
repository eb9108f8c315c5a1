"""One node's launcher in a job of several nodes, or in one that restarts."""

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
from oarlock.launch.elastic.connection import Line, Message
from oarlock.launch.elastic.rendezvous import Rules
from oarlock.training import signals

OWNED = "OARLOCK_OWNED"
"""Set for launchers that `--hosts` has started. The command that did so reports the outcome."""
SILENCE_SECONDS = 15.0


@dataclass(frozen=True)
class Rendezvous:
    host: str
    port: int
    rules: Rules
    timeout: float

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def silence(self) -> float:
        """A job that cannot regroup gains nothing by giving up on a node early."""
        return min(SILENCE_SECONDS, self.timeout) if self.rules.regroups else self.timeout + SILENCE_SECONDS

    def dial(self, node: dict[str, Any] | None, **known: Any) -> Line | None:
        with contextlib.suppress(OSError):
            line = Line(socket.create_connection((self.host, self.port), 2))
            line.send("hello", terms=server.terms(self.rules), node=node, **known)
            line.keep_beating()
            return line
        return None

    def unreachable(self) -> TrainingFailed:
        return TrainingFailed(
            f"no launcher answered at {self} within {self.rules.join_timeout:g} s; check that the first node was "
            "started, and that --rdzv-endpoint is its address and an open port, or raise --join-timeout"
        )


class Agent:
    def __init__(
        self, work: Callable[[], Any], nproc: int, node_rank: int | None, rendezvous: Rendezvous
    ) -> None:
        self._work, self._nproc, self._node_rank, self._place = work, nproc, node_rank, rendezvous
        self._hub: server.Hub | None = None
        self._known: dict[str, Any] = {"launch": None, "restarts": 0}
        self._inbox: list[Message] = []
        self._request = signals.Request()
        self._passed_on = False

    def run(self) -> Any:
        torch_private.preload()
        try:
            with signals.handled(self._request):
                while True:
                    with contextlib.closing(self._connect()) as line:
                        if outcome := self._attend(line):
                            break
                    if self._request.received or not self._place.rules.regroups or self._hub:
                        raise TrainingFailed(
                            f"lost the launcher at {self._place}: it was killed, or the link is cut. "
                            f"--resume goes on from the last checkpoint"
                        )
                    print(
                        f"oarlock: lost the launcher at {self._place}; looking for it again", file=sys.stderr
                    )
        finally:
            if self._hub:
                self._hub.close()
        if "result" in outcome:
            return outcome["result"]
        error = exit_status.error_of(outcome)
        error.was_told = OWNED in os.environ
        raise error

    def _connect(self) -> Line:
        deadline, told = time.monotonic() + self._place.rules.join_timeout, False
        while time.monotonic() < deadline:
            if self._request.received:
                raise Interrupted("interrupted while no rank was running")
            if (
                not self._hub
                and (not self._node_rank or self._known["launch"])
                and not (OWNED in os.environ and self._known["launch"])
            ):
                self._try_hosting()
            node = {
                "name": socket.gethostname(),
                "rank": self._node_rank,
                "nproc": self._nproc,
                "hosts_hub": bool(self._hub),
            }
            if line := self._place.dial(node, **self._known):
                return line
            if not told and deadline - time.monotonic() < self._place.rules.join_timeout - 10:
                told = True
                print(f"oarlock: waiting for the first node at {self._place}", file=sys.stderr)
            time.sleep(0.1)
        raise self._place.unreachable()

    def _try_hosting(self) -> None:
        """Whoever can listen at the endpoint does. Node 0 must, even if the address reaches it through a NAT."""
        place = self._place
        try:
            try:
                listener = network.listen(place.host, place.port)
            except OSError as error:
                if error.errno != errno.EADDRNOTAVAIL or self._node_rank != 0:
                    raise
                listener = socket.create_server(("", place.port), backlog=1024)
        except (OSError, BadInput) as error:
            if self._node_rank == 0 and not (self._known["launch"] or place.rules.regroups):
                reason = os.strerror(error.errno or 0) if isinstance(error, OSError) else error
                raise BadInput(
                    f"node 0 cannot listen at {place} ({reason}); give another --rdzv-endpoint"
                ) from None
            return
        self._place = Rendezvous(place.host, listener.getsockname()[1], place.rules, place.timeout)
        self._hub = server.Hub(listener, place.rules, place.silence, OWNED in os.environ)

    def _next(self, line: Line, seconds: float) -> Message | None:
        if self._request.received and not self._passed_on:
            self._passed_on = True
            line.send("interrupt")
            signals.acknowledge()
        self._inbox += line.receive(0 if self._inbox else seconds)
        while self._inbox and self._inbox[0]["kind"] == "say":
            print(f"oarlock: {self._inbox.pop(0)['text']}", file=sys.stderr, flush=True)
        if self._inbox:
            return self._inbox[0]
        # Sooner than the hub, so that these ranks are gone before others take over their folder.
        return {"kind": "lost"} if line.is_lost(self._place.silence * 2 / 3) else None

    def _attend(self, line: Line) -> exit_status.Outcome | None:
        """Returns how the job ended, or None if the line is lost."""
        while True:
            with network.listen(
                self._place.host if network.is_loopback(line.near) else line.near, 0
            ) as listener:
                line.send("ready", port=listener.getsockname()[1])
                while (message := self._next(line, 0.05)) is None or message["kind"] in ("save", "kill"):
                    del self._inbox[:1]
                del self._inbox[:1]
                if message["kind"] != "start":
                    return message.get("outcome")
                self._known = {"launch": message["seat"]["launch"], "restarts": message["restarts"]}
                line.send("ended", outcome=self._run_ranks(line, local.Seat(**message["seat"]), listener))

    def _run_ranks(self, line: Line, seat: local.Seat, listener: socket.socket) -> exit_status.Outcome:
        def wants_save() -> bool:
            if (message := self._next(line, 0)) and message["kind"] != "save":
                raise LostRank("another node has failed")
            del self._inbox[:1]
            return message is not None

        try:
            return {"result": local.run_seated(self._work, self._nproc, seat, listener, wants_save)[0]}
        except OarlockError as error:
            return exit_status.of_error(error)
