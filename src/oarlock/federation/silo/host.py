"""The `Learner` on each of a silo's ranks. For each plan it makes a fresh task, and the learner that suits that."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from oarlock.comm.world import World
from oarlock.config import federation, resolve
from oarlock.config.training import Settings, Values
from oarlock.errors import BadInput
from oarlock.federation import contract, naming, remote
from oarlock.federation.array_silo import ArraySilo
from oarlock.federation.plan import RunConfig
from oarlock.federation.silo.array_learner import ArrayLearner
from oarlock.federation.silo.learner import Files, Learner, Prepared, Role, RunLearner
from oarlock.federation.silo.task_learner import TaskLearner
from oarlock.federation.silo.task_scorer import Placement, TaskScorer
from oarlock.federation.statistics.measure import measure
from oarlock.federation.statistics.messages import DataStatistics
from oarlock.federation.strategies import built_in
from oarlock.federation.strategies.base import Aggregator, Strategy
from oarlock.launch import remembered
from oarlock.launch.task_loading import TaskSource
from oarlock.training.loaders import Narrowing


class LearnerHost:
    def __init__(
        self,
        source: TaskSource,
        values: Values,
        world: World,
        algorithm: Aggregator | str | None = None,
        after_step: Callable[[], None] = lambda: None,
    ) -> None:
        """`algorithm` is the user's `Strategy`, or its file.py:Class, which is imported only if a plan asks for it."""
        self._source, self._values = source, resolve.only(values, resolve.names(Settings))
        self._of_fedml = resolve.only(values, federation.OF_FEDML | federation.OF_PARTITIONS)
        self._world, self._algorithm, self._after_step = world, algorithm, after_step
        # Made at once, so that a mistake in its arguments shows before the coordinator is up.
        self._unused: list[Any] = [source.make(self._values)]
        self._silo: tuple[str, Narrowing | None] = "", None
        self._learner: RunLearner | None = None
        self._made_for: tuple[str, Role] | None = None

    def become(self, silo: str, narrow: Narrowing | None = None) -> None:
        """Take on a silo's name, which seeds its data order, and optionally a subset of the data.

        A simulation's worker calls this again and again, to be one silo after another.
        """
        self._silo = silo, narrow
        if isinstance(self._learner, TaskScorer):
            self._learner.become(silo, narrow)

    def call(self, name: str, arguments: dict[str, Any]) -> Any:
        """Answer a `Learner`'s proxy."""
        return remote.answer(Learner, self if hasattr(self, name) else self._learner, name, arguments)

    def _task(self) -> Any:
        return self._unused.pop() if self._unused else self._source.make(self._values)

    def survey(self, seed: int, role: Role) -> DataStatistics | None:
        if isinstance(task := self._task(), ArraySilo):
            return None
        splits = ("val",) if role == "evaluate" else ("train", "val")
        return DataStatistics(**self._world.on_first_rank(lambda: measure(task, seed, splits).model_dump()))

    def prepare(self, run_config: RunConfig, role: Role) -> Prepared:
        if (wanted := (run_config.digest, role)) != self._made_for or self._learner is None:
            self.close()
            self._learner, self._made_for = self._make(run_config, role), wanted
        return self._learner.describe()

    def _make(self, run_config: RunConfig, role: Role) -> RunLearner:
        task, arguments = self._task(), self._source.made_with(self._values)
        if isinstance(task, ArraySilo):
            return ArrayLearner(task, run_config, role, self._silo[0], arguments)
        own = resolve.only(self._values, federation.FOR_JOIN)
        placement = Placement(own, self._world, *self._silo, self._after_step)
        if role == "evaluate":
            return TaskScorer(task, arguments, run_config, placement)
        kind: Callable[..., TaskLearner] = TaskLearner
        if self._of_fedml:
            from oarlock.federation.fedml import learners

            kind = partial(learners.learner_for, self._of_fedml)
        return kind(task, arguments, run_config, placement, self._strategy(run_config), role == "train alone")

    def _strategy(self, run_config: RunConfig) -> Strategy:
        if (due := run_config.strategy) is None:
            return built_in.named_in(run_config)
        own = self._algorithm and naming.own_aggregator(self._algorithm)
        if not (isinstance(own, Strategy) and type(own).__name__ == due.name):
            raise BadInput(
                f"the coordinator's algorithm is the Strategy {due.name}; give that in --algorithm FILE.py:{due.name}"
            )
        if contract.file_digest(type(own)) != due.file:
            self._world.say_once(f"warning: the file of {due.name} is not the same as the coordinator's")
        return own

    def publish(self, files: Files, path: str, notes: dict[str, str]) -> None:
        assert self._learner
        self._learner.publish(files, path, notes)
        self._world.on_first_rank(
            lambda: remembered.write_for_federation(Path(path).parent, self._source, self._values)
        )

    def close(self) -> None:
        if self._learner:
            self._learner.close()
            self._learner = None
