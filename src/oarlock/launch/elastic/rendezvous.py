"""The rendezvous state machine: which nodes run a job, and what happens when one fails, leaves or joins.

It has no sockets or clocks: `server.py` feeds it events and the time. torchelastic's own rendezvous is not used,
because it restarts the job without a save when a node joins.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from oarlock.comm.network import is_loopback
from oarlock.config.layout import Layout
from oarlock.errors import BadInput, listing
from oarlock.launch.exit_status import ExitStatus

LAST_CALL_SECONDS = 3.0


@dataclass(frozen=True)
class RendezvousParameters:
    """The settings that govern the rendezvous."""

    min_nodes: int
    max_nodes: int
    max_restarts: int
    join_timeout: float
    layout: str
    job: dict[str, Any]
    """Settings that all nodes must share. They tell this job from another at the same endpoint."""

    @property
    def regroups(self) -> bool:
        """Whether the job can continue after a failure, with other nodes or by a restart."""
        return self.min_nodes < self.max_nodes or self.max_restarts > 0


@dataclass(eq=False)
class Node:
    """A connected agent, as the server sees it. `send` sends it a message."""

    send: Callable[..., None]
    name: str
    rank: int | None
    nproc: int
    address: str
    via: str
    """The server's own address, as this node reached it."""
    hosts_server: bool = False
    port: int | None = None
    """Set while the node is ready: the port at which it would host the ranks' store."""
    status: ExitStatus | None = None
    leaving: bool = False

    def __str__(self) -> str:
        return self.name if self.rank is None else f"node {self.rank} ({self.name})"


@dataclass
class _JobAttempt:
    """One run of the ranks on a fixed set of nodes. `told` is the last order sent to them: "save" or "kill"."""

    participants: list[Node]
    failures: list[ExitStatus] = field(default_factory=list)
    lost: list[Node] = field(default_factory=list)
    told: str | None = None
    grows: bool = False


def failure(message: str, kind: str = "TrainingFailed") -> ExitStatus:
    """The exit status for an error. `kind` names its class."""
    return {"kind": kind, "message": message}


class RendezvousState:
    """The job's nodes and its current attempt.

    `arrive`, `lose`, `report` and `interrupt` record events, and `advance` acts on them. The server relays
    `notices` to the user, and stops once `final_status` is set.
    """

    def __init__(self, params: RendezvousParameters, now: float, has_owner: bool) -> None:
        self._params, self._since, self._arrived_at = params, now, now
        self.nodes: list[Node] = []
        self.may_start = not has_owner
        self.launch, self.restarts = secrets.token_hex(8), 0
        self.notices: list[str] = []
        self.final_status: ExitStatus | None = None
        self._attempt: _JobAttempt | None = None
        self._before_growth: list[Node] = []
        """The participants before the job last grew, to fall back on if the new nodes are unfit."""
        self._interrupted = self._has_run = False

    def arrive(self, node: Node, now: float) -> None:
        if node.rank is not None and (
            twin := next((each for each in self.nodes if each.rank == node.rank), None)
        ):
            node.send(
                "end",
                outcome=failure(f"{twin} has --node-rank {node.rank} already; give each its own", "BadInput"),
            )
        elif self._params.max_nodes == 1 and self.nodes:
            node.send(
                "end",
                outcome=failure(
                    "another job is using this --rdzv-endpoint; give another, or none", "BadInput"
                ),
            )
        else:
            self.nodes.append(node)
            self._arrived_at = now
            if self._attempt and len(self._attempt.participants) == self._params.max_nodes:
                node.send(
                    "say", text="the job at this endpoint has all its nodes, so this one waits as a spare"
                )

    def lose(self, node: Node) -> None:
        if node in self.nodes:
            self.nodes.remove(node)
            if self._attempt and node in self._attempt.participants and "result" not in (node.status or {}):
                self._attempt.lost.append(node)

    def report(self, node: Node, status: ExitStatus) -> None:
        """Record how a node's ranks ended."""
        node.status = status
        if self._attempt and "result" not in status:
            self._attempt.failures.append(status)

    def interrupt(self, node: Node | None) -> None:
        """Handle Ctrl-C on a node, or on the owner if None.

        A node that the job can spare leaves alone; otherwise all stop.
        """
        staying = [each for each in self.nodes if each is not node and not each.leaving]
        if node and not node.hosts_server and len(staying) >= self._params.min_nodes:
            node.leaving = True
        else:
            self._interrupted = True

    def advance(self, now: float) -> None:
        """Take the next step, if one is due: start an attempt, stop it, or conclude it."""
        if self.final_status:
            return
        for node in [
            each
            for each in self.nodes
            if each.leaving and not (self._attempt and each in self._attempt.participants)
        ]:
            self._dismiss(node, failure("interrupted; the other nodes continue", "Interrupted"))
        if (attempt := self._attempt) is None:
            self._gather(now)
        elif all(node.status or node in attempt.lost for node in attempt.participants):
            self._attempt, self._since = None, now
            self._conclude(attempt)
        elif attempt.lost or any(each["kind"] != "Interrupted" for each in attempt.failures):
            self._tell(attempt, "kill")
        elif self._interrupted or any(node.leaving for node in attempt.participants):
            self._tell(attempt, "save")
        elif (
            len(self._select_participants([*attempt.participants, *self._ready()]))
            > len(attempt.participants)
            and not attempt.told
        ):
            attempt.grows = True
            self.notices.append("a node has come, so the ranks save and regroup")
            self._tell(attempt, "save")

    def _dismiss(self, node: Node, status: ExitStatus) -> None:
        node.send("end", outcome=status)
        self.nodes.remove(node)

    def _tell(self, attempt: _JobAttempt, order: str) -> None:
        if attempt.told not in (order, "kill"):
            for node in attempt.participants:
                node.send(order)
        attempt.told = order

    def _ready(self) -> list[Node]:
        return [node for node in self.nodes if node.port is not None and not node.leaving]

    def _layout_error(self, participants: list[Node]) -> str | None:
        try:
            Layout.parse(self._params.layout).over(sum(node.nproc for node in participants))
        except BadInput as error:
            return str(error)
        return None

    def _select_participants(self, nodes: list[Node]) -> list[Node]:
        """The longest prefix of the nodes, in rank order, that the layout can use. Empty if there is none."""
        nodes = sorted(nodes, key=lambda node: (node.rank is None, node.rank or 0, not node.hosts_server))
        sizes = range(min(len(nodes), self._params.max_nodes), self._params.min_nodes - 1, -1)
        return next((nodes[:size] for size in sizes if not self._layout_error(nodes[:size])), [])

    def _gather(self, now: float) -> None:
        """Between attempts: start once `max_nodes` are ready, or enough are and no more arrive; or else time out."""
        params, ready = self._params, self._ready()
        complete = len(ready) >= params.max_nodes or (
            len(ready) == len(self.nodes) and now - self._arrived_at > LAST_CALL_SECONDS
        )
        if self._interrupted:
            self.final_status = failure("interrupted while no rank was running", "Interrupted")
        elif self.may_start and complete and (participants := self._select_participants(ready)):
            self._start(participants)
        elif len(ready) >= params.max_nodes and not self._select_participants(ready):
            self.final_status = failure(str(self._layout_error(ready[: params.max_nodes])), "BadInput")
        elif now - self._since > params.join_timeout:
            self.final_status = failure(
                f"{self._absence(ready)} within {params.join_timeout:g} s; "
                f"check that all were started with the same --rdzv-endpoint and can reach it, or raise --join-timeout"
            )

    def _absence(self, ready: list[Node]) -> str:
        if len(ready) >= self._params.min_nodes:
            return (
                f"no nodes came that fit ({self._layout_error(ready)})"
                if self.may_start
                else "the launching command did not connect"
            )
        ranks = {node.rank for node in ready}
        missing = [rank for rank in range(self._params.max_nodes) if rank not in ranks and None not in ranks]
        which = f"node{'s' * (len(missing) > 1)} {listing(missing, 16)}" if missing else "the others"
        return (
            f"{len(ready)} of {self._params.min_nodes} nodes are here ({listing(ready, 8)}), "
            f"and {which} did not arrive"
        )

    def _start(self, participants: list[Node]) -> None:
        first, size, offset = participants[0], sum(node.nproc for node in participants), 0
        env: dict[str, Any] = {"world_size": size, "port": first.port, "launch": self.launch}
        for node in participants:
            address = node.via if is_loopback(first.address) else first.address
            node.send("start", seat=env | {"first_rank": offset, "address": address}, restarts=self.restarts)
            node.port, node.status, offset = None, None, offset + node.nproc
        if self._has_run and self._params.max_nodes > 1:
            self.notices.append(
                f"continuing with {size} ranks on {len(participants)} node{'s' * (len(participants) > 1)}"
            )
        self._attempt, self._has_run = _JobAttempt(participants), True

    def _conclude(self, attempt: _JobAttempt) -> None:
        """After all nodes of an attempt have ended: finish the job, regroup, or spend a restart."""
        if "result" in (first := attempt.participants[0].status or {}):
            self.final_status = first
            return
        # One failure causes others, so report the kind that is most likely to be the cause.
        order = ["BadInput", "TrainingFailed", "Interrupted", "LostRank"]
        cause = min(attempt.failures, key=lambda each: order.index(each["kind"]), default=None)
        if attempt.lost or cause is None:
            cause = failure(
                f"lost {listing(attempt.lost)}: it was killed, or its link is cut. "
                f"--resume continues from the last checkpoint"
            )
        planned = attempt.grows or any(node.leaving for node in attempt.participants)
        shrinks = attempt.lost and len(self.nodes) >= self._params.min_nodes
        before_growth, self._before_growth = (
            self._before_growth,
            attempt.participants if attempt.grows else [],
        )
        newcomers = [
            node
            for node in attempt.participants
            if before_growth and node not in before_growth and node in self.nodes
        ]
        if cause["kind"] == "BadInput" and newcomers:
            for node in newcomers:
                self._dismiss(node, cause)
            self.notices.append(f"continuing without {listing(newcomers)}: {cause['message']}")
        elif (
            self._interrupted
            or cause["kind"] == "BadInput"
            or (cause["kind"] == "Interrupted" and not planned)
        ):
            self.final_status = cause
        elif planned or shrinks:
            self.notices += [f"lost {listing(attempt.lost)}"] if attempt.lost else []
        elif self.restarts < self._params.max_restarts:
            self.restarts += 1
            self.notices.append(
                f"{cause['message'].partition('. --resume')[0]}\noarlock: "
                f"restart {self.restarts} of {self._params.max_restarts}, from the last checkpoint"
            )
        else:
            self.final_status = cause
