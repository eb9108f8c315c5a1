"""Score a data set. Each sample counts once, however it divides among the ranks."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oarlock import seeds
from oarlock.comm import serialization
from oarlock.comm.group import Group
from oarlock.data.batch import Batch, MicroBatch
from oarlock.errors import BadInput
from oarlock.parallel.model import LaidOut
from oarlock.task import WholeSet
from oarlock.training import consistency
from oarlock.training.executors import pipeline as pipelined
from oarlock.training.forward import LastPass, whole
from oarlock.training.metrics import MetricAccumulator, means
from oarlock.training.reports import Report
from oarlock.training.trainer import Job


class WholeSets:
    """The rows of the metrics that need all samples at once."""

    def __init__(self) -> None:
        self._functions: dict[str, Callable[..., Any]] = {}
        self._rows: dict[str, list[tuple[tuple[int, int], list[Tensor]]]] = defaultdict(list)

    def add(self, place: tuple[int, int], metrics: dict[str, WholeSet]) -> None:
        for name, metric in metrics.items():
            if not metric.tensors or not all(
                isinstance(rows, Tensor) and rows.ndim for rows in metric.tensors
            ):
                raise BadInput(f"the WholeSet metric {name} needs tensors with a row for each sample")
            self._functions[name] = metric.function
            self._rows[name].append((place, [kept(rows) for rows in metric.tensors]))

    def results(self, group: Group) -> dict[str, float]:
        """Each function runs once, on the first rank that has seen it."""
        names = group.all_gather_json(list(self._rows))
        if not any(names):
            return {}
        messages = group.all_gather_bytes(serialization.encode(dict(self._rows)))
        mine = {}
        for name in set(names[group.rank]).difference(*names[: group.rank]):
            received = (
                serialization.decode(message, torch.device("cpu")).get(name, []) for message in messages
            )
            pieces = sorted((piece for each in received for piece in each), key=lambda piece: piece[0])
            columns = zip(*(tensors for _, tensors in pieces), strict=True)
            mine[name] = float(self._functions[name](*(torch.cat(column) for column in columns)))
        return dict(sorted(item for each in group.all_gather_json(mine) for item in each.items()))


def kept(rows: Tensor) -> Tensor:
    # A copy, so that a view does not keep its whole output alive; and NumPy has no bfloat16.
    dtype = torch.float32 if rows.dtype in (torch.bfloat16, torch.float16) else rows.dtype
    return rows.detach().to("cpu", dtype, copy=True)


@contextmanager
def evaluating(laid_out: LaidOut) -> Iterator[None]:
    """Afterwards each module is back in its own mode, so a frozen BatchNorm stays frozen."""
    modes = [(module, module.training) for module in laid_out.model.modules()]
    laid_out.model.eval()
    laid_out.begin_passes()
    laid_out.seeds.in_evaluation = True
    try:
        with torch.no_grad():
            yield
    finally:
        laid_out.seeds.in_evaluation = False
        laid_out.buffers.restore()
        if laid_out.sharding:
            laid_out.sharding.release()
        for module, training in modes:
            module.training = training


def each_pass(job: Job, batch: Batch, last_pass: LastPass) -> Iterator[tuple[MicroBatch, Any]]:
    """This rank's micro-batches, each with its result. In a pipeline, only the last stage has any."""
    key = (job.settings.seed, "val", batch.number)
    if pipeline := job.laid_out.pipeline:
        yield from pipelined.evaluate(job, pipeline, batch, key, last_pass)
        return
    for micro, _ in job.passes.each(batch):
        job.laid_out.seeds.begin_pass(*key, micro.index)
        with job.laid_out.running(micro.index):
            result = last_pass(micro, whole)
        yield micro, result


def evaluate(job: Job) -> Report | None:
    consistency.take(job.world.everyone, "evaluate()")
    if (feed := job.loaders.of("val")) is None:
        return None
    measures, whole_sets = MetricAccumulator(job.mesh.reports, job.world.device), WholeSets()
    with evaluating(job.laid_out), seeds.generators_preserved(job.world.device):
        for batch in feed.epoch(0):
            measures.add_bad_samples(batch)
            for micro, (loss, unsummed) in each_pass(job, batch, partial(job.passes.forward, measures)):
                measures.add_loss(loss, micro.samples)
                whole_sets.add((batch.number, micro.index), unsummed)
            job.laid_out.end_step()
        sums = job.tally.sum(measures.sums)
        mean_loss, metrics = means(sums)
        metrics |= whole_sets.results(job.world.everyone)
    samples, bad = int(sums.get("samples", 0)), int(sums.get("bad_samples", 0))
    counts = {name.removeprefix("count/"): count for name, count in sums.items() if name.startswith("count/")}
    counts |= {name: 0.0 for name in ("loss", *metrics) if f"seen/{name}" in sums and name not in counts}
    return Report(
        "val",
        job.progress.steps,
        job.progress.epoch,
        mean_loss,
        samples,
        metrics,
        bad_samples=bad,
        counts=counts,
    )
