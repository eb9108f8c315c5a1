"""Read the settings and the metrics of a run's or a federation's folder."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock.charts import Point
from oarlock.config.training import Settings
from oarlock.errors import BadInput
from oarlock.training.reports import RESERVED_NAMES, logged_lines

_FORMAT = 1
_FEDERATION_FORMAT = 2
_DEFAULTS = Settings().model_dump(mode="json")
_NOT_SETTINGS = {
    "format",
    "recipe",
    "earlier_recipes",
    "source",
    "launch",
    "output_dir",
    "resume",
    "overwrite",
    "set",
}
_GAUGES = {"samples_per_second", "tokens_per_second", "peak_memory", "mfu"}
_NOT_METRICS = (RESERVED_NAMES - _GAUGES - {"loss", "lr", "grad_norm"}) | {
    "round",
    "seconds",
    "bytes_up",
    "bytes_down",
    "bytes_sent",
    "tokens_seen",
}


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict[str, Any]
    curves: dict[tuple[str, str], list[Point]]
    """By split and name. A value that was not finite is NaN."""
    best_metric: str
    unit: str
    """What a curve's points are counted in: step or round."""

    def best_step(self) -> int | None:
        name, _, direction = self.best_metric.rpartition(":")
        points = [point for point in self.curves.get(("val", name), []) if not math.isnan(point[1])]
        sign = -1 if direction == "max" else 1
        return min(points, key=lambda point: sign * point[1])[0] if points else None

    def values(self, split: str, name: str) -> list[float]:
        return [value for _, value in self.curves.get((split, name), [])]


def metric_names(runs: Sequence[Run], split: str) -> list[str]:
    """The metrics that any of the runs reports, without those of speed and memory."""
    names = (name for run in runs for where, name in run.curves if where == split)
    return [name for name in dict.fromkeys(names) if name not in _GAUGES]


def read_all(folders: Sequence[Path]) -> list[Run]:
    """Read each folder, and name it by the part of its path that the others lack."""
    paths = {Path(os.path.abspath(folder)): folder for folder in folders}  # noqa: PTH100 (a link keeps its name)
    shared = os.path.commonpath([path.parent for path in paths])
    return [_read(folder, str(path.relative_to(shared))) for path, folder in paths.items()]


def _read(folder: Path, name: str) -> Run:
    is_federation = (folder / "run.json").is_file()
    path = folder / ("run.json" if is_federation else "config.json")
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > (_FEDERATION_FORMAT if is_federation else _FORMAT):
            raise BadInput(
                f"{path} has format {stored['format']}, from a newer Oarlock than this; upgrade Oarlock"
            )
        if is_federation:
            stored = {"task": stored["task"], **stored["defaults"], **stored["settings"]}
        elif "recipe" in stored:
            # A run of an earlier release lacks the newer settings, and behaved as their defaults do.
            stored |= {key: value for key, value in _DEFAULTS.items() if key not in stored}
        settings = {key: value for key, value in stored.items() if key not in _NOT_SETTINGS}
        settings |= {f"set {key}": value for key, value in stored.get("set", {}).items()}
        curves = _curves(folder)
    except (FileNotFoundError, NotADirectoryError):
        inside = sorted(each.parent for each in folder.glob("*/metrics.jsonl"))
        advice = f"name the runs in it, such as {inside[0]}" if inside else "give a run's --output-dir"
        raise BadInput(f"{folder} is not the folder of a run; {advice}") from None
    except OSError as error:
        raise BadInput(f"cannot read {error.filename}: {error.strerror}") from None
    except BadInput:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise BadInput(f"{path} is not what Oarlock writes for a run; give a run's --output-dir") from None
    best_metric = str(settings.get("best_metric", "loss:min"))
    return Run(name, settings, curves, best_metric, "round" if is_federation else "step")


def _curves(folder: Path) -> dict[tuple[str, str], list[Point]]:
    curves: dict[tuple[str, str], dict[int, float]] = {}
    for line in logged_lines(folder):
        split, step = "silos' val" if line.get("on") == "silos" else line["split"], line["step"]
        for name, value in line.items():
            if name not in _NOT_METRICS and isinstance(value, int | float | None):
                is_finite = value is not None and math.isfinite(value)
                curves.setdefault((split, name), {})[step] = value if is_finite else math.nan  # type: ignore[assignment]
    return {key: sorted(points.items()) for key, points in curves.items()}
