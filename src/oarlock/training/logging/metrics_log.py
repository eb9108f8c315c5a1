"""Write metrics to metrics.jsonl and the loggers, and track the best validation result."""

import json
import math
from collections.abc import Set
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from oarlock.checkpoint.files import replace_file, writing
from oarlock.training.logging import loggers
from oarlock.training.metrics import Total
from oarlock.training.reports import Report, Result, best_metric_in, json_line, logged_lines

Line = dict[str, Any]


class Window:
    """Accumulates the steps since the last training line. Its sums are saved in checkpoints."""

    def __init__(self, sums: dict[str, float]) -> None:
        self._sums = sums

    def _add(self, name: str, amount: float) -> None:
        self._sums[name] = self._sums.get(name, 0) + amount

    def add(self, report: Report) -> None:
        self._add("samples", report.samples)
        if report.bytes_sent:
            self._add("bytes_sent", report.bytes_sent)
            self._add("steps_that_sent", 1)
        if report.bad_samples:
            self._add("bad_samples", report.bad_samples)
        if report.skipped:
            self._add("skipped_steps", 1)
        if not math.isfinite(report.loss):
            return
        for name, mean in {"loss": report.loss, **report.metrics}.items():
            self._add(f"seen/{name}", 1)
            count = report.counts.get(name, report.samples)  # a callback's metric has none
            self._add(f"total/{name}", mean * count if count else 0)
            self._add(f"count/{name}", count)

    def totals(self) -> dict[str, Total]:
        """Return the total and count of the loss, and then of each metric."""
        sums = self._sums
        names = sorted(key.removeprefix("seen/") for key in sums if key.startswith("seen/"))
        return {
            name: Total(sums.get(f"total/{name}", 0.0), sums.get(f"count/{name}", 0.0))
            for name in ["loss", *names]
        }

    def close(self, last: Report) -> Line:
        """Return the window's averages as a line of metrics.jsonl, and start a new window."""
        metrics = {name: each.mean for name, each in self.totals().items()}
        loss = metrics.pop("loss")
        line = {"split": "train", "step": last.step, "epoch": last.epoch, "loss": loss}
        line |= {"samples": int(self._sums["samples"]), **metrics, "lr": last.lr, "grad_norm": last.grad_norm}
        line |= {
            name: int(self._sums[name]) for name in ("skipped_steps", "bad_samples") if name in self._sums
        }
        if "bytes_sent" in self._sums:
            line.setdefault("bytes_sent", round(self._sums["bytes_sent"] / self._sums["steps_that_sent"]))
        if last.epsilon is not None:
            line["epsilon"] = last.epsilon
        self._sums.clear()
        return line


class MetricsLog:
    """Appends lines to metrics.jsonl and passes them to the loggers. Only rank 0 has one."""

    def __init__(self, run: Path, step: int, wandb: str | None) -> None:
        """Open the log, and drop the lines after `step`: a resumed run repeats those steps."""
        self._path = run / "metrics.jsonl"
        kept = [line for line in logged_lines(run) if line["step"] <= step]
        texts = [json.dumps(line).encode() + b"\n" for line in kept]
        with writing(self._path):
            replace_file(self._path, texts)
        self._last_length = len(texts[-1]) if texts else 0
        self.last_validation = next((line for line in reversed(kept) if line["split"] == "val"), None)
        config = json.loads((run / "config.json").read_bytes()) if wandb else {}
        self._loggers = loggers.opened(run, wandb, config, purge_step=step + 1 if step else None)

    def write(self, line: Line) -> None:
        self._append(line, over=0)
        self._pass_on(line, line.keys() - {"split", "step"})

    def amend(self, line: Line, names: Set[str]) -> None:
        """Replace the last line with `line`, in which the metrics `names` are new."""
        self._append(line, over=self._last_length)
        self._pass_on(line, names)

    def _append(self, line: Line, over: int) -> None:
        with writing(self._path), self._path.open("ab") as file:
            if over:
                file.truncate(file.tell() - over)
            self._last_length = file.write(json_line(line).encode() + b"\n")

    def _pass_on(self, line: Line, names: Set[str]) -> None:
        numbers: Line = {}
        for name, value in line.items():
            if name in names and isinstance(value, list):
                numbers |= {f"{name}/{place}": each for place, each in enumerate(value)}
            elif name in names:
                numbers[name] = value
        for logger in self._loggers:
            logger.write(line["split"], line["step"], numbers)

    def close(self) -> None:
        for logger in self._loggers:
            logger.close()


def result_of(fields: dict[str, Any]) -> Result:
    """Rebuild the `Result` that a rank has sent as JSON. Its history is read here, since it can be long."""
    run, validation = Path(fields["output_dir"]), fields["validation"] and Report(**fields["validation"])
    return Result(run, fields["steps"], validation, fields["stopped"], logged_lines(run), fields["best_step"])


def report_of(line: Line) -> Report:
    """Rebuild a `Report` from a validation line of metrics.jsonl."""
    numbers: Line = {key: math.nan if value is None else value for key, value in line.items()}
    fields = {key: numbers.pop(key) for key in ("split", "step", "epoch", "loss", "samples")}
    return Report(**fields, bad_samples=numbers.pop("bad_samples", 0), metrics=numbers)


class Best:
    """The best validation result. It is stored in best.safetensors, so a crash cannot part it from the weights."""

    def __init__(self, rule: str) -> None:
        self.rule = rule
        self.name, _, self._direction = rule.rpartition(":")
        self.value: float | None = None
        self.step: int | None = None

    def recall(self, path: Path) -> tuple[float | None, int | None]:
        """Read the value and step from the file's metadata; Nones if it is missing or was chosen by another rule."""
        try:
            with safe_open(path, "pt") as file:
                record = file.metadata() or {}
        except (OSError, SafetensorError):
            record = {}
        return (
            (float(record["value"]), int(record["step"])) if record.get("best") == self.rule else (None, None)
        )

    def improved_by(self, report: Report) -> dict[str, str] | None:
        """If `report` is the best so far, remember it and return the metadata for best.safetensors."""
        value, sign = best_metric_in(report, self.name), 1 if self._direction == "max" else -1
        if math.isnan(value) or (self.value is not None and sign * value <= sign * self.value):
            return None
        self.value, self.step = value, report.step
        return {"best": self.rule, "value": repr(value), "step": str(report.step)}
