"""What one rank holds of a workload in a layout: its modules, with each amount divided as the axes divide it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from oarlock.config.layout import Layout
from oarlock.parallel.fsdp import REDUCE_ONCE_BELOW
from oarlock.parallel.optimizer_sharding import WORTH_SPLITTING_BYTES
from oarlock.planner.hardware import Hardware
from oarlock.planner.workload import Amount, ModuleCost, Moment, Weights, Workload
from oarlock.training.trainer import LARGE_MODEL


@dataclass(frozen=True)
class Variant:
    """A layout, with the settings that its cost depends on."""

    layout: Layout
    micro_batch_size: int
    recomputes: bool
    sequence_parallel: bool = False
    offload: Literal["optimizer", "parameters"] | None = None
    gpipe: bool = False
    stages_per_rank: int = 1


class Held(NamedTuple):
    """A rank's `Weights`, in bytes, before ZeRO shards them."""

    trained: float
    stored: float
    """Trainable and frozen."""
    gathered: float
    """The same, in the dtype that FSDP gathers them in."""
    gradient: float
    """As autograd makes it."""
    states: float
    casts: float
    largest: float
    ranks: int
    """Those that sum the gradient in the backward pass."""
    in_fsdp: bool
    is_apart: bool
    """They are experts that `ep` divides, and so a unit of their own."""
    of: Weights


class Local(NamedTuple):
    """A module on one rank. FLOPs and activations are for one sample."""

    cost: ModuleCost
    held: tuple[Held, ...]
    is_unit: bool
    flops: float
    memory_traffic: float
    saved: float
    input_bytes: float
    forward: float
    backward: tuple[tuple[float, float], ...]
    """Each moment's bytes of activations, and share of gradients."""


class Stage:
    """One pipeline rank's modules, as runs of equal ones. Without a pipeline, it is the whole model."""

    def __init__(
        self,
        runs: Sequence[tuple[Local, int]],
        boundaries: tuple[float, float],
        work: Workload,
        hardware: Hardware,
        layout: Layout,
    ) -> None:
        """`boundaries` are the bytes of a sample that it receives and sends on."""
        self.runs, self.work, self.hardware, self.layout = runs, work, hardware, layout
        self.received, self.sent = boundaries
        self.held = [(each, count) for module, count in runs for each in module.held]
        self.modules = sum(count for _, count in runs)
        self.is_half, self.size = work.precision in ("bf16", "fp16"), 8 if work.precision == "fp64" else 4
        self.ranks = layout.size(*layout.gradient_axes())
        self.zero = layout.zero * (self.ranks > 1)
        self.trained = sum(each.trained * count for each, count in self.held)
        self.shares_memory = (
            not hardware.is_gpu and self.ranks > 1 and self.ranks * layout.tp <= hardware.per_host
        )
        for_speed = self.shares_memory and self.zero == 0 and self.trained >= WORTH_SPLITTING_BYTES
        self.uses_zero1 = self.zero == 1 or for_speed
        self.in_fsdp = sum(each.trained * count for each, count in self.held if each.in_fsdp)
        self.reduces_once = (
            self.zero == 2 and hardware.is_gpu and self.in_fsdp < REDUCE_ONCE_BELOW * hardware.memory
        )

    @property
    def returns_freed_memory(self) -> bool:
        """To the system, as a CPU rank does with a large sharded model."""
        return self.zero >= 2 and self.work.parameters >= LARGE_MODEL

    def updaters(self, held: Held) -> int:
        """How many ranks divide the update of these weights, and their optimizer's state."""
        return held.ranks if held.in_fsdp or self.uses_zero1 else 1

    def has_owners(self, held: Held) -> bool:
        """Whether each is sent whole to one rank for its update."""
        is_cut = held.in_fsdp or held.of.trainable.per_rank(self.layout.tp) < held.of.trainable.per_rank()
        # ZeRO leaves each of a stack's experts whole.
        return held.of.needs_whole and is_cut and not held.of.of_experts

    @cached_property
    def updated(self) -> float:
        """Bytes of the weights that this rank updates."""
        return sum(each.trained / self.updaters(each) * count for each, count in self.held)

    @cached_property
    def states(self) -> float:
        return sum(each.states / self.updaters(each) * count for each, count in self.held)


class Stages:
    """Lays a workload out on the pipeline's ranks. A search asks for the same modules many times, so it keeps them."""

    def __init__(self, work: Workload, hardware: Hardware) -> None:
        self.work, self.hardware = work, hardware
        self._has_blocks = any(each.is_block for each in work.modules)
        self._modules = {False: work.modules, True: work.modules_under_ep}
        self._firsts = {
            under_ep: [list(modules).index(each) for each in modules]
            for under_ep, modules in self._modules.items()
        }
        """For each module, the first that equals it."""
        self._locals: dict[tuple[object, ...], Local] = {}
        self._last: tuple[object, list[Stage]] = None, []

    def of(self, variant: Variant) -> list[Stage]:
        """One for each pipeline rank. Ranks with equal modules have the same object."""
        key = variant.layout, variant.sequence_parallel, variant.stages_per_rank
        if self._last[0] != key:
            self._last = key, self._lay_out(variant)
        return self._last[1]

    def _lay_out(self, variant: Variant) -> list[Stage]:
        layout, made, stages = variant.layout, dict[object, Stage](), []
        modules, firsts = self._modules[layout.ep > 1], self._firsts[layout.ep > 1]
        starts = self.work.stages(layout.pp * variant.stages_per_rank) if layout.pp > 1 else [0]
        spans = list(itertools.pairwise([*starts, len(modules)]))
        groups = tuple(layout.size(*layout.gradient_axes(of_experts)) for of_experts in (False, True))
        for rank in range(layout.pp):
            mine = spans[rank :: layout.pp]
            indices = itertools.chain.from_iterable(firsts[start:stop] for start, stop in mine)
            runs = tuple((index, len(list(run))) for index, run in itertools.groupby(indices))
            received = max(modules[start].input_bytes * bool(start) for start, _ in mine)
            sent = max(modules[stop].input_bytes if stop < len(modules) else 0 for _, stop in mine)
            if (key := (runs, received, sent, rank == 0)) not in made:
                local = [(self._local(index, variant, groups, rank == 0), count) for index, count in runs]
                made[key] = Stage(local, (received, sent), self.work, self.hardware, layout)
            stages.append(made[key])
        return stages

    def _local(self, index: int, variant: Variant, groups: tuple[int, ...], is_first: bool) -> Local:
        layout, splits = variant.layout, variant.sequence_parallel
        key = index, layout.tp, layout.cp, layout.ep, splits, layout.zero >= 2, groups, is_first
        if key in self._locals:
            return self._locals[key]
        module = self._modules[layout.ep > 1][index]

        def mine(amount: Amount) -> float:
            return amount.per_rank(layout.tp, layout.cp, splits)

        def fullest(moments: Sequence[Moment]) -> dict[float, float]:
            found: dict[float, float] = {}
            for each in moments:
                found[each.gradients] = max(found.get(each.gradients, 0), mine(each.activations))
            return found

        # The first stage has the original of a tied weight.
        held = (
            self._held(each, layout, groups) for each in module.weights if not (each.is_tied and is_first)
        )
        along_sequence = layout.cp * (layout.tp if splits else 1) if module.is_block else 1
        self._locals[key] = Local(
            module,
            tuple(held),
            module.is_block or not self._has_blocks,
            mine(module.flops),
            mine(module.memory_traffic),
            mine(module.saved),
            module.input_bytes / along_sequence,
            max(fullest(module.forward).values(), default=0),
            tuple((alive, share) for share, alive in sorted(fullest(module.backward).items())) or ((0, 1),),
        )
        return self._locals[key]

    def _held(self, weights: Weights, layout: Layout, groups: tuple[int, ...]) -> Held:
        is_half, size = self.work.precision in ("bf16", "fp16"), 8 if self.work.precision == "fp64" else 4
        is_apart = weights.of_experts and layout.ep > 1
        share = math.ceil(self.work.experts / layout.ep) / self.work.experts if is_apart else 1

        def mine(amount: Amount) -> float:
            return amount.per_rank(layout.tp) * share

        ranks, trained = groups[is_apart], size * mine(weights.trainable)
        in_fsdp = layout.zero >= 2 and ranks > 1 and not (is_half and weights.role == "small")
        in_half, stored = (
            in_fsdp and is_half and weights.role == "matrices",
            trained + mine(weights.frozen_bytes),
        )
        return Held(
            trained,
            stored,
            mine(weights.half_bytes) if in_half else stored,
            trained / 2 if in_half else trained,
            size * mine(weights.states),
            0 if in_half else mine(weights.cast_bytes),
            mine(weights.largest) * (2 if in_half else size),
            ranks,
            in_fsdp,
            is_apart,
            weights,
        )
