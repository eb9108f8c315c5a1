"""What each rank runs for `train`, `evaluate` and `predict`.

`api.py` hands one of these functions to the launcher, which calls it on every rank. Results go back through JSON.
"""

import dataclasses
import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from oarlock.checkpoint import folder, weights
from oarlock.checkpoint.files import writing
from oarlock.checkpoint.folder import Checkpoint
from oarlock.comm.world import World
from oarlock.config import resolve
from oarlock.config.layout import AUTO
from oarlock.config.training import BatchSettings, Values
from oarlock.errors import BadInput
from oarlock.launch import auto_layout, local
from oarlock.launch.task_loading import TaskSource
from oarlock.task import Task
from oarlock.training import checkpointer, consistency, prediction_files, resolved_config, run_folder
from oarlock.training import evaluate as evaluation
from oarlock.training import predict as prediction
from oarlock.training.logging import rank_log
from oarlock.training.loop import Callback, Loop
from oarlock.training.state import TrainState
from oarlock.training.trainer import Job, join
from oarlock.version import __version__


def _make_task(source: TaskSource, explicit: Values, earlier: dict[str, Any] | None) -> Task:
    """Build the task. The arguments that an earlier run of the same task saved are defaults, so they need not be
    repeated.
    """
    if earlier and earlier["task"] == source.task_class().__name__ and not isinstance(source.named, Task):
        explicit = resolve.layered(resolved_config.saved_layers(earlier)[0], explicit)
    return source.make(explicit)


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
        begun = world.on_first_rank(run.recipe) if resume and not resumed else None
        task = _make_task(source, explicit, resumed.training if resumed else begun)
        if explicit.get("layout") == AUTO:
            # The planner gets its own instance: a task that has seen fake tensors may keep them.
            trial = _make_task(source, explicit, resumed.training if resumed else begun)
            explicit = explicit | auto_layout.chosen(trial, explicit, world, resumed)
        job = Job(task, explicit, world, resumed, begun=begun)
        cleanup.callback(job.close)
        checkpointer.begin_training(job, resumed)
        _check_data(job)
        if job.account and not job.progress.steps and not job.account.affords():
            raise BadInput("--privacy-budget does not pay for one step; raise it, or --sample-noise")

        def begin() -> None:
            with writing(path):
                run.begin(
                    _config(job) | {"launch": launch}, job.progress.steps if resumed else None, overwrite
                )
                if isinstance(resume, Path):
                    run.set_aside_later_best(job.progress.steps, job.settings.best_metric)

        world.on_first_rank(begin)
        checkpointer.keep_account_in(job, path)
        cleanup.enter_context(rank_log.kept(path, world.rank, world.size))
        if world.rank == 0:
            print(_introduction(job, name, resumed), flush=True)
        saved_here = resumed is not None and resumed.path.resolve().parent == path.resolve() / "checkpoints"
        result = Loop(job, path, callbacks, saved_here).run()
    return dataclasses.asdict(result) | {"output_dir": str(path)}


def _check_data(job: Job) -> None:
    """Fail now, not after the first epoch, if the data is unusable or a setting needs a missing validation set."""
    job.loaders.train()
    for name in job.explicit & {"eval_steps", "best_metric"} if job.loaders.of("val") is None else ():
        raise BadInput(f'{resolve.flag(name)} needs validation data, and dataset("val") returned None')


def _config(job: Job) -> dict[str, Any]:
    """The run's `config.json`: every setting, what it resolved to, and the hardware used."""
    settings = job.settings.model_dump(mode="json", exclude={"set"}) | resolve.as_json(job.values)
    begun = checkpointer.recipe_of(job, resolved_config.SAVED | {"init_from", "init_partial"})
    used = {
        "layout": str(job.mesh.layout),
        "world_size": job.world.size,
        "device": job.world.device.type,
        "transport": job.world.transport,
    }
    return {"oarlock": __version__, **settings, **dataclasses.asdict(job.resolved), **used, "recipe": begun}


def _introduction(job: Job, name: str, resumed: Checkpoint | None) -> str:
    """The lines that rank 0 prints before the first step."""
    world, resolved = job.world, job.resolved
    where = (
        f"{world.size} {world.device.type} ranks ({world.transport})" if world.size > 1 else str(world.device)
    )
    if job.settings.towers:
        where = f"the towers {job.settings.towers}"
    steps = f"{job.total_steps:,} steps" if job.total_steps else "steps"
    lines = [
        f"Training {name} on {where} in {resolved.precision}, into {job.settings.output_dir}",
        f"{job.laid_out.plain.parameter_count:,} parameters; {steps} at batch size {resolved.batch_size}, "
        f"micro-batch size {resolved.micro_batch_size}",
    ]
    if job.settings.layout:
        lines.append(f"Layout {job.mesh.layout}{_stages(job)}")
    if job.account and job.total_steps:
        lines.append(job.account.forecast(max(0, job.total_steps - job.progress.steps)))
    if resumed:
        lines.append(f"Resuming from {resumed.path}")
    return "\n".join(lines)


def _stages(job: Job) -> str:
    if (pipeline := job.laid_out.pipeline) is None:
        return ""
    resolved = job.resolved
    micro_batches = math.ceil(resolved.batch_size / resolved.micro_batch_size / job.mesh.data.size)
    schedule = {"1f1b": "1F1B", "gpipe": "GPipe", "interleaved": "interleaved 1F1B"}[
        job.settings.pipeline_schedule
    ]
    if micro_batches < pipeline.ranks:
        schedule = "GPipe, as there are too few for 1F1B" if micro_batches > 1 else "one stage after another"
    starts = ", ".join(stage.first for stage in pipeline.stages)
    return f"; stages begin at {starts}; micro-batches a step: {micro_batches} ({schedule})"


@contextmanager
def _trained(source: TaskSource, explicit: Values, path: Path, world: World) -> Iterator[Job]:
    """Yield a job without an optimizer, holding the weights at `path`: a checkpoint, a run's folder or a weights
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
    task = _make_task(source, explicit, checkpoint.training if checkpoint else None)
    with closing(Job(task, resolve.layered(saved, explicit), world, scores_only=True)) as job:
        checkpointer.fill_model(job, stored := weights.open_weights(located))
        if checkpoint and stored.path == checkpoint.path:
            job.progress = TrainState(**checkpoint.training["progress"])
        yield job


def evaluate(source: TaskSource, explicit: Values, path: Path) -> dict[str, Any]:
    """Score the weights at `path` on the validation data. Returns `Report`'s fields."""
    with _trained(source, explicit, path, join(explicit)) as job:
        if (report := evaluation.evaluate(job)) is None:
            raise BadInput('there is nothing to score: dataset("val") returned None')
        return dataclasses.asdict(report)


def predict(source: TaskSource, explicit: Values, path: Path, split: str, output: Path) -> int:
    """Run the model over a split, and write its outputs from rank 0. Returns the number of samples."""
    world = join(explicit)
    world.on_first_rank(lambda: prediction_files.check(output))
    with (
        _trained(source, explicit, path, world) as job,
        closing(prediction.predictions(job, split)) as batches,
    ):
        if world.rank == 0:
            with writing(output):
                samples = prediction_files.write(batches, output)
        else:
            deque(batches, maxlen=0)
        return int(world.on_first_rank(lambda: samples))
