"""The open round: the silos' scores of a global model, and the updates that they train from it.

`RoundProtocol` has what all rounds share. `PlainRound` takes updates as they are; secure_round.py takes them masked.
The service's lock guards the state, and is never held while an update is read.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from pydantic import BaseModel

from oarlock.config.federation import FederationSettings
from oarlock.errors import listing
from oarlock.federation import update_checks
from oarlock.federation.coordinator.aggregation import MODEL, Update
from oarlock.federation.coordinator.records import Records
from oarlock.federation.coordinator.sessions import Members
from oarlock.federation.coordinator.store import Accepted, ClosedRound, Store
from oarlock.federation.flat_files import FlatFile
from oarlock.federation.plan import RunConfig
from oarlock.federation.privacy import config as privacy_config
from oarlock.federation.protocol import FileManifest, Refused, Score, UpdateHeader, UploadAck
from oarlock.federation.rounds import RoundTracker
from oarlock.federation.strategies.base import Aggregator
from oarlock.federation.transport.chunks import IncomingFile

ALL_SILOS = "all silos"
"""The name of an update that stands for the whole round."""
Handlers = dict[str, tuple[type[BaseModel], Callable[[str, Any], BaseModel | None]]]
"""By request: its message's class, and what answers a silo's message."""


@dataclass(frozen=True)
class RoundRules:
    """What is the same for all the rounds of a run."""

    run_config: RunConfig
    recipe: str
    settings: FederationSettings
    store: Store
    records: Records
    members: Members
    changed: threading.Condition
    announce: Callable[[], None]
    """Tells the transports that there are new instructions."""


class RoundProtocol(ABC):
    def __init__(self, rules: RoundRules, closed: ClosedRound, selected: list[str]) -> None:
        """Open the round after `closed`, with any updates and scores that arrived for it before a restart."""
        self._rules, self.closed, self.number = rules, closed, closed.number + 1
        sent, settings = rules.store.accepted(self.number), rules.settings
        self.accepted = {silo: each for silo, each in sent.items() if each.offer.recipe == rules.recipe}
        if outdated := sorted(sent.keys() - self.accepted.keys()):
            rules.records.warn(
                f"the settings have changed, so {listing(outdated)} will do round {self.number} again"
            )
        self.tracker = RoundTracker(
            self.number,
            selected,
            time.monotonic(),
            settings.quorum,
            settings.round_timeout,
            set(self.accepted),
            least=privacy_config.least_updates(settings)[0],
        )
        self.scores = rules.store.noted(self.number, Score)
        self.is_open = True
        self.is_held = False
        """Nobody trains yet, since the scores may end the run."""
        self.incoming: dict[str, IncomingFile] = {}
        self._seconds: dict[str, dict[str, float]] = defaultdict(dict)
        self._upload_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    @property
    def handlers(self) -> Handlers:
        """The requests that this kind of round adds."""
        return {}

    @property
    def is_training(self) -> bool:
        """Whether it still takes updates' headers."""
        return True

    def instruction_for(self, silo: str) -> dict[str, Any] | None:
        """The fields of the silo's next `Instruction`, if the round has work for it."""
        return {"do": "train"} if self.is_open and not self.is_held and silo in self.tracker.missing else None

    @abstractmethod
    def can_close(self, alive: list[str]) -> bool:
        """Advance as far as the answers allow, and say whether the round can be finalized."""

    def hindrance(self, alive: list[str], absences: Mapping[str, str]) -> str | None:
        return self.tracker.hindrance(time.monotonic(), alive, absences)

    @abstractmethod
    def updates(self, model: FlatFile, weights: Mapping[str, float], aggregator: Aggregator) -> list[Update]:
        """The inputs to the aggregation, for the silos in `weights`. Without any, the round is void."""

    @abstractmethod
    def upload_of(self, silo: str) -> FileManifest:
        """What came from a silo that counts."""

    @abstractmethod
    def _receive(self, silo: str, key: str | None, header: UpdateHeader) -> int | None:
        """Return the next chunk to ask for, or None once the update is complete and sound. May call `_refuse`."""

    def disowned(self) -> set[str]:
        """The silos whose key has been revoked or replaced since their update came."""
        key_of = self._rules.members.key_of
        return {silo for silo in self.tracker.accepted if self.accepted[silo].key != key_of(silo)}

    def take_score(self, silo: str, score: Score) -> None:
        if self.is_open and score.model == self.closed.number and silo not in self.scores:
            self._rules.store.note(self.number, silo, score)
            self.scores[silo] = score

    def take_header(self, silo: str, header: UpdateHeader) -> UploadAck:
        """Check an update's header and ask for the next missing chunk, or accept the update once it is complete.

        A silo sends the header before the chunks and after them. Sending it once more changes nothing.
        """
        rules, key = self._rules, self._rules.members.key_of(silo)
        with self._upload_locks[silo]:
            if not self.wants(silo, header):
                return UploadAck(next_chunk=None)
            self._stamp(silo, "offered")
            if complaint := update_checks.check_header(header, rules.run_config, rules.settings.max_weight):
                self._refuse(silo, complaint)
            if (chunk := self._receive(silo, key, header)) is not None:
                return UploadAck(next_chunk=chunk)
            self._stamp(silo, "sent")
            with rules.changed:
                self.wants(silo, header)
                # The tensors' specs have been checked, and would be most of the note.
                offer = header.model_copy(update={"forms": {}})
                accepted = Accepted(offer=offer, key=key, seconds=self._seconds[silo])
                rules.store.note(header.round, silo, accepted)
                self.accepted[silo] = accepted
                self.tracker.accepted.add(silo)
                rules.changed.notify_all()
        return UploadAck(next_chunk=None)

    def wants(self, silo: str, header: UpdateHeader) -> bool:
        """False if this update has been accepted already. Raises `Refused` if it never will be."""
        tracker = self.tracker
        with self._rules.changed:
            if self.closed.last_counted.get(silo) == header.round or (
                header.round == self.number and silo in tracker.accepted
            ):
                return False
            if not self.is_open or (header.round, header.model) != (self.number, self.closed.model.digest):
                complaint = "it is stale, since that is not the open round"
            elif header.recipe != self._rules.recipe:
                complaint = "it was trained under earlier settings"
            elif self._is_late(header):
                complaint = "it comes after the round's keys were exchanged"
            elif silo in tracker.refused:
                raise Refused("update", tracker.refused[silo])
            elif not tracker.selected:
                raise Refused("stale", f"the run has ended, so round {header.round} is not needed")
            elif silo not in tracker.selected:
                complaint = "the silo is not selected for that round"
            else:
                return True
        raise Refused("stale", self._rules.records.refused(silo, header.round, complaint))

    def _is_late(self, header: UpdateHeader) -> bool:
        return False

    def _stamp(self, silo: str, moment: str) -> None:
        self._seconds[silo].setdefault(moment, time.monotonic() - self.tracker.opened_at)

    def _incoming(self, silo: str, manifest: FileManifest) -> IncomingFile:
        if (incoming := self.incoming.get(silo)) is None or incoming.manifest != manifest:
            if incoming:
                incoming.abandon()
            path = self._rules.store.update_file(self.number, silo)
            incoming = self.incoming[silo] = IncomingFile(path, manifest)
        return incoming

    def _refuse(self, silo: str, complaint: str) -> NoReturn:
        message = self._rules.records.refused(silo, self.number, complaint)
        if incoming := self.incoming.pop(silo, None):
            incoming.abandon()
            incoming.path.unlink(missing_ok=True)
        with self._rules.changed:
            self.tracker.refused[silo] = message
            self._rules.changed.notify_all()
        raise Refused("update", message)


class PlainRound(RoundProtocol):
    """The coordinator sees each silo's update, and checks its values."""

    def _receive(self, silo: str, key: str | None, header: UpdateHeader) -> int | None:
        if not (incoming := self._incoming(silo, header.parcel)).is_complete:
            return incoming.next_chunk
        rules = self._rules
        model = FlatFile(rules.store.round_folder(self.closed.number) / MODEL)
        if complaint := update_checks.check_file(
            incoming.path, model, rules.run_config, rules.settings.max_value
        ):
            self._refuse(silo, complaint)
        return None

    def can_close(self, alive: list[str]) -> bool:
        return self.tracker.can_close(time.monotonic(), alive)

    def updates(self, model: FlatFile, weights: Mapping[str, float], aggregator: Aggregator) -> list[Update]:
        store, run_config = self._rules.store, self._rules.run_config
        return [
            Update(
                silo,
                weight,
                self.accepted[silo].offer.work.distance,
                update_checks.readable(store.update_file(self.number, silo), model, run_config),
            )
            for silo, weight in weights.items()
        ]

    def upload_of(self, silo: str) -> FileManifest:
        return self.accepted[silo].offer.parcel
