"""Which file holds a split, and which of a lone training file's rows are held out for validation."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import oarlock
from oarlock.tasks.table import files
from oarlock.tasks.table.files import Sheet, shown


class Source:
    """What `--data-dir` names: one table, or a folder with a table for each split."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def _tables(self) -> list[Path]:
        return [self.root] if self.root.is_file() else files.tables_in(self.root)

    def file(self, split: str) -> Path | None:
        """Return a split's file, or None. A lone table is the training file, unless it is named for another split."""
        if self.root.is_file():
            return None if split == "val" else self.root
        if found := files.file_of(self.root, split):
            return found
        lone = self._tables[0] if len(self._tables) == 1 else None
        if split == "train":
            return lone if lone and files.split_of(lone) not in ("val", "test") else None
        return lone or files.file_of(self.root, "test") if split == "predict" else None

    def required(self, split: str) -> Path:
        if (found := self.file(split)) is None:
            held = shown(each.name for each in self._tables) or "no CSV, TSV or Parquet file"
            raise oarlock.BadInput(
                f"{self.root} has {held}; give --data-dir the one table to "
                + ("predict" if split == "predict" else "learn from, or a folder with train.csv and val.csv")
            )
        return found


@dataclass(frozen=True)
class Places:
    """A dataset's `describe`: the file and the line of a sample."""

    path: Path
    unit: str
    lines: NDArray[np.int64]

    def __call__(self, index: int) -> str:
        return f"{self.path}, {self.unit} {self.lines[index]}"


def held_out(groups: NDArray[np.int64], fraction: float) -> NDArray[np.bool_]:
    """Choose that share of each group, and never all of one. Rows of a negative group are not chosen.

    The seed is fixed, so that runs with different seeds score on the same rows.
    """
    order = np.random.RandomState(0).permutation(len(groups))
    chosen = np.zeros(len(groups), bool)
    for group in np.unique(groups[groups >= 0]):
        members = order[groups[order] == group]
        count = max(round(len(members) * fraction), int(fraction > 0))
        chosen[members[: min(count, len(members) - 1)]] = True
    return chosen


def digest(sheet: Sheet, names: Sequence[str]) -> str:
    """Hash these columns' cells, to recognise the training file under any name."""
    found = hashlib.sha256()
    for name in names:
        found.update("\0".join(sheet.cells(name).to_pylist()).encode())
    return found.hexdigest()
