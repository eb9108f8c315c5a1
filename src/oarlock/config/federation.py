"""The settings of a federation, and which side decides each one.

The coordinator decides whatever changes the model, and sends it to the silos. Each silo decides its own data,
hardware and layout. The `FOR_*` sets list the settings that each `fed` command takes.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from oarlock.config import resolve
from oarlock.config.training import (
    BatchSettings,
    BelowOne,
    Count,
    CountOrZero,
    Delta,
    HardwareSettings,
    LayoutSettings,
    LinkSettings,
    MachineSettings,
    Noise,
    Positive,
    PositiveOrZero,
    PrivacySettings,
    Section,
    Settings,
    TaskSettings,
    Text,
    TrainingSettings,
    as_text,
    matching,
)
from oarlock.errors import BadInput

INVITE_HOURS = 168.0
MOST_SILOS = 10_000
NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"
"""The pattern for the name of a silo or a run. Both become file names."""
Weighting = Literal["size", "counted", "uniform"]
Disclosure = Literal["all", "counts", "names"]


class RoundSettings(Section):
    rounds: Count = 10
    """Total number of rounds. Raise it to continue a finished run."""
    local_epochs: Count | None = None
    """Epochs over a silo's data in each round. Default: 1."""
    local_steps: Count | None = None
    """Training steps in each round, instead of --local-epochs."""
    silos_per_round: Count | None = None
    """Sample this many silos to train in each round. Default: all."""
    weighting: Weighting = "size"
    """A silo's weight in the average: its dataset's size, the items that its loss counted (such as tokens), or 1."""
    keep_optimizer: bool = False
    """Keep each silo's optimizer state between rounds. Default: only for diloco."""
    keep_local: Text | None = None
    """Tensors that stay in each silo, as in FedBN: parts of names, globs or module classes, such as BatchNorm,head."""
    keep_rounds: Annotated[Count, Field(ge=2)] = 2
    """How many of the last rounds to keep on disk for fed rewind, besides the best one."""
    baselines: bool = False
    """After the run, each silo also trains alone, for fed report. A simulation adds centralised training."""
    quorum: Count | None = None
    """Minimum number of updates to close a round. Default: all selected silos."""
    round_timeout: Positive | None = None
    """Seconds after which a round that has its quorum closes without the stragglers."""
    max_weight: Positive = 1e9
    """Reject an update whose weight in the average, such as its number of samples, is above this."""
    max_value: Positive = 1e6
    """Reject an update that takes a parameter's absolute value above this."""


class AlgorithmSettings(Section):
    algorithm: str = "fedavg"
    """fedavg, fedprox, fedavgm, fedadam, fedyogi, scaffold, fednova, diloco, or your own file.py:Class.

    A silo takes only the file.py:Class of a Strategy, and so agrees to run its silo-side methods.
    """
    server_lr: Positive | None = None
    """The server optimizer's learning rate. Default: 1; 0.01 for fedadam and fedyogi; 0.7 for diloco."""
    server_momentum: BelowOne | None = None
    """The server optimizer's momentum, for fedavgm, fedadam, fedyogi and diloco. Default: 0.9."""
    server_beta2: BelowOne | None = None
    """The server optimizer's second-moment decay, for fedadam and fedyogi. Default: 0.99."""
    server_epsilon: Positive | None = None
    """The term in the server optimizer's denominator, for fedadam and fedyogi. Default: 0.001."""
    prox_mu: PositiveOrZero | None = None
    """For fedprox: the weight of the proximal term, which pulls towards the global model. Default: 0.01."""


class UpdatePrivacySettings(Section):
    secure_aggregation: bool = False
    """Silos mask their updates, so that the coordinator learns only their weighted sum."""
    secure_range: Positive = 16.0
    """Under secure aggregation, the most that a value may change in a round. Rounding error grows with it."""
    update_clip: Positive | None = None
    """Clip each silo's update to this L2 norm."""
    update_noise: Noise | None = None
    """Noise multiplier for silo-level differential privacy: the standard deviation over --update-clip."""
    noise_at: Literal["coordinator", "silos"] = "coordinator"
    """Who adds --update-noise: the coordinator once, or each silo to its own update."""
    robust: Literal["median", "trimmed-mean", "krum"] | None = None
    """Replace the weighted average with a Byzantine-robust aggregation rule."""
    faulty_silos: Count = 1
    """How many faulty silos --robust must tolerate in a round."""


class TrafficSettings(Section):
    compress_updates: Literal["none", "bf16", "int8", "topk"] = "none"
    """Compress the silos' updates, with error feedback."""
    compress_models: Literal["none", "bf16", "int8", "topk"] | None = None
    """Compress the global model that silos download. Default: as --compress-updates."""
    topk_share: Annotated[Positive, Field(le=1)] = 0.01
    """The fraction of the values that topk sends."""


class ContractSettings(Section):
    require_same_task: bool = False
    """Refuse the other side if its task's file, or an argument that changes the model, differs."""


class SiloPolicySettings(ContractSettings):
    """What a silo requires of every run. It saves these in its folder."""

    require_secure_aggregation: bool = False
    """Refuse a run without secure aggregation."""
    least_sample_noise: Positive | None = None
    """Refuse a run whose --sample-noise (DP-SGD) is lower than this."""
    least_update_noise: Positive | None = None
    """Refuse a run whose --update-noise is lower than this, or is not added by this silo itself."""
    own_privacy_budget: Positive | None = None
    """Stop sending updates before this silo's epsilon exceeds this, whatever the coordinator's budget."""
    own_privacy_delta: Delta = 1e-5
    """The delta of --own-privacy-budget."""
    privacy_account: Path | None = None
    """The file that records the privacy spent. Silos with the same data share one. Default: in --output-dir."""
    most_rounds: Count | None = None
    """Refuse a run with more rounds than this."""
    pin: Text | None = None
    """Refuse a run unless these settings have these values, as in algorithm=fedavg,lr=0.1. none clears them."""
    evaluate_only: bool = False
    """Only evaluate each round's model on the validation data, and never train."""
    share_metrics: bool = True
    """Send this silo's loss and metrics. Neither noise nor secure aggregation protects them."""
    share_statistics: Disclosure | None = None
    """What fed check gets: column names, also counts, or also means. Default: all; names if the policy demands
    noise, sets a budget or withholds metrics."""
    least_count: Count = 5
    """Suppress counts below this in the statistics that are sent."""
    share_hardware: bool = True
    """Send this silo's system, layout and load, for the status page."""


class SiloSettings(Section):
    stay: bool = False
    """After a run, wait for the next one that the policy allows."""
    accept_plan: bool = False
    """Accept the coordinator's current settings, even if they are weaker than the policy that this silo saved."""
    coordinator: Text | None = None
    """The HOST:PORT, or address.json, of a coordinator that has moved. The silo saves it."""


Address = Annotated[
    str, matching(r"(\[[0-9a-fA-F:.]+\]:|[\w.-]+:)?\d{1,5}", "PORT or HOST:PORT"), BeforeValidator(as_text)
]


class ServerSettings(Section):
    run: (
        Annotated[str, matching(NAME, "up to 63 letters, digits, dots, - and _"), BeforeValidator(as_text)]
        | None
    ) = None
    """Name this run, and write it into runs/NAME of the federation's folder."""
    listen: Address | None = None
    """Where to listen, if not at the invites' port: PORT or HOST:PORT."""
    page: Address | None = None
    """Where to serve the read-only status page. Default: a free port on loopback."""
    own_scores: bool = True
    """Also evaluate each model on the coordinator's own validation data, if it has any."""


class SimulationSettings(Section):
    silos: Annotated[Count, Field(le=MOST_SILOS)] | Text = 4
    """How many silos train in each round, or their names. {silo} in --data-dir or --set gives each its own data."""
    partition: Annotated[
        str,
        matching(r"iid|dirichlet:\d*\.?\d+(e-?\d+)?|classes:[1-9]\d*", "iid, dirichlet:ALPHA or classes:N"),
    ] = "iid"
    """How to split the task's dataset among the silos: iid, dirichlet:ALPHA or classes:N."""
    partitions: Annotated[Count, Field(le=MOST_SILOS)] | None = None
    """Split the dataset into this many partitions, and sample --silos of them each round. Default: one per silo."""

    @field_validator("silos", mode="before")
    @classmethod
    def _count_or_names(cls, value: Any) -> Any:
        text = str(as_text(value)).strip()
        if re.fullmatch(r"[-+\d.]+|True|False", text):
            if not (text.isdecimal() and 0 < int(text) <= MOST_SILOS):
                raise BadInput(f"--silos should be above 0 and at most {MOST_SILOS}, or names, not {value!r}")
            return int(text)
        names = [name.strip() for name in text.split(",")]
        if not all(re.fullmatch(NAME, name) for name in names) or len({*map(str.lower, names)}) < len(names):
            raise BadInput(
                f"--silos should be a number, or different names of letters, digits, dots, - and _, not {value!r}"
            )
        return ",".join(names)

    @property
    def silo_count(self) -> int:
        return self.silos if isinstance(self.silos, int) else self.silos.count(",") + 1


class FedMLSettings(Section):
    cf: Path | None = None
    """A FedML configuration file. With it, the task may be left out."""
    rank: CountOrZero | None = None
    """This party's FedML rank: 0 for the coordinator, and from 1 for silos."""
    trainer: str | None = None
    """file.py:Class with the methods of FedML's ClientTrainer, which then trains the task's model on its data."""
    aggregator: str | None = None
    """file.py:Class with the methods of FedML's ServerAggregator, which then aggregates the updates."""


class FederationSettings(
    FedMLSettings,
    SimulationSettings,
    ServerSettings,
    SiloSettings,
    SiloPolicySettings,
    TrafficSettings,
    UpdatePrivacySettings,
    AlgorithmSettings,
    RoundSettings,
    Settings,
):
    """All the settings of a federation, with those of training."""


BY_RANKS = {"batch_size_per_rank", "lr_scaling"}
"""Refused in a federation, because they would make the model depend on each silo's layout."""
NOT_FEDERATED = {
    "ema": "a silo's weights are replaced in each round, so it has no history to average; leave it out",
    "plateau_patience": "the plateau schedule is for oarlock train; choose another --schedule",
    "callbacks": "silos call those that the task's callbacks() returns",
}
"""Training settings that a federation refuses, each with its advice."""
SHARED = resolve.names(BatchSettings, TrainingSettings, PrivacySettings) - {
    *("epochs", "steps"),
    *BY_RANKS,
    *NOT_FEDERATED,
}
"""Training settings that the coordinator sends to the silos. None of them is a path."""
OF_THE_BEST = {"best_metric", "patience"}
OF_THE_RUN = (
    SHARED
    | OF_THE_BEST
    | resolve.names(
        RoundSettings, AlgorithmSettings, UpdatePrivacySettings, TrafficSettings, ContractSettings
    )
)
"""What a coordinator stores with its run, beside its task's arguments."""
_TASK = resolve.names(TaskSettings)
_FIRST_WEIGHTS = {"init_from", "init_partial"}

OF_BUDGETS = {"privacy_budget", "privacy_delta"}
"""Not passed to a silo's trainer: a federation accounts for privacy itself, round by round."""
OF_FEDML = resolve.names(FedMLSettings)
OF_PARTITIONS = resolve.names(SimulationSettings)
OF_POLICY = resolve.names(SiloPolicySettings)
"""A silo's policy: what it requires, whatever the coordinator's settings are."""
OF_A_SILO = OF_POLICY | resolve.names(SiloSettings)
FOR_SERVE = (
    OF_THE_RUN
    | _TASK
    | _FIRST_WEIGHTS
    | resolve.names(ServerSettings)
    | {"device", "wandb", "deepspeed", "cf", "rank", "aggregator"}
)
FOR_CHECK = FOR_SERVE - {"run", "page", "own_scores", "wandb", "baselines", "keep_rounds", *OF_THE_BEST}
_OF_RANKS = resolve.names(MachineSettings, LayoutSettings, LinkSettings)
FOR_JOIN = (
    _TASK
    | _OF_RANKS
    | resolve.names(HardwareSettings) - {"save_in_background"}
    | OF_A_SILO
    | {"deepspeed", "cf", "rank", "trainer"}
    | {"output_dir", "micro_batch_size", "skip_bad_samples", "profile"}
)
FOR_SIMULATE = (
    FOR_SERVE - {"listen", "own_scores", "rank", "run", "require_same_task"}
    | OF_PARTITIONS
    | {"output_dir", "nproc", "threads", "workers", "trainer"}
    | {"compile", "deterministic", "recompute", "activation_checkpointing"}
)
OF_MPI_SILOS = FOR_JOIN - _OF_RANKS - {"nproc", "shared_memory", "bucket_mb", "rank", "stay", "coordinator"}
"""A silo is one process there, since the ranks that it forked could not use its MPI."""
FOR_MPI = FOR_SERVE - {"listen", "rank", "run"} | OF_MPI_SILOS | OF_PARTITIONS
NO_PLATEAU = (
    "each silo's validation would give it another learning rate, so a federation has no plateau schedule"
)


def check_recipe(settings: Settings, say: Callable[[str], None]) -> None:
    """Refuse the plateau schedule, and warn of an unused `ema`. `settings` include the task's defaults."""
    if settings.schedule == "plateau":
        raise BadInput(f"{NO_PLATEAU}; give another --schedule, such as cosine or constant")
    if settings.ema:
        say("a federation has no ema, so that of the task's defaults() is not used")
