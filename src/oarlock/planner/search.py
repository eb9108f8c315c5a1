"""Try every layout that the model and the settings allow, each at its best micro-batch size, and choose one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from oarlock.config.layout import AUTO, Layout, divisors
from oarlock.config.training import Settings, Values
from oarlock.errors import BadInput
from oarlock.parallel.granularity import Granularity
from oarlock.planner.costs import Estimate, Variant, estimate
from oarlock.planner.hardware import Hardware
from oarlock.planner.workload import Workload

# Estimates within this ratio count as a tie, which the simpler layout wins.
_TIE = 1.1


@dataclass(frozen=True)
class LayoutPlan:
    """The planner's result: an estimate for each layout, and the chosen one (None if none fits in memory)."""

    workload: Workload
    hardware: Hardware
    estimates: list[Estimate]
    """Layouts that fit in memory, fastest first; then the others, smallest first."""
    chosen: Estimate | None


def _layouts(work: Workload, hardware: Hardware, settings: Settings) -> Iterator[Layout]:
    """Yield each dp, tp, pp and ZeRO stage that fills the devices and suits the model and the settings."""
    devices, needs_full_gradients = hardware.devices, bool(settings.sample_noise)
    for tp in (tp for tp in divisors(math.gcd(devices, hardware.per_host)) if tp == 1 or work.takes_tp(tp)):
        for pp in (pp for pp in divisors(devices // tp) if pp == 1 or work.stages(pp)):
            dp = devices // tp // pp
            for zero in range(4 if dp > 1 else 1):
                unmet = [
                    needs_full_gradients and (tp * pp > 1 or zero > 1),
                    work.granularity >= Granularity.TENSOR and (tp > 1 or zero > 1),
                    work.granularity == Granularity.MODEL and (pp > 1 or zero > 0),
                    (settings.compress or settings.all_reduce == "ring") and (zero or dp == 1),
                    settings.offload == "parameters" and zero < 2,
                    settings.sequence_parallel and tp == 1,
                    "pipeline_schedule" in settings.model_fields_set and pp == 1,
                ]
                if not any(unmet):
                    yield Layout(dp, tp, pp, zero)


def _variants(work: Workload, layout: Layout, settings: Settings, batch_size: int) -> Iterator[Variant]:
    """Yield the micro-batch sizes to try, largest first: without recomputation, then with it if that is allowed."""
    passes = (layout.dp or 1) * (2 * layout.pp if layout.pp > 1 else 1)
    sizes = [
        min(
            batch_size,
            settings.given_micro_batch_size or max(work.least_micro_batch, math.ceil(batch_size / passes)),
        )
    ]
    while not settings.micro_batch_size and sizes[-1] > work.least_micro_batch:
        sizes.append(max(work.least_micro_batch, math.ceil(sizes[-1] / 2)))
    free = not (
        {"recompute", "activation_checkpointing"} & settings.model_fields_set or settings.sample_noise
    )
    has_blocks = any(module.is_block for module in work.modules)
    for recomputes in (False, True) if free and has_blocks else (settings.recomputation == "full",):
        yield from (Variant(layout, size, recomputes) for size in sizes)


def _best(work: Workload, hardware: Hardware, layout: Layout, settings: Settings) -> Estimate:
    """Return the layout's first variant that fits and ties with the fastest, or else its smallest."""
    per_rank = settings.batch_size_per_rank
    batch_size = per_rank * (layout.dp or 1) if per_rank else work.batch_size
    tried = [
        estimate(work, hardware, each, batch_size) for each in _variants(work, layout, settings, batch_size)
    ]
    if not (fitting := [each for each in tried if each.fits]):
        return min(tried, key=lambda each: each.memory.peak)
    return next(each for each in fitting if each.seconds <= _TIE * min(other.seconds for other in fitting))


def plan(work: Workload, hardware: Hardware, settings: Settings) -> LayoutPlan:
    """Estimate every layout, or only the one in `settings`, and choose the simplest that ties with the fastest."""
    layouts = list(_layouts(work, hardware, settings))
    if settings.layout not in ("", AUTO):
        if (asked := Layout.parse(settings.layout).over(hardware.devices)).shard:
            raise BadInput("the planner has no estimate for hybrid sharding; leave shard out of --layout")
        layouts = [
            each
            for each in layouts
            if each == asked or (each.dp == 1 and (each.tp, each.pp) == (asked.tp, asked.pp))
        ]
    if not layouts:
        raise BadInput(
            f"no such layout of {hardware.devices} devices suits this model, its optimizer and these settings; "
            "leave out --layout, or the flags that need one, to see those that do"
        )

    def per_sample(each: Estimate) -> float:
        return each.seconds / each.batch_size

    estimates = [_best(work, hardware, layout, settings) for layout in layouts]
    fitting = sorted((each for each in estimates if each.fits), key=per_sample)
    others = sorted((each for each in estimates if not each.fits), key=lambda each: each.memory.peak)
    close = (each for each in fitting if per_sample(each) <= _TIE * per_sample(fitting[0]))
    return LayoutPlan(work, hardware, [*fitting, *others], min(close, key=_complexity, default=None))


def _complexity(each: Estimate) -> tuple[int, ...]:
    layout = each.variant.layout
    return (layout.pp > 1) + (layout.tp > 1), layout.zero, each.variant.recomputes


def settings_of(chosen: Estimate) -> Values:
    """Return the training settings that select this estimate's layout and variant."""
    variant = chosen.variant
    values = {"layout": str(variant.layout), "micro_batch_size": variant.micro_batch_size}
    return values | ({"activation_checkpointing": True} if variant.recomputes else {})
