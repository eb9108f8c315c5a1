"""Draw an epoch's samples from several sources, each with a given share."""

import bisect
import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, Dataset

import oarlock
from oarlock.tasks.file_tree import entries

_log = logging.getLogger(__name__)
Mix = str | Mapping[str, float]


def sources(folder: Path | None, mix: Mix | None, task: str) -> dict[Path, float]:
    """Each source's path and weight. `mix` is as in `books:3,code:1`, with names in `folder`."""
    if mix is None:
        if folder is None:
            raise oarlock.BadInput(f"{task} needs data; give --data-dir a {task} file or a folder of them")
        return {folder: 1.0}
    pairs = (
        [item.rpartition(":")[::2] for item in mix.split(",")] if isinstance(mix, str) else list(mix.items())
    )
    found: dict[Path, float] = {}
    for name, weight in pairs:
        try:
            share = float(weight)
        except ValueError:
            share = math.nan
        if not (name.strip() and 0 < share < math.inf):
            raise oarlock.BadInput(
                f"mix={mix} should give each source a weight above 0, as in mix=books:3,code:1"
            )
        if (path := (folder or Path()) / Path(name.strip()).expanduser()) in found:
            raise oarlock.BadInput(f"mix names {name} twice; give it one weight")
        found[path] = share
    if not found:
        raise oarlock.BadInput("mix is empty; name sources, as in mix=books:3,code:1, or leave it out")
    if (
        folder
        and folder.is_dir()
        and (
            unused := [
                each.name
                for each in entries(folder)
                if not any(path.is_relative_to(each.path) for path in found)
            ]
        )
    ):
        _log.warning("mix leaves out %s, also from validation", ", ".join(unused[:8]))
    return found


def joined(parts: Sequence[Any], weights: Sequence[float] | None) -> Any:
    """A `Mixture`, or without `weights` each sample once. None if there are no parts."""
    if len(parts) < 2:
        return parts[0] if parts else None
    return Mixture(parts, weights) if weights else ConcatDataset(parts)


class Mixture(Dataset[Any]):
    """An epoch has as many samples as all sources together. Each source is used up before any of it is repeated."""

    def __init__(self, parts: Sequence[Any], weights: Sequence[float]) -> None:
        self._parts, self._epoch, total = parts, 0, sum(map(len, parts))
        self._starts = [0, *(round(total * each / sum(weights)) for each in itertools.accumulate(weights))]
        self._strides = list(map(_stride, map(len, parts)))

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        part, index = self._locate(index)
        return part[index]

    def describe(self, index: int) -> str:
        part, index = self._locate(index)
        return str(part.describe(index))

    def _locate(self, index: int) -> tuple[Any, int]:
        number = bisect.bisect_right(self._starts, index := range(len(self))[index]) - 1
        start, stop = self._starts[number : number + 2]
        turn = self._epoch * (stop - start) + index - start
        return self._parts[number], turn * self._strides[number] % len(self._parts[number])


def _stride(length: int) -> int:
    """Return a stride coprime to `length` and near its golden section, so that draws cover a source evenly."""
    return next(each for each in itertools.count(round(length * 0.618)) if math.gcd(each, length) == 1)
