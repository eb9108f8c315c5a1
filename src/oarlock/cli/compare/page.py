"""A comparison as one HTML file, with no scripts and nothing to fetch."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from oarlock.cli.compare import table
from oarlock.cli.compare.runs import Point, Run, figures

SIGNATURE = '<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="oarlock compare">\n'
# Okabe and Ito's colours, which the colour-blind can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_DASHES = ("none", "6 3", "2 3")
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 440, 10, 230
_MOST_POINTS = 1000
_STYLE = """
body { font: 15px system-ui, sans-serif; margin: 2em; color: #222; background: #fff }
table { border-collapse: collapse }
th, td { padding: .2em 1.5em .2em 0; text-align: left; vertical-align: top; overflow-wrap: anywhere }
thead th { border-bottom: 1px solid #999 }
th[colspan] { padding-top: 1em }
figure { display: inline-block; margin: 2em 1em 0 0 }
figcaption { font-weight: bold }
text { font-size: 12px; fill: #555 }
"""


def html(runs: Sequence[Run]) -> str:
    heads = "".join(
        f'<th><svg width="28" height="10"><path d="M0 5h24" {_pen(place)}/></svg>{_text(run.name)}</th>'
        for place, run in enumerate(runs)
    )
    body = []
    for title, rows in table.sections(runs).items():
        body.append(f'<tr><th colspan="{len(runs) + 1}">{_text(title)}</th></tr>')
        for name, row in rows.items():
            body.append("<tr>" + "".join(f"<td>{_text(cell)}</td>" for cell in (name, *row)) + "</tr>")
    curves = [(split, name) for split in (*table.VALIDATIONS, "train") for name in figures(runs, split)]
    charts = [_chart(runs, split, name) for split, name in (*curves, ("train", "samples_per_second"))]
    lines = [f"<title>Comparison of runs</title><style>{_STYLE}</style><h1>Comparison of runs</h1>"]
    lines += [f"<table><thead><tr><th></th>{heads}</tr></thead>", *body, "</table>", *charts]
    return SIGNATURE + "\n".join(lines) + "\n"


def _text(text: str) -> str:
    return escape(table.printable(text))


def _pen(place: int) -> str:
    colour, dashes = _COLOURS[place % len(_COLOURS)], _DASHES[place // len(_COLOURS) % len(_DASHES)]
    return (
        f'fill="none" stroke="{colour}" stroke-width="2" stroke-linecap="round" stroke-dasharray="{dashes}"'
    )


def _thinned(points: Sequence[Point]) -> Iterator[Point]:
    """The lowest and the highest point of each stretch, so that a spike stays in sight."""
    length = math.ceil(2 * len(points) / _MOST_POINTS)
    for start in range(0, len(points), length or 1):
        stretch = points[start : start + length]
        yield from sorted({pick(stretch, key=lambda point: point[1]) for pick in (min, max)})


def _chart(runs: Sequence[Run], split: str, name: str) -> str:
    curves = [[each for each in run.curves.get((split, name), []) if not math.isnan(each[1])] for run in runs]
    if not (values := [value for curve in curves for _, value in curve]):
        return ""
    low, high, last = min(values), max(values), max(curve[-1][0] for curve in curves if curve) or 1
    if low == high:
        low, high = low - (abs(low) or 1) / 10, high + (abs(low) or 1) / 10
    shapes = []
    for quarter in range(5):
        x, y = _LEFT + (_RIGHT - _LEFT) * quarter / 4, _BOTTOM - (_BOTTOM - _TOP) * quarter / 4
        label = f"{low + (high - low) * quarter / 4:.4g}"
        shapes.append(f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#ddd"/>')
        shapes.append(f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{label}</text>')
        if last * quarter % 4 == 0 or last > 100:
            shapes.append(
                f'<text x="{x}" y="{_BOTTOM + 16}" text-anchor="middle">{last * quarter // 4:,}</text>'
            )
    for place, (run, curve) in enumerate(zip(runs, curves, strict=True)):
        shares = [(step / last, (value - low) / (high - low)) for step, value in _thinned(curve)]
        corners = [
            f"{_LEFT + (_RIGHT - _LEFT) * x:.1f},{_BOTTOM - (_BOTTOM - _TOP) * y:.1f}" for x, y in shares
        ]
        if corners:
            # The tail makes a single point visible.
            tail = "m-2,0h4" if len(corners) == 1 else ""
            shapes.append(
                f'<path d="M{" ".join(corners)}{tail}" {_pen(place)}><title>{_text(run.name)}</title></path>'
            )
    units = " or ".join(dict.fromkeys(run.unit for run in runs))
    caption = _text(f"{split} {name}, by {units}")
    return f'<figure><figcaption>{caption}</figcaption><svg width="470" height="255">{"".join(shapes)}</svg></figure>'
