"""Cut a silo's statistics down to what its policy lets leave.

This is cell suppression, as in published health statistics. It is not differential privacy.
"""

import math
from collections.abc import Sequence

from oarlock.config.federation import Disclosure
from oarlock.federation.statistics.messages import Column, Count, DataStatistics, Split


def disclosed(statistics: DataStatistics, level: Disclosure, least: int) -> DataStatistics:
    """What may be sent of `measure()`'s result.

    "names" gives the columns' names and kinds, "counts" adds sizes and counts, and "all" adds means and
    standard deviations.
    """
    rows = statistics.rows if level != "names" and isinstance(statistics.rows, int) else 0

    def split(whole: Split | None) -> Split | None:
        return whole and (Split() if level == "names" else _split(whole, least))

    def column(whole: Column) -> Column:
        if rows < max(least, 1) or whole.kind not in ("number", "category", "empty"):
            return Column(name=whole.name, kind=whole.kind)
        if whole.kind == "category":
            return _categories(whole, rows, least)
        return _numbers(whole, rows, least, with_moments=level == "all")

    return DataStatistics(
        level=level,
        least=least,
        train=split(statistics.train),
        val=split(statistics.val),
        rows=None if level == "names" else _alone(statistics.rows, least),
        is_sample=statistics.is_sample,
        columns=list(map(column, statistics.columns)),
        target=statistics.target and column(statistics.target),
    )


def _exact(count: Count) -> int:
    return count if isinstance(count, int) else 0


def _alone(count: Count, least: int) -> Count:
    return "few" if 0 < _exact(count) < least else count


def _of_a_total(counts: Sequence[int], least: int) -> list[Count] | None:
    """Suppress the small ones among counts whose sum is known. None if that sum is too small to hide them in.

    Large ones are hidden too, until what remains of the sum allows every value for each small one. They are taken in
    order, since to take the largest or the smallest would bound it by its neighbour.
    """
    shown = [_alone(count, least) for count in counts]
    shortfall = sum(least - count for count in counts if 0 < count < least)
    is_hidden = not shortfall
    for place, count in enumerate(counts):
        if not is_hidden and count >= least:
            shown[place] = "many"
            shortfall -= count - least
            is_hidden = shortfall <= 0
    return shown if is_hidden else None


def _split(whole: Split, least: int) -> Split:
    sizes = Split(samples=_alone(whole.samples, least), measured=_alone(whole.measured, least))
    counts = [*map(_exact, whole.classes.values()), _exact(whole.unlabelled)]
    if not whole.classes:
        return sizes
    if shown := _of_a_total(counts, least):
        classes = dict(zip(whole.classes, shown, strict=False))
        return sizes.model_copy(update={"classes": classes, "unlabelled": shown[-1]})
    held = [name for name, count in whole.classes.items() if count]
    # Five samples of five classes are one of each.
    can_name = sum(counts) >= len(held) + least - 1
    return sizes.model_copy(update={"classes": dict.fromkeys(held if can_name else ())})


def _categories(whole: Column, rows: int, least: int) -> Column:
    # By name, since an order by count would bound the hidden ones.
    common = {name: _exact(n) for name, n in sorted(whole.categories.items()) if _exact(n) >= least}
    missing = _exact(whole.missing)
    unnamed = rows - missing - sum(common.values())
    # Their sum is hidden even if it is large: under a least of 5, two rare categories that make 8 are 4 each.
    if not (shown := _of_a_total([*common.values(), min(unnamed, max(0, least - 1)), missing], least)):
        return Column(name=whole.name, kind=whole.kind)
    return Column(
        name=whole.name,
        kind=whole.kind,
        count=whole.count if isinstance(shown[-1], int) else None,
        missing=shown[-1],
        categories=dict(zip(common, shown, strict=False)),
        unnamed="many" if unnamed >= max(1, least) else shown[-2],
    )


def _numbers(whole: Column, rows: int, least: int, with_moments: bool) -> Column:
    column = Column(name=whole.name, kind=whole.kind)
    count, zeros = _exact(whole.count), _exact(whole.zeros)
    if not (shown := _of_a_total([count, _exact(whole.missing)], least)):
        return column
    column.count, column.missing = shown
    if count < max(least, 1):
        return column
    is_exact = isinstance(column.count, int)
    if (is_exact and zeros == count) or (count - zeros >= least and (is_exact or rows - zeros >= 2 * least)):
        column.zeros = _alone(whole.zeros, least)
    common = {name: n for name, n in sorted(whole.categories.items()) if _exact(n) >= least}
    # With the mean, the other values' counts would give a rare one's.
    column.categories = common if is_exact and common == whole.categories else dict.fromkeys(common)
    if with_moments and whole.mean is not None and whole.spread is not None:
        if whole.rarest is None or whole.rarest >= least:
            column.mean, column.spread = whole.mean, whole.spread
        if column.spread and not is_exact:
            # An exact mean of whole numbers shows its denominator, and with it how few are missing.
            step = 2.0 ** math.ceil(math.log2(4 * whole.spread / rows))
            column.mean = round(whole.mean / step) * step
            column.spread = max(1, round(whole.spread / step)) * step
    return column
