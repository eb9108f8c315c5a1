"""Pool the silos' metrics and format them, for the lines of metrics.jsonl and for the terminal on both sides."""

import math
from collections.abc import Mapping
from typing import Any

from oarlock.federation.protocol import Metrics
from oarlock.federation.stored import JsonLine

NOT_METRICS = frozenset(
    {
        "split",
        "on",
        "round",
        "step",
        "samples",
        "seconds",
        "bytes_down",
        "bytes_up",
        "silos",
        "absent",
        "chosen",
    }
)
"""The keys of a line that are bookkeeping."""


def metrics_line(metrics: Metrics) -> JsonLine:
    return {"samples": metrics.samples} | {k: v for k, v in metrics.means.items() if k not in NOT_METRICS}


def pooled(of_silos: Mapping[str, Metrics]) -> JsonLine:
    """Average the silos' metrics by their counts, as if one process had seen all their samples."""
    totals: dict[str, list[float]] = {}
    for _, metrics in sorted(of_silos.items()):
        for name, mean in metrics.means.items():
            total = totals.setdefault(name, [0.0, 0.0])
            # A silo's whole-set metric may be undefined, as the AUC of one class is.
            if math.isnan(mean) and metrics.counts and name not in metrics.counts:
                continue
            if count := metrics.counts.get(name, metrics.samples):
                total[:] = total[0] + mean * count, total[1] + count
    means = {name: total / count if count else math.nan for name, (total, count) in totals.items()}
    samples = sum(metrics.samples for metrics in of_silos.values())
    return {"loss": math.nan} | metrics_line(Metrics.model_construct(samples=samples, means=means))


def format_metrics(line: Mapping[str, Any]) -> str:
    """A line's metrics as text, such as "loss 0.31  accuracy 0.9"."""
    # A loss that no silo has reported is stored as null, and would read as if they had diverged.
    is_unreported = "silos" in line and not any("loss" in each for each in line["silos"].values())
    return "  ".join(
        f"{name} {math.nan if value is None else value:.4g}"
        for name, value in line.items()
        if name not in NOT_METRICS and not (name == "loss" and is_unreported)
    )
