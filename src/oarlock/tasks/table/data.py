"""Turn a table's files into datasets: (inputs, labels, more inputs, keys), with a row for each sample.

The encoding is fitted on the training rows when it is first needed, unless a stored one was loaded.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import TensorDataset

import oarlock
from oarlock.tasks.arguments import refuse
from oarlock.tasks.table import files, fitting, measuring, pooled, sources
from oarlock.tasks.table.arguments import Arguments
from oarlock.tasks.table.encoding import NO_LABEL, Encoding, TextColumn, are_labelled
from oarlock.tasks.table.files import Cells, Indices, Sheet, shown
from oarlock.tasks.table.numbers import Numbers

if TYPE_CHECKING:
    from oarlock.tasks.table.classifier import Classifier

_log = logging.getLogger(__name__)
_VAL_FRACTION = 0.2


@dataclass(frozen=True)
class _Opened:
    """What an opened dataset's tensors cannot hold. A sample's key is this object's index and its row."""

    ids: Cells | None
    fault: oarlock.BadInput | None
    """Why it cannot be scored. It can still be predicted."""
    warning: str | None
    """The warning about rows that have no target, which count in predictions but not in scores."""


class TableData:
    def __init__(self, args: Arguments) -> None:
        self._args = args
        self._stored: Encoding | None = None
        self._trains = self._is_loaded = False
        self._sheets: dict[Path, Sheet] = {}
        self._inputs: dict[Path, tuple[NDArray[Any], NDArray[Any]]] = {}
        self._opened: list[_Opened] = []
        self._said: set[str] = set()

    def dataset(self, split: str) -> TensorDataset | None:
        self._trains |= split == "train"
        if (path := self._file_of(split)) is None:
            return None
        sheet = self._sheet(path)
        inputs, more = self._inputs_of(sheet)
        labels, fault = self._labels_of(sheet, is_needed=self._trains and split in ("train", "val"))
        if self._is_loaded and split in ("train", "val"):
            self.encoding.check_scale(sheet, self._args.decimal, self._say)
        if split == "train":
            # A stored encoding may be from another file: that of --init-from, or a coordinator's.
            self._note_split(self.encoding, sheet)
        if not len(rows := self._rows_of(split, sheet, labels, fault)):
            return None
        id_column = self._args.id and sheet.find(self._args.id)
        if self._args.id and not id_column:
            self._say(f"{path} has no column {shown([self._args.id])}, so its rows go by their numbers")
        elif not self._args.id:
            id_column = fitting.id_column(sheet, [self.encoding.target, *self.encoding.inputs])
        keys = np.stack([np.full(len(rows), len(self._opened)), rows], 1)
        warning = None if are_labelled(labels[rows]).all() else self._unlabelled_warning(sheet, labels)
        self._opened.append(_Opened(sheet.cells(id_column) if id_column else None, fault, warning))
        dataset: Any = TensorDataset(*map(torch.from_numpy, (inputs[rows], labels[rows], more[rows], keys)))
        # An attribute and not a subclass, since only a plain TensorDataset is read a batch at a time.
        dataset.describe = sources.Places(path, sheet.unit, sheet.lines[rows])
        opened: TensorDataset = dataset
        return opened

    def ids(self, keys: Tensor) -> list[str]:
        """Return the ids of a batch's rows, or their row numbers."""
        ids = self._opened[int(keys[0, 0])].ids
        return [str(row + 1) if ids is None else ids[row].as_py() for row in keys[:, 1].tolist()]

    def check_labels(self, keys: Tensor) -> None:
        """Raise if a batch is from a file that cannot be scored, and say if only some of its rows can."""
        # Reading a key waits for the device, so only if there may be something to say.
        if any(each.warning for each in self._opened):
            opened = self._opened[int(keys[0, 0])]
            if opened.fault:
                raise opened.fault
            if opened.warning:
                self._say(opened.warning)

    def load(self, stored: Encoding) -> None:
        if conflict := self._args.conflict_with(stored):
            raise oarlock.BadInput(
                f"the stored model, or the coordinator's, {conflict[1]}, and --set {conflict[0]}= does not agree; "
                "set it as it was for that model, or train a new one"
            )
        if stored != self._stored:
            self._inputs.clear()
        self._stored, self._is_loaded = stored, True

    def statistics(self, splits: Sequence[str]) -> dict[str, Any]:
        """Describe the files' columns for a federation, before any encoding."""
        source = self._source
        if "train" not in splits:
            scored = self._sheet(source.file("val") or source.required("train"))
            return measuring.statistics(self._args, None, scored, 0)
        val = source.file("val")
        train = self._sheet(source.required("train"))
        return measuring.statistics(
            self._args, train, self._sheet(val) if val else None, 0 if val else self._val_fraction
        )

    @property
    def needs_statistics(self) -> bool:
        return self._stored is None and self._args.root is None and not self._args.text

    def fit_to(self, statistics: Mapping[str, Any]) -> None:
        """Fit the encoding on a federation's pooled statistics. A text classifier needs none."""
        if self._args.text:
            return
        try:
            self.load(pooled.encoding_of(statistics, self._args, self._say))
        except pooled.TooFewStatistics as error:
            if self._args.root is None:
                raise
            self._say(f"{str(error).partition(';')[0]}, so the encoding is fitted on {self._args.root}")

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            _log.warning("%s", message)

    @cached_property
    def classifier(self) -> "Classifier":
        from oarlock.tasks.table.classifier import Classifier

        assert self._args.model
        return Classifier(self._args.model)

    @cached_property
    def _source(self) -> sources.Source:
        if self._args.root is None:
            raise oarlock.BadInput(
                "table needs data; give --data-dir a CSV, TSV or Parquet file, or a folder with train.csv and val.csv. "
                "A federation's coordinator can take the silos' pooled statistics from oarlock fed check instead"
            )
        return sources.Source(self._args.root)

    def _sheet(self, path: Path) -> Sheet:
        if path not in self._sheets:
            known = (
                [*self._stored.inputs, self._stored.target]
                if self._stored
                else [self._args.target, self._args.text]
            )
            self._sheets[path] = files.read(path, list(filter(None, known)), self._args.file_encoding)
            if self._stored and not self._trains:
                self._say_how_read(path)
        return self._sheets[path]

    def _say_how_read(self, path: Path) -> None:
        """Report the run's `encoding` and `decimal`, since a new file may have been saved differently."""
        decimal = self._args.decimal and {".": "point", ",": "comma"}[self._args.decimal]
        options = {"encoding": self._args.file_encoding, "decimal": decimal}
        if self._sheets[path].separator and (named := [f"{k}={v}" for k, v in options.items() if v]):
            self._say(
                f"reading {path} with {' and '.join(named)}; if it was saved otherwise, say so with --set"
            )

    @property
    def encoding(self) -> Encoding:
        if self._stored is None:
            self._stored = self._fitted()
        return self._stored

    def _fitted(self) -> Encoding:
        if self._args.target and self._args.text and self._args.classes and self._args.root is None:
            # A federation's coordinator needs no data for this.
            return Encoding(
                target=self._args.target,
                classes=self._args.classes,
                text=self._text_column(self._args.text),
            )
        sheet = self._sheet(self._source.required("train"))
        if not self._args.target:
            raise oarlock.BadInput(
                f"table needs the column to predict; add --set target= one of {shown(sheet.names, 30)}"
            )
        target, decimal = sheet.name(self._args.target), self._args.decimal
        classes = self._args.classes or fitting.classes_in(
            sheet, target, self._args.kind, decimal, bool(self._args.text)
        )
        if classes and self._args.text and not self._args.classes:
            classes = self.classifier.in_own_order(classes)
        encoding = Encoding(target=target, classes=classes)
        labels = encoding.labels_of(sheet, decimal) if classes else Numbers(sheet, target).values(decimal)
        if not len(rows := np.flatnonzero(are_labelled(labels) & ~self._held_out(labels))):
            raise _unlabelled(sheet, target)
        encoding.rows = len(rows)
        if not classes:
            encoding.value = fitting.scaling(target, labels[rows])
        what = f"the classes {shown(classes)}" if classes else "a number"
        taken = [target, *([sheet.name(self._args.id)] if self._args.id else [])]
        if self._args.text:
            encoding.text = self._text_column(sheet.name(self._args.text))
        else:
            found = fitting.columns_of(sheet, rows, taken, self._args.choice, decimal, self._say)
            encoding.numbers, encoding.categories = found
            what += f", from {len(found[0])} numeric and {len(found[1])} categorical columns"
        self._say(f"predicting {shown([target])}: {what}")
        self._note_split(encoding, sheet)
        return encoding

    def _note_split(self, encoding: Encoding, sheet: Sheet) -> None:
        """Record which rows are held out, so that `eval` scores those and not the training rows."""
        if self._source.file("val") is None:
            encoding.split_file = sources.digest(sheet, [encoding.target, *encoding.inputs])
            encoding.val_fraction = self._val_fraction
            if self._val_fraction and sheet.path != self._source.root:
                self._say(f"there is no val.csv, so {self._val_fraction:.0%} of {sheet.path} is held out")

    def _text_column(self, name: str) -> TextColumn:
        classifier = self.classifier
        return TextColumn(
            name=name, context=classifier.context(self._args.context), vocabulary=classifier.vocabulary
        )

    def _file_of(self, split: str) -> Path | None:
        source = self._source
        if split in ("train", "predict"):
            return source.required(split)
        if split != "val":
            path = source.file(split)
            if path == source.root and self._is_training_file(self._sheet(source.root)):
                raise oarlock.BadInput(
                    f"{path} is the training file, and has no {split} split; give --data-dir the file to score"
                )
            return path
        if path := source.file("val"):
            refuse(
                f"beside {path}; leave it out",
                val_fraction=self._args.val_fraction if self._trains else None,
            )
        return path or source.file("train")

    def _is_training_file(self, sheet: Sheet) -> bool:
        encoding = self.encoding
        names = [encoding.target, *encoding.inputs]
        return all(map(sheet.find, names)) and sources.digest(sheet, names) == encoding.split_file

    def _held_out(self, labels: NDArray[Any]) -> NDArray[np.bool_]:
        """Mark the training file's rows that are for validation, stratified by class."""
        if self._source.file("val"):
            return np.zeros(len(labels), bool)
        groups = -np.isnan(labels).astype(np.int64) if labels.dtype.kind == "f" else labels
        return sources.held_out(groups, self._val_fraction)

    @property
    def _val_fraction(self) -> float:
        asked = self._args.val_fraction
        trained = self._stored.val_fraction if self._stored and not self._trains else None
        if trained is None:
            return _VAL_FRACTION if asked is None else asked
        if asked not in (None, trained):
            raise oarlock.BadInput(
                f"the model was trained with val_fraction={trained:g}, so {asked:g} gives other rows than those "
                "held out; leave it out"
            )
        return trained

    def _rows_of(self, split: str, sheet: Sheet, labels: NDArray[Any], fault: Exception | None) -> Indices:
        if split not in ("train", "val") or fault:
            return np.arange(len(sheet))
        kept = are_labelled(labels)
        if split == "val" and self._source.file("val") is None:
            if not (self._trains or self._is_training_file(sheet)):
                self._say(
                    f"{sheet.path} is not the file that the model was trained on, so all its rows are used"
                )
                return np.arange(len(sheet))
            if not self._trains and (test := self._source.file("test")) not in (None, sheet.path):
                self._say(f"using the rows held out of {sheet.path}; --split test takes {test}")
            return np.flatnonzero(self._held_out(labels))
        if not self._trains:
            return np.arange(len(sheet))
        if not kept.all():
            self._say(self._unlabelled_warning(sheet, labels))
        return np.flatnonzero(kept & ~self._held_out(labels))

    def _unlabelled_warning(self, sheet: Sheet, labels: NDArray[Any]) -> str:
        missing = ~are_labelled(labels)
        return (
            f"left out {missing.sum()} of {len(sheet)} rows that have no {shown([self.encoding.target])}, "
            f"the first at {sheet.where(int(missing.argmax()))}"
        )

    def _labels_of(self, sheet: Sheet, is_needed: bool) -> tuple[NDArray[Any], oarlock.BadInput | None]:
        """Return the labels and any error in them, which is raised only if they are needed."""
        encoding = self.encoding
        try:
            if not are_labelled(labels := encoding.labels_of(sheet, self._args.decimal)).any():
                raise _unlabelled(sheet, encoding.target)
        except oarlock.BadInput as fault:
            if is_needed:
                raise
            return np.full(len(sheet), NO_LABEL if encoding.classes else np.float32("nan")), fault
        return labels, None

    def _inputs_of(self, sheet: Sheet) -> tuple[NDArray[Any], NDArray[Any]]:
        """Token ids and their lengths, or numbers and categories."""
        encoding = self.encoding
        if sheet.path not in self._inputs:
            self._inputs[sheet.path] = (
                self.classifier.tokens(sheet.cells(encoding.text.name), encoding.text.context)
                if encoding.text
                else (
                    encoding.numbers_of(sheet, self._args.decimal),
                    encoding.categories_of(sheet, self._say),
                )
            )
        return self._inputs[sheet.path]


def _unlabelled(sheet: Sheet, target: str) -> oarlock.BadInput:
    return oarlock.BadInput(
        f"{sheet.path} has no value in {shown([target])}; fill it in, or use oarlock predict"
    )
