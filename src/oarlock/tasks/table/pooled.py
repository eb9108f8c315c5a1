"""Fit a table's encoding on a federation's pooled statistics, as `fitting.py` does on rows."""

import shlex
from collections.abc import Mapping
from typing import Any

import oarlock
from oarlock.tasks.table import fitting
from oarlock.tasks.table.arguments import Arguments
from oarlock.tasks.table.encoding import CategoryColumn, Encoding, NumberColumn, Say
from oarlock.tasks.table.files import folded, shown

Json = Mapping[str, Any]

_DISCLOSE_MORE = (
    "have a silo disclose all its statistics and check again, or give the coordinator sample rows"
)
_UNUSABLE = {
    "empty": "empty",
    "id": "ids",
    "date": "dates",
    "text": "ids or free text",
    "mixed": "numbers at one silo and words at another",
}
_WITHHELD = "withheld by every silo"


class TooFewStatistics(oarlock.BadInput):
    """The silos have withheld what the encoding needs."""


def encoding_of(statistics: Json, args: Arguments, say: Say) -> Encoding:
    if not args.target:
        raise oarlock.BadInput("table needs the column to predict; add --set target=COLUMN, as the silos do")
    if not statistics["rows"]:
        raise TooFewStatistics(
            f"no silo has reported more than its columns' names, which is too little for table; {_DISCLOSE_MORE}"
        )
    if any(folded(each["name"]) == folded(args.target) for each in statistics["columns"]):
        raise oarlock.BadInput(
            f"the silos have {shown([args.target])} as an input; give them and the coordinator the same --set target="
        )
    encoding = Encoding(target=args.target, rows=statistics["rows"])
    if args.classes:
        encoding.classes = args.classes
    else:
        encoding.classes, encoding.value = _target(statistics, args)
    encoding.numbers, encoding.categories = _columns(statistics, args, say)
    what = f"the classes {shown(encoding.classes)}" if encoding.classes else "a number"
    say(
        f"predicting {shown([args.target])}: {what}, from {len(encoding.numbers)} numeric and "
        f"{len(encoding.categories)} categorical columns, by the silos' pooled statistics"
    )
    return encoding


def _target(statistics: Json, args: Arguments) -> tuple[list[str] | None, NumberColumn | None]:
    counts: dict[str, int] = {}
    for split in filter(None, (statistics["train"], statistics["val"])):
        for name, count in split["classes"].items():
            counts[name] = counts.get(name, 0) + count
    target, number = shown([args.target or ""]), statistics["target"]
    if (counts and (number or args.kind == "number")) or (number and args.kind == "classes"):
        kind = args.kind or "number"
        raise oarlock.BadInput(
            f"a silo has measured {target} as {'classes' if kind == 'number' else 'a number'}; give every silo "
            f"--set kind={kind}{'' if args.kind else ' or kind=classes'}, and check again"
        )
    if number:
        if number["mean"] is None:
            raise TooFewStatistics(
                f"no silo has reported the mean and standard deviation of {target}; {_DISCLOSE_MORE}"
            )
        return None, NumberColumn(name=args.target or "", mean=number["mean"], scale=number["spread"] or 1.0)
    # A class that the silos declare counts even if none of them has it.
    if len(names := fitting.without_missing(list(fitting.by_commonest_spelling(counts)), False)) < 2:
        found = f"only the class {shown(names)}" if names else "no class"
        raise oarlock.BadInput(
            f"the silos have reported {found} in {target}; name all with --set classes=a,b"
        )
    return fitting.in_order(names), None


def _columns(statistics: Json, args: Arguments, say: Say) -> tuple[list[NumberColumn], list[CategoryColumn]]:
    columns, choice = statistics["columns"], args.choice
    held = {folded(each["name"]) for each in columns}
    if absent := [
        name for name in [*(choice.columns or ()), *choice.categorical] if folded(name) not in held
    ]:
        raise oarlock.BadInput(
            f"not every silo has the column {shown(absent)}; "
            f"choose among {shown((each['name'] for each in columns), 30)}"
        )
    categorical = set(map(folded, choice.categorical))
    chosen = set(map(folded, choice.columns or ())) | categorical
    left_out = set(map(folded, [*choice.ignore, *filter(None, [args.id])]))
    if both := sorted(chosen & left_out):
        raise oarlock.BadInput(
            f"{shown(both)} cannot be an input and also the target, the id or ignored; name it only once"
        )
    # One that some silo lacks is not among these, so a name that matches nothing may be right.
    if unknown := [name for name in choice.ignore if folded(name) not in held]:
        say(f"ignore= names {shown(unknown)}, which is not among the columns that all silos have")
    numbers, categories, unused = [], [], {}
    for column in sorted(columns, key=lambda each: (folded(each["name"]), each["name"])):
        key = folded(name := column["name"])
        if key in left_out or (choice.columns and key not in chosen):
            continue
        fitted = _column(column, key in chosen, key in categorical)
        if isinstance(fitted, NumberColumn):
            numbers.append(fitted)
        elif isinstance(fitted, CategoryColumn):
            categories.append(fitted)
        elif key in chosen:
            raise _not_measured(column, fitted, key in categorical)
        else:
            unused[name] = fitted
    reasons = fitting.reasons(unused)
    if statistics["level"] != "all" and _WITHHELD in unused.values():
        raise TooFewStatistics(
            f"no silo has reported the means and standard deviations that table scales by; {_DISCLOSE_MORE}"
        )
    if not (numbers or categories):
        raise oarlock.BadInput(
            f"the silos share no column to learn from{' but ' * bool(reasons)}{reasons}; name and write the columns "
            "alike everywhere, and check again"
        )
    if reasons:
        say(f"left out {reasons}")
    return numbers, categories


def _column(column: Json, is_chosen: bool, is_categorical: bool) -> NumberColumn | CategoryColumn | str:
    """A fitted column, or the reason for leaving it out."""
    name, kind = column["name"], column["kind"]
    if kind in _UNUSABLE:
        return _UNUSABLE[kind]
    if kind == "number" and not is_categorical:
        if column["mean"] is None:
            return _WITHHELD
        if not (is_chosen or column["spread"] or column["missing"]):
            return "constant"
        return NumberColumn(
            name=name, mean=column["mean"], scale=column["spread"] or 1.0, has_gaps=bool(column["missing"])
        )
    if not column["categories"]:
        return "only rare categories"
    names = list(fitting.by_commonest_spelling(column["categories"] | {"": column["missing"] or 0}))
    names = [each for each in names if each or column["missing"]]
    if len(names) == 1 and not (is_chosen or column["unnamed"]):
        return "constant"
    return fitting.category_column(name, names)


def _not_measured(column: Json, reason: str, is_categorical: bool) -> oarlock.BadInput:
    name = shown([column["name"]])
    if reason == _WITHHELD:
        return oarlock.BadInput(
            f"no silo has reported the mean and standard deviation of {name}; leave it out of columns=, "
            f"or {_DISCLOSE_MORE}"
        )
    if reason == "empty":
        return oarlock.BadInput(f"{name} is empty at every silo; leave it out")
    if column["kind"] == "category":
        return oarlock.BadInput(f"{name} has only categories that are too rare to name; leave it out")
    argument = shlex.quote(f"categorical={column['name']}")
    what = "numbers" if column["kind"] == "number" and is_categorical else reason
    return oarlock.BadInput(
        f"the silos have measured {name} as {what}; leave it out, or give each silo --set {argument} and check again"
    )
