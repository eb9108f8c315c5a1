"""The settings of a federation, and which side decides each training setting."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from oarlock import settings as definitions
from oarlock.settings import Count, Positive, PositiveOrZero, Section, Settings, as_text, matching

Share = Annotated[PositiveOrZero, Field(lt=1)]
Weighting = Literal["size", "counted", "uniform"]


class RoundSettings(Section):
    rounds: Count = 10
    """Rounds in all. Raise it to go on with a run that has finished."""
    local_epochs: Count | None = None
    """Passes over a silo's data in each round. Default: 1."""
    local_steps: Count | None = None
    """Batches in each round, in place of --local-epochs."""
    silos_per_round: Count | None = None
    """Train on a seeded sample of this many silos. Default: all."""
    weighting: Weighting = "size"
    """A silo weighs as its training set's size, as what its loss counted in the round, or as any other."""
    keep_optimizer: bool = False
    """Carry the local optimizer's state from round to round, as diloco does unless told otherwise."""
    quorum: Count | None = None
    """Updates that a round needs. Default: those of all selected silos."""
    round_timeout: Positive | None = None
    """Seconds after which a round that has its quorum closes without silos that are still working."""
    max_weight: Positive = 1e9
    """Refuse an update that claims more samples, or a larger count, than this."""
    max_value: Positive = 1e6
    """Refuse an update that takes a parameter's magnitude beyond this."""


class AlgorithmSettings(Section):
    algorithm: str = "fedavg"
    """fedavg, fedprox, fedavgm, fedadam, fedyogi, scaffold, fednova, diloco, or file.py:Class of an Aggregator."""
    server_lr: Positive | None = None
    """The outer optimizer's rate. Default: 1; 0.01 for fedadam and fedyogi; 0.7 for diloco."""
    server_momentum: Share | None = None
    """For fedavgm, fedadam, fedyogi and diloco. Default: 0.9."""
    server_beta2: Share | None = None
    """For fedadam and fedyogi. Default: 0.99."""
    server_epsilon: Positive | None = None
    """For fedadam and fedyogi. Default: 0.001."""
    prox_mu: PositiveOrZero | None = None
    """For fedprox: the strength of the pull towards the global model. Default: 0.01."""


Address = Annotated[
    str, matching(r"(\[[0-9a-fA-F:.]+\]:|[\w.-]+:)?\d{1,5}", "PORT or HOST:PORT"), BeforeValidator(as_text)
]


class ServerSettings(Section):
    listen: Address | None = None
    """Where to listen, if not at the invites' port: PORT or HOST:PORT."""
    page: Address | None = None
    """Where to serve the read-only status page. Default: a free port on loopback."""
    own_scores: bool = True
    """Also score each model on the coordinator's own validation data, if it has any."""


class SimulationSettings(Section):
    silos: Count = 4
    """Silos that train in each round."""
    partition: Annotated[
        str,
        matching(r"iid|dirichlet:\d*\.?\d+(e-?\d+)?|classes:[1-9]\d*", "iid, dirichlet:ALPHA or classes:N"),
    ] = "iid"
    """How the task's data is divided: iid, dirichlet:ALPHA or classes:N."""
    partitions: Count | None = None
    """Divide the data into this many parts, of which each round samples --silos. Default: one for each silo."""


class FederationSettings(SimulationSettings, ServerSettings, AlgorithmSettings, RoundSettings, Settings):
    """All of them."""


BY_RANKS = {"batch_size_per_rank", "lr_scaling"}
"""These would make the model depend on each silo's layout."""
SHARED = (
    definitions.names(definitions.BatchSettings, definitions.TrainingSettings)
    - {"epochs", "steps"}
    - BY_RANKS
)
"""Training settings that the coordinator sends to the silos. None of them is a path."""
OF_THE_RUN = SHARED | definitions.names(RoundSettings, AlgorithmSettings)
"""What a coordinator remembers, beside its task's arguments."""
_TASK = definitions.names(definitions.TaskSettings)
_FIRST_WEIGHTS = {"init_from", "init_partial"}

FOR_SERVE = OF_THE_RUN | _TASK | _FIRST_WEIGHTS | definitions.names(ServerSettings) | {"device"}
FOR_JOIN = (
    _TASK
    | definitions.names(
        definitions.HardwareSettings,
        definitions.MachineSettings,
        definitions.LayoutSettings,
        definitions.LinkSettings,
    )
    - {"save_in_background"}
    | {"output_dir", "micro_batch_size", "skip_bad_samples", "profile"}
)
FOR_SIMULATE = (
    FOR_SERVE - {"listen", "own_scores"}
    | definitions.names(SimulationSettings)
    | {"output_dir", "nproc", "threads", "workers", "compile", "activation_checkpointing"}
)
