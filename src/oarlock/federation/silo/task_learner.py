"""Train a `Task` for one federated round, with the same trainer and step as `oarlock train`, in any layout.

Every rank of the silo makes each call. Arguments and results are JSON, since they cross process boundaries; weights
come and go as paths of safetensors files.
"""

import math
import shutil
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from oarlock import seeds
from oarlock.checkpoint import preprocessing, values
from oarlock.checkpoint import save as saving
from oarlock.checkpoint.folder import Checkpoint, NewerFormat
from oarlock.checkpoint.tensor_files import TensorFiles
from oarlock.checkpoint.weights import Weights
from oarlock.comm.world import World
from oarlock.config import federation, resolve
from oarlock.config.training import Values
from oarlock.errors import BadInput, Diverged, Interrupted
from oarlock.federation.protocol import JoinRequest, Metrics, RunConfig, TrainResult
from oarlock.federation.silo import machine
from oarlock.federation.silo.loop import UPDATE
from oarlock.federation.silo.unsent import UnsentCheck
from oarlock.federation.strategies.local import LocalRound, check_optimizer
from oarlock.federation.task_model import load_tensors, publish_for, schema_of, scored, write_tensors
from oarlock.shards import ModelState
from oarlock.task import Task
from oarlock.training import checkpointer, consistency, resolved_config
from oarlock.training.engine import Engine, engine_over
from oarlock.training.loaders import Narrowing
from oarlock.training.logging.metrics_log import Window
from oarlock.training.reports import Report
from oarlock.training.resolved_config import ResolvedConfig
from oarlock.training.state import Stateful
from oarlock.training.trainer import Trainer

Files = Mapping[str, str]


def _shared(sent: Mapping[str, Any]) -> Values:
    """Validate the training settings that the coordinator sent, and drop the budgets, which the silo's loop keeps."""
    if unknown := sent.keys() - federation.SHARED:
        raise BadInput(
            f"the coordinator sets {min(unknown)!r}, which is not a setting that it decides; "
            "use its version of Oarlock"
        )
    values = resolve.checked(sent, "the coordinator")
    return {name: value for name, value in values.items() if name not in federation.OF_BUDGETS}


def _intact_checkpoint(path: Path) -> Checkpoint | None:
    """The checkpoint at `path`, or None if it is missing or damaged."""
    try:
        return Checkpoint.open(path).verify()
    except NewerFormat:
        raise
    except BadInput:
        return None


class TaskLearner:
    """A silo's local training, for a `Task`. Call `become`, then `prepare`, then `train` and `score` in each round."""

    _run_config: RunConfig

    def __init__(
        self, task: Task, own: Values, world: World, after_step: Callable[[], None] = lambda: None
    ) -> None:
        self._task, self._own, self._world, self._after_step = task, own, world, after_step
        self._trainer: Trainer | None = None
        self._silo = ""
        self._narrow: Narrowing | None = None
        self._unsent: UnsentCheck | None = None

    def become(self, silo: str, narrow: Narrowing | None = None) -> None:
        """Take on a silo's name, which seeds its data order, and optionally a subset of the data.

        A simulation's worker calls this again and again, to be one silo after another.
        """
        self._silo, self._narrow = silo, narrow
        if self._trainer:
            self._trainer.loaders.reopen(seeds.derive(self._trainer.settings.seed, "silo", silo), narrow)

    def prepare(self, run_config: dict[str, Any]) -> dict[str, Any]:
        """Build the model and the loaders for this `RunConfig`, unless they are built already.

        Returns the fields of a `JoinRequest`, plus `scores` (whether there is validation data) and `sampling`
        (DP-SGD's sampling rate and steps per round).
        """
        if self._trainer is None or self._run_config.digest != RunConfig(**run_config).digest:
            self._set_up(RunConfig(**run_config))
        trainer = self._prepared
        trainer.loaders.train()
        if self._run_config.weighting == "size" and trainer.loaders.train_samples is None:
            raise BadInput(
                "silos are weighted by the size of their training sets, and this stream has no length; give it "
                "a __len__, or start the coordinator with --weighting counted"
            )
        ranks = (
            f"{trainer.world.size} ranks, {trainer.mesh.layout}" if trainer.world.size > 1 else "one process"
        )
        join_request = JoinRequest(
            outline=self._schema,
            system=machine.description(trainer.world.device),
            layout=ranks,
            lora_alpha=trainer.assets.lora_alpha if trainer.assets else None,
        )
        sampling = (trainer.loaders.sampling_rate, self._steps_in_a_round) if trainer.account else None
        return join_request.model_dump() | {
            "scores": trainer.loaders.of("val") is not None,
            "sampling": sampling,
        }

    def _set_up(self, run_config: RunConfig) -> None:
        """Build the trainer, from the coordinator's training settings and this silo's own hardware settings."""
        self.close()
        self._run_config, self._unsent = run_config, None
        preprocessing.restore(self._task, run_config.preprocessing)
        not_local = federation.SHARED - {"micro_batch_size", "skip_bad_samples"}
        local = resolved_config.defaults_of(self._task)
        if local.get("sample_noise", 0) > (run_config.privacy.sample_noise or 0):
            raise BadInput(
                f"this silo's task asks for sample_noise {local['sample_noise']:g}, and the coordinator has "
                f"{run_config.privacy.sample_noise or 0:g}; ask its owner to raise that, or change defaults()"
            )
        local = {
            key: value
            for key, value in local.items()
            if key
            not in {
                *not_local,
                *federation.BY_RANKS,
                *federation.NOT_FEDERATED,
                "epochs",
                "steps",
                "init_from",
            }
        }
        length = (
            {"steps": run_config.rounds * run_config.local_steps}
            if run_config.local_steps
            else {"epochs": run_config.rounds * (run_config.local_epochs or 1)}
        )
        explicit = resolve.layered(_shared(run_config.given), self._own, length)
        defaults = resolve.layered(_shared(run_config.defaults), local)
        config = ResolvedConfig(self._task, explicit, defaults=defaults)
        self._trainer = trainer = Trainer(self._task, config, self._world, weights_follow=True)
        if trainer.optimizers.plateaus:
            raise BadInput(f"{federation.NO_PLATEAU}; have the task's schedule() return another, or None")
        self._schema = schema_of(trainer)
        # Quantised weights never travel.
        if trainer.frozen.quantized_count:
            trainer.load_base()
        self.become(self._silo, self._narrow)
        if trainer.settings.profile:
            trainer.profiler.profile_into(self._own["output_dir"] / "logs")
        for optimizer in trainer.optimizers.optimizers:
            check_optimizer(run_config.local_rule, type(optimizer).__name__)
        unsaved = (
            each for each in trainer.model.module.named_buffers() if each[0] not in trainer.model.spec.shapes
        )
        self._first_unsaved = {name: buffer.to("cpu", copy=True) for name, buffer in unsaved}
        self._first_extra = {
            key: values.encode(item, key) for key, item in trainer.model.state().extra.items()
        }

    @property
    def _prepared(self) -> Trainer:
        assert self._trainer
        return self._trainer

    @property
    def _steps_in_a_round(self) -> int:
        """0 if rounds are counted in epochs and the data is a stream without a length."""
        run_config = self._run_config
        return run_config.local_steps or (self._prepared.loaders.steps_per_epoch or 0) * (
            run_config.local_epochs or 1
        )

    @property
    def _not_kept(self) -> list[Stateful]:
        """The trainer's state that does not last from one round to the next."""
        trainer = self._prepared
        return [
            *trainer.registry.run_only,
            *([] if self._run_config.keep_optimizer else [trainer.optimizers]),
        ]

    def write_frozen(self, path: str) -> bool:
        """Write the task's own frozen weights as the coordinator would. False if it has none, or has trained."""
        try:
            if self._unsent or not (self._prepared.frozen.quantized_count or self._prepared.load_base()):
                return False
        except BadInput:
            return False  # the task's init_from may lie only at the coordinator
        write_tensors(self._prepared, self._schema.of("frozen"), Path(path))
        return True

    def _load(self, files: Files) -> TensorFiles:
        if self._unsent is None:
            frozen = load_tensors(self._prepared, files["frozen"])
            self._unsent = UnsentCheck(self._prepared.model, self._schema, frozen)
        return load_tensors(self._prepared, files["model"])

    def score(self, files: Files, model: int) -> dict[str, Any] | None:
        """Evaluate the global model on this silo's validation data. Returns `Metrics`, or None without such data."""
        self._load(files)
        with self._prepared.interruptible(self._after_step):
            return scored(self._prepared)

    def train(self, files: Files, number: int, before: str | None, folder: str) -> dict[str, Any]:
        """Train round `number` from the global model in `files`, and return a `TrainResult`.

        `before` is the folder of the last round in which this silo's update counted. The update, and the local
        state that the next round starts from, are written into `folder`.
        """
        trainer, run_config = self._prepared, self._run_config
        model, earlier = self._load(files), self._go_back_to(before, number)
        rule = LocalRound(
            run_config.local_rule,
            run_config.prox_mu,
            trainer.optimizers.optimizers,
            trainer.optimizers.shards.optimized,
            model,
            earlier.tensors("model") if earlier else None,
        )
        try:
            with closing(rule):
                metrics = self._steps(rule, number, Path(folder, "paused"))
        except Diverged:
            return TrainResult(failure="its loss or gradient is not finite (NaN or infinity)").model_dump()
        trainer.settle()
        assert self._unsent
        self._unsent.after_round()
        variates, changes = rule.new_controls(trainer.optimizers.shards.trainable)
        state = ModelState({}, {}, variates, trainer.model.state().extra)
        snapshot = trainer.registry.snapshot(state, without=self._not_kept)
        saving.save(Path(folder, "state"), snapshot, trainer.world.everyone)
        write_tensors(
            trainer, run_config.outline.round_tensors(run_config.local_rule), Path(folder, UPDATE), changes
        )
        size, counted = trainer.loaders.train_samples or 0, metrics.counts.get("loss", 0)
        return TrainResult(
            size=size, counted=counted, distance=max(rule.distances), figures=metrics
        ).model_dump()

    def _go_back_to(self, before: str | None, number: int) -> Checkpoint | None:
        """Reset the data position, optimizer and other local state to what was saved in `before`.

        Every round starts from the state on disk, so a restart gives the same result as an unbroken run.
        """
        trainer = self._prepared
        earlier = checkpointer.agreed(
            trainer.world, lambda: _intact_checkpoint(Path(before, "state")) if before else None
        )
        if before and not earlier:
            trainer.world.say(
                f"{before} is missing or damaged, "
                f"so this silo's data position, optimizer and control variates start afresh"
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

    def _steps(self, rule: LocalRound, number: int, paused: Path) -> Metrics:
        """Run the round's local steps. An interrupted round is checkpointed in `paused`, and resumes from there."""
        trainer, run_config, sums = self._prepared, self._run_config, dict[str, float]()
        window, state, updates, run_only = (
            Window(sums),
            trainer.state,
            trainer.state.updates,
            trainer.registry.run_only,
        )
        last_step = state.steps + run_config.local_steps if run_config.local_steps else math.inf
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
                self._after_step()
        except Interrupted:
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
        self._prepared.react(engine, report)
        if consistency.highest_vote(self._world.everyone, engine.stop_wanted):
            raise BadInput(
                "a callback of the task called engine.stop(), and in a federation the coordinator's --rounds "
                "decides when training ends; leave that call out"
            )

    def publish(self, files: Files, folder: str) -> None:
        """Write the final model into `folder`."""
        self._world.on_first_rank(
            lambda: publish_for(self._prepared, files, self._run_config.outline, Path(folder))
        )

    def close(self) -> None:
        if self._trainer:
            self._trainer.close()
            self._trainer = None
