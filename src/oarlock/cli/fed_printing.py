"""Format what `fed status` found, for the terminal."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from oarlock.federation.metrics import format_metrics
from oarlock.federation.report import baselines, oversight, results
from oarlock.federation.report.blocks import Block, Found, Table, Text, as_text
from oarlock.markup import printable

_MOST_ROWS, _MOST_REFUSALS, _MOST_FINDINGS = 50, 5, 5


def status_text(found: Found) -> str:
    """Alarms, progress, the silos, their metrics and privacy, and refusals."""
    hindrance, alarms = found["hindrance"], oversight.alarms(found)
    groups: list[Iterable[Block | None]] = [
        [f"ALARM  {each}" for each in alarms],
        [
            f"Run {found['run']}" if found.get("run") else None,
            results.progress(found),
            results.ending(found),
            hindrance and hindrance[0].upper() + hindrance[1:],
            *results.best_round(found),
            *results.kept(found),
        ],
        [_silos(found)],
        [*_remarks(found), *oversight.certificates(found)],
        *results.validations(found),
        [*baselines.verdict(found), *baselines.comparisons(found)[:1]],
        [*oversight.measures(found), *oversight.privacy(found)],
        _table(replace(oversight.refusals(found), title="Refusals, the latest first"), _MOST_REFUSALS),
        [results.runs(found) if len(found.get("runs", ())) > 1 else None],
        [
            *_latest(found),
            f"Traffic: {results.traffic(found)}" if found["lines"] else None,
            *oversight.findings(found)[: 1 + _MOST_FINDINGS],
            *oversight.audit(found),
            found["page"] and f"Status page: {found['page']}",
        ],
        # A long status scrolls its first lines out of sight.
        ["ALARM  See the first lines above." if alarms else None],
    ]
    paragraphs = ("\n".join(line for block in group for line in _lines(block)) for group in groups)
    return "\n\n".join(filter(None, paragraphs))


def _silos(found: Found) -> Table:
    members, hardware = oversight.members(found), oversight.hardware(found)
    rows = [[*member[:3], *machine[1:]] for member, machine in zip(members.rows, hardware.rows, strict=True)]
    return Table([*members.header[:3], *hardware.header[1:]], rows).without_empty_columns()


def _remarks(found: Found) -> list[str]:
    every = ((name, oversight.remarks(silo)) for name, silo in oversight.troubled_first(found))
    return [f"{name}: {said}" for name, said in every if said][:_MOST_ROWS]


def _latest(found: Found) -> Iterator[Block]:
    """The lines that the tables of validation do not have."""
    training, own, on_silos = (results.line_at(found, on) for on in (None, "coordinator", "silos"))
    if training and (shown := format_metrics(training)):
        names = results.metric_names(found, training.get("silos", {}).values())
        yield Text(f"Training, round {training['round']}: {shown}", results.covers(training, names))
    if own and on_silos and own["round"] != on_silos["round"]:
        yield f"Validation at the coordinator, round {own['round']}: {format_metrics(own)}"


def _lines(block: Block | None) -> Iterator[str]:
    if isinstance(block, Table):
        yield from _table(block, _MOST_ROWS)
    elif block:
        said = as_text(block)
        yield printable(said.text)
        if said.note:
            yield f"  {printable(said.note)}"


def _table(table: Table, most_rows: int) -> Iterator[str]:
    if not table.rows:
        return
    rows = [
        [printable(f"{cell.text} ({cell.note})" if cell.note else cell.text) for cell in map(as_text, row)]
        for row in (table.header, *table.rows[:most_rows])
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if table.title:
        yield printable(table.title)
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    if (rest := len(table.rows) - most_rows) > 0:
        yield f"and {rest:,} more; --json has all"
