"""Decide what each column is, and fit its scaling or its categories on the training rows."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

import oarlock
from oarlock.tasks.table.encoding import CategoryColumn, NumberColumn, Say, distinct, key_of
from oarlock.tasks.table.files import Cells, Indices, Sheet, folded, shown
from oarlock.tasks.table.numbers import MISSING, Numbers, are_missing, matching

Kind = Literal["classes", "number"]

MOST_CATEGORIES, _MOST_NUMBERED_CLASSES = 10_000, 20
_ID_NAME = re.compile(
    r"(?i:(.*[ _.-])?(id|uuid|guid)|idx|index|row([ _]?(no|number))?|unnamed: 0|__index_level_0__)|.*[a-z](Id|ID)"
)
_DATE = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d){1,2}|\d\d?[ -]\pL{3,9}[ -](\d\d){1,2})([ T]\d.*)?$"
# Leading zeros, or more digits than a float holds.
_CODE = r"^(0\d+|\d{16,})$"


def id_column(sheet: Sheet, inputs: Sequence[str]) -> str | None:
    """Of the columns that are named like an id, the one that tells most rows apart. A few may repeat."""
    used = set(map(folded, inputs))
    counts = {
        name: len(pc.unique(cells))
        for name, cells in zip(sheet.names, sheet.columns, strict=True)
        if cells is not None
        and folded(name) not in used
        and sheet.names.count(name) == 1
        and _ID_NAME.fullmatch(name)
    }
    best = max(counts, key=lambda name: (counts[name], folded(name) == "id"), default=None)
    return best if best and 2 * counts[best] > len(sheet) else None


def _are_codes(cells: Cells) -> bool:
    return bool(matching(cells, _CODE).any() and not matching(cells, r"\d[.,]\d").any())


def _meant_as_numbers(cells: Cells, numbers: Numbers) -> bool:
    """Whether a column is numeric. A few words among many numbers count as typos, not as categories."""
    present, strays = numbers.present.sum(), numbers.strays.sum()
    if 2 * strays >= present or _are_codes(cells):
        return False
    return bool(20 * strays <= present or len(pc.unique(cells.filter(numbers.strays))) <= 3)


def _has_few_values(cells: Cells) -> bool:
    return len(pc.unique(cells)) <= min(100, max(5, len(cells) / 2))


def by_commonest_spelling(counts: Mapping[str, int]) -> dict[str, int]:
    """Each category once, in its commonest spelling, and the commonest first."""
    names: dict[str, str] = {}
    merged: Counter[str] = Counter()
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        merged[names.setdefault(key_of(name), name)] += counts[name]
    return dict(merged)


def category_counts(cells: Cells, rows: Indices | slice) -> dict[str, int]:
    found, indices = distinct(cells)
    counts: Counter[str] = Counter()
    for name, count in zip(found, np.bincount(indices[rows], minlength=len(found)).tolist(), strict=True):
        counts[name] += count
    return by_commonest_spelling(+counts)


def category_column(name: str, by_count: Sequence[str]) -> CategoryColumn:
    return CategoryColumn(name=name, categories=sorted(by_count[:MOST_CATEGORIES], key=key_of))


def scaling(name: str, values: NDArray[np.float64]) -> NumberColumn:
    known = values[~np.isnan(values)]
    with np.errstate(over="ignore", invalid="ignore"):
        mean, scale = float(known.mean()), float(known.std()) if known.min() < known.max() else 1.0
    if not np.isfinite([mean, scale]).all():
        raise oarlock.BadInput(f"{shown([name])} has values up to {abs(known).max():g}; empty such cells")
    return NumberColumn(name=name, mean=mean, scale=scale or 1.0, has_gaps=len(known) < len(values))


def classes_in(
    sheet: Sheet, target: str, kind: Kind | None, decimal: str | None, of_text: bool
) -> list[str] | None:
    """The target's classes in order, or None if it is a number."""
    names = found_classes(sheet, target, kind, decimal, of_text)
    if names is not None and len(names) < 2:
        raise oarlock.BadInput(
            f"{shown([target])} has only the class {shown(names)} in {sheet.path}; "
            "add rows of another, or name all with --set classes=a,b"
        )
    return names


def found_classes(
    sheet: Sheet, target: str, kind: Kind | None, decimal: str | None, of_text: bool
) -> list[str] | None:
    """Like `classes_in`, but one class will do, as at a silo."""
    cells, numbers = sheet.cells(target), Numbers(sheet, target)
    if not numbers.present.any():
        raise oarlock.BadInput(f"{sheet.path} has no value in {shown([target])}; give the rows to learn from")
    is_numeric = _meant_as_numbers(cells, numbers)
    if kind == "number" or (is_numeric and kind is None):
        values = numbers.values(decimal, ", or add --set kind=classes" if _has_few_values(cells) else "")
        if kind == "number" or not _number_classes(values[numbers.present], of_text):
            return None
    names = without_missing([name for name in category_counts(cells, slice(None)) if name], is_numeric)
    if kind is None and len(names) > max(_MOST_NUMBERED_CLASSES, len(sheet) / 2):
        raise oarlock.BadInput(
            f"{shown([target])} has {len(names)} classes in the {len(sheet)} rows of {sheet.path}, such as "
            f"{shown(names[:3])}; name another target, or add --set kind=classes if that is meant"
        )
    return in_order(names)


def without_missing(names: list[str], is_numeric: bool) -> list[str]:
    """Drop "NA" and the like from numeric or yes/no classes. Among other words they may be real classes."""
    others = [name for name in names if name.lower() not in MISSING]
    are_answers = {name.lower() for name in others} in ({"yes", "no"}, {"true", "false"}, {"y", "n"})
    return others if is_numeric or are_answers else names


def in_order(names: Sequence[str]) -> list[str]:
    if all(re.fullmatch(r"[+-]?\d+(\.\d+)?", name) for name in names):
        return sorted(names, key=lambda name: (float(name), name))
    return sorted(names, key=lambda name: (name.casefold(), name))


def _number_classes(values: NDArray[np.float64], of_text: bool) -> bool:
    """Whether numbers stand for classes: two values, or a few whole ones that repeat."""
    found = np.unique(values)
    if len(found) <= 2:
        return True
    if (found != found.round()).any() or 2 * len(found) > len(values):
        return False
    is_enumeration = found[0] in (0, 1) and found[-1] - found[0] == len(found) - 1
    return len(found) <= _MOST_NUMBERED_CLASSES or (of_text and is_enumeration)


@dataclass(frozen=True)
class Choice:
    """The arguments that choose and type the input columns."""

    columns: list[str] | None
    ignore: list[str]
    categorical: list[str]


def candidates(sheet: Sheet, taken: Sequence[str], choice: Choice) -> list[str]:
    """The columns that may be inputs. `taken` has the target and the id."""
    chosen = {sheet.name(name) for name in [*(choice.columns or ()), *choice.categorical]}
    # An ignored name may stand twice in the header, and then means both.
    ignored = {folded(name) for name in choice.ignore}
    for name in choice.ignore:
        if folded(name) not in map(folded, sheet.names):
            sheet.name(name)
    left_out = {sheet.name(name) for name in taken} | {
        name for name in sheet.names if folded(name) in ignored
    }
    if both := sorted(chosen & left_out):
        raise oarlock.BadInput(
            f"{shown(both)} cannot be an input and also the target, the id or ignored; name it only once"
        )
    names = chosen if choice.columns else set(sheet.names) - left_out
    # By name, so that the model does not depend on the order of the file's columns.
    return sorted(names, key=lambda name: (folded(name), name))


def reasons(unused: Mapping[str, str]) -> str:
    """The columns that are left out, grouped by why."""
    return ", ".join(
        f"{shown(name for name in unused if unused[name] == reason)} ({reason})"
        for reason in dict.fromkeys(unused.values())
    )


def columns_of(
    sheet: Sheet, rows: Indices, taken: Sequence[str], choice: Choice, decimal: str | None, say: Say
) -> tuple[list[NumberColumn], list[CategoryColumn]]:
    """Fit the model's inputs on `rows`."""
    categorical = {sheet.name(name) for name in choice.categorical}
    chosen = {sheet.name(name) for name in choice.columns or ()} | categorical
    numbers, categories, unused = [], [], {}
    for name in candidates(sheet, taken, choice):
        column = _column(sheet, name, rows, name in chosen, name in categorical, decimal, say)
        if isinstance(column, NumberColumn):
            numbers.append(column)
        elif isinstance(column, CategoryColumn):
            categories.append(column)
        else:
            unused[name] = column
    if not (numbers or categories):
        raise oarlock.BadInput(
            f"{sheet.path} has no column to learn from{' but ' * bool(unused)}{reasons(unused)}; for text, add "
            "--set text=COLUMN and model=NAME, or else name the inputs with --set columns="
        )
    if unused:
        say(f"left out {reasons(unused)}; --set columns= chooses the inputs")
    return numbers, categories


def _column(
    sheet: Sheet,
    name: str,
    rows: Indices,
    is_chosen: bool,
    is_categorical: bool,
    decimal: str | None,
    say: Say,
) -> NumberColumn | CategoryColumn | str:
    """A fitted column, or the reason for leaving it out."""
    cells = sheet.cells(name)
    is_id = not is_chosen and is_named_as_id(name, cells)
    if not (is_categorical or is_id) and (every := values_in(sheet, name, decimal)) is not None:
        values = every[rows]
        if np.isnan(values).all():
            return "empty"
        if not is_chosen and (values == values[0]).all():
            return "constant"
        if not is_chosen and len(sheet) > 20 and _counts_rows(every):
            say(
                f"{shown([name])} counts the rows; if it is an id, which can give the target away, name it in --set id="
            )
        return scaling(name, values)
    names = list(category_counts(cells, rows))
    if not is_chosen:
        is_empty = are_missing(cells).all()
        if len(names) == 1 or is_empty:
            return "empty" if is_empty else "constant"
        if reason := why_no_categories(cells, rows, len(names), is_id):
            return reason
    return category_column(name, names)


def is_named_as_id(name: str, cells: Cells) -> bool:
    return bool(_ID_NAME.fullmatch(name)) and not matching(cells, r"^-?\d+[.,]\d*[1-9]").any()


def values_in(sheet: Sheet, name: str, decimal: str | None) -> NDArray[np.float64] | None:
    """Return a numeric column's values, or None for a column of words."""
    if not _meant_as_numbers(cells := sheet.cells(name), numbers := Numbers(sheet, name)):
        return None
    argument = f"{'categorical' if _has_few_values(cells) else 'ignore'}={name}"
    return numbers.values(decimal, f", or add --set {shlex.quote(argument)}")


def why_no_categories(cells: Cells, rows: Indices, different: int, is_id: bool) -> str | None:
    """Return why a column of words is unusable as categories, or None if it is usable."""
    present = ~are_missing(cells)
    if matching(cells, _DATE).sum() > 0.9 * present.sum():
        return "dates"
    if different > max(0 if is_id else 10, present[rows].sum() / 2):
        return "ids" if is_id else "ids or free text"
    return None


def _counts_rows(values: NDArray[np.float64]) -> bool:
    return bool((np.diff(values) == 1).all())
