"""The coordinator's output: the terminal, metrics.jsonl, the metric loggers and the audit log."""

import json
import math
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oarlock.checkpoint.files import replace_file, writing
from oarlock.errors import listing
from oarlock.federation import contract
from oarlock.federation.audit import Audit
from oarlock.federation.best import OTHERS
from oarlock.federation.metrics import format_metrics, metrics_line, pooled
from oarlock.federation.protocol import Baseline, JoinRequest, Metrics, Refusal, Spent, printable
from oarlock.federation.stored import JsonLine, append_line, read_lines
from oarlock.strict_json import with_nulls

if TYPE_CHECKING:
    from oarlock.training.logging.loggers import Logger

METRICS = "metrics.jsonl"
_MOST_SHOWN = 12
"""With more silos, the terminal shows only those with the highest and the lowest loss."""


def write_lines(path: Path, lines: Sequence[JsonLine]) -> None:
    with writing(path):
        replace_file(path, (json.dumps(with_nulls(line)).encode() + b"\n" for line in lines))


def _by_silo(line: JsonLine) -> list[str]:
    silos = line.get("silos", {})
    shown = [silo for silo in silos if silos[silo]["samples"]]
    if len(shown) > _MOST_SHOWN:
        losses = {silo: with_nulls(silos[silo].get("loss")) for silo in shown}
        ranked = sorted(shown, key=lambda silo: math.inf if losses[silo] is None else losses[silo])
        shown = [ranked[0], ranked[-1]]
    width = max(map(len, shown), default=0)
    return [
        f"  {silo:<{width}}  {silos[silo]['samples']:>7,} samples  {format_metrics(silos[silo])}".rstrip()
        for silo in shown
    ]


class Records:
    """Logs a run's events. A line that is written twice, as may happen after a crash, is recorded once."""

    def __init__(
        self,
        folder: Path,
        audit: Audit,
        run: str,
        progress: tuple[int, int],
        quiet_joins: bool,
        loggers: Sequence["Logger"],
    ) -> None:
        """`progress` is the rounds that have closed, and those of the whole run."""
        self._path, self._rounds, self._quiet_joins = folder / METRICS, progress[1], quiet_joins
        self._audit, self._run, self._loggers = audit, run, loggers
        self._spent: dict[tuple[str, str], Spent] = {}
        # Later lines are from rounds that have been removed, and that will be run again.
        every = read_lines(self._path)
        self.lines = [line for line in every if line.get("round", math.inf) <= progress[0]]
        if self.lines != every:
            write_lines(folder / f"old-{METRICS}", every)
            write_lines(self._path, self.lines)
        self._places = {(line.get("on"), line["round"]): place for place, line in enumerate(self.lines)}
        self._audited = {
            (line.get("round"), line.get("model"))
            for line in read_lines(audit.path)
            if line.get("run", run) == run
        }

    def line(self, on: str | None, number: int) -> JsonLine | None:
        """The round's training line (`on` is None), or its validation line from `on`."""
        place = self._places.get((on, number))
        return None if place is None else self.lines[place]

    def audit(self, event: str, **details: Any) -> None:
        self._audit.write(event, run=self._run, **details)

    def warn(self, text: str) -> None:
        print(f"oarlock: {printable(text)}", file=sys.stderr, flush=True)

    def joined(self, silo: str, request: JoinRequest, differences: list[str]) -> None:
        task = contract.hashes_of(request.task)
        hardware = {"system": request.system, "layout": request.layout}
        self.audit("joined", silo=silo, **hardware, task=task, differences=differences)
        if not self._quiet_joins:
            details = "; ".join(filter(None, (request.layout, request.system)))
            role = ", to evaluate only" * request.evaluate_only
            print(f"{silo} has joined{role}{f': {details}' * bool(details)}", flush=True)
            if differences:
                self.warn(
                    f"the task of {silo} differs from the coordinator's in {', '.join(differences)}; "
                    "--require-same-task would refuse it"
                )

    def turned_away(self, silo: str, complaint: str) -> None:
        self.audit("refused", silo=silo, reason=printable(complaint))
        self.warn(complaint)

    def declined(self, silo: str, refusal: Refusal) -> None:
        self.audit("declined", silo=silo, reason=refusal.reason, setting=refusal.setting)
        self.warn(f"{silo} {'refuses this run' if refusal.setting else 'cannot start'}: {refusal.reason}")

    def spent(self, silo: str, spent: Sequence[Spent]) -> None:
        """Log it whether or not the update counts, since it has left its silo."""
        for each in spent:
            if self._spent.get(key := (silo, each.name)) != each:
                self._spent[key] = each
                self.audit("spent", silo=silo, **each.model_dump())

    def left(self, silo: str, reason: str) -> None:
        self.audit("left", silo=silo, reason=reason)
        self.warn(f"{silo} has left: {reason}")

    def refused(self, silo: str, number: int, complaint: str) -> str:
        """Record a refused update, and return the message for its silo."""
        self.audit("refused", silo=silo, round=number, reason=printable(complaint))
        self.warn(message := f"the update of {silo} for round {number} is refused: {complaint}")
        return message

    def abandoned(self, number: int, reason: str, outcome: str) -> None:
        self.audit("abandoned", round=number, reason=reason)
        self.warn(f"round {number} is abandoned: {reason}; nothing was unmasked, and it {outcome}")

    def trained_alone(self, silo: str, baseline: Baseline) -> None:
        scores = baseline.best or baseline.last
        shown = f": at best {format_metrics(metrics_line(scores))}" if scores else ", and shares no metrics"
        print(f"{silo} has trained alone{shown}", flush=True)

    def closed(self, line: JsonLine, entry: JsonLine) -> None:
        """Record a finished round: `line` in metrics.jsonl, and `entry` in the audit log."""
        if (key := (entry["round"], entry["model"])) not in self._audited:
            self._audited.add(key)
            self.audit("round", **entry)
        if self.line(None, line["round"]) is None:
            absent = f"  without {', '.join(line['absent'])}" if line["absent"] else ""
            shown = (f"{len(line['silos'])} silos", format_metrics(line), f"{line['seconds']:.1f} s{absent}")
            # A silo's validation says more than its training loss, so that is shown only in its place.
            has_scores = line["round"] == 1 or self.line("silos", line["round"] - 1)
            self._write(line, "  ".join(filter(None, shown)), [] if has_scores else _by_silo(line))

    def scored(
        self, number: int, on: str, scores: Mapping[str, Metrics], absent: Collection[str] = ()
    ) -> None:
        """Record the validation of the model after round `number`. With more silos, it replaces an earlier line."""
        earlier = self.line(on, number)
        if earlier and not scores.keys() > earlier.get("silos", scores).keys():
            return
        line = {"split": "val", "on": on, "round": number, "step": number, **pooled(scores)}
        where = "at the coordinator"
        if on == "silos":
            line["silos"] = {silo: metrics_line(metrics) for silo, metrics in sorted(scores.items())}
            line |= {"absent": sorted(absent)} if absent else {}
            where = coverage(line)
        self._write(line, f"validation {where}  {format_metrics(line)}", _by_silo(line))

    def _write(self, line: JsonLine, shown: str, rows: list[str]) -> None:
        if (place := self._places.setdefault((line.get("on"), line["round"]), len(self.lines))) < len(
            self.lines
        ):
            self.lines[place] = line
            write_lines(self._path, self.lines)
        else:
            self.lines.append(line)
            append_line(self._path, line)
        print("\n".join([f"round {line['round']}/{self._rounds}  {shown}", *rows]), flush=True)
        group = "coordinator" if line.get("on") == "coordinator" else line["split"]
        metrics = {k: v for k, v in line.items() if isinstance(v, int | float) and k not in ("round", "step")}
        for logger in self._loggers:
            logger.write(group, line["round"], metrics)

    def close(self) -> None:
        for logger in self._loggers:
            logger.close()


def coverage(line: JsonLine) -> str:
    """Whom a validation line's pooled metrics cover."""
    if line["on"] != "silos":
        return "at the coordinator"
    count = len(line["silos"].keys() - {OTHERS})
    where = "on all partitions" if OTHERS in line["silos"] else f"on {count} silo{'s' * (count != 1)}"
    return where + (f", without {listing(line['absent'], _MOST_SHOWN)}" if line.get("absent") else "")
