"""The coordinator's request handlers, which are the same on every transport.

A transport authenticates the silo, and calls `answer` or the chunk methods from any thread. The handlers record
what arrives in the `RoundState`, and the main loop in loop.py decides when a round closes.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from pydantic import BaseModel

from oarlock.config.federation import FederationSettings
from oarlock.errors import listing
from oarlock.federation import protocol, update_checks
from oarlock.federation.compression import COMPRESSED
from oarlock.federation.coordinator.aggregation import MODEL
from oarlock.federation.coordinator.records import Records
from oarlock.federation.coordinator.store import FROZEN, Accepted, ClosedRound, Store
from oarlock.federation.flat_files import FlatFile
from oarlock.federation.privacy import config as privacy_config
from oarlock.federation.privacy.secure import keys
from oarlock.federation.privacy.secure.masks import FixedPoint
from oarlock.federation.privacy.secure.messages import Answer, Reveal, Shares
from oarlock.federation.privacy.secure.server import Phase, SecAggServer
from oarlock.federation.protocol import (
    FileManifest,
    Instruction,
    Refused,
    RunConfig,
    Score,
    UpdateHeader,
    Upload,
    UploadAck,
)
from oarlock.federation.rounds import RoundTracker
from oarlock.federation.transport.chunks import ChunkWriter, IncomingFile


@dataclass
class SiloSession:
    """What the coordinator knows of a silo's process. `id` is None until it has joined."""

    last_seen: float
    id: str | None = None
    system: str = ""
    layout: str = ""
    heartbeat: protocol.Heartbeat = field(default_factory=lambda: protocol.Heartbeat(phase="waiting"))
    left: str | None = None
    out_of_budget: str | None = None
    bytes_down: int = 0
    """Counted since the last round closed, as is `bytes_up`."""
    bytes_up: int = 0


@dataclass
class RoundState:
    """All that belongs to one global model, `closed`: the silos' scores of it, and the round that trains from it."""

    closed: ClosedRound
    round: RoundTracker
    scores: dict[str, Score]
    accepted: dict[str, Accepted]
    wants_scores: bool
    secagg: SecAggServer | None
    """Set under secure aggregation.

    `round` then tracks only the first phase, in which silos train and send their keys.
    """
    is_open: bool = True
    incoming: dict[str, IncomingFile] = field(default_factory=dict)
    seconds: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))


def _attempt_of(header: UpdateHeader) -> str | None:
    return header.advert.claim.attempt if header.advert else None


class CoordinatorService:
    state: RoundState

    def __init__(
        self,
        run_config: RunConfig,
        settings: FederationSettings,
        store: Store,
        records: Records,
        dead_after: float,
    ) -> None:
        self._dead_after, self._recipe, self.last_round = dead_after, run_config.recipe, run_config.rounds
        self.run_config, self._settings, self._store, self._records = run_config, settings, store, records
        self.changed = threading.Condition()
        """Guards all state, and wakes the main loop. No update is read or summed while it is held."""
        self.listeners: list[Callable[[], object]] = []
        """Called when there are new instructions, so that transports can end their long polls."""
        started = time.monotonic()
        self.silos: dict[str, SiloSession] = defaultdict(lambda: SiloSession(started))
        self._upload_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self.lora_alpha: float | None = None
        self.on_join: Callable[[str], None] = lambda silo: None
        self.key_of: Callable[[str], str | None] = lambda silo: None
        self.authority = ""
        """The CA certificate against which the silos' signatures are checked."""

    def open(self, closed: ClosedRound) -> None:
        """Open the round after `closed`, with any updates and scores that arrived for it before a restart."""
        number, settings = closed.number + 1, self._settings
        selected = closed.selected if number <= self.last_round else []
        sent = self._store.accepted(number)
        accepted = {silo: each for silo, each in sent.items() if each.offer.recipe == self._recipe}
        if outdated := sorted(sent.keys() - accepted.keys()):
            self._records.remark(
                f"the settings have changed, so {listing(outdated)} will do round {number} again"
            )
        now, least = time.monotonic(), privacy_config.least_updates(settings)[0]
        secagg = (
            SecAggServer(self._store, number, self.run_config, settings, now)
            if self.run_config.secure_range and number <= self.last_round
            else None
        )
        if secagg:
            if not accepted.keys() >= set(secagg.cohort):
                secagg.start_over(now)
            accepted = {
                silo: each for silo, each in accepted.items() if _attempt_of(each.offer) == secagg.attempt
            }
        tracker = RoundTracker(
            number, selected, now, settings.quorum, settings.round_timeout, set(accepted), least=least
        )
        wants_scores = closed.number > 0 and not self._records.has("silos", closed.number)
        with self.changed:
            self.state = RoundState(
                closed, tracker, self._store.noted(number, Score), accepted, wants_scores, secagg
            )
        self.announce_instructions()

    def announce_instructions(self) -> None:
        for listener in self.listeners:
            listener()

    def is_alive(self, silo: str) -> bool:
        """Whether the silo was heard from lately. For a while after the start, every silo counts as alive."""
        session = self.silos[silo]
        return session.left is None and time.monotonic() - session.last_seen < self._dead_after

    def answer(self, silo: str, session_id: str, request: str, content: Any) -> dict[str, Any]:
        """Handle one request of an authenticated silo, and return the reply. Raises `Refused`."""
        if request == "plan":
            return self.run_config.model_dump()
        handlers: dict[str, tuple[type[BaseModel], Callable[[str, Any], BaseModel | None]]] = {
            "join": (protocol.JoinRequest, lambda silo, message: self._join(silo, session_id, message)),
            "heartbeat": (protocol.Heartbeat, self._heartbeat),
            "order": (protocol.Heartbeat, self._next_instruction),
            "score": (Score, self._score),
            "offer": (UpdateHeader, self._receive_header),
            "shares": (Shares, self._shares),
            "masked": (Upload, self._masked),
            "reveal": (Reveal, self._reveal),
            "decline": (protocol.Decline, self._decline),
            "leave": (protocol.Leave, self._leave),
        }
        if request not in handlers:
            raise Refused("invalid", f"there is no request {request!r}")
        # After a restart, a silo in the middle of its round is alive long before it joins again.
        if request == "heartbeat" and self.silos[silo].id is None:
            self.silos[silo].last_seen = time.monotonic()
        elif request != "join":
            self._check_session(silo, session_id)
        kind, handle = handlers[request]
        reply = handle(silo, protocol.parsed(kind, content))
        return reply.model_dump() if reply else {}

    def _check_session(self, silo: str, session_id: str) -> None:
        with self.changed:
            session = self.silos[silo]
            if session.id is None:
                raise Refused("rejoin", "the coordinator has been started again")
            if session.id != session_id:
                raise Refused("denied", f"another process has joined as {silo}; run one at a time")
            session.last_seen = time.monotonic()

    @contextmanager
    def _changing(self) -> Iterator[RoundState]:
        with self.changed:
            yield self.state
            self.changed.notify_all()

    def _join(self, silo: str, session_id: str, join_request: protocol.JoinRequest) -> None:
        complaint = self.run_config.outline.differences(join_request.outline)
        if not complaint and self.lora_alpha and join_request.lora_alpha not in (None, self.lora_alpha):
            complaint = f"its lora_alpha is {join_request.lora_alpha:g} where {self.lora_alpha:g} is due"
        if complaint:
            self._records.remark(message := f"the model of {silo} is not the federation's: {complaint}")
            raise Refused("invalid", f"{message}; use the coordinator's task and --set values")
        self.on_join(silo)
        with self._changing() as state:
            session = self.silos[silo]
            session.id, session.last_seen, session.left = session_id, time.monotonic(), None
            session.system, session.layout = join_request.system, join_request.layout
            session.out_of_budget = None
            state.round.refused.pop(silo, None)
        self._records.joined(silo, join_request.system, join_request.layout)

    def _heartbeat(self, silo: str, heartbeat: protocol.Heartbeat) -> None:
        session = self.silos[silo]
        session.heartbeat = protocol.Heartbeat(
            phase=heartbeat.phase, usage=heartbeat.usage or session.heartbeat.usage
        )

    def _next_instruction(self, silo: str, heartbeat: protocol.Heartbeat) -> Instruction:
        self._heartbeat(silo, heartbeat)
        with self.changed:
            state, closed = self.state, self.state.closed
            known: dict[str, Any] = {"model": closed.number, "parcel": closed.model, "packed": closed.packed}
            if state.is_open and state.wants_scores and silo not in state.scores:
                return Instruction(do="score", **known)
            if closed.number >= self.last_round:
                return Instruction(do="finish", **known)
            if secagg := state.secagg:
                if not (state.is_open and silo in (secagg.step or state.round).missing):
                    return Instruction(do="wait")
                known["briefing"] = secagg.briefing(silo)
                if secagg.step:
                    return Instruction(do=secagg.phase, **known)
            if state.is_open and silo in state.round.missing:
                return Instruction(do="train", last_counted=closed.last_counted.get(silo, 0), **known)
        return Instruction(do="wait")

    def _stamp(self, state: RoundState, silo: str, moment: str) -> None:
        state.seconds[silo].setdefault(moment, time.monotonic() - state.round.opened_at)

    def _score(self, silo: str, score: Score) -> None:
        with self._changing() as state:
            if state.is_open and score.model == state.closed.number and silo not in state.scores:
                self._store.note(state.round.number, silo, score)
                state.scores[silo] = score

    def _leave(self, silo: str, leave: protocol.Leave) -> None:
        with self._changing():
            self.silos[silo].left = leave.reason or "finished"
        if leave.reason:
            self._records.remark(f"{silo} has left: {leave.reason}")

    def _receive_header(self, silo: str, header: UpdateHeader) -> UploadAck:
        """Check an update's header and ask for the next missing chunk, or accept the update once it is complete.

        A silo sends the header before the chunks and after them. Sending it once more changes nothing.
        """
        key = self.key_of(silo)
        with self._upload_locks[silo]:
            if (state := self._state_for(silo, header)) is None:
                return UploadAck(next_chunk=None)
            self._stamp(state, silo, "offered")
            if header.work.out_of_budget and header.work.failure:
                with self._changing():
                    self.silos[silo].out_of_budget = state.round.refused[silo] = header.work.failure
                return UploadAck(next_chunk=None)
            if complaint := update_checks.check_header(header, self.run_config, self._settings.max_weight):
                self._refuse(state, silo, complaint)
            if state.secagg:
                complaint = self._fault_of_advert(silo, key, header)
            elif not (incoming := self._incoming(state, silo, header.parcel)).is_complete:
                return UploadAck(next_chunk=incoming.next_chunk)
            else:
                model = FlatFile(self._store.round_folder(state.closed.number) / MODEL)
                complaint = update_checks.check_file(
                    incoming.path, model, self.run_config, self._settings.max_value
                )
            if complaint:
                self._refuse(state, silo, complaint)
            self._stamp(state, silo, "sent")
            with self._changing():
                self._state_for(silo, header)
                accepted = Accepted(offer=header, key=key, seconds=state.seconds[silo])
                self._store.note(header.round, silo, accepted)
                state.accepted[silo] = accepted
                state.round.accepted.add(silo)
            return UploadAck(next_chunk=None)

    def _incoming(self, state: RoundState, silo: str, manifest: FileManifest) -> IncomingFile:
        if (incoming := state.incoming.get(silo)) is None or incoming.manifest != manifest:
            if incoming:
                incoming.abandon()
            incoming = state.incoming[silo] = IncomingFile(
                self._store.update_file(state.round.number, silo), manifest
            )
        return incoming

    def _fault_of_advert(self, silo: str, key: str | None, header: UpdateHeader) -> str | None:
        """Check a silo's signed keys here, so that bad ones never reach the other silos, which would stop."""
        author = header.advert and keys.author_of(header.advert, self.authority)
        if not (header.advert and author and author.name == silo and key in (None, author.fingerprint)):
            return "it has no keys for secure aggregation that are signed by this silo"
        claim, weight = header.advert.claim, update_checks.weight_of(header.work, self.run_config.weighting)
        if (claim.run, claim.round, claim.weight, claim.distance) != (
            self.run_config.run,
            header.round,
            weight,
            header.work.distance,
        ):
            return "its keys are signed for another round or weight"
        return None

    def _secagg_for(self, silo: str, answer: Answer, phase: Phase | None) -> SecAggServer | None:
        """None if the answer is a duplicate or too late. The silo's next instruction tells it what is due."""
        secagg = self.state.secagg
        return secagg if secagg and self.state.is_open and secagg.awaits(silo, answer, phase) else None

    def _shares(self, silo: str, shares: Shares) -> None:
        with self._changing():
            if secagg := self._secagg_for(silo, shares, "share"):
                secagg.take_shares(silo, shares.sealed)

    def _reveal(self, silo: str, reveal: Reveal) -> None:
        with self._changing():
            if secagg := self._secagg_for(silo, reveal, "unmask"):
                secagg.take_reveal(silo, reveal.shares)

    def _decline(self, silo: str, decline: protocol.Decline) -> None:
        with self._changing():
            if (secagg := self._secagg_for(silo, decline, None)) and secagg.step:
                secagg.step.refused[silo] = decline.reason
                self._records.remark(f"{silo} drops out of round {decline.round}: {decline.reason}")

    def _masked(self, silo: str, upload: Upload) -> UploadAck:
        with self._upload_locks[silo]:
            with self.changed:
                state, due = (
                    self.state,
                    FixedPoint(self.run_config).specs if self.run_config.secure_range else {},
                )
                if not self._secagg_for(silo, upload, "mask"):
                    return UploadAck(next_chunk=None)
            if not (complaint := update_checks.check_size(upload.parcel, due)):
                if not (incoming := self._incoming(state, silo, upload.parcel)).is_complete:
                    return UploadAck(next_chunk=incoming.next_chunk)
                complaint = update_checks.check_specs(incoming.path, due)
            with self._changing():
                if complaint:
                    self._decline(
                        silo, protocol.Decline(round=upload.round, attempt=upload.attempt, reason=complaint)
                    )
                elif secagg := self._secagg_for(silo, upload, "mask"):
                    secagg.take_upload(silo, upload.parcel)
                    state.accepted[silo].seconds["sent"] = max(
                        state.accepted[silo].seconds["sent"], time.monotonic() - state.round.opened_at
                    )
            return UploadAck(next_chunk=None)

    def _state_for(self, silo: str, header: UpdateHeader) -> RoundState | None:
        """The round that this update is for, or None if it has been accepted already.

        Raises `Refused` if it is not wanted.
        """
        with self.changed:
            state, tracker = self.state, self.state.round
            if state.closed.last_counted.get(silo) == header.round or (
                header.round == tracker.number and silo in tracker.accepted
            ):
                return None
            if not state.is_open or (header.round, header.model) != (
                tracker.number,
                state.closed.model.digest,
            ):
                complaint = "it is stale, since that is not the open round"
            elif header.recipe != self._recipe:
                complaint = "it was trained under earlier settings"
            elif (secagg := state.secagg) and (
                secagg.step or (header.advert and _attempt_of(header) != secagg.attempt)
            ):
                complaint = "it comes after the round's keys were exchanged"
            elif silo in tracker.refused:
                raise Refused("update", tracker.refused[silo])
            elif silo not in tracker.selected:
                complaint = "the silo is not selected for that round"
            else:
                return state
        raise Refused("stale", self._records.refused(silo, header.round, complaint))

    def _refuse(self, state: RoundState, silo: str, complaint: str) -> NoReturn:
        message = self._records.refused(silo, state.round.number, complaint)
        if incoming := state.incoming.pop(silo, None):
            incoming.abandon()
            incoming.path.unlink(missing_ok=True)
        with self._changing():
            state.round.refused[silo] = message
        raise Refused("update", message)

    def chunk_to_send(self, silo: str, session_id: str, digest: str, chunk: int) -> tuple[Path, int, int]:
        """Locate a chunk of a model that a silo downloads: its file, offset and length."""
        self._check_session(silo, session_id)
        closed = self.state.closed
        files = {
            self._store.round_folder(closed.number) / MODEL: closed.model,
            self._store.folder / FROZEN: self.run_config.frozen,
        }
        if closed.packed:
            files[self._store.round_folder(closed.number) / COMPRESSED] = closed.packed.parcel
        for path, manifest in files.items():
            if manifest.digest == digest and 0 <= chunk < len(manifest.chunks):
                self.silos[silo].bytes_down += manifest.span(chunk)[1]
                return path, *manifest.span(chunk)
        raise Refused("stale", "that model has been replaced by a newer one")

    def chunk_to_receive(self, silo: str, session_id: str, digest: str, chunk: int) -> ChunkWriter:
        """Begin receiving a chunk of the update that the silo has announced."""
        self._check_session(silo, session_id)
        incoming = self.state.incoming.get(silo)
        if incoming is None or incoming.manifest.digest != digest:
            raise Refused("again", "no update of that digest has been offered in this round")
        writer = incoming.begin(chunk)
        self.silos[silo].bytes_up += incoming.manifest.span(chunk)[1]
        return writer
