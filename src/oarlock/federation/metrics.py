"""Pool the silos' metrics and format them, for the lines of metrics.jsonl and for the terminal on both sides."""

import contextlib
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from oarlock.errors import listing
from oarlock.federation.protocol import Metrics
from oarlock.federation.stored import JsonLine

NOT_METRICS = frozenset(
    "split on round step samples seconds bytes_down bytes_up silos absent chosen "  # noqa: SIM905
    "weight clipped_to privacy without averaged".split()
)
"""The keys of a line that are bookkeeping."""
EPSILONS = ("sample_epsilon", "update_epsilon")


def key_of(metric: str) -> str:
    """A metric's key in a line. One that is named like Oarlock's own gets a prefix."""
    return f"task_{metric}" if metric in NOT_METRICS or metric in EPSILONS else metric


def metrics_line(metrics: Metrics) -> JsonLine:
    return {"samples": metrics.samples} | {key_of(name): mean for name, mean in metrics.means.items()}


def pooled(of_silos: Mapping[str, Metrics]) -> JsonLine:
    """The metrics that one process would get from all the silos' samples.

    `without` names, for each metric, the silos whose value is not finite and is left out. `averaged` names
    whole-set metrics of which only the mean of the silos' values is known.
    """
    line: JsonLine = {"loss": math.nan, "samples": sum(each.samples for each in of_silos.values())}
    without, averaged = {}, []
    for name in dict.fromkeys(name for _, each in sorted(of_silos.items()) for name in each.means):
        having = {silo: each for silo, each in sorted(of_silos.items()) if name in each.means}
        sound = {silo: each for silo, each in having.items() if math.isfinite(each.means[name])}
        # The AUC of one class is undefined, and yet its samples count in the pooled one.
        tallied = sound | {silo: each for silo, each in having.items() if name in each.tallies}
        if (value := _from_tallies(name, tallied)) is not None:
            sound = tallied
        else:
            value = _mean(name, sound or having)
            if len(sound) > 1 and any(each.counts and name not in each.counts for each in sound.values()):
                averaged.append(key_of(name))
        line[key_of(name)] = value
        if left_out := [silo for silo in having if silo and silo not in sound]:
            without[key_of(name)] = left_out
    return line | {key: found for key, found in (("without", without), ("averaged", averaged)) if found}


def _mean(name: str, of_silos: Mapping[str, Metrics]) -> float:
    pairs = [(each.means[name], each.counts.get(name, each.samples)) for each in of_silos.values()]
    return sum(mean * count for mean, count in pairs if count) / (
        sum(count for _, count in pairs) or math.nan
    )


def _from_tallies(name: str, of_silos: Mapping[str, Metrics]) -> float | None:
    """None unless there are several silos, and all have sent counts of one kind."""
    found = [each.tallies[name] for each in of_silos.values() if name in each.tallies]
    if len(of_silos) > 1 and len(found) == len(of_silos) and len({each.kind for each in found}) == 1:
        from oarlock import tallies

        counts = Counter[str]()
        for each in found:
            counts.update(each.counts)
        with contextlib.suppress(ValueError):
            return tallies.value(found[0].kind, counts)
    return None


def format_metrics(line: Mapping[str, Any]) -> str:
    """A line's metrics as text, such as "loss 0.31  accuracy 0.9", with whom each leaves out."""
    # A loss that no silo has reported is stored as null, and would read as if they had diverged.
    is_unreported = "silos" in line and not any("loss" in each for each in line["silos"].values())
    return "  ".join(
        f"{name} {_shown(name, value)}{_caveats(name, line)}"
        for name, value in line.items()
        if name not in NOT_METRICS and not (name == "loss" and is_unreported)
    )


def _shown(name: str, value: float | None) -> str:
    if name in EPSILONS and value in (None, math.inf):
        return "unbounded"
    return f"{math.nan if value is None else value:.4g}"


def _caveats(name: str, line: Mapping[str, Any]) -> str:
    caveats = ["mean of the silos'"] if name in line.get("averaged", ()) else []
    if left_out := line.get("without", {}).get(name):
        caveats.append(f"not finite at {listing(left_out)}, and left out")
    return f" ({'; '.join(caveats)})" if caveats else ""
