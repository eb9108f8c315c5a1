"""Compare one column of numbers across silos: other units, a shifted mean, or zeros for missing values."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from oarlock.federation.statistics.messages import Column, DataStatistics
from oarlock.federation.statistics.pooling import Held, at_least, values_in

FEWEST_VALUES = 10
_MOST_PEERS, _MANY_ZEROS = 12, 0.05


@dataclass(frozen=True)
class _Moments:
    count: float
    mean: float
    spread: float
    zeros: float | None
    """As a share."""
    is_coded: bool
    """Whether it has only a few values, as a 0/1 column has."""

    def __str__(self) -> str:
        return (
            f"{self.mean:,.4g} ± {self.spread:,.3g}"
            if abs(self.mean) < 1000
            else f"{self.mean:,.0f} ± {self.spread:,.0f}"
        )


def _moments_of(silo: DataStatistics, column: Column) -> _Moments | None:
    if column.mean is None or column.spread is None or (count := values_in(silo, column)) < FEWEST_VALUES:
        return None
    zeros = None if column.zeros is None else min(1.0, at_least(column.zeros, silo.least) / count)
    is_binary = math.isclose(column.spread**2, column.mean * (1 - column.mean), rel_tol=0.05, abs_tol=1e-12)
    return _Moments(
        count,
        column.mean,
        column.spread,
        1.0 if column.mean == column.spread == 0 else zeros,
        is_binary or 0 < len(column.categories) <= 5,
    )


def outliers(silos: list[str], differ: Callable[[str, str], bool]) -> list[str]:
    """The silos that differ from most of the others."""
    peers = silos[:: max(1, len(silos) // _MOST_PEERS)]
    return [
        silo
        for silo in silos
        if 2 * sum(differ(silo, other) for other in peers if other != silo) > len(peers) - (silo in peers)
    ]


def _separation(a: _Moments, b: _Moments) -> float:
    """The distance between the means beyond chance, over the sum of the standard deviations. From 1, few overlap."""
    chance = 2 * math.hypot(a.spread / math.sqrt(a.count), b.spread / math.sqrt(b.count))
    if not (a.spread and b.spread) or (a.is_coded and b.is_coded):
        return 0.0  # a women's hospital, or another mix of stages
    return (abs(a.mean - b.mean) - chance) / (a.spread + b.spread)


def _factor(a: _Moments, b: _Moments) -> float | None:
    """What `a` is of `b`, if a change of unit explains it: that scales mean and deviation alike."""
    if not (a.spread > 1e-100 and b.spread > 1e-100) or max(a.zeros or 0, b.zeros or 0) > 0.8:
        return None
    chance = math.sqrt(1 / a.count + 1 / b.count)
    of_spreads = math.log(a.spread) - math.log(b.spread)
    is_far_from_zero = a.mean * b.mean > 0 and min(abs(a.mean) / a.spread, abs(b.mean) / b.spread) > 0.3
    if not is_far_from_zero:
        is_centred = max(abs(a.mean) / a.spread, abs(b.mean) / b.spread) < 1
        return a.spread / b.spread if is_centred and abs(of_spreads) > math.log(8) + 3 * chance else None
    of_means = math.log(a.mean / b.mean)
    mismatch = abs(of_means - of_spreads)
    is_small = abs(of_means) > math.log(1.8) and mismatch < 0.25 + 1.5 * chance and _separation(a, b) > 1.2
    is_large = min(abs(of_means), abs(of_spreads)) > math.log(6) + chance and mismatch < 0.7 + 2 * chance
    return a.mean / b.mean if is_small or is_large else None


def _times(factor: float) -> str:
    rounded = float(f"{max(factor, 1 / factor):.2g}")
    return f"about {rounded:,g} times {'larger' if factor > 1 else 'smaller'}"


def numeric_findings(name: str, held: Mapping[str, Held]) -> Iterator[tuple[str | None, str, bool]]:
    """Compare a numeric column across silos, and yield the fields of each `Finding`."""
    moments = {silo: found for silo, each in held.items() if (found := _moments_of(*each))}
    never_zero = [
        each
        for each in moments.values()
        if each.zeros is not None
        and each.zeros < _MANY_ZEROS / 2
        and each.mean > 3 * each.spread > 0
        and not each.is_coded
    ]
    is_unusual = 3 * len(never_zero) >= len(moments)
    for silo, own in list(moments.items()):
        if (
            is_unusual
            and own.zeros
            and own.zeros >= _MANY_ZEROS
            and own.zeros * own.count >= 3
            and _stand_apart(own)
        ):
            text = f"{name} is 0 in {own.zeros:.0%} of its samples, and elsewhere {never_zero[0]}"
            yield (silo, f"{text}; if 0 stands for a missing value, leave those cells empty", True)
            del moments[silo]
    odd = outliers(
        list(moments),
        lambda a, b: bool(_factor(moments[a], moments[b])) or _separation(moments[a], moments[b]) > 1,
    )
    if odd and 2 * len(odd) >= len(moments):
        low, *_, high = sorted(moments, key=lambda silo: (abs(moments[silo].mean), moments[silo].spread))
        what, is_fault = _difference(moments[high], moments[low], f"at {high}", f"at {low}")
        yield (None, f"the silos differ in {name}: it is {what}", is_fault)
        return
    rest = sorted((each for silo, each in moments.items() if silo not in odd), key=lambda each: each.mean)
    for silo in odd:
        what, is_fault = _difference(moments[silo], rest[len(rest) // 2], "here", "at another silo")
        yield (silo, f"{name} is {what}", is_fault)


def _stand_apart(own: _Moments) -> bool:
    """Whether the zeros lie far below the other values, and are not just the lowest of them."""
    assert own.zeros
    if own.zeros == 1:
        return True
    mean = own.mean / (1 - own.zeros)
    variance = (own.spread**2 + own.mean**2) / (1 - own.zeros) - mean**2
    return mean > 2.5 * math.sqrt(max(variance, 0))


def _difference(own: _Moments, other: _Moments, here: str, there: str) -> tuple[str, bool]:
    both = f"{own} {here}, and {other} {there}"
    if factor := _factor(own, other):
        return f"{_times(factor)}, as with other units: {both}; check its unit", True
    if _separation(own, other) > 5:
        return f"far apart: {both}; check its unit and its meaning", True
    return f"shifted: {both}", False
