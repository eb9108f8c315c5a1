"""Lay sentences and tables out as HTML, for both the page and the report."""

from collections.abc import Iterable
from importlib import resources

from oarlock import charts
from oarlock.federation.report import oversight, results
from oarlock.federation.report.blocks import Block, Found, Table, Text, as_text
from oarlock.markup import Content, Html, joined, tag

_LONG_CELL = 24


def style() -> str:
    return resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8") + charts.STYLE


def _is_long(cell: Text) -> bool:
    return max(len(cell.text), len(cell.note)) > _LONG_CELL


def _text(name: str, cell: Text, **attributes: str | None) -> Html:
    # A number must not break across lines, and a sentence must.
    classes = " ".join(filter(None, (cell.tone, "long" * (name != "p" and _is_long(cell)))))
    note = [" ", tag("small", cell.note)] if cell.note else None
    return tag(name, cell.text, note, class_=classes or None, **attributes)


def table(shown: Table, most_rows: int) -> Html:
    rows = [[as_text(cell) for cell in row] for row in shown.rows[:most_rows]]
    # On a narrow screen, a table of sentences becomes a list, in which each cell needs its label.
    is_prose = any(_is_long(cell) for row in rows for cell in row[1:])
    labels = [each if is_prose else None for each in shown.header[1:]]
    body = [
        tag(
            "tr",
            _text("th", name, scope="row"),
            (_text("td", cell, data_label=label) for cell, label in zip(cells, labels, strict=True)),
        )
        for name, *cells in rows
    ]
    heads = tag("tr", (_text("th", Text(name), scope="col") for name in shown.header))
    whole = tag("table", tag("thead", heads), tag("tbody", body), class_="prose" if is_prose else None)
    rest = len(shown.rows) - most_rows
    return joined(
        [
            tag("h3", shown.title) if shown.title else None,
            tag("div", whole, class_="scrolls"),
            tag("small", f"And {rest:,} more rows: see oarlock fed status --json.") if rest > 0 else None,
        ]
    )


def blocks(every: Iterable[Block | None], most_rows: int) -> list[Html]:
    """Render blocks as HTML, leaving out tables without rows."""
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
    """A section under its heading, or None if there is nothing to show."""
    return tag("section", tag("h2", heading), content, id=name) if any(content) else None


def alarms(found: Found) -> Content:
    if not (said := oversight.alarms(found)):
        return None
    return tag("section", tag("h2", "Alarm"), (tag("p", each) for each in said), id="alarms", role="alert")


def validations(found: Found, most_rows: int) -> list[Html]:
    """The best round's table beside the last one's, where there is room."""
    tables = [tag("div", blocks(each, most_rows)) for each in results.validations(found)]
    return [tag("div", tables, class_="beside")] if tables else []
