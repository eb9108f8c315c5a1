"""Small tables, and what a silo tells of them."""

import csv
from pathlib import Path

from oarlock.federation.statistics.disclosure import disclosed
from oarlock.federation.statistics.measure import measure
from oarlock.federation.statistics.messages import DataStatistics
from oarlock.tasks.table import Table
from oarlock.training.evaluator import Evaluator, Scoring
from oarlock.training.resolved_config import ResolvedConfig
from oarlock.training.trainer import join


def write(path="t.csv", /, **columns):
    Path(path).parent.mkdir(exist_ok=True)
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def told(path, level="all", least=5, splits=("train", "val"), **arguments):
    """As it arrives at the coordinator. The target is y, and no rows are held out unless asked for."""
    task = Table(path, **{"target": "y", "val_fraction": 0} | arguments)
    # It is JSON on its way from the silo's ranks, too.
    whole = DataStatistics.model_validate_json(measure(task, 0, splits).model_dump_json())
    return DataStatistics.model_validate_json(disclosed(whole, level, least).model_dump_json())


def scored_alone(task, coordinator):
    """The report of a site that only evaluates, on untrained weights."""
    coordinator.model()
    task.load_preprocessing_state(coordinator.preprocessing_state())
    config = ResolvedConfig(task, {})
    evaluator = Evaluator(
        task, config, join({}, remark_on_device=False), weights_follow=True, scoring=Scoring()
    )
    try:
        return evaluator.evaluate()
    finally:
        evaluator.close()
