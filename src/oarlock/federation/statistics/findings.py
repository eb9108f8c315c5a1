"""Look for a silo whose data stands out.

Silos differ honestly in their patients or customers, so the thresholds are wide: they catch mistakes in an export.
"""

import difflib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import median_low

from oarlock.errors import listing
from oarlock.federation.statistics.messages import DataStatistics, Split
from oarlock.federation.statistics.moments import FEWEST_VALUES, numeric_findings, outliers
from oarlock.federation.statistics.pooling import (
    Held,
    at_least,
    columns_by_name,
    folded,
    pooled_column,
)

_MOST_OF_A_KIND, _MORE_MISSING = 6, 0.25


@dataclass(frozen=True)
class Finding:
    silo: str | None
    """None where the silos differ and no one of them is the odd one, as with two."""
    text: str
    """A clause about that silo, which does not repeat its name."""
    is_fault: bool
    """Whether it is likely a mistake that will harm the model, and not only worth knowing."""


def findings(of_silos: Mapping[str, DataStatistics]) -> list[Finding]:
    """Compare the silos' statistics, and return what stands out, faults first."""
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
    """Keep a few findings for each silo, since pixels in other units would give one for each column."""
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
    """Find names that silos spell differently. `names` has each silo's."""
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
    keys = {silo: {_bare(name): name for name in own} for silo, own in names.items()}
    holders = Counter(key for own in keys.values() for key in own)
    every = {key: name for own in keys.values() for key, name in own.items()}
    renamed = {}
    for silo, own in keys.items():
        only_here = [name for key, name in own.items() if holders[key] == 1]
        # What all the others have is likely one of its own classes under another name.
        agreed = [name for key, name in every.items() if key not in own and holders[key] == len(keys) - 1]
        renamed[silo] = {name: close[0] for name in only_here[:50] if (close := _near(name, agreed[:1000]))}
        if 1 < len(own) == len(only_here) == len(agreed) == len(every) / 2:
            renamed[silo] = dict(zip(only_here, agreed, strict=True))
    yield from _renamed(renamed)
    every = {key: name for key, name in every.items() if not any(name in each for each in renamed.values())}
    for silo, own in keys.items():
        statistics = of_silos[silo]
        first = statistics.train or statistics.val
        has = set(map(_bare, [*_held(first), *renamed[silo].values()]))
        if has and (lacks := [name for key, name in every.items() if key not in has]):
            among = " among the samples counted" if first and first.measured else ""
            training = "training " * bool(statistics.train)
            yield Finding(silo, f"it has no {training}samples of {_quoted(lacks)}{among}", False)
        extra = [name for key, name in own.items() if holders[key] == 1 and key in every]
        if extra and len(keys) > 2 and len(every) - len(extra) == list(holders.values()).count(len(keys)) > 1:
            yield Finding(silo, f"no other silo has the class {_quoted(extra)}", False)
        if len(scored := _held(statistics.val)) == 1 < len(holders):
            text = f"its validation set has only the class {_quoted(scored)}, so it has no AUC"
            yield Finding(silo, text, False)


def _renamed(renamed: Mapping[str, Mapping[str, str]]) -> Iterator[Finding]:
    """Each silo's names, with what the others call those classes."""
    advice = "use one name for a class"
    for silo, names in renamed.items():
        ours, theirs = _quoted(names), _quoted(names.values())
        if names and len(renamed) > 2:
            yield Finding(silo, f"it has {ours} where the others have {theirs}; {advice}", True)
        elif names:
            other = next(each for each in renamed if each != silo)
            text = f"the silos differ in their classes: {ours} at {silo}, and {theirs} at {other}"
            yield Finding(None, f"{text}; {advice}", True)
            return


def _near(name: str, others: list[str]) -> list[str]:
    """The name among `others` of which `name` is likely a typo. Numbered ones, such as stage1 and stage2, differ."""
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
    odd = outliers(list(sets), lambda a, b: not sets[a] & sets[b])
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
        if isinstance(each.rows, int) and each.rows >= FEWEST_VALUES and column.missing is not None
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


def _numbers(name: str, held: Mapping[str, Held]) -> Iterator[Finding]:
    return (Finding(*each) for each in numeric_findings(name, held))
