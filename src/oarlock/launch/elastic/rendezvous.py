"""Which nodes run a job, and what follows when one fails, leaves or arrives. There are no sockets or clocks here.

torchelastic's own rendezvous is not used, because it unpickles what other machines send.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from oarlock.comm.network import is_loopback
from oarlock.config.layout import Layout
from oarlock.errors import BadInput, listing
from oarlock.launch.exit_status import Outcome

LAST_CALL_SECONDS = 3.0


@dataclass(frozen=True)
class Rules:
    fewest: int
    most: int
    max_restarts: int
    join_timeout: float
    layout: str
    job: dict[str, Any]
    """What tells this job from another at the same endpoint."""

    @property
    def regroups(self) -> bool:
        return self.fewest < self.most or self.max_restarts > 0


@dataclass(eq=False)
class Node:
    send: Callable[..., None]
    name: str
    rank: int | None
    nproc: int
    address: str
    via: str
    """The hub's own address, as this node dialled it."""
    hosts_hub: bool = False
    port: int | None = None
    """Set while it is ready: where its ranks' store would listen."""
    outcome: Outcome | None = None
    leaving: bool = False

    def __str__(self) -> str:
        return self.name if self.rank is None else f"node {self.rank} ({self.name})"


@dataclass
class _Attempt:
    crew: list[Node]
    failures: list[Outcome] = field(default_factory=list)
    lost: list[Node] = field(default_factory=list)
    told: str | None = None
    grows: bool = False


def failure(message: str, kind: str = "TrainingFailed") -> Outcome:
    return {"kind": kind, "message": message}


class Muster:
    def __init__(self, rules: Rules, now: float, has_owner: bool) -> None:
        self._rules, self._since, self._arrived_at = rules, now, now
        self.nodes: list[Node] = []
        self.may_start = not has_owner
        self.launch, self.restarts = secrets.token_hex(8), 0
        self.remarks: list[str] = []
        self.ending: Outcome | None = None
        self._attempt: _Attempt | None = None
        self._veterans: list[Node] = []
        """The crew before the job last grew, to fall back on."""
        self._interrupted = self._has_run = False

    def arrive(self, node: Node, now: float) -> None:
        if node.rank is not None and (
            twin := next((each for each in self.nodes if each.rank == node.rank), None)
        ):
            node.send(
                "end",
                outcome=failure(f"{twin} has --node-rank {node.rank} already; give each its own", "BadInput"),
            )
        elif self._rules.most == 1 and self.nodes:
            node.send(
                "end",
                outcome=failure(
                    "another job is using this --rdzv-endpoint; give another, or none", "BadInput"
                ),
            )
        else:
            self.nodes.append(node)
            self._arrived_at = now
            if self._attempt and len(self._attempt.crew) == self._rules.most:
                node.send(
                    "say", text="the job at this endpoint has all its nodes, so this one waits as a spare"
                )

    def lose(self, node: Node) -> None:
        if node in self.nodes:
            self.nodes.remove(node)
            if self._attempt and node in self._attempt.crew and "result" not in (node.outcome or {}):
                self._attempt.lost.append(node)

    def report(self, node: Node, outcome: Outcome) -> None:
        node.outcome = outcome
        if self._attempt and "result" not in outcome:
            self._attempt.failures.append(outcome)

    def interrupt(self, node: Node | None) -> None:
        """A node of an elastic job may leave alone."""
        staying = [each for each in self.nodes if each is not node and not each.leaving]
        if node and not node.hosts_hub and len(staying) >= self._rules.fewest:
            node.leaving = True
        else:
            self._interrupted = True

    def advance(self, now: float) -> None:
        if self.ending:
            return
        for node in [
            each for each in self.nodes if each.leaving and not (self._attempt and each in self._attempt.crew)
        ]:
            self._dismiss(node, failure("interrupted; the other nodes go on", "Interrupted"))
        if (attempt := self._attempt) is None:
            self._gather(now)
        elif all(node.outcome or node in attempt.lost for node in attempt.crew):
            self._attempt, self._since = None, now
            self._conclude(attempt)
        elif attempt.lost or any(each["kind"] != "Interrupted" for each in attempt.failures):
            self._tell(attempt, "kill")
        elif self._interrupted or any(node.leaving for node in attempt.crew):
            self._tell(attempt, "save")
        elif len(self._crew([*attempt.crew, *self._ready()])) > len(attempt.crew) and not attempt.told:
            attempt.grows = True
            self.remarks.append("a node has come, so the ranks save and regroup")
            self._tell(attempt, "save")

    def _dismiss(self, node: Node, outcome: Outcome) -> None:
        node.send("end", outcome=outcome)
        self.nodes.remove(node)

    def _tell(self, attempt: _Attempt, order: str) -> None:
        for node in attempt.crew if attempt.told not in (order, "kill") else ():
            node.send(order)
        attempt.told = order

    def _ready(self) -> list[Node]:
        return [node for node in self.nodes if node.port is not None and not node.leaving]

    def _misfit(self, crew: list[Node]) -> str | None:
        try:
            Layout.parse(self._rules.layout).over(sum(node.nproc for node in crew))
        except BadInput as error:
            return str(error)
        return None

    def _crew(self, nodes: list[Node]) -> list[Node]:
        """As many as the layout can use."""
        nodes = sorted(nodes, key=lambda node: (node.rank is None, node.rank or 0, not node.hosts_hub))
        sizes = range(min(len(nodes), self._rules.most), self._rules.fewest - 1, -1)
        return next((nodes[:size] for size in sizes if not self._misfit(nodes[:size])), [])

    def _gather(self, now: float) -> None:
        rules, ready = self._rules, self._ready()
        complete = len(ready) >= rules.most or (
            len(ready) == len(self.nodes) and now - self._arrived_at > LAST_CALL_SECONDS
        )
        if self._interrupted:
            self.ending = failure("interrupted while no rank was running", "Interrupted")
        elif self.may_start and complete and (crew := self._crew(ready)):
            self._start(crew)
        elif len(ready) >= rules.most and not self._crew(ready):
            self.ending = failure(str(self._misfit(ready[: rules.most])), "BadInput")
        elif now - self._since > rules.join_timeout:
            self.ending = failure(
                f"{self._absence(ready)} within {rules.join_timeout:g} s; "
                f"check that all were started with the same --rdzv-endpoint and can reach it, or raise --join-timeout"
            )

    def _absence(self, ready: list[Node]) -> str:
        if len(ready) >= self._rules.fewest:
            return (
                f"no nodes came that fit ({self._misfit(ready)})"
                if self.may_start
                else "the launching command did not connect"
            )
        ranks = {node.rank for node in ready}
        missing = [rank for rank in range(self._rules.most) if rank not in ranks and None not in ranks]
        which = f"node{'s' * (len(missing) > 1)} {listing(missing, 16)}" if missing else "the others"
        return f"{len(ready)} of {self._rules.fewest} nodes are here ({listing(ready, 8)}), and {which} did not arrive"

    def _start(self, crew: list[Node]) -> None:
        first, size, offset = crew[0], sum(node.nproc for node in crew), 0
        seat: dict[str, Any] = {"world_size": size, "port": first.port, "launch": self.launch}
        for node in crew:
            address = node.via if is_loopback(first.address) else first.address
            node.send("start", seat=seat | {"first_rank": offset, "address": address}, restarts=self.restarts)
            node.port, node.outcome, offset = None, None, offset + node.nproc
        if self._has_run and self._rules.most > 1:
            self.remarks.append(f"going on with {size} ranks on {len(crew)} node{'s' * (len(crew) > 1)}")
        self._attempt, self._has_run = _Attempt(crew), True

    def _conclude(self, attempt: _Attempt) -> None:
        if "result" in (first := attempt.crew[0].outcome or {}):
            self.ending = first
            return
        # Others fail because one did.
        order = ["BadInput", "TrainingFailed", "Interrupted", "LostRank"]
        cause = min(attempt.failures, key=lambda each: order.index(each["kind"]), default=None)
        if attempt.lost or cause is None:
            cause = failure(
                f"lost {listing(attempt.lost)}: it was killed, or its link is cut. "
                f"--resume goes on from the last checkpoint"
            )
        planned = attempt.grows or any(node.leaving for node in attempt.crew)
        shrinks = attempt.lost and len(self.nodes) >= self._rules.fewest
        veterans, self._veterans = self._veterans, attempt.crew if attempt.grows else []
        newcomers = [
            node for node in attempt.crew if veterans and node not in veterans and node in self.nodes
        ]
        if cause["kind"] == "BadInput" and newcomers:
            for node in newcomers:
                self._dismiss(node, cause)
            self.remarks.append(f"going on without {listing(newcomers)}: {cause['message']}")
        elif (
            self._interrupted
            or cause["kind"] == "BadInput"
            or (cause["kind"] == "Interrupted" and not planned)
        ):
            self.ending = cause
        elif planned or shrinks:
            self.remarks += [f"lost {listing(attempt.lost)}"] if attempt.lost else []
        elif self.restarts < self._rules.max_restarts:
            self.restarts += 1
            self.remarks.append(
                f"{cause['message'].partition('. --resume')[0]}\noarlock: "
                f"restart {self.restarts} of {self._rules.max_restarts}, from the last checkpoint"
            )
        else:
            self.ending = cause
