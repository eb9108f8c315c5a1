"""The cost model: one layout's memory, traffic and step time. docs/planning.md derives the formulas."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from oarlock.comm.compression.compressor import bytes_of_all_reduce
from oarlock.planner.memory import Memory, memory_of
from oarlock.planner.stage import Stage, Stages, Variant

# The usable share of a device's memory. The rest goes to the runtime, communication buffers and fragmentation.
USABLE = 0.9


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
    waiting: float
    """Of `seconds`, those spent waiting for data parallelism's traffic."""


class _Traffic(NamedTuple):
    sent: float = 0
    seconds: float = 0


def _compute_seconds(stage: Stage, variant: Variant) -> float:
    """Estimate the time of one micro-batch's forward and backward pass."""
    speeds, is_gpu = stage.hardware.speeds, stage.hardware.is_gpu
    rate = speeds.half_flops if stage.is_half else speeds.flops / (stage.size / 4)
    flops = moved = calls = in_blocks = 0.0
    for module, count in stage.runs:
        flops, moved = flops + module.flops * count, moved + module.memory_traffic * count
        calls += module.cost.calls * count
        in_blocks += module.flops * count * module.cost.is_block
    # Matmuls read each weight twice, and write its gradient; a cast reads and writes it once more each way.
    of_weights = 2 * sum(each.stored * count for each, count in stage.held) + stage.trained * (
        1 + 3 * stage.is_half
    )
    busy = (
        variant.micro_batch_size * (flops / rate + moved / speeds.bandwidth) + of_weights / speeds.bandwidth
    )
    once = max(busy, calls * speeds.call) if is_gpu else busy + calls * speeds.call
    return once * (1 + in_blocks / (flops or 1) / 3 * variant.recomputes)


def _in_layers(stage: Stage, variant: Variant) -> _Traffic:
    """One micro-batch's collectives of tp, cp and ep. The next operation needs each, so none is hidden."""
    layout, hardware, sent, seconds = stage.layout, stage.hardware, 0.0, 0.0
    tp, cp, ep = layout.tp, layout.cp, layout.ep
    if tp * cp * ep == 1:
        return _Traffic()
    links = hardware.link(tp, 1), hardware.all_to_all_link(cp, tp), hardware.all_to_all_link(ep, cp * tp)
    for module, count in stage.runs:
        cost = module.cost
        times = count * (1 + variant.recomputes * cost.is_block / 2)
        of_tp = bytes_of_all_reduce(cost.tp_bytes / (cp if cost.is_block else 1), tp)
        of_cp = 2 * cost.attention_bytes.per_rank(tp, cp) * (1 - 1 / cp) * cost.is_block
        # To the experts and back, in each direction.
        of_ep = 4 * cost.routed_bytes / cp * (1 - 1 / ep)
        # Sequence parallelism sends the same bytes, in an all-gather and a reduce-scatter for each all-reduce.
        waits = (
            cost.tp_all_reduces * (tp > 1) * (1 + variant.sequence_parallel)
            + 8 * bool(of_cp)
            + 5 * bool(of_ep)
        )
        sent += times * variant.micro_batch_size * (of_tp + of_cp + of_ep)
        sending = variant.micro_batch_size * (of_tp / links[0] + of_cp / links[1] + of_ep / links[2])
        seconds += times * (sending + waits * hardware.speeds.latency)
    return _Traffic(sent, seconds)


def _between_data_ranks(stage: Stage, micro_batches: int, compute_seconds: float) -> _Traffic:
    """Data parallelism's bytes in a step, and the seconds that do not overlap with compute."""
    layout, hardware, zero = stage.layout, stage.hardware, stage.zero
    replicas, span = layout.size(*layout.replica_axes), stage.ranks * layout.tp
    sent = seconds = of_replicas = 0.0
    for held, count in stage.held:
        one_way = bytes_of_all_reduce(held.trained * count, held.ranks) / 2
        gather = bytes_of_all_reduce(held.gathered * count, held.ranks) / 2
        if not held.in_fsdp:
            own = 2 * one_way
        elif zero == 2:
            own = gather + (1 if stage.reduces_once else micro_batches) * one_way
        else:
            own = micro_batches * (2 * gather + one_way)
        sent, seconds = sent + own, seconds + own / hardware.link(held.ranks, span // held.ranks)
        of_replicas += bytes_of_all_reduce(held.trained * count / stage.updaters(held), replicas)
    if zero >= 2:
        seconds += 3 * micro_batches * stage.modules * hardware.speeds.latency
    if stage.shares_memory:
        # Nothing overlaps, as the same cores compute and copy. Shared weights need no all-gather.
        waiting = seconds / (2 if stage.uses_zero1 else 1)
    else:
        backward = 2 / 3 * compute_seconds
        hidden = (
            backward,
            min(backward, seconds / 2),
            backward * micro_batches,
            compute_seconds * micro_batches,
        )
        # On GPUs, buckets wait for the experts' last all-to-all.
        overlaps = (layout.ep == 1 or not hardware.is_gpu) if zero < 2 else hardware.is_gpu
        waiting = max(seconds - hidden[zero] * overlaps, seconds / max(2, stage.modules))
    # Replicas sum their shards once a step. On GPUs, FSDP does that during the last backward pass.
    across = of_replicas / hardware.link(replicas, span)
    if zero >= 2 and hardware.is_gpu:
        across = max(across - 2 / 3 * compute_seconds, across / max(2, stage.modules))
    return _Traffic(sent + of_replicas, waiting + across)


def _update(stage: Stage, variant: Variant, micro_batches: int) -> _Traffic:
    """A step's time in the optimizer, and in copying and accumulating gradients and weights."""
    hardware, speeds, layout = stage.hardware, stage.hardware.speeds, stage.layout
    is_offloaded = bool(variant.offload) and hardware.is_gpu
    moved = 4 * stage.updated + 2 * stage.states
    seconds = moved / (speeds.of_host / hardware.per_host if is_offloaded else speeds.bandwidth)
    gathers = 2 * micro_batches if stage.zero == 3 else 1
    copied = filled = to_host = to_owners = flops = 0.0
    for held, count in stage.held:
        if held.in_fsdp:
            # Each all-gather fills a buffer and is copied out. Gradients are computed unsharded, and copied into one.
            filled += (2 + 1 / held.ranks) * (gathers * held.gathered + micro_batches * held.trained) * count
            to_host += (gathers * held.stored + micro_batches * held.trained) / held.ranks * count
        else:
            copied += held.trained * (3 * (micro_batches - 1) + 2 * (held.ranks > 1)) * count
        if held.of.needs_whole:
            share = count / stage.updaters(held)
            # Weights and gradients go to their owners, and the weights come back.
            to_owners += 3 * held.trained * share * stage.has_owners(held)
            flops += held.of.update_flops.per_rank(layout.tp) * share / (layout.ep if held.is_apart else 1)
    seconds += (copied + 2 * filled) / speeds.bandwidth + flops / speeds.half_flops
    seconds += to_owners / hardware.all_to_all_link(stage.ranks * layout.tp, 1)
    if is_offloaded:
        seconds += (to_host if variant.offload == "parameters" else 3 * stage.updated) / speeds.to_host
    if stage.returns_freed_memory:
        saved = sum(module.saved * count for module, count in stage.runs)
        seconds += (filled + micro_batches * variant.micro_batch_size * saved) * speeds.first_touch
    return _Traffic(to_owners, seconds)


def _micro_batches(variant: Variant, batch_size: int) -> int:
    return math.ceil(math.ceil(batch_size / variant.micro_batch_size) / (variant.layout.dp or 1))


def memory_by_stage(stages: Stages, variant: Variant, batch_size: int) -> list[Memory]:
    """Estimate the memory of a rank in each pipeline stage."""
    rounds = _micro_batches(variant, batch_size)
    return [memory_of(stage, variant, place, rounds) for place, stage in enumerate(stages.of(variant))]


def estimate(stages: Stages, variant: Variant, batch_size: int) -> Estimate:
    """Estimate a step of `batch_size` samples. Memory and traffic are those of the worst stage."""
    layout, hardware, rounds = variant.layout, stages.hardware, _micro_batches(variant, batch_size)
    ranks, pp, turns = stages.of(variant), layout.pp, variant.stages_per_rank
    memories, passes, traffic, tails, waits = [], {}, [], [], []
    hop = max(each.received for each in ranks) * variant.micro_batch_size * 2
    # Of equal stages, the first has the most micro-batches in flight.
    for stage in dict.fromkeys(ranks):
        memories.append(memory_of(stage, variant, ranks.index(stage), rounds))
        compute, in_layers = _compute_seconds(stage, variant), _in_layers(stage, variant)
        data, update = _between_data_ranks(stage, rounds, compute), _update(stage, variant, rounds)
        passes[stage] = compute + in_layers.seconds
        traffic.append(rounds * (in_layers.sent + hop * turns) + data.sent + update.sent)
        tails.append(data.seconds + update.seconds)
        waits.append(data.seconds)
    memory, busy, slowest = (
        max(memories, key=lambda each: each.peak),
        sum(map(passes.__getitem__, ranks)),
        max(passes.values()),
    )
    filling = (busy - slowest) / turns + (pp - 1) * hop / hardware.link(pp, hardware.devices // pp)
    pipeline_seconds, n = rounds * slowest + filling, ranks[0].ranks
    paper = (16, 4 + 12 / n, 2 + 14 / n, 16 / n)[layout.zero] * stages.work.parameters / (layout.tp * pp)
    on_a_host = max(each.on_host for each in memories) * min(hardware.per_host, hardware.devices)
    return Estimate(
        variant,
        batch_size,
        memory,
        paper,
        max(traffic),
        max(0.0, 1 - rounds * busy / pp / pipeline_seconds) if pp > 1 else 0.0,
        pipeline_seconds + max(tails),
        memory.peak + memory.on_host * (not hardware.is_gpu) <= USABLE * hardware.memory
        and on_a_host <= USABLE * (hardware.host_memory or math.inf),
        max(waits),
    )
