"""What the coordinator and a silo say to each other, on any transport. Each side checks what it receives."""

import hashlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, Field, ValidationError, model_validator

from oarlock.config.federation import Weighting
from oarlock.config.training import Noise, Positive, PrivacySettings
from oarlock.errors import TrainingFailed, listing
from oarlock.federation.privacy.secure.messages import Advert, Answer, Briefing

PROTOCOL = 1
EXTENDED_PROTOCOL = 2
"""Of a plan with masks, clipping or packing. The routes are the same, and a silo that knows only 1 refuses it."""
CHUNK_BYTES = 4 << 20
CONTROL = "__control__."
"""Before a parameter's name: its control variate, under scaffold."""

Reason = Literal["denied", "invalid", "rejoin", "stale", "update", "again"]
LocalRule = Literal["plain", "fedprox", "scaffold", "fednova"]
Role = Literal["parameter", "buffer", "frozen"]
Phase = Literal["waiting", "receiving", "scoring", "training", "sending"]
Message = TypeVar("Message", bound=BaseModel)


def printable(text: str) -> str:
    """The other side's text, fit for one line of a terminal."""
    return "".join(each if each.isprintable() else " " for each in text[:1000])


Text = Annotated[str, AfterValidator(printable)]
Unsigned = Annotated[int, Field(ge=0, lt=2**63)]
Amount = Annotated[float, Field(ge=0, lt=1e18)]


class Refused(TrainingFailed):
    """A silo gives up on "denied" and "invalid", joins again on "rejoin", and otherwise asks for its next order."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(printable(message))
        self.reason = reason


class Unreachable(Exception):
    """The other side did not answer, and may later."""


def parsed(kind: type[Message], content: Any) -> Message:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "content"
        raise Refused(
            "invalid", f"the {field} of a {kind.__name__} message is wrong: {first['msg']}"
        ) from None


class FileManifest(BaseModel):
    """A file, as its size and the SHA-256 of each chunk."""

    bytes: Unsigned
    chunks: list[Annotated[str, Field(pattern="^[0-9a-f]{64}$")]]

    @model_validator(mode="after")
    def _covers_the_file(self) -> Self:
        if len(self.chunks) != -(-self.bytes // CHUNK_BYTES):
            raise ValueError("the chunks do not cover the file")
        return self

    @property
    def digest(self) -> str:
        return hashlib.sha256("".join(self.chunks).encode()).hexdigest()

    def span(self, chunk: int) -> tuple[int, int]:
        """Its offset and its length."""
        return chunk * CHUNK_BYTES, min(CHUNK_BYTES, self.bytes - chunk * CHUNK_BYTES)


class TensorSpec(BaseModel):
    dtype: Text
    """As safetensors spells it."""
    shape: Annotated[list[Unsigned], Field(max_length=64)]

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


class ModelSchema(BaseModel):
    """A model's tensors. Frozen ones travel once; parameters and buffers in every round."""

    forms: dict[str, TensorSpec]
    roles: dict[str, Role]
    aliases: dict[str, str] = {}

    def of(self, *roles: Role) -> dict[str, TensorSpec]:
        return {name: spec for name, spec in self.forms.items() if self.roles.get(name) in roles}

    def round_tensors(self, rule: LocalRule) -> dict[str, TensorSpec]:
        controls = {
            CONTROL + name: TensorSpec(
                dtype="F32" if spec.dtype in ("F16", "BF16") else spec.dtype, shape=spec.shape
            )
            for name, spec in self.of("parameter").items()
            if rule == "scaffold"
        }
        return self.of("parameter", "buffer") | controls

    def differences(self, theirs: "ModelSchema") -> str | None:
        roles = (
            f"{name} is {_ROLES[role]} where it should be {_ROLES[self.roles[name]]}"
            for name, role in theirs.roles.items()
            if self.roles.get(name, role) != role
        )
        return differences(self.forms, theirs.forms) or listing(roles, 2) or None


_ROLES = {"parameter": "trainable", "buffer": "a buffer", "frozen": "frozen"}


def differences(due: Mapping[str, TensorSpec], found: Mapping[str, TensorSpec]) -> str | None:
    missing, extra = [name for name in due if name not in found], [name for name in found if name not in due]
    unlike = [
        f"{name} is {found[name]} where {spec} is due"
        for name, spec in due.items()
        if found.get(name, spec) != spec
    ]
    faults = [
        *([f"it lacks {listing(missing)}"] if missing else []),
        *([f"it should not have {listing(extra)}"] if extra else []),
        *([listing(unlike, 2)] if unlike else []),
    ]
    return "; ".join(faults) or None


class Clipping(BaseModel):
    """What each silo does to its own update."""

    norm: Positive
    private: bool
    """Noise is added, here or at the coordinator."""
    noise: Noise | None


class CompressionConfig(BaseModel):
    kind: Literal["bf16", "int8", "topk"]
    share: Annotated[Positive, Field(le=1)]


_OF_PROTOCOL_2 = ("secure_range", "clipping", "packed_updates", "packed_models")


class RunConfig(BaseModel):
    """All that a silo needs to set itself up: settings and shapes, never code."""

    protocol: int = PROTOCOL
    run: Annotated[str, Field(pattern="^[0-9a-f]{8,64}$")]
    outline: ModelSchema
    frozen: FileManifest
    defaults: dict[str, Any]
    """The training settings of the coordinator's task. `given` are those of its user."""
    given: dict[str, Any]
    rounds: Unsigned
    local_epochs: Unsigned | None
    local_steps: Unsigned | None
    local_rule: LocalRule
    prox_mu: float
    keep_optimizer: bool
    weighting: Weighting
    secure_range: Positive | None = None
    clipping: Clipping | None = None
    packed_updates: CompressionConfig | None = None
    packed_models: CompressionConfig | None = None

    @model_validator(mode="after")
    def _has_sound_privacy_settings(self) -> Self:
        _ = self.privacy
        return self

    @property
    def privacy(self) -> PrivacySettings:
        sent = self.defaults | self.given
        return PrivacySettings(**{name: sent[name] for name in PrivacySettings.model_fields if name in sent})

    @property
    def digest(self) -> str:
        # Without what is not in use, it is the digest that protocol 1 gives.
        content = self.model_dump(exclude={name for name in _OF_PROTOCOL_2 if getattr(self, name) is None})
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    @property
    def recipe(self) -> str:
        """A digest of all that decides a round's work. Adding rounds leaves finished work good."""
        return self.model_copy(update={"rounds": 0}).digest


class JoinRequest(BaseModel):
    outline: ModelSchema
    system: Text
    layout: Text
    lora_alpha: float | None = None


class Usage(BaseModel):
    """Of the silo's first machine, in per cent and in bytes."""

    cpu: Amount
    memory: Amount
    memory_total: Amount
    gpu: Amount | None = None
    gpu_memory: Amount | None = None


class Heartbeat(BaseModel):
    phase: Phase
    usage: Usage | None = None


class CompressedModel(BaseModel):
    """A model, packed as its change from the one before."""

    parcel: FileManifest
    before: str
    """That one's digest."""


class Instruction(BaseModel):
    do: Literal["wait", "score", "train", "share", "mask", "unmask", "finish"]
    model: Unsigned = 0
    """The rounds that have made the global model. Training on it is round `model + 1`."""
    parcel: FileManifest | None = None
    last_counted: Unsigned = 0
    """The last round in which this silo's update counted. It goes on from its state after that one."""
    packed: CompressedModel | None = None
    briefing: Briefing | None = None


class Metrics(BaseModel):
    samples: Unsigned
    means: Annotated[dict[Text, float], Field(max_length=100_000)]
    """The loss and the metrics."""
    counts: Annotated[dict[Text, Amount], Field(max_length=100_000)] = {}
    """What each was divided by, where that is not `samples`."""


class Score(BaseModel):
    model: Unsigned
    figures: Metrics | None


class TrainResult(BaseModel):
    """What a silo did in a round."""

    failure: Text | None = None
    size: float = 0
    counted: float = 0
    distance: float = 0
    """How far the round's SGD steps would move a weight whose gradient is always 1."""
    figures: Metrics = Metrics(samples=0, means={})
    seconds: Amount = 0
    epsilons: dict[Literal["sample_epsilon", "update_epsilon"], Amount] = {}
    out_of_budget: bool = False
    """Then `failure` says how."""


class UpdateHeader(BaseModel):
    round: Unsigned
    model: str
    """The digest of the model that the work began from."""
    recipe: str
    work: TrainResult
    forms: dict[str, TensorSpec] = {}
    parcel: FileManifest = FileManifest(bytes=0, chunks=[])
    advert: Advert | None = None
    """In a secure round, in place of the parcel."""


class Upload(Answer):
    """A masked update."""

    parcel: FileManifest


class Decline(Answer):
    reason: Text


class UploadAck(BaseModel):
    next_chunk: Unsigned | None
    """None once the update is accepted."""


class Leave(BaseModel):
    reason: Text | None = None
