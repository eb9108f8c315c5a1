"""A run's progress and its metrics by silo. Each pooled metric comes with the silos that it covers."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from oarlock.errors import listing
from oarlock.federation.best import metric_of
from oarlock.federation.coordinator.store import home_of
from oarlock.federation.metrics import EPSILONS, NOT_METRICS
from oarlock.federation.report.blocks import (
    MISSING,
    Block,
    Found,
    Row,
    Table,
    Text,
    count,
    is_number,
    metric_text,
    number,
    sentence,
    size,
)
from oarlock.federation.stored import JsonLine

MOST_NAMES = 8
_NOT_OF_THE_TASK = NOT_METRICS | {*EPSILONS}


def title(found: Found) -> str:
    name = home_of(Path(found["folder"]))[0].resolve().name
    return f"{name}, run {found['run']}" if found["run"] else name


def progress(found: Found) -> str:
    rounds = f": {found['algorithm']}, {found['rounds_done']} of {found['rounds']} rounds"
    return str(found["state"].capitalize() + (rounds if found["rounds"] else ""))


def ending(found: Found) -> str | None:
    return sentence(f"The run ended because {found['ending']}") if found.get("ending") else None


def lines_on(found: Found, on: str | None) -> list[JsonLine]:
    """Validation on "silos" or at the "coordinator", or for None training."""
    return [line for line in found["lines"] if line.get("on") == on and "round" in line]


def line_at(found: Found, on: str | None, round_number: int | None = None) -> JsonLine | None:
    """The line of a round, by default of the last that has one."""
    return next((each for each in lines_on(found, on)[::-1] if round_number in (None, each["round"])), None)


def criterion(found: Found) -> tuple[str, str]:
    """The metric that the run is judged by, and "max" or "min"."""
    if best := found.get("best"):
        return best["metric"], best["direction"]
    rule = found["settings"].get("best_metric") or "loss:min"
    return metric_of(rule), rule.rpartition(":")[2]


def metric_names(found: Found, lines: Iterable[dict[str, Any]]) -> list[str]:
    """The task's metrics in these lines, the one that the run is judged by first."""
    names = dict.fromkeys(
        name
        for line in lines
        for name, value in line.items()
        if name not in _NOT_OF_THE_TASK and (value is None or isinstance(value, int | float))
    )
    first = criterion(found)[0]
    return sorted(names, key=lambda name: name != first)


def covers(line: JsonLine, names: Iterable[str]) -> str:
    """Say which silos a line's pooled values of these metrics cover."""
    samples = f" ({count(line['samples'], 'sample')})" if line.get("samples") else ""
    if line.get("on") == "coordinator":
        return f"On the coordinator's own data{samples}."
    silos = line.get("silos", {})
    said = [f"Pooled over {listing(silos, MOST_NAMES) or 'no silo'}{samples}."]
    if line.get("absent"):
        said.append(f"No metrics from {listing(line['absent'], MOST_NAMES)}.")
    for name in names:
        if left_out := line.get("without", {}).get(name):
            said.append(
                f"The pooled {name} is without {listing(left_out, MOST_NAMES)}, where it was not finite."
            )
        if silent := [
            silo for silo, each in silos.items() if name not in each and silo not in (left_out or ())
        ]:
            said.append(f"No {name} from {listing(silent, MOST_NAMES)}.")
        if name in line.get("averaged", ()):
            said.append(f"The pooled {name} is only the mean of the silos' values.")
    return " ".join(said)


def best_round(found: Found) -> list[Block]:
    if not (best := found.get("best")):
        return []
    line = line_at(found, best["on"], best["round"])
    return [
        Text(
            f"Best round{' so far' * (found['state'] != 'finished')}: {best['round']}, "
            f"with {best['metric']} {number(best['value'])}.",
            covers(line, [best["metric"]]) if line else f"Scored by the {best['on']}.",
            "strong",
        )
    ]


def kept(found: Found) -> list[Block]:
    rounds = found.get("kept")
    return [Text(f"Rounds kept on disk: {listing(rounds, 20)}.", tone="faint")] if rounds else []


def by_silo(found: Found, round_number: int, heading: str) -> list[Block]:
    """The validation of one round: pooled, at the coordinator, and at each silo."""
    pooled, own = (line_at(found, on, round_number) or {} for on in ("silos", "coordinator"))
    silos = pooled.get("silos", {})
    names = metric_names(found, [*silos.values(), own])

    def row(name: str | Text, metrics: dict[str, Any]) -> Row:
        cells = [
            metric_text(metrics, each) if is_number(metrics.get(each, 0)) else Text(number(None), tone="bad")
            for each in names
        ]
        return [name, f"{metrics['samples']:,.0f}" if "samples" in metrics else MISSING, *cells]

    rows = [row(Text("(pooled)", tone="strong"), pooled)] if pooled else []
    if own:
        rows.append(row(Text("(coordinator)", tone="strong"), own))
    rows += [row(name, each) for name, each in silos.items()]
    rows += [row(Text(name, "no metrics", "bad"), {}) for name in pooled.get("absent", ())]
    if not rows:
        return []
    table = Table(["silo", "samples", *names], rows, heading)
    reported = metric_names(found, silos.values())
    return [table, Text(covers(pooled, reported), tone="faint")] if pooled else [table]


def validations(found: Found) -> list[list[Block]]:
    """The tables of the best round and of the last. If that is one round, there is one table."""
    # The coordinator scores a model before the silos do, whose metrics would otherwise vanish for that while.
    latest = line_at(found, "silos") or line_at(found, "coordinator")
    headings = {latest["round"]: "the last"} if latest else {}
    if best := found.get("best"):
        is_last = best["round"] in headings
        headings = (
            {best["round"]: "the best and the last"} if is_last else {best["round"]: "the best"} | headings
        )
    tables = (by_silo(found, at, f"Validation of round {at}, {which}") for at, which in headings.items())
    return [each for each in tables if each]


def traffic(found: Found) -> str:
    down, up = (sum(line.get(way, 0) for line in lines_on(found, None)) for way in ("bytes_down", "bytes_up"))
    return f"{size(down)} to the silos, {size(up)} from them"


def traffic_by_silo(found: Found) -> Table:
    totals: dict[str, list[int]] = {}
    for line in lines_on(found, None):
        for name, silo in line.get("silos", {}).items():
            rounds, down, up = totals.get(name, (0, 0, 0))
            totals[name] = [rounds + 1, down + silo.get("bytes_down", 0), up + silo.get("bytes_up", 0)]
    rows = [[name, f"{rounds:,}", size(down), size(up)] for name, (rounds, down, up) in totals.items()]
    return Table(["silo", "rounds counted", "received", "sent"], rows)


def run_name(run: dict[str, Any]) -> str:
    return str(run["name"] or "(unnamed)")


def runs(found: Found) -> Table:
    """The federation's runs, side by side."""

    def best(run: dict[str, Any]) -> Text:
        if not (at := run.get("best")):
            return Text(MISSING)
        where = "pooled over that round's silos" if at["on"] == "silos" else "at the coordinator"
        return Text(f"{at['metric']} {number(at['value'])} in round {at['round']}", run.get("covers", where))

    rows: list[Row] = [
        [
            Text(run_name(run), "this run", "strong") if run["name"] == found.get("run") else run_name(run),
            run["algorithm"] or MISSING,
            f"{run['rounds_done']} of {run['rounds']}",
            best(run),
            ", ".join(run.get("measures", ())) or MISSING,
            Text(run["state"], run.get("ending") or ""),
        ]
        for run in found.get("runs", ())
    ]
    return Table(["run", "algorithm", "rounds", "best", "protection", "state"], rows).without_empty_columns()
