"""The messages between the coordinator and a silo, on any transport. Each side validates what it receives.

Silos make all the requests:

    "plan"   -> RunConfig (plan.py), or the CheckPlan of check_messages.py
    "refuse" Refusal, in place of joining
    "join"   JoinRequest
    "order"  Heartbeat -> Instruction (wait, score, train, a secure phase, or finish)
    "score"  Score
    "offer"  UpdateHeader -> UploadAck, before and after the update's chunks
    "baseline" Baseline, at the end
    "leave"  Leave

Request and field names are the wire format, are stored on disk and feed digests, so they must not change. That is
why some differ from their classes: `parcel` is a `FileManifest`, `outline` a `ModelSchema`, `forms` are
`TensorSpec`s, `figures` are `Metrics`, `work` is a `TrainResult`, and `packed` means compressed.
"""

import hashlib
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, Field, ValidationError, model_validator

from oarlock.config.federation import NAME
from oarlock.errors import TrainingFailed, listing
from oarlock.federation.privacy.secure.messages import Advert, Answer, Briefing

PROTOCOL = 1
EXTENDED_PROTOCOL = 2
"""The version of a run with secure aggregation, clipping or compression.

Its routes are the same. A silo that knows only version 1 refuses it.
"""
STUDY_PROTOCOL = 3
"""The version of a check, and of a run with local tensors or the user's `Strategy`, which older silos must refuse."""
CHUNK_BYTES = 4 << 20
CONTROL = "__control__."
"""The prefix that turns a parameter's name into that of its SCAFFOLD control variate."""

Reason = Literal["denied", "invalid", "rejoin", "stale", "update", "again"]
LocalRule = Literal["plain", "fedprox", "scaffold", "fednova"]
Role = Literal["parameter", "buffer", "frozen", "local"]
Phase = Literal["waiting", "receiving", "scoring", "training", "sending", "training alone"]
Message = TypeVar("Message", bound=BaseModel)


def printable(text: str) -> str:
    """Make text from the other side safe to print on one line of a terminal."""
    text = text[:1000]
    return text if text.isprintable() else "".join(each if each.isprintable() else " " for each in text)


Text = Annotated[str, AfterValidator(printable)]
Unsigned = Annotated[int, Field(ge=0, lt=2**63)]
Amount = Annotated[float, Field(ge=0, lt=1e18)]
Name = Annotated[str, Field(pattern=f"^{NAME}$")]
Names = Annotated[list[Text], Field(max_length=1_000_000)]


class Refused(TrainingFailed):
    """The coordinator's refusal of a request.

    A silo gives up on "denied" and "invalid", joins again on "rejoin", and otherwise asks for its next instruction.
    """

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(printable(message))
        self.reason = reason


class Unreachable(Exception):
    """The other side did not answer. Trying again later may work."""


def parsed(kind: type[Message], content: Any) -> Message:
    """Validate a received message, or raise `Refused`."""
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "content"
        raise Refused(
            "invalid", f"the {field} of the {kind.__name__} message is wrong: {first['msg']}"
        ) from None


class FileManifest(BaseModel):
    """Identifies a file by its size and the SHA-256 of each chunk."""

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
        """A chunk's offset and length in the file."""
        return chunk * CHUNK_BYTES, min(CHUNK_BYTES, self.bytes - chunk * CHUNK_BYTES)


class TensorSpec(BaseModel):
    """A tensor's dtype and shape."""

    dtype: Text
    """As safetensors spells it."""
    shape: Annotated[list[Unsigned], Field(max_length=64)]

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


class ModelSchema(BaseModel):
    """The names, specs and roles of a model's tensors.

    Parameters and buffers are sent in every round. Frozen ones are sent once, as are the initial values of local ones.
    """

    forms: dict[str, TensorSpec]
    roles: dict[str, Role]
    aliases: dict[str, str] = {}
    """Tied weights: each further name, with the name under which the tensor is sent."""

    def of(self, *roles: Role) -> dict[str, TensorSpec]:
        """The specs of the tensors that have one of these roles."""
        return {name: spec for name, spec in self.forms.items() if self.roles.get(name) in roles}

    def round_tensors(self, rule: LocalRule) -> dict[str, TensorSpec]:
        """The tensors that are sent in each round: parameters, buffers, and any SCAFFOLD control variates."""
        controls = {
            CONTROL + name: TensorSpec(
                dtype="F32" if spec.dtype in ("F16", "BF16") else spec.dtype, shape=spec.shape
            )
            for name, spec in self.of("parameter").items()
            if rule == "scaffold"
        }
        return self.of("parameter", "buffer") | controls

    def differences(self, theirs: "ModelSchema") -> str | None:
        """Describe how `theirs` differs from this schema, or return None."""
        roles = (
            f"{name} is {_ROLES[role]} where it should be {_ROLES[self.roles[name]]}"
            for name, role in theirs.roles.items()
            if self.roles.get(name, role) not in (role, "local" if role != "frozen" else role)
        )
        return differences(self.forms, theirs.forms) or listing(roles, 2) or None


_ROLES = {"parameter": "trainable", "buffer": "a buffer", "frozen": "frozen", "local": "local"}


def differences(due: Mapping[str, TensorSpec], found: Mapping[str, TensorSpec]) -> str | None:
    """Describe the tensors that are missing, extra or of another spec in `found`, or return None."""
    missing, extra = [name for name in due if name not in found], [name for name in found if name not in due]
    unlike = [
        f"{name} is {found[name]} where {spec} is expected"
        for name, spec in due.items()
        if name in found and (found[name].dtype, found[name].shape) != (spec.dtype, spec.shape)
    ]
    faults = [
        *([f"it lacks {listing(missing)}"] if missing else []),
        *([f"it should not have {listing(extra)}"] if extra else []),
        *([listing(unlike, 2)] if unlike else []),
    ]
    return "; ".join(faults) or None


class TaskIdentity(BaseModel):
    """What the two sides compare of their tasks. contract.py makes and compares it."""

    name: Text
    file: Text | None = None
    """The SHA-256 of its source. None for a built-in task."""
    arguments: Annotated[dict[Text, Text], Field(max_length=1000)] | None = None
    """The SHA-256 of each one that changes the model. None if the task was given as an object."""
    classes: Names | None = None
    columns: Names | None = None
    labels: Names | None = None
    """The dataset's classes, if the model has no output for each."""


class JoinRequest(BaseModel):
    """A silo's model, for the coordinator to check, and a description of its hardware."""

    outline: ModelSchema
    system: Text
    layout: Text
    lora_alpha: float | None = None
    task: TaskIdentity | None = None
    """None from an older silo."""
    evaluate_only: bool = False


class Refusal(BaseModel):
    """A silo stays out of a run: by its policy on `setting`, or, without one, because it has failed."""

    reason: Text
    setting: Text | None = None


class Usage(BaseModel):
    """The load on the silo's first machine: `cpu` and `gpu` in per cent, and memory in bytes."""

    cpu: Amount
    memory: Amount
    memory_total: Amount
    gpu: Amount | None = None
    gpu_memory: Amount | None = None


class Heartbeat(BaseModel):
    """Tells the coordinator that a silo is alive, and what it is doing."""

    phase: Phase
    usage: Usage | None = None


class CompressedModel(BaseModel):
    """A global model, compressed as its change from the previous one."""

    parcel: FileManifest
    before: str
    """The previous model's digest."""


class KeptModel(BaseModel):
    """The global model after an earlier round."""

    number: Unsigned
    parcel: FileManifest
    last_counted: Unsigned = 0


class Instruction(BaseModel):
    """What the coordinator wants a silo to do next, and with which global model."""

    do: Literal["wait", "score", "train", "share", "mask", "unmask", "finish"]
    model: Unsigned = 0
    """How many rounds have gone into the global model. Training on it is round `model + 1`."""
    parcel: FileManifest | None = None
    last_counted: Unsigned = 0
    """The last round in which this silo's update counted. The silo resumes from its local state after that round."""
    packed: CompressedModel | None = None
    briefing: Briefing | None = None
    kept: list[Unsigned] = []
    """The rounds whose local state the silo is to keep, as the run may go back to them."""
    best: KeptModel | None = None
    """With "finish": the best round's model."""
    baseline: FileManifest | None = None
    """With "finish": the first model, from which the silo is to train alone."""
    planned: Unsigned | None = None
    """With `baseline`: the rounds that the schedule is to span."""


class Tally(BaseModel):
    """Counts that add up over silos, and from which a whole-set metric follows."""

    kind: Text
    counts: Annotated[dict[Text, Amount], Field(max_length=1_000_000)]


class Metrics(BaseModel):
    """The loss and metrics of a silo's training or evaluation."""

    samples: Unsigned
    means: Annotated[dict[Text, float], Field(max_length=100_000)]
    counts: Annotated[dict[Text, Amount], Field(max_length=100_000)] = {}
    """Each mean's denominator, where that is not `samples`."""
    tallies: Annotated[dict[Text, Tally], Field(max_length=1000)] = {}


class Score(BaseModel):
    """A silo's evaluation of a global model.

    It has no metrics if the silo has no validation data, or does not share them.
    """

    model: Unsigned
    figures: Metrics | None


class Baseline(BaseModel):
    """The scores of a model that was trained without the federation, after `rounds` rounds' worth and at its best."""

    rounds: Unsigned
    last: Metrics | None = None
    best: Metrics | None = None
    best_round: Unsigned = 0


class Spent(BaseModel):
    """The privacy that a silo's data has spent."""

    name: Literal["sample_epsilon", "update_epsilon"]
    epsilon: Amount | None
    """Over all runs. None, for unbounded, if one had no noise."""
    this_run: Amount
    delta: Amount
    budget: Amount | None
    noise_at: Literal["silo", "coordinator"] = "silo"

    @property
    def total(self) -> float:
        return math.inf if self.epsilon is None else self.epsilon


class TrainResult(BaseModel):
    """What a silo reports of its local training in a round."""

    failure: Text | None = None
    size: float = 0
    """The size of its training set. This or `counted`, the count behind its mean loss, is its weight."""
    counted: float = 0
    distance: float = 0
    """How far the round's SGD steps would move a weight whose gradient is always 1."""
    figures: Metrics = Metrics(samples=0, means={})
    seconds: Amount = 0
    epsilons: dict[Literal["sample_epsilon", "update_epsilon"], Amount] = {}
    """Those of `spent` that are bounded, as older parties know them."""
    spent: Annotated[list[Spent], Field(max_length=2)] = []
    out_of_budget: bool = False
    """Whether another round would exceed a privacy budget. `failure` then says which."""


class UpdateHeader(BaseModel):
    """Announces a silo's update, so that the coordinator can check it before receiving any of its bytes."""

    round: Unsigned
    model: str
    """The digest of the global model that training began from."""
    recipe: str
    work: TrainResult
    forms: dict[str, TensorSpec] = {}
    parcel: FileManifest = FileManifest(bytes=0, chunks=[])
    advert: Advert | None = None
    """The silo's public keys. A secure round sends them in place of the manifest."""


class Upload(Answer):
    """Announces a masked update, in a secure round."""

    parcel: FileManifest


class Decline(Answer):
    """A silo drops out of a secure round."""

    reason: Text


class UploadAck(BaseModel):
    """Tells a silo which chunk to send next."""

    next_chunk: Unsigned | None
    """None once the update is accepted."""


class Leave(BaseModel):
    """A silo says goodbye. Without a reason, it has finished the run."""

    reason: Text | None = None
    has_failed: bool = False
