"""Look for a silo whose data stands out.

Silos differ honestly in their patients or customers, so the thresholds are wide: they are for slips in an export.
"""

import difflib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

from oarlock.errors import listing
from oarlock.federation.statistics.messages import Column, DataStatistics, Split
from oarlock.federation.statistics.pooling import (
    Held,
    at_least,
    columns_by_name,
    folded,
    pooled_column,
    values_in,
)

_FEWEST_VALUES, _MOST_PEERS, _MOST_OF_A_KIND = 10, 12, 6
_MORE_MISSING, _MANY_ZEROS = 0.25, 0.05


@dataclass(frozen=True)
class Finding:
    silo: str | None
    """None where the silos differ and no one of them is the odd one, as with two."""
    text: str
    """A clause about that silo, which does not repeat its name."""
    is_fault: bool
    """Whether it is likely a mistake that will harm the model, and not only worth knowing."""


def findings(of_silos: Mapping[str, DataStatistics]) -> list[Finding]:
    """Faults first."""
    found = [*_classes(of_silos), *_absent_columns(of_silos)]
    columns = columns_by_name(of_silos)
    if targets := {silo: (each, each.target) for silo, each in of_silos.items() if each.target}:
        columns.insert(0, targets)
    for check in (_kinds, _numbers, _categories, _missing):
        found += _shortened(each for held in columns for each in check(_name(held), held))
    return sorted(found, key=lambda each: not each.is_fault)


def _name(held: Mapping[str, Held]) -> str:
    return _quoted([next(iter(held.values()))[1].name])


def _quoted(names: Iterable[str]) -> str:
    return listing((repr(name if len(name) <= 40 else f"{name[:40]}...") for name in names), 6)


def _shortened(found: Iterable[Finding]) -> Iterator[Finding]:
    """Pixels in other units would give a finding for each."""
    groups = defaultdict(list)
    for each in found:
        groups[each.silo, each.is_fault].append(each)
    for (silo, is_fault), group in groups.items():
        yield from group[:_MOST_OF_A_KIND]
        if more := len(group[_MOST_OF_A_KIND:]):
            yield Finding(
                silo,
                f"{more:,} more {'columns differ' if more > 1 else 'column differs'} in such ways",
                is_fault,
            )


def _bare(name: str) -> str:
    """Without case, and without the spaces, dashes and underscores between words."""
    return re.sub(r"(?<=\w)[ _-]+(?=\w)", "", folded(name))


def _spellings(what: str, names: Mapping[str, list[str]], is_fault: bool, advice: str) -> Iterator[Finding]:
    """`names` has each silo's."""
    users: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for silo, own in names.items():
        for name in own:
            users[_bare(name)][name].append(silo)
    for ways in users.values():
        usual, *others = sorted(ways, key=lambda name: -len(ways[name]))
        # A silo that has both means two things by them.
        if not others or any(set(ways[name]) & set(ways[usual]) for name in others):
            continue
        if len(ways[others[0]]) == len(ways[usual]):
            each = " and ".join(f"{_quoted([name])} at {listing(silos)}" for name, silos in ways.items())
            yield Finding(None, f"the silos differ in spelling {what}: {each}; {advice}", is_fault)
            continue
        for name in others:
            for silo in ways[name]:
                text = f"it spells {what} {_quoted([name])}, and the others {_quoted([usual])}; {advice}"
                yield Finding(silo, text, is_fault)


def _held(split: Split | None) -> list[str]:
    return [name for name, count in split.classes.items() if count != 0] if split else []


def _classes(of_silos: Mapping[str, DataStatistics]) -> Iterator[Finding]:
    names = {
        silo: list(dict.fromkeys(_held(each.train) + _held(each.val))) for silo, each in of_silos.items()
    }
    names = {silo: own for silo, own in names.items() if own}
    yield from _shortened(_spellings("the class", names, True, "use one spelling"))
    if names and (numeric := [silo for silo, each in of_silos.items() if each.target]):
        text = f"the silos differ in their target: classes at {listing(names)}, and a number at {listing(numeric)}"
        yield Finding(None, f"{text}; for table, give each the same --set kind=", True)
    every = {_bare(name): name for own in names.values() for name in own}
    holders = defaultdict(set)
    for silo, own in names.items():
        for name in own:
            holders[_bare(name)].add(silo)
    for silo, own in names.items():
        statistics = of_silos[silo]
        first = statistics.train or statistics.val
        has = set(map(_bare, _held(first)))
        lacks = [name for key, name in every.items() if key not in has] if has else []
        only_here = [name for name in own if holders[_bare(name)] == {silo}] if len(names) > 1 else []
        # What all the others agree on is likely its own class under another name.
        agreed = [name for name in lacks if holders[_bare(name)] == set(names) - {silo}]
        near = {name: close[0] for name in only_here[:50] if (close := _near(name, agreed[:1000]))}
        if len(own) > 1 and only_here == own and len(agreed) == len(lacks) == len(own):
            near = dict(zip(own, agreed, strict=True))
        if near and (len(names) > 2 or silo == next(iter(names))):
            ours, theirs = _quoted(near), _quoted(near.values())
            if len(names) > 2:
                yield Finding(
                    silo, f"it has {ours} where the others have {theirs}; use one name for a class", True
                )
            else:
                text = (
                    f"the silos differ in their classes: {ours} at {silo}, and {theirs} at {list(names)[1]}"
                )
                yield Finding(None, f"{text}; use one name for a class", True)
        if lacks := [name for name in lacks if name not in near.values()]:
            among = " among the samples counted" if first and first.measured else ""
            yield Finding(
                silo,
                f"it has no {'training ' * bool(statistics.train)}samples of {_quoted(lacks)}{among}",
                False,
            )
        if len(names) > 2 and (extra := [name for name in only_here if name not in near]):
            yield Finding(silo, f"no other silo has the class {_quoted(extra)}", False)
        if len(scored := _held(statistics.val)) == 1 < len(every):
            yield Finding(
                silo, f"its validation set has only the class {_quoted(scored)}, so it has no AUC", False
            )


def _near(name: str, others: list[str]) -> list[str]:
    """A slip of the pen. Numbered names, such as stage1 and stage2, are alike and yet differ."""
    digits = re.findall(r"\d+", name)
    alike = {_bare(each): each for each in others if re.findall(r"\d+", each) == digits}
    return [alike[each] for each in difflib.get_close_matches(_bare(name), alike, n=1, cutoff=0.88)]


def _absent_columns(of_silos: Mapping[str, DataStatistics]) -> Iterator[Finding]:
    silos = [silo for silo, each in of_silos.items() if each.columns]
    lacks, extra = defaultdict(list), defaultdict(list)
    for held in columns_by_name(of_silos):
        column = pooled_column(list(held.values()))
        if column.kind in ("id", "date", "text", "empty"):
            continue
        for silo in silos:
            if 2 * len(held) >= len(silos) and silo not in held:
                lacks[silo].append(column.name)
            elif 2 * len(held) < len(silos) and silo in held:
                extra[silo].append(column.name)
    for silo, names in lacks.items():
        columns = f"the column{'s' * (len(names) > 1)} {_quoted(names)}"
        if len(silos) == 2:
            yield Finding(None, f"the silos differ in their columns: {silo} lacks {columns}", True)
        else:
            yield Finding(silo, f"it lacks {columns}, which other silos have", True)
    for silo, names in extra.items():
        yield Finding(
            silo, f"it has the column{'s' * (len(names) > 1)} {_quoted(names)}, which most silos lack", False
        )


def _kinds(name: str, held: Mapping[str, Held]) -> Iterator[Finding]:
    numbers = [silo for silo, (_, column) in held.items() if column.kind == "number"]
    words = [silo for silo, (_, column) in held.items() if column.kind in ("category", "date", "text")]
    advice = "write it alike everywhere"
    if numbers and len(numbers) == len(words):
        text = f"the silos differ in {name}: numbers at {listing(numbers)}, and words at {listing(words)}"
        yield Finding(None, f"{text}; {advice}", True)
    elif numbers and words:
        odd, here, there = (
            (words, "words", "numbers") if len(words) < len(numbers) else (numbers, "numbers", "words")
        )
        for silo in odd:
            yield Finding(silo, f"{name} holds {here} here, and {there} at the others; {advice}", True)


def _categories(name: str, held: Mapping[str, Held]) -> Iterator[Finding]:
    names = {silo: list(column.categories) for silo, (_, column) in held.items() if column.kind == "category"}
    # `table` reads a word alike in any case, but not a single letter.
    read = {silo: [folded(each) if len(each) > 1 else each for each in own] for silo, own in names.items()}
    if faults := list(_spellings(f"a category of {name}", read, True, "use one spelling")):
        yield from faults
        return
    yield from _spellings(f"a category of {name}", names, False, "table takes them as one")
    # A few categories of which all are known. Wards, towns and the like differ by nature, and are many or one.
    sets = {
        silo: frozenset(map(_bare, own))
        for silo, own in names.items()
        if 2 <= len(own) <= 5 and held[silo][1].unnamed in (0, "few")
    }
    odd = _odd_ones(list(sets), lambda a, b: not sets[a] & sets[b])
    if len(sets) == 2 and odd:
        each = ", and ".join(f"{_quoted(names[silo])} at {silo}" for silo in sets)
        yield Finding(None, f"the silos differ in the categories of {name}: {each}", False)
    elif 2 * len(odd) < len(sets):
        for silo in odd:
            usual = next(names[other] for other in sets if other not in odd)
            text = f"{name} has {_quoted(names[silo])} here, and {_quoted(usual)} at the others; use the same words"
            yield Finding(silo, text, True)


def _missing(name: str, held: Mapping[str, Held]) -> Iterator[Finding]:
    shares = {
        silo: min(
            1.0,
            (each.rows - 1 if column.count == "few" else at_least(column.missing, each.least)) / each.rows,
        )
        for silo, (each, column) in held.items()
        if isinstance(each.rows, int) and each.rows >= _FEWEST_VALUES and column.missing is not None
    }
    if len(shares) < 2:
        return
    usual = median_low(shares.values())
    for silo, share in shares.items():
        statistics, column = held[silo]
        # Twice the standard error of a share is at most this.
        if share - usual >= _MORE_MISSING + 1 / math.sqrt(at_least(statistics.rows, 0)):
            amount = "nearly all" if column.count == "few" else f"{share:.0%}"
            if len(shares) == 2:
                other = next(each for each in shares if each != silo)
                text = f"the silos differ in {name}: it is missing in {amount} of the samples at {silo}"
                yield Finding(None, f"{text}, and in about {usual:.0%} at {other}", False)
            else:
                text = (
                    f"{name} is missing in {amount} of its samples, against about {usual:.0%} at other silos"
                )
                yield Finding(silo, text, False)


class _Moments(NamedTuple):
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
    if column.mean is None or column.spread is None or (count := values_in(silo, column)) < _FEWEST_VALUES:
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


def _odd_ones(silos: list[str], differ: Callable[[str, str], bool]) -> list[str]:
    """Those that differ from most of the others."""
    peers = silos[:: max(1, len(silos) // _MOST_PEERS)]
    return [
        silo
        for silo in silos
        if 2 * sum(differ(silo, other) for other in peers if other != silo) > len(peers) - (silo in peers)
    ]


def _gap(a: _Moments, b: _Moments) -> float:
    """How far apart the means are, beyond chance, in units of the two spreads together. From 1, few values overlap."""
    chance = 2 * math.hypot(a.spread / math.sqrt(a.count), b.spread / math.sqrt(b.count))
    if not (a.spread and b.spread) or (a.is_coded and b.is_coded):
        return 0.0  # a women's hospital, or another mix of stages
    return (abs(a.mean - b.mean) - chance) / (a.spread + b.spread)


def _factor(a: _Moments, b: _Moments) -> float | None:
    """What `a` is of `b`, if a change of unit explains it: that multiplies the mean and the spread alike."""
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
    is_small = abs(of_means) > math.log(1.8) and mismatch < 0.25 + 1.5 * chance and _gap(a, b) > 1.2
    is_large = min(abs(of_means), abs(of_spreads)) > math.log(6) + chance and mismatch < 0.7 + 2 * chance
    return a.mean / b.mean if is_small or is_large else None


def _times(factor: float) -> str:
    rounded = float(f"{max(factor, 1 / factor):.2g}")
    return f"about {rounded:,g} times {'larger' if factor > 1 else 'smaller'}"


def _numbers(name: str, held: Mapping[str, Held]) -> Iterator[Finding]:
    moments = {silo: found for silo, each in held.items() if (found := _moments_of(*each))}
    never_zero = [
        each
        for each in moments.values()
        if each.zeros is not None
        and each.zeros < _MANY_ZEROS / 2
        and each.mean > 3 * each.spread > 0
        and not each.is_coded
    ]
    for silo, own in list(moments.items()):
        if (
            never_zero
            and own.zeros
            and own.zeros >= _MANY_ZEROS
            and own.zeros * own.count >= 3
            and _stand_apart(own)
        ):
            text = f"{name} is 0 in {own.zeros:.0%} of its samples, and elsewhere {never_zero[0]}"
            yield Finding(silo, f"{text}; if 0 stands for a missing value, leave those cells empty", True)
            del moments[silo]
    odd = _odd_ones(
        list(moments), lambda a, b: bool(_factor(moments[a], moments[b])) or _gap(moments[a], moments[b]) > 1
    )
    if odd and 2 * len(odd) >= len(moments):
        low, *_, high = sorted(moments, key=lambda silo: (abs(moments[silo].mean), moments[silo].spread))
        what, is_fault = _difference(moments[high], moments[low], f"at {high}", f"at {low}")
        yield Finding(None, f"the silos differ in {name}: it is {what}", is_fault)
        return
    rest = sorted((each for silo, each in moments.items() if silo not in odd), key=lambda each: each.mean)
    for silo in odd:
        what, is_fault = _difference(moments[silo], rest[len(rest) // 2], "here", "at another silo")
        yield Finding(silo, f"{name} is {what}", is_fault)


def _stand_apart(own: _Moments) -> bool:
    """Whether the zeros lie far below the other values, and are not just the lowest of them."""
    assert own.zeros
    if own.zeros == 1:
        return True
    mean = own.mean / (1 - own.zeros)
    variance = (own.spread**2 + own.mean**2) / (1 - own.zeros) - mean**2
    return mean > 2.5 * math.sqrt(max(variance, 0))


def _difference(own: _Moments, other: _Moments, here: str, there: str) -> tuple[str, bool]:
    figures = f"{own} {here}, and {other} {there}"
    if factor := _factor(own, other):
        return f"{_times(factor)}, as with other units: {figures}; check its unit", True
    if _gap(own, other) > 5:
        return f"far apart: {figures}; check its unit and its meaning", True
    return f"shifted: {figures}", False
