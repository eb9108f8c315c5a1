"""Compute the loss and metrics over a data set. Each sample counts once, on any number of ranks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from oarlock.comm import serialization
from oarlock.comm.group import Group
from oarlock.data.batch import Batch
from oarlock.errors import BadInput
from oarlock.parallel.mesh import Mesh
from oarlock.task import Mean, WholeSet
from oarlock.training.executors.sequential import Executor
from oarlock.training.forward import ForwardLoss
from oarlock.training.metrics import MetricAccumulator, ScalarReducer
from oarlock.training.reports import Report, as_float
from oarlock.training.state import TrainState


class WholeSets:
    """Collects the tensors of `WholeSet` metrics, such as AUC, which need all samples at once."""

    def __init__(self) -> None:
        self._functions: dict[str, Callable[..., Any]] = {}
        self._rows: dict[str, list[tuple[tuple[int, int], list[Tensor]]]] = defaultdict(list)

    def add(self, place: tuple[int, int], metrics: Mapping[str, Mean | WholeSet]) -> None:
        for name, metric in metrics.items():
            if isinstance(metric, Mean):
                continue
            if not metric.tensors or not all(
                isinstance(rows, Tensor) and rows.ndim for rows in metric.tensors
            ):
                raise BadInput(f"the WholeSet metric {name} needs tensors with a row for each sample")
            self._functions[name] = metric.function
            self._rows[name].append((place, [kept(rows) for rows in metric.tensors]))

    def results(self, group: Group) -> dict[str, float]:
        """Gather the tensors, and compute each metric once, on the lowest rank that has its function."""
        names = group.all_gather_json(list(self._rows))
        if not any(names):
            return {}
        messages = group.all_gather_bytes(serialization.encode(dict(self._rows)))
        mine = {}
        for name in set(names[group.rank]).difference(*names[: group.rank]):
            received = (
                serialization.decode(message, torch.device("cpu")).get(name, []) for message in messages
            )
            chunks = sorted((chunk for each in received for chunk in each), key=lambda chunk: chunk[0])
            columns = zip(*(tensors for _, tensors in chunks), strict=True)
            value = self._functions[name](*(torch.cat(column) for column in columns))
            mine[name] = as_float(value, f"the function of the WholeSet metric {name} returned")
        return dict(sorted(item for each in group.all_gather_json(mine) for item in each.items()))


def kept(rows: Tensor) -> Tensor:
    """Copy a tensor to the CPU, widening half precision to float32."""
    # A copy, so that a view does not keep its whole output alive; and NumPy has no bfloat16.
    dtype = torch.float32 if rows.dtype in (torch.bfloat16, torch.float16) else rows.dtype
    return rows.detach().to("cpu", dtype, copy=True)


def evaluate(
    batches: Iterable[Batch],
    executor: Executor,
    forward_loss: ForwardLoss,
    reducer: ScalarReducer,
    mesh: Mesh,
    state: TrainState,
    seed: int,
) -> Report:
    """Run one pass over `batches` in evaluation mode. Every rank gets the same report."""
    sums, whole_sets = MetricAccumulator(mesh), WholeSets()
    with executor.evaluating():
        for batch in batches:
            sums.add_bad_samples(batch)
            for micro, loss in executor.forward_only(batch, forward_loss, (seed, "val", batch.number)):
                sums.add(loss, micro.samples)
                if mesh.reports:
                    whole_sets.add((batch.number, micro.index), loss.metrics)
        stats = reducer.start(sums).read()
        metrics = {name: each.mean for name, each in stats.metrics.items()} | whole_sets.results(
            mesh.world.everyone
        )
    totals = {"loss": stats.loss, **stats.metrics} if stats.samples else {}
    return Report(
        "val",
        state.steps,
        state.epoch,
        stats.loss.mean,
        stats.samples,
        metrics,
        bad_samples=stats.bad_samples,
        counts={name: each.count for name, each in totals.items()},
    )
