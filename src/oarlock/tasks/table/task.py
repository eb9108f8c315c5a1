"""The table task: its model, loss, metrics and recipe. `data.py` makes its batches."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import oarlock
from oarlock import extras
from oarlock.tasks.arguments import check_counts, check_encoding, check_shares, refuse
from oarlock.tasks.contracts import compared
from oarlock.tasks.table import fitting, network
from oarlock.tasks.table.arguments import Arguments, listed
from oarlock.tasks.table.data import TableData
from oarlock.tasks.table.encoding import NO_LABEL, Encoding, spelling
from oarlock.tasks.table.files import folded

_WIDTH, _DEPTH = 64, 2

Batch = Sequence[Tensor]
Names = str | list[str] | None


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
        ignore: Columns to leave out of the inputs.
        categorical: Columns of numbers that stand for categories.
        val_fraction: Without val.csv, the fraction of rows to hold out for validation. Unset, 0.2.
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
            extras.require_module("transformers", "huggingface", "text=")
            if target and folded(text) == folded(target):
                raise oarlock.BadInput(f"text={text} is also the target; name another column")
        if kind == "number":
            refuse("with kind=number; leave one out", classes=classes)
        names = None if classes is None else list(map(spelling, listed("classes", classes)))
        if names and not 2 <= len(set(names)) == len(names):
            raise oarlock.BadInput(f"classes={classes} should name two or more classes, each once")
        args = Arguments(
            root=Path(data_dir).expanduser() if data_dir else None,
            target=target,
            text=text,
            model=model,
            context=context,
            classes=names,
            kind=kind,
            id=id,
            choice=fitting.Choice(
                listed("columns", columns) or None,
                listed("ignore", ignore),
                listed("categorical", categorical),
            ),
            val_fraction=val_fraction,
            decimal=decimal and {"point": ".", "comma": ","}.get(decimal, decimal),
            file_encoding=encoding,
        )
        self._data, self._text, self._model = TableData(args), text, model
        self._width, self._depth = width or _WIDTH, _DEPTH if depth is None else depth

    def model(self) -> nn.Module:
        encoding = self._data.encoding
        if encoding.text:
            if encoding.text.vocabulary != self._data.classifier.vocabulary:
                raise oarlock.BadInput(
                    f"model={self._model} has another vocabulary than the one that was trained; name that model"
                )
            return self._data.classifier.build(encoding.classes, encoding.target)
        categories = sum(len(each.categories) for each in encoding.categories)
        inputs = network.Inputs(encoding.numeric_inputs, categories, len(encoding.categories), self._width)
        return network.TableNetwork(inputs, self._width, self._depth, encoding.outputs)

    def dataset(self, split: str) -> TensorDataset | None:
        return self._data.dataset(split)

    def inputs(self, batch: Batch) -> Any:
        if self._text is None:
            return batch[0], batch[2]
        from oarlock.tasks.table.classifier import arguments

        return arguments(batch[0], batch[2])

    def loss(self, output: Any, batch: Batch) -> oarlock.Mean:
        logits, labels = self._logits(output), batch[1]
        if self._data.encoding.classes:
            total = functional.cross_entropy(logits, labels, reduction="sum")
            return oarlock.Mean(total, (labels != NO_LABEL).sum())
        return oarlock.Mean(_errors(logits, labels).square().sum(), (~labels.isnan()).sum())

    def metrics(self, output: Any, batch: Batch) -> dict[str, oarlock.Mean | oarlock.WholeSet]:
        self._data.check_labels(batch[3])
        logits, labels = self._logits(output), batch[1]
        if value := self._data.encoding.value:
            total = _errors(logits, labels).abs().sum() * value.scale
            return {"mae": oarlock.Mean(total, (~labels.isnan()).sum())}
        return {
            "accuracy": oarlock.metrics.accuracy(logits, labels),
            "f1": oarlock.metrics.f1(logits, labels),
            "auc": oarlock.metrics.auc(logits, labels),
        }

    def predictions(self, output: Any, batch: Batch) -> dict[str, Any]:
        logits, encoding = self._logits(output), self._data.encoding
        named = {"id": self._data.ids(batch[3])}
        if encoding.value:
            return named | {"value": logits[:, 0].cpu().double() * encoding.value.scale + encoding.value.mean}
        assert encoding.classes
        classes = [encoding.classes[each] for each in logits.argmax(1).tolist()]
        return named | {"class": classes, "probabilities": logits.softmax(1)}

    def splits(self, model: nn.Module) -> oarlock.Splits | None:
        has_blocks = isinstance(model, network.TableNetwork) and self._depth
        return oarlock.Splits(blocks=["blocks.*"]) if has_blocks else None

    def save_assets(self, folder: Path) -> None:
        if text := self._data.encoding.text:
            self._data.classifier.save_tokenizer(folder, text.context)

    def preprocessing_state(self) -> dict[str, Any]:
        return self._data.encoding.model_dump()

    def load_preprocessing_state(self, state: Mapping[str, Any]) -> None:
        self._data.load(Encoding.of(state))

    def contract(self) -> oarlock.Contract:
        encoding = self._data.encoding
        # The state that silos take over has the rest. The text model is known by its vocabulary and tensors.
        return oarlock.Contract(encoding.classes, encoding.inputs, compared(self, Table, "width", "depth"))

    def _measure_files(self, seed: int, splits: Sequence[str]) -> dict[str, Any]:
        return self._data.statistics(splits)

    def _needs_statistics(self) -> bool:
        return self._data.needs_statistics

    def _fit_to_statistics(self, pooled: Mapping[str, Any]) -> None:
        self._data.fit_to(pooled)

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
        rows = self._data.encoding.rows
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


def _errors(output: Tensor, labels: Tensor) -> Tensor:
    """Return the regression errors, with zero for a row that has no target."""
    return (output[:, 0] - labels.nan_to_num()) * ~labels.isnan()
