"""Divide one dataset among simulated silos: IID, with Dirichlet label skew, or with a few classes each."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, Subset, TensorDataset

from oarlock import seeds
from oarlock.errors import BadInput

Indices = NDArray[np.int64]
_TRIES, _FEWEST = 1000, 10


def labels_of(dataset: Any, rule: str, seed: int) -> Indices:
    """Each sample's class. Under "iid" they are not read, and are all 0."""
    if isinstance(dataset, IterableDataset):
        raise BadInput(
            "a stream has no indices to partition; give dataset() a length, or use fed serve and join"
        )
    if rule == "iid":
        return np.zeros(len(dataset), np.int64)
    try:
        with seeds.seeded(seed):
            labels = np.asarray(_labels(dataset))
    except (TypeError, ValueError, IndexError, KeyError):
        labels = np.zeros(0)
    if labels.shape != (len(dataset),) or labels.dtype.kind not in "iub":
        raise BadInput(
            f'--partition {rule} needs one whole-number class for each sample, as its second item, its "labels", '
            "or in the dataset's targets; use --partition iid"
        )
    return labels.astype(np.int64)


def _labels(dataset: Any) -> Any:
    if isinstance(dataset, TensorDataset):
        return dataset.tensors[1].cpu()
    if hasattr(dataset, "targets"):
        return dataset.targets
    samples = (dataset[index] for index in range(len(dataset)))
    return [
        each.get("labels", each.get("label")) if isinstance(each, Mapping) else each[1] for each in samples
    ]


def shares_of(labels: Indices, rule: str, parts: int, seed: int) -> dict[int, NDArray[np.float64]]:
    """For each class, the fraction of its samples that each part gets."""
    classes, sizes = np.unique(labels, return_counts=True)
    random = np.random.RandomState(seeds.derive(seed, "partition") % 2**32)
    kind, _, number = rule.partition(":")
    if kind == "iid":
        shares = np.full((len(classes), parts), 1 / parts)
    elif kind == "classes":
        shares = _few_classes(len(classes), parts, int(number), random)
    else:
        shares = _dirichlet(sizes, parts, float(number), random)
    return dict(zip(classes.tolist(), shares, strict=True))


def _few_classes(classes: int, parts: int, each: int, random: np.random.RandomState) -> NDArray[np.float64]:
    if not -(-classes // parts) <= each <= classes:
        raise BadInput(
            f"classes:{each} cannot cover {classes} classes with {parts} silos; use from "
            f"classes:{-(-classes // parts)} to classes:{classes}"
        )
    held = np.zeros((classes, parts))
    for part in range(parts):
        # The classes that the fewest hold so far, with ties broken at random.
        held[np.argsort(held.sum(1) + random.rand(classes))[:each], part] = 1
    shares: NDArray[np.float64] = held / held.sum(1, keepdims=True)
    return shares


def _dirichlet(
    sizes: Indices, parts: int, alpha: float, random: np.random.RandomState
) -> NDArray[np.float64]:
    """As in NIID-Bench: a part that has its fair share of the data gets no further class, and none is tiny."""
    fair = sizes.sum() / parts
    for _ in range(_TRIES if alpha > 0 else 0):
        shares, held = np.zeros((len(sizes), parts)), np.zeros(parts)
        for row, size in zip(shares, sizes, strict=True):
            with np.errstate(invalid="ignore"):
                drawn = np.nan_to_num(random.dirichlet([alpha] * parts)) * (held < fair)
            row[:] = drawn / drawn.sum() if drawn.sum() else np.arange(parts) == held.argmin()
            held += np.diff(_edges(row, size))
        if held.min() >= max(1, min(_FEWEST, fair // 4)):
            return shares
    raise BadInput(
        f"dirichlet:{alpha:g} leaves some of {parts} silos next to no samples; raise it, or use fewer silos"
    )


def _edges(shares: NDArray[np.float64], size: int) -> Indices:
    return np.concatenate([[0], np.rint(np.cumsum(shares) / shares.sum() * size)]).astype(np.int64)


def divide(
    labels: Indices, shares: Mapping[int, NDArray[np.float64]], parts: int, seed: int
) -> list[Indices]:
    """Assign each sample to one part, and return each part's indices. A class without shares is spread evenly."""
    random = np.random.RandomState(seeds.derive(seed, "divide") % 2**32)
    owners = np.empty(len(labels), np.int64)
    for label in np.unique(labels).tolist():
        members = random.permutation(np.flatnonzero(labels == label))
        owners[members] = np.repeat(
            np.arange(parts), np.diff(_edges(shares.get(label, np.ones(parts)), len(members)))
        )
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners, minlength=parts))[:-1])


class Partition:
    """Divides a task's splits.

    Validation data follows the training data's shares, so a silo is scored on its own classes.
    """

    def __init__(self, rule: str, parts: int, seed: int) -> None:
        self._rule, self._parts, self._seed = rule, parts, seed
        self._shares: dict[int, NDArray[np.float64]] = {}
        self._indices: dict[str, list[Indices]] = {}

    def part(self, place: int, split: str, dataset: Any) -> Any:
        """The subset for the silo at index `place`, or None if it is empty. Ask for the training split first."""
        return _subset(dataset, self._divided(split, dataset)[place])

    def rest(self, places: Sequence[int], split: str, dataset: Any) -> Any:
        """The validation data of all silos but these. It is never trained on, so "train" is the whole."""
        indices = self._divided(split, dataset)
        taken = np.concatenate([indices[place] for place in places])
        return dataset if split == "train" else _subset(dataset, np.delete(np.arange(len(dataset)), taken))

    def _divided(self, split: str, dataset: Any) -> list[Indices]:
        if split not in self._indices:
            labels = labels_of(dataset, self._rule, self._seed)
            self._shares = self._shares or shares_of(labels, self._rule, self._parts, self._seed)
            indices = divide(labels, self._shares, self._parts, self._seed)
            if split == "train" and not all(map(len, indices)):
                raise BadInput(
                    f"{len(labels)} samples leave some of {self._parts} silos with none; use fewer silos"
                )
            self._indices[split] = indices
        return self._indices[split]


def _subset(dataset: Any, indices: Indices) -> Any:
    if not len(indices):
        return None
    if type(dataset) is TensorDataset:
        return TensorDataset(*(tensor[torch.from_numpy(indices)] for tensor in dataset.tensors))
    return Subset(dataset, indices.tolist())
