"""Line charts as SVG, with no script.

Labels are placed in per cent and only the lines are stretched, so a chart fills any width with text of one size.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from oarlock.markup import Html, tag

Point = tuple[int, float]
# Okabe and Ito's colours, which the colour-blind can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
STYLE = """
.plot { padding: 1.4em 1.2em 1.8em 3.4em }
.plot > svg { display: block; overflow: visible }
.plot svg svg { overflow: visible }
.plot text { font-size: 12px; fill: currentColor; opacity: .75 }
.plot line { stroke: currentColor; opacity: .15 }
.plot line.mark { opacity: .6; stroke-dasharray: 2 3 }
.plot path { vector-effect: non-scaling-stroke }
"""
_GRID = 1000
_MOST_POINTS = 1000


@dataclass(frozen=True)
class Pen:
    colour: str
    width: float = 2
    dashes: str | None = None

    def path(self, corners: str, title: str | None = None) -> Html:
        return tag(
            "path",
            title and tag("title", title),
            d=corners,
            fill="none",
            stroke=self.colour,
            stroke_width=self.width,
            stroke_dasharray=self.dashes,
            stroke_linecap="round",
            stroke_linejoin="round",
        )

    def sample(self) -> Html:
        """A short stroke, for a legend."""
        return tag("svg", self.path("M2 5h20"), width=28, height=10, aria_hidden="true")


@dataclass(frozen=True)
class Curve:
    name: str
    points: Sequence[Point]
    """Finite values, in the order of their steps."""
    pen: Pen


def _thinned(points: Sequence[Point]) -> Iterator[Point]:
    """The lowest and the highest point of each stretch, so that a spike stays in sight."""
    if len(points) <= _MOST_POINTS:
        yield from points
        return
    length = math.ceil(2 * len(points) / _MOST_POINTS)
    for start in range(0, len(points), length):
        stretch = points[start : start + length]
        yield from sorted({pick(stretch, key=lambda point: point[1]) for pick in (min, max)})


def _round_step(least: float) -> float:
    """The least of 1, 2, 5, 10, 20 and so on, or of their tenths, that is `least` or more."""
    power = 10.0 ** math.floor(math.log10(least))
    return next((each * power for each in (1, 2, 5) if each * power >= least), 10 * power)


def _ticks(low: float, high: float) -> list[float]:
    """Round values from `low` or below to `high` or above."""
    if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-12):
        margin = max(abs(low), 1e-3) / 10
        low, high = low - margin, high + margin
    step = _round_step((high - low) / 6)
    return [each * step for each in range(math.floor(low / step), math.ceil(high / step) + 1)]


def chart(curves: Sequence[Curve], label: str, mark: tuple[int, str] | None = None) -> Html:
    """Draw curves, of which one at least has a point. `mark` is a step to point out, with its caption."""

    def bounded(value: float) -> float:  # so that the axis of a diverged run does not overflow
        return max(-1e300, min(1e300, value))

    values = [value for curve in curves for _, value in curve.points]
    ticks = _ticks(bounded(min(values)), bounded(max(values)))
    steps = [curve.points[end][0] for curve in curves if curve.points for end in (0, -1)]
    first, last = min(steps), max(steps)

    def x(step: int) -> float:
        return (step - first) / (last - first) if last > first else 0.5

    def y(value: float) -> float:
        return (ticks[-1] - bounded(value)) / (ticks[-1] - ticks[0])

    axes, paths = [], []
    for tick in ticks:
        at = f"{y(tick):.2%}"
        axes.append(tag("line", x2="100%", y1=at, y2=at))
        axes.append(tag("text", f"{tick:.6g}", x=-6, y=at, dy=4, text_anchor="end"))
    stride = round(_round_step(max(1, (last - first) / 6)))
    for step in range(-(-first // stride) * stride, last + 1, stride):
        axes.append(tag("text", f"{step:,}", x=f"{x(step):.2%}", y="100%", dy=18, text_anchor="middle"))
    if mark and first <= mark[0] <= last:
        at, anchor = f"{x(mark[0]):.2%}", "end" if x(mark[0]) > 0.5 else "start"
        axes.append(tag("line", x1=at, x2=at, y2="100%", class_="mark"))
        axes.append(tag("text", mark[1], x=at, y=-6, text_anchor=anchor))
    for curve in curves:
        corners = [f"{_GRID * x(step):.1f},{_GRID * y(value):.1f}" for step, value in _thinned(curve.points)]
        if len(corners) == 1:
            paths.append(Pen(curve.pen.colour, curve.pen.width + 5).path(f"M{corners[0]}h0", curve.name))
        elif corners:
            paths.append(curve.pen.path(f"M{' '.join(corners)}", curve.name))
    lines = tag("svg", paths, viewBox=f"0 0 {_GRID} {_GRID}", preserveAspectRatio="none")
    return tag(
        "div", tag("svg", axes, lines, width="100%", height=220, role="img", aria_label=label), class_="plot"
    )
