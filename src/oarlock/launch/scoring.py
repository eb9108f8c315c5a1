"""What each rank runs for `evaluate` and `predict`. Results go back through JSON."""

import base64
import dataclasses
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock.checkpoint import folder, preprocessing, weights
from oarlock.checkpoint.files import writing
from oarlock.checkpoint.folder import Checkpoint
from oarlock.comm.world import World
from oarlock.config import resolve
from oarlock.config.training import BatchSettings, Values
from oarlock.errors import BadInput, listing
from oarlock.launch import exporting, remembered
from oarlock.launch.task_loading import TaskSource
from oarlock.task import Task
from oarlock.training import checkpointer, prediction_files, resolved_config
from oarlock.training import predict as predicting
from oarlock.training.evaluator import Evaluator, Scoring
from oarlock.training.resolved_config import ResolvedConfig
from oarlock.training.trainer import join


@dataclass(frozen=True)
class Choice:
    """The weights at `path`: a checkpoint, a weights file, or the folder of a run or a federation."""

    path: Path
    best: bool

    def locate(self, world: World) -> Path:
        def find() -> str:
            if self.best:
                return str(exporting.best_file(self.path))
            final = self.path / "model.safetensors"
            has_no_checkpoint = remembered.is_federation(self.path) or (
                remembered.Run.at(self.path).recipe and not folder.steps_saved(self.path)
            )
            return str(
                final if has_no_checkpoint and final.is_file() else weights.locate(self.path, world.say)
            )

        return Path(world.on_first_rank(find))

    def describing(self, located: Path) -> Checkpoint | None:
        """The checkpoint with the settings of these weights. A resume may have changed them since the best step."""
        if self.best and (step := exporting.step_of(located)) is not None:
            with suppress(BadInput):
                return Checkpoint.open(folder.step_folder(self.path, step))
        return checkpointer.describing(located)


def _as_trained(training: remembered.Training, explicit: Values) -> Values:
    """The training run's batch sizes and precision, for explicit settings to override."""
    saved = resolve.only(resolved_config.saved_layers(training)[0], resolve.names(BatchSettings))
    resolved = {key: value for key, value in training.get("resolved", {}).items() if key != "lr_factor"}
    if explicit.keys() & {"batch_size", "batch_size_per_rank"}:
        resolved.pop("micro_batch_size", None)
    return resolve.layered(saved, resolved)


@contextmanager
def _trained(
    source: TaskSource, explicit: Values, choice: Choice, world: World, split: str | None, predicts: bool
) -> Iterator[Evaluator]:
    """Yield an evaluator that holds the chosen weights. Without `split`, it takes the first that there is."""
    located, run = choice.locate(world), remembered.Run.at(choice.path)
    checkpoint, stored = choice.describing(located), weights.open_weights(located)
    training = checkpoint.training if checkpoint else run.recipe if run.record else None
    task = run.make_task(source, explicit, training, stored.preprocessing_state, world.say_once)
    if predicts:
        # Engine.predict keeps a built-in task's plain output.
        getattr(task, "_predict_with_ids", lambda: None)()
    config = ResolvedConfig(
        task, resolve.layered(_as_trained(training, explicit) if training else {}, explicit)
    )
    scoring = Scoring([split] if split else _default_splits(task, explicit), predicts)
    with closing(Evaluator(task, config, world, scoring=scoring)) as evaluator:
        evaluator.load_weights(stored)
        if stored.untrained:
            world.say_once(
                f"warning: each silo kept its own {listing(stored.untrained)}, untrained here; use a silo's model"
            )
        step = exporting.step_of(located) if choice.best else None
        if checkpoint and (
            stored.path == checkpoint.path or checkpoint.training["progress"]["steps"] == step
        ):
            evaluator.state.load(checkpoint)
        elif step is not None:
            evaluator.state.steps = step
            evaluator.state.epochs_done = exporting.scores_at(choice.path, step).get("epoch", 0)
        yield evaluator


def _default_splits(task: Task, explicit: Values) -> Sequence[str]:
    """The splits to try. Only a task with stored preprocessing gets "predict": others need training data."""
    stands_alone = type(task).load_preprocessing_state is not Task.load_preprocessing_state
    if not (stands_alone and (data := remembered.arguments_in(explicit).get("data_dir"))):
        return ["val"]
    # Of one file the user wants every row, not those that training held out.
    return ["predict", "val"] if Path(str(data)).is_file() else ["val", "predict"]


@contextmanager
def _untrained(source: TaskSource, explicit: Values, world: World, split: str) -> Iterator[Evaluator]:
    """Yield an evaluator that holds the weights that training would start from."""
    config = ResolvedConfig(task := source.make(explicit), explicit)
    with closing(Evaluator(task, config, world, scoring=Scoring([split], untrained=True))) as evaluator:
        evaluator.load_first_weights()
        world.say("no checkpoint is named, so this scores the model as it is before training")
        yield evaluator


def evaluate(source: TaskSource, explicit: Values, choice: Choice | None, split: str) -> dict[str, Any]:
    """Score the chosen weights, or else the untrained model. Returns `Report`'s fields."""
    world = join(explicit)
    with (
        _trained(source, explicit, choice, world, split, predicts=False)
        if choice
        else _untrained(source, explicit, world, split)
    ) as evaluator:
        if (report := evaluator.evaluate(split=split)) is None:
            has_data = "data_dir" in remembered.arguments_in(explicit)
            raise BadInput(
                f'there is nothing to score: dataset("{split}") returned None; choose another with --split'
                + (", and give --data-dir the folder that holds that split" if has_data else "")
            )
        return dataclasses.asdict(report)


def predict(
    source: TaskSource, explicit: Values, choice: Choice, split: str | None, output: Path | None
) -> int | str:
    """Run the model over a split. Returns the number of samples that rank 0 wrote to `output`.

    Without `output`, returns the predictions, for `decoded`.
    """
    world = join(explicit)
    if output:
        world.on_first_rank(lambda: prediction_files.check_file(output))
    with (
        _trained(source, explicit, choice, world, split, predicts=True) as evaluator,
        closing(evaluator.predict(evaluator.scored_split())) as batches,
    ):
        classes = weights.class_names_in((preprocessing.of_task(evaluator.task) or {}).get(weights.CLASSES))
        if output is None:
            rows = predicting.joined(list(batches))
            if prediction_files.has_classes(rows, classes):
                rows.setdefault(weights.CLASSES, classes)
            return base64.b64encode(predicting.encoded(rows)).decode()
        if world.rank == 0:
            with writing(output):
                samples = prediction_files.write_file(batches, output, classes)
        else:
            deque(batches, maxlen=0)
        return int(world.on_first_rank(lambda: samples))


def decoded(result: str) -> Any:
    return predicting.decoded(base64.b64decode(result))
