"""`oarlock fed report`: a run as one HTML file for a steering committee. It has no script, and loads nothing."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from oarlock import markup
from oarlock.errors import BadInput, listing
from oarlock.federation.coordinator.status import status
from oarlock.federation.pki.roster import StrPath
from oarlock.federation.report import baselines, oversight, results, sections
from oarlock.federation.report.blocks import Block, Found, Table, Text, moment
from oarlock.federation.report.curves import curves
from oarlock.markup import Html, joined, tag
from oarlock.version import __version__

_MOST_ROWS = 500
_COLUMNS_ON_PAPER = 6


def report(folder: StrPath, /, run: str | None = None, output: StrPath | None = None) -> Path:
    """Write the report of a run, by default the latest and into its folder, and return the file's path."""
    path = Path(folder).expanduser()
    found = status(path, run)
    if not results.lines_on(found, None):
        which = f"the run {found['run']} in {path}" if found.get("run") else str(path)
        others = [each["name"] for each in found["runs"] if each["name"] and each["rounds_done"]]
        advice = f", or give --run {others[-1]}" if others else ""
        raise BadInput(f"{which} has closed no round, so there is nothing to report; wait for one{advice}")
    found["runs"] = [_in_detail(path, found, each) for each in found["runs"]] if run is None else []
    target = Path(found["folder"], "report.html") if output is None else Path(output).expanduser()
    markup.save(target, html(found, results.title(found)), "oarlock fed report")
    return target


def _in_detail(folder: Path, shown: Found, run: dict[str, Any]) -> dict[str, Any]:
    """A run's summary, with what tells whether it can be compared with the others."""
    found = shown if run["name"] == shown["run"] else status(folder, run["name"] or "")
    detail = {"measures": found["measures"]}
    if (best := found["best"]) and (line := results.line_at(found, best["on"], best["round"])):
        detail["covers"] = results.covers(line, [best["metric"]])
    return run | detail


def _narrow(table: Table) -> Iterator[Table]:
    """Paper cannot scroll, so a wide table is cut into several, each with the first column."""
    for start in range(1, max(2, len(table.header)), _COLUMNS_ON_PAPER):
        end = start + _COLUMNS_ON_PAPER
        rows = [[row[0], *row[start:end]] for row in table.rows]
        yield Table([table.header[0], *table.header[start:end]], rows, table.title if start == 1 else "")


def _shown(*blocks: Block | None) -> list[Html]:
    cut = (part for each in blocks for part in (_narrow(each) if isinstance(each, Table) else [each]))
    return sections.blocks(cut, _MOST_ROWS)


def _explained(explanation: str, *blocks: Block | None) -> list[Html]:
    """The blocks under their explanation, or nothing if they are empty."""
    return _shown(Text(explanation, tone="faint")) + shown if (shown := _shown(*blocks)) else []


def _worth(found: Found) -> list[Html]:
    if not found.get("baselines"):
        return _shown(
            "This run cannot tell, as no site has trained a model alone to compare with. "
            "A run with --baselines does that."
        )
    if not (tables := baselines.comparisons(found)):
        return _shown("This run cannot tell, as no site has reported its score of the federated model.")
    return _shown(
        *baselines.verdict(found),
        Text("The data check found a fault, which may affect these scores: see below.", tone="bad")
        if any(each["is_fault"] for each in (found["check"] or {}).get("findings", ()))
        else None,
        "Each site also trained a model alone, on nothing but its own data. That model and the federated one "
        "were both scored on the site's validation samples.",
        *tables,
        *baselines.caveats(found),
        *baselines.pooled_training(found),
        *baselines.other_metrics(found),
        *baselines.cross_site(found),
    )


def _privacy(found: Found) -> list[Html]:
    spent, explained = [entry for _, entry in oversight.accounts(found)], []
    if found.get("settings", {}).get("secure_aggregation"):
        explained.append(
            "Secure aggregation masks each silo's update, so the coordinator learns only their sum."
        )
    if spent:
        explained.append(
            "Epsilon bounds how much the models can reveal about one sample, or about one whole silo: lower is more "
            "private, and it grows with every round and run on the same data. Delta is the small chance that the "
            "bound fails. The budget is the epsilon at which training stops. The bound does not cover the metrics "
            "that silos report, such as those in this document, and is weaker for a person with several samples."
        )
    if any(entry["noise_at"] == "coordinator" for entry in spent):
        explained.append(
            "Noise that the coordinator adds gives no protection against the coordinator itself."
        )
    notes = [Text(each, tone="faint") for each in explained]
    return _shown(*oversight.measures(found), *oversight.privacy(found), *notes)


def _incidents(found: Found) -> list[Html]:
    missed: dict[str, list[int]] = {}
    for line in results.lines_on(found, None):
        for silo in line.get("absent", ()):
            missed.setdefault(silo, []).append(line["round"])
    absences = [[silo, listing(rounds, 12)] for silo, rounds in missed.items()]
    noted = [
        [name, silo["state"], oversight.remarks(silo)]
        for name, silo in found["silos"].items()
        if silo.get("note") or silo.get("task_differences")
    ]
    return _shown(
        Text("See the alarm at the top of this report.", tone="bad") if oversight.alarms(found) else None,
        *oversight.certificates(found),
        replace(oversight.refusals(found), title="Refusals"),
        Table(["silo", "rounds"], absences, "Rounds that closed without a silo's update"),
        Table(["silo", "state", "notes"], noted, "Notes on silos"),
    ) or _shown("No alarm, refusal or missed round is on record.")


def html(found: Found, title: str) -> Html:
    header = _shown(
        " ".join(filter(None, (f"{results.progress(found)}.", results.ending(found)))),
        "This is a simulation: all silos ran on one machine." if found.get("simulated") else None,
        Text(
            "Each site, or silo, keeps its data. In each round it trains the shared model on that data, and a "
            f"coordinator combines the results. Written on {moment(time.time())} by Oarlock {__version__}.",
            tone="faint",
        ),
    )
    by_round = [block for table in results.validations(found) for block in table]
    check = _explained(
        "Before training, each silo described its data in counts and averages, so that differences would show.",
        *oversight.findings(found),
        *oversight.check_tables(found),
    )
    runs = _explained(
        "Best scores are comparable only if they are of the same metric and cover the same samples.",
        results.runs(found) if len(found.get("runs", ())) > 1 else None,
    )
    audit = _shown(*oversight.audit(found))
    if found["audit"]["head"]:
        chain = (
            "Each entry of the coordinator's log holds a hash of all before it. Keep the head, which is the last "
            "hash: with it, any later change to these entries can be detected."
        )
        audit = _explained(chain, *audit)
    traffic = _shown(
        f"In all, {results.traffic(found)}. This counts models and updates; the table has only the rounds in "
        "which a silo's update counted.",
        results.traffic_by_silo(found),
    )
    body = [
        tag("header", tag("h1", f"Federated study: {title}"), header),
        sections.alarms(found),
        sections.section("worth", "Was it worth it?", _worth(found)),
        sections.section("curves", "How the model learned", curves(found)),
        sections.section(
            "sites", "The best round, and metrics by site", _shown(*results.best_round(found), *by_round)
        ),
        sections.section("runs", "All runs", runs),
        sections.section("privacy", "Privacy", _privacy(found)),
        sections.section(
            "check", "Data check", check or _shown("None is on record; oarlock fed check makes one.")
        ),
        sections.section("settings", "Settings", _shown(*oversight.settings(found))),
        sections.section("traffic", "Bytes sent", traffic),
        sections.section("incidents", "Incidents", _incidents(found)),
        sections.section("audit", "Audit log", audit),
    ]
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    return joined(
        [
            tag("meta", http_equiv="Content-Security-Policy", content=policy),
            tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
            tag("title", f"Federated study: {title}"),
            tag("style", Html(sections.style())),
            tag("main", body, class_="report", lang="en"),
        ]
    )
