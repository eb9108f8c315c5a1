"""Train a `Task` for one federated round, with the same trainer and step as `oarlock train`, in any layout.

Every rank of the silo makes each call.
"""

import math
import shutil
from contextlib import closing
from pathlib import Path

import torch

from oarlock import seeds
from oarlock.checkpoint import save as saving
from oarlock.checkpoint import values
from oarlock.checkpoint.folder import Checkpoint, NewerFormat
from oarlock.checkpoint.tensor_files import TensorFiles
from oarlock.checkpoint.weights import Weights
from oarlock.config import federation
from oarlock.errors import BadInput, Diverged, Interrupted
from oarlock.federation import contract
from oarlock.federation.plan import RunConfig
from oarlock.federation.protocol import Metrics, TrainResult
from oarlock.federation.silo.learner import LOCAL, UPDATE, Files, Prepared
from oarlock.federation.silo.task_scorer import Placement, TaskScorer
from oarlock.federation.silo.unsent import UnsentCheck
from oarlock.federation.strategies.base import Strategy, overrides
from oarlock.federation.strategies.local import LocalModel, LocalRound
from oarlock.federation.task_model import write_tensors
from oarlock.shards import ModelState
from oarlock.task import Task
from oarlock.training import checkpointer, consistency, resolved_config
from oarlock.training.engine import Engine, engine_over
from oarlock.training.logging.metrics_log import Window
from oarlock.training.reports import Report
from oarlock.training.resolved_config import ResolvedConfig
from oarlock.training.state import Stateful
from oarlock.training.trainer import Trainer


def _intact_checkpoint(path: Path) -> Checkpoint | None:
    """The checkpoint at `path`, or None if it is missing or damaged."""
    try:
        return Checkpoint.open(path).verify()
    except NewerFormat:
        raise
    except BadInput:
        return None


class TaskLearner(TaskScorer):
    """The `RunLearner` of a `Task`."""

    _split = "train"

    def __init__(
        self,
        task: Task,
        arguments: contract.Arguments,
        run_config: RunConfig,
        placement: Placement,
        strategy: Strategy,
        is_alone: bool,
    ) -> None:
        """What it trains while it `is_alone` is never sent."""
        self._strategy, self._is_alone = strategy, is_alone
        self._unsent: UnsentCheck | None = None
        super().__init__(task, arguments, run_config, placement)

    def _build(self, config: ResolvedConfig) -> Trainer:
        wanted = resolved_config.defaults_of(self._task).get("sample_noise", 0)
        if wanted > (noise := self._run_config.privacy.sample_noise or 0) and not self._is_alone:
            raise BadInput(
                f"this silo's task asks for sample_noise {wanted:g}, and the coordinator has {noise:g}; "
                "ask its owner to raise that, or change defaults()"
            )
        self._trainer = Trainer(self._task, config, self._placement.world, weights_follow=True)
        return self._trainer

    def _set_up(self) -> None:
        trainer = self._trainer
        if trainer.optimizers.plateaus:
            raise BadInput(f"{federation.NO_PLATEAU}; have the task's schedule() return another, or None")
        if trainer.settings.profile:
            trainer.profiler.profile_into(self._placement.settings["output_dir"] / "logs")
        for optimizer in trainer.optimizers.optimizers:
            self._strategy._check_optimizer(type(optimizer).__name__)
        # The coordinator names what is wrong with another model.
        if not self._run_config.outline.differences(self._schema):
            self._check_local()
        unsaved = (
            each for each in trainer.model.module.named_buffers() if each[0] not in trainer.model.spec.shapes
        )
        self._first_unsaved = {name: buffer.to("cpu", copy=True) for name, buffer in unsaved}
        self._first_extra = {
            key: values.encode(item, key) for key, item in trainer.model.state().extra.items()
        }

    def describe(self) -> Prepared:
        trainer = self._trainer
        trainer.loaders.train()
        if self._run_config.weighting == "size" and trainer.loaders.train_samples is None:
            raise BadInput(
                "silos are weighted by the size of their training sets, and this stream has no length; give it "
                "a __len__, or start the coordinator with --weighting counted"
            )
        sampling = (trainer.loaders.sampling_rate, self._steps_in_a_round) if trainer.account else None
        return super().describe().model_copy(update={"sampling": sampling})

    @property
    def _steps_in_a_round(self) -> int:
        """The local steps of one round, or 0 if rounds are counted in epochs of a stream without a length."""
        run_config = self._run_config
        return run_config.local_steps or (self._trainer.loaders.steps_per_epoch or 0) * (
            run_config.local_epochs or 1
        )

    @property
    def _not_kept(self) -> list[Stateful]:
        """The trainer's state that does not last from one round to the next."""
        trainer = self._trainer
        return [
            *trainer.registry.run_only,
            *([] if self._run_config.keep_optimizer else [trainer.optimizers]),
        ]

    def _load(self, files: Files) -> TensorFiles:
        model = super()._load(files)
        assert self._frozen
        self._unsent = self._unsent or UnsentCheck(self._trainer.model, self._schema, self._frozen)
        return model

    def train(
        self, files: Files, number: int, before: str | None, folder: str, is_dry: bool = False
    ) -> TrainResult:
        trainer, schema = self._trainer, self._run_config.outline
        model, earlier = self._load(files), self._go_back_to(before, number)
        shards, kept = trainer.optimizers.shards, earlier.tensors("model") if earlier else None
        shared = {name: part for name, part in shards.optimized.items() if schema.roles.get(name) != "local"}
        rule = self._strategy._local_round(LocalModel(trainer.optimizers.optimizers, shared, model, kept))
        try:
            with closing(rule):
                metrics = self._steps(rule, number, Path(folder, "paused"), is_dry)
        except Diverged:
            return TrainResult(failure="its loss or gradient is not finite (NaN or infinity)")
        trainer.settle()
        assert self._unsent
        self._unsent.after_round()
        with shards.changing_weights():
            end = rule.finish(shards.optimized)
        replaced = schema.of("parameter") if overrides(self._strategy, "local_update") else {}
        state = ModelState({}, {}, end.kept, trainer.model.state().extra if self._first_extra else {})
        snapshot = trainer.registry.snapshot(state, without=self._not_kept)
        saving.save(Path(folder, "state"), snapshot, trainer.world.everyone)
        if local := schema.of("local"):
            write_tensors(trainer, local, Path(folder, LOCAL))
        write_tensors(
            trainer,
            schema.round_tensors(self._run_config.local_rule),
            Path(folder, UPDATE),
            end.sent,
            sync=False,
            replaced=replaced,
        )
        size, counted = trainer.loaders.train_samples or 0, metrics.counts.get("loss", 0)
        return TrainResult(size=size, counted=counted, distance=max(rule.distances), figures=metrics)

    def _go_back_to(self, before: str | None, number: int) -> Checkpoint | None:
        """Reset the data position, optimizer and other local state to what was saved in `before`.

        Every round starts from the state on disk, so a restart gives the same result as an unbroken run.
        """
        trainer = self._trainer
        earlier = checkpointer.agreed(
            trainer.world, lambda: _intact_checkpoint(Path(before, "state")) if before else None
        )
        if before and not earlier:
            trainer.world.say(
                f"{before} is missing or damaged, "
                f"so this silo's data position, optimizer and control variates are reset"
            )
        with torch.no_grad():
            for name, buffer in trainer.model.module.named_buffers():
                # A buffer whose shape has changed is a cache that has grown, and is left alone.
                if (first := self._first_unsaved.get(name)) is not None and first.shape == buffer.shape:
                    buffer.copy_(first)
        trainer.registry.reset()
        if earlier:
            trainer.registry.load(earlier, without=self._not_kept)
        # The schedule follows the rounds, also for a silo that has missed some.
        if steps := self._steps_in_a_round:
            trainer.state.updates = (number - 1) * steps
            epochs = trainer.state.updates // (trainer.loaders.steps_per_epoch or math.inf)
            trainer.epochs_missed = max(0, int(epochs) - trainer.state.epochs_done)
        trainer.start_schedule()
        extra = earlier.manifest["extra_state"] if earlier else self._first_extra
        trainer.model.load_extra_state({key: values.decode(item) for key, item in extra.items()})
        return earlier

    def _steps(self, rule: LocalRound, number: int, paused: Path, is_dry: bool) -> Metrics:
        """Run the round's local steps. An interrupted round is checkpointed in `paused`, and resumes from there."""
        trainer, run_config, sums = self._trainer, self._run_config, dict[str, float]()
        window, state, updates, run_only = (
            Window(sums),
            trainer.state,
            trainer.state.updates,
            trainer.registry.run_only,
        )
        last_step = state.steps + (1 if is_dry else run_config.local_steps or math.inf)
        last_epoch = (
            math.inf if run_config.local_steps else state.epochs_done + (run_config.local_epochs or 1)
        )
        seed = seeds.derive(trainer.settings.seed, "silo", self._silo, number)

        def finished() -> bool:
            return state.steps >= last_step or state.epochs_done >= last_epoch

        if saved := checkpointer.agreed(
            trainer.world, lambda: _intact_checkpoint(paused) if paused.exists() else None
        ):
            trainer.load_weights(Weights.of(saved))
            trainer.registry.load(saved, without=run_only)
            trainer.start_schedule()
            sums |= saved.training["sums"]
            rule.momenta, rule.distances = saved.training["rule"]
        engine = engine_over(trainer)[0] if trainer.callbacks else None
        try:
            for batch in trainer.profiler.batches(trainer.batches(finished)):
                report = trainer.step.train_step(batch, seed)()
                if engine:
                    self._call_back(engine, report)
                window.add(report)
                trainer.profiler.stepped()
                self._placement.after_step()
        except Interrupted:
            # A strategy's own state is not in that checkpoint, so its round starts over.
            if self._strategy.local_state_names:
                raise
            snapshot = trainer.registry.snapshot(trainer.model.state(), without=run_only)
            snapshot.training.update(sums=sums, rule=[rule.momenta, rule.distances])
            saving.save(paused, snapshot, trainer.world.everyone)
            raise
        trainer.profiler.finish()
        trainer.world.on_first_rank(lambda: shutil.rmtree(paused, ignore_errors=True))
        if state.updates == updates and state.bad_steps_in_a_row:
            raise Diverged
        totals = window.totals()
        return Metrics(
            samples=int(sums.get("samples", 0)),
            means={name: each.mean for name, each in totals.items()},
            counts={name: each.count for name, each in totals.items()},
        )

    def _call_back(self, engine: Engine, report: Report) -> None:
        self._trainer.react(engine, report)
        if consistency.highest_vote(self._trainer.world.everyone, engine.stop_wanted):
            raise BadInput(
                "a callback of the task called engine.stop(), and in a federation the coordinator's --rounds "
                "decides when training ends; leave that call out"
            )
