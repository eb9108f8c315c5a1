"""The table task. Its data sets are tensors: (inputs, labels, more inputs, keys), with a row for each sample."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import oarlock
from oarlock.tasks.table import files, fitting, network, sources
from oarlock.tasks.table.encoding import NO_LABEL, Encoding, TextColumn, are_labelled, spelling
from oarlock.tasks.table.files import Cells, Indices, Sheet, folded, shown
from oarlock.tasks.table.numbers import Numbers
from oarlock.tasks.text.arguments import check_counts, check_encoding, check_shares, refuse

if TYPE_CHECKING:
    from oarlock.tasks.table.classifier import Classifier

_log = logging.getLogger(__name__)
_VAL_FRACTION, _WIDTH, _DEPTH = 0.2, 64, 2

Batch = Sequence[Tensor]
Names = str | list[str] | None


@dataclass(frozen=True)
class _Opened:
    """What a data set's tensors cannot hold. A sample's key is this one's place, and its row in the file."""

    ids: Cells | None
    fault: oarlock.BadInput | None
    """Why it cannot be scored. It can still be predicted."""


class Table(oarlock.Task):
    """Predict a column of a CSV, TSV or Parquet file: classes or a number, from the other columns or from a text.

    Args:
        data_dir: One table, or a folder with train.csv and, if you have them, val.csv and test.csv.
        target: The column to predict.
        text: A column of text, from which `model` is to predict the target.
        model: For `text`, a Hugging Face model: its name on the hub, or its folder.
        classes: The target's classes, in order. Of two, the second is the positive one. Unset, they are sorted.
        kind: Whether the target is classes or a number. Unset, words and a few whole numbers are classes.
        id: The column that names a row in predictions. Unset, one that is called id or the like.
        columns: The inputs. Unset, all other columns but ids, dates, free text and constant ones.
        ignore: Columns that are no inputs.
        categorical: Columns of numbers that stand for categories.
        val_fraction: Without val.csv, the share of rows to hold out for validation. Unset, 0.2.
        decimal: The decimal mark, point or comma, for a file that leaves it open.
        encoding: Of a file that is not UTF-8, such as cp1252.
        width: The size of the network's hidden layers. Unset, 64.
        depth: The number of its residual blocks; 0 makes a linear model. Unset, 2.
        context: The most tokens of a text. Unset, the model's limit, up to 512.
    """

    def __init__(
        self,
        data_dir: str | Path | None = None,
        target: str | None = None,
        text: str | None = None,
        model: str | Path | None = None,
        classes: str | list[str | int | bool] | None = None,
        kind: Literal["classes", "number"] | None = None,
        id: str | None = None,
        columns: Names = None,
        ignore: Names = None,
        categorical: Names = None,
        val_fraction: float | None = None,
        decimal: Literal["point", "comma", ".", ","] | None = None,
        encoding: str | None = None,
        width: int | None = None,
        depth: int | None = None,
        context: int | None = None,
    ) -> None:
        check_counts(width=width, context=context)
        check_shares(val_fraction=val_fraction)
        check_encoding(encoding)
        if depth is not None and depth < 0:
            raise oarlock.BadInput(f"depth={depth} is too small; use 0 or more")
        if text is None:
            refuse("without a column of text; add --set text=COLUMN", model=model, context=context)
        else:
            of_columns = {"columns": columns, "ignore": ignore, "categorical": categorical}
            refuse(
                "with text=, which is the only input; leave it out", **of_columns, width=width, depth=depth
            )
            if not model:
                raise oarlock.BadInput(
                    "text= needs a Hugging Face model; add one, as in --set model=distilbert/distilbert-base-uncased"
                )
            if find_spec("transformers") is None:
                raise oarlock.BadInput(
                    "text= needs transformers, which is not installed; "
                    "run pip install '.[huggingface]' in Oarlock's folder"
                )
            if target and folded(text) == folded(target):
                raise oarlock.BadInput(f"text={text} is also the target; name another column")
        if kind == "number":
            refuse("with kind=number; leave one out", classes=classes)
        self._classes = None if classes is None else list(map(spelling, _listed("classes", classes)))
        if self._classes and not 2 <= len(set(self._classes)) == len(self._classes):
            raise oarlock.BadInput(f"classes={classes} should name two or more classes, each once")
        self._choice = fitting.Choice(
            _listed("columns", columns) or None,
            _listed("ignore", ignore),
            _listed("categorical", categorical),
        )
        self._root = Path(data_dir).expanduser() if data_dir else None
        self._target, self._text, self._model, self._kind, self._id = target, text, model, kind, id
        self._val_fraction, self._file_encoding = val_fraction, encoding
        self._decimal = decimal and {"point": ".", "comma": ","}.get(decimal, decimal)
        self._width, self._depth = width or _WIDTH, _DEPTH if depth is None else depth
        self._context = context
        self._stored: Encoding | None = None
        self._trains = False
        self._sheets: dict[Path, Sheet] = {}
        self._inputs: dict[Path, tuple[NDArray[Any], NDArray[Any]]] = {}
        self._opened: list[_Opened] = []
        self._said: set[str] = set()

    def model(self) -> nn.Module:
        encoding = self._encoding
        if encoding.text:
            if encoding.text.vocabulary != self._classifier.vocabulary:
                raise oarlock.BadInput(
                    f"model={self._model} has another vocabulary than the one that was trained; name that model"
                )
            return self._classifier.build(encoding.classes, encoding.target)
        categories = sum(len(each.categories) for each in encoding.categories)
        inputs = network.Inputs(encoding.numeric_inputs, categories, len(encoding.categories), self._width)
        return network.TableNetwork(inputs, self._width, self._depth, encoding.outputs)

    def dataset(self, split: str) -> TensorDataset | None:
        self._trains |= split == "train"
        if (path := self._file_of(split)) is None:
            return None
        sheet = self._sheet(path)
        inputs, more = self._inputs_of(sheet)
        labels, fault = self._labels_of(sheet, is_needed=self._trains and split in ("train", "val"))
        if not len(rows := self._rows_of(split, sheet, labels, fault)):
            return None
        id_column = self._id and sheet.find(self._id)
        if self._id and not id_column:
            self._say(f"{path} has no column {shown([self._id])}, so its rows go by their numbers")
        elif not self._id:
            id_column = fitting.id_column(sheet, [self._encoding.target, *self._encoding.inputs])
        keys = np.stack([np.full(len(rows), len(self._opened)), rows], 1)
        self._opened.append(_Opened(sheet.cells(id_column) if id_column else None, fault))
        dataset: Any = TensorDataset(*map(torch.from_numpy, (inputs[rows], labels[rows], more[rows], keys)))
        # An attribute and not a subclass, since only a plain TensorDataset is read a batch at a time.
        dataset.describe = sources.Places(path, sheet.unit, sheet.lines[rows])
        opened: TensorDataset = dataset
        return opened

    def inputs(self, batch: Batch) -> Any:
        if self._text is None:
            return batch[0], batch[2]
        from oarlock.tasks.table.classifier import arguments

        return arguments(batch[0], batch[2])

    def loss(self, output: Any, batch: Batch) -> oarlock.Mean:
        logits, labels = self._logits(output), batch[1]
        if self._encoding.classes:
            total = functional.cross_entropy(logits, labels, reduction="sum")
            return oarlock.Mean(total, (labels != NO_LABEL).sum())
        return oarlock.Mean(_errors(logits, labels).square().sum(), (~labels.isnan()).sum())

    def metrics(self, output: Any, batch: Batch) -> dict[str, oarlock.Mean | oarlock.WholeSet]:
        if any(each.fault for each in self._opened) and (fault := self._opened[int(batch[3][0, 0])].fault):
            raise fault
        logits, labels = self._logits(output), batch[1]
        if value := self._encoding.value:
            total = _errors(logits, labels).abs().sum() * value.scale
            return {"mae": oarlock.Mean(total, (~labels.isnan()).sum())}
        return {
            "accuracy": oarlock.metrics.accuracy(logits, labels),
            "f1": oarlock.metrics.f1(logits, labels),
            "auc": oarlock.metrics.auc(logits, labels),
        }

    def predictions(self, output: Any, batch: Batch) -> dict[str, Any]:
        logits, encoding, keys = self._logits(output), self._encoding, batch[3].tolist()
        ids = self._opened[keys[0][0]].ids
        named = {"id": [str(row + 1) if ids is None else ids[row].as_py() for _, row in keys]}
        if encoding.value:
            return named | {"value": logits[:, 0].cpu().double() * encoding.value.scale + encoding.value.mean}
        assert encoding.classes
        classes = [encoding.classes[each] for each in logits.argmax(1).tolist()]
        return named | {"class": classes, "probabilities": logits.softmax(1)}

    def splits(self, model: nn.Module) -> oarlock.Splits | None:
        if self._text is not None:
            return self._classifier.splits(model)
        has_blocks = isinstance(model, network.TableNetwork) and self._depth
        return oarlock.Splits(blocks=["blocks.*"]) if has_blocks else None

    def save_assets(self, folder: Path) -> None:
        if text := self._encoding.text:
            self._classifier.save_tokenizer(folder, text.context)

    def preprocessing_state(self) -> dict[str, Any]:
        return self._encoding.model_dump()

    def load_preprocessing_state(self, state: Mapping[str, Any]) -> None:
        stored = Encoding.of(state)
        if conflict := self._conflict_with(stored):
            raise oarlock.BadInput(
                f"the stored model, or the coordinator's, {conflict[1]}, and --set {conflict[0]}= does not agree; "
                "set it as it was for that model, or train a new one"
            )
        if stored != self._stored:
            self._inputs.clear()
        self._stored = stored

    def defaults(self) -> dict[str, Any]:
        if self._text is not None:
            return {
                "batch_size": 16,
                "epochs": 3,
                "optimizer": "adamw",
                "lr": 5e-5,
                "weight_decay": 0.0,
                "schedule": "linear",
                "clip_norm": 1.0,
            }
        # A large table gets larger batches, and a tiny one enough steps to converge.
        rows = self._encoding.rows
        batch_size = min(max(32, 2 ** int(math.log2(rows / 256))), 1024)
        return {
            "batch_size": batch_size,
            "epochs": max(15, math.ceil(150 / math.ceil(rows / batch_size))),
            "optimizer": "adamw",
            "lr": 1e-3 * math.sqrt(batch_size / 32),
            "schedule": "cosine",
        }

    def _logits(self, output: Any) -> Tensor:
        logits: Tensor = output if self._text is None else output.logits
        return logits.float() if logits.dtype in (torch.float16, torch.bfloat16) else logits

    def _say(self, remark: str) -> None:
        if remark not in self._said:
            self._said.add(remark)
            _log.warning("%s", remark)

    @cached_property
    def _classifier(self) -> "Classifier":
        from oarlock.tasks.table.classifier import Classifier

        assert self._model
        return Classifier(self._model)

    @cached_property
    def _source(self) -> sources.Source:
        if self._root is None:
            raise oarlock.BadInput(
                "table needs data; give --data-dir a CSV, TSV or Parquet file, or a folder with train.csv and val.csv. "
                "A federation's coordinator needs some rows too, as all silos take its scaling and categories"
            )
        return sources.Source(self._root)

    def _sheet(self, path: Path) -> Sheet:
        if path not in self._sheets:
            known = (
                [*self._stored.inputs, self._stored.target] if self._stored else [self._target, self._text]
            )
            self._sheets[path] = files.read(path, list(filter(None, known)), self._file_encoding)
        return self._sheets[path]

    @property
    def _encoding(self) -> Encoding:
        if self._stored is None:
            self._stored = self._fitted()
        return self._stored

    def _fitted(self) -> Encoding:
        if self._target and self._text and self._classes and self._root is None:
            # A federation's coordinator needs no data for this.
            return Encoding(target=self._target, classes=self._classes, text=self._text_column(self._text))
        sheet = self._sheet(self._source.required("train"))
        if not self._target:
            raise oarlock.BadInput(
                f"table needs the column to predict; add --set target= one of {shown(sheet.names, 30)}"
            )
        target, decimal = sheet.name(self._target), self._decimal
        classes = self._classes or fitting.classes_in(sheet, target, self._kind, decimal, bool(self._text))
        if classes and self._text and not self._classes:
            classes = self._classifier.in_own_order(classes)
        encoding = Encoding(target=target, classes=classes)
        labels = encoding.labels_of(sheet, decimal) if classes else Numbers(sheet, target).values(decimal)
        if not len(rows := np.flatnonzero(are_labelled(labels) & ~self._held_out(labels))):
            raise _unlabelled(sheet, target)
        encoding.rows = len(rows)
        if not classes:
            encoding.value = fitting.scaling(target, labels[rows])
        what = f"the classes {shown(classes)}" if classes else "a number"
        taken = [target, *([sheet.name(self._id)] if self._id else [])]
        if self._text:
            encoding.text = self._text_column(sheet.name(self._text))
        else:
            found = fitting.columns_of(sheet, rows, taken, self._choice, decimal, self._say)
            encoding.numbers, encoding.categories = found
            what += f", from {len(found[0])} numeric and {len(found[1])} categorical columns"
        self._say(f"predicting {shown([target])}: {what}")
        if self._source.file("val") is None:
            encoding.split_file = sources.digest(sheet, [target, *encoding.inputs])
        return encoding

    def _text_column(self, name: str) -> TextColumn:
        classifier = self._classifier
        return TextColumn(
            name=name, context=classifier.context(self._context), vocabulary=classifier.vocabulary
        )

    def _conflict_with(self, stored: Encoding) -> tuple[str, str] | None:
        """A stored encoding replaces what the arguments would fit. Returns one that disagrees, and with what."""

        def keys(*names: str) -> set[str]:
            return set(map(folded, names))

        choice, inputs, text = self._choice, keys(*stored.inputs), stored.text
        reads = f"reads {'the text' if text else 'the columns'} {shown(stored.inputs)}"
        predicts = f"predicts the classes {shown(stored.classes)}" if stored.classes else "predicts a number"
        if self._target and keys(self._target) != keys(stored.target):
            return "target", f"predicts {shown([stored.target])}"
        if keys(self._text or "") != keys(text.name if text else ""):
            return "text", reads
        if text and self._context not in (None, text.context):
            return "context", f"takes {text.context} tokens"
        if self._classes not in (None, stored.classes):
            return "classes", predicts
        if self._kind == ("number" if stored.classes else "classes"):
            return "kind", predicts
        if choice.columns and inputs != keys(*choice.columns, *choice.categorical):
            return "columns", reads
        if keys(*choice.ignore) & inputs:
            return "ignore", reads
        if self._id and not text and keys(self._id) & inputs:
            return "id", reads
        if others := keys(*choice.categorical) - keys(*(each.name for each in stored.categories)):
            return "categorical", f"has no categories for {shown(sorted(others))}"
        return None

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
            refuse(f"beside {path}; leave it out", val_fraction=self._val_fraction if self._trains else None)
        return path or source.file("train")

    def _is_training_file(self, sheet: Sheet) -> bool:
        encoding = self._encoding
        names = [encoding.target, *encoding.inputs]
        return all(map(sheet.find, names)) and sources.digest(sheet, names) == encoding.split_file

    def _held_out(self, labels: NDArray[Any]) -> NDArray[np.bool_]:
        """Of the training file's rows. Each class gives its share."""
        if self._source.file("val"):
            return np.zeros(len(labels), bool)
        groups = -np.isnan(labels).astype(np.int64) if labels.dtype.kind == "f" else labels
        return sources.held_out(groups, _VAL_FRACTION if self._val_fraction is None else self._val_fraction)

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
            return np.flatnonzero(self._held_out(labels))
        if not kept.all():
            self._say(
                f"left out {(~kept).sum()} of {len(sheet)} rows that have no {shown([self._encoding.target])}, "
                f"the first at {sheet.where(int(kept.argmin()))}"
            )
        return np.flatnonzero(kept & ~self._held_out(labels))

    def _labels_of(self, sheet: Sheet, is_needed: bool) -> tuple[NDArray[Any], oarlock.BadInput | None]:
        """Predictions need no labels, so a fault in them is raised only once they are needed."""
        encoding = self._encoding
        try:
            if not are_labelled(labels := encoding.labels_of(sheet, self._decimal)).any():
                raise _unlabelled(sheet, encoding.target)
        except oarlock.BadInput as fault:
            if is_needed:
                raise
            return np.full(len(sheet), NO_LABEL if encoding.classes else np.float32("nan")), fault
        return labels, None

    def _inputs_of(self, sheet: Sheet) -> tuple[NDArray[Any], NDArray[Any]]:
        """Token ids and their lengths, or numbers and categories."""
        encoding = self._encoding
        if sheet.path not in self._inputs:
            self._inputs[sheet.path] = (
                self._classifier.tokens(sheet.cells(encoding.text.name), encoding.text.context)
                if encoding.text
                else (encoding.numbers_of(sheet, self._decimal), encoding.categories_of(sheet, self._say))
            )
        return self._inputs[sheet.path]


def _errors(output: Tensor, labels: Tensor) -> Tensor:
    """Zero for a row without a target."""
    return (output[:, 0] - labels.nan_to_num()) * ~labels.isnan()


def _unlabelled(sheet: Sheet, target: str) -> oarlock.BadInput:
    return oarlock.BadInput(
        f"{sheet.path} has no value in {shown([target])}; fill it in, or use oarlock predict"
    )


def _listed(argument: str, names: str | Sequence[object] | None) -> list[str]:
    if names is None:
        return []
    listed = [str(each).strip() for each in (names.split(",") if isinstance(names, str) else names)]
    if not (listed and all(listed)):
        raise oarlock.BadInput(f"{argument}={names} has an empty name; give names with commas between them")
    return listed
