"""A rank's peak memory: its model state, and the most that is alive beside that at any moment of a step.

The moments are each module's forward pass, backward pass and reduction of gradients, and the update. Along a run of
equal modules memory changes steadily, so only those at its ends are looked at.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from oarlock.parallel.logits.chunks import Projection
from oarlock.parallel.pipeline import schedules
from oarlock.planner.stage import Local, Stage, Variant
from oarlock.planner.workload import Logits


@dataclass(frozen=True)
class Memory:
    """Bytes on one device, at its peak."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    working: float
    """Gathered weights, half-precision copies, and the temporaries of a running operation."""
    on_host: float = 0
    """What offloading keeps in the host's memory."""

    @property
    def model_state(self) -> float:
        return self.weights + self.gradients + self.optimizer

    @property
    def peak(self) -> float:
        return self.model_state + self.activations + self.working


class _Pass(NamedTuple):
    """The bytes that a micro-batch needs in one module, beyond what the modules before it keep."""

    kept: float
    """From its forward pass to its backward pass."""
    cached: float
    """Casts that autocast keeps until the forward pass ends, though the block is recomputed."""
    forward: float
    backward: tuple[float, float]
    """In a step's first backward pass, and in one that adds to earlier gradients."""
    reducing: float
    stays: float
    """Gradients that the first backward pass leaves for the rest of the step."""
    root_gradients: float
    """Those that wait, unsharded, for the end of each backward pass."""
    gathered: float
    reduced: float
    """The sizes of its unit's all-gather and reduce-scatter buffers, but for experts that are a unit of their own."""


def memory_of(stage: Stage, variant: Variant, place: int, micro_batches: int) -> Memory:
    """Estimate the peak memory of pipeline rank `place`, in a step of `micro_batches`."""
    weights = gradients = gathered = on_host = 0.0
    for held, count in stage.held:
        share = count / held.ranks if held.in_fsdp else count
        if held.in_fsdp and variant.offload == "parameters":
            on_host += (held.stored + held.trained) * share
        else:
            weights, gradients = weights + held.stored * share, gradients + held.trained * share
        gathered += held.gathered * count * (held.in_fsdp and stage.zero == 2)
        if stage.uses_zero1 and stage.shares_memory:
            weights -= held.trained * count * (1 - 1 / held.ranks)
    optimizer = 0 if variant.offload else stage.states
    on_host += stage.states - optimizer + 2 * stage.updated * (variant.offload == "optimizer")
    passes = [(_pass(module, stage, variant), count) for module, count in stage.runs]
    in_flight = _in_flight(place, variant.layout.pp, variant.stages_per_rank, micro_batches, variant.gpipe)
    # A stage keeps what it has received beside the copy that it works on, and what it has sent until that is answered.
    kept = sum(each.kept * count for each, count in passes)
    kept += variant.micro_batch_size * (stage.received + stage.sent) * variant.stages_per_rank
    peak = _in_update(stage, variant) - gathered
    # A CPU rank's heap keeps its freed blocks, and those of activations seldom suit a gradient.
    keeps_freed = not (stage.hardware.is_gpu or stage.returns_freed_memory)
    for adds, held_now in ((keeps_freed, in_flight[0]), (True, in_flight[1])):
        if held_now:
            own = max(_moments(stage, variant, passes, adds, micro_batches))
            peak = max(peak, kept * max(0, held_now - 1) + own)
    activations = max(0, min(peak, kept * max(in_flight)))
    return Memory(weights + gathered, gradients, optimizer, activations, max(0, peak - activations), on_host)


@functools.lru_cache(4096)
def _in_flight(
    place: int, ranks: int, stages_per_rank: int, micro_batches: int, gpipe: bool
) -> tuple[float, float]:
    """How many micro-batches a rank holds at its first backward pass, and at most at any later one."""
    if ranks == 1:
        return 1, micro_batches > 1
    count, at_backward = 0, []
    # Longer schedules only repeat themselves.
    micro_batches = micro_batches if gpipe else min(micro_batches, 3 * ranks + micro_batches % ranks)
    for action in schedules.actions(place, ranks, stages_per_rank, micro_batches, gpipe):
        at_backward += [count / stages_per_rank] * action.backward
        count += -1 if action.backward else 1
    return at_backward[0], max(at_backward[1:], default=0)


def _moments(
    stage: Stage, variant: Variant, passes: list[tuple[_Pass, int]], adds: bool, micro_batches: int
) -> Iterator[float]:
    """One micro-batch's bytes, beyond the model state with all its gradients. With `adds`, those exist already."""
    is_gpu, micro = stage.hardware.is_gpu, variant.micro_batch_size
    root = [each for module, _ in stage.runs if not module.is_unit for each in module.held if each.in_fsdp]
    root_weights = sum(each.gathered for each in root)
    root_gradients = sum(each.root_gradients * count for each, count in passes)
    stays = sum(each.stays * count for each, count in passes)
    root_shards = sum(each.trained / each.ranks for each in root) * (variant.offload != "parameters")
    gathers = stage.zero == 3 or not adds
    base = root_weights * (stage.zero == 3) + micro * stage.received
    if adds:
        # Gradients that it has sent back wait until the stage before has taken them.
        base += micro * stage.received * min(variant.layout.pp, micro_batches - 1)
    if stage.reduces_once and micro_batches > 1:
        # Shards of the gradients then come only in the last pass, as the whole ones go.
        base += stage.in_fsdp - stays - root_shards
    elif not adds:
        base -= stays + root_shards
    kept = cached = 0.0
    later_gradients = root_gradients + stays * (not adds)
    # An all-gather's buffer lives until the next one has been copied out.
    earlier_gather, prefetched = root_weights * gathers, 0.0
    for index, (each, count) in enumerate(passes):
        # On a GPU, backward fetches the next unit ahead, and keeps the last one's buffer until that has been reduced.
        following = next((other.reduced for other, _ in passes[index + 1 :] if other.reduced), 0)
        for done in {0, min(1, count - 1), max(0, count - 2), count - 1}:
            before = base + kept + done * each.kept
            lingering = 0 if each.gathered else earlier_gather
            yield before + cached + done * each.cached + each.forward + lingering + each.gathered * gathers
            gradients = later_gradients - (done + 1) * (each.root_gradients + each.stays * (not adds))
            ahead = (each.gathered if done else prefetched) * (stage.zero == 3)
            behind = each.reduced if done < count - 1 else following
            in_backward = max(each.backward[adds] + is_gpu * behind, each.reducing)
            yield before + gradients + in_backward + is_gpu * ahead + 2 * micro * stage.sent
        kept, cached = kept + count * each.kept, cached + count * each.cached
        later_gradients -= count * (each.root_gradients + each.stays * (not adds))
        if each.gathered:
            earlier_gather, prefetched = each.gathered * gathers, each.gathered
    if root and not (stage.reduces_once and micro_batches > 1):
        yield base - root_weights * (stage.zero == 3) + stays * (not adds) + 2 * root_gradients + root_shards


def _pass(module: Local, stage: Stage, variant: Variant) -> _Pass:
    micro, is_recomputed = variant.micro_batch_size, variant.recomputes and module.cost.is_block
    casts = cached = stays = root = fresh = largest = 0.0
    # Each is of the module's own unit, and then of its experts' unit.
    gathered, reduced, gradient = [0.0, 0.0], [0.0, 0.0], [0.0, 0.0]
    for held in module.held:
        casts, largest = casts + held.casts, max(largest, held.largest)
        # FSDP switches autocast's cache off, and experts are cast outside it.
        cached += held.casts * (is_recomputed and stage.zero < 2 and not held.of.of_experts)
        if held.in_fsdp and module.is_unit:
            gathered[held.is_apart] += held.gathered
            reduced[held.is_apart] += held.trained
            gradient[held.is_apart] += held.gradient
            stays += held.trained / held.ranks * (variant.offload != "parameters")
        elif held.in_fsdp:
            root += held.trained
        elif held.ranks == 1:
            fresh += held.trained
    whole, weights = sum(gradient) + root, sum(gathered) * (stage.zero == 3)
    saved, forward = micro * module.saved + casts, micro * module.forward + casts
    # A gradient that is added to another, or copied to a bucket, exists twice. So does one that is widened.
    has_copy = casts > 0 and not (gathered[0] or gathered[1])
    is_summed = [(whole + fresh == 0) or any(held.of.is_tied for held in module.held), whole == 0]
    backward = [
        max(
            micro * alive + share * (whole + fresh * (not adds)) + (1 - share) * casts
            for alive, share in module.backward
        )
        + largest * (is_summed[adds] + has_copy / 2)
        for adds in (False, True)
    ]
    if module.cost.logits:
        saved, forward, passing = _of_chunks(module.cost.logits, stage, variant, largest, casts)
        backward = [passing, passing]
    if is_recomputed:
        again = forward + micro * module.input_bytes
        backward = [max(each, again) for each in backward]
    # A unit's gradients are copied into one buffer. Experts finish while the rest of their block is still gathered.
    reducing = micro * module.input_bytes + gradient[0] + reduced[0]
    if reduced[1]:
        theirs = min(reduced[1] / sum(reduced), module.backward[-1][1])
        after_experts = max(alive for alive, share in module.backward if share >= theirs)
        of_experts = micro * after_experts + gradient[1] + reduced[1] + gathered[0] * (stage.zero == 3)
        reducing = max(reducing, of_experts)
    kept = micro * module.input_bytes if is_recomputed else saved
    return _Pass(
        kept,
        cached,
        forward - saved + kept + weights + gathered[1] * (stage.zero == 3),
        (backward[0] + weights, backward[1] + weights),
        reducing,
        stays + fresh,
        root,
        gathered[0],
        reduced[0],
    )


def _of_chunks(
    logits: Logits, stage: Stage, variant: Variant, gradient: float, cast: float
) -> tuple[float, float, float]:
    """What a head with logits on demand keeps, and needs in its forward and backward pass."""
    layout, wide, size = variant.layout, stage.size, 2 if stage.is_half else stage.size
    tokens, is_split = variant.micro_batch_size * logits.tokens, logits.is_split and layout.tp > 1
    vocabulary = math.ceil(logits.vocabulary / layout.tp) if is_split else logits.vocabulary
    mine = math.ceil(tokens / layout.cp)
    is_recomputed = stage.work.precision == "fp16" or (variant.gpipe and layout.pp > 1)
    chunk = _chunk_tokens(mine, logits.vocabulary, is_recomputed) * vocabulary
    # The head's input, and this rank's rows of it in the dtype of the product.
    given, rows = tokens * logits.width * wide, mine * logits.width * size
    if is_recomputed:
        forward = given + rows + cast + chunk * (size + 2 * wide)
        return rows, forward, given + 2 * rows + gradient + cast + max(gradient + cast, chunk * 3 * wide)
    # The forward pass finds the gradients. In half precision, a chunk's product is widened as it is added.
    kept = gradient + 2 * rows
    # The logits, a wide copy, and their scores or gradient. In full precision a CPU works in place.
    in_softmax = size + wide + (size if is_split else wide)
    if not stage.is_half:
        in_softmax = size * (1 + stage.hardware.is_gpu)
    return kept, kept + given + cast + max(chunk * in_softmax, chunk * size + cast), kept + 2 * given


@functools.lru_cache(256)
def _chunk_tokens(tokens: int, vocabulary: int, is_recomputed: bool) -> int:
    rows = torch.empty(tokens, 0)
    return min(
        tokens, int(next(Projection(rows, rows, None, (), vocabulary, None).spans(is_recomputed)).stop)
    )


def _in_update(stage: Stage, variant: Variant) -> float:
    """Estimate the update's extra bytes: the full matrices and gradients that a rank owns, as under Muon."""
    owned = [(held, count) for held, count in stage.held if held.of.needs_whole]
    if not owned or variant.offload:
        return 0
    largest = stage.size * max(
        held.of.largest.per_rank() / (stage.work.experts if held.of.of_experts else 1) for held, _ in owned
    )
    wholes = sum(
        held.trained / stage.updaters(held) * count for held, count in owned if stage.has_owners(held)
    )
    return 2 * max(wholes, largest * bool(wholes)) + 2 * largest
