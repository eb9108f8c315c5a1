"""Check what a task's `loss` and `metrics` return, and add it up as totals and counts."""

import math
import sys
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from oarlock.data.batch import Batch
from oarlock.errors import BadInput
from oarlock.task import Mean, WholeSet
from oarlock.training.reports import RESERVED_NAMES


def _is_scalar(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)


def _described(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def as_mean(value: Any, samples: int, what: str) -> Mean:
    """A scalar is a mean over the samples."""
    if isinstance(value, Mean):
        for name, number in (("total", value.total), ("count", value.count)):
            if not _is_scalar(number):
                raise BadInput(f"the {name} of {what} should be one number, not {_described(number)}; sum it")
        return Mean(_widened(value.total), value.count)
    if not _is_scalar(value):
        raise BadInput(
            f"{what} should be a scalar or oarlock.Mean(total, count), not {_described(value)}; "
            "take the mean over the samples"
        )
    return Mean(_widened(value) * samples, samples)


def _widened(number: Any) -> Any:
    """A half-precision total overflows once it is multiplied."""
    if not isinstance(number, Tensor):
        return number
    return (number.float() if number.dtype in (torch.float16, torch.bfloat16) else number).reshape(())


class MetricAccumulator:
    """One rank's sums over the micro-batches of a step or an evaluation."""

    def __init__(self, reports: bool, device: torch.device) -> None:
        """Ranks that see the same samples leave the counting to the one that `reports`."""
        self._reports, self._device = reports, device
        self._on_host: dict[str, float] = {}
        # Kept where they are, since a copy would make towers wait for each other.
        self._on_gpus: dict[tuple[str, torch.device], Tensor] = {}

    @property
    def sums(self) -> dict[str, Tensor | float]:
        sums: dict[str, Tensor | float] = dict(self._on_host)
        for (name, _), number in self._on_gpus.items():
            sums[name] = sums.get(name, 0) + number.to(self._device, non_blocking=self._device.type == "cuda")
        return sums

    def add(self, name: str, number: Tensor | float) -> None:
        if not self._reports:
            return
        if isinstance(number, Tensor) and number.is_cuda:
            key = name, number.device
            self._on_gpus[key] = self._on_gpus.get(key, 0) + number.detach().double().reshape(())
        else:
            self._on_host[name] = self._on_host.get(name, 0) + (
                number.item() if isinstance(number, Tensor) else number
            )

    def add_mean(self, name: str, mean: Mean) -> None:
        self.add(f"seen/{name}", 1)
        self.add(f"total/{name}", mean.total)
        self.add(f"count/{name}", mean.count)

    def add_loss(self, loss: Mean, samples: int) -> None:
        if samples:
            self.add("samples", samples)
            self.add_mean("loss", loss)

    def add_bad_samples(self, batch: Batch) -> None:
        for complaint in (each for micro in batch.rounds for each in micro.bad_samples if self._reports):
            print(f"oarlock: left out a sample: {complaint}", file=sys.stderr, flush=True)
            self.add("bad_samples", 1)

    def add_metrics(self, metrics: Any, samples: int) -> dict[str, WholeSet]:
        """Returns those that cannot be summed."""
        if not isinstance(metrics, Mapping):
            raise BadInput(f"metrics() should return a dict of names and values, not {_described(metrics)}")
        whole_sets = {}
        for name, value in metrics.items() if samples and self._reports else ():
            if not isinstance(name, str) or name in RESERVED_NAMES:
                raise BadInput(f"metrics() uses the name {name!r}, which Oarlock cannot report; rename it")
            if isinstance(value, WholeSet):
                whole_sets[name] = value
            elif value is not None:
                self.add_mean(name, as_mean(value, samples, f"the metric {name}"))
        return whole_sets


def means(sums: Mapping[str, float]) -> tuple[float, dict[str, float]]:
    """The loss and the metrics. One that counted nothing is NaN."""
    names = sorted(key.removeprefix("seen/") for key in sums if key.startswith("seen/"))
    found = {name: sums.get(f"total/{name}", 0.0) / (sums.get(f"count/{name}") or math.nan) for name in names}
    return found.pop("loss", math.nan), found
