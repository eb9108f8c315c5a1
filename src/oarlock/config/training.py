"""The settings of a training run, defined once as pydantic models.

The flags, the keys of settings files, the Python keywords, their validation, `--help` and docs/reference.md all
come from these fields and their docstrings. Checkpoints store the field names, so never rename one: add an alias in
`resolve.py`.
"""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    field_validator,
)

from oarlock.config.layout import AUTO, Layout
from oarlock.errors import BadInput


def as_number(value: Any) -> Any:
    """Let an integer setting be written as 1e3. Refuse a bool."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str) and re.fullmatch(r"\s*\d{1,20}(\.\d*)?[eE]\+?\d\d?\s*", value):
        exact = Decimal(value)
        return int(exact) if exact == int(exact) else float(exact)
    return value


def is_utf8(path: str) -> bool:
    """safetensors opens no other path. Python keeps a name's other bytes as surrogates."""
    return not re.search("[\ud800-\udfff]", path)


def matching(pattern: str, expected: str) -> AfterValidator:
    """A validator that requires a full match of `pattern`. Its error says what was `expected`."""

    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"should be {expected}")
        return value

    return AfterValidator(check)


MOST_PROCESSES, MOST_THREADS, MOST_NODES = 1024, 2048, 65536
SWITCHES = {"true": True, "yes": True, "false": False, "no": False}
_Number = BeforeValidator(as_number)
Count = Annotated[int, Field(gt=0), _Number]
CountOrZero = Annotated[int, Field(ge=0), _Number]
Positive = Annotated[float, Field(gt=0), _Number]
PositiveOrZero = Annotated[float, Field(ge=0), _Number]
Share = Annotated[PositiveOrZero, Field(le=1)]
BelowOne = Annotated[PositiveOrZero, Field(lt=1)]
Delta = Annotated[Positive, Field(lt=1)]
Noise = Annotated[float, Field(ge=0.01, le=1e6), _Number]
Recompute = Literal["none", "selective", "full"]
Precision = Literal["fp32", "bf16", "fp16", "fp64"]


class Section(BaseModel):
    """A group of settings, which `--help` shows under one heading."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


class TaskSettings(Section):
    data_dir: Path | None = None
    """The data's folder or file. It is passed to the task as data_dir."""
    set: dict[str, Any] = {}
    """An argument of the task, such as model=NAME. Repeat it for several."""


class FileSettings(Section):
    deepspeed: Path | None = None
    """Take batch sizes, optimizer, schedule, precision, clipping and ZeRO from this DeepSpeed file."""


class HardwareSettings(Section):
    nproc: Annotated[Count, Field(le=MOST_PROCESSES)] | None = None
    """Processes (ranks) to start on this machine, usually one per GPU. Default: what the layout needs, or what
    torchrun started."""
    device: Annotated[str, matching(r"auto|cpu|cuda(:\d+)?", "auto, cpu, cuda or cuda:N")] = "auto"
    """auto, cpu, cuda, or cuda:N for the first GPU to use."""
    shared_memory: bool = True
    """CPU ranks on one host communicate through shared memory, not gloo."""
    threads: Annotated[Count, Field(le=MOST_THREADS)] | None = None
    """Compute threads per CPU rank. Default: the cores divided among the ranks."""
    workers: Annotated[CountOrZero, Field(le=MOST_PROCESSES)] | None = None
    """Data-loading processes per rank. Default: 0 on CPUs, up to 8 on GPUs."""
    bucket_mb: Positive = 25
    """The size of a gradient bucket in MiB. Buckets are reduced during the backward pass."""
    compile: bool = False
    """Compile the model and the loss with torch.compile."""
    cuda_graphs: bool = False
    """As --compile, and replay the kernels as CUDA graphs. For small models, where launching them takes the time."""
    tf32: bool = False
    """Let a GPU's float32 matrix products use TF32, which is faster and keeps 10 bits of each mantissa."""
    deterministic: bool = False
    """Use only kernels that give the same bits in every run, at some cost in speed."""
    recompute: Recompute | None = None
    """Activation checkpointing, to save memory. selective keeps matrix products' results."""
    activation_checkpointing: bool = False
    """The same as --recompute full."""
    save_in_background: bool = False
    """Write checkpoints from a copy in the host's memory, while training continues."""
    timeout: Positive = 1800
    """Stop when the ranks have made no progress for this many seconds."""


def as_text(value: Any) -> Any:
    """Turn a settings file's integer or list into the text that the flag would have."""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value) if type(value) is int else value


Text = Annotated[str, BeforeValidator(as_text)]


def _not_too_many_nodes(value: str) -> str:
    if max(map(float, value.split(":"))) > MOST_NODES:
        raise ValueError(f"should be at most {MOST_NODES:,}")
    return value


class MachineSettings(Section):
    nnodes: (
        Annotated[
            Text, matching(r"[1-9]\d*(:[1-9]\d*)?", "N or MIN:MAX"), AfterValidator(_not_too_many_nodes)
        ]
        | None
    ) = None
    """The number of machines, each of which runs this command. MIN:MAX makes the job elastic."""
    node_rank: CountOrZero | None = None
    """This machine's rank among the nodes, from 0. Default: the order of arrival."""
    rdzv_endpoint: (
        Annotated[
            str,
            matching(
                r"(\[[0-9a-fA-F:.]+\]|\w[\w.-]*)(:([1-5]?\d{1,4}|6[0-4]\d{3}|65[0-4]\d\d))?",
                "HOST or HOST:PORT",
            ),
        ]
        | None
    ) = None
    """The rendezvous address: HOST:PORT on the first machine. Default port: 29400."""
    max_restarts: CountOrZero = 0
    """After a crash, restart from the last checkpoint up to this many times."""
    join_timeout: Positive | None = None
    """Seconds to wait for ranks and nodes to arrive. Default: 300, or --timeout if that is less."""
    interface: str | None = None
    """The network interface between machines. Default: the one that is routed to the rendezvous."""
    hosts: Text | None = None
    """Start the job over ssh on these machines, separated by commas."""
    hostfile: Path | None = None
    """Like --hosts, from a file of lines such as: node1 slots=8"""
    remote_shell: Literal["ssh", "pdsh"] = "ssh"
    """How --hosts are reached."""
    ssh_options: str | None = None
    """For ssh, such as --ssh-options='-p 2222'."""
    export: Text | None = None
    """More environment variables for --hosts, as names or patterns separated by commas."""


def _spelled_layout(value: Any) -> Any:
    return str(Layout.parse(value)) if value != AUTO and isinstance(value, str | Mapping) else value


def _without_spaces(value: Any) -> Any:
    return "".join(value.split()) if isinstance(value, str) else value


_TOWERS = r"cpu(,cpu)*|cuda:\d{1,2}(,cuda:\d{1,2})*"
_OF_TOWERS = "devices of one kind, such as cuda:0,cuda:1 or cpu,cpu"


def _spelled_shares(value: str) -> str | None:
    if value == "none":
        return None
    if value == AUTO:
        return value
    try:
        shares = [float(each) for each in value.split(",")]
    except ValueError:
        shares = []
    if not (all(0 <= each < math.inf for each in shares) and any(shares)):
        raise ValueError(
            "should be auto, none, or a number for each rank from 0 up, with at least one above 0, as in 3,1"
        )
    return ",".join(f"{abs(each):.12g}" for each in shares)


class LayoutSettings(Section):
    layout: Annotated[str, BeforeValidator(_spelled_layout)] = ""
    """Such as zero=3 or dp=2,tp=2,pp=2: data (dp), tensor (tp), pipeline (pp), context (cp) and expert (ep)
    parallelism, the ZeRO stage (zero) and its group size (shard). dp takes the ranks that are left. For train, auto
    chooses a layout."""
    sequence_parallel: bool = False
    """With tp: also split the sequence, in the parts of each block that tp leaves unsharded."""
    pipeline_schedule: Literal["1f1b", "gpipe", "interleaved"] = "1f1b"
    """With pp: the pipeline schedule."""
    stages_per_rank: Count | None = None
    """Pipeline stages on each rank, for the interleaved schedule. Default: 2."""
    offload: Literal["optimizer", "parameters"] | None = None
    """Keep the optimizer's state in the host's memory; with zero=2 or 3, the parameters can go too."""
    towers: Annotated[Text, BeforeValidator(_without_spaces), matching(_TOWERS, _OF_TOWERS)] | None = None
    """Data parallelism inside one process, over devices such as cuda:0,cuda:1 or cpu,cpu."""
    rank_shares: Annotated[Text, BeforeValidator(_without_spaces), AfterValidator(_spelled_shares)] | None = (
        None
    )
    """For unequal devices under dp or zero=1: divide the micro-batches in these proportions, such as 3,1.
    auto follows their measured speeds, and none divides them evenly."""


def _unless_none(value: str | None) -> str | None:
    return None if value == "none" else value


class LinkSettings(Section):
    compress: Annotated[
        Literal["none", "fp16", "bf16", "int8", "powersgd"] | None, AfterValidator(_unless_none)
    ] = None
    """Compress the gradients that data-parallel replicas exchange, at some loss of precision."""
    powersgd_rank: Count = 4
    """The rank of PowerSGD's factors. A higher one sends more, and loses less."""
    powersgd_start: CountOrZero = 10
    """Steps with exact gradients before PowerSGD begins."""
    all_reduce: Literal["auto", "ring"] = "auto"
    """How gradients are summed: by shared memory, gloo or NCCL, or round Oarlock's ring."""


def _count_or_auto(value: Any) -> int | str:
    return AUTO if value == AUTO else TypeAdapter(Count).validate_python(value)


class BatchSettings(Section):
    batch_size: Count = 32
    """The global batch size: samples per step, over all ranks."""
    batch_size_per_rank: Count | None = None
    """Samples per step on each data-parallel rank, in place of --batch-size."""
    micro_batch_size: Annotated[int | str, BeforeValidator(_count_or_auto)] | None = None
    """Samples per forward pass; smaller values accumulate gradients. auto finds the most that fit. Default: a
    rank's share of the batch, or less under pp and --rank-shares."""
    precision: Precision | None = None
    """bf16 and fp16 are mixed precision. Default: fp32, or fp64 for a float64 model."""
    amp: bool = False
    """Use the device's best half precision, in place of --precision."""
    seed: Annotated[int, Field(ge=0, lt=2**63), _Number] = 0
    """Seeds the initial weights, the sample order, augmentation and dropout."""
    sync_batch_norm: bool = False
    """Synchronise BatchNorm over the micro-batches that the data-parallel ranks run at the same time."""
    skip_bad_samples: bool = False
    """Skip and count unreadable samples. Without it, the first one stops the run."""

    @property
    def given_micro_batch_size(self) -> int | None:
        if isinstance(self.micro_batch_size, str):
            raise BadInput(
                "--micro-batch-size auto is for oarlock train; here, give the number that it prints"
            )
        return self.micro_batch_size


class TrainingSettings(Section):
    epochs: Count | None = None
    """Passes over the training data. Default: 1."""
    steps: Count | None = None
    """Optimizer steps to train for, in place of --epochs."""
    shuffle: bool = True
    """Draw a new sample order each epoch."""
    drop_last: bool = False
    """Leave out each epoch's short last batch."""
    optimizer: Literal["sgd", "adam", "adamw", "muon"] = "sgd"
    """Used unless the task has its own optimizer."""
    lr: PositiveOrZero | None = None
    """The learning rate, or a schedule's peak. Default: 0.01 for SGD, else 0.001."""
    lr_scaling: Literal["linear", "sqrt"] | None = None
    """Multiply the learning rate by the number of data-parallel ranks, or by its square root."""
    momentum: BelowOne | None = None
    """SGD's and Muon's momentum, and Adam's first beta. Default: 0 for SGD, 0.95 for Muon, 0.9 for Adam."""
    beta2: BelowOne | None = None
    """Adam's second beta. Default: 0.999."""
    adam_epsilon: Positive | None = None
    """Adam's epsilon. Default: 1e-8."""
    amsgrad: bool = False
    """Use the AMSGrad variant of Adam."""
    bias_correction: bool = True
    """Use Adam's bias correction."""
    nesterov: bool = False
    """Use Nesterov's momentum in SGD. Muon does, unless this is switched off."""
    weight_decay: PositiveOrZero | None = None
    """Weight decay. Default: 0, or 0.01 for AdamW and Muon."""
    no_decay: Text | None = None
    """Parameters without weight decay, separated by commas: parts of names, such as bias,norm, or patterns with *."""
    ema: BelowOne = 0
    """Keep a moving average of the weights with this decay, such as 0.999, and validate and export that; 0 for none."""
    clip_norm: PositiveOrZero | None = None
    """Clip the global gradient norm to this; 0 for no clipping."""
    schedule: Literal["constant", "linear", "cosine", "step", "one-cycle", "noam", "plateau"] = "constant"
    """The learning-rate schedule."""
    warmup_steps: CountOrZero | None = None
    """Steps over which the learning rate rises to its peak."""
    warmup_epochs: PositiveOrZero | None = None
    """The length of the warm-up in epochs."""
    warmup_ratio: Share | None = None
    """The length of the warm-up as a fraction of the schedule's steps."""
    warmup_shape: Literal["linear", "transformers", "deepspeed-log", "deepspeed-linear"] = "linear"
    """To reproduce the warm-up of transformers, which begins at 0, or DeepSpeed's schedules."""
    warmup_from: Share = 0
    """The fraction of --lr that the warm-up starts from."""
    decay_to: Share = 0
    """The fraction of --lr that the linear and cosine schedules end at, and that plateau stops at."""
    schedule_steps: Count | None = None
    """Updates until the schedule ends. Default: those of the run."""
    decay_steps: Count | None = None
    """Updates between the drops of the step schedule."""
    decay_epochs: Count | None = None
    """Epochs between the drops of the step schedule."""
    decay_factor: Annotated[Positive, Field(le=1000)] = 0.1
    """What each drop of the step and plateau schedules multiplies the learning rate by."""
    plateau_patience: CountOrZero = 10
    """The plateau schedule lowers the learning rate after more than this many validations without improvement."""
    loss_scale: Annotated[Positive, Field(le=1e30)] = 65536
    """The initial loss scale, for fp16."""
    loss_scale_window: CountOrZero = 2000
    """Steps without overflow after which the loss scale doubles; 0 keeps it fixed."""
    loss_scale_hysteresis: Count = 1
    """The loss scale halves from this many overflows on, counted since it last grew."""
    least_loss_scale: Positive = 1
    """The minimum loss scale."""
    max_skipped_steps: Count = 10
    """Stop after this many non-finite steps in a row."""


class PrivacySettings(Section):
    sample_noise: Noise | None = None
    """Train with DP-SGD, with this noise multiplier: the noise's standard deviation over --sample-clip."""
    sample_clip: Positive = 1.0
    """DP-SGD's limit on the norm of each sample's gradient."""
    privacy_budget: Positive | None = None
    """Stop before epsilon would exceed this."""
    privacy_delta: Delta = 1e-5
    """The delta at which epsilon is computed."""


class StartSettings(Section):
    output_dir: Path | None = None
    """Folder for metrics, checkpoints and the model. Default: a new one under runs/."""
    resume: bool | Path = False
    """Resume from the newest checkpoint in the output folder, or from this path."""
    init_from: Path | None = None
    """Start from the weights in a safetensors or .pt file, a checkpoint, a run or a Hugging Face folder."""
    init_partial: bool = False
    """Let tensors that --init-from lacks, or has in another shape, keep their initial values."""

    @field_validator("output_dir", mode="before")
    @classmethod
    def _not_a_url(cls, value: Any) -> Any:
        # A Path has lost the second slash.
        if re.match(r"(s3|gs|gcs|az|abfss?|hdfs|hf|https?):/", str(value)):
            raise ValueError("should be a folder on a mounted file system")
        if not is_utf8(str(value)):
            raise ValueError("should have a name in UTF-8, or its checkpoints could not be read")
        return as_text(value) if type(value) is int else value

    @field_validator("resume", mode="before")
    @classmethod
    def _spelled_switch(cls, value: Any) -> Any:
        if isinstance(value, str):
            return SWITCHES.get(value.lower(), Path(value))
        if isinstance(value, bool | Path):
            return value
        raise ValueError("should be true, false or the path of a checkpoint")


class LoopSettings(Section):
    overwrite: bool = False
    """Delete the run that is in the output folder, and start again."""
    profile: bool = False
    """Profile 5 steps into logs/, and print the time of each phase."""
    wandb: Annotated[str, matching(r"([^/]+/)?[^/]+", "PROJECT or TEAM/PROJECT")] | None = None
    """Also send the metrics to this project of Weights & Biases."""
    print_freq: Count = 10
    """Log the training metrics every this many steps."""
    save_freq: CountOrZero = 1
    """Epochs between checkpoints; 0 for none but the last."""
    save_steps: Count | None = None
    """Also save a checkpoint every this many steps."""
    keep_checkpoints: CountOrZero = 3
    """How many of the newest checkpoints to keep, beside the best; 0 keeps all."""
    eval_steps: Count | None = None
    """Validate every this many steps, as well as after each epoch."""
    best_metric: Annotated[str, matching(r".+:(max|min)", "NAME:max or NAME:min")] = "loss:min"
    """The validation metric that chooses best.safetensors, as NAME:max or NAME:min."""
    patience: Count | None = None
    """Stop early after this many validations in a row without a better --best-metric."""
    callbacks: Text | None = None
    """Call these after each step and validation: file.py:name or module:name, separated by commas; or none."""


class Settings(
    LoopSettings,
    StartSettings,
    PrivacySettings,
    TrainingSettings,
    BatchSettings,
    LinkSettings,
    LayoutSettings,
    MachineSettings,
    HardwareSettings,
    FileSettings,
    TaskSettings,
):
    """All the settings of a run. `model_fields_set` names the explicit ones."""

    @property
    def arrival_timeout(self) -> float:
        """`--join-timeout`, with its default filled in."""
        return self.join_timeout or min(300.0, self.timeout)

    @property
    def recomputation(self) -> Recompute:
        """`--recompute`, however it was spelt."""
        return self.recompute or ("full" if self.activation_checkpointing else "none")

    @property
    def first_device(self) -> str:
        """`--device`, or under `--towers` the first tower's."""
        return self.towers.partition(",")[0] if self.towers else self.device


Values = dict[str, Any]
"""One layer of settings by name: only those that were set, already validated."""
OF_EVALUATION = (TaskSettings, BatchSettings, LayoutSettings, HardwareSettings, MachineSettings)
NOT_FOR_EVALUATION = (
    "bucket_mb",
    "recompute",
    "activation_checkpointing",
    "save_in_background",
    "sync_batch_norm",
)
