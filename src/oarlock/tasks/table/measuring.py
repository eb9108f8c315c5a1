"""Describe a table's columns for a federation, in the file's own units.

The result is plain JSON in the form of `federation.statistics.messages`, which a task may not import.
"""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

import oarlock
from oarlock.tasks.table import fitting, sources
from oarlock.tasks.table.arguments import Arguments
from oarlock.tasks.table.encoding import NO_LABEL, Encoding, are_labelled
from oarlock.tasks.table.files import Indices, Sheet, folded, shown
from oarlock.tasks.table.numbers import Numbers, are_missing

Json = dict[str, Any]
_MOST_CODES = 20


def statistics(args: Arguments, train: Sheet | None, val: Sheet | None, held_out: float) -> Json:
    """Describe the splits and columns. The fraction `held_out` of `train` counts as validation."""
    sheets = {split: sheet for split, sheet in (("train", train), ("val", val)) if sheet is not None}
    split, sheet = next(iter(sheets.items()))
    if not args.target:
        raise oarlock.BadInput(
            f"table needs the column to predict; add --set target= one of {shown(sheet.names, 30)}"
        )
    target = sheet.name(args.target)
    has_classes = bool(args.classes) or fitting.found_classes(
        sheet, target, args.kind, args.decimal, bool(args.text)
    )
    labels = {name: _labels(each, args, target, bool(has_classes)) for name, each in sheets.items()}
    names, first = labels[split]
    groups = first if has_classes else -np.isnan(first).astype(np.int64)
    aside = sources.held_out(groups, held_out)
    rows = np.flatnonzero(are_labelled(first) & ~aside)
    splits = {name: _split(*each) for name, each in labels.items()}
    if split == "train":
        splits = {"val": _split(names, first[aside])} | splits | {"train": _split(names, first[rows])}
    return splits | {
        "rows": len(rows),
        "columns": [_column(sheet, name, rows, args) for name in _inputs(sheet, target, args)],
        "target": None if has_classes else _numbers(target, first[rows]),
    }


def _labels(sheet: Sheet, args: Arguments, target: str, has_classes: bool) -> tuple[list[str], NDArray[Any]]:
    """The classes as this file spells them, and each row's place among them or its number."""
    if not has_classes:
        return [], Numbers(sheet, target).values(args.decimal)
    names = args.classes or fitting.found_classes(sheet, target, "classes", args.decimal, False) or []
    return names, Encoding(target=target, classes=names).labels_of(sheet, args.decimal)


def _split(names: list[str], labels: NDArray[Any]) -> Json:
    if not (names and len(labels)):
        return {"samples": int(are_labelled(labels).sum())}
    counts = np.bincount(labels[labels != NO_LABEL], minlength=len(names)).tolist()
    return {"samples": sum(counts), "classes": dict(zip(names, counts, strict=True)), "unlabelled": 0}


def _inputs(sheet: Sheet, target: str, args: Arguments) -> list[str]:
    """Return the columns to report, without those that the silo's own arguments leave out."""
    if args.text:
        return [sheet.name(args.text)]
    taken = [target, *([args.id] if args.id and sheet.find(args.id) else [])]
    return fitting.candidates(sheet, taken, args.choice)


def _column(sheet: Sheet, name: str, rows: Indices, args: Arguments) -> Json:
    if args.text or sheet.columns[sheet.names.index(name)] is None:
        return {"name": name, "kind": "text"}
    cells = sheet.cells(name)
    is_categorical = folded(name) in map(folded, args.choice.categorical)
    is_chosen = is_categorical or args.choice.columns is not None
    # Even where `train` takes it as categories: a patient's number repeats with each visit.
    if not is_chosen and fitting.is_named_as_id(name, cells):
        return {"name": name, "kind": "id"}
    if not is_categorical and (values := fitting.values_in(sheet, name, args.decimal)) is not None:
        column = _numbers(name, values[rows])
        counts = (
            fitting.category_counts(cells, rows[~np.isnan(values[rows])]) if _are_codes(values[rows]) else {}
        )
        return column | {"categories": counts}
    if are_missing(cells).all():
        return {"name": name, "kind": "empty", "count": 0, "missing": len(rows)}
    counts = fitting.category_counts(cells, rows)
    if not is_chosen and (reason := fitting.why_no_categories(cells, rows, len(counts), is_id=False)):
        return {"name": name, "kind": "date" if reason == "dates" else "text"}
    missing = counts.pop("", 0)
    named = dict(Counter(counts).most_common(fitting.MOST_CATEGORIES))
    return {
        "name": name,
        "kind": "category",
        "count": len(rows) - missing,
        "missing": missing,
        "categories": named,
        "unnamed": len(rows) - missing - sum(named.values()),
    }


def _are_codes(values: NDArray[np.float64]) -> bool:
    """Whether a column has only a few whole numbers, which the coordinator may declare categorical."""
    found = np.unique(values[~np.isnan(values)])
    return len(found) <= _MOST_CODES and bool((found == found.round()).all())


def _numbers(name: str, values: NDArray[np.float64]) -> Json:
    known = values[~np.isnan(values)]
    column = {"name": name, "kind": "empty", "count": len(known), "missing": len(values) - len(known)}
    if not len(known):
        return column
    fitted, (found, counts) = fitting.scaling(name, values), np.unique(known, return_counts=True)
    return column | {
        "kind": "number",
        "zeros": int((known == 0).sum()),
        "mean": fitted.mean if len(found) > 1 else float(found[0]),
        "spread": fitted.scale if len(found) > 1 else 0.0,
        # The count, zeros, mean and spread are four equations in the counts of the values.
        "rarest": int(counts.min() if np.count_nonzero(found) <= 3 else np.sort(counts)[:-2].sum()),
    }
