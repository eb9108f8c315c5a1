"""Counts from which AUC, F1 or perplexity follows. Unlike those metrics, they add up over data sets.

An AUC's are histograms of the scores of each class's positives and negatives, on bins that need no agreement: each
holds about as many samples as the others, and lies at its median score.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from oarlock import metrics

Counts = Mapping[str, float]
_MOST_CLASSES = 100
"""Beyond this, an AUC's histograms would be larger than a message may be."""
_BINS = 512


def of(function: Callable[..., Any], columns: Sequence[Any]) -> dict[str, Any] | None:
    """The `kind` and `counts` for a `WholeSet` of `oarlock.metrics`, and None for any other."""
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
    counts: dict[str, float] = {}
    for label, log_odds in scores.items():
        # Six significant digits, as a whole number.
        places = log_odds.nan_to_num().clamp(-1e9, 1e9).mul(1e9).asinh().mul(1e6).round().long()
        for is_positive in (0, 1):
            found, sizes = places[(labels == label) == is_positive].unique(return_counts=True)
            bins = _merged(list(zip(found.tolist(), sizes.tolist(), strict=True)), int(sizes.sum()) / _BINS)
            counts |= {f"{label} {is_positive} {place}": size for place, size in bins}
    return counts


def _merged(bins: Sequence[tuple[int, float]], least: float) -> Iterator[tuple[int, float]]:
    """Join neighbouring (place, count) pairs until each has `least`, if all together have."""
    start, held, left = 0, 0.0, sum(count for _, count in bins)
    for end, (_, count) in enumerate(bins, 1):
        held, left = held + count, left - count
        if end == len(bins) or (held >= least and left >= least):
            group = bins[start:end]
            below = list(itertools.accumulate(count for _, count in group))
            # With an even count, the median lies between two.
            middle = bisect.bisect_left(below, held / 2), bisect.bisect_right(below, held / 2)
            yield sum(group[min(each, len(group) - 1)][0] for each in middle) // 2, held
            start, held = end, 0.0


def coarsened(kind: str, counts: Counts, least: int) -> dict[str, float] | None:
    """With at least `least` samples in each bin of an AUC's histograms. None if one has fewer in all."""
    if kind != "auc":
        return dict(counts)
    histograms: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for key, count in counts.items():
        histogram, _, place = key.rpartition(" ")
        histograms[histogram].append((int(place), count))
    merged = {
        f"{histogram} {place}": count
        for histogram, bins in histograms.items()
        for place, count in _merged(sorted(bins), least)
    }
    return merged if all(count >= least for count in merged.values()) else None


def value(kind: str, counts: Counts) -> float:
    """The metric of all the samples that were counted. Raises `ValueError` for counts that `of` would not give."""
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
    """Scores in one bin count as tied."""
    histograms: dict[int, dict[int, list[float]]] = defaultdict(lambda: defaultdict(lambda: [0.0, 0.0]))
    for key, count in counts.items():
        label, is_positive, place = map(int, key.split())
        histograms[label][place][bool(is_positive)] += count
    areas = []
    for bins in histograms.values():
        below = positives = wins = 0.0
        for _, (negative, positive) in sorted(bins.items()):
            wins += positive * (below + negative / 2)
            below, positives = below + negative, positives + positive
        if below and positives:
            areas.append(wins / (below * positives))
    return sum(areas) / (len(areas) or math.nan)
