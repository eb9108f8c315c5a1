"""Was it worth it? Each site's model from training alone, against the federated one, on that site's data."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from oarlock.errors import listing
from oarlock.federation.best import OTHERS
from oarlock.federation.report import results
from oarlock.federation.report.blocks import (
    MISSING,
    Block,
    Found,
    Row,
    Table,
    Text,
    Tone,
    count,
    is_number,
    metric_text,
    number,
)

Scores = dict[str, Any]
_TONES: dict[str, Tone] = {"better": "good", "worse": "bad"}
_WIDEST_MATRIX = 10


@dataclass(frozen=True)
class Site:
    """One site's scores for models that were all taken at their best round, or all at their last."""

    name: str
    alone: Scores
    federated: Scores
    pooled: Scores
    alone_round: int | None

    def gain(self, metric: str) -> float | None:
        """Federated less alone, as both are shown, so that a reader can check it."""
        alone, federated = self.alone.get(metric), self.federated.get(metric)
        if not (is_number(alone) and is_number(federated)):
            return None
        return float(number(federated)) - float(number(alone))

    def outcome(self, metric: str, direction: str) -> str:
        if (gain := self.gain(metric)) is None:
            return "unknown"
        return "the same" if gain == 0 else "better" if (gain > 0) == (direction == "max") else "worse"


def _sites(found: Found, which: str) -> list[Site]:
    """Each site's scores at the "best" or at the "last" round."""
    line = results.line_at(found, "silos", found["best"]["round"] if which == "best" else None) or {}
    alone, federated = found["baselines"]["alone"], line.get("silos", {})
    pooled = (found["baselines"].get("pooled") or {}).get(which) or {}
    return [
        Site(
            name,
            alone.get(name, {}).get(which) or {},
            federated.get(name, {}),
            pooled.get(name) or {},
            alone.get(name, {}).get("best_round") if which == "best" else None,
        )
        for name in dict.fromkeys([*federated, *sorted(alone)])
        if name != OTHERS
    ]


def _kinds(found: Found) -> list[str]:
    """Which comparisons the run allows, the one that counts first."""
    if not found.get("baselines") or not results.lines_on(found, "silos"):
        return []
    has_best = found.get("best") and results.line_at(found, "silos", found["best"]["round"])
    return ["best", "last"] if has_best else ["last"]


def verdict(found: Found) -> list[Block]:
    if not (kinds := _kinds(found)):
        return []
    (metric, direction), sites = results.criterion(found), _sites(found, kinds[0])
    better, worse, same, unknown = (
        [site.name for site in sites if site.outcome(metric, direction) == outcome]
        for outcome in ("better", "worse", "the same", "unknown")
    )
    said: list[Block] = []
    if compared := len(sites) - len(unknown):
        so_far = "" if found["state"] == "finished" else " The run has not finished."
        lead = f"The federated model beat training alone at {len(better)} of {count(compared, 'site')}."
        said.append(Text(lead, f"By {metric}, at each model's {kinds[0]} round.{so_far}", "strong"))
    for names, how in ((worse, "the site's own model did better"), (same, "both models did equally well")):
        if names:
            said.append(Text(f"Federation did not help {listing(names, 40)}: {how}.", tone="bad"))
    if unknown:
        said.append(f"No comparison for {listing(unknown, 40)}: one of the two models has no {metric} there.")
    return said


def _comparison(found: Found, which: str) -> Table:
    (metric, direction), rows = results.criterion(found), list[Row]()
    for site in _sites(found, which):
        samples = dict.fromkeys(each["samples"] for each in (site.alone, site.federated) if "samples" in each)
        outcome, gain = site.outcome(metric, direction), site.gain(metric)
        rows.append(
            [
                Text(site.name, " and ".join(count(each, "sample") for each in samples)),
                Text(
                    metric_text(site.alone, metric), f"round {site.alone_round}" if site.alone_round else ""
                ),
                metric_text(site.federated, metric),
                Text(outcome, f"{gain:+.4g}" if gain else "", _TONES.get(outcome)),
                metric_text(site.pooled, metric),
            ]
        )
    at = found["best"]["round"] if which == "best" else results.lines_on(found, "silos")[-1]["round"]
    sense = "higher" if direction == "max" else "lower"
    heading = f"Each model at its {which} round (federated: round {at}): {metric}, where {sense} is better"
    header = ["site", "alone", "federated", "result", "centralised"]
    return Table(header, rows, heading).without_empty_columns()


def comparisons(found: Found) -> list[Table]:
    """Best against best, and last against last."""
    return [_comparison(found, which) for which in _kinds(found)]


def caveats(found: Found) -> list[Block]:
    said = []
    if "best" in _kinds(found):
        shared = "all sites' together" if found["best"]["on"] == "silos" else "the coordinator's"
        said.append(
            "Best rounds were chosen on the same validation data that scores them, so their scores are "
            f"optimistic: a site's own model on that site's data, and the federated one on {shared}."
        )
    if found.get("local_tensors"):
        said.append("At each site, the federated model includes the parts that the site kept to itself.")
    said.append(
        "These are single runs, with no test of significance. On few samples, a small difference may be chance."
    )
    return [Text(each, tone="faint") for each in said]


def other_metrics(found: Found) -> list[Block]:
    """Compare the other metrics, with no verdict, since the run does not say which way is better for them."""
    if not (kinds := _kinds(found)):
        return []
    sites, judged = _sites(found, kinds[0]), results.criterion(found)[0]
    if not (names := [n for n in results.metric_names(found, (each.alone for each in sites)) if n != judged]):
        return []
    rows = [
        [
            site.name,
            *(f"{metric_text(site.alone, name)} → {metric_text(site.federated, name)}" for name in names),
        ]
        for site in sites
    ]
    return [Table(["site", *names], rows, f"The other metrics at the {kinds[0]} rounds: alone → federated")]


def pooled_training(found: Found) -> list[Block]:
    if not (kinds := _kinds(found)) or not (pooled := found["baselines"].get("pooled")):
        return []
    metric, which = results.criterion(found)[0], kinds[0]
    line = results.line_at(found, "silos", found["best"]["round"] if which == "best" else None) or {}
    overall = pooled["overall"][which]
    return [
        Text(
            "The centralised model was trained on all the sites' data in one place, which only a "
            f"simulation can do. At its {which} round its {metric} is {metric_text(overall, metric)}, "
            f"against the federated model's {metric_text(line, metric)}.",
            f"Centralised: scored at {listing(pooled[which], results.MOST_NAMES)} "
            f"({count(overall.get('samples', 0), 'sample')}). Federated: {results.covers(line, [metric])}",
        )
    ]


def cross_site(found: Found) -> list[Block]:
    """How each site's own model does at the others. A matrix too wide to read is summed up by row."""
    if not (cross := (found.get("baselines") or {}).get("cross")):
        return []
    metric, direction = results.criterion(found)
    heading = f"Each site's own best model on the other sites' data: {metric}"
    columns = list(dict.fromkeys(name for row in cross.values() for name in row))
    rows: list[Row] = []
    if len(columns) <= _WIDEST_MATRIX:
        for name, row in cross.items():
            cells = [
                Text(metric_text(row.get(at), metric), tone="strong" if at == name else None)
                for at in columns
            ]
            rows.append([name, *cells])
        return [Table(["trained at", *(f"on {at}" for at in columns)], rows, heading)]
    for name, row in cross.items():
        away = {at: each[metric] for at, each in row.items() if at != name and is_number(each.get(metric))}
        summary: Row = [MISSING, MISSING]
        if away:
            worst = (min if direction == "max" else max)(away, key=away.__getitem__)
            mean = Text(number(fmean(away.values())), f"over {count(len(away), 'site')}")
            summary = [mean, Text(number(away[worst]), f"at {worst}")]
        rows.append([name, metric_text(row.get(name), metric), *summary])
    return [Table(["trained at", "on its own data", "mean elsewhere", "worst elsewhere"], rows, heading)]
