"""The coordinator's answers to the silos. A transport calls these from any thread, and tells who is asking."""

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
from oarlock.federation.compression import PACKED
from oarlock.federation.coordinator.aggregation import MODEL
from oarlock.federation.coordinator.records import Records
from oarlock.federation.coordinator.store import FROZEN, Accepted, Closed, Store
from oarlock.federation.flat_files import FlatFile
from oarlock.federation.privacy import config
from oarlock.federation.privacy.secure import keys
from oarlock.federation.privacy.secure.masks import FixedPoint
from oarlock.federation.privacy.secure.messages import Answer, Reveal, Shares
from oarlock.federation.privacy.secure.server import Host, Phase
from oarlock.federation.protocol import Offer, Order, Parcel, Plan, Receipt, Refused, Score, Upload
from oarlock.federation.rounds import Round
from oarlock.federation.transport.chunks import ChunkWriter, Incoming


@dataclass
class Presence:
    last_seen: float
    session: str | None = None
    system: str = ""
    layout: str = ""
    heartbeat: protocol.Heartbeat = field(default_factory=lambda: protocol.Heartbeat(phase="waiting"))
    left: str | None = None
    out_of_budget: str | None = None
    bytes_down: int = 0
    """Since the last round closed, as is `bytes_up`."""
    bytes_up: int = 0


@dataclass
class Sitting:
    """All that belongs to one global model: its scores, and the round that begins from it."""

    closed: Closed
    round: Round
    scores: dict[str, Score]
    accepted: dict[str, Accepted]
    wants_scores: bool
    host: Host | None
    """Under secure aggregation, where `round` is only the phase in which silos train and announce their keys."""
    is_open: bool = True
    incoming: dict[str, Incoming] = field(default_factory=dict)
    seconds: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))


def _attempt_of(offer: Offer) -> str | None:
    return offer.advert.claim.attempt if offer.advert else None


class Desk:
    sitting: Sitting

    def __init__(
        self, plan: Plan, rules: FederationSettings, store: Store, records: Records, dead_after: float
    ) -> None:
        self._dead_after, self._recipe, self.last_round = dead_after, plan.recipe, plan.rounds
        self.plan, self._rules, self._store, self._records = plan, rules, store, records
        self.changed = threading.Condition()
        """Guards all state. No file is read or summed under it."""
        self.listeners: list[Callable[[], object]] = []
        """Told when there are new orders."""
        started = time.monotonic()
        self.silos: dict[str, Presence] = defaultdict(lambda: Presence(started))
        self._offering: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self.lora_alpha: float | None = None
        self.on_join: Callable[[str], None] = lambda silo: None
        self.key_of: Callable[[str], str | None] = lambda silo: None
        self.authority = ""
        """The certificate that vouches for the silos' signatures."""

    def open(self, closed: Closed) -> None:
        number, rules = closed.number + 1, self._rules
        selected = closed.selected if number <= self.last_round else []
        sent = self._store.accepted(number)
        accepted = {silo: each for silo, each in sent.items() if each.offer.recipe == self._recipe}
        if outdated := sorted(sent.keys() - accepted.keys()):
            self._records.remark(
                f"the settings have changed, so {listing(outdated)} will do round {number} again"
            )
        now, least = time.monotonic(), config.least_updates(rules)[0]
        host = (
            Host(self._store, number, self.plan, rules, now)
            if self.plan.secure_range and number <= self.last_round
            else None
        )
        if host:
            if not accepted.keys() >= set(host.cohort):
                host.start_over(now)
            accepted = {
                silo: each for silo, each in accepted.items() if _attempt_of(each.offer) == host.attempt
            }
        state = Round(number, selected, now, rules.quorum, rules.round_timeout, set(accepted), least=least)
        wants_scores = closed.number > 0 and not self._records.has("silos", closed.number)
        with self.changed:
            self.sitting = Sitting(
                closed, state, self._store.noted(number, Score), accepted, wants_scores, host
            )
        self.announce_orders()

    def announce_orders(self) -> None:
        for listener in self.listeners:
            listener()

    def is_alive(self, silo: str) -> bool:
        """For a while after the start, so is a silo that has not been heard from."""
        presence = self.silos[silo]
        return presence.left is None and time.monotonic() - presence.last_seen < self._dead_after

    def answer(self, silo: str, session: str, request: str, content: Any) -> dict[str, Any]:
        if request == "plan":
            return self.plan.model_dump()
        handlers: dict[str, tuple[type[BaseModel], Callable[[str, Any], BaseModel | None]]] = {
            "join": (protocol.Introduction, lambda silo, message: self._join(silo, session, message)),
            "heartbeat": (protocol.Heartbeat, self._heartbeat),
            "order": (protocol.Heartbeat, self._order),
            "score": (Score, self._score),
            "offer": (Offer, self._offer),
            "shares": (Shares, self._shares),
            "masked": (Upload, self._masked),
            "reveal": (Reveal, self._reveal),
            "decline": (protocol.Decline, self._decline),
            "leave": (protocol.Leave, self._leave),
        }
        if request not in handlers:
            raise Refused("invalid", f"there is no request {request!r}")
        # After a restart, a silo in the middle of its round is alive long before it joins again.
        if request == "heartbeat" and self.silos[silo].session is None:
            self.silos[silo].last_seen = time.monotonic()
        elif request != "join":
            self._check_session(silo, session)
        kind, handle = handlers[request]
        reply = handle(silo, protocol.parsed(kind, content))
        return reply.model_dump() if reply else {}

    def _check_session(self, silo: str, session: str) -> None:
        with self.changed:
            presence = self.silos[silo]
            if presence.session is None:
                raise Refused("rejoin", "the coordinator has been started again")
            if presence.session != session:
                raise Refused("denied", f"another process has joined as {silo}; run one at a time")
            presence.last_seen = time.monotonic()

    @contextmanager
    def _changing(self) -> Iterator[Sitting]:
        with self.changed:
            yield self.sitting
            self.changed.notify_all()

    def _join(self, silo: str, session: str, introduction: protocol.Introduction) -> None:
        complaint = self.plan.outline.differences(introduction.outline)
        if not complaint and self.lora_alpha and introduction.lora_alpha not in (None, self.lora_alpha):
            complaint = f"its lora_alpha is {introduction.lora_alpha:g} where {self.lora_alpha:g} is due"
        if complaint:
            self._records.remark(message := f"the model of {silo} is not the federation's: {complaint}")
            raise Refused("invalid", f"{message}; use the coordinator's task and --set values")
        self.on_join(silo)
        with self._changing() as sitting:
            presence = self.silos[silo]
            presence.session, presence.last_seen, presence.left = session, time.monotonic(), None
            presence.system, presence.layout = introduction.system, introduction.layout
            presence.out_of_budget = None
            sitting.round.refused.pop(silo, None)
        self._records.joined(silo, introduction.system, introduction.layout)

    def _heartbeat(self, silo: str, heartbeat: protocol.Heartbeat) -> None:
        presence = self.silos[silo]
        presence.heartbeat = protocol.Heartbeat(
            phase=heartbeat.phase, usage=heartbeat.usage or presence.heartbeat.usage
        )

    def _order(self, silo: str, heartbeat: protocol.Heartbeat) -> Order:
        self._heartbeat(silo, heartbeat)
        with self.changed:
            sitting, closed = self.sitting, self.sitting.closed
            known: dict[str, Any] = {"model": closed.number, "parcel": closed.model, "packed": closed.packed}
            if sitting.is_open and sitting.wants_scores and silo not in sitting.scores:
                return Order(do="score", **known)
            if closed.number >= self.last_round:
                return Order(do="finish", **known)
            if host := sitting.host:
                if not (sitting.is_open and silo in (host.step or sitting.round).missing):
                    return Order(do="wait")
                known["briefing"] = host.briefing(silo)
                if host.step:
                    return Order(do=host.phase, **known)
            if sitting.is_open and silo in sitting.round.missing:
                return Order(do="train", last_counted=closed.last_counted.get(silo, 0), **known)
        return Order(do="wait")

    def _stamp(self, sitting: Sitting, silo: str, moment: str) -> None:
        sitting.seconds[silo].setdefault(moment, time.monotonic() - sitting.round.opened_at)

    def _score(self, silo: str, score: Score) -> None:
        with self._changing() as sitting:
            if sitting.is_open and score.model == sitting.closed.number and silo not in sitting.scores:
                self._store.note(sitting.round.number, silo, score)
                sitting.scores[silo] = score

    def _leave(self, silo: str, leave: protocol.Leave) -> None:
        with self._changing():
            self.silos[silo].left = leave.reason or "finished"
        if leave.reason:
            self._records.remark(f"{silo} has left: {leave.reason}")

    def _offer(self, silo: str, offer: Offer) -> Receipt:
        """Asked before the chunks and after them. Asking once more changes nothing."""
        key = self.key_of(silo)
        with self._offering[silo]:
            if (sitting := self._sitting_for(silo, offer)) is None:
                return Receipt(next_chunk=None)
            self._stamp(sitting, silo, "offered")
            if offer.work.out_of_budget and offer.work.failure:
                with self._changing():
                    self.silos[silo].out_of_budget = sitting.round.refused[silo] = offer.work.failure
                return Receipt(next_chunk=None)
            if complaint := update_checks.of_offer(offer, self.plan, self._rules.max_weight):
                self._refuse(sitting, silo, complaint)
            if sitting.host:
                complaint = self._fault_of_advert(silo, key, offer)
            elif not (incoming := self._incoming(sitting, silo, offer.parcel)).is_whole:
                return Receipt(next_chunk=incoming.next_chunk)
            else:
                model = FlatFile(self._store.round_folder(sitting.closed.number) / MODEL)
                complaint = update_checks.of_file(incoming.path, model, self.plan, self._rules.max_value)
            if complaint:
                self._refuse(sitting, silo, complaint)
            self._stamp(sitting, silo, "sent")
            with self._changing():
                self._sitting_for(silo, offer)
                accepted = Accepted(offer=offer, key=key, seconds=sitting.seconds[silo])
                self._store.note(offer.round, silo, accepted)
                sitting.accepted[silo] = accepted
                sitting.round.accepted.add(silo)
            return Receipt(next_chunk=None)

    def _incoming(self, sitting: Sitting, silo: str, parcel: Parcel) -> Incoming:
        if (incoming := sitting.incoming.get(silo)) is None or incoming.parcel != parcel:
            if incoming:
                incoming.abandon()
            incoming = sitting.incoming[silo] = Incoming(
                self._store.update_file(sitting.round.number, silo), parcel
            )
        return incoming

    def _fault_of_advert(self, silo: str, key: str | None, offer: Offer) -> str | None:
        """Found here, it cannot make the other silos stop."""
        author = offer.advert and keys.author_of(offer.advert, self.authority)
        if not (offer.advert and author and author.name == silo and key in (None, author.fingerprint)):
            return "it has no keys for secure aggregation that are signed by this silo"
        claim, weight = offer.advert.claim, update_checks.weight_of(offer.work, self.plan.weighting)
        if (claim.run, claim.round, claim.weight, claim.distance) != (
            self.plan.run,
            offer.round,
            weight,
            offer.work.distance,
        ):
            return "its keys are signed for another round or weight"
        return None

    def _host_for(self, silo: str, answer: Answer, phase: Phase | None) -> Host | None:
        """None for an answer that has come already, or too late. The silo's next order tells it what is due."""
        host = self.sitting.host
        return host if host and self.sitting.is_open and host.awaits(silo, answer, phase) else None

    def _shares(self, silo: str, shares: Shares) -> None:
        with self._changing():
            if host := self._host_for(silo, shares, "share"):
                host.take_shares(silo, shares.sealed)

    def _reveal(self, silo: str, reveal: Reveal) -> None:
        with self._changing():
            if host := self._host_for(silo, reveal, "unmask"):
                host.take_reveal(silo, reveal.shares)

    def _decline(self, silo: str, decline: protocol.Decline) -> None:
        with self._changing():
            if (host := self._host_for(silo, decline, None)) and host.step:
                host.step.refused[silo] = decline.reason
                self._records.remark(f"{silo} drops out of round {decline.round}: {decline.reason}")

    def _masked(self, silo: str, upload: Upload) -> Receipt:
        with self._offering[silo]:
            with self.changed:
                sitting, due = self.sitting, FixedPoint(self.plan).forms if self.plan.secure_range else {}
                if not self._host_for(silo, upload, "mask"):
                    return Receipt(next_chunk=None)
            if not (complaint := update_checks.of_size(upload.parcel, due)):
                if not (incoming := self._incoming(sitting, silo, upload.parcel)).is_whole:
                    return Receipt(next_chunk=incoming.next_chunk)
                complaint = update_checks.of_forms(incoming.path, due)
            with self._changing():
                if complaint:
                    self._decline(
                        silo, protocol.Decline(round=upload.round, attempt=upload.attempt, reason=complaint)
                    )
                elif host := self._host_for(silo, upload, "mask"):
                    host.take_upload(silo, upload.parcel)
                    sitting.accepted[silo].seconds["sent"] = max(
                        sitting.accepted[silo].seconds["sent"], time.monotonic() - sitting.round.opened_at
                    )
            return Receipt(next_chunk=None)

    def _sitting_for(self, silo: str, offer: Offer) -> Sitting | None:
        """None if the silo's update for that round has been accepted already."""
        with self.changed:
            sitting, state = self.sitting, self.sitting.round
            if sitting.closed.last_counted.get(silo) == offer.round or (
                offer.round == state.number and silo in state.accepted
            ):
                return None
            if not sitting.is_open or (offer.round, offer.model) != (
                state.number,
                sitting.closed.model.digest,
            ):
                complaint = "it is stale, since that is not the open round"
            elif offer.recipe != self._recipe:
                complaint = "it was trained under earlier settings"
            elif (host := sitting.host) and (
                host.step or (offer.advert and _attempt_of(offer) != host.attempt)
            ):
                complaint = "it comes after the round's keys were exchanged"
            elif silo in state.refused:
                raise Refused("update", state.refused[silo])
            elif silo not in state.selected:
                complaint = "the silo is not selected for that round"
            else:
                return sitting
        raise Refused("stale", self._records.refused(silo, offer.round, complaint))

    def _refuse(self, sitting: Sitting, silo: str, complaint: str) -> NoReturn:
        message = self._records.refused(silo, sitting.round.number, complaint)
        if incoming := sitting.incoming.pop(silo, None):
            incoming.abandon()
            incoming.path.unlink(missing_ok=True)
        with self._changing():
            sitting.round.refused[silo] = message
        raise Refused("update", message)

    def chunk_to_send(self, silo: str, session: str, digest: str, chunk: int) -> tuple[Path, int, int]:
        """The file, and the offset and length in it."""
        self._check_session(silo, session)
        closed = self.sitting.closed
        files = {
            self._store.round_folder(closed.number) / MODEL: closed.model,
            self._store.folder / FROZEN: self.plan.frozen,
        }
        if closed.packed:
            files[self._store.round_folder(closed.number) / PACKED] = closed.packed.parcel
        for path, parcel in files.items():
            if parcel.digest == digest and 0 <= chunk < len(parcel.chunks):
                self.silos[silo].bytes_down += parcel.span(chunk)[1]
                return path, *parcel.span(chunk)
        raise Refused("stale", "that model has been replaced by a newer one")

    def chunk_to_receive(self, silo: str, session: str, digest: str, chunk: int) -> ChunkWriter:
        self._check_session(silo, session)
        incoming = self.sitting.incoming.get(silo)
        if incoming is None or incoming.parcel.digest != digest:
            raise Refused("again", "no update of that digest has been offered in this round")
        writer = incoming.begin(chunk)
        self.silos[silo].bytes_up += incoming.parcel.span(chunk)[1]
        return writer
