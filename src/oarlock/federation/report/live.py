"""The HTML of the status page. Each child of its `main` has an id, by which page.js replaces those that change."""

from dataclasses import replace
from urllib.parse import urlencode

from oarlock.errors import listing
from oarlock.federation.report import baselines, oversight, results, sections
from oarlock.federation.report.blocks import Block, Found, Text, count, size
from oarlock.federation.report.curves import curves
from oarlock.federation.stored import JsonLine
from oarlock.markup import Html, joined, tag

DETAILED_ROUNDS = 12
_MOST_ROWS, _MOST_BARS = 100, 40
_PHASES = {"receive": "receive and score", "train": "train", "send": "send", "wait": "wait"}


def _shown(*blocks: Block | None) -> list[Html]:
    return sections.blocks(blocks, _MOST_ROWS)


def _fold(name: str, summary: str, content: list[Html]) -> list[Html]:
    return [tag("details", tag("summary", summary), content, id=name)] if content else []


def _header(found: Found, title: str) -> Html:
    links = [
        tag(
            "a",
            results.run_name(run),
            href=f"?{urlencode({'run': run['name'] or ''}, errors='replace')}",
            aria_current="page" if run["name"] == found.get("run") else None,
        )
        for run in found.get("runs", ())
    ]
    return tag(
        "header",
        tag("h1", f"Federation {title}"),
        tag("nav", "Runs:", links) if len(links) > 1 else None,
        _shown(" ".join(filter(None, (f"{results.progress(found)}.", results.ending(found))))),
        tag("progress", value=found["rounds_done"], max=max(1, found["rounds"]), aria_label="Rounds done"),
        _shown(
            found["hindrance"] and Text(found["hindrance"][0].upper() + found["hindrance"][1:], tone="bad"),
            *oversight.trouble(found),
            *oversight.certificates(found),
        ),
        id="header",
    )


def _bar(seconds: dict[str, float]) -> Html:
    parts, start, total = [], 0.0, sum(seconds.values()) or 1
    for phase, took in seconds.items():
        where = {"x": f"{start / total:.1%}", "width": f"{took / total:.1%}"}
        parts.append(tag("rect", tag("title", f"{phase}: {took} s"), **where, height="100%", class_=phase))
        start += took
    return tag("svg", parts, class_="bar")


def _timeline(line: JsonLine) -> Html:
    said = f" {line['seconds']:.1f} s, {size(line['bytes_down'])} out, {size(line['bytes_up'])} in"
    if line["absent"]:
        said += f"; without {listing(line['absent'], results.MOST_NAMES)}"
    silos = [(name, silo["seconds"]) for name, silo in line["silos"].items() if "seconds" in silo]
    if len(silos) > _MOST_BARS:
        said += f"; the slowest {_MOST_BARS} of {count(len(silos), 'silo')}"
        silos = sorted(silos, key=lambda each: each[1]["wait"])[:_MOST_BARS]
    bars = [(tag("small", name, title=name), _bar(seconds)) for name, seconds in silos]
    return tag("div", tag("p", tag("b", f"Round {line['round']}"), said), bars, class_="round")


def _timings(found: Found) -> list[Html]:
    if not (closed := results.lines_on(found, None)):
        return []
    legend = tag(
        "ul", (tag("li", words, class_=phase) for phase, words in _PHASES.items()), class_="legend phases"
    )
    rounds = [_timeline(line) for line in closed[::-1][:DETAILED_ROUNDS]]
    return [*_shown(f"In all, {results.traffic(found)}."), legend, *rounds]


def _worth(found: Found) -> list[Html]:
    if not (tables := baselines.comparisons(found)):
        return []
    more = _shown(
        *tables[1:],
        *baselines.other_metrics(found),
        *baselines.cross_site(found),
    )
    shown = _shown(
        *baselines.verdict(found), tables[0], *baselines.caveats(found), *baselines.pooled_training(found)
    )
    return shown + _fold("more-baselines", "More comparisons", more)


def html(found: Found, title: str) -> Html:
    metrics_by_site = (
        _shown(*results.best_round(found)),
        sections.validations(found, _MOST_ROWS)
        or _shown("No model has been scored yet." if found["lines"] else "No round has closed yet."),
        _shown(*results.kept(found)),
    )
    hardware = oversight.hardware(found).without_empty_columns()
    check = _shown(*oversight.findings(found)[: _MOST_ROWS + 1])
    folds = (
        _fold("timings", "Timings and bytes", _timings(found)),
        _fold("hardware", "Hardware", _shown(hardware if len(hardware.header) > 1 else None)),
        _fold("settings", "Settings", _shown(*oversight.settings(found))),
        _fold("audit", "Audit log", _shown(*oversight.audit(found))),
    )
    body = [
        sections.alarms(found),
        _header(found, title),
        sections.section("sites", "Metrics by site", *metrics_by_site),
        sections.section("worth", "Alone against federated", _worth(found)),
        sections.section("curves", "Curves", curves(found)),
        sections.section("privacy", "Privacy", _shown(*oversight.measures(found), *oversight.privacy(found))),
        sections.section(
            "silos",
            "Silos",
            _shown(
                oversight.members(found).without_empty_columns(),
                replace(oversight.refusals(found), title="Refusals"),
            ),
        ),
        sections.section(
            "check",
            "Data check",
            check,
            _fold("data", "Side by side", _shown(*oversight.check_tables(found))),
        ),
        sections.section(
            "runs", "All runs", _shown(results.runs(found) if len(found.get("runs", ())) > 1 else None)
        ),
        sections.section("details", "Details", *folds),
    ]
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{'ALARM: ' * bool(oversight.alarms(found))}Federation {title}"),
        tag("link", rel="icon", href="data:,"),
        tag("link", rel="stylesheet", href="page.css"),
        tag("script", src="page.js", defer=""),
    ]
    page = tag("body", tag("p", id="offline", role="status"), tag("main", body))
    return joined([Html("<!doctype html>\n"), tag("html", tag("head", head), page, lang="en")])
