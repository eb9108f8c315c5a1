"""Compute the loss and metrics over a dataset. Each sample counts once, on any number of ranks."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock import tallies
from oarlock.comm import serialization
from oarlock.comm.group import Group
from oarlock.data.batch import Batch
from oarlock.errors import BadInput
from oarlock.parallel.mesh import Mesh
from oarlock.task import Mean, WholeSet
from oarlock.training.executors.sequential import Executor
from oarlock.training.forward import ForwardLoss
from oarlock.training.metrics import MetricAccumulator, ScalarReducer, Total
from oarlock.training.reports import RESERVED_NAMES, Report, as_float
from oarlock.training.state import TrainState

Column = Tensor | list[str]


class WholeSets:
    """Collects the tensors and strings of `WholeSet` metrics, such as AUC, which need all samples at once."""

    def __init__(self, with_tallies: bool = False) -> None:
        self._with_tallies = with_tallies
        self.tallies: dict[str, Any] = {}
        self._functions: dict[str, Callable[..., Any]] = {}
        self._rows: dict[str, list[tuple[tuple[int, int], list[Column]]]] = defaultdict(list)

    def add(self, place: tuple[int, int], metrics: Mapping[str, Mean | WholeSet]) -> None:
        for name, metric in metrics.items():
            if isinstance(metric, Mean):
                continue
            if not metric.tensors:
                raise _no_rows(name)
            self._functions[name] = metric.function
            self._rows[name].append((place, [_column(rows, name) for rows in metric.tensors]))

    def results(self, group: Group, taken: Collection[str] = ()) -> dict[str, float]:
        """Gather the rows, and compute each metric once, on the lowest rank that has its function.

        `taken` has the names of the other metrics.
        """
        names = group.all_gather_json(list(self._rows))
        if not any(names):
            return {}
        messages = group.all_gather_bytes(serialization.encode(dict(self._rows)))
        mine, counted = {}, {}
        if due := set(names[group.rank]).difference(*names[: group.rank]):
            received = [serialization.decode(message, torch.device("cpu")) for message in messages]
            for name in sorted(due):
                chunks = sorted(
                    (chunk for each in received for chunk in each.get(name, [])), key=itemgetter(0)
                )
                columns = zip(*(columns for _, columns in chunks), strict=True)
                function, joined = self._functions[name], list(map(_joined, columns))
                mine[name] = _named_values(function(*joined), name)
                if self._with_tallies and (tally := tallies.of(function, joined)):
                    counted[name] = tally
        if self._with_tallies:
            self.tallies = {
                name: tally for each in group.all_gather_json(counted) for name, tally in each.items()
            }
        values: dict[str, float] = {}
        for name, found in sorted(item for each in group.all_gather_json(mine) for item in each.items()):
            if twice := found.keys() & {*values, *taken}:
                raise BadInput(
                    f"the WholeSet metric {name} reports {min(twice)}, and so does another metric; rename one"
                )
            values |= found
        return values


def _no_rows(name: str) -> BadInput:
    return BadInput(
        f"the WholeSet metric {name} needs tensors with a row for each sample, or lists of strings"
    )


def _column(rows: object, name: str) -> Column:
    if isinstance(rows, Tensor) and rows.ndim:
        return kept(rows)
    if isinstance(rows, np.ndarray):
        rows = rows.tolist()
    if isinstance(rows, list | tuple) and all(isinstance(each, str) for each in rows):
        # Ranks cannot exchange subclasses of str.
        return [str(each) for each in rows]
    raise _no_rows(name)


def _joined(chunks: Sequence[Any]) -> Column:
    return torch.cat(list(chunks)) if isinstance(chunks[0], Tensor) else list(itertools.chain(*chunks))


def _named_values(value: Any, name: str) -> dict[str, float]:
    """Convert what the function of the metric `name` returned to floats, under the names to report."""
    origin = f"the function of the WholeSet metric {name} returned"
    values = {}
    for key, number in value.items() if isinstance(value, Mapping) else [(name, value)]:
        if not isinstance(key, str) or key in RESERVED_NAMES:
            raise BadInput(f"{origin} the name {key!r}, which Oarlock cannot report; rename it")
        # Those of `oarlock.metrics` may serve as the function, or be called in it.
        if isinstance(number, WholeSet):
            number = number.function(*number.tensors)
        elif isinstance(number, Mean):
            number = Total(as_float(number.total, origin), as_float(number.count, origin)).mean
        values[key] = as_float(number, origin)
    return values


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
    is_repeat: bool = False,
    with_tallies: bool = False,
) -> Report:
    """Run one pass over `batches` in evaluation mode. Every rank gets the same report.

    `is_repeat` says that another data-parallel rank has the same batches, and counts them.
    """
    sums, whole_sets = MetricAccumulator(mesh), WholeSets(with_tallies)
    with executor.evaluating():
        for batch in batches:
            if not is_repeat:
                sums.add_bad_samples(batch)
            for micro, loss in executor.forward_only(batch, forward_loss, (seed, "val", batch.number)):
                if is_repeat:
                    continue
                sums.add(loss, micro.samples)
                if mesh.reports:
                    whole_sets.add((batch.number, micro.index), loss.metrics)
        stats = reducer.start(sums).read()
        metrics = {name: each.mean for name, each in stats.metrics.items()}
        metrics |= whole_sets.results(mesh.world.everyone, taken=metrics)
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
        tallies=whole_sets.tallies,
    )
