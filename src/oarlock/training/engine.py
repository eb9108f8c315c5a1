"""The machinery behind `oarlock.train`, for people who write their own loop."""

import math
import os
import sys
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oarlock.checkpoint import folder, preprocessing
from oarlock.comm.world import launched_size
from oarlock.compat.deepspeed import config
from oarlock.config import resolve
from oarlock.config.layout import AUTO
from oarlock.config.training import LoopSettings, MachineSettings, TaskSettings
from oarlock.data.batch import Batch, MicroBatch
from oarlock.errors import BadInput
from oarlock.parallel.fsdp import local
from oarlock.task import Mean, Task, own_parts
from oarlock.training import checkpointer, consistency, run_folder
from oarlock.training import predict as prediction
from oarlock.training.bare_model import BareModel
from oarlock.training.consistency import GradientWatch
from oarlock.training.forward import Loss, as_mean
from oarlock.training.logging.engine_log import EngineLog, claimed_folder
from oarlock.training.metrics import MetricAccumulator
from oarlock.training.own_loop import OwnLoop
from oarlock.training.reports import RESERVED_NAMES, Report, as_float
from oarlock.training.resolved_config import ResolvedConfig
from oarlock.training.step import PendingReport
from oarlock.training.trainer import Trainer, join
from oarlock.training.weight_loading import first_preprocessing

StrPath = str | os.PathLike[str]
_OF_ARRIVAL = {"rdzv_endpoint", "join_timeout", "interface"}
_OF_LOGGING = {"print_freq", "wandb", "overwrite"}


@dataclass
class _OpenStep:
    """What `backward` calls have gathered for the next `update`."""

    first_batch: Batch | None
    scale: float
    metrics: MetricAccumulator
    last_batch: Batch | None = None
    passes: int = 0


class Engine:
    """Parallelizes a task, or a plain model with its optimizer, over the running ranks, for a loop of your own.

    Every rank makes the same calls. Over a bare model, or with `print_freq`, it logs and shows progress.
    """

    model: nn.Module
    """The parallelized model. Its parameters keep their names."""
    optimizer: Any
    """A torch optimizer, or a tuple of them if the task returns several."""
    rank: int
    world_size: int
    device: torch.device
    stop_wanted: bool
    _log: EngineLog | None = None
    _own: OwnLoop | None = None

    def __init__(
        self,
        task: Task | nn.Module,
        /,
        optimizer: Optimizer | Sequence[Optimizer] | str | None = None,
        **settings: Any,
    ) -> None:
        if isinstance(optimizer, str):
            settings, optimizer = settings | {"optimizer": optimizer}, None
        explicit, name = resolve.checked(settings), type(task).__name__
        if isinstance(task, nn.Module) and not isinstance(task, Task):
            task = BareModel(task, optimizer)
        elif isinstance(task, Task) and optimizer is not None:
            raise BadInput("a task makes its optimizer in optimizer(model); only a bare model comes with one")
        if others := explicit.keys() & resolve.names(LoopSettings) - _OF_LOGGING:
            raise BadInput(
                f"{min(others)} is a setting of oarlock.train; with Engine, your loop decides that"
            )
        if others := explicit.keys() & resolve.names(TaskSettings):
            raise BadInput(f"Engine takes a task that is already made; give {min(others)} to its constructor")
        if others := explicit.keys() & resolve.names(MachineSettings) - _OF_ARRIVAL:
            raise BadInput(f"Engine starts no processes, so it has no {min(others)}; give that to torchrun")
        if not isinstance(task, Task):
            raise BadInput(
                f"Engine needs an nn.Module or an instance of an oarlock.Task subclass, not {task!r}"
            )
        if isinstance(task, BareModel):
            explicit = task.checked(explicit, launched_size() or 1)
            if explicit.get("rank_shares") == AUTO:
                raise BadInput(
                    'rank_shares="auto" divides a task\'s micro-batches, and a bare model has none; give fixed shares, '
                    "such as [3, 1], or write an oarlock.Task"
                )
        say = (
            partial(print, "oarlock:", file=sys.stderr)
            if os.environ.get("RANK", "0") == "0"
            else lambda _: None
        )
        explicit = config.expanded(explicit, lambda: launched_size() or 1, own_parts(type(task)), say)
        world, resume, output_dir = join(explicit), explicit.get("resume", False), explicit.get("output_dir")
        if logs := isinstance(task, BareModel) or bool(explicit.keys() & _OF_LOGGING):
            explicit["output_dir"] = output_dir = Path(
                world.on_first_rank(lambda: str(run_folder.choose(name, explicit.get("output_dir"), resume)))
            )
        if output_dir:
            consistency.check_shared_folder(world, output_dir)
        resumed = checkpointer.agreed(world, lambda: checkpointer.to_resume(resume, output_dir, world.say))
        fitted = (
            preprocessing.in_checkpoint(resumed) if resumed else first_preprocessing(task, explicit, world)
        )
        preprocessing.restore(task, fitted)
        with claimed_folder(world, name, explicit) if logs else nullcontext() as begin:
            trainer = Trainer(task, ResolvedConfig(task, explicit, resumed), world, resumed)
            self._attach(trainer)
            if begin:
                self._log = begin(trainer, resumed is not None)
                # A ported loop has no `close()`.
                self._close_log = weakref.finalize(self, self._log.close)
        if isinstance(task, BareModel):
            self._own = OwnLoop(trainer, task)
        occupied = output_dir and (
            folder.steps_saved(output_dir) or (output_dir / "model.safetensors").exists()
        )
        self._folder_is_anothers = bool(occupied and not resume and not logs)
        if output_dir and trainer.account and not self._folder_is_anothers:
            trainer.account.keep_in(output_dir)

    def _attach(self, trainer: Trainer) -> None:
        self._trainer, self._model, self._seed = trainer, trainer.model, trainer.settings.seed
        first, *others = optimizers = trainer.optimizers.optimizers
        self.model, self.optimizer = trainer.model.module, tuple(optimizers) if others else first
        self.rank, self.world_size, self.device = trainer.world.rank, trainer.world.size, trainer.world.device
        self.stop_wanted = False
        self._step: _OpenStep | None = None
        self._batch: Batch | None = None
        self._handed_out: tuple[int, MicroBatch] | None = None
        self._gradients = GradientWatch(self._model.trainable.values())
        self._folder_is_anothers = self._closed = False
        self._between_steps()

    @property
    def steps_done(self) -> int:
        return self._trainer.state.steps

    @property
    def epochs_done(self) -> int:
        return self._trainer.state.epochs_done

    @property
    def total_steps(self) -> int | None:
        """The length of the run in steps. None for epochs of a stream without a length."""
        return self._trainer.total_steps

    def batches(self, loader: Iterable[Any] | None = None) -> Iterator[Any]:
        """The rest of the run's batches; with neither `epochs` nor `steps` set, the rest of one epoch.

        Over a bare model, one epoch of `loader`: this rank's share of each of its batches, on the device.
        """
        if (loader is None) != (self._own is None):
            raise BadInput(
                "a bare model has no data; call engine.batches(loader)"
                if self._own
                else "a task's batches come from its dataset(); for a loader of your own, make Engine(model, optimizer)"
            )
        batches = self._own.epoch(loader) if self._own and loader is not None else self._of_task()
        return self._logged(batches, loader, self._log) if self._log else batches

    def _logged(self, batches: Generator[Any, None, None], loader: object, log: EngineLog) -> Iterator[Any]:
        last_step = self._trainer.settings.steps if self._own else self.total_steps
        with suppress(TypeError):  # a stream may have no length
            last_step = last_step or self.steps_done + len(loader)  # type: ignore[arg-type]
        with closing(batches):
            yield from log.timed(batches, last_step)

    def _of_task(self) -> Generator[Batch, None, None]:
        trainer, this_epoch = self._trainer, self._trainer.state.epochs_done + 1
        settings, passed_over = trainer.settings, 0
        ends = settings.schedule in ("linear", "cosine", "one-cycle")
        if ends and trainer.state.epochs_done and not (settings.epochs or settings.steps):
            raise BadInput(
                f"the {settings.schedule} schedule has ended after one epoch; give the Engine epochs or steps"
            )

        def finished() -> bool:
            return trainer.finished(this_epoch) or self.steps_done + passed_over >= (
                settings.steps or math.inf
            )

        for batch in trainer.batches(finished):
            self._batch, self._handed_out, batch.hand_out = batch, None, self._hand_out
            batch.around_pass = partial(trainer.executor.dealt, task=trainer.task)
            yield batch
            passed_over += self._batch is batch and not self._step

    def step(self, batch: Batch) -> Report:
        """Run this rank's micro-batches, and update the weights."""
        if not isinstance(batch, Batch):
            raise BadInput(
                "step() takes a batch from engine.batches(); with a loader of your own, "
                "call engine.backward(loss) and engine.update()"
            )
        return self._after_step(self._start_step(batch)(), batch)

    def _after_step(self, report: Report, batch: Batch | None) -> Report:
        self._trainer.react(self, report)
        if self._log:
            self._log.step(report, batch)
        return report

    def _start_step(self, batch: Batch) -> PendingReport:
        self._outside_step("step()")
        self._before_step()
        report = self._trainer.step.train_step(batch, self._seed)
        self._between_steps()
        return report

    def _hand_out(self, batch: Batch, turn: int) -> Any:
        """Give a loop of the user's own one micro-batch, set up as `step` would have it."""
        if self._model.towers:
            self._only_with_own_passes("batches to unpack")
        if self._batch is not batch or self._handed_out is None or self._handed_out[0] != turn:
            micro = self._trainer.executor.on_device(batch.rounds[turn], batch)
            self._batch, self._handed_out, self._trainer.scope.dummy = batch, (turn, micro), not micro.samples
            # A loop may gather several batches into one step, and their masks must differ.
            number = [batch.number] if self._step and self._step.first_batch is not batch else []
            self._model.rng.begin_pass(self._seed, self.steps_done, micro.index, *number)
            if not self._step:
                self._model.buffers.begin_step()
        return self._handed_out[1].data

    def backward(self, loss: Tensor | Mean) -> None:
        """Add one micro-batch's gradients.

        Over a bare model, calls add up, as those of `loss.backward()` do. Over a task, `update` takes their mean.
        """
        self._only_with_own_passes("backward()")
        stray = (self._model.trainable[name].grad for name in self._model.grad_sync.stray)
        if not self._step and any(each is not None and local(each).any() for each in stray):
            raise BadInput(
                "loss.backward() made gradients that no rank shares; call engine.backward(loss), or, if they "
                "were for another model, engine.model.zero_grad()"
            )
        self._gradients.check(wait_for_device=False)
        if self._own:
            result, samples = self._own.part_of(loss, is_first=not self._step)
        else:
            if self._trainer.loaders.dealer and not self._handed_out:
                raise BadInput(
                    "rank_shares divides the micro-batches of engine.batches(), and this loss is of none of them; "
                    "loop over batch.micro_batches(), or leave it out"
                )
            samples = self._handed_out[1].samples if self._handed_out else 1
            mean = as_mean(loss, samples, "the loss")
            result = Loss(mean.total, mean.count)
        step = self._step = self._open_step()
        step.passes += 1
        self._model.buffers.count_forward(samples)
        step.metrics.add(result, samples)
        # Nothing is sent before update(), so that a change to the gradients meanwhile can be noticed.
        first = not self._model.has_trained
        self._trainer.executor.backward_loss(result, samples, step.scale, last=None, first=first)
        self._gradients.remember()
        self._model.buffers.count_backward(samples)
        self._model.buffers.restore()
        if self._own:
            self._own.keep_buffers(samples)
        if not self._handed_out:
            self._seed_own_pass(step.passes)

    def update(self, clip_norm: float | None = None) -> Report:
        """Reduce the gradients of the `backward` calls so far across the ranks, and update the weights."""
        self._only_with_own_passes("update()")
        if self._trainer.executor.unequal.is_in_pass:
            raise BadInput(
                "under rank_shares, ranks run unequal numbers of micro-batches; call update() after the loop over "
                "batch.micro_batches()"
            )
        self._gradients.check(wait_for_device=True)
        if self._own:
            self._own.check_same_call("update()")
        limit = resolve.checked({"clip_norm": clip_norm}).get("clip_norm", self._trainer.settings.clip_norm)
        step, self._step = self._step or self._open_step(), None
        # No sooner: a forward pass that ran eagerly may still be waiting for its backward pass.
        self._model.end_first_pass(training=True)
        self._gradients = GradientWatch(self._model.trainable.values())
        report = self._trainer.step.update(step.metrics, step.scale, step.last_batch, limit)()
        # The next step begins only after its first forward pass, which changes each rank's buffers.
        self._trainer.step.check_if_early()
        self._between_steps()
        return self._after_step(report, step.last_batch)

    def _open_step(self) -> _OpenStep:
        """Return the step in progress, or begin one. The data position after it is that of its last batch."""
        batch, step = self._batch, self._step
        if step is None:
            self._before_step()
            scale = self._trainer.step.begin(batch)
            if self._own:
                self._trainer.executor.whole_count = 1
            step = _OpenStep(batch, scale(), MetricAccumulator(self._trainer.mesh))
        if batch and batch is not step.last_batch:
            step.last_batch = batch
            step.metrics.add_bad_samples(batch)
        return step

    def _before_step(self) -> None:
        if self._closed:
            raise BadInput(
                "this Engine is closed; make a new one, with resume=True to continue from a checkpoint"
            )
        self._trainer.checkpointer.check()

    def _between_steps(self) -> None:
        self._batch = self._handed_out = None
        self._trainer.scope.dummy = False
        self._model.buffers.begin_step()
        self._seed_own_pass(0)

    def _seed_own_pass(self, turn: int) -> None:
        ranks = self._trainer.mesh.data
        self._model.rng.begin_pass(self._seed, self.steps_done, turn * ranks.size + ranks.rank)

    def evaluate(self) -> Report | None:
        """Evaluate the "val" dataset. None if the task has none."""
        self._outside_step("evaluate()")
        self._only_with_task("evaluate()")
        report = self._trainer.evaluate()
        self._seed_own_pass(0)
        if report:
            self._trainer.react(self, report)
        if report and self._log:
            self._log.validation(report.as_dict())
        return report

    def log(self, figures: Mapping[str, Any]) -> None:
        """Log metrics that your loop has computed, as a "val" line. Rank 0's values are written."""
        if not self._log:
            raise BadInput(
                "this Engine keeps no log; give it print_freq, or in a callback add to report.metrics"
            )
        line = {"split": "val", "step": self.steps_done, "epoch": max(1, self.epochs_done)}
        for name, value in figures.items():
            if not isinstance(name, str) or name in RESERVED_NAMES - {"loss", "samples"}:
                raise BadInput(f"log() got the name {name!r}, which Oarlock cannot report; rename it")
            line[name] = as_float(value, f"log() got for {name}")
        self._log.validation(line)

    def predict(self, data: Any = "val") -> Any:
        """The task's `predictions` for a split or for any dataset: in its order, on the CPU, on every rank."""
        self._outside_step("predict()")
        self._only_with_task("predict()")
        rows = list(self._trainer.predict(data))
        self._seed_own_pass(0)
        return prediction.joined(rows)

    def save(self, path: StrPath | None = None) -> Path:
        """Write a checkpoint, by default to OUTPUT_DIR/checkpoints/step-N."""
        self._outside_step("save()")
        target = Path(path) if path else folder.step_folder(self._output_dir("save()"), self.steps_done)
        self._trainer.save(target)
        return target

    def load(self, path: StrPath | None = None) -> None:
        """Resume from a checkpoint, by default the newest complete one in the output folder."""
        self._outside_step("load()")
        self._folder_is_anothers, trainer = False, self._trainer
        trainer.load(Path(path) if path else self._output_dir("load()"))
        if trainer.account and trainer.settings.output_dir:
            trainer.account.keep_in(trainer.settings.output_dir)
        if self._log:
            self._log.rewind()
        self._between_steps()

    def export(self, path: StrPath | None = None) -> Path:
        """Write plain weights, by default to OUTPUT_DIR/model.safetensors. A Hugging Face model can take a folder."""
        self._outside_step("export()")
        target = Path(path) if path else self._output_dir("export()") / "model.safetensors"
        self._trainer.export(target)
        return target

    def stop(self) -> None:
        """From a callback, on any rank: make `oarlock.train` save and end on all ranks."""
        self.stop_wanted = True

    def _only_with_own_passes(self, call: str) -> None:
        if self._model.pipeline:
            raise BadInput(f"a pipeline orders its own passes, so it has no {call}; use engine.step(batch)")
        if self._trainer.account:
            raise BadInput(
                f"DP-SGD must see each sample's gradient, so it has no {call}; use engine.step(batch)"
            )
        if self._model.towers:
            raise BadInput(
                f"towers run the passes themselves, so they have no {call}; use engine.step(batch)"
            )

    def _only_with_task(self, call: str) -> None:
        if self._own:
            raise BadInput(
                f"a bare model has no data and no loss, so it has no {call}; call the model in your loop, on every rank"
            )

    def _outside_step(self, call: str) -> None:
        if self._step:
            raise BadInput(f"{call} came between backward() and update(); call update() first")

    def _output_dir(self, call: str) -> Path:
        if self._trainer.settings.output_dir is None:
            raise BadInput(f"{call} needs a path, or an Engine with an output_dir")
        if self._folder_is_anothers:
            raise BadInput(
                f"{self._trainer.settings.output_dir} already holds a run, which {call} would replace; "
                "continue it with resume=True, choose another output_dir, or name a path"
            )
        return self._trainer.settings.output_dir

    def close(self) -> None:
        """Finish any save, end the loader's workers, and make `model` the plain model again, gathering its shards."""
        is_orderly, self._closed = not (self._closed or sys.exception()), True
        try:
            # After an error, the other ranks may be anywhere.
            if is_orderly:
                self._trainer.unshard()
        finally:
            self._trainer.close()
            if self._log:
                self._close_log()
            if self._own:
                self._own.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def engine_over(trainer: Trainer) -> tuple[Engine, Callable[[Batch], PendingReport]]:
    """The engine that the built-in loop shows to callbacks, and its `step` without the wait for the report."""
    engine = Engine.__new__(Engine)
    engine._attach(trainer)
    return engine, engine._start_step
