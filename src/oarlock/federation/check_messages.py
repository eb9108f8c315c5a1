"""The messages of `fed check`, which has two steps. In each, a silo asks for the "plan" and sends one answer:

"statistics"  Survey, for a plan without a model
"dry_step"    DryStep, for a plan with one
"refuse"      Refusal, if it fails
"""

from pydantic import BaseModel

from oarlock.federation.plan import RunConfig
from oarlock.federation.protocol import (
    STUDY_PROTOCOL,
    Amount,
    FileManifest,
    JoinRequest,
    Refusal,
    Text,
    Unsigned,
)
from oarlock.federation.statistics.messages import DataStatistics


class CheckPlan(BaseModel):
    protocol: int = STUDY_PROTOCOL
    check: Text
    """A random id, which is new for each step of a check."""
    seed: Unsigned = 0
    run_config: RunConfig | None = None
    model: FileManifest | None = None


class Survey(BaseModel):
    statistics: DataStatistics | None
    """None from an `ArraySilo`, whose data Oarlock never sees."""
    evaluate_only: bool = False


class DryStep(BaseModel):
    """One step on the initial weights, whose result is thrown away."""

    join: JoinRequest
    seconds: Amount = 0
    loss: float | None = None
    failure: Text | None = None
    objection: Refusal | None = None
    """What the silo's policy would say to a run with these settings."""
