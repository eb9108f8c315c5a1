"""Pool the silos' statistics into those of all their data."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from oarlock.federation.statistics.messages import LARGEST, Column, Count, DataStatistics, Kind, Split

Held = tuple[DataStatistics, Column]
"""A column, with the statistics of the silo that it is from."""


def folded(name: str) -> str:
    """Columns are matched whatever their case and spaces, as `table` matches them."""
    return unicodedata.normalize("NFKC", " ".join(name.split())).casefold()


def columns_by_name(of_silos: Mapping[str, DataStatistics]) -> list[dict[str, Held]]:
    """Each column that any silo has, by silo."""
    found: dict[tuple[str, str], dict[str, Held]] = {}
    for silo, statistics in of_silos.items():
        times = Counter(folded(column.name) for column in statistics.columns)
        for column in statistics.columns:
            key = folded(column.name)
            found.setdefault((key, column.name if times[key] > 1 else key), {})[silo] = statistics, column
    return list(found.values())


def at_least(count: Count, least: int) -> int:
    return count if isinstance(count, int) else {"few": 1, "many": least, None: 0}[count]


def values_in(statistics: DataStatistics, column: Column) -> float:
    """The column's count, or where that is hidden beside a few missing values, the middle of its range."""
    if column.missing == "few" and isinstance(statistics.rows, int):
        return max(1.0, statistics.rows - statistics.least / 2)
    return at_least(column.count, statistics.least)


def pooled(of_silos: Mapping[str, DataStatistics]) -> DataStatistics:
    """The statistics of all silos' samples together, in the columns that every silo has.

    Means and standard deviations are exact over the silos that gave theirs. Where a count was suppressed, the
    sum is a lower bound. A site that only evaluates adds to `val`, and to no column.
    """
    silos = list(of_silos.values())
    training = [each for each in silos if each.train] or silos
    targets = [(each, each.target) for each in silos if each.target]
    # Unvalidated, since the silos' names together may be more than one message can hold.
    return DataStatistics.model_construct(
        level=min((each.level for each in silos), key=["all", "counts", "names"].index, default="names"),
        least=max((each.least for each in silos), default=0),
        train=_split([(each.train, each.least) for each in silos if each.train]),
        val=_split([(each.val, each.least) for each in silos if each.val]),
        rows=_sum((each.rows, each.least) for each in training),
        is_sample=any(each.is_sample for each in training),
        columns=[
            pooled_column(list(held.values()))
            for held in columns_by_name(of_silos)
            if len(held) == len(silos)
        ],
        target=pooled_column(targets) if targets else None,
    )


def _sum(counts: Iterable[tuple[Count, int]]) -> int | None:
    told = [at_least(count, least) for count, least in counts if count is not None]
    return min(sum(told), 2**63 - 1) if told else None


def _sums(of_silos: Iterable[tuple[Mapping[str, Count], int]]) -> dict[str, Count]:
    sums: dict[str, int] = {}
    for counts, least in of_silos:
        for name, count in counts.items():
            # A name without a count is there, or it would not be named.
            sums[name] = min(sums.get(name, 0) + (1 if count is None else at_least(count, least)), 2**63 - 1)
    return dict(sums)


def _split(splits: Sequence[tuple[Split, int]]) -> Split | None:
    if not splits:
        return None
    is_sample = any(each.measured for each, _ in splits)
    return Split.model_construct(
        samples=_sum((each.samples, least) for each, least in splits),
        measured=_sum((each.measured or each.samples, least) for each, least in splits)
        if is_sample
        else None,
        classes=_sums((each.classes, least) for each, least in splits),
        unlabelled=_sum((each.unlabelled, least) for each, least in splits),
    )


def pooled_column(held: Sequence[Held]) -> Column:
    kind = _kind(held)
    held = [(silo, column) for silo, column in held if silo.train] or held
    mean, spread = _moments(held) if kind == "number" else (None, None)
    # Otherwise a silo's many numbers would all be unknown categories.
    are_listed = kind == "category" or all(column.categories or column.mean is None for _, column in held)
    return Column.model_construct(
        name=Counter(column.name for _, column in held).most_common(1)[0][0],
        kind=kind,
        count=_sum((column.count, silo.least) for silo, column in held),
        missing=_sum((column.missing, silo.least) for silo, column in held),
        zeros=_sum((column.zeros, silo.least) for silo, column in held),
        mean=mean,
        spread=spread,
        categories=_sums((column.categories, silo.least) for silo, column in held if are_listed),
        unnamed=_sum((column.unnamed, silo.least) for silo, column in held),
    )


def _kind(held: Sequence[Held]) -> Kind:
    kinds = {column.kind for _, column in held} - {"empty"}
    if "id" in kinds:
        return "id"
    if "number" in kinds and len(kinds) > 1:
        return "mixed"
    # A small silo's categories may look like free text, and its free text like categories.
    rows: Counter[Kind] = Counter()
    for silo, column in held:
        if column.kind != "empty":
            rows[column.kind] += max(1, at_least(silo.rows, silo.least))
    return rows.most_common(1)[0][0] if rows else "empty"


def _moments(held: Sequence[Held]) -> tuple[float | None, float | None]:
    parts = [
        (weight, column.mean, column.spread)
        for silo, column in held
        if column.mean is not None and column.spread is not None and (weight := _weight(silo, column))
    ]
    if not parts:
        return None, None
    if len({part[1:] for part in parts}) == 1:
        return parts[0][1:]  # without rounding, by which a constant column would get a deviation
    total = math.fsum(weight for weight, _, _ in parts)
    mean = math.fsum(weight / total * own for weight, own, _ in parts)
    variance = math.fsum(weight / total * (spread**2 + (own - mean) ** 2) for weight, own, spread in parts)
    return mean, min(math.sqrt(variance), LARGEST)


def _weight(silo: DataStatistics, column: Column) -> float:
    """A sample stands for its whole split."""
    split = silo.train or silo.val
    if (
        silo.is_sample
        and split
        and isinstance(split.samples, int)
        and isinstance(silo.rows, int)
        and silo.rows
    ):
        return values_in(silo, column) * split.samples / silo.rows
    return values_in(silo, column)
