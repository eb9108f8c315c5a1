"""The coordinator's own copy of the model, which lives in a worker process.

It makes the initial weights, evaluates the global model if the coordinator has validation data, and exports the
final model. `CoordinatorRun` calls its methods by name, through JSON; `files` holds the paths of the "frozen" and
the "model" tensors.
"""

from pathlib import Path
from typing import Any

from oarlock.checkpoint import preprocessing
from oarlock.config import federation, resolve
from oarlock.config.training import Settings, Values
from oarlock.errors import BadInput
from oarlock.federation import array_silo, task_model
from oarlock.federation.array_silo import ArraySilo
from oarlock.federation.fedml.classes import FedMLAggregator
from oarlock.federation.protocol import LocalRule
from oarlock.federation.strategies import local
from oarlock.launch.task_loading import TaskSource
from oarlock.seeds import seeded
from oarlock.task import Task
from oarlock.training import resolved_config, weight_loading
from oarlock.training.evaluator import Evaluator
from oarlock.training.optim import factory, schedules
from oarlock.training.resolved_config import ResolvedConfig
from oarlock.training.trainer import join


def make_server_model(source: TaskSource, explicit: Values) -> "TaskServerModel | ArrayServerModel":
    extra = resolve.only(explicit, federation.OF_FEDML)
    explicit = resolve.only(explicit, resolve.names(Settings))
    made: Any = source.make(explicit)
    return (
        ArrayServerModel(made, explicit)
        if isinstance(made, ArraySilo)
        else TaskServerModel(made, explicit, extra)
    )


class TaskServerModel:
    """The server model of a `Task`."""

    def __init__(self, task: Task, explicit: Values, extra: Values) -> None:
        self._task, self._explicit, self._extra = task, explicit, extra
        self._aggregator: FedMLAggregator | None = None

    def describe(
        self, rule: LocalRule, fresh: bool, may_score: bool, state: preprocessing.State | None
    ) -> dict[str, Any]:
        """Build the model, check the settings against it, and return its schema and the task's defaults.

        `fresh` is false when a run resumes, and needs no initial weights. `state` is that run's preprocessing.
        """
        world = join(self._explicit, remark_on_device=False)
        if fresh:
            state = weight_loading.first_preprocessing(self._task, self._explicit, world)
        preprocessing.restore(self._task, state)
        config = ResolvedConfig(self._task, self._explicit)
        federation.check_recipe(config.settings, world.say)
        self._evaluator = evaluator = Evaluator(self._task, config, world, weights_follow=not fresh)
        if not evaluator.model.spec.trainable:
            raise BadInput("the model has no trainable parameters; set requires_grad on some in model()")
        if type(self._task).optimizer is Task.optimizer:
            local.check_optimizer(rule, evaluator.settings.optimizer)
            # Built only to check the flags, so that their author sees a mistake before any silo does.
            factory.make_optimizers(
                self._task, evaluator.model.module, evaluator.settings, evaluator.config.explicit
            )
        if type(self._task).schedule is Task.schedule:
            schedules.built_in_factor(evaluator.settings, evaluator.config.explicit, (1000, 100))
        if fresh:
            evaluator.load_first_weights()
        elif evaluator.frozen.quantized_count:
            evaluator.load_base()
        self._schema = task_model.schema_of(evaluator)
        if any(spec.dtype in ("BF16", "F16") for spec in self._schema.of("parameter").values()):
            world.say(
                "model() is in half precision, so each round is rounded to that; --precision fp32 avoids it"
            )
        if "aggregator" in self._extra:
            self._aggregator = FedMLAggregator(evaluator, self._schema, self._extra)
        own = resolved_config.defaults_of(self._task)
        defaults = resolve.only(own, federation.SHARED)
        if "batch_size_per_rank" in own:
            defaults["batch_size"] = own["batch_size_per_rank"]
        if by_ranks := sorted(own.keys() & federation.BY_RANKS):
            world.say(f"for the task's {' and '.join(by_ranks)}, each silo counts as one rank")
        return {
            "outline": self._schema.model_dump(),
            "defaults": resolve.as_json(defaults),
            "scores": may_score and self._has_data(),
            "assets": evaluator.assets is not None,
            "lora_alpha": evaluator.assets and evaluator.assets.lora_alpha,
            "preprocessing": preprocessing.of_task(self._task),
        }

    def _has_data(self) -> bool:
        try:
            return self._evaluator.loaders.of("val") is not None
        except Exception as error:  # the user's code may look for its data in any way
            self._evaluator.world.say(f"the coordinator has no validation data of its own ({error})")
            return False

    def write_first(self, files: dict[str, str]) -> None:
        """Write the initial weights."""
        task_model.write_tensors(self._evaluator, self._schema.of("frozen"), Path(files["frozen"]))
        task_model.write_tensors(
            self._evaluator, self._schema.of("parameter", "buffer"), Path(files["model"])
        )

    def score(self, files: dict[str, str]) -> dict[str, Any] | None:
        """Evaluate the global model on the coordinator's validation data."""
        for path in files.values():
            task_model.load_tensors(self._evaluator, path)
        if self._aggregator:
            self._aggregator.test(files)
        return task_model.scored(self._evaluator)

    def combine(
        self, files: dict[str, str], updates: list[tuple[float, str]], number: int, path: str
    ) -> None:
        """Aggregate the round's updates with the user's FedML `ServerAggregator`, and write the result to `path`."""
        assert self._aggregator
        self._aggregator.combine(files, updates, number, Path(path))

    def publish(self, files: dict[str, str], folder: str) -> None:
        """Export the final model, with its Hugging Face files."""
        task_model.publish_for(self._evaluator, files, self._schema, Path(folder))


class ArrayServerModel:
    """The server model of an `ArraySilo`. Its methods mean what those of `TaskServerModel` do."""

    def __init__(self, silo: ArraySilo, explicit: Values) -> None:
        self._silo, self._explicit = silo, explicit

    def describe(self, rule: LocalRule, fresh: bool, may_score: bool, state: None) -> dict[str, Any]:
        federation.check_recipe(Settings(**self._explicit), lambda _: None)
        array_silo.check_rule(rule, self._explicit.get("sample_noise"))
        if unfit := self._explicit.keys() & {"init_from", "init_partial", "device"}:
            raise BadInput(
                f"{resolve.flag(min(unfit))} applies to a Task; an ArraySilo makes its own arrays()"
            )
        with seeded(self._explicit.get("seed", 0)):
            self._first = array_silo.tensors_of(self._silo.arrays(), "arrays()")
        self._schema = array_silo.schema_of(self._first)
        return {
            "outline": self._schema.model_dump(),
            "defaults": {},
            "scores": may_score and type(self._silo).score is not ArraySilo.score,
            "assets": False,
        }

    def write_first(self, files: dict[str, str]) -> None:
        array_silo.write_tensors({}, Path(files["frozen"]))
        array_silo.write_tensors(self._first, Path(files["model"]))

    def score(self, files: dict[str, str]) -> dict[str, Any] | None:
        return array_silo.scored(self._silo, files, self._schema)
