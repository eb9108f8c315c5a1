"""The single samples of a step, for looking back at it: where each came from, and how to load it by itself."""

import bisect
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, Subset


@dataclass(frozen=True)
class Sample:
    index: int
    """In the dataset, or for a stream its position in the epoch."""
    collated: Callable[[int], Any]
    """Gives the data of a micro-batch with that many copies of the sample, augmented as in the step."""


def file_of(dataset: Any, index: int) -> str | None:
    """What the dataset's `describe(index)` says, or the path in an ImageFolder's `samples`, through any subsets."""
    if _describes_samples(dataset):
        described = dataset.describe(index)
        return None if described is None else str(described)
    if isinstance(dataset, Subset):
        return file_of(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        starts = [0, *dataset.cumulative_sizes]
        part = bisect.bisect_right(starts, index := index % len(dataset)) - 1
        return file_of(dataset.datasets[part], index - starts[part])
    samples = getattr(dataset, "samples", None)
    if isinstance(samples, list) and len(samples) == len(dataset):
        entry = samples[index]
        first = entry[0] if isinstance(entry, tuple | list) and entry else entry
        # Path.is_file raises for a long text.
        if isinstance(first, str | Path) and os.path.isfile(first):  # noqa: PTH113
            return str(first)
    return None


def _describes_samples(dataset: Any) -> bool:
    """Not by a method of that name which sums up the whole dataset, as a data frame's does."""
    try:
        signature = inspect.signature(dataset.describe)
    except (AttributeError, TypeError, ValueError):
        return False
    return sum(each.default is each.empty for each in signature.parameters.values()) == 1
