"""Show the silos' statistics side by side."""

import math
from collections.abc import Iterator, Mapping, Sequence

from oarlock.federation.statistics.findings import Finding, findings
from oarlock.federation.statistics.messages import Column, Count, DataStatistics, Split
from oarlock.federation.statistics.pooling import Held, at_least, columns_by_name, pooled, pooled_column

__all__ = ["Finding", "findings", "pooled", "side_by_side"]

_MOST_COLUMNS, _MOST_CLASSES, _MOST_CATEGORIES, _LONGEST_NAME = 100, 30, 8, 32
_WITHHELD, _ABSENT = "withheld", "-"
_KINDS = {
    "number": "numbers",
    "category": "categories",
    "id": "ids",
    "date": "dates",
    "text": "free text",
}

Cell = tuple[Count, int] | None
"""A silo's count with its `least`, or None where it has no such thing."""


def side_by_side(of_silos: Mapping[str, DataStatistics]) -> list[list[str]]:
    """A header, and rows of as many short cells. They are plain text, which a page must escape.

    "<5" is a suppressed count, "5+" is at least 5, and "-" is something that the silo does not have.
    """
    silos = list(of_silos.values())
    rows = [["", *of_silos, "pooled"]]
    rows += _splits("train", [(each.train, each) for each in silos])
    rows += _splits("val", [(each.val, each) for each in silos])
    if any(each.is_sample for each in silos):
        rows.append(_counts("samples measured", [(each.rows, each.least) for each in silos]))
    if targets := {silo: (each, each.target) for silo, each in of_silos.items() if each.target}:
        rows += _column([targets.get(silo) for silo in of_silos], is_target=True)
    columns = columns_by_name(of_silos)
    for held in columns[:_MOST_COLUMNS]:
        rows += _column([held.get(silo) for silo in of_silos])
    if len(columns) > _MOST_COLUMNS:
        rows.append([f"and {len(columns) - _MOST_COLUMNS:,} more columns", *[""] * (len(silos) + 1)])
    return rows


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."


def _counts(title: str, cells: Sequence[Cell]) -> list[str]:
    def shown(count: Count, least: int) -> str:
        return (
            f"{count:,}"
            if isinstance(count, int)
            else {"few": f"<{least}", "many": f"{least}+", None: _WITHHELD}[count]
        )

    told = [cell for cell in cells if cell]
    total = (
        f"{sum(at_least(*cell) for cell in told):,}{'' if all(isinstance(n, int) for n, _ in told) else '+'}"
    )
    return [
        title,
        *(shown(*cell) if cell else _ABSENT for cell in cells),
        _WITHHELD if total == "0+" else total,
    ]


def _named(
    prefix: str, counts: Sequence[tuple[Mapping[str, Count], Count, int] | None], most: int
) -> Iterator[list[str]]:
    """A row for each name. Each silo gives its counts, the count of a name that is not among them, and its `least`."""
    names = list(dict.fromkeys(name for each in counts if each for name in each[0]))
    for name in names[:most]:
        cells = [each and (each[0].get(name, each[1]), each[2]) for each in counts]
        yield _counts(f"{prefix}{_short(name)}", cells)
    if len(names) > most:
        yield [f"{prefix}{len(names) - most:,} more", *[""] * (len(counts) + 1)]


def _splits(name: str, splits: Sequence[tuple[Split | None, DataStatistics]]) -> Iterator[list[str]]:
    if not any(split for split, _ in splits):
        return
    row = _counts(
        f"{name} samples", [(split.samples, silo.least) if split else None for split, silo in splits]
    )
    for place, (split, silo) in enumerate(splits, 1):
        if split and split.samples is None and silo.level != "names":
            row[place] = "a stream"
    yield row if row[-1] != _WITHHELD or "a stream" not in row[1:] else [*row[:-1], "streams"]
    if any(split and split.measured for split, _ in splits):
        cells = [(split.measured or split.samples, silo.least) if split else None for split, silo in splits]
        yield _counts(f"{name} labels counted", cells)
    counts = [
        (split.classes, 0 if split.classes or split.samples == 0 else None, silo.least) if split else None
        for split, silo in splits
    ]
    yield from _named(f"{name} class ", counts, _MOST_CLASSES)
    if any(split and split.unlabelled for split, _ in splits):
        yield _counts(
            f"{name} unlabelled",
            [(split.unlabelled, silo.least) if split else None for split, silo in splits],
        )


def _moments(column: Column) -> str:
    if column.mean is None or column.spread is None:
        return _KINDS.get(column.kind, column.kind)
    if not column.spread:
        return f"all {column.mean:.6g}"
    decimals = 1 - math.floor(math.log10(column.spread))
    if decimals > 5 or max(abs(column.mean), column.spread) >= 1e7:
        return f"{column.mean:.3g} ± {column.spread:.2g}"
    return f"{column.mean:z,.{max(0, decimals)}f} ± {column.spread:,.{max(0, decimals)}f}"


def _column(of_silos: Sequence[Held | None], is_target: bool = False) -> Iterator[list[str]]:
    held = [each for each in of_silos if each]
    whole = pooled_column(held)
    name, together = _short(whole.name), _moments(whole)
    training = [column for silo, column in held if silo.train] or [column for _, column in held]
    covered = sum(column.mean is not None for column in training)
    if whole.mean is not None and covered < len(of_silos):
        together += f" ({covered} of {len(of_silos)})"
    title = f"{name} (target)" if is_target and name != "target" else name
    yield [title, *(_moments(each[1]) if each else _ABSENT for each in of_silos), together]
    if whole.kind == "category":
        counts = [each and _categories(*each) for each in of_silos]
        yield from _named(f"{name}: ", counts, _MOST_CATEGORIES)
        if whole.unnamed:
            yield _counts(
                f"{name}: rare ones", [each and (each[1].unnamed, each[0].least) for each in of_silos]
            )
    if whole.kind != "empty" and any(column.missing for _, column in held):
        yield _counts(f"{name} missing", [each and (each[1].missing, each[0].least) for each in of_silos])


def _categories(silo: DataStatistics, column: Column) -> tuple[Mapping[str, Count], Count, int]:
    """A category that a silo does not name may be among its rare ones."""
    return column.categories, 0 if column.unnamed == 0 or column.kind == "empty" else None, silo.least
