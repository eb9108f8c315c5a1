"""A task that is ready to train on this rank: the evaluator's model and data, plus optimizers, the step and its state.

`Engine`, the built-in loop, `verify` and a federation's silos all drive one of these.
"""

import logging
import math
import os
from collections.abc import Callable, Generator, Iterator, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from oarlock import seeds
from oarlock.checkpoint import folder
from oarlock.checkpoint.folder import Checkpoint
from oarlock.checkpoint.weights import Weights
from oarlock.comm import host, watchdog
from oarlock.comm import world as worlds
from oarlock.comm.init import InitConfig
from oarlock.comm.world import World
from oarlock.compat.lightning import LightningTask
from oarlock.config.training import Settings, Values
from oarlock.data.batch import Batch
from oarlock.errors import BadInput, listing
from oarlock.parallel import model_checks
from oarlock.parallel.optimizer_sharding import OptimizerShards
from oarlock.task import Task, near_misses
from oarlock.training import checkpointer, consistency, layout_options, rank_shares, task_hooks
from oarlock.training.callbacks import Callbacks
from oarlock.training.checkpointer import Checkpointer
from oarlock.training.data_state import DataState
from oarlock.training.evaluator import Evaluator
from oarlock.training.executors.private import PrivateExecutor
from oarlock.training.executors.sequential import Executor
from oarlock.training.metrics import ScalarReducer
from oarlock.training.module_state import ModuleState
from oarlock.training.optim.average import WeightAverage
from oarlock.training.optim.compression_state import CompressionState
from oarlock.training.optim.factory import make_optimizers
from oarlock.training.optim.group import OptimizerGroup
from oarlock.training.optim.schedules import Schedule
from oarlock.training.predict import Rows
from oarlock.training.privacy.account import Account, NoAccount
from oarlock.training.privacy.gradients import PrivateGradients
from oarlock.training.privacy.step import PrivateStep
from oarlock.training.reports import Report
from oarlock.training.resolved_config import ResolvedConfig
from oarlock.training.state import LoopState, StateRegistry
from oarlock.training.step import TrainStep

# Freed blocks that the allocator keeps make a step faster, and cost a few times the size of a sharding unit.
# From this many parameters on, that would undo what sharding is asked for.
LARGE_MODEL = 2**25


def join(explicit: Values, remark_on_device: bool = True) -> World:
    """Join the other ranks, if there are any, and check that all have the same settings."""
    settings, running = Settings(**explicit), worlds.launched_size() or 1
    host.ask_for_huge_pages()
    init_config = InitConfig(settings.arrival_timeout, settings.rdzv_endpoint, settings.interface)
    layout_options.check_towers(settings, running)
    world = worlds.join(settings.first_device, settings.shared_memory, settings.timeout, init_config)
    consistency.check_settings(world, explicit)
    if settings.nproc not in (None, running, world.local_size, int(os.environ.get("LOCAL_WORLD_SIZE", 0))):
        raise BadInput(
            f"nproc is {settings.nproc}, but {running} running; leave it out under torchrun, and with Engine, "
            "which starts no processes"
        )
    rank_shares.check(settings, world.size)
    if world.rank > 0:
        # A built-in task's warnings are the same on every rank.
        logging.getLogger("oarlock.tasks").setLevel(logging.ERROR)
    if world.device_remark and remark_on_device:
        world.say_once(world.device_remark)
    return world


def _is_below_infinity(values: torch.Tensor) -> bool:
    return bool((values.abs() if values.is_complex() else values).max() < math.inf)


class Trainer(Evaluator):
    def __init__(
        self,
        task: Task,
        config: ResolvedConfig,
        world: World,
        resumed: Checkpoint | None = None,
        weights_follow: bool = False,
    ) -> None:
        """Starts from `resumed`, or else from the settings' `init_from`, or else from the task's own weights."""
        super().__init__(task, config, world, weights_follow or resumed is not None)
        self.checkpointer = Checkpointer(
            world, self.settings.save_in_background, self.mesh.policy.experimental
        )
        self.epochs_missed = 0
        """Those of the rounds that a silo took no part in."""
        try:
            # Stored weights are checked against its class names.
            if self.loaders.dataset("train") is not None:
                self._announce_micro_batch_size()
            self.profiler.stragglers.rank_shares = self.settings.rank_shares
            if not (resumed and self.settings.init_from):
                self.load_first_weights()
            if isinstance(task, LightningTask):
                task.follow(self)
            self.optimizers = self._make_optimizers()
            self.start_schedule()
            self._check_combinations()
            self.average = WeightAverage(self.settings.ema, self.optimizers.shards)
            self.callbacks = callbacks = Callbacks(task, self.model)
            self.optimizers.has_callbacks = lambda: bool(callbacks)
            self.account = Account(self.settings, self.loaders, world) if self.settings.sample_noise else None
            """Under DP-SGD, what privacy has been spent."""
            self.module_state = ModuleState(self.model, task, world.everyone, bool(self.account))
            self.step = self._make_step()
            self.loop_state = LoopState()
            self.registry = self._register_state()
            self._tune_for_size()
            if resumed:
                self.restore(resumed)
        except BaseException:
            self.close()
            raise

    def _announce_micro_batch_size(self) -> None:
        if self.loaders.dealer and self.config.has_default_micro_batch:
            size = self.config.resolved.micro_batch_size
            self.world.say_once(
                f"--rank-shares takes a micro-batch size of {size}, to have several to divide; to get the same dropout "
                f"and batch statistics elsewhere, give --micro-batch-size {size}"
            )

    def _executor(self, lockstep: bool) -> Executor:
        if not self.settings.sample_noise:
            return super()._executor(lockstep)
        gradients = PrivateGradients(self.model.module, self.settings.sample_clip, self.settings.sample_noise)
        self._cleanup.callback(gradients.remove)
        return PrivateExecutor(self.model, self.mesh, self.scope, self.profiler, lockstep, gradients)

    def _make_optimizers(self) -> OptimizerGroup:
        task, settings, explicit = self.task, self.settings, self.config.explicit
        if not self.model.spec.trainable:
            raise BadInput("the model has no trainable parameters; set requires_grad on some in model()")
        for near, meant in near_misses(type(task)).items():
            self.world.say_once(f"Oarlock does not call the task's {near}(); did you mean {meant}()?")
        for warning in task_hooks.warnings_about(task):
            self.world.say_once(warning)
        with seeds.seeded(settings.seed, self.world.device):
            optimizers = make_optimizers(task, self.model.module, settings, explicit)
        shards = OptimizerShards(
            self.model,
            optimizers,
            self.mesh,
            built_in=type(task).optimizer is Task.optimizer,
            offload=self._options.offload == "optimizer",
            compression=self._options.compression,
        )
        self._cleanup.callback(shards.close)
        if left_out := [name for name in self.model.spec.trainable if name not in shards.held]:
            self.world.say_once(
                f"no optimizer holds {listing(left_out)}, so training leaves that as it is, and out of the gradient's "
                "norm; if that is meant, requires_grad_(False) saves the work"
            )
        return OptimizerGroup(optimizers, shards, Schedule(task, settings, explicit), self.profiler)

    def _check_combinations(self) -> None:
        settings, plateaus = self.settings, self.optimizers.plateaus
        # The argument by which a built-in task blends samples.
        if isinstance(mixing := getattr(self.task, "_mixing", None), str) and "=" in mixing:
            if settings.sample_noise:
                raise BadInput(f"{mixing} blends samples, and DP-SGD must clip each by itself; leave it out")
            if self.config.resolved.micro_batch_size < 2:
                raise BadInput(f"{mixing} blends pairs of samples; give --micro-batch-size 2 or more")
        if settings.ema and self.optimizers.has_modes:
            raise BadInput(
                f"{self.optimizers.kind} keeps an average of its own, which is what is scored; give --ema 0"
            )
        if (plateaus or "patience" in self.config.explicit) and self.loaders.of("val") is None:
            what = "the plateau schedule" if plateaus else "--patience"
            raise BadInput(f'{what} needs validation data, and dataset("val") returned None')
        if (
            settings.schedule == "plateau"
            and (settings.patience or math.inf) <= settings.plateau_patience + 1
        ):
            self.world.say_once(
                f"--patience {settings.patience} ends the run before the plateau schedule can help, which waits "
                f"for {settings.plateau_patience + 1} validations; lower --plateau-patience, or raise --patience"
            )

    def _make_step(self) -> TrainStep:
        model = self.model
        reducer = ScalarReducer(self.mesh, model.spec.trainable, model.buffers.kinds)
        step = (
            model,
            self.executor,
            self.forward_loss,
            self.optimizers,
            self.average,
            reducer,
            self.state,
            self.settings,
            self.world,
            self.profiler,
            self._check_early,
        )
        if self.account:
            return PrivateStep(self.account, lambda: self.loaders.expected_batch_size, *step)
        return TrainStep(*step)

    def _check_early(self) -> None:
        self._check_model()
        self._compare_attributes()

    def _check_model(self) -> None:
        if self.loaders.dealer and self.loaders.opened("train") is not None:
            self.executor.unequal.check()
        model_checks.check(self.model)

    def _compare_attributes(self) -> None:
        # A rank without samples would fall behind in a counter of forward passes.
        if self.module_state.compare_ranks() and not self.account:
            self.executor.keep_in_lockstep()

    def _register_state(self) -> StateRegistry:
        """List what a checkpoint holds beside the weights, in the order of loading."""
        registry = StateRegistry()
        registry.add(self.config, run_only=True)
        registry.add(self.class_names, run_only=True)
        registry.add(self.state)
        registry.add(DataState(self.loaders, self.config, self.state, self.mesh), run_only=True)
        registry.add(self.module_state)
        registry.add(self.optimizers)
        registry.add(self.optimizers.rates)
        registry.add(self.average, run_only=True)
        registry.add(self.callbacks)
        registry.add(
            CompressionState(self.optimizers.shards, self.model.holders, self.mesh, self.settings.compress)
        )
        registry.add(self.account or NoAccount(), run_only=True)
        registry.add(self.loop_state, run_only=True)
        return registry

    def _tune_for_size(self) -> None:
        fsdp, count = self.model.fsdp, self.model.spec.parameter_count
        if not fsdp or count < LARGE_MODEL:
            if self.mesh.policy.tune_allocator:
                host.keep_freed_memory()
            return
        in_root = sum(fsdp.parameters[name].numel() for name in fsdp.root_parameters)
        if self.mesh.layout.zero == 3 and in_root > count / 2:
            self.world.say_once(
                f"{in_root / count:.0%} of the parameters are in no block, so zero=3 gathers them "
                "all at once; name the model's blocks in splits()"
            )

    def start_schedule(self, overruled: Set[str] = frozenset()) -> None:
        """Put the learning rates where they are after `state.updates` updates."""
        lengths = (self.total_steps, self.loaders.steps_per_epoch)
        self.optimizers.start_schedule(
            self.config.resolved.lr_factor, *lengths, self.state.updates, overruled
        )
        for name in self.optimizers.overridden(self.settings, self.config.explicit):
            self.world.say_once(
                f"the task's schedule() sets its own {name}, so --{name} counts only if schedule() reads it from "
                "the optimizer's groups"
            )

    @property
    def total_steps(self) -> int | None:
        """The length of the run in steps. None for epochs of a stream without a length."""
        per_epoch = self.loaders.steps_per_epoch
        return self.settings.steps or (
            per_epoch and per_epoch * (self.settings.epochs or 1) + self.state.steps_over
        )

    def finished(self, epochs_by_default: int = 1) -> bool:
        if self.account and not self.account.affords():
            return True
        if self.settings.steps:
            return self.state.steps >= self.settings.steps
        return self.state.epochs_done >= (self.settings.epochs or epochs_by_default)

    def batches(self, finished: Callable[[], bool]) -> Iterator[Batch]:
        """The training batches from the run's position on."""
        begun, has_hook = None, task_hooks.is_defined(self.task, "begin_epoch")
        for batch in self.loaders.train_batches(self.state, finished):
            position = (batch.epoch, self.state.loads)
            if position != begun and has_hook:
                self.model.reshard()
                self.task.begin_epoch(self.model.module, batch.epoch + self.epochs_missed)
            begun = position
            yield batch

    def react(self, engine: object, report: Report) -> None:
        """After a step or a validation: step the plateau schedule, and call the callbacks. Once for each validation."""
        if self.callbacks.is_paused:
            return
        if report.split != "train":
            if self.has_reacted_to(report):
                return
            self.loop_state["called_back_at"] = report.step
            self.optimizers.plateaus.step(report)
        self.callbacks.call(engine, report)

    def has_reacted_to(self, validation: Report) -> bool:
        """Whether `react` has seen it. A checkpoint from before that lacks the changes, so a resume reacts again."""
        return bool(self.loop_state.get("called_back_at") == validation.step)

    def evaluate(self, *args: Any, **kwargs: Any) -> Report | None:
        report = super().evaluate(*args, **kwargs)
        self.average.take_out()
        return report

    def predict(self, *args: Any, **kwargs: Any) -> Generator[Rows, None, None]:
        yield from super().predict(*args, **kwargs)
        self.average.take_out()

    def export(self, *args: Any, **kwargs: Any) -> None:
        super().export(*args, **kwargs)
        self.average.take_out()

    def save(self, path: Path, then: Callable[[], None] = lambda: None) -> None:
        """Write a checkpoint. `then` runs once it is complete."""
        consistency.take(self.world.everyone, "save()")
        self.checkpointer.wait()
        self._settle_accounts()
        state, references = self.frozen.left_out(self.model.state(), path, is_checkpoint=True)
        snapshot = replace(self.registry.snapshot(state, self.assets), references=references)
        self.checkpointer.write(path, snapshot, then)

    def load(self, path: Path) -> None:
        """Continue from a checkpoint, or from a run's newest one."""
        consistency.take(self.world.everyone, "load()")
        self.checkpointer.wait()
        checkpoint = checkpointer.agreed(self.world, lambda: folder.find(path, self.world.say))
        assert checkpoint is not None
        self.restore(checkpoint)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load a checkpoint. All checks come before the first change."""
        self.registry.check(checkpoint)
        self.load_weights(Weights.of(checkpoint))
        self.registry.load(checkpoint)
        self._compare_attributes()
        changed = self.config.changed_since(checkpoint)
        if "loss_scale" in changed:
            self.state.loss_scale = self.settings.loss_scale
        self.start_schedule(overruled=changed)

    def not_finite_weights(self) -> list[str]:
        """The trainable weights with NaN or +inf, since -inf can be a mask. All ranks call it together."""
        parts = self.optimizers.shards.trainable
        mine = [name for name, part in parts.items() if not _is_below_infinity(part.tensor.detach())]
        return list(
            dict.fromkeys(name for each in self.world.everyone.all_gather_json(mine) for name in each)
        )

    def _before_scoring(self) -> None:
        self.optimizers.set_mode(training=False)
        self.average.put_in_model()

    def settle(self) -> None:
        """Put the weights to keep in place, and check that the ranks have one model. All call it together."""
        self.average.take_out()
        self.optimizers.set_mode(training=False)
        self._check_model()

    def _settle_accounts(self) -> None:
        self.settle()
        if self.account:
            self.account.record()

    def _before_writing(self) -> None:
        self._settle_accounts()
        self.average.put_in_model()

    def unshard(self) -> None:
        """Give every rank the plain model, in storage of its own. All ranks call it together, before `close`."""
        self.checkpointer.wait()
        if (self.optimizers.has_modes or self.average.decay) and not self.step.is_open:
            consistency.take(self.world.everyone, "close()")
            self.optimizers.set_mode(training=False)
            self.average.leave_in_model()
        if not self.model.is_sharded:
            self.model.own_storage()
            return
        if self.step.is_open:
            return
        try:
            # One rank may still be uploading, or sampling on the CPU.
            with watchdog.paused():
                consistency.take(self.world.everyone, "close()")
        except RuntimeError:
            return  # another rank has gone, or is in another call, which tells it so
        if self.model.unshard():
            self.executor = self._executor(lockstep=False)
        else:
            self.world.say_once(
                "the model is too large for one rank, so it stays sharded; export() writes all of it"
            )

    def close(self) -> None:
        with self._cleanup:
            self.checkpointer.wait()
