"""Sentences and tables of plain text, for a terminal or a page to lay out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from rich.filesize import decimal

Found = dict[str, Any]
"""What `status` returns."""
Tone = Literal["good", "bad", "faint", "strong"]
MISSING = "-"


@dataclass(frozen=True)
class Text:
    """A sentence or a cell, with a note in small print."""

    text: str
    note: str = ""
    tone: Tone | None = None


Row = Sequence[str | Text]


@dataclass(frozen=True)
class Table:
    """The first cell of a row names it."""

    header: Sequence[str]
    rows: Sequence[Row]
    title: str = ""

    def without_empty_columns(self) -> "Table":
        kept = [
            place
            for place in range(len(self.header))
            if place == 0 or any(as_text(row[place]).text != MISSING for row in self.rows)
        ]
        rows = [[row[place] for place in kept] for row in self.rows]
        return Table([self.header[place] for place in kept], rows, self.title)


Block = str | Text | Table


def as_text(cell: str | Text) -> Text:
    return cell if isinstance(cell, Text) else Text(cell)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def number(value: float | None) -> str:
    return f"{value:.4g}" if is_number(value) else "not finite"


def metric_text(metrics: dict[str, Any] | None, name: str) -> str:
    return number(metrics[name]) if metrics and name in metrics else MISSING


def count(amount: float, noun: str) -> str:
    return f"{amount:,.0f} {noun}{'s' * (amount != 1)}"


def size(amount: float) -> str:
    return decimal(round(amount))


def moment(when: str | float) -> str:
    """An ISO or a Unix time, to the minute."""
    try:
        parsed = datetime.fromisoformat(when) if isinstance(when, str) else datetime.fromtimestamp(when, UTC)
    except (ValueError, OverflowError, OSError):
        return str(when)
    return f"{parsed.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def sentence(phrase: str) -> str:
    return phrase if phrase.endswith(".") else f"{phrase}."
