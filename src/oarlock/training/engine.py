"""The machinery behind `oarlock.train`, for people who write their own loop."""

import math
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oarlock import seeds
from oarlock.checkpoint import folder
from oarlock.comm.world import launched_size
from oarlock.compat.deepspeed import config
from oarlock.config import resolve
from oarlock.config.training import LoopSettings, MachineSettings, TaskSettings
from oarlock.data.batch import Batch, MicroBatch
from oarlock.errors import BadInput
from oarlock.task import Mean, Task, own_parts
from oarlock.training import checkpointer, consistency
from oarlock.training import evaluate as evaluation
from oarlock.training import predict as prediction
from oarlock.training.executors.private import PrivateStep
from oarlock.training.gradient_watch import GradientWatch
from oarlock.training.metrics import as_mean
from oarlock.training.reports import Report
from oarlock.training.step import Step
from oarlock.training.trainer import Job, join

StrPath = str | os.PathLike[str]
_OF_ARRIVAL = {"rdzv_endpoint", "join_timeout", "interface"}


class Engine:
    """Lays a task out over the ranks that are running, and steps it. Every rank makes the same calls."""

    model: nn.Module
    """The laid-out model, under its plain names."""
    optimizer: Optimizer
    rank: int
    world_size: int
    device: torch.device
    stop_wanted: bool

    def __init__(self, task: Task, /, **settings: Any) -> None:
        explicit = resolve.checked(settings)
        for name in explicit.keys() & resolve.names(LoopSettings):
            raise BadInput(f"{name} is a setting of oarlock.train; with Engine, your loop decides that")
        for name in explicit.keys() & resolve.names(TaskSettings):
            raise BadInput(f"Engine takes a task that is already made; give {name} to its constructor")
        for name in explicit.keys() & resolve.names(MachineSettings) - _OF_ARRIVAL:
            raise BadInput(f"Engine starts no processes, so it has no {name}; give that to torchrun")
        if not isinstance(task, Task):
            raise BadInput(f"Engine needs an instance of an oarlock.Task subclass, not {task!r}")
        say = (
            partial(print, "oarlock:", file=sys.stderr)
            if os.environ.get("RANK", "0") == "0"
            else lambda _: None
        )
        explicit = config.expanded(explicit, lambda: launched_size() or 1, own_parts(type(task)), say)
        world, resume, output_dir = join(explicit), explicit.get("resume", False), explicit.get("output_dir")
        if output_dir:
            consistency.check_shared_folder(world, output_dir)
        resumed = checkpointer.agreed(world, lambda: checkpointer.to_resume(resume, output_dir, world.say))
        job = Job(task, explicit, world, resumed)
        try:
            checkpointer.begin_training(job, resumed)
        except BaseException:
            job.close()
            raise
        self._attach(job)
        occupied = output_dir and (
            folder.steps_saved(output_dir) or (output_dir / "model.safetensors").exists()
        )
        self._folder_is_anothers = bool(occupied and not resume)
        if output_dir and not self._folder_is_anothers:
            checkpointer.keep_account_in(job, output_dir)

    def _attach(self, job: Job) -> None:
        self._job = job
        self.model, self.optimizer = job.laid_out.model, job.updater.optimizer
        self.rank, self.world_size, self.device = job.world.rank, job.world.size, job.world.device
        self.stop_wanted = False
        self._step: Step | None = None
        self._batch: Batch | None = None
        self._handed_out: tuple[int, MicroBatch] | None = None
        self._gradients = GradientWatch(self.model)
        self._folder_is_anothers = False
        self._between_steps()

    @property
    def steps_done(self) -> int:
        return self._job.progress.steps

    @property
    def total_steps(self) -> int | None:
        """None for epochs of a stream without a length."""
        return self._job.total_steps

    def batches(self) -> Iterator[Batch]:
        """The rest of the run's batches; with neither `epochs` nor `steps` set, the rest of one epoch."""
        job, this_epoch = self._job, self._job.progress.epochs_done + 1
        settings, passed_over = job.settings, 0
        ends = settings.schedule in ("linear", "cosine", "one-cycle")
        if ends and job.progress.epochs_done and not (settings.epochs or settings.steps):
            raise BadInput(
                f"the {settings.schedule} schedule has ended after one epoch; give the Engine epochs or steps"
            )

        def finished() -> bool:
            return job.finished(this_epoch) or self.steps_done + passed_over >= (settings.steps or math.inf)

        for batch in job.loaders.train_batches(lambda: job.progress, finished):
            self._batch, self._handed_out, batch.hand_out = batch, None, self._hand_out
            yield batch
            passed_over += self._batch is batch and not self._step

    def step(self, batch: Batch) -> Report:
        """Run this rank's micro-batches, and update the weights."""
        if not isinstance(batch, Batch):
            raise BadInput(
                "step() takes a batch from engine.batches(); with a loader of your own, "
                "call engine.backward(loss) and engine.update()"
            )
        self._outside_step("step()")
        with seeds.generators_preserved(self.device), torch.enable_grad():
            step = (PrivateStep if self._job.account else Step)(self._job, batch)
            step.run(batch)
            report = step.finish()
        self._between_steps()
        return report

    def _hand_out(self, batch: Batch, turn: int) -> Any:
        """Give a loop of the user's own one micro-batch, set up as `step` would have it."""
        job = self._job
        if job.laid_out.towers:
            self._only_with_own_passes("batches to unpack")
        if self._batch is not batch or self._handed_out is None or self._handed_out[0] != turn:
            micro = job.passes.on_device(batch.rounds[turn], batch)
            self._batch, self._handed_out, job.scope.dummy = batch, (turn, micro), not micro.samples
            # A loop may gather several batches into one step, and their masks must differ.
            number = [batch.number] if self._step and self._step.first_batch is not batch else []
            job.laid_out.seeds.begin_pass(job.draw_seed, self.steps_done, micro.index, *number)
            if not self._step:
                job.laid_out.buffers.begin_step()
        return self._handed_out[1].data

    def backward(self, loss: Tensor | Mean) -> None:
        """Add one micro-batch's gradients. With a loader of your own, all scalar losses weigh the same."""
        self._only_with_own_passes("backward()")
        if not self._step and self._job.laid_out.gradients.stray:
            raise BadInput("loss.backward() made gradients that no rank shares; call engine.backward(loss)")
        self._gradients.check(wait_for_device=False)
        step = self._step = self._step or Step(self._job, self._batch)
        step.take(self._batch)
        samples = self._handed_out[1].samples if self._handed_out else 1
        # Nothing leaves before update(), so that a change to the gradients meanwhile can be noticed.
        step.backward(as_mean(loss, samples, "the loss"), samples, last=False)
        self._gradients.remember()
        self._job.laid_out.buffers.restore()
        if not self._handed_out:
            self._seed_own_pass(step.passes)

    def update(self, clip_norm: float | None = None) -> Report:
        """Share the gradients of the `backward` calls so far, and update the weights."""
        self._only_with_own_passes("update()")
        self._gradients.check(wait_for_device=True)
        limit = resolve.checked({"clip_norm": clip_norm}).get("clip_norm")
        step, self._step = self._step or Step(self._job, self._batch), None
        self._gradients = GradientWatch(self.model)
        report = step.finish(limit)
        self._between_steps()
        return report

    def _between_steps(self) -> None:
        self._batch = self._handed_out = None
        self._job.scope.dummy = False
        self._job.laid_out.buffers.begin_step()
        self._seed_own_pass(0)

    def _seed_own_pass(self, turn: int) -> None:
        job, ranks = self._job, self._job.mesh.data
        job.laid_out.seeds.begin_pass(job.draw_seed, self.steps_done, turn * ranks.size + ranks.rank)

    def evaluate(self) -> Report | None:
        """Score the "val" data set. None if the task has none."""
        self._outside_step("evaluate()")
        report = evaluation.evaluate(self._job)
        self._seed_own_pass(0)
        return report

    def predict(self, data: Any = "val") -> Any:
        """The task's `predictions` for a split or for any data set: in its order, on the CPU, on every rank."""
        self._outside_step("predict()")
        pieces = list(prediction.predictions(self._job, data))
        self._seed_own_pass(0)
        return prediction.joined(pieces)

    def save(self, path: StrPath | None = None) -> Path:
        """Write a checkpoint, by default to OUTPUT_DIR/checkpoints/step-N."""
        self._outside_step("save()")
        target = Path(path) if path else folder.step_folder(self._output_dir("save()"), self.steps_done)
        checkpointer.save(self._job, target)
        return target

    def load(self, path: StrPath | None = None) -> None:
        """Go on from a checkpoint, by default the newest whole one in the output folder."""
        self._outside_step("load()")
        self._folder_is_anothers = False
        checkpointer.load(self._job, Path(path) if path else self._output_dir("load()"))
        if self._job.settings.output_dir:
            checkpointer.keep_account_in(self._job, self._job.settings.output_dir)
        self._between_steps()

    def export(self, path: StrPath | None = None) -> Path:
        """Write plain weights, by default to OUTPUT_DIR/model.safetensors. A Hugging Face model can take a folder."""
        self._outside_step("export()")
        target = Path(path) if path else self._output_dir("export()") / "model.safetensors"
        checkpointer.export_weights(self._job, target)
        return target

    def stop(self) -> None:
        """From a callback, on any rank: make `oarlock.train` save and end on all ranks."""
        self.stop_wanted = True

    def _only_with_own_passes(self, call: str) -> None:
        if self._job.laid_out.pipeline:
            raise BadInput(f"a pipeline orders its own passes, so it has no {call}; use engine.step(batch)")
        if self._job.account:
            raise BadInput(
                f"DP-SGD must see each sample's gradient, so it has no {call}; use engine.step(batch)"
            )
        if self._job.laid_out.towers:
            raise BadInput(
                f"towers deal out the passes themselves, so they have no {call}; use engine.step(batch)"
            )

    def _outside_step(self, call: str) -> None:
        if self._step:
            raise BadInput(f"{call} came between backward() and update(); call update() first")

    def _output_dir(self, call: str) -> Path:
        if self._job.settings.output_dir is None:
            raise BadInput(f"{call} needs a path, or an Engine with an output_dir")
        if self._folder_is_anothers:
            raise BadInput(
                f"{self._job.settings.output_dir} already holds a run, which {call} would replace; "
                "continue it with resume=True, choose another output_dir, or name a path"
            )
        return self._job.settings.output_dir

    def close(self) -> None:
        """Finish any save, end the loader's workers, and take Oarlock's hooks off the model."""
        self._job.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def engine_over(job: Job) -> Engine:
    engine = Engine.__new__(Engine)
    engine._attach(job)
    return engine
