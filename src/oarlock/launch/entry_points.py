"""What each rank runs for `train`, `evaluate` and `predict`.

`api.py` hands one of these functions to the launcher, which calls it on every rank. Results go back through JSON.
"""

import dataclasses
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from oarlock.checkpoint import folder, preprocessing, weights
from oarlock.checkpoint.files import writing
from oarlock.comm import flight_recorder
from oarlock.comm.world import World
from oarlock.config import resolve
from oarlock.config.layout import AUTO
from oarlock.config.training import BatchSettings, Values
from oarlock.errors import BadInput
from oarlock.launch import auto_layout, local
from oarlock.launch.task_loading import TaskSource
from oarlock.task import Task
from oarlock.training import checkpointer, consistency, resolved_config, run_folder
from oarlock.training.banner import banner
from oarlock.training.evaluator import Evaluator
from oarlock.training.logging import rank_log
from oarlock.training.loop import Callback, Loop
from oarlock.training.predict import check_file, write_file
from oarlock.training.resolved_config import ResolvedConfig
from oarlock.training.trainer import Trainer, join
from oarlock.version import __version__


def _make_task(
    source: TaskSource, explicit: Values, earlier: dict[str, Any] | None, state: preprocessing.State | None
) -> Task:
    """Build the task. The arguments that an earlier run of the same task saved are defaults, so they need not be
    repeated.
    """
    if earlier and earlier["task"] == source.task_class().__name__ and not isinstance(source.named, Task):
        explicit = resolve.layered(resolved_config.saved_layers(earlier)[0], explicit)
    task = source.make(explicit)
    preprocessing.restore(task, state)
    return task


def train(source: TaskSource, explicit: Values, callbacks: Sequence[Callback]) -> dict[str, Any]:
    """Join the ranks, claim the run's folder, resume if asked to, and run the training loop. Returns `Result`'s
    fields.
    """
    world, name = join(explicit), source.task_class().__name__
    # Rank 0 decides, because a node that rejoins may have been started with --resume.
    start = resolve.as_json({key: explicit.get(key, False) for key in ("resume", "overwrite")})
    explicit = explicit | resolve.checked(world.on_first_rank(lambda: start))
    resume, overwrite = explicit["resume"], explicit["overwrite"]
    launch = os.environ.get(local.LAUNCH)

    def choose() -> tuple[str, bool]:
        own = run_folder.of_launch(launch, explicit.get("output_dir"), resume) if launch else None
        return str(own or run_folder.choose(name, explicit.get("output_dir"), resume)), own is not None

    chosen, is_restart = world.on_first_rank(choose)
    explicit = explicit | {"output_dir": (path := Path(chosen))}
    if is_restart:
        # An earlier attempt of this launch began the run, and may not have saved a checkpoint yet.
        resume = resume if isinstance(resume, Path) and not folder.steps_saved(path) else True
        explicit, overwrite = explicit | {"resume": resume, "overwrite": False}, resume is not True
    run = run_folder.RunFolder(path, name, world.say)
    with ExitStack() as cleanup:
        cleanup.callback(run.release)
        consistency.check_shared_folder(world, path)
        resumed = checkpointer.agreed(world, lambda: run.claim(resume, overwrite))
        begun = world.on_first_rank(run.saved_config) if resume and not resumed else None
        earlier, state = resumed.training if resumed else begun, preprocessing.in_checkpoint(resumed)
        task = _make_task(source, explicit, earlier, state)
        if explicit.get("layout") == AUTO:
            # The planner gets its own instance: a task that has seen fake tensors may keep them.
            trial = _make_task(source, explicit, earlier, state)
            explicit = explicit | auto_layout.chosen(trial, explicit, world, resumed)
        trainer = Trainer(task, ResolvedConfig(task, explicit, resumed, begun=begun), world, resumed)
        cleanup.callback(trainer.close)
        _check_data(trainer)
        trainer.config.check_length(trainer.state)
        if trainer.account and not trainer.state.steps and not trainer.account.affords():
            raise BadInput("--privacy-budget does not pay for one step; raise it, or --sample-noise")

        def begin() -> None:
            with writing(path):
                run.begin(
                    _config(trainer) | {"launch": launch}, trainer.state.steps if resumed else None, overwrite
                )
                if isinstance(resume, Path):
                    run.set_aside_later_best(trainer.state.steps, trainer.settings.best_metric)

        world.on_first_rank(begin)
        if trainer.account:
            trainer.account.keep_in(path)
        cleanup.enter_context(rank_log.kept(path, world.rank, world.size))
        cleanup.enter_context(flight_recorder.dumping_into(path / "logs"))
        if world.rank == 0:
            print(banner(trainer, name, resumed), flush=True)
        saved_here = resumed is not None and resumed.path.resolve().parent == path.resolve() / "checkpoints"
        result = Loop(trainer, path, callbacks, saved_here).run()
    return dataclasses.asdict(result) | {"output_dir": str(path)}


def _check_data(trainer: Trainer) -> None:
    """Fail now, not after the first epoch, if the data is unusable or a setting needs a missing validation set."""
    trainer.loaders.train()
    preprocessing.of_task(trainer.task)
    wanting = trainer.config.explicit & {"eval_steps", "best_metric"}
    if trainer.loaders.of("val") is None and wanting:
        raise BadInput(
            f'{resolve.flag(min(wanting))} needs validation data, and dataset("val") returned None'
        )


def _config(trainer: Trainer) -> dict[str, Any]:
    """The run's `config.json`: every setting, what it resolved to, and the hardware used."""
    settings = trainer.settings.model_dump(mode="json", exclude={"set"}) | resolve.as_json(
        trainer.config.values
    )
    begun = trainer.config.described(resolved_config.SAVED | {"init_from", "init_partial"})
    used = {
        "layout": str(trainer.mesh.layout),
        "world_size": trainer.world.size,
        "device": trainer.world.device.type,
        "transport": trainer.world.transport,
    }
    return {
        "oarlock": __version__,
        **settings,
        **dataclasses.asdict(trainer.config.resolved),
        **used,
        "recipe": begun,
    }


@contextmanager
def _trained(source: TaskSource, explicit: Values, path: Path, world: World) -> Iterator[Evaluator]:
    """Yield an evaluator that holds the weights at `path`: a checkpoint, a run's folder or a weights
    file.
    """
    located = Path(world.on_first_rank(lambda: str(weights.locate(path, world.say))))
    checkpoint = checkpointer.describing(located)
    saved = resolved_config.saved_layers(checkpoint.training)[0] if checkpoint else {}
    if checkpoint:
        # Use the training run's batch sizes and precision, unless explicit settings override them.
        as_trained = {
            key: value for key, value in checkpoint.training["resolved"].items() if key != "lr_factor"
        }
        if explicit.keys() & {"batch_size", "batch_size_per_rank"}:
            del as_trained["micro_batch_size"]
        saved = resolve.layered(resolve.only(saved, resolve.names(BatchSettings)), as_trained)
    stored = weights.open_weights(located)
    task = _make_task(
        source, explicit, checkpoint.training if checkpoint else None, stored.preprocessing_state
    )
    config = ResolvedConfig(task, resolve.layered(saved, explicit))
    with closing(Evaluator(task, config, world, scores_only=True)) as evaluator:
        evaluator.load_weights(stored)
        if checkpoint and stored.path == checkpoint.path:
            evaluator.state.load(checkpoint)
        yield evaluator


def evaluate(source: TaskSource, explicit: Values, path: Path) -> dict[str, Any]:
    """Score the weights at `path` on the validation data. Returns `Report`'s fields."""
    with _trained(source, explicit, path, join(explicit)) as evaluator:
        if (report := evaluator.evaluate()) is None:
            raise BadInput('there is nothing to score: dataset("val") returned None')
        return dataclasses.asdict(report)


def predict(source: TaskSource, explicit: Values, path: Path, split: str, output: Path) -> int:
    """Run the model over a split, and write its outputs from rank 0. Returns the number of samples."""
    world = join(explicit)
    world.on_first_rank(lambda: check_file(output))
    with (
        _trained(source, explicit, path, world) as evaluator,
        closing(evaluator.predict(split)) as batches,
    ):
        if world.rank == 0:
            with writing(output):
                samples = write_file(batches, output)
        else:
            deque(batches, maxlen=0)
        return int(world.on_first_rank(lambda: samples))
