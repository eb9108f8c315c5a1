"""A round under secure aggregation. Silos first train and send their keys; `SecAggServer` then runs its phases."""

import time
from collections.abc import Mapping
from typing import Any

from oarlock.errors import BadInput
from oarlock.federation import update_checks
from oarlock.federation.coordinator.aggregation import MODEL, Update
from oarlock.federation.coordinator.round_protocol import ALL_SILOS, Handlers, RoundProtocol, RoundRules
from oarlock.federation.coordinator.store import ClosedRound
from oarlock.federation.flat_files import FlatFile
from oarlock.federation.privacy.secure import keys
from oarlock.federation.privacy.secure.masks import FixedPoint
from oarlock.federation.privacy.secure.messages import Answer, Reveal, Shares
from oarlock.federation.privacy.secure.server import SecAggServer, SecurePhase
from oarlock.federation.protocol import Decline, FileManifest, UpdateHeader, Upload, UploadAck
from oarlock.federation.strategies.base import Aggregator


def _attempt_of(header: UpdateHeader) -> str | None:
    return header.advert.claim.attempt if header.advert else None


class SecureRound(RoundProtocol):
    def __init__(self, rules: RoundRules, closed: ClosedRound, selected: list[str]) -> None:
        super().__init__(rules, closed, selected)
        now = time.monotonic()
        self._secagg = secagg = SecAggServer(rules.store, self.number, rules.run_config, rules.settings, now)
        if not self.accepted.keys() >= set(secagg.cohort):
            secagg.start_over(now)
        self.accepted = {
            silo: each for silo, each in self.accepted.items() if _attempt_of(each.offer) == secagg.attempt
        }
        self.tracker.accepted = set(self.accepted)
        self._is_decided = False

    @property
    def handlers(self) -> Handlers:
        return {
            "shares": (Shares, self._shares),
            "masked": (Upload, self._masked),
            "reveal": (Reveal, self._reveal),
            "decline": (Decline, self._decline),
        }

    @property
    def is_training(self) -> bool:
        return self._secagg.step is None

    def instruction_for(self, silo: str) -> dict[str, Any] | None:
        if (step := self._secagg.step) is None:
            fields = super().instruction_for(silo)
        else:
            is_due = self.is_open and bool(self.tracker.selected) and silo in step.missing
            fields = {"do": self._secagg.phase} if is_due else None
        return fields and fields | {"briefing": self._secagg.briefing(silo)}

    def _is_late(self, header: UpdateHeader) -> bool:
        return not self.is_training or _attempt_of(header) not in (None, self._secagg.attempt)

    def _receive(self, silo: str, key: str | None, header: UpdateHeader) -> None:
        """Check the silo's signed keys here, so that bad ones never reach the other silos, which would stop."""
        run_config = self._rules.run_config
        author = header.advert and keys.author_of(header.advert, self._rules.members.authority)
        if not (header.advert and author and author.name == silo and key in (None, author.fingerprint)):
            self._refuse(silo, "it has no keys for secure aggregation that are signed by this silo")
        claim, weight = header.advert.claim, update_checks.weight_of(header.work, run_config.weighting)
        due = run_config.run, header.round, weight, header.work.distance
        if (claim.run, claim.round, claim.weight, claim.distance) != due:
            self._refuse(silo, "its keys are signed for another round or weight")

    def can_close(self, alive: list[str]) -> bool:
        """Enough headers only begin the secure phases. True once the sum can be unmasked, or the round is void."""
        if self.is_training:
            if self.tracker.can_close(now := time.monotonic(), alive):
                adverts = {silo: self.accepted[silo].offer.advert for silo in self.tracker.accepted}
                self._secagg.begin({silo: each for silo, each in adverts.items() if each}, now)
                self._rules.announce()
            return False
        self._is_decided = self._is_decided or self._advance(alive)
        return self._is_decided

    def _advance(self, alive: list[str]) -> bool:
        secagg, tracker, now, phase = self._secagg, self.tracker, time.monotonic(), self._secagg.phase
        if shortfall := secagg.shortfall(alive, set(self._rules.members.expected()) - self.disowned()):
            outcome = (
                "is void, and leaves the model as it was"
                if secagg.survivors
                else "begins again with new keys"
            )
            self._rules.records.abandoned(self.number, f"in its {phase} phase, {shortfall}", outcome)
            tracker.accepted = set()
            if secagg.survivors:
                self._refuse_if_redone()
                return True
            secagg.start_over(now)
            tracker.begun_again_at = now
        elif not secagg.advance(now, alive):
            return False
        elif phase == "unmask":
            tracker.accepted = set(secagg.survivors)
            return True
        self._rules.announce()
        return False

    def _refuse_if_redone(self) -> None:
        """After a rewind, all the rounds that were undone would be void in turn."""
        store = self._rules.store
        model = store.round_folder(self.closed.number) / MODEL
        if any(store.folder.glob(f"undone/*/rounds/{self.number}")):
            raise BadInput(
                f"round {self.number} was unmasked once before the run went back, and silos unmask a round for "
                f"the same silos only; begin another run with --init-from {model}"
            )

    def hindrance(self, alive: list[str], absences: Mapping[str, str]) -> str | None:
        if (step := self._secagg.step) is None:
            return super().hindrance(alive, absences)
        found = None if self._is_decided else step.hindrance(time.monotonic(), alive, absences)
        return found and f"in its {self._secagg.phase} phase, {found}"

    def updates(self, model: FlatFile, weights: Mapping[str, float], aggregator: Aggregator) -> list[Update]:
        if (unmasked := self._secagg.unmasked(model)) is None:
            self._rules.records.warn(
                f"round {self.number} is void: the silos' shares do not make the keys that they announced"
            )
            return []
        total, scale = sum(weights.values()), 1.0
        if self._rules.run_config.is_normalised:
            shares = [weight / total for weight in weights.values()]
            distances = [self.accepted[silo].offer.work.distance for silo in weights]
            scale = sum(aggregator._parameter_shares(shares, distances))
        return [Update(ALL_SILOS, total, 1.0, unmasked, scale)]

    def upload_of(self, silo: str) -> FileManifest:
        return self._secagg.uploads[silo]

    def _awaits(self, silo: str, answer: Answer, phase: SecurePhase | None) -> bool:
        """False if the answer is a duplicate or too late. The silo's next instruction tells it what is due.

        The caller holds the lock, and the main loop looks again once that is released.
        """
        self._rules.changed.notify_all()
        return self.is_open and self._secagg.awaits(silo, answer, phase)

    def _shares(self, silo: str, shares: Shares) -> None:
        with self._rules.changed:
            if self._awaits(silo, shares, "share"):
                self._secagg.take_shares(silo, shares.sealed)

    def _reveal(self, silo: str, reveal: Reveal) -> None:
        with self._rules.changed:
            if self._awaits(silo, reveal, "unmask"):
                self._secagg.take_reveal(silo, reveal.shares)

    def _decline(self, silo: str, decline: Decline) -> None:
        with self._rules.changed:
            if self._awaits(silo, decline, None) and self._secagg.step:
                self._secagg.step.refused[silo] = decline.reason
                self._rules.records.warn(f"{silo} drops out of round {decline.round}: {decline.reason}")

    def _masked(self, silo: str, upload: Upload) -> UploadAck:
        with self._upload_locks[silo]:
            with self._rules.changed:
                if not self._awaits(silo, upload, "mask"):
                    return UploadAck(next_chunk=None)
            due = FixedPoint(self._rules.run_config).specs
            if not (complaint := update_checks.check_size(upload.parcel, due)):
                if not (incoming := self._incoming(silo, upload.parcel)).is_complete:
                    return UploadAck(next_chunk=incoming.next_chunk)
                complaint = update_checks.check_specs(incoming.path, due)
            with self._rules.changed:
                if complaint:
                    self._decline(silo, Decline(round=upload.round, attempt=upload.attempt, reason=complaint))
                elif self._awaits(silo, upload, "mask"):
                    self._secagg.take_upload(silo, upload.parcel)
                    seconds = self.accepted[silo].seconds
                    seconds["sent"] = max(seconds["sent"], time.monotonic() - self.tracker.opened_at)
            return UploadAck(next_chunk=None)
