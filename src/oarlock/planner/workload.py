"""What a model costs, independent of hardware and layout: traced from a task, or derived from a transformer's size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

from oarlock.config.training import Precision
from oarlock.parallel.optimizer_sharding import Granularity


@dataclass
class TPAmount:
    """A cost in two parts: one that every tensor-parallel rank pays in full, and one that they divide."""

    replicated: float = 0
    sharded: float = 0

    def add(self, amount: float, is_sharded: bool) -> None:
        self.replicated, self.sharded = (
            self.replicated + amount * (not is_sharded),
            self.sharded + amount * is_sharded,
        )

    def per_rank(self, ranks: int) -> float:
        return self.replicated + self.sharded / ranks

    @classmethod
    def sum(cls, amounts: Sequence["TPAmount"]) -> Self:
        return cls(
            math.fsum(each.replicated for each in amounts), math.fsum(each.sharded for each in amounts)
        )


@dataclass
class ModuleCost:
    """The costs of one top-level module: a repeated block, or a module with weights outside the blocks.

    FLOPs and activation bytes are for one sample. FLOPs, traffic and operation counts cover forward and
    backward.
    """

    name: str
    is_block: bool = False
    trainable: TPAmount = field(default_factory=TPAmount)
    frozen_bytes: TPAmount = field(default_factory=TPAmount)
    matrices: TPAmount = field(default_factory=TPAmount)
    """Parameters, trainable or frozen, that are stored in float32 and that FSDP gathers in half precision."""
    tied: TPAmount = field(default_factory=TPAmount)
    """Trainable parameters shared with an earlier module. A later pipeline stage needs its own copy."""
    flops: TPAmount = field(default_factory=TPAmount)
    memory_traffic: TPAmount = field(default_factory=TPAmount)
    """Bytes read and written by operations other than matmuls."""
    saved: TPAmount = field(default_factory=TPAmount)
    """Bytes of activations saved for the backward pass."""
    largest_output: float = 0
    """Bytes of the largest tensor that one of its operations returns."""
    input_bytes: float = 0
    tp_bytes: float = 0
    """Bytes that tensor parallelism all-reduces."""
    tp_all_reduces: int = 0
    calls: int = 0
    """The number of ATen operations."""


@dataclass(frozen=True)
class Workload:
    """All that the cost model needs to know about a model and its training recipe."""

    description: str
    modules: Sequence[ModuleCost]
    precision: Precision
    optimizer_states: float
    """Values that the optimizer keeps for each parameter."""
    batch_size: int
    takes_tp: Callable[[int], bool]
    """Whether the model can be split over this many tensor-parallel ranks."""
    stages: Callable[[int], list[int] | None]
    """For a number of pipeline stages, the index of each one's first module. None if there is no such split."""
    least_micro_batch: int = 1
    steps_per_epoch: int | None = None
    total_steps: int | None = None
    tokens: int | None = None
    """Tokens in a sample, for a language model."""
    granularity: Granularity = Granularity.ELEMENT
    """Of the task's own optimizers."""

    @property
    def parameters(self) -> float:
        return TPAmount.sum([module.trainable for module in self.modules]).per_rank(1)


def transformer(
    parameters: float, context: int, precision: Precision, states: float, batch_size: int
) -> Workload:
    """Derive the workload of a typical transformer from its parameter count.

    Its width is 128 times its number of layers, and its attention is fused (Korthikanti et al., 2022).
    """
    layers = max(1, round((parameters / 12 / 128**2) ** (1 / 3)))
    width, size = math.sqrt(parameters / layers / 12), {"fp32": 4, "fp64": 8}.get(precision, 2)
    hidden = context * width * size
    block = ModuleCost(
        "block",
        is_block=True,
        trainable=TPAmount(sharded=parameters / layers),
        matrices=TPAmount(sharded=parameters / layers),
        flops=TPAmount(sharded=context * (6 * parameters / layers + 7 * context * width)),
        memory_traffic=TPAmount(40 * hidden, 30 * hidden),
        saved=TPAmount(5 * hidden, 12 * hidden),
        largest_output=4 * hidden,
        input_bytes=hidden,
        tp_bytes=4 * hidden,
        tp_all_reduces=4,
        calls=80,
    )
    return Workload(
        f"a transformer of {layers} layers and width {width:,.0f}, on {context:,} tokens a sample",
        [block] * layers,
        precision,
        states,
        batch_size,
        takes_tp=lambda ranks: ranks in (2, 4, 8),
        stages=lambda count: [layers * stage // count for stage in range(count)] if count <= layers else None,
        tokens=context,
    )
