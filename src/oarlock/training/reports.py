"""The results of a step, an evaluation and a run."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oarlock.errors import BadInput, suggest
from oarlock.strict_json import with_nulls


@dataclass(frozen=True)
class Report:
    """One step or one evaluation. It is the same on every rank."""

    split: str
    step: int
    """Batches trained on so far."""
    epoch: int
    """The epoch of the last batch, from 1."""
    loss: float
    samples: int
    metrics: dict[str, float] = field(default_factory=dict)
    lr: float | None = None
    grad_norm: float | None = None
    """Before clipping."""
    skipped: str | None = None
    """Why the weights were left as they were, if they were."""
    bad_samples: int = 0
    counts: dict[str, float] = field(default_factory=dict, repr=False, compare=False)
    """What the loss and each metric were divided by, for averaging over several steps."""
    bytes_sent: int | None = field(default=None, compare=False)
    """Gradient bytes that a rank sent to the other replicas, on average. None if there is one replica."""
    epsilon: float | None = None
    """Under DP-SGD, the privacy spent so far."""
    tallies: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """In a silo: the counts behind whole-set metrics, from which the coordinator pools them."""

    def as_dict(self) -> dict[str, Any]:
        """As a line of metrics.jsonl, without what depends on the hardware."""
        line = {"split": self.split, "step": self.step, "epoch": self.epoch, "loss": self.loss}
        line |= {"samples": self.samples, **self.metrics, "lr": self.lr, "grad_norm": self.grad_norm}
        line |= {"skipped": self.skipped, "bad_samples": self.bad_samples or None}
        line |= {} if self.epsilon is None else {"epsilon": self.epsilon}
        return {key: value for key, value in line.items() if value is not None}


def check_best_metric(name: str, reported: Collection[str]) -> None:
    if name not in reported:
        raise BadInput(f"--best-metric names {name}, which the task lacks{suggest(name, reported)}")


def best_metric_in(report: Report, name: str) -> float:
    check_best_metric(name, metrics := {"loss": report.loss, **report.metrics})
    return metrics[name]


def as_float(value: Any, origin: str) -> float:
    """A metric's value from the user's code: a number, or a tensor or array with one."""
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        shape = getattr(value, "shape", None)
        what = type(value).__name__ + ("" if shape is None else f" of shape {list(shape)}")
        raise BadInput(
            f"{origin} a {what}; a metric is one number, so report each under its own name"
        ) from None


def json_line(line: dict[str, Any]) -> str:
    return json.dumps(with_nulls(line))


def logged_lines(run: Path) -> list[dict[str, Any]]:
    """The lines of a run's metrics.jsonl, without any that is still being written or that a crash cut short."""
    if not (path := run / "metrics.jsonl").is_file():
        return []
    lines = []
    for text in path.read_bytes().splitlines():
        with suppress(ValueError, KeyError, TypeError):
            line = json.loads(text)
            if isinstance(line["step"], int) and isinstance(line["split"], str):
                lines.append(line)
    return lines


@dataclass(frozen=True)
class Result:
    """What `oarlock.train` returns."""

    output_dir: Path
    steps: int
    validation: Report | None
    """The validation of the final weights."""
    stopped: bool
    """A callback or `patience` ended the run early."""
    history: list[dict[str, Any]] = field(default_factory=list, repr=False, compare=False)
    """The lines of metrics.jsonl, also those from before a resume."""
    best_step: int | None = None
    """The step of best.safetensors."""

    @property
    def model_path(self) -> Path:
        return self.output_dir / "model.safetensors"


RESERVED_NAMES = frozenset(
    "split step epoch loss samples lr grad_norm samples_per_second data_wait skipped skipped_steps "  # noqa: SIM905
    "bad_samples loss_scale".split()
)
