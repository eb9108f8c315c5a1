"""The user's ServerAggregator, in the coordinator's helper process. It holds all of a round's updates at once."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from oarlock.config.training import Values
from oarlock.federation.fedml import classes
from oarlock.federation.protocol import Outline
from oarlock.training.trainer import Job


class Aggregating:
    def __init__(self, job: Job, outline: Outline, extra: Values) -> None:
        self._job, self._outline = job, outline
        self._args = classes.arguments(job, extra, 0)
        model = classes.plain_model(job).to(next(job.laid_out.model.parameters()).dtype)
        self._aggregator = classes.find("aggregator", extra["aggregator"])(model, self._args)

    def combine(
        self, files: dict[str, str], updates: Sequence[tuple[float, str]], number: int, path: Path
    ) -> None:
        aggregator, self._args.round_idx = self._aggregator, number - 1
        aggregator.set_model_params(classes.state_in(files, self._outline))
        weighted: Any = [
            (
                int(weight) if weight.is_integer() else weight,
                classes.state_in(files | {"model": update}, self._outline),
            )
            for weight, update in updates
        ]
        weighted = (classes.call(aggregator, "on_before_aggregation", weighted) or [weighted])[0]
        combined = aggregator.aggregate(weighted)
        aggregator.set_model_params(classes.call(aggregator, "on_after_aggregation", combined) or combined)
        classes.call(aggregator, "assess_contribution")
        classes.write_state(aggregator.get_model_params(), self._outline, path)

    def test(self, files: dict[str, str]) -> None:
        """For what it prints or logs by itself."""
        job = self._job
        self._aggregator.set_model_params(classes.state_in(files, self._outline))
        data = DataLoader(job.loaders.dataset("val"), job.settings.batch_size, collate_fn=job.task.collate)
        classes.call(self._aggregator, "test", data, job.world.device, self._args)
