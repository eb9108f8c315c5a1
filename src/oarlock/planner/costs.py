"""One layout's memory, traffic and time. docs/planning.md has the reasoning."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from oarlock.comm.compression.compressor import bytes_of_all_reduce
from oarlock.config.layout import Layout
from oarlock.parallel.model import WORTH_SPLITTING_BYTES
from oarlock.planner.hardware import Hardware
from oarlock.planner.workload import Amount, Piece, Workload
from oarlock.training.trainer import LARGE_MODEL

# The rest is for the runtime, the links' buffers, and gaps between blocks.
USABLE = 0.9


@dataclass(frozen=True)
class Variant:
    layout: Layout
    micro_batch_size: int
    recomputes: bool


@dataclass(frozen=True)
class Memory:
    weights: float
    gradients: float
    optimizer: float
    activations: float
    working: float
    """Gathered weights, half-precision copies, and what an operation needs while it runs."""

    @property
    def model_state(self) -> float:
        return self.weights + self.gradients + self.optimizer

    @property
    def peak(self) -> float:
        return self.model_state + self.activations + self.working


@dataclass(frozen=True)
class Estimate:
    variant: Variant
    batch_size: int
    memory: Memory
    """Of the device that needs the most."""
    zero_paper_bytes: float
    traffic: float
    """Bytes that a device sends in a step."""
    bubble: float
    seconds: float
    fits: bool


class _Stage:
    """One rank of a pipeline stage."""

    def __init__(
        self, pieces: Sequence[Piece], is_first: bool, work: Workload, hardware: Hardware, variant: Variant
    ):
        self._pieces, self._work, self._hardware, self._variant = pieces, work, hardware, variant
        layout, self._micro = variant.layout, variant.micro_batch_size
        self._tp, self._dp = layout.tp, layout.dp or 1
        self._zero, self._is_half = layout.zero * (self._dp > 1), work.precision in ("bf16", "fp16")
        self._size = 8 if work.precision == "fp64" else 4
        self.parameters = self._total("trainable") + (0 if is_first else self._total("tied"))
        self._trained = self.parameters * self._size
        self._weights = self._trained + self._total("frozen_bytes")
        self._shares_memory = (
            not hardware.is_gpu and self._dp > 1 and self._dp * self._tp <= hardware.per_host
        )
        for_speed = self._shares_memory and self._zero == 0 and self._trained >= WORTH_SPLITTING_BYTES
        self._splits_update = self._zero > 0 or for_speed

    def _total(self, name: str, pieces: Sequence[Piece] | None = None) -> float:
        return Amount.sum(
            [getattr(each, name) for each in (self._pieces if pieces is None else pieces)]
        ).over(self._tp)

    def _bytes_of(self, piece: Piece) -> float:
        return piece.trainable.over(self._tp) * self._size + piece.frozen_bytes.over(self._tp)

    def memory(self, in_flight: int, micro_batches: int) -> Memory:
        dp, zero, blocks = self._dp, self._zero, [piece for piece in self._pieces if piece.is_block]
        weights, gradients = self._weights, self._trained
        if zero >= 2:
            weights, gradients = weights / dp + weights * (zero == 2), gradients / dp
        elif self._splits_update and self._shares_memory:
            weights -= self._trained * (1 - 1 / dp)
        optimizer = self._trained * self._work.optimizer_states / (dp if self._splits_update else 1)
        saved, again = self._total("saved"), 0.0
        if self._variant.recomputes:
            saved += sum(piece.taken for piece in blocks) - self._total("saved", blocks)
            again = max((piece.saved.over(self._tp) for piece in blocks), default=0)
        activations = self._micro * (in_flight * saved + again)
        unit = max(map(self._bytes_of, blocks or self._pieces))
        working = 2 * self._micro * max(piece.largest for piece in self._pieces)
        if zero >= 2:
            # What is in no block stays gathered. A unit's gradient passes through a buffer; a GPU also holds those
            # of its gather, and of the next unit's.
            root = self._weights - sum(map(self._bytes_of, blocks)) if blocks else 0
            units = (2 + (zero == 3) + self._hardware.is_gpu * (1 + (zero == 3))) * unit
            working += units + root * (1 + (zero == 3))
            if micro_batches == 1:
                # The gradients' shards are made only as the activations go.
                working = max(0, working - min(activations, gradients))
        elif self._is_half and not self._variant.recomputes:
            working += in_flight * self._trained / 2
        return Memory(weights, gradients, optimizer, activations, working)

    def compute(self) -> float:
        """Seconds for one micro-batch, forward and backward."""
        speeds, is_gpu = self._hardware.speeds, self._hardware.is_gpu
        rate = speeds.half_flops if self._is_half else speeds.flops / (self._size / 4)
        # Products read each weight twice, and write its gradient; a cast reads and writes it once more each way.
        of_weights = self._weights * 2 + self._trained * (1 + 3 * self._is_half)
        busy = self._micro * (self._total("flops") / rate + self._total("moved") / speeds.bandwidth)
        busy, calls = (
            busy + of_weights / speeds.bandwidth,
            sum(piece.calls for piece in self._pieces) * speeds.call,
        )
        in_blocks = self._total("flops", [piece for piece in self._pieces if piece.is_block]) / (
            self._total("flops") or 1
        )
        return (max(busy, calls) if is_gpu else busy + calls) * (1 + in_blocks / 3 * self._variant.recomputes)

    def tensor_traffic(self) -> tuple[float, float]:
        """Bytes and seconds for one micro-batch."""
        if self._tp == 1:
            return 0, 0
        again = 1 + self._variant.recomputes / 2
        sent = (
            bytes_of_all_reduce(self._micro * sum(piece.exchanged for piece in self._pieces), self._tp)
            * again
        )
        waits = sum(piece.exchanges for piece in self._pieces) * self._hardware.speeds.latency * again
        return sent, sent / self._hardware.link(self._tp, 1) + waits

    def data_traffic(self, micro_batches: int) -> tuple[float, float]:
        """Bytes in a step, and the seconds of them that computing does not hide."""
        hardware, zero = self._hardware, self._zero
        one_way = bytes_of_all_reduce(self._trained, self._dp) / 2
        gather = bytes_of_all_reduce(self._weights, self._dp) / 2
        sent = {2: gather + micro_batches * one_way, 3: micro_batches * (2 * gather + one_way)}.get(
            zero, 2 * one_way
        )
        seconds, compute = sent / hardware.link(self._dp, self._tp), self.compute()
        if zero >= 2:
            seconds += 3 * micro_batches * len(self._pieces) * hardware.speeds.latency
        if self._shares_memory:
            # The cores that compute also copy. One copy of the weights saves gathering them.
            return sent, seconds / (2 if self._splits_update and zero < 2 else 1)
        hidden = (
            2 / 3 * compute,
            min(2 / 3 * compute, seconds / 2),
            2 / 3 * compute * micro_batches,
            compute * micro_batches,
        )
        unhidden = seconds if zero >= 2 and not hardware.is_gpu else seconds - hidden[zero]
        return sent, max(unhidden, seconds / max(2, len(self._pieces)))

    def upkeep(self, micro_batches: int) -> float:
        """Seconds a step for the update, and for copying and adding up gradients and weights."""
        passes_of_update = 3 + 2 * self._work.optimizer_states + 1
        moved = self._trained * passes_of_update / (self._dp if self._splits_update else 1)
        speeds = self._hardware.speeds
        if self._zero < 2:
            return (moved + self._trained * (3 * (micro_batches - 1) + 2 * (self._dp > 1))) / speeds.bandwidth
        # Each gather fills a buffer and is copied out of it. Gradients are made whole, and copied into one.
        gathers = 2 * micro_batches if self._zero == 3 else 1
        filled = (2 + 1 / self._dp) * (gathers * self._weights + micro_batches * self._trained)
        fresh = filled + micro_batches * self._micro * self._total("saved")
        is_given_back = self._work.parameters >= LARGE_MODEL
        return (moved + 2 * filled) / speeds.bandwidth + is_given_back * fresh * speeds.first_touch


def estimate(work: Workload, hardware: Hardware, variant: Variant, batch_size: int) -> Estimate:
    layout, dp, pp = variant.layout, variant.layout.dp or 1, variant.layout.pp
    starts = work.stages(pp) if pp > 1 else [0]
    assert starts
    spans = list(itertools.pairwise([*starts, len(work.pieces)]))
    stages = [_Stage(work.pieces[start:stop], start == 0, work, hardware, variant) for start, stop in spans]
    rounds = math.ceil(math.ceil(batch_size / variant.micro_batch_size) / dp)
    # With fewer micro-batches than stages, all are in flight at once.
    in_flight = [min(rounds, pp - place) if rounds >= pp else rounds for place in range(pp)]
    memory = max(
        (stage.memory(held, rounds) for stage, held in zip(stages, in_flight, strict=True)),
        key=lambda each: each.peak,
    )
    hop = max(work.pieces[start].taken for start in starts) * variant.micro_batch_size * 2 * (pp > 1)
    tensor, data = (
        [stage.tensor_traffic() for stage in stages],
        [stage.data_traffic(rounds) for stage in stages],
    )
    passes = [stage.compute() + each[1] for stage, each in zip(stages, tensor, strict=True)]
    flowing = sum(passes) + (rounds - 1) * max(passes) + (pp - 1) * hop / hardware.link(pp, dp * layout.tp)
    ending = max(each[1] + stage.upkeep(rounds) for stage, each in zip(stages, data, strict=True))
    paper = (16, 4 + 12 / dp, 2 + 14 / dp, 16 / dp)[layout.zero] * work.parameters / (layout.tp * pp)
    return Estimate(
        variant,
        batch_size,
        memory,
        paper,
        max(rounds * (each[0] + hop) + other[0] for each, other in zip(tensor, data, strict=True)),
        max(0.0, 1 - rounds * sum(passes) / pp / flowing) if pp > 1 else 0.0,
        flowing + ending,
        memory.peak <= USABLE * hardware.memory,
    )
