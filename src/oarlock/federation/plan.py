"""The plan: the first message that a silo gets, with all that it needs to set itself up for a run.

As in protocol.py, field names are the wire format and feed digests, so they must not change.
"""

import hashlib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from oarlock.config.federation import Weighting
from oarlock.config.training import Noise, Positive, PrivacySettings
from oarlock.federation.protocol import (
    PROTOCOL,
    FileManifest,
    LocalRule,
    ModelSchema,
    Name,
    TaskIdentity,
    Text,
    Unsigned,
)


class Clipping(BaseModel):
    """How each silo clips its own update."""

    norm: Positive
    private: bool
    """Whether noise is added at all, by the silo or by the coordinator."""
    noise: Noise | None
    """The noise multiplier, if the silo adds the noise."""


class CompressionConfig(BaseModel):
    """The codec for one direction. `share` is the fraction of values that "topk" keeps."""

    kind: Literal["bf16", "int8", "topk"]
    share: Annotated[Positive, Field(le=1)]


class Study(BaseModel):
    """What a silo is told of a run beyond what decides its updates. Older silos ignore it."""

    name: Name | None = None
    start: Text
    """A random id, which is new at each start of the coordinator."""
    task: TaskIdentity
    settings: dict[str, Any]
    """The run's settings beside those of training."""


class StrategyIdentity(BaseModel):
    """The user's `Strategy`, of which each silo needs its own copy."""

    name: Text
    file: Text | None


_ADDED_LATER = (
    *("secure_range", "clipping", "packed_updates", "packed_models", "preprocessing"),
    *("first_local", "strategy"),
)


class RunConfig(BaseModel):
    """All that a silo needs to set itself up for a run: settings and shapes, never code."""

    protocol: int = PROTOCOL
    run: Annotated[str, Field(pattern="^[0-9a-f]{8,64}$")]
    outline: ModelSchema
    frozen: FileManifest
    defaults: dict[str, Any]
    """The training settings that the coordinator's task has as defaults."""
    given: dict[str, Any]
    """The training settings that the coordinator's user set explicitly."""
    rounds: Unsigned
    local_epochs: Unsigned | None
    local_steps: Unsigned | None
    local_rule: LocalRule
    prox_mu: float
    keep_optimizer: bool
    weighting: Weighting
    secure_range: Positive | None = None
    """The largest change that fixed point can hold. It is set only under secure aggregation."""
    clipping: Clipping | None = None
    packed_updates: CompressionConfig | None = None
    packed_models: CompressionConfig | None = None
    preprocessing: dict[str, Any] | None = None
    """The `preprocessing_state()` of the coordinator's task, which every silo's task takes over."""
    first_local: FileManifest | None = None
    """The initial values of the local tensors."""
    strategy: StrategyIdentity | None = None
    study: Study | None = None

    @model_validator(mode="after")
    def _has_sound_privacy_settings(self) -> Self:
        _ = self.privacy
        return self

    @property
    def privacy(self) -> PrivacySettings:
        sent = self.defaults | self.given
        return PrivacySettings(**{name: sent[name] for name in PrivacySettings.model_fields if name in sent})

    @property
    def length(self) -> str:
        """Such as "10 rounds of 1 local epoch"."""
        count, unit = (self.local_steps, "step") if self.local_steps else (self.local_epochs or 1, "epoch")
        return f"{self.rounds} round{'s' * (self.rounds != 1)} of {count} local {unit}{'s' * (count != 1)}"

    @property
    def silo_side(self) -> str:
        """The name of what the algorithm adds to a silo's steps, or "plain"."""
        return self.strategy.name if self.strategy else self.local_rule

    @property
    def is_normalised(self) -> bool:
        """Whether each silo's change is divided by how far its steps could go, as in FedNova."""
        return self.local_rule == "fednova"

    @property
    def digest(self) -> str:
        # Unused later fields are left out, so that a plain run has the digest that protocol 1 gives.
        unused = {name for name in _ADDED_LATER if getattr(self, name) is None}
        content = self.model_dump(exclude={"study", *unused})
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    @property
    def recipe(self) -> str:
        """A digest of all that decides a round's result.

        It leaves out `rounds`, so adding rounds keeps finished updates valid. It also leaves out `preprocessing`,
        which older silos do not know, and which never changes under one `run`.
        """
        return self.model_copy(update={"rounds": 0, "preprocessing": None}).digest
