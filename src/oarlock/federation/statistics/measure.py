"""Measure a task's data at a silo."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from oarlock import seeds
from oarlock.errors import BadInput, OarlockError
from oarlock.federation.statistics import samples
from oarlock.federation.statistics.messages import DataStatistics, Split
from oarlock.task import Contract, Task


def measure(task: Task, seed: int, splits: Sequence[str] = ("train", "val")) -> DataStatistics:
    """The full statistics of a fresh task's data, which must pass through `disclosed` before they are sent.

    An error's message may quote the data, so it too should stay at the silo.
    """
    try:
        # A built-in task reads its files as they are, before any preprocessing.
        own = getattr(type(task), "_measure_files", None)
        if own and (found := own(task, seed, splits)) is not None:
            return DataStatistics.model_validate(found)
        return _from_samples(task, seed, splits)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(
            f"the data's statistics cannot be sent ({'.'.join(map(str, first['loc']))}: {first['msg']}); "
            "correct or leave out that column"
        ) from None


def _from_samples(task: Task, seed: int, splits: Sequence[str]) -> DataStatistics:
    datasets = {
        split: _after_model_if_needed(task, seed, lambda split=split: task.dataset(split))  # type: ignore[misc]
        for split in splits
    }
    contract = Contract()
    with suppress(Exception):  # names are a convenience here, and the join reports a broken contract()
        if isinstance(
            declared := _after_model_if_needed(task, seed, lambda: type(task).contract(task)), Contract
        ):
            contract = declared
    statistics = DataStatistics()
    for split, dataset in datasets.items():
        if dataset is None:
            setattr(statistics, split, Split(samples=0))
            continue
        is_first = statistics.rows is None
        with seeds.seeded(seed):
            drawn = samples.draw(dataset, seeds.derive(seed, "statistics", split), with_inputs=is_first)
        counted, target = samples.labels_of(dataset, drawn, contract.classes)
        setattr(statistics, split, counted)
        if is_first:
            statistics.rows, statistics.is_sample = len(drawn.labels), len(drawn.labels) != drawn.total
            statistics.columns, statistics.target = samples.columns_of(drawn, contract.columns), target
    return statistics


def _after_model_if_needed(task: Task, seed: int, call: Callable[[], Any]) -> Any:
    """In training `model()` runs first, and some tasks rely on that. It can be slow, so try without."""
    try:
        with seeds.seeded(seed):
            return call()
    except OarlockError:
        raise
    except Exception:  # the user's code may fail in any way
        with seeds.seeded(seed):
            task.model()
    with seeds.seeded(seed):
        return call()
