"""What is said in a secure round, after each silo has announced its keys with its offer."""

from typing import Annotated

from pydantic import BaseModel, Field

LEAST_SURVIVORS = 3

Key = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Hex = Annotated[str, Field(pattern="^([0-9a-f]{2})+$", max_length=512)]
AttemptId = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]


def threshold(cohort: int) -> int:
    """Shares that make a secret. Over half, since each silo gives a share of only one of another's two secrets."""
    return cohort // 2 + 1


class Claim(BaseModel):
    """What a silo signs."""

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
    claim: Claim
    signature: Hex
    certificate: Annotated[str, Field(max_length=8192)]


class Briefing(BaseModel):
    """All that a silo needs for its next phase. Each list is empty until its phase has closed."""

    attempt: AttemptId
    cohort: list[Advert] = []
    sealed: dict[str, Hex] = {}
    """To this silo, from each one that has shared its secrets."""
    survivors: list[str] = []


class Answer(BaseModel):
    round: int
    attempt: AttemptId


class Shares(Answer):
    sealed: dict[str, Hex]
    """For each silo of the cohort."""


class Reveal(Answer):
    shares: dict[str, Hex]
    """Of each survivor's seed, and of the mask key of each silo that dropped out."""
