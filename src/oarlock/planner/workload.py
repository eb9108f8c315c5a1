"""What a model costs, piece by piece: as traced from a task, or for a transformer of a given size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

from oarlock.config.training import Precision


@dataclass
class Amount:
    """The part that every tensor-parallel rank has, and the part that they divide."""

    whole: float = 0
    split: float = 0

    def add(self, amount: float, is_split: bool) -> None:
        self.whole, self.split = self.whole + amount * (not is_split), self.split + amount * is_split

    def over(self, ranks: int) -> float:
        return self.whole + self.split / ranks

    @classmethod
    def sum(cls, amounts: Sequence["Amount"]) -> Self:
        return cls(math.fsum(each.whole for each in amounts), math.fsum(each.split for each in amounts))


@dataclass
class Piece:
    """A block, or a module with weights beside the blocks. All but its weights and calls are for one sample."""

    name: str
    is_block: bool = False
    trainable: Amount = field(default_factory=Amount)
    frozen_bytes: Amount = field(default_factory=Amount)
    tied: Amount = field(default_factory=Amount)
    """Trainable parameters that it shares with an earlier piece, and needs its own copy of on another stage."""
    flops: Amount = field(default_factory=Amount)
    """Forward and backward, as are `moved`, `exchanged` and `calls`."""
    moved: Amount = field(default_factory=Amount)
    """Bytes that operations other than matrix products read and write."""
    saved: Amount = field(default_factory=Amount)
    """Bytes kept for the backward pass."""
    largest: float = 0
    """Bytes of its largest result."""
    taken: float = 0
    """Bytes of its input."""
    exchanged: float = 0
    """Bytes that tensor parallelism sums."""
    exchanges: int = 0
    calls: int = 0


@dataclass(frozen=True)
class Workload:
    description: str
    pieces: Sequence[Piece]
    precision: Precision
    optimizer_states: float
    """Values that the optimizer keeps for each parameter."""
    batch_size: int
    takes_tp: Callable[[int], bool]
    stages: Callable[[int], list[int] | None]
    """For a number of stages: the places of the pieces that begin them, if the model can be cut so."""
    least_micro_batch: int = 1
    steps_per_epoch: int | None = None
    total_steps: int | None = None
    tokens: int | None = None
    """In a sample."""

    @property
    def parameters(self) -> float:
        return Amount.sum([piece.trainable for piece in self.pieces]).over(1)


def transformer(
    parameters: float, context: int, precision: Precision, states: float, batch_size: int
) -> Workload:
    """Of the usual proportions, a width of 128 for each layer, with fused attention (Korthikanti et al., 2022)."""
    layers = max(1, round((parameters / 12 / 128**2) ** (1 / 3)))
    width, size = math.sqrt(parameters / layers / 12), {"fp32": 4, "fp64": 8}.get(precision, 2)
    hidden = context * width * size
    block = Piece(
        "block",
        is_block=True,
        trainable=Amount(split=parameters / layers),
        flops=Amount(split=context * (6 * parameters / layers + 7 * context * width)),
        moved=Amount(40 * hidden, 30 * hidden),
        saved=Amount(5 * hidden, 12 * hidden),
        largest=4 * hidden,
        taken=hidden,
        exchanged=4 * hidden,
        exchanges=4,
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
