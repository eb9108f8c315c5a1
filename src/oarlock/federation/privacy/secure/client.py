"""A silo's side of secure aggregation.

Its secrets are saved beside its update, so a restart resumes in the same phase.
"""

import contextlib
import hashlib
from pathlib import Path

from pydantic import BaseModel

from oarlock import secret_random
from oarlock.errors import BadInput, TrainingFailed, listing
from oarlock.federation import stored
from oarlock.federation.flat_files import FlatFile
from oarlock.federation.pki.signatures import Credentials
from oarlock.federation.plan import RunConfig
from oarlock.federation.privacy.secure import keys, shamir
from oarlock.federation.privacy.secure.masks import FixedPoint
from oarlock.federation.privacy.secure.messages import LEAST_SURVIVORS, Advert, Briefing, Claim, threshold
from oarlock.federation.protocol import UpdateHeader
from oarlock.federation.update_checks import weight_of

MASKED, SECRETS = "masked.safetensors", "secrets.json"


class Declined(Exception):
    """This silo cannot go on in this attempt, and counts as having dropped out."""


class _Secrets(BaseModel):
    advert: Advert
    update: str
    """The digest of the only update that these secrets may mask. Two under one mask would reveal their difference."""
    mask_key: str
    seal_key: str
    seed: str
    cohort: str | None = None
    """The cohort's digest. Like `sharers`, it is fixed by its first use."""
    sharers: list[str] | None = None


class _Survivors(BaseModel):
    silos: list[str]


def _breach(what: str) -> TrainingFailed:
    return TrainingFailed(
        f"the coordinator breaks the rules of secure aggregation, so this silo stops: {what}"
    )


class SecAggClient:
    """Answers each phase of one attempt at a secure round, after checking that the coordinator follows the protocol."""

    def __init__(
        self,
        run_config: RunConfig,
        credentials: Credentials,
        folder: Path,
        header: UpdateHeader,
        attempt: str,
    ) -> None:
        """`folder` is the round's, and `header` describes the unmasked update in it."""
        self._run_config, self._credentials, self._folder, self._header = (
            run_config,
            credentials,
            folder,
            header,
        )
        self._attempt = attempt

    def _secrets(self) -> _Secrets:
        with contextlib.suppress(BadInput):
            found = stored.read(self._folder / SECRETS, _Secrets, "a round's secrets")
            if (found.advert.claim.attempt, found.update) == (self._attempt, self._header.parcel.digest):
                return found
        raise Declined("it has lost its keys for this round")

    def _keep(self, secrets: _Secrets) -> None:
        stored.write(self._folder / SECRETS, secrets, private=True)

    def advertise(self) -> Advert:
        """Make this attempt's secrets, unless they exist, and return the signed public keys."""
        with contextlib.suppress(Declined):
            # Signed afresh, since the silo may have a new identity by now.
            return keys.advertised(self._secrets().advert.claim, self._credentials)
        mask_key, seal_key, seed = (secret_random.new_key() for _ in range(3))
        claim = Claim(
            run=self._run_config.run,
            round=self._header.round,
            attempt=self._attempt,
            silo=self._credentials.name,
            weight=weight_of(self._header.work, self._run_config.weighting),
            distance=self._header.work.distance,
            mask_key=keys.public(mask_key),
            seal_key=keys.public(seal_key),
            seed_hash=keys.hash_of(seed),
        )
        advert, digest = keys.advertised(claim, self._credentials), self._header.parcel.digest
        self._keep(
            _Secrets(
                advert=advert,
                update=digest,
                mask_key=mask_key.hex(),
                seal_key=seal_key.hex(),
                seed=seed.hex(),
            )
        )
        return advert

    def _cohort(self, briefing: Briefing) -> tuple[_Secrets, dict[str, Claim]]:
        """Verify the cohort's signatures the first time, and later that it is still the same cohort."""
        secrets, claims = self._secrets(), {each.claim.silo: each.claim for each in briefing.cohort}
        own = secrets.advert.claim
        digest = hashlib.sha256(b"\n".join(each.claim.signed_bytes() for each in briefing.cohort)).hexdigest()
        if secrets.cohort == digest:
            return secrets, claims
        if secrets.cohort:
            raise Declined("the cohort is not the one that it shared its secrets with")
        if claims.get(own.silo) != own:
            raise Declined("the cohort has other keys for it than its own")
        for advert in briefing.cohort:
            claim = advert.claim
            sound = claim.context == own.context and claim.weight > 0 and claim.distance >= 0
            if not (sound and keys.author_of(advert, self._credentials.authority)):
                raise _breach(f"the keys of {claim.silo!r} are not signed by it for this round")
        if not LEAST_SURVIVORS <= len(claims) == len(briefing.cohort):
            raise _breach(f"the cohort has {len(claims)} different silos")
        self._keep(secrets := secrets.model_copy(update={"cohort": digest}))
        return secrets, claims

    def share(self, briefing: Briefing) -> dict[str, str]:
        """Split the seed and the mask key into shares, and encrypt a pair for each silo of the cohort."""
        secrets, cohort = self._cohort(briefing)
        of_seed, of_key = (
            shamir.split_secret(bytes.fromhex(each), len(cohort), threshold(len(cohort)))
            for each in (secrets.seed, secrets.mask_key)
        )
        return {
            silo: keys.seal(first + second, bytes.fromhex(secrets.seal_key), secrets.advert.claim, claim)
            for (silo, claim), first, second in zip(cohort.items(), of_seed, of_key, strict=True)
        }

    def _check_enough(self, silos: list[str], among: list[str], cohort: int) -> None:
        enough = len(set(silos)) == len(silos) >= max(LEAST_SURVIVORS, threshold(cohort))
        if not (enough and self._credentials.name in silos and set(silos) <= set(among)):
            raise _breach(f"it would sum the updates of {listing(map(repr, silos), 12) or 'no silo'} alone")

    def mask(self, briefing: Briefing, update: FlatFile, model: FlatFile) -> Path:
        """Write the masked update, and return its path. Repeating it gives the same bytes."""
        (secrets, cohort), sharers = self._cohort(briefing), sorted(briefing.sealed)
        self._check_enough(sharers, list(cohort), len(cohort))
        if secrets.sharers not in (None, sharers):
            raise Declined("it has masked its update for other silos")
        self._keep(secrets.model_copy(update={"sharers": sharers}))
        own, key = secrets.advert.claim, bytes.fromhex(secrets.mask_key)
        masks = [keys.pair_mask(key, own, cohort[silo]) for silo in sharers if silo != own.silo]
        masks.append((bytes.fromhex(secrets.seed), 1))
        FixedPoint(self._run_config).write_masked(
            update, model, self._folder / MASKED, (own, list(cohort.values())), masks
        )
        return self._folder / MASKED

    def reveal(self, briefing: Briefing, record: Path) -> dict[str, str]:
        """For each silo, reveal the share of its seed if it survived, or else of its mask key; never both.

        The survivors are saved in `record`, which outlasts the round, and no other set is ever unmasked: sums over
        two sets of silos would reveal the updates in which they differ.
        """
        (secrets, cohort), survivors = self._cohort(briefing), sorted(briefing.survivors)
        if secrets.sharers != sorted(briefing.sealed):
            raise Declined("it has masked its update for other silos")
        self._check_enough(survivors, sorted(briefing.sealed), len(cohort))
        if not record.exists():
            stored.write(record, _Survivors(silos=survivors))
        elif stored.read(record, _Survivors, "a round's survivors").silos != survivors:
            raise Declined("it has unmasked this round for other survivors")
        shares = {}
        for silo, sealed in briefing.sealed.items():
            both = keys.unseal(sealed, bytes.fromhex(secrets.seal_key), secrets.advert.claim, cohort[silo])
            if both is None or len(both) != 2 * shamir.SHARE_BYTES:
                raise Declined(f"it cannot read its share from {silo}")
            shares[silo] = (
                both[: shamir.SHARE_BYTES] if silo in survivors else both[shamir.SHARE_BYTES :]
            ).hex()
        return shares
