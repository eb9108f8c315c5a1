"""The cost model: one layout's memory, traffic and step time. docs/planning.md derives the formulas."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from oarlock.comm.compression.compressor import bytes_of_all_reduce
from oarlock.config.layout import Layout
from oarlock.parallel.fsdp import REDUCE_ONCE_BELOW
from oarlock.parallel.optimizer_sharding import WORTH_SPLITTING_BYTES
from oarlock.planner.hardware import Hardware
from oarlock.planner.workload import ModuleCost, TPAmount, Workload
from oarlock.training.trainer import LARGE_MODEL

# The usable share of a device's memory. The rest goes to the runtime, communication buffers and fragmentation.
USABLE = 0.9


@dataclass(frozen=True)
class Variant:
    """A layout with a micro-batch size, with or without activation checkpointing."""

    layout: Layout
    micro_batch_size: int
    recomputes: bool


@dataclass(frozen=True)
class Memory:
    """Bytes on one device, at its peak."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    working: float
    """Gathered weights, half-precision copies, and the temporaries of a running operation."""

    @property
    def model_state(self) -> float:
        return self.weights + self.gradients + self.optimizer

    @property
    def peak(self) -> float:
        return self.model_state + self.activations + self.working


@dataclass(frozen=True)
class Estimate:
    """The predicted cost of one training step."""

    variant: Variant
    batch_size: int
    memory: Memory
    """On the device that needs the most."""
    zero_paper_bytes: float
    """Model state on a device by the ZeRO paper's formula, for comparison."""
    traffic: float
    """Bytes that a device sends in a step."""
    bubble: float
    """The share of the pipeline's time that a stage is idle."""
    seconds: float
    fits: bool


class _Stage:
    """The costs of one rank in one pipeline stage. Without pipelining, the stage is the entire model."""

    def __init__(
        self,
        modules: Sequence[ModuleCost],
        is_first: bool,
        work: Workload,
        hardware: Hardware,
        variant: Variant,
    ):
        self._modules, self._work, self._hardware, self._variant = modules, work, hardware, variant
        layout, self._micro = variant.layout, variant.micro_batch_size
        self._tp, self._dp = layout.tp, layout.dp or 1
        self._zero, self._is_half = layout.zero * (self._dp > 1), work.precision in ("bf16", "fp16")
        self._size = 8 if work.precision == "fp64" else 4
        tied = 0 if is_first else self._total("tied")
        self.parameters = self._total("trainable") + tied
        self._trained = self.parameters * self._size
        self._weights = self._trained + self._total("frozen_bytes")
        # FSDP gathers the blocks' matrices in half precision. It reduces gradients in float32.
        self._saving = 2 * self._is_half
        self._gathered = self._weights - self._saving * self._total("matrices")
        self._shares_memory = (
            not hardware.is_gpu and self._dp > 1 and self._dp * self._tp <= hardware.per_host
        )
        for_speed = self._shares_memory and self._zero == 0 and self._trained >= WORTH_SPLITTING_BYTES
        self._splits_update = self._zero > 0 or for_speed
        has_room = hardware.is_gpu and self._trained < REDUCE_ONCE_BELOW * hardware.memory
        self._reduces_once = self._zero == 2 and has_room

    def _total(self, name: str, modules: Sequence[ModuleCost] | None = None) -> float:
        return TPAmount.sum(
            [getattr(each, name) for each in (self._modules if modules is None else modules)]
        ).per_rank(self._tp)

    def _bytes_of(self, module: ModuleCost) -> float:
        return module.trainable.per_rank(self._tp) * self._size + module.frozen_bytes.per_rank(self._tp)

    def _gathered_bytes_of(self, module: ModuleCost) -> float:
        return self._bytes_of(module) - self._saving * module.matrices.per_rank(self._tp)

    def memory(self, in_flight: int, micro_batches: int) -> Memory:
        """Estimate peak memory, with the activations of `in_flight` micro-batches held at once."""
        dp, zero, blocks = self._dp, self._zero, [module for module in self._modules if module.is_block]
        weights, gradients = self._weights, self._trained
        if zero >= 2:
            weights, gradients = weights / dp + self._gathered * (zero == 2), gradients / dp
        elif self._splits_update and self._shares_memory:
            weights -= self._trained * (1 - 1 / dp)
        optimizer = self._trained * self._work.optimizer_states / (dp if self._splits_update else 1)
        saved, again = self._total("saved"), 0.0
        if self._variant.recomputes:
            saved += sum(module.input_bytes for module in blocks) - self._total("saved", blocks)
            again = max((module.saved.per_rank(self._tp) for module in blocks), default=0)
        activations = self._micro * (in_flight * saved + again)
        working = 2 * self._micro * max(module.largest_output for module in self._modules)
        if zero >= 2:
            # Weights outside the blocks stay gathered. A unit's gradient has the gathered dtype, and is copied to
            # a buffer in the master dtype. A GPU also holds the all-gather buffers of this unit and the next.
            root = self._gathered - sum(map(self._gathered_bytes_of, blocks)) if blocks else 0
            unit, copies = max(blocks or self._modules, key=self._bytes_of), 1 + (zero == 3)
            gathered = (1 + self._hardware.is_gpu) * self._gathered_bytes_of(unit) + root
            working += self._bytes_of(unit) + copies * gathered
            if micro_batches == 1:
                # Gradient shards are allocated only as activations are freed.
                working = max(0, working - min(activations, gradients))
            elif self._reduces_once:
                working += self._trained
        elif self._is_half and not self._variant.recomputes:
            working += in_flight * self._trained / 2
        return Memory(weights, gradients, optimizer, activations, working)

    def compute_seconds(self) -> float:
        """Estimate the time of one micro-batch's forward and backward pass."""
        speeds, is_gpu = self._hardware.speeds, self._hardware.is_gpu
        rate = speeds.half_flops if self._is_half else speeds.flops / (self._size / 4)
        # Matmuls read each weight twice, and write its gradient; a cast reads and writes it once more each way.
        of_weights = self._weights * 2 + self._trained * (1 + 3 * self._is_half)
        busy = self._micro * (self._total("flops") / rate + self._total("memory_traffic") / speeds.bandwidth)
        busy, calls = (
            busy + of_weights / speeds.bandwidth,
            sum(module.calls for module in self._modules) * speeds.call,
        )
        in_blocks = self._total("flops", [module for module in self._modules if module.is_block]) / (
            self._total("flops") or 1
        )
        return (max(busy, calls) if is_gpu else busy + calls) * (1 + in_blocks / 3 * self._variant.recomputes)

    def tensor_traffic(self) -> tuple[float, float]:
        """Estimate the bytes and seconds of tensor parallelism's all-reduces for one micro-batch."""
        if self._tp == 1:
            return 0, 0
        again = 1 + self._variant.recomputes / 2
        sent = (
            bytes_of_all_reduce(self._micro * sum(module.tp_bytes for module in self._modules), self._tp)
            * again
        )
        waits = sum(module.tp_all_reduces for module in self._modules) * self._hardware.speeds.latency * again
        return sent, sent / self._hardware.link(self._tp, 1) + waits

    def data_traffic(self, micro_batches: int) -> tuple[float, float]:
        """Estimate data parallelism's bytes in a step, and the seconds that do not overlap with compute."""
        hardware, zero = self._hardware, self._zero
        one_way = bytes_of_all_reduce(self._trained, self._dp) / 2
        gather = bytes_of_all_reduce(self._gathered, self._dp) / 2
        sent = {
            2: gather + (1 if self._reduces_once else micro_batches) * one_way,
            3: micro_batches * (2 * gather + one_way),
        }.get(zero, 2 * one_way)
        seconds, compute_seconds = sent / hardware.link(self._dp, self._tp), self.compute_seconds()
        if zero >= 2:
            seconds += 3 * micro_batches * len(self._modules) * hardware.speeds.latency
        if self._shares_memory:
            # Nothing overlaps, as the same cores compute and copy. Shared weights need no all-gather.
            return sent, seconds / (2 if self._splits_update and zero < 2 else 1)
        hidden = (
            2 / 3 * compute_seconds,
            min(2 / 3 * compute_seconds, seconds / 2),
            2 / 3 * compute_seconds * micro_batches,
            compute_seconds * micro_batches,
        )
        unhidden = seconds if zero >= 2 and not hardware.is_gpu else seconds - hidden[zero]
        return sent, max(unhidden, seconds / max(2, len(self._modules)))

    def update_seconds(self, micro_batches: int) -> float:
        """Estimate a step's time in the optimizer, and in copying and accumulating gradients and weights."""
        passes_of_update = 3 + 2 * self._work.optimizer_states + 1
        memory_traffic = self._trained * passes_of_update / (self._dp if self._splits_update else 1)
        speeds = self._hardware.speeds
        if self._zero < 2:
            return (
                memory_traffic + self._trained * (3 * (micro_batches - 1) + 2 * (self._dp > 1))
            ) / speeds.bandwidth
        # Each all-gather fills a buffer and is copied out. Gradients are computed unsharded, and copied into one.
        gathers = 2 * micro_batches if self._zero == 3 else 1
        filled = (2 + 1 / self._dp) * (gathers * self._gathered + micro_batches * self._trained)
        fresh = filled + micro_batches * self._micro * self._total("saved")
        returns_freed_memory = self._work.parameters >= LARGE_MODEL
        return (
            memory_traffic + 2 * filled
        ) / speeds.bandwidth + returns_freed_memory * fresh * speeds.first_touch


def estimate(work: Workload, hardware: Hardware, variant: Variant, batch_size: int) -> Estimate:
    """Estimate a step of `batch_size` samples. Memory and traffic are those of the worst stage."""
    layout, dp, pp = variant.layout, variant.layout.dp or 1, variant.layout.pp
    starts = work.stages(pp) if pp > 1 else [0]
    assert starts
    spans = list(itertools.pairwise([*starts, len(work.modules)]))
    stages = [_Stage(work.modules[start:stop], start == 0, work, hardware, variant) for start, stop in spans]
    rounds = math.ceil(math.ceil(batch_size / variant.micro_batch_size) / dp)
    # With fewer micro-batches than stages, all are in flight at once.
    in_flight = [min(rounds, pp - place) if rounds >= pp else rounds for place in range(pp)]
    memory = max(
        (stage.memory(held, rounds) for stage, held in zip(stages, in_flight, strict=True)),
        key=lambda each: each.peak,
    )
    hop = max(work.modules[start].input_bytes for start in starts) * variant.micro_batch_size * 2 * (pp > 1)
    tensor, data = (
        [stage.tensor_traffic() for stage in stages],
        [stage.data_traffic(rounds) for stage in stages],
    )
    passes = [stage.compute_seconds() + each[1] for stage, each in zip(stages, tensor, strict=True)]
    pipeline_seconds = (
        sum(passes) + (rounds - 1) * max(passes) + (pp - 1) * hop / hardware.link(pp, dp * layout.tp)
    )
    tail_seconds = max(
        each[1] + stage.update_seconds(rounds) for stage, each in zip(stages, data, strict=True)
    )
    paper = (16, 4 + 12 / dp, 2 + 14 / dp, 16 / dp)[layout.zero] * work.parameters / (layout.tp * pp)
    return Estimate(
        variant,
        batch_size,
        memory,
        paper,
        max(rounds * (each[0] + hop) + other[0] for each, other in zip(tensor, data, strict=True)),
        max(0.0, 1 - rounds * sum(passes) / pp / pipeline_seconds) if pp > 1 else 0.0,
        pipeline_seconds + tail_seconds,
        memory.peak <= USABLE * hardware.memory,
    )
