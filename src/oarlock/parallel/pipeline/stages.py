"""Decide where a pipeline's stages begin."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from oarlock.errors import BadInput, listing, suggest
from oarlock.parallel.pipeline.trace import Trace
from oarlock.parallel.spec import is_within

_ANY_MODEL = "--layout zero=3, which takes any model"


@dataclass(frozen=True)
class Stage:
    """The consecutive top-level modules that one rank runs as a unit."""

    first: str
    """The top-level module that it begins with."""
    inputs: list[int]
    """The indices, in that module's flattened arguments, of the tensors that the previous stage sends."""
    modules: list[str]


def plan(
    trace: Trace, modules: Sequence[str], count: int, explicit: Sequence[str | Sequence[str]] | None
) -> list[Stage]:
    """Divide the top-level modules into `count` stages, as `explicit` says or else with balanced costs."""
    obstacles = _obstacles(trace)
    if explicit is None:
        possible = [place for place in range(1, len(trace.visits)) if place not in obstacles]
        if len(possible) < count - 1:
            example = f" ({next(iter(obstacles.values()))})" if obstacles else ""
            smaller = f"pp={len(possible) + 1}, or " if possible else ""
            raise BadInput(
                f"the layout needs {count} stages, and the model can be cut into {len(possible) + 1} at most, at "
                f"{listing(trace.visits[place].name for place in possible) or 'no module'}{example}; "
                f"use {smaller}{_ANY_MODEL}"
            )
        starts = balanced([visit.cost for visit in trace.visits], possible, count)
    else:
        starts = _explicit_starts(trace, count, explicit)
        for start in starts[1:]:
            if start in obstacles:
                raise BadInput(f"{obstacles[start]}; begin the stage elsewhere, or use {_ANY_MODEL}")
    stages = [
        Stage(
            trace.visits[start].name,
            trace.visits[start].inputs,
            [visit.name for visit in trace.visits[start:stop]],
        )
        for start, stop in itertools.pairwise([*starts, len(trace.visits)])
    ]
    visited = {visit.name for visit in trace.visits}
    stages[-1].modules.extend(name for name in modules if name not in visited)
    return stages


def imbalance(trace: Trace, stages: Sequence[Stage]) -> str | None:
    """Return a warning if one stage has so much of the work that the others mostly wait."""
    costs = [sum(visit.cost for visit in trace.visits if visit.name in stage.modules) for stage in stages]
    if (share := max(costs) / max(1, sum(costs))) < min(0.85, 2 / len(stages)):
        return None
    slowest = stages[costs.index(max(costs))]
    reasons = (
        f" ({reason})"
        for place, reason in _obstacles(trace).items()
        if trace.visits[place].name in slowest.modules
    )
    return f"the stage that begins at {slowest.first} has {share:.0%} of the work{next(reasons, '')}"


def _obstacles(trace: Trace) -> dict[int, str]:
    """Return the visits at which no stage can begin, with the reasons.

    All that a stage needs from earlier ones must be in the arguments of its first module.
    """
    calls = Counter(visit.name for visit in trace.visits)
    readers = [*((visit.name, visit.sources) for visit in trace.visits), ("the output", trace.final_sources)]
    obstacles = {}
    for reader, (name, sources) in enumerate(readers):
        earliest = min(sources, default=reader)
        for place in range(earliest + 1, reader):
            obstacles[place] = (
                f"no stage can begin at {trace.visits[place].name}, because {name} also needs "
                f"the output of {trace.visits[earliest].name}"
            )
    for place, visit in enumerate(trace.visits):
        if place and calls[visit.name] > 1:
            obstacles[place] = f"no stage can begin at {visit.name}, because it is called more than once"
        if place and visit.recomputed:
            obstacles[place] = (
                f"no stage can begin at {visit.name}, because the model calls it through checkpoint(); "
                "--activation-checkpointing does the same, and allows it"
            )
    return obstacles


def _explicit_starts(trace: Trace, count: int, explicit: Sequence[str | Sequence[str]]) -> list[int]:
    """Find the user's stages in the trace. Each is its first module or a list of modules; the first is optional."""
    names, starts = [visit.name for visit in trace.visits], {0: None}
    for stage in [explicit] if isinstance(explicit, str) else explicit:
        modules = [stage] if isinstance(stage, str) else stage
        places = [place for place, name in enumerate(names) if any(is_within(name, each) for each in modules)]
        if not places:
            raise BadInput(
                f"splits() begins a stage at {listing(modules)}, which is not a block, nor a module with weights "
                f"beside the blocks{suggest(str(next(iter(modules), '')), names)}"
            )
        if places[0] < max(starts):
            raise BadInput(
                f"splits() gives its stages out of order: {names[places[0]]} runs before {names[max(starts)]}"
            )
        starts[places[0]] = None
    if len(starts) != count:
        raise BadInput(
            f"splits() gives {len(starts)} stages, and the layout needs {count}; change one, or leave stages out"
        )
    return list(starts)


def balanced(costs: Sequence[int], possible: Sequence[int], count: int) -> list[int]:
    """Choose `count` starts that minimise the largest stage's cost, with ties going to the most even split."""
    before = [0, *itertools.accumulate(costs)]

    @functools.cache
    def best(start: int, stages: int) -> tuple[int, int, tuple[int, ...]] | None:
        if stages == 1:
            cost = before[-1] - before[start]
            return cost, cost**2, (start,)
        options = (
            (max(cost, rest[0]), cost**2 + rest[1], (start, *rest[2]))
            for stop in possible
            if stop > start and (rest := best(stop, stages - 1))
            for cost in [before[stop] - before[start]]
        )
        return min(options, default=None)

    chosen = best(0, count)
    assert chosen is not None
    return list(chosen[2])
