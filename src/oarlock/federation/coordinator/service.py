"""The coordinator's request handlers, which are the same on every transport.

A transport authenticates the silo, and calls `answer` or the chunk methods from any thread. The handlers record
what arrives in the open round, and the main loop in loop.py decides when that closes.
"""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock.config.federation import FederationSettings
from oarlock.federation import protocol
from oarlock.federation.compression import COMPRESSED
from oarlock.federation.coordinator.admission import Admission
from oarlock.federation.coordinator.aggregation import MODEL
from oarlock.federation.coordinator.baselines import Baselines
from oarlock.federation.coordinator.records import Records
from oarlock.federation.coordinator.round_protocol import Handlers, PlainRound, RoundProtocol, RoundRules
from oarlock.federation.coordinator.secure_round import SecureRound
from oarlock.federation.coordinator.sessions import Absence, Members, Sessions
from oarlock.federation.coordinator.store import ClosedRound, Store
from oarlock.federation.plan import RunConfig
from oarlock.federation.protocol import Instruction, KeptModel, Refused, UpdateHeader, UploadAck
from oarlock.federation.transport.chunks import ChunkWriter


@dataclass(frozen=True)
class Outcome:
    """What the silos get at the end, beside the last model."""

    best: ClosedRound | None
    first: ClosedRound | None
    """Set if they are to train alone from it."""
    baselines: Baselines | None


class CoordinatorService:
    """Answers the silos' requests, and holds the open round and their sessions."""

    def __init__(
        self,
        closed: ClosedRound,
        run_config: RunConfig,
        settings: FederationSettings,
        store: Store,
        records: Records,
        members: Members,
        admission: Admission,
    ) -> None:
        """It begins with no round to train; `open` begins one."""
        self.run_config, self._store, self._records = run_config, store, records
        self._members, self._admission, self._plan = members, admission, run_config.model_dump()
        self.changed = threading.Condition()
        """Guards all state, and wakes the main loop."""
        self.listeners: list[Callable[[], object]] = []
        """Called when there are new instructions, so that transports can end their long polls."""
        self.sessions = Sessions(members.are_simulated)
        self._traffic: dict[str, Counter[str]] = defaultdict(Counter)
        self._rules = RoundRules(
            run_config, run_config.recipe, settings, store, records, members, self.changed, self.announce
        )
        self._kind = SecureRound if run_config.secure_range else PlainRound
        self.round: RoundProtocol = self._kind(self._rules, closed, [])
        self.kept: dict[int, ClosedRound] = {}
        """The rounds that are on disk."""
        self._outcome: Outcome | None = None

    def open(self, closed: ClosedRound, selected: list[str], is_held: bool) -> None:
        """Open the round after `closed`. With nobody `selected`, it only takes scores."""
        is_open_already = closed.number == self.round.closed.number
        opened = self.round if is_open_already else self._kind(self._rules, closed, selected)
        with self.changed:
            opened.tracker.selected, opened.is_held, opened.is_open = selected, is_held, True
            self.round = opened
        self.announce()

    def finish(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self.announce()

    def announce(self) -> None:
        for listener in list(self.listeners):
            listener()

    def take_traffic(self) -> dict[str, dict[str, int]]:
        """Each silo's bytes since the last call."""
        with self.changed:
            traffic, self._traffic = self._traffic, defaultdict(Counter)
        return {
            silo: {way: each[way] for way in ("bytes_down", "bytes_up")} for silo, each in traffic.items()
        }

    def answer(self, silo: str, session_id: str, request: str, content: Any) -> dict[str, Any]:
        """Handle one request of an authenticated silo, and return the reply. Raises `Refused`."""
        if request == "plan":
            return self._plan
        handlers: Handlers = {
            "join": (protocol.JoinRequest, lambda silo, message: self._join(silo, session_id, message)),
            "refuse": (protocol.Refusal, self._refuse),
            "heartbeat": (protocol.Heartbeat, self._heartbeat),
            "order": (protocol.Heartbeat, self._next_instruction),
            "score": (protocol.Score, self._score),
            "offer": (UpdateHeader, self._offer),
            "baseline": (protocol.Baseline, self._baseline),
            "leave": (protocol.Leave, self._leave),
            **self.round.handlers,
        }
        # After a restart, a silo in the middle of its round is alive long before it joins again.
        if request == "heartbeat" and self.sessions[silo].id is None:
            self.sessions[silo].last_seen = time.monotonic()
        elif request not in ("join", "refuse"):
            # First, as the request may belong to what the coordinator did before it was started again.
            self.sessions.check(silo, session_id)
        if request not in handlers:
            raise Refused("invalid", f"there is no request {request!r}")
        kind, handle = handlers[request]
        reply = handle(silo, protocol.parsed(kind, content))
        return reply.model_dump() if reply else {}

    @contextmanager
    def _changing(self) -> Iterator[RoundProtocol]:
        with self.changed:
            yield self.round
            self.changed.notify_all()

    def _join(self, silo: str, session_id: str, request: protocol.JoinRequest) -> None:
        session = self.sessions[silo]
        if complaint := self._admission.admit(silo, request):
            self._records.turned_away(silo, complaint)
            with self._changing():
                # A process that is at work is not put out by another's mistake.
                if not (session.id and self.sessions.is_alive(silo)):
                    session.absence = Absence("turned away", complaint)
            raise Refused("invalid", complaint)
        self._members.on_join(silo)
        with self._changing() as opened:
            session.id, session.last_seen, session.absence = session_id, time.monotonic(), None
            session.system, session.layout, session.out_of_budget = request.system, request.layout, None
            session.task_differences = self._admission.differences(request)
            session.can_train_alone = bool(request.task) and not request.evaluate_only
            opened.tracker.refused.pop(silo, None)
        self._records.joined(silo, request, session.task_differences)

    def _refuse(self, silo: str, refusal: protocol.Refusal) -> None:
        self._records.declined(silo, refusal)
        with self._changing():
            state: Any = "refuses" if refusal.setting else "failed"
            self.sessions[silo].id = None
            self.sessions[silo].absence = Absence(state, refusal.reason, refusal.setting)

    def _heartbeat(self, silo: str, heartbeat: protocol.Heartbeat) -> None:
        session = self.sessions[silo]
        session.heartbeat = protocol.Heartbeat(
            phase=heartbeat.phase, usage=heartbeat.usage or session.heartbeat.usage
        )

    def _next_instruction(self, silo: str, heartbeat: protocol.Heartbeat) -> Instruction:
        self._heartbeat(silo, heartbeat)
        with self.changed:
            opened, closed = self.round, self.round.closed
            if opened.is_open and closed.number and silo not in opened.scores:
                fields: dict[str, Any] | None = {"do": "score"}
            elif self._outcome:
                fields = self._finish_for(silo, self._outcome)
            else:
                fields = opened.instruction_for(silo)
            if fields is None:
                return Instruction(do="wait")
            return Instruction(
                model=closed.number,
                parcel=closed.model,
                packed=closed.packed,
                last_counted=closed.last_counted.get(silo, 0),
                kept=sorted({each.last_counted.get(silo, 0) for each in self.kept.values()}),
                **fields,
            )

    def _finish_for(self, silo: str, outcome: Outcome) -> dict[str, Any]:
        fields: dict[str, Any] = {"do": "finish", "planned": self.round.closed.planned}
        if best := outcome.best:
            counted = best.last_counted.get(silo, 0)
            fields["best"] = KeptModel(number=best.number, parcel=best.model, last_counted=counted)
        is_due = outcome.baselines and self.sessions[silo].can_train_alone and silo not in outcome.baselines
        return fields | {"baseline": outcome.first.model if outcome.first and is_due else None}

    def _score(self, silo: str, score: protocol.Score) -> None:
        with self._changing() as opened:
            opened.take_score(silo, score)

    def _offer(self, silo: str, header: UpdateHeader) -> UploadAck:
        self._records.spent(silo, header.work.spent)
        if not (header.work.out_of_budget and header.work.failure):
            return self.round.take_header(silo, header)
        with self._changing() as opened:
            if opened.wants(silo, header):
                self.sessions[silo].out_of_budget = opened.tracker.refused[silo] = header.work.failure
        return UploadAck(next_chunk=None)

    def _baseline(self, silo: str, baseline: protocol.Baseline) -> None:
        with self._changing():
            if (
                self._outcome
                and self._outcome.baselines
                and self._outcome.baselines.add_alone(silo, baseline)
            ):
                self._records.trained_alone(silo, baseline)

    def _leave(self, silo: str, leave: protocol.Leave) -> None:
        with self._changing():
            state: Any = "failed" if leave.has_failed else "left" if leave.reason else "finished"
            self.sessions[silo].absence = Absence(state, leave.reason)
        if leave.reason:
            self._records.left(silo, leave.reason)

    def chunk_to_send(self, silo: str, session_id: str, digest: str, chunk: int) -> tuple[Path, int, int]:
        """Locate a chunk of a model that a silo downloads: its file, offset and length."""
        self.sessions.check(silo, session_id)
        closed, outcome = self.round.closed, self._outcome
        offered = [closed, *filter(None, (outcome.best, outcome.first) if outcome else ())]
        files = {self._store.round_folder(each.number) / MODEL: each.model for each in offered}
        if closed.packed:
            files[self._store.round_folder(closed.number) / COMPRESSED] = closed.packed.parcel
        found = self._store.chunk_of(self.run_config, files, digest, chunk)
        self._traffic[silo]["bytes_down"] += found[2]
        return found

    def chunk_to_receive(self, silo: str, session_id: str, digest: str, chunk: int) -> ChunkWriter:
        """Begin receiving a chunk of the update that the silo has announced."""
        self.sessions.check(silo, session_id)
        incoming = self.round.incoming.get(silo)
        if incoming is None or incoming.manifest.digest != digest:
            raise Refused("again", "no update of that digest has been offered in this round")
        writer = incoming.begin(chunk)
        self._traffic[silo]["bytes_up"] += incoming.manifest.span(chunk)[1]
        return writer
