"""A chart for each metric: validation pooled and by silo, with training beside it."""

from oarlock.charts import COLOURS, Curve, Pen, Point, chart
from oarlock.errors import listing
from oarlock.federation.best import OTHERS
from oarlock.federation.report import results
from oarlock.federation.report.blocks import Found, count, is_number, number
from oarlock.federation.stored import JsonLine
from oarlock.markup import Html, tag

_MOST_CHARTS = 12
_OF_SILOS, _GREY = COLOURS[:-1], COLOURS[-1]
_POOLED = {
    None: ("training, pooled", Pen(_GREY, 2, "1 5")),
    "coordinator": ("validation at the coordinator", Pen("currentColor", 2, "7 6")),
    "silos": ("validation, pooled", Pen("currentColor", 3)),
}


def _of_silos(lines: list[JsonLine], metric: str) -> list[Curve]:
    """A curve for each silo, or if they outnumber the colours, the lowest and the highest of each round."""
    rounds = {
        line["round"]: values
        for line in lines
        if (values := {s: v for s, each in line.get("silos", {}).items() if is_number(v := each.get(metric))})
    }
    names = sorted({name for line in lines for name in line.get("silos", ())})
    if len(names) > len(_OF_SILOS):
        return [
            Curve(name, [(at, pick(values.values())) for at, values in rounds.items()], Pen(colour, 1.5))
            for name, pick, colour in (("highest silo", max, COLOURS[0]), ("lowest silo", min, COLOURS[1]))
        ]
    return [
        Curve(name, [(at, values[name]) for at, values in rounds.items() if name in values], Pen(colour, 1.5))
        for name, colour in zip(names, _OF_SILOS, strict=False)
    ]


def _coverage(lines: list[JsonLine], metric: str, what: str) -> str | None:
    """Whom a pooled curve covers. It can move merely because that changes."""
    drawn = [line for line in lines if is_number(line.get(metric))]
    groups = [
        [
            silo
            for silo, each in line.get("silos", {}).items()
            if metric in each and silo not in line.get("without", {}).get(metric, ())
        ]
        for line in drawn
    ]
    if not (names := list(dict.fromkeys(name for group in groups for name in group))):
        return None
    how = "is the mean of" if any(metric in line.get("averaged", ()) for line in drawn) else "covers"
    if all(OTHERS in group for group in groups):
        return f"{what} {how} each round's silos, and the other partitions as one."
    fewer = [line["round"] for line, group in zip(drawn, groups, strict=True) if len(group) < len(names)]
    least, said = count(min(map(len, groups)), "silo"), f"{what} {how} {listing(names, 4)}"
    if len(fewer) == len(drawn):
        return f"{said}, but only some in each round (down to {least})."
    if fewer:
        return f"{said}, but fewer (down to {least}) in round{'s' * (len(fewer) > 1)} {listing(fewer, 4)}."
    return f"{said}."


def _figure(found: Found, lines: dict[str | None, list[JsonLine]], metric: str) -> Html | None:
    curves = _of_silos(lines["silos"], metric)
    for on, (name, pen) in _POOLED.items():
        points: list[Point] = [
            (line["round"], line[metric]) for line in lines[on] if is_number(line.get(metric))
        ]
        curves.append(Curve(name, points, pen))
    if not (curves := [curve for curve in curves if curve.points]):
        return None
    best, caption = found.get("best"), f"{metric} by round"
    # The pooled curves are drawn last, over the others, and listed first.
    pooled = [curve for curve in curves[::-1] if curve.pen.colour not in _OF_SILOS]
    legend = [
        tag("li", curve.pen.sample(), tag("span", curve.name, " ", tag("b", number(curve.points[-1][1]))))
        for curve in (*pooled, *curves[: len(curves) - len(pooled)])
    ]
    coverage = (_coverage(lines["silos"], metric, "Validation"), _coverage(lines[None], metric, "Training"))
    return tag(
        "figure",
        tag("h3", caption),
        tag("ul", legend, class_="legend"),
        chart(curves, caption, best and (best["round"], f"best: round {best['round']}")),
        tag("small", " ".join(filter(None, coverage))),
    )


def curves(found: Found) -> list[Html]:
    lines = {on: results.lines_on(found, on) for on in _POOLED}
    names = results.metric_names(found, found["lines"])
    drawn = [each for name in names[:_MOST_CHARTS] if (each := _figure(found, lines, name))]
    shown = [tag("div", drawn, class_="curves")] if drawn else []
    if rest := names[_MOST_CHARTS:]:
        shown.append(tag("p", f"Only in metrics.jsonl and TensorBoard: {listing(rest, 12)}.", class_="faint"))
    return shown
