"""Lay sentences and tables out as HTML, for both the page and the report."""

from collections.abc import Iterable
from importlib import resources

from oarlock import charts
from oarlock.federation.report import figures, oversight
from oarlock.federation.report.blocks import Block, Found, Row, Table, Text, as_text
from oarlock.markup import Content, Html, joined, tag

_LONG_CELL = 24


def style() -> str:
    return resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8") + charts.STYLE


def _text(name: str, cell: Text, *classes: str | None, scope: str | None = None) -> Html:
    if not (cell.note or cell.tone or scope or any(classes)):
        return tag(name, cell.text)
    named = " ".join(filter(None, (cell.tone, *classes))) or None
    return tag(name, cell.text, tag("small", cell.note) if cell.note else None, class_=named, scope=scope)


def _row(row: Row) -> Html:
    name, *cells = map(as_text, row)
    # A figure must not break across lines, and a sentence must.
    rest = [_text("td", cell, "long" * (max(len(cell.text), len(cell.note)) > _LONG_CELL)) for cell in cells]
    return tag("tr", _text("th", name, "long" * (len(name.text) > _LONG_CELL), scope="row"), rest)


def table(shown: Table, most_rows: int) -> Html:
    heads = [_text("th", Text(name), "long" * (len(name) > _LONG_CELL), scope="col") for name in shown.header]
    whole = tag("table", tag("thead", tag("tr", heads)), tag("tbody", map(_row, shown.rows[:most_rows])))
    rest = len(shown.rows) - most_rows
    return joined(
        [
            tag("h3", shown.title) if shown.title else None,
            tag("div", whole, class_="scrolls"),
            tag("small", f"And {rest:,} more rows: see oarlock fed status --json.") if rest > 0 else None,
        ]
    )


def blocks(every: Iterable[Block | None], most_rows: int) -> list[Html]:
    """A table without rows is left out."""
    shown = []
    for each in every:
        if isinstance(each, Html):
            shown.append(each)
        elif isinstance(each, Table):
            shown += [table(each, most_rows)] if each.rows else []
        elif each:
            shown.append(_text("p", as_text(each)))
    return shown


def section(name: str, heading: str, *content: list[Html]) -> Html | None:
    """None if there is nothing to show."""
    return tag("section", tag("h2", heading), content, id=name) if any(content) else None


def alarms(found: Found) -> Content:
    if not (said := oversight.alarms(found)):
        return None
    return tag("section", tag("h2", "Alarm"), (tag("p", each) for each in said), id="alarms", role="alert")


def validations(found: Found, most_rows: int) -> list[Html]:
    """The best round's table beside the last one's, where there is room."""
    tables = [tag("div", blocks(each, most_rows)) for each in figures.validations(found)]
    return [tag("div", tables, class_="beside")] if tables else []
