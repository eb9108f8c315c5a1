"""The messages of a secure round, which begins with each silo's `Advert` in its update's header."""

from typing import Annotated

from pydantic import BaseModel, Field

LEAST_SURVIVORS = 3

Key = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Hex = Annotated[str, Field(pattern="^([0-9a-f]{2})+$", max_length=512)]
AttemptId = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]


def threshold(cohort: int) -> int:
    """How many shares recover a secret.

    It is over half of the cohort, and each silo reveals a share of only one of another's two secrets, so the
    coordinator cannot recover both.
    """
    return cohort // 2 + 1


class Claim(BaseModel):
    """What a silo signs: its public keys and its weight, for one attempt at one round."""

    run: str
    round: int
    attempt: AttemptId
    silo: str
    weight: Annotated[float, Field(allow_inf_nan=False)]
    distance: Annotated[float, Field(allow_inf_nan=False)]
    mask_key: Key
    seal_key: Key
    seed_hash: Key

    @property
    def context(self) -> bytes:
        return f"{self.run}/{self.round}/{self.attempt}".encode()

    def signed_bytes(self) -> bytes:
        keys = (self.mask_key, self.seal_key, self.seed_hash)
        return "/".join(
            [self.context.decode(), self.silo, self.weight.hex(), self.distance.hex(), *keys]
        ).encode()


class Advert(BaseModel):
    """A `Claim`, with its signature and the signer's certificate."""

    claim: Claim
    signature: Hex
    certificate: Annotated[str, Field(max_length=8192)]


class Briefing(BaseModel):
    """What the coordinator relays to a silo for its next phase.

    Each field is empty until the phase that fills it has closed.
    """

    attempt: AttemptId
    cohort: list[Advert] = []
    sealed: dict[str, Hex] = {}
    """The encrypted shares for this silo, by sender."""
    survivors: list[str] = []


class Answer(BaseModel):
    """The base of a silo's answers in the secure phases."""

    round: int
    attempt: AttemptId


class Shares(Answer):
    sealed: dict[str, Hex]
    """The encrypted shares, by receiver: one for each silo of the cohort."""


class Reveal(Answer):
    shares: dict[str, Hex]
    """A share of each survivor's seed, and of the mask key of each silo that dropped out."""
