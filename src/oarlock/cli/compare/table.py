"""The table of a comparison: a column for each run, and sections of rows."""

import json
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from oarlock.cli.compare.runs import Run, metric_names
from oarlock.markup import printable

Rows = dict[str, list[str]]
VALIDATIONS = ("val", "silos' val")
_MISSING = "-"
_WIDE = 100_000


def sections(runs: Sequence[Run]) -> dict[str, Rows]:
    """Rows that no run has a value for are left out."""
    every = {
        "Settings that differ": _differences(runs),
        "Best validation": _best(runs),
        "Last validation": _last(runs, "val"),
        "Last validation on the silos": _last(runs, "silos' val"),
        "Last training line": _last(runs, "train"),
        "Speed and memory": _speed(runs),
    }
    filled = {
        title: {name: row for name, row in rows.items() if set(row) != {_MISSING}}
        for title, rows in every.items()
    }
    return {title: rows for title, rows in filled.items() if rows}


def _differences(runs: Sequence[Run]) -> Rows:
    names = dict.fromkeys(name for run in runs for name in run.settings)
    rows = {name: [_setting(run.settings.get(name)) for run in runs] for name in names}
    return {name: row for name, row in rows.items() if len(set(row)) > 1}


def _setting(value: Any) -> str:
    if value is None:
        return _MISSING
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _at(runs: Sequence[Run], split: str, steps: Sequence[int | None]) -> Rows:
    pairs = list(zip(runs, steps, strict=True))
    rows = {"at": [_MISSING if step is None else f"{run.unit} {step:,}" for run, step in pairs]}
    for name in metric_names(runs, split):
        values = [
            dict(run.curves.get((split, name), [])).get(-1 if step is None else step) for run, step in pairs
        ]
        rows[name] = [_MISSING if value is None else f"{value:.4g}" for value in values]
    return rows


def _best(runs: Sequence[Run]) -> Rows:
    steps = [run.best_step() for run in runs]
    rules = [_MISSING if step is None else run.best_metric for run, step in zip(runs, steps, strict=True)]
    return {"by": rules} | _at(runs, "val", steps)


def _last(runs: Sequence[Run], split: str) -> Rows:
    return _at(runs, split, [max(dict(run.curves.get((split, "loss"), [])), default=None) for run in runs])


def _speed(runs: Sequence[Run]) -> Rows:
    def row(name: str, summary: Callable[[list[float]], float], spelled: Callable[[float], str]) -> list[str]:
        series = [[value for value in run.values("train", name) if not math.isnan(value)] for run in runs]
        return [spelled(summary(values)) if values else _MISSING for values in series]

    def rate(value: float) -> str:
        return f"{value:,.{0 if value >= 100 else 2}f}"

    return {
        "samples/s, median": row("samples_per_second", statistics.median, rate),
        "tokens/s, median": row("tokens_per_second", statistics.median, rate),
        "MFU, median": row("mfu", statistics.median, "{:.0%}".format),
        "peak memory of a rank": row("peak_memory", max, lambda size: f"{size / 2**30:.2f} GiB"),
    }


def show(runs: Sequence[Run]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in ("", *(run.name for run in runs)):
        table.add_column(Text(printable(name)), overflow="fold")
    for title, rows in sections(runs).items():
        table.add_row(Text(title, style="bold"))
        for name, row in rows.items():
            table.add_row(*(Text(printable(cell)) for cell in (f"  {name}", *row)))
    (console if (console := Console()).is_terminal else Console(width=_WIDE)).print(table)
