"""`--best-metric`: choose the best of a run's validations. Pure logic over the lines of metrics.jsonl."""

import math
from collections.abc import Container, Sequence
from typing import Any

from pydantic import BaseModel

from oarlock.federation.metrics import key_of
from oarlock.federation.stored import JsonLine

OTHERS = "other partitions"
"""In a simulation, the name under which all that a round has not sampled is scored at once."""
_SIGNS = {"max": 1, "min": -1}


class Best(BaseModel):
    """The best round so far. `on` says whose validation chose it: the silos' or the coordinator's."""

    round: int
    metric: str
    direction: str
    value: float
    on: str
    since: int = 0
    """The validations that have come after it."""

    def __str__(self) -> str:
        return f"round {self.round}, {self.metric} {self.value:.4g}"


def _is_finite(value: Any) -> bool:
    return value is not None and math.isfinite(value)


def metric_of(rule: str) -> str:
    return key_of(rule.rpartition(":")[0])


def best_of(lines: Sequence[JsonLine], rule: str, among: Container[int] | None = None) -> Best | None:
    """The best by `rule`, such as "auc:max", of the rounds `among`. The silos' scores go before the coordinator's."""
    metric, direction = metric_of(rule), rule.rpartition(":")[2]
    for on in ("silos", "coordinator"):
        scored = [line for line in lines if line.get("on") == on and metric in line]
        best = None
        for line in scored:
            is_candidate = _is_finite(line[metric]) and (among is None or line["round"] in among)
            if is_candidate and (best is None or _gain(line, best, metric) * _SIGNS[direction] > 0):
                best = line
        if best:
            since = sum(line["round"] > best["round"] for line in scored)
            return Best(
                round=best["round"],
                metric=metric,
                direction=direction,
                value=best[metric],
                on=on,
                since=since,
            )
    return None


def _covered(line: JsonLine, metric: str) -> dict[str, JsonLine]:
    left_out = line.get("without", {}).get(metric, ())
    return {
        silo: each for silo, each in line.get("silos", {}).items() if metric in each and silo not in left_out
    }


def _gain(new: JsonLine, old: JsonLine, metric: str) -> float:
    """The metric's rise. If the two cover other samples, it is that on the silos which both cover.

    Otherwise a round would win because the hardest silo was away.
    """
    ours, theirs = _covered(new, metric), _covered(old, metric)
    sizes = [sum(each["samples"] for each in covered.values()) for covered in (ours, theirs)]
    shared = [
        (each[metric] - theirs[silo][metric]) * each["samples"]
        for silo, each in ours.items()
        if silo in theirs and _is_finite(each[metric]) and _is_finite(theirs[silo][metric])
    ]
    is_same = sizes[0] == sizes[1] and (ours.keys() == theirs.keys() or OTHERS in ours)
    return float(new[metric] - old[metric] if is_same or not shared else sum(shared))
