"""A comparison as one HTML file, with no scripts and nothing to fetch."""

import math
from collections.abc import Sequence

from oarlock import charts
from oarlock.cli.compare import table
from oarlock.cli.compare.runs import Run, metric_names
from oarlock.markup import Html, joined, tag

_DASHES = (None, "6 5", "1 4")
_STYLE = """
body { font: 15px system-ui, sans-serif; margin: 2em; color: #222; background: #fff }
table { border-collapse: collapse }
th, td { padding: .2em 1.5em .2em 0; text-align: left; vertical-align: top; overflow-wrap: anywhere }
thead th { border-bottom: 1px solid #999 }
th[colspan] { padding-top: 1em }
figure { display: inline-block; width: min(470px, 100%); margin: 2em 1em 0 0 }
figcaption { font-weight: bold }
"""


def html(runs: Sequence[Run]) -> str:
    heads = [tag("th", _pen(place).sample(), run.name) for place, run in enumerate(runs)]
    body = []
    for title, rows in table.sections(runs).items():
        body.append(tag("tr", tag("th", title, colspan=len(runs) + 1)))
        body += [tag("tr", (tag("td", cell) for cell in (name, *row))) for name, row in rows.items()]
    curves = [(split, name) for split in (*table.VALIDATIONS, "train") for name in metric_names(runs, split)]
    return joined(
        [
            tag("title", "Comparison of runs"),
            tag("style", Html(_STYLE + charts.STYLE)),
            tag("h1", "Comparison of runs"),
            tag("table", tag("thead", tag("tr", tag("th"), heads)), body),
            (_figure(runs, split, name) for split, name in (*curves, ("train", "samples_per_second"))),
        ]
    )


def _pen(place: int) -> charts.Pen:
    lap, colour = divmod(place, len(charts.COLOURS))
    return charts.Pen(charts.COLOURS[colour], dashes=_DASHES[lap % len(_DASHES)])


def _figure(runs: Sequence[Run], split: str, name: str) -> Html | None:
    curves = [
        charts.Curve(
            run.name,
            [each for each in run.curves.get((split, name), []) if math.isfinite(each[1])],
            _pen(place),
        )
        for place, run in enumerate(runs)
    ]
    if not any(curve.points for curve in curves):
        return None
    caption = f"{split} {name}, by {' or '.join(dict.fromkeys(run.unit for run in runs))}"
    return tag("figure", tag("figcaption", caption), charts.chart(curves, caption))
