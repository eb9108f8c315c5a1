"""Sufficient statistics of AUC, F1 and perplexity, which a federation can sum over silos as it cannot the metrics.

For AUC they are histograms of the scores of each class's positives and negatives. Silos need not agree on the bins:
each holds about as many samples as the others, and its key, "class is_positive low high", says where it lies.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from oarlock import metrics

Counts = Mapping[str, float]
_MOST_CLASSES = 100
"""Beyond this, an AUC's histograms would be larger than a message may be."""
_BINS = 512


class _Bin(NamedTuple):
    low: float
    high: float
    size: float


def of(function: Callable[..., Any], columns: Sequence[Any]) -> dict[str, Any] | None:
    """Return the `kind` and `counts` for a `WholeSet` of `oarlock.metrics`, or None for any other."""
    if function is metrics._auc and columns[0].shape[1] <= _MOST_CLASSES and not columns[0].isnan().any():
        return {"kind": "auc", "counts": _histograms(*columns)}
    if isinstance(function, partial) and function.func is metrics._f1:
        hits, sizes = metrics._hits_and_sizes(*function.args, *columns)
        counts = {f"hits {label}": count for label, count in enumerate(hits.tolist()) if count}
        counts |= {f"size {label}": count for label, count in enumerate(sizes.tolist()) if count}
        return {"kind": "binary f1" if len(hits) == 2 else "macro f1", "counts": counts}
    return None


def _histograms(logits: Tensor, labels: Tensor) -> dict[str, float]:
    logits, labels = metrics._counted(logits.double(), labels, max(2, logits.shape[1]))
    scores = (
        {1: metrics._margins(logits)}
        if logits.shape[1] <= 2
        else dict(enumerate(metrics._probabilities(logits).logit().T))
    )
    counts: dict[str, float] = defaultdict(float)
    for label, log_odds in scores.items():
        for is_positive in (0, 1):
            ranked = log_odds[(labels == label) == is_positive].nan_to_num().clamp(-1e9, 1e9).sort().values
            for part in filter(len, ranked.tensor_split(_BINS)):
                counts[f"{label} {is_positive} {part[0]:.7g} {part[-1]:.7g}"] += len(part)
    return dict(counts)


def _bins(counts: Counts) -> dict[tuple[int, int], list[_Bin]]:
    """Parse the counts into sorted bins, keyed by class and by whether they hold its positives."""
    histograms: dict[tuple[int, int], list[_Bin]] = defaultdict(list)
    for key, count in counts.items():
        label, is_positive, low, high = key.split()
        histograms[int(label), int(is_positive)].append(_Bin(float(low), float(high), count))
    return {key: sorted(bins) for key, bins in histograms.items()}


def _joined(bins: Sequence[_Bin]) -> _Bin:
    """Merge bins into one with the same mean and variance, so that its edges reveal no sample's score."""
    size = sum(each.size for each in bins)
    mean = sum(each.size * (each.low + each.high) / 2 for each in bins) / size
    variance = sum(
        each.size * (((each.low + each.high) / 2 - mean) ** 2 + (each.high - each.low) ** 2 / 12)
        for each in bins
    )
    reach = math.sqrt(3 * variance / size)
    return _Bin(mean - reach, mean + reach, size)


def coarsened(kind: str, counts: Counts, least: int) -> dict[str, float] | None:
    """Merge an AUC's bins until each has at least `least` samples. None if a whole histogram has fewer."""
    if kind != "auc" or least <= 1:
        return dict(counts)
    coarse: dict[str, float] = defaultdict(float)
    for (label, is_positive), bins in _bins(counts).items():
        start, held, left = 0, 0.0, sum(each.size for each in bins)
        if left < least:
            return None
        for end, each in enumerate(bins, 1):
            held, left = held + each.size, left - each.size
            if end == len(bins) or min(held, left) >= least:
                low, high, size = _joined(bins[start:end])
                coarse[f"{label} {is_positive} {low:.7g} {high:.7g}"] += size
                start, held = end, 0.0
    return dict(coarse)


def value(kind: str, counts: Counts) -> float:
    """Compute the metric from counts. Raises `ValueError` for counts that `of` would not give."""
    if kind == "auc":
        return _auc(counts)
    if kind == "perplexity":
        loss = counts.get("loss", math.nan) / (counts.get("tokens") or math.nan)
        return math.inf if loss > 700 else math.exp(loss)
    if kind not in ("binary f1", "macro f1"):
        raise ValueError(kind)
    labels = ["1"] if kind == "binary f1" else [key[5:] for key in counts if key.startswith("size ")]
    scores = [2 * counts.get(f"hits {each}", 0) / (counts.get(f"size {each}") or 1) for each in labels]
    return sum(scores) / (len(scores) or math.nan)


def _auc(counts: Counts) -> float:
    """Compute AUC from histograms, taking a bin's samples as evenly spaced over it."""
    histograms: dict[int, dict[float, list[float]]] = defaultdict(lambda: defaultdict(lambda: [0.0, 0.0]))
    for (label, is_positive), found in _bins(counts).items():
        points = max(1, min(8, 4 * _BINS // len(found)))
        for (low, high, size), point in itertools.product(found, range(points)):
            histograms[label][low + (high - low) * (point + 0.5) / points][bool(is_positive)] += size / points
    areas = []
    for bins in histograms.values():
        below = positives = wins = 0.0
        for _, (negative, positive) in sorted(bins.items()):
            wins += positive * (below + negative / 2)
            below, positives = below + negative, positives + positive
        if below and positives:
            areas.append(wins / (below * positives))
    return sum(areas) / (len(areas) or math.nan)
