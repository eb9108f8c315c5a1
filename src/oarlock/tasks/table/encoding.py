"""How a table's cells become tensors. It is fitted once, and stored with the weights as JSON."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

import oarlock
from oarlock.tasks.table.files import Cells, Indices, Sheet, folded, shown, tidy
from oarlock.tasks.table.numbers import MISSING, Numbers

FORMAT = 1
NO_LABEL = -100
_FARTHEST = 1e4
"""In standard deviations. It keeps a wild value within float16."""

_FEWEST_TO_JUDGE = 10

Say = Callable[[str], None]


def spelling(cell: str) -> str:
    """Normalise a category's name: pandas writes 1 as 1.0 beside missing values, and some locales 1.5 as 1,5."""
    name = re.sub(r"^(-?\d+)[.,](00?|0{4,})$", r"\1", tidy(cell))
    return re.sub(r"^(-?\d+),(\d\d?)$", r"\1.\2", name)


def key_of(name: str) -> str:
    """Return the key under which spellings of a category are merged. Single letters keep their case."""
    return folded(name) if len(name) > 1 else name


def distinct(cells: Cells) -> tuple[list[str], Indices]:
    """The spellings in a column, and each cell's place among them."""
    encoded = pc.dictionary_encode(cells)
    return list(map(spelling, encoded.dictionary.to_pylist())), encoded.indices.to_numpy().astype(np.int64)


def places(found: Sequence[str], known: Sequence[str]) -> Indices:
    """Each name's place among the known ones, or -1. A spreadsheet may have dropped a code's leading zeros."""
    result = np.full(len(found), -1)
    readings: list[Callable[[str], str]] = [str, key_of, lambda name: re.sub(r"^0+(?=\d+$)", "", name)]
    for reading in readings:
        place_of: dict[str, int] = {}
        for place, key in enumerate(map(reading, known)):
            place_of[key] = -1 if key in place_of else place
        for row in np.flatnonzero(result < 0).tolist():
            result[row] = place_of.get(reading(found[row]), -1)
    return result


class NumberColumn(BaseModel):
    name: str
    mean: FiniteFloat
    scale: Annotated[FiniteFloat, Field(gt=0)]
    has_gaps: bool = False
    """Whether the model has one more input, which says that the value is missing."""

    def scaled(self, sheet: Sheet, decimal: str | None) -> NDArray[np.float64]:
        """Return the column standardised, with NaN for missing values."""
        values = Numbers(sheet, self.name).values(decimal)
        return ((values - self.mean) / self.scale).clip(-_FARTHEST, _FARTHEST)


class CategoryColumn(BaseModel):
    name: str
    categories: list[str]
    """The empty one stands for a missing value."""


class TextColumn(BaseModel):
    name: str
    context: Annotated[int, Field(gt=0)]
    vocabulary: str
    """A digest of the tokenizer's."""


class Encoding(BaseModel):
    format: Literal[1] = 1
    target: str
    classes: list[str] | None = None
    value: NumberColumn | None = None
    """How the target is scaled, if it is a number."""
    numbers: list[NumberColumn] = []
    categories: list[CategoryColumn] = []
    text: TextColumn | None = None
    rows: Annotated[int, Field(gt=0)] = 1
    """How many it was fitted on."""
    split_file: str | None = None
    """A digest of the file that was divided into training and validation rows, if one was."""
    val_fraction: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share of that file that was held out."""

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "Encoding":
        if isinstance(state.get("format"), int) and state["format"] > FORMAT:
            raise oarlock.BadInput("the model is from a newer Oarlock than this; upgrade Oarlock")
        try:
            encoding = cls.model_validate(state)
        except ValidationError:
            encoding = None
        if not (encoding and encoding.inputs and bool(encoding.classes) != bool(encoding.value)):
            raise oarlock.BadInput(
                "the model was not trained by the task table; name the task that it is from"
            )
        return encoding

    @property
    def inputs(self) -> list[str]:
        """The columns that the model reads."""
        columns: Iterable[Any] = [self.text] if self.text else [*self.numbers, *self.categories]
        return [each.name for each in columns]

    @property
    def outputs(self) -> int:
        return len(self.classes) if self.classes else 1

    @property
    def numeric_inputs(self) -> int:
        return sum(1 + each.has_gaps for each in self.numbers)

    def numbers_of(self, sheet: Sheet, decimal: str | None) -> NDArray[np.float32]:
        """[rows, numeric_inputs]. A missing value gets the training mean."""
        inputs, place = np.zeros((len(sheet), self.numeric_inputs), np.float32), 0
        for column in self.numbers:
            scaled = column.scaled(sheet, decimal)
            inputs[:, place] = np.nan_to_num(scaled)
            if column.has_gaps:
                inputs[:, place + 1] = np.isnan(scaled)
            place += 1 + column.has_gaps
        return inputs

    def check_scale(self, sheet: Sheet, decimal: str | None, say: Say) -> None:
        """Warn of columns that lie far from the training distribution, as they would in another unit."""
        far = []
        for column in self.numbers:
            scaled = column.scaled(sheet, decimal)
            known = scaled[~np.isnan(scaled)]
            # A code or a rare 0/1 has no unit, and may differ that much by chance.
            if len(np.unique(known)) >= _FEWEST_TO_JUDGE and (
                abs(np.median(known)) > 3 or not 1 / 20 < known.std() < 20
            ):
                far.append(
                    f"{shown([column.name])} is {known.mean() * column.scale + column.mean:.4g} ± "
                    f"{known.std() * column.scale:.3g}, against {column.mean:.4g} ± {column.scale:.3g}"
                )
        if far:
            more = f" and {len(far) - 3} more columns differ" if len(far) > 3 else ""
            say(
                f"warning: {sheet.path} is unlike the rows that the model's scaling is from: "
                f"{'; '.join(far[:3])}{more}; check the units"
            )

    def categories_of(self, sheet: Sheet, say: Say) -> Indices:
        """[rows, columns], as rows of one table of embeddings. Row 0 is for every unknown category."""
        inputs, first = np.zeros((len(sheet), len(self.categories)), np.int64), 1
        for place, column in enumerate(self.categories):
            found, indices = distinct(sheet.cells(column.name))
            known = places(found, column.categories)
            inputs[:, place] = np.where(known < 0, 0, known + first)[indices]
            first += len(column.categories)
            if new := [name for name, each in zip(found, known, strict=True) if each < 0 and name]:
                say(
                    f"{sheet.path}: {shown([column.name])} has {shown(new, 4)}, which the model takes as unknown"
                )
        return inputs

    def labels_of(self, sheet: Sheet, decimal: str | None) -> NDArray[Any]:
        """Return class indices with `NO_LABEL` where missing, or scaled targets with NaN there."""
        if self.value:
            values = Numbers(sheet, self.target).values(decimal)
            return ((values - self.value.mean) / self.value.scale).astype(np.float32)
        assert self.classes
        found, indices = distinct(sheet.cells(self.target))
        known = places(found, self.classes)
        for place in np.flatnonzero(known < 0):
            if found[place].lower() not in MISSING:
                raise oarlock.BadInput(
                    f"{sheet.holds(self.target, int((indices == place).argmax()))}, which is not one of the classes "
                    f"{shown(self.classes)}; correct it, or train a new model with all in --set classes= "
                    "(in a federation, the coordinator's)"
                )
        labels: Indices = np.where(known < 0, NO_LABEL, known)[indices]
        return labels


def are_labelled(labels: NDArray[Any]) -> NDArray[np.bool_]:
    mask: NDArray[np.bool_] = ~np.isnan(labels) if labels.dtype.kind == "f" else labels != NO_LABEL
    return mask
