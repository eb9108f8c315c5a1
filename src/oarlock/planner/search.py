"""Try every layout that the model and the settings allow, each with the settings that suit it best, and choose one."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from oarlock.config.layout import AUTO, Layout, divisors
from oarlock.config.training import Settings, Values
from oarlock.errors import BadInput
from oarlock.parallel.granularity import Granularity
from oarlock.planner.costs import USABLE, Estimate, estimate
from oarlock.planner.hardware import Hardware
from oarlock.planner.stage import Stages, Variant
from oarlock.planner.workload import Workload

# Estimates within this ratio count as a tie, which the simpler layout wins.
_TIE = 1.1
# With more devices than the first, cp is tried only where it leaves a rank as many tokens as the second.
_FEW_DEVICES, _LEAST_TOKENS = 8, 2048


@dataclass(frozen=True)
class LayoutPlan:
    """The planner's result: an estimate for each layout, and the chosen one (None if none fits in memory)."""

    workload: Workload
    hardware: Hardware
    estimates: list[Estimate]
    """Layouts that fit in memory, fastest first; then the others, smallest first."""
    chosen: Estimate | None

    def caveat(self, each: Estimate) -> str | None:
        """Why it may not train, or not with the result of one process."""
        how = each.variant.layout, each.variant.sequence_parallel
        changes_dropout = self.workload.changes_dropout(*how)
        return self.workload.caveat(*how) or (
            "its dropout masks are not those of one process" if changes_dropout else None
        )


def _refusal(work: Workload, layout: Layout, settings: Settings) -> str | None:
    """Why training would refuse this layout with these settings."""
    sharers, compresses = (
        layout.size(*layout.gradient_axes()),
        settings.compress or settings.all_reduce == "ring",
    )
    for is_unmet, reason in [
        (settings.sample_noise and not layout.keeps_whole_model, "DP-SGD goes only with dp and zero=1"),
        (settings.cuda_graphs and not layout.keeps_whole_model, "--cuda-graphs goes only with dp and zero=1"),
        (
            work.granularity == Granularity.MODEL and (layout.zero or layout.tp * layout.pp * layout.ep > 1),
            "the optimizer needs all tensors at once",
        ),
        (
            compresses and (layout.copies == 1 or (layout.ep > 1 and not layout.zero)),
            "compression needs several copies of the model",
        ),
        (
            settings.offload == "parameters" and (layout.zero < 2 or sharers == 1),
            "--offload parameters needs zero=2 or zero=3 over several ranks",
        ),
        (settings.sequence_parallel and layout.tp == 1, "--sequence-parallel needs tp"),
        ("pipeline_schedule" in settings.model_fields_set and layout.pp == 1, "--pipeline-schedule needs pp"),
        (
            settings.stages_per_rank and settings.pipeline_schedule != "interleaved",
            "--stages-per-rank needs --pipeline-schedule interleaved",
        ),
    ]:
        if is_unmet:
            return reason
    try:
        work.check(layout, settings.sequence_parallel)
        if layout.pp > 1:
            work.stages(layout.pp * _stages_per_rank(settings))
    except BadInput as error:
        return str(error)
    return None


def _stages_per_rank(settings: Settings) -> int:
    return settings.stages_per_rank or (2 if settings.pipeline_schedule == "interleaved" else 1)


class _Search:
    def __init__(self, work: Workload, hardware: Hardware, settings: Settings) -> None:
        self._work, self._hardware, self._settings = work, hardware, settings
        self._stages, self._is_given = Stages(work, hardware), settings.layout not in ("", AUTO)

    def layouts(self) -> Iterator[Layout]:
        """Each dp, tp, pp, cp, ep and ZeRO stage that fills the devices, and is sure to suit the model and settings."""
        work, devices = self._work, self._hardware.devices
        sizes = divisors(devices)
        most_cp = devices if devices <= _FEW_DEVICES else max(1, (work.tokens or 0) // _LEAST_TOKENS)
        for tp, cp in itertools.product(sizes, (cp for cp in sizes if cp <= most_cp)):
            if devices % (tp * cp) or work.caveat(Layout(tp=tp, cp=cp), False):
                continue
            for pp in (pp for pp in sizes if devices % (tp * cp * pp) == 0):
                dp = devices // (tp * cp * pp)
                for ep, zero in itertools.product(
                    divisors(math.gcd(dp, work.experts)), range(4 if dp * cp > 1 else 1)
                ):
                    layout = Layout(dp, tp, pp, zero, None, cp, ep)
                    if not (
                        _refusal(work, layout, self._settings) or (ep > 1 and work.caveat(layout, False))
                    ):
                        yield layout

    def best(self, layout: Layout, offload: Sequence[str | None]) -> Estimate:
        """Estimate a layout's best variant: with the first offloading that fits, and hybrid sharding if much faster."""
        for kind in (each for each in offload if each != "parameters" or layout.zero >= 2):
            if (found := self._best_variant(layout, kind)).fits:
                break
        if self._is_given or layout.zero < 2 or not found.fits:
            return found
        best, least = found, self._hardware.per_host // (layout.cp * layout.tp)
        # A smaller group than a host's ranks would hold more, and send no faster.
        for shard in reversed(
            divisors(layout.dp or 1)[1:-1] if _TIE * (found.seconds - found.waiting) < found.seconds else []
        ):
            if shard >= least and shard % layout.ep == 0:
                if not (
                    hybrid := self._best_variant(replace(layout, shard=shard), found.variant.offload)
                ).fits:
                    break
                best = min(best, hybrid, key=_per_sample)
        return best if _TIE * best.seconds < found.seconds else found

    def _sizes(self, layout: Layout, batch_size: int) -> list[int]:
        """The micro-batch sizes to try, largest first."""
        least, given = self._work.least_micro_batch, self._settings.given_micro_batch_size
        passes = (layout.dp or 1) * (2 * layout.pp if layout.pp > 1 else 1)
        sizes = [min(batch_size, given or max(least, math.ceil(batch_size / passes)))]
        while not given and sizes[-1] > least:
            sizes.append(max(least, math.ceil(sizes[-1] / 2)))
        return sizes

    def _ways(self, layout: Layout) -> list[tuple[bool, bool]]:
        """Whether to recompute, and whether to split the sequence: what the user leaves open, the plainest first."""
        work, settings, given = self._work, self._settings, self._settings.model_fields_set
        is_settled = (
            {"recompute", "activation_checkpointing"} & given or settings.sample_noise or settings.cuda_graphs
        )
        may_recompute = not is_settled and any(module.is_block for module in work.modules)
        may_split = not (
            self._is_given
            or layout.tp == 1
            or "sequence_parallel" in given
            or work.caveat(layout, True)
            or work.changes_dropout(layout, True) > work.changes_dropout(layout, False)
            or _refusal(work, layout, settings.model_copy(update={"sequence_parallel": True}))
        )
        return list(
            itertools.product(
                (False, True) if may_recompute else (settings.recomputation == "full",),
                (False, True) if may_split else (settings.sequence_parallel,),
            )
        )

    def _best_variant(self, layout: Layout, offload: str | None) -> Estimate:
        """Return the layout's first variant that fits and ties with the fastest, or else its smallest."""
        settings, per_rank = self._settings, self._settings.batch_size_per_rank
        batch_size = per_rank * (layout.dp or 1) if per_rank else self._work.batch_size
        sizes, ways = self._sizes(layout, batch_size), self._ways(layout)
        schedule = settings.pipeline_schedule == "gpipe", _stages_per_rank(settings)

        def tried(size: int, way: tuple[bool, bool]) -> Estimate:
            variant = Variant(layout, size, *way, offload, *schedule)  # type: ignore[arg-type]
            return estimate(self._stages, variant, batch_size)

        fitting, smallest = [], tried(sizes[-1], ways[-1])
        if smallest.memory.model_state > USABLE * self._hardware.memory:
            return smallest
        for way in ways:
            for size in sizes:
                if (each := tried(size, way)).fits:
                    fitting.append(each)
                    # Only a pipeline's bubble gains from smaller micro-batches.
                    if each.bubble < 1 - 1 / _TIE:
                        break
                smallest = min(smallest, each, key=lambda each: each.memory.peak)
            # The other ways only save memory.
            if fitting and fitting[0].variant.micro_batch_size == sizes[0]:
                break
        fastest = min((each.seconds for each in fitting), default=0)
        return next((each for each in fitting if each.seconds <= _TIE * fastest), smallest)


def _per_sample(each: Estimate) -> float:
    return each.seconds / each.batch_size


def plan(work: Workload, hardware: Hardware, settings: Settings) -> LayoutPlan:
    """Estimate every layout, or only the one in `settings`, and choose the simplest that ties with the fastest."""
    search, is_given = _Search(work, hardware, settings), settings.layout not in ("", AUTO)
    layouts = [Layout.parse(settings.layout).over(hardware.devices)] if is_given else list(search.layouts())
    if is_given and (reason := _refusal(work, layouts[0], settings)):
        raise BadInput(
            f"no such layout of {hardware.devices} devices suits this model and these settings: {reason}"
        )
    if not layouts:
        raise BadInput(
            f"no layout of {hardware.devices} devices suits this model, its optimizer and these settings; leave out "
            "the flags that need one to see those that do, or give --layout to learn why it does not"
        )
    found = _ranked(work, hardware, [search.best(layout, [settings.offload]) for layout in layouts])
    # Offloading is slow, so it is the last resort.
    if (
        hardware.is_gpu
        and not (is_given or settings.offload)
        and (not found.chosen or found.caveat(found.chosen))
    ):
        kinds = None, "optimizer", "parameters"
        offloaded = _ranked(work, hardware, [search.best(layout, kinds) for layout in layouts])
        if offloaded.chosen and not (found.chosen and offloaded.caveat(offloaded.chosen)):
            return offloaded
    return found


def _ranked(work: Workload, hardware: Hardware, estimates: Sequence[Estimate]) -> LayoutPlan:
    fitting = sorted((each for each in estimates if each.fits), key=_per_sample)
    others = sorted((each for each in estimates if not each.fits), key=lambda each: each.memory.peak)
    found = LayoutPlan(work, hardware, [*fitting, *others], None)
    sure = [each for each in fitting if not found.caveat(each)] or fitting
    close = (each for each in sure if _per_sample(each) <= _TIE * _per_sample(sure[0]))
    return replace(found, chosen=min(close, key=partial(_complexity, hardware), default=None))


def _complexity(hardware: Hardware, each: Estimate) -> tuple[int, ...]:
    variant, layout = each.variant, each.variant.layout
    axes = sum(size > 1 for size in (layout.pp, layout.tp, layout.cp, layout.ep))
    return (
        axes + (layout.tp > hardware.per_host),
        layout.zero,
        bool(layout.shard),
        variant.recomputes,
        variant.sequence_parallel,
    )


def settings_of(chosen: Estimate) -> Values:
    """Return the training settings that select this estimate's layout and variant."""
    variant = chosen.variant
    needed = {
        "activation_checkpointing": variant.recomputes,
        "sequence_parallel": variant.sequence_parallel,
        "offload": variant.offload,
    }
    values: Values = {"layout": str(variant.layout), "micro_batch_size": variant.micro_batch_size}
    return values | {name: value for name, value in needed.items() if value}
