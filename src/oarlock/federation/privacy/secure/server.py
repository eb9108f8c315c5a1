"""The coordinator's side of secure aggregation: a state machine over the share, mask and unmask phases.

The service's lock guards it, and callers pass in the time. An attempt that loses too many silos before its
survivors are fixed has revealed nothing, and the round begins again with new keys. After that, silos unmask for no
other set of survivors, so the round can only finish or be void.
"""

import contextlib
import secrets
from collections.abc import Collection, Mapping
from typing import Literal

from pydantic import BaseModel, Field

from oarlock.config.federation import RoundSettings
from oarlock.errors import BadInput, listing
from oarlock.federation import stored
from oarlock.federation.coordinator.store import Store
from oarlock.federation.flat_files import FlatFile
from oarlock.federation.plan import RunConfig
from oarlock.federation.privacy.secure import keys, shamir
from oarlock.federation.privacy.secure.masks import FixedPoint, Mask, Unmasked
from oarlock.federation.privacy.secure.messages import LEAST_SURVIVORS, Advert, Answer, Briefing, threshold
from oarlock.federation.protocol import FileManifest, Refused
from oarlock.federation.rounds import RoundTracker
from oarlock.federation.transport.chunks import manifest_of

SecurePhase = Literal["share", "mask", "unmask"]


class _AttemptState(BaseModel):
    """The content of attempt.json, from which a restarted coordinator resumes."""

    recipe: str
    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    cohort: dict[str, Advert] = {}
    sealed: dict[str, dict[str, str]] = {}
    """By sender, then by receiver."""
    sharers: list[str] = []
    uploads: dict[str, FileManifest] = {}
    survivors: list[str] = []


class SecAggServer:
    def __init__(
        self, store: Store, number: int, run_config: RunConfig, settings: RoundSettings, now: float
    ) -> None:
        self._store, self._number, self._run_config, self._settings = store, number, run_config, settings
        self._path = store.inbox(number) / "attempt.json"
        self._attempt = _AttemptState(recipe=run_config.recipe)
        # Revealed shares never touch the disk. After a restart, the silos give them again.
        self._revealed: dict[str, Mapping[str, str]] = {}
        with contextlib.suppress(BadInput):
            found = stored.read(self._path, _AttemptState, "a secure round's state")
            files = {store.update_file(number, silo): manifest for silo, manifest in found.uploads.items()}
            if found.recipe == run_config.recipe and all(
                each.is_file() and manifest_of(each) == files[each] for each in files
            ):
                self._attempt = found
        self.step: RoundTracker | None = None
        """Tracks who has answered in the current phase. None until there is a cohort."""
        self._enter(now)

    @property
    def attempt(self) -> str:
        return self._attempt.id

    @property
    def phase(self) -> SecurePhase:
        return "unmask" if self._attempt.survivors else "mask" if self._attempt.sharers else "share"

    @property
    def survivors(self) -> list[str]:
        return self._attempt.survivors

    @property
    def cohort(self) -> Collection[str]:
        return self._attempt.cohort.keys()

    @property
    def uploads(self) -> Mapping[str, FileManifest]:
        return self._attempt.uploads

    def _enter(self, now: float) -> None:
        """Save the attempt, and start tracking the phase that it is in."""
        attempt, settings, shares = self._attempt, self._settings, threshold(len(self._attempt.cohort))
        stored.write(self._path, attempt)
        if attempt.survivors:
            self.step = RoundTracker(self._number, attempt.survivors, now, shares)
        elif attempt.cohort:
            asked, done = (
                (attempt.sharers, attempt.uploads) if attempt.sharers else (attempt.cohort, attempt.sealed)
            )
            least = max(LEAST_SURVIVORS, shares)
            self.step = RoundTracker(
                self._number,
                list(asked),
                now,
                settings.quorum,
                settings.round_timeout,
                set(done),
                least=least,
            )
        else:
            self.step = None

    def begin(self, cohort: Mapping[str, Advert], now: float) -> None:
        """Fix the cohort, and enter the share phase."""
        self._attempt.cohort = dict(sorted(cohort.items()))
        self._enter(now)

    def start_over(self, now: float) -> None:
        self._attempt, self._revealed = _AttemptState(recipe=self._run_config.recipe), {}
        self._enter(now)

    def briefing(self, silo: str) -> Briefing:
        attempt = self._attempt
        sealed = {sender: attempt.sealed[sender][silo] for sender in attempt.sharers}
        return Briefing(
            attempt=attempt.id,
            cohort=list(attempt.cohort.values()),
            sealed=sealed,
            survivors=attempt.survivors,
        )

    def awaits(self, silo: str, answer: Answer, phase: SecurePhase | None = None) -> bool:
        """Whether this answer is for the current attempt and phase, and the silo has not answered yet."""
        is_current = (answer.round, answer.attempt) == (self._number, self.attempt) and phase in (
            None,
            self.phase,
        )
        return is_current and self.step is not None and silo in self.step.missing

    def take_shares(self, silo: str, sealed: dict[str, str]) -> None:
        if sealed.keys() != self._attempt.cohort.keys():
            raise Refused("invalid", "its shares are not one for each silo of the cohort")
        self._attempt.sealed[silo] = sealed
        self._took(silo)

    def take_upload(self, silo: str, manifest: FileManifest) -> None:
        self._attempt.uploads[silo] = manifest
        self._took(silo)

    def take_reveal(self, silo: str, shares: Mapping[str, str]) -> None:
        if shares.keys() != set(self._attempt.sharers):
            raise Refused("invalid", "its shares are not one of each silo that has masked")
        self._revealed[silo] = shares
        self._took(silo)

    def _took(self, silo: str) -> None:
        assert self.step
        if self.phase != "unmask":
            stored.write(self._path, self._attempt)
        self.step.accepted.add(silo)

    def shortfall(self, alive: Collection[str], counting: Collection[str]) -> str | None:
        """Why this attempt cannot finish, or None. Only silos in `counting` may be in the sum."""
        step = self.step
        assert step
        if barred := [silo for silo in self.survivors if silo not in counting]:
            return f"the update of {listing(barred)} is in the sum, and no longer counts"
        step.accepted &= set(counting)
        step.refused |= {silo: "it no longer counts" for silo in step.selected if silo not in counting}
        # Without a quorum, wait for dead silos to return, as a plain round does; also once survivors are fixed.
        waits = not self._settings.quorum or self.phase == "unmask"
        left = len(step.accepted) + sum(waits or silo in alive for silo in step.missing)
        return f"{left} of the {step.needed} silos that it needs are left" if left < step.needed else None

    def advance(self, now: float, alive: Collection[str]) -> bool:
        """Close the current phase if it can be closed, and return whether it was."""
        step = self.step
        assert step
        if self.phase == "unmask":
            return len(step.accepted) >= step.needed
        if not step.can_close(now, alive):
            return False
        setattr(self._attempt, "survivors" if self.phase == "mask" else "sharers", sorted(step.accepted))
        self._enter(now)
        return True

    def unmasked(self, model: FlatFile) -> Unmasked | None:
        """Recover the secrets, and return the survivors' mean.

        None if the shares do not give the secrets that were announced.
        """
        attempt = self._attempt
        claims = {silo: advert.claim for silo, advert in attempt.cohort.items()}
        places, survivors = list(claims), [claims[silo] for silo in attempt.survivors]
        masks: list[Mask] = []
        for silo in attempt.sharers:
            secret = shamir.recover_secret(
                {places.index(by): bytes.fromhex(each[silo]) for by, each in self._revealed.items()}
            )
            if silo in attempt.survivors and keys.hash_of(secret) == claims[silo].seed_hash:
                masks.append((secret, -1))
            elif silo not in attempt.survivors and keys.public(secret) == claims[silo].mask_key:
                masks += [keys.pair_mask(secret, claims[silo], other) for other in survivors]
            else:
                return None
        uploads = [FlatFile(self._store.update_file(self._number, silo)) for silo in attempt.survivors]
        return Unmasked(FixedPoint(self._run_config), model, uploads, survivors, list(claims.values()), masks)
