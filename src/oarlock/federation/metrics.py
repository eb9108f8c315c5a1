"""Metrics."""

import math
from collections.abc import Mapping
from typing import Any

from oarlock.federation.protocol import Figures
from oarlock.federation.stored import Line

NOT_FIGURES = frozenset(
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


def figures_line(figures: Figures) -> Line:
    return {"samples": figures.samples} | {k: v for k, v in figures.means.items() if k not in NOT_FIGURES}


def pooled(of_silos: Mapping[str, Figures]) -> Line:
    """As if one process had seen all their samples."""
    totals: dict[str, list[float]] = {}
    for _, figures in sorted(of_silos.items()):
        for name, mean in figures.means.items():
            total = totals.setdefault(name, [0.0, 0.0])
            if count := figures.counts.get(name, figures.samples):
                total[:] = total[0] + mean * count, total[1] + count
    means = {name: total / count if count else math.nan for name, (total, count) in totals.items()}
    samples = sum(figures.samples for figures in of_silos.values())
    return {"loss": math.nan} | figures_line(Figures.model_construct(samples=samples, means=means))


def spelled(line: Mapping[str, Any]) -> str:
    # A loss that no silo has reported is stored as null, and would read as if they had diverged.
    is_unreported = "silos" in line and not any("loss" in each for each in line["silos"].values())
    return "  ".join(
        f"{name} {math.nan if value is None else value:.4g}"
        for name, value in line.items()
        if name not in NOT_FIGURES and not (name == "loss" and is_unreported)
    )
