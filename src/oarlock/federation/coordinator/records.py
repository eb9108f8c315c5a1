"""The coordinator's output: the terminal, metrics.jsonl, the metric loggers and the audit log."""

import json
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from oarlock.checkpoint.files import replace_file, writing
from oarlock.federation.audit import Audit
from oarlock.federation.metrics import format_metrics, metrics_line, pooled
from oarlock.federation.protocol import Metrics, printable
from oarlock.federation.stored import JsonLine, append_line, read_lines

if TYPE_CHECKING:
    from oarlock.training.logging.loggers import Logger

METRICS = "metrics.jsonl"


class Records:
    """Logs a run's events. A line that is written twice, as may happen after a crash, is recorded once."""

    def __init__(
        self, folder: Path, closed: int, rounds: int, quiet_joins: bool, loggers: Sequence["Logger"]
    ) -> None:
        self._path, self._rounds, self._quiet_joins = folder / METRICS, rounds, quiet_joins
        self.audit = Audit(folder)
        # Later lines are from rounds that have been removed, and that will be run again.
        every = read_lines(self._path)
        if (lines := [line for line in every if line.get("round", math.inf) <= closed]) != every:
            with writing(self._path):
                folder.joinpath(f"old-{METRICS}").write_bytes(self._path.read_bytes())
                replace_file(self._path, (json.dumps(line).encode() + b"\n" for line in lines))
        self._written = {(line.get("on"), line["round"]) for line in lines}
        self._audited = {(line.get("round"), line.get("model")) for line in read_lines(self.audit.path)}
        self.last_validation = next((line for line in reversed(lines) if line.get("split") == "val"), None)
        self._loggers = loggers

    def has(self, on: str | None, number: int) -> bool:
        """Whether the round has its training line (`on` is None), or its validation line from `on`."""
        return (on, number) in self._written

    def remark(self, text: str) -> None:
        print(f"oarlock: {printable(text)}", file=sys.stderr, flush=True)

    def joined(self, silo: str, system: str, layout: str) -> None:
        self.audit.write("joined", silo=silo, system=system, layout=layout)
        if not self._quiet_joins:
            print(f"{silo} has joined: {layout}; {system}", flush=True)

    def refused(self, silo: str, number: int, complaint: str) -> str:
        """Record a refused update, and return the message for its silo."""
        self.audit.write("refused", silo=silo, round=number, reason=printable(complaint))
        self.remark(message := f"the update of {silo} for round {number} is refused: {complaint}")
        return message

    def abandoned(self, number: int, reason: str, outcome: str) -> None:
        self.audit.write("abandoned", round=number, reason=reason)
        self.remark(f"round {number} is abandoned: {reason}; nothing was unmasked, and it {outcome}")

    def closed(self, line: JsonLine, entry: JsonLine) -> None:
        """Record a finished round: `line` in metrics.jsonl, and `entry` in the audit log."""
        if (key := (entry["round"], entry["model"])) not in self._audited:
            self._audited.add(key)
            self.audit.write("round", **entry)
        absent = f"  without {', '.join(line['absent'])}" if line["absent"] else ""
        shown = (f"{len(line['silos'])} silos", format_metrics(line), f"{line['seconds']:.1f} s{absent}")
        self._write(line, "  ".join(filter(None, shown)))

    def scored(self, number: int, on: str, scores: Mapping[str, Metrics]) -> None:
        """Record the validation of the model after round `number`."""
        line = {"split": "val", "on": on, "round": number, "step": number, **pooled(scores)}
        if on == "silos":
            line["silos"] = {silo: metrics_line(metrics) for silo, metrics in sorted(scores.items())}
        self.last_validation = line
        where = f"on {len(scores)} silo{'s' * (len(scores) != 1)}" if on == "silos" else "at the coordinator"
        self._write(line, f"validation {where}  {format_metrics(line)}")

    def _write(self, line: JsonLine, shown: str) -> None:
        if self.has(line.get("on"), line["round"]):
            return
        self._written.add((line.get("on"), line["round"]))
        append_line(self._path, line)
        print(f"round {line['round']}/{self._rounds}  {shown}", flush=True)
        group = "coordinator" if line.get("on") == "coordinator" else line["split"]
        metrics = {k: v for k, v in line.items() if isinstance(v, int | float) and k not in ("round", "step")}
        for logger in self._loggers:
            logger.write(group, line["round"], metrics)

    def close(self) -> None:
        for logger in self._loggers:
            logger.close()
