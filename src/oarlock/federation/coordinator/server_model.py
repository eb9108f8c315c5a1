"""The coordinator's own copy of the model, which lives in a worker process.

It makes the initial weights, evaluates the global model if the coordinator has validation data, and exports the
final model. `files` holds the paths of the "frozen", the "model" and any "local" tensors.
"""

from pathlib import Path
from typing import Any, Protocol

from pydantic import BaseModel

from oarlock.checkpoint import preprocessing
from oarlock.config import federation, resolve
from oarlock.config.training import Settings, Values
from oarlock.errors import BadInput, listing
from oarlock.federation import array_silo, contract, local_tensors, remote, task_model
from oarlock.federation.array_silo import ArraySilo
from oarlock.federation.fedml.classes import FedMLAggregator
from oarlock.federation.final_model import Export
from oarlock.federation.protocol import Metrics, ModelSchema, TaskIdentity
from oarlock.federation.statistics import fitting
from oarlock.federation.statistics.messages import DataStatistics
from oarlock.launch.task_loading import TaskSource
from oarlock.seeds import seeded
from oarlock.task import Task
from oarlock.training import resolved_config, weight_loading
from oarlock.training.evaluator import Evaluator
from oarlock.training.optim import factory, schedules
from oarlock.training.resolved_config import ResolvedConfig
from oarlock.training.trainer import join

Files = dict[str, str]
_ROLES: dict[str, Any] = {"frozen": ["frozen"], "model": ["parameter", "buffer"], "local": ["local"]}


class Resumed(BaseModel):
    """What a run that has closed a round keeps, whatever the task would say now."""

    preprocessing: dict[str, Any] | None
    local: list[str]


class Description(BaseModel):
    outline: ModelSchema
    task: TaskIdentity
    defaults: dict[str, Any] = {}
    """The task's defaults for the settings that the silos are sent."""
    of_the_best: dict[str, Any] = {}
    """The task's defaults for --best-metric and --patience."""
    scores: bool
    assets: bool = False
    optimizer: str | None = None
    """None if the task has its own, or takes its own steps."""
    lora_alpha: float | None = None
    preprocessing: dict[str, Any] | None = None


class ServerTask(Protocol):
    def needs_statistics(self) -> bool:
        """Whether the model can be built only from the silos' pooled statistics."""

    def describe(
        self, resumed: Resumed | None, may_score: bool, statistics: DataStatistics | None
    ) -> Description:
        """Build the model, and check the settings against it."""

    def write_first(self, files: Files) -> None:
        """Write the initial weights."""

    def score(self, files: Files) -> Metrics | None:
        """Evaluate the global model on the coordinator's validation data."""

    def combine(self, files: Files, updates: list[tuple[float, str]], number: int, path: str) -> None:
        """Aggregate the round's updates with the user's FedML `ServerAggregator`, and write the result to `path`."""

    def publish(self, files: Files, path: str, notes: dict[str, str]) -> None:
        """Export a final model, with its Hugging Face files."""


class InWorker:
    """What the worker process holds."""

    def __init__(self, source: TaskSource, values: Values) -> None:
        explicit = resolve.only(values, resolve.names(Settings) - federation.OF_THE_BEST)
        made: Any = source.make(explicit)
        kind = ArrayServerModel if isinstance(made, ArraySilo) else TaskServerModel
        self._model = kind(made, source.made_with(explicit), explicit, values)

    def call(self, name: str, arguments: dict[str, Any]) -> Any:
        return remote.answer(ServerTask, self._model, name, arguments)


class TaskServerModel:
    """The `ServerTask` of a `Task`."""

    def __init__(self, task: Task, arguments: contract.Arguments, explicit: Values, values: Values) -> None:
        """`explicit` are the settings of training among `values`."""
        self._task, self._arguments, self._explicit, self._values = task, arguments, explicit, values
        self._aggregator: FedMLAggregator | None = None

    def needs_statistics(self) -> bool:
        return fitting.needs_statistics(self._task) and "init_from" not in self._explicit

    def describe(
        self, resumed: Resumed | None, may_score: bool, statistics: DataStatistics | None
    ) -> Description:
        self._evaluator = evaluator = self._build(resumed, statistics)
        world, schema = evaluator.world, task_model.schema_of(evaluator)
        local = (
            resumed.local
            if resumed
            else local_tensors.of_task(evaluator, schema, self._values.get("keep_local"))
        )
        self._schema = local_tensors.kept_local(schema, local)
        if unsaved := [name for name in evaluator.model.spec.unsaved if name in local]:
            world.say(f"the model's state_dict() leaves out {listing(unsaved)}, so each silo keeps its own")
        if any(spec.dtype in ("BF16", "F16") for spec in schema.of("parameter").values()):
            world.say(
                "model() is in half precision, so each round is rounded to that; --precision fp32 avoids it"
            )
        if "aggregator" in self._values:
            self._aggregator = FedMLAggregator(
                evaluator, self._schema, resolve.only(self._values, federation.OF_FEDML)
            )
        own = resolved_config.defaults_of(self._task)
        defaults = resolve.only(own, federation.SHARED)
        if "batch_size_per_rank" in own:
            defaults["batch_size"] = own["batch_size_per_rank"]
        if by_ranks := sorted(own.keys() & federation.BY_RANKS):
            world.say(f"for the task's {' and '.join(by_ranks)}, each silo counts as one rank")
        # Without the silos' local tensors, the global model is not one that anybody would use.
        scores = may_score and not local and self._has_data()
        return Description(
            outline=self._schema,
            task=local_tensors.identity_of(evaluator, self._arguments, "val", local),
            defaults=resolve.as_json(defaults),
            of_the_best=resolve.only(own, federation.OF_THE_BEST),
            scores=scores,
            assets=evaluator.assets is not None,
            optimizer=evaluator.settings.optimizer if type(self._task).optimizer is Task.optimizer else None,
            lora_alpha=evaluator.assets.lora_alpha if evaluator.assets else None,
            preprocessing=preprocessing.of_task(self._task),
        )

    def _build(self, resumed: Resumed | None, statistics: DataStatistics | None) -> Evaluator:
        task, world = self._task, join(self._explicit, remark_on_device=False)
        if statistics and "init_from" not in self._explicit:
            fitting.fit(task, statistics)
        state = (
            resumed.preprocessing
            if resumed
            else weight_loading.first_preprocessing(task, self._explicit, world)
        )
        preprocessing.restore(task, state)
        config = ResolvedConfig(task, self._explicit)
        federation.check_recipe(config.settings, world.say)
        evaluator = Evaluator(task, config, world, weights_follow=bool(resumed))
        if not evaluator.model.spec.trainable:
            raise BadInput("the model has no trainable parameters; set requires_grad on some in model()")
        if type(task).optimizer is Task.optimizer:
            # Built only to check the flags, so that their author sees a mistake before any silo does.
            factory.make_optimizers(
                task, evaluator.model.module, evaluator.settings, evaluator.config.explicit
            )
        if type(task).schedule is Task.schedule:
            schedules.built_in_factor(evaluator.settings, evaluator.config.explicit, (1000, 100))
        if not resumed:
            evaluator.load_first_weights()
        elif evaluator.frozen.quantized_count:
            evaluator.load_base()
        return evaluator

    def _has_data(self) -> bool:
        try:
            return self._evaluator.loaders.of("val") is not None
        except Exception as error:  # the user's code may look for its data in any way
            cause = str(error).partition(";")[0]
            self._evaluator.world.say(f"the coordinator has no validation data of its own ({cause})")
            return False

    def write_first(self, files: Files) -> None:
        for kind, path in files.items():
            task_model.write_tensors(self._evaluator, self._schema.of(*_ROLES[kind]), Path(path))

    def score(self, files: Files) -> Metrics | None:
        for path in files.values():
            task_model.load_tensors(self._evaluator, path)
        if self._aggregator:
            self._aggregator.test(files)
        self._evaluator.with_tallies = True
        return (found := task_model.scored(self._evaluator)) and found.model_copy(update={"tallies": {}})

    def combine(self, files: Files, updates: list[tuple[float, str]], number: int, path: str) -> None:
        assert self._aggregator
        self._aggregator.combine(files, updates, number, Path(path))

    def publish(self, files: Files, path: str, notes: dict[str, str]) -> None:
        Export(files, self._schema, Path(path), notes).write_for(self._evaluator)


class ArrayServerModel:
    """The `ServerTask` of an `ArraySilo`, which has no FedML aggregator and no files to export."""

    def __init__(
        self, silo: ArraySilo, arguments: contract.Arguments, explicit: Values, values: Values
    ) -> None:
        self._silo, self._arguments, self._explicit, self._values = silo, arguments, explicit, values

    def needs_statistics(self) -> bool:
        return False

    def describe(
        self, resumed: Resumed | None, may_score: bool, statistics: DataStatistics | None
    ) -> Description:
        federation.check_recipe(Settings(**self._explicit), lambda _: None)
        if unfit := self._explicit.keys() & {"init_from", "init_partial", "device"}:
            raise BadInput(
                f"{resolve.flag(min(unfit))} applies to a Task; an ArraySilo makes its own arrays()"
            )
        with seeded(self._explicit.get("seed", 0)):
            self._first = array_silo.tensors_of(self._silo.arrays(), "arrays()")
        schema = array_silo.schema_of(self._first)
        local = local_tensors.named_by(self._values.get("keep_local"), schema, {})
        self._schema = local_tensors.kept_local(schema, local)
        return Description(
            outline=self._schema,
            task=contract.identity_of(self._silo, self._arguments),
            scores=may_score and not local and type(self._silo).score is not ArraySilo.score,
        )

    def write_first(self, files: Files) -> None:
        for kind, path in files.items():
            array_silo.write_tensors(
                {name: self._first[name] for name in self._schema.of(*_ROLES[kind])}, Path(path)
            )

    def score(self, files: Files) -> Metrics | None:
        return array_silo.scored(self._silo, files, self._schema)
