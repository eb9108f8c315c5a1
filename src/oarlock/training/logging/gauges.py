"""What a training line says about the hardware: throughput, peak memory and model FLOPs utilisation (MFU)."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.comm import memory
from oarlock.config import gpus
from oarlock.data.batch import Batch, MicroBatch
from oarlock.data.shares import Dealer
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.model import ParallelModel
from oarlock.training.logging.flops import FlopCounter, token_ids
from oarlock.training.logging.profiler import Profiler


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def _tokens(micro: MicroBatch) -> int:
    """Count the input tokens, without padding if an attention mask on the host shows it."""
    if (ids := token_ids(micro.data)) is None:
        return 0
    mask = micro.data.get("attention_mask") if isinstance(micro.data, Mapping) else None
    is_usable = isinstance(mask, Tensor) and mask.is_cpu and mask.shape == ids.shape
    return int(mask.count_nonzero()) if mask is not None and is_usable else ids.numel()


class Gauges:
    """Measures the steps since the last `lap`, without the time spent on callbacks, evaluation and saving."""

    def __init__(self, model: ParallelModel, mesh: Mesh, profiler: Profiler) -> None:
        self._mesh, self._precision = mesh, model.precision.name
        self._devices = list(dict.fromkeys(model.towers.devices)) if model.towers else [mesh.world.device]
        self._has_tokens = mesh.reports and any(
            isinstance(each, nn.Embedding) for each in model.module.modules()
        )
        is_known = gpus.peak_flops(device_name(mesh.world.device), self._precision)
        self._flops = profiler.flops = FlopCounter(model.head) if is_known else None
        self._sums: dict[str, float] = defaultdict(float)
        self.earlier_tokens = 0
        """Of all ranks, up to the last `lap`."""
        self._last: dict[str, float] = {}
        self._dealer: Dealer | None = None
        self._since, self._waited = time.perf_counter(), 0.0

    def timed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield `batches`. Call `stepped` after each one's step."""
        self._since = asked = time.perf_counter()
        for batch in batches:
            self._waited = time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def resume(self) -> None:
        """Leave out the time since the last step."""
        self._since = time.perf_counter()

    def stepped(self, batch: Batch) -> None:
        real, now, sums = [micro for micro in batch.rounds if micro.samples], time.perf_counter(), self._sums
        sums["seconds"] += now - self._since
        sums["waited"] += self._waited
        sums["samples"] += batch.samples
        sums["own_samples"] += sum(micro.samples for micro in real) * self._mesh.reports
        sums["tokens"] += sum(map(_tokens, real)) if self._has_tokens else 0
        sums["flops"] += sum(map(self._flops.of, real)) if self._flops else 0
        self._since, self._dealer = now, batch.dealer or self._dealer

    def so_far(self) -> dict[str, float]:
        """What one rank knows by itself, over what all knew at the last `lap`."""
        seconds = max(self._sums["seconds"], 1e-9)
        pace = {
            "samples_per_second": self._sums["samples"] / seconds,
            "data_wait": self._sums["waited"] / seconds,
        }
        return {"peak_memory": max(map(memory.peak, self._devices))} | self._last | pace

    def lap(self) -> dict[str, Any]:
        """Return the measurements over all ranks, and start new ones. All ranks call it together."""
        sums, everyone, self._last = self._sums, self._mesh.world.everyone, {}
        gauges, seconds = self.so_far(), max(sums["seconds"], 1e-9)
        mine = [
            gauges.pop("peak_memory"),
            sums["own_samples"],
            sums["tokens"],
            sums["flops"],
            self._peak_flops(),
        ]
        used, samples, tokens, flops, peaks = zip(*everyone.all_gather_json(mine), strict=True)
        self._last["peak_memory"] = max(used)
        if any(tokens):
            self._last["tokens_per_second"] = sum(tokens) / seconds
            self._last["tokens_seen"] = self.earlier_tokens = self.earlier_tokens + int(sum(tokens))
        if all(peaks) and any(flops):
            self._last["mfu"] = sum(flops) / seconds / sum(peaks)
        sums.clear()
        shares = (
            {"rank_shares": list(self._dealer.measured)} if self._dealer and self._dealer.measured else {}
        )
        return gauges | {"samples_per_second": sum(samples) / seconds} | self._last | shares

    def tokens_seen(self) -> int:
        """Since the start of the run. All ranks call it together."""
        return self.earlier_tokens + int(sum(self._mesh.world.everyone.all_gather_json(self._sums["tokens"])))

    def _peak_flops(self) -> float:
        precision: str = self._precision
        cudnn: Any = torch.backends.cudnn
        # cuDNN uses TF32 unless it is told not to.
        convolves = self._flops and self._flops.convolves and cudnn.conv.fp32_precision == "tf32"
        if precision == "fp32" and (convolves or torch.backends.cuda.matmul.fp32_precision == "tf32"):
            precision = "tf32"
        peaks = [gpus.peak_flops(device_name(each), precision) or 0 for each in self._devices]
        return sum(peaks) if all(peaks) else 0
