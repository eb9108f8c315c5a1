"""What a model costs, independent of hardware and layout: traced from a task, or derived from a transformer's size."""

import enum
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, Self

from oarlock.config.layout import Layout
from oarlock.config.training import Precision
from oarlock.errors import BadInput
from oarlock.parallel.granularity import Granularity

MUON_FLOPS = 30
"""For each value of a matrix and each row of its shorter side: 5 Newton-Schulz steps of 3 products."""


class Cut(enum.IntEnum):
    """Which axes divide a tensor, or the work on it."""

    NONE = 0
    TP = 1
    CP = 2
    """In a block, where each tensor-parallel rank has all of it."""
    CP_AND_SEQUENCE = 3
    """The same, unless there is sequence parallelism."""
    CP_AND_TP = 4


@dataclass(frozen=True)
class Amount:
    """A cost, with a part for each `Cut`."""

    parts: tuple[float, ...] = (0,) * len(Cut)

    @classmethod
    def of(cls, *terms: tuple[Cut, float]) -> Self:
        parts = [0.0] * len(Cut)
        for cut, amount in terms:
            parts[cut] += amount
        return cls(tuple(parts))

    @classmethod
    def sum(cls, amounts: Iterable["Amount"]) -> Self:
        return cls(tuple(map(math.fsum, zip(cls().parts, *(each.parts for each in amounts), strict=True))))

    def also_by_cp(self) -> "Amount":
        """Return this amount, from outside the blocks, as one that `cp` divides too."""
        return Amount.of((Cut.CP, self.parts[Cut.NONE]), (Cut.CP_AND_TP, self.parts[Cut.TP]))

    def per_rank(self, tp: int = 1, cp: int = 1, sequence_parallel: bool = False) -> float:
        whole, by_tp, by_cp, by_sequence, by_both = self.parts
        in_blocks = by_cp + by_sequence / (tp if sequence_parallel else 1) + by_both / tp
        return whole + by_tp / tp + in_blocks / cp


Role = Literal["matrices", "small", "other"]
"""In half precision FSDP gathers a unit's matrices in that dtype, and leaves the small ones beside them replicated.
Any other parameters are gathered as they are stored."""


@dataclass(frozen=True)
class Weights:
    """Those of a module's parameters that every layout treats alike."""

    role: Role
    trainable: Amount
    states: Amount
    """Values that the optimizer keeps."""
    frozen_bytes: Amount = Amount()
    half_bytes: Amount = Amount()
    """Of them all, in half precision."""
    cast_bytes: Amount = Amount()
    """Of the half-precision copies that a forward pass makes of them."""
    largest: Amount = Amount()
    """Values of the largest trainable one."""
    of_experts: bool = False
    is_tied: bool = False
    """An earlier module has the same, so only a later pipeline stage needs them."""
    needs_whole: bool = False
    """Their optimizer works on whole matrices."""
    update_flops: Amount = Amount()


class Moment(NamedTuple):
    """A point in a module's pass at which memory may peak."""

    activations: Amount
    """Bytes alive, beyond those that earlier modules have saved."""
    gradients: float = 0
    """The share of the module's weights that have their gradient."""


class Logits(NamedTuple):
    """The size of a head whose logits are made on demand, a chunk at a time."""

    tokens: float
    vocabulary: int
    width: int
    is_split: bool


@dataclass(frozen=True)
class ModuleCost:
    """The costs of one top-level module: a repeated block, or a module with weights outside the blocks.

    FLOPs and activation bytes are for one sample. FLOPs, traffic and operation counts cover forward and backward.
    Modules that differ only in name are equal.
    """

    name: str = field(compare=False)
    is_block: bool = False
    weights: tuple[Weights, ...] = ()
    flops: Amount = Amount()
    memory_traffic: Amount = Amount()
    """Bytes read and written by operations other than matmuls."""
    saved: Amount = Amount()
    """Bytes of activations saved for the backward pass."""
    forward: tuple[Moment, ...] = ()
    backward: tuple[Moment, ...] = ()
    input_bytes: float = 0
    tp_bytes: float = 0
    """Bytes that tensor parallelism all-reduces."""
    tp_all_reduces: int = 0
    attention_bytes: Amount = Amount()
    """Of queries, keys, values and outputs, which context parallelism exchanges."""
    routed_bytes: float = 0
    """Of the tokens that go to experts, once for each expert chosen."""
    calls: int = 0
    """The number of ATen operations."""
    logits: Logits | None = None


@dataclass(frozen=True)
class Workload:
    """All that the cost model needs to know about a model and its training recipe."""

    description: str
    modules: Sequence[ModuleCost]
    precision: Precision
    batch_size: int
    check: Callable[[Layout, bool], None]
    """Raises `BadInput` if the model refuses a layout's tp, cp or ep, or sequence parallelism."""
    stages: Callable[[int], list[int]]
    """For a number of pipeline stages, the index of each one's first module. Raises `BadInput` if it cannot."""
    least_micro_batch: int = 1
    steps_per_epoch: int | None = None
    total_steps: int | None = None
    tokens: int | None = None
    """Tokens in a sample, for a language model."""
    granularity: Granularity = Granularity.ELEMENT
    """Of the task's own optimizers."""
    experts: int = 1
    """The fewest in any layer of a mixture."""
    modules_under_ep: Sequence[ModuleCost] = ()
    """A mixture's, when its experts run as expert parallelism runs them."""
    caveat: Callable[[Layout, bool], str | None] = lambda *_: None
    """Why a layout, with or without sequence parallelism, may be refused at its first step, or train another model."""
    changes_dropout: Callable[[Layout, bool], bool] = lambda *_: False
    """Whether its dropout then draws other masks than one process does."""

    @cached_property
    def parameters(self) -> float:
        """The trainable ones."""
        held = (each for module in self.modules for each in module.weights if not each.is_tied)
        return Amount.sum(each.trainable for each in held).per_rank()


def transformer(
    parameters: float, context: int, precision: Precision, states: float, batch_size: int, muon: bool = False
) -> Workload:
    """Derive the workload of a typical transformer from its parameter count.

    Its width is 128 times its number of layers, and its attention is fused (Korthikanti et al., 2022).
    """
    layers = max(1, round((parameters / 12 / 128**2) ** (1 / 3)))
    width, size = math.sqrt(parameters / layers / 12), {"fp32": 4, "fp64": 8}.get(precision, 2)
    hidden, each = context * width * size, parameters / layers

    def of_weights(times: float) -> Amount:
        return Amount.of((Cut.TP, times * each))

    def of_hidden(gathered: float, along_sequence: float, sharded: float) -> Amount:
        times = {Cut.CP: gathered, Cut.CP_AND_SEQUENCE: along_sequence, Cut.CP_AND_TP: sharded}
        return Amount.of(*((cut, count * hidden) for cut, count in times.items()))

    weights = Weights(
        "matrices",
        of_weights(1),
        of_weights(states),
        half_bytes=of_weights(2),
        cast_bytes=of_weights(2 * (size == 2)),
        largest=of_weights(1 / 3),
        needs_whole=muon,
        update_flops=of_weights(MUON_FLOPS * width * muon),
    )
    block = ModuleCost(
        "block",
        is_block=True,
        weights=(weights,),
        flops=Amount.of((Cut.CP_AND_TP, context * (6 * each + 7 * context * width))),
        memory_traffic=of_hidden(0, 40, 30),
        saved=of_hidden(2, 3, 12),
        forward=(Moment(of_hidden(3, 4, 12)),),
        # In the MLP, beside its two gradients; and at the end.
        backward=(Moment(of_hidden(2, 4, 16), 1 / 3), Moment(of_hidden(1, 3, 0), 1)),
        input_bytes=hidden,
        tp_bytes=4 * hidden,
        tp_all_reduces=4,
        attention_bytes=of_hidden(0, 0, 4),
        calls=80,
    )

    def check(layout: Layout, _sequence_parallel: bool) -> None:
        if layout.ep > 1:
            raise BadInput("--params stands for a model without experts; name a task that has some")
        most = max(8, layers)
        if (ways := layout.tp * layout.cp) > most or ways & (ways - 1):
            raise BadInput(f"tp and cp divide the heads, so their product must be a power of 2 up to {most}")

    def stages(count: int) -> list[int]:
        if count > layers:
            raise BadInput(f"{count} stages are more than the {layers} layers")
        return [layers * stage // count for stage in range(count)]

    return Workload(
        f"a transformer of {layers} layers and width {width:,.0f}, on {context:,} tokens a sample",
        [block] * layers,
        precision,
        batch_size,
        check,
        stages,
        tokens=context,
    )
