"""Store the names of a classifier's classes with its weights, and compare them with the data's when they are loaded.

A label is only a place in a list of names, so weights mean nothing under another list.
"""

import json
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import Subset

from oarlock.checkpoint import preprocessing
from oarlock.checkpoint.folder import Checkpoint
from oarlock.checkpoint.save import Snapshot
from oarlock.checkpoint.weights import CLASSES, Weights, class_names_in
from oarlock.errors import BadInput, listing
from oarlock.task import Task, contract_of
from oarlock.training.loaders import Loaders
from oarlock.training.state import Stateful


class ClassNames(Stateful):
    """The names come from the task's preprocessing state, or from a dataset's `classes`, which torchvision's have.

    The rest of that state is saved with them.
    """

    def __init__(
        self, task: Task, loaders: Loaders, shapes: Mapping[str, Sequence[int]], say: Callable[[str], None]
    ) -> None:
        self._task, self._loaders, self._shapes, self._say = task, loaders, shapes, say
        self.loaded: Weights | None = None
        """In an evaluation, the weights that are scored."""

    def of(self, split: str) -> list[str] | None:
        """None if the split is not open or has no names, or if the model has no output for each of them."""
        names = self.listed(split)
        return names if names and (self._of_task() or self.head(len(names))) else None

    def _of_task(self) -> list[str] | None:
        if hasattr(type(self._task), "_class_names"):
            return getattr(self._task, "_class_names", None)
        if (declared := contract_of(self._task).classes) is not None:
            return [unicodedata.normalize("NFC", str(name)) for name in declared]
        return class_names_in((preprocessing.of_task(self._task) or {}).get(CLASSES))

    def listed(self, split: str) -> list[str] | None:
        """Like `of`, whatever the model's outputs are."""
        if names := self._of_task():
            return list(names)
        dataset: Any = self._loaders.opened(split)
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        names = getattr(dataset, "classes", None)
        if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
            return None
        return [unicodedata.normalize("NFC", name) for name in names]

    def to_store(self) -> list[str] | None:
        """None for a task that validates on other classes than it trains on, as in retrieval."""
        names = self.of("train")
        return names if self.listed("val") in (None, names) else None

    def head(self, classes: int) -> list[str]:
        """The keys of the last layer with a row for each class, or of one logit for two classes."""
        matrices = [key for key, shape in self._shapes.items() if len(shape) > 1]
        with_rows = [key for key in matrices if self._shapes[key][0] == classes]
        one_logit = [key for key in matrices[-1:] if classes == 2 and self._shapes[key][0] == 1]
        if not (found := one_logit or with_rows):
            return []
        layer, rows = found[-1].rpartition(".")[0], self._shapes[found[-1]][0]
        return [
            key
            for key, shape in self._shapes.items()
            if key.rpartition(".")[0] == layer and rows in shape[:1]
        ]

    def check_against(self, stored: list[str] | None, path: Path, split: str, advice: str = "") -> None:
        if (ours := self.of(split) if split == "train" else self.listed(split)) and stored and ours != stored:
            raise BadInput(
                f"{path} was trained on other classes: {difference(stored, ours)}; "
                f"give the data the classes that it was trained on{advice}"
            )

    def check_scored(self, split: str) -> None:
        if self.loaded:
            self.check_against(self.loaded.classes, self.loaded.path, split)

    def save(self, snapshot: Snapshot) -> None:
        if names := self.to_store():
            snapshot.training[CLASSES] = names
        if (state := preprocessing.of_task(self._task)) is not None:
            snapshot.training[preprocessing.KEY] = preprocessing.stored(state)

    def check(self, checkpoint: Checkpoint) -> None:
        advice = ", or start a new run with --init-from and --init-partial"
        self.check_against(checkpoint.training.get(CLASSES), checkpoint.path, "train", advice)

    def load(self, checkpoint: Checkpoint) -> None:
        """The names stay the data's. By now the model is built, so it is too late to hand the state back."""
        stored = preprocessing.in_checkpoint(checkpoint)
        # As text, since NaN is not equal to itself.
        if stored is not None and _text(stored) != _text(preprocessing.of_task(self._task)):
            self._say(
                f"warning: the task's preprocessing_state() is not the one in {checkpoint.path}; "
                "an Engine takes that over from resume=, and not from load()"
            )


def _text(state: preprocessing.State | None) -> str:
    return json.dumps(state, sort_keys=True)


def difference(stored: Sequence[str], ours: Sequence[str]) -> str:
    lost, new = sorted(set(stored) - set(ours)), sorted(set(ours) - set(stored))
    changes = [f"the data lacks {listing(lost)}"] if lost else []
    changes += [f"the model does not know {listing(new)}"] if new else []
    return ", and ".join(changes) or f"the same names, in the order {listing(stored, 8)}"
