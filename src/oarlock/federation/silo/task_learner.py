"""A task in a federation: the same job and step as `oarlock train`, in any layout. Every rank makes each call."""

import math
import shutil
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from oarlock import seeds
from oarlock.checkpoint import save as saving
from oarlock.checkpoint import values
from oarlock.checkpoint.folder import Checkpoint, NewerFormat
from oarlock.checkpoint.tensor_files import TensorFiles
from oarlock.checkpoint.weights import Weights
from oarlock.comm.world import World
from oarlock.config import federation, resolve
from oarlock.config.training import Values
from oarlock.errors import BadInput, Diverged, Interrupted
from oarlock.federation.flat_files import publish
from oarlock.federation.protocol import Figures, Introduction, Plan, Work
from oarlock.federation.silo import machine
from oarlock.federation.silo.loop import UPDATE
from oarlock.federation.strategies.local import LocalRound, check_optimizer
from oarlock.federation.task_model import load_tensors, outline_of, scored, write_tensors
from oarlock.shards import ModelState
from oarlock.task import Task
from oarlock.training import checkpointer, compression_state, resolved_config
from oarlock.training.engine import engine_over
from oarlock.training.loaders import Narrowing
from oarlock.training.logging.metrics_log import Window
from oarlock.training.metrics import means
from oarlock.training.state import TrainState
from oarlock.training.trainer import Job

Files = Mapping[str, str]


def _shared(sent: Mapping[str, Any]) -> Values:
    for name in sent.keys() - federation.SHARED:
        raise BadInput(
            f"the coordinator sets {name!r}, which is not a setting that it decides; use its version of Oarlock"
        )
    values = resolve.checked(sent, "the coordinator")
    return {name: value for name, value in values.items() if name not in federation.OF_BUDGETS}


def _whole(path: Path) -> Checkpoint | None:
    try:
        return Checkpoint.open(path).verify()
    except NewerFormat:
        raise
    except BadInput:
        return None


class TaskLearner:
    _plan: Plan

    def __init__(
        self, task: Task, own: Values, world: World, after_step: Callable[[], None] = lambda: None
    ) -> None:
        self._task, self._own, self._world, self._after_step = task, own, world, after_step
        self._job: Job | None = None
        self._silo = ""
        self._narrow: Narrowing | None = None
        self._frozen_is_loaded = False

    def become(self, silo: str, narrow: Narrowing | None = None) -> None:
        """A simulation's worker is one silo after another, each with a part of the data."""
        self._silo, self._narrow = silo, narrow
        if self._job:
            self._job.loaders.reopen(seeds.derive(self._job.settings.seed, "silo", silo), narrow)

    def prepare(self, plan: dict[str, Any]) -> dict[str, Any]:
        """Returns the silo's introduction."""
        if self._job is None or self._plan.digest != Plan(**plan).digest:
            self._set_up(Plan(**plan))
        job = self._prepared
        job.loaders.train()
        if self._plan.weighting == "size" and job.loaders.train_samples is None:
            raise BadInput(
                "silos are weighted by the size of their training sets, and this stream has no length; give it "
                "a __len__, or start the coordinator with --weighting counted"
            )
        ranks = f"{job.world.size} ranks, {job.mesh.layout}" if job.world.size > 1 else "one process"
        introduction = Introduction(
            outline=self._outline,
            system=machine.description(job.world.device),
            layout=ranks,
            lora_alpha=job.assets.lora_alpha if job.assets else None,
        )
        sampling = (job.loaders.sampling_rate, self._steps_in_a_round) if job.account else None
        return introduction.model_dump() | {"scores": job.loaders.of("val") is not None, "sampling": sampling}

    def _set_up(self, plan: Plan) -> None:
        self.close()
        self._plan, self._frozen_is_loaded = plan, False
        not_local = federation.SHARED - {"micro_batch_size", "skip_bad_samples"}
        local = resolved_config.defaults_of(self._task)
        if local.get("sample_noise", 0) > (plan.privacy.sample_noise or 0):
            raise BadInput(
                f"this silo's task asks for sample_noise {local['sample_noise']:g}, and the coordinator has "
                f"{plan.privacy.sample_noise or 0:g}; ask its owner to raise that, or change defaults()"
            )
        local = {
            key: value
            for key, value in local.items()
            if key not in {*not_local, *federation.BY_RANKS, "epochs", "steps", "init_from"}
        }
        length = (
            {"steps": plan.rounds * plan.local_steps}
            if plan.local_steps
            else {"epochs": plan.rounds * (plan.local_epochs or 1)}
        )
        explicit = resolve.layered(_shared(plan.given), self._own, length)
        defaults = resolve.layered(_shared(plan.defaults), local)
        self._job = job = Job(self._task, explicit, self._world, defaults=defaults, weights_follow=True)
        self._outline = outline_of(job)
        self.become(self._silo, self._narrow)
        job.prepare_updates()
        if job.settings.profile:
            job.timing.profile_into(self._own["output_dir"] / "logs")
        check_optimizer(plan.local_rule, type(job.updater.optimizer).__name__)
        unsaved = (
            each for each in job.laid_out.model.named_buffers() if each[0] not in job.laid_out.plain.shapes
        )
        self._first_unsaved = {name: buffer.to("cpu", copy=True) for name, buffer in unsaved}
        self._first_extra = {
            key: values.encode(item, key) for key, item in job.laid_out.state().extra.items()
        }

    @property
    def _prepared(self) -> Job:
        assert self._job
        return self._job

    @property
    def _steps_in_a_round(self) -> int:
        """0 for epochs of a stream without a length."""
        plan = self._plan
        return plan.local_steps or (self._prepared.loaders.steps_per_epoch or 0) * (plan.local_epochs or 1)

    def _load(self, files: Files) -> TensorFiles:
        if not self._frozen_is_loaded:
            load_tensors(self._prepared, files["frozen"])
            self._frozen_is_loaded = True
        return load_tensors(self._prepared, files["model"])

    def score(self, files: Files, model: int) -> dict[str, Any] | None:
        self._load(files)
        return scored(self._prepared)

    def train(self, files: Files, number: int, before: str | None, folder: str) -> dict[str, Any]:
        job, plan = self._prepared, self._plan
        model, earlier = self._load(files), self._go_back_to(before, number)
        rule = LocalRound(
            plan.local_rule,
            plan.prox_mu,
            job.updater.optimizer,
            job.laid_out.optimized,
            model,
            earlier.tensors("model") if earlier else None,
        )
        try:
            with closing(rule):
                figures = self._steps(rule, Path(folder, "paused"))
        except Diverged:
            return Work(failure="its loss or gradient is not finite (NaN or infinity)").model_dump()
        variates, changes = rule.new_controls(job.laid_out.trainable)
        optimizer = job.updater.state() if plan.keep_optimizer else ({}, {})
        state = ModelState({}, {}, variates, job.laid_out.state().extra)
        owed = compression_state.parts_of(job)
        snapshot = saving.Snapshot(state, *optimizer, {"progress": asdict(job.progress)}, compression=owed)
        saving.save(Path(folder, "state"), snapshot, job.world.everyone)
        write_tensors(job, plan.outline.travelling(plan.local_rule), Path(folder, UPDATE), changes)
        size, counted = job.loaders.train_samples or 0, figures.counts.get("loss", 0)
        return Work(size=size, counted=counted, distance=max(rule.distances), figures=figures).model_dump()

    def _go_back_to(self, before: str | None, number: int) -> Checkpoint | None:
        """Each round starts from the state on disk, so that a restart changes nothing."""
        job, plan = self._prepared, self._plan
        earlier = checkpointer.agreed(job.world, lambda: _whole(Path(before, "state")) if before else None)
        if before and not earlier:
            job.world.say(
                f"{before} is missing or damaged, "
                f"so this silo's data position, optimizer and control variates start afresh"
            )
        with torch.no_grad():
            for name, buffer in job.laid_out.model.named_buffers():
                # One of another shape is a cache that has grown.
                if (first := self._first_unsaved.get(name)) is not None and first.shape == buffer.shape:
                    buffer.copy_(first)
        job.progress = (
            TrainState(**earlier.training["progress"])
            if earlier
            else TrainState(loss_scale=job.settings.loss_scale)
        )
        # The schedule follows the rounds, also for a silo that has missed some.
        if steps := self._steps_in_a_round:
            job.progress.updates = (number - 1) * steps
        job.start_schedule()
        job.updater.forget()
        if earlier and plan.keep_optimizer and earlier.tensors("optimizer").specs:
            job.updater.load(earlier, [], frozenset())
        compression_state.load(job, earlier)
        extra = earlier.manifest["extra_state"] if earlier else self._first_extra
        job.laid_out.load_extra_state({key: values.decode(item) for key, item in extra.items()})
        job.draw_seed = seeds.derive(job.settings.seed, "silo", self._silo, number)
        return earlier

    def _steps(self, rule: LocalRound, paused: Path) -> Figures:
        job, plan, sums = self._prepared, self._plan, dict[str, float]()
        engine, window, progress, updates = engine_over(job), Window(sums), job.progress, job.progress.updates
        last_step = progress.steps + plan.local_steps if plan.local_steps else math.inf
        last_epoch = math.inf if plan.local_steps else progress.epochs_done + (plan.local_epochs or 1)

        def finished() -> bool:
            return progress.steps >= last_step or progress.epochs_done >= last_epoch

        if saved := checkpointer.agreed(job.world, lambda: _whole(paused) if paused.exists() else None):
            checkpointer.fill_model(job, Weights.of(saved))
            job.progress = progress = TrainState(**saved.training["progress"])
            job.start_schedule()
            job.updater.load(saved, [], frozenset())
            compression_state.load(job, saved)
            sums |= saved.training["sums"]
            rule.momenta, rule.distances = saved.training["rule"]
        try:
            for batch in job.timing.batches(job.loaders.train_batches(lambda: progress, finished)):
                window.add(engine.step(batch))
                job.timing.stepped()
                self._after_step()
        except Interrupted:
            training = {"progress": asdict(progress), "sums": sums, "rule": [rule.momenta, rule.distances]}
            owed = compression_state.parts_of(job)
            snapshot = saving.Snapshot(job.laid_out.state(), *job.updater.state(), training, compression=owed)
            saving.save(paused, snapshot, job.world.everyone)
            raise
        job.timing.finish()
        job.world.on_first_rank(lambda: shutil.rmtree(paused, ignore_errors=True))
        if progress.updates == updates and progress.bad_steps_in_a_row:
            raise Diverged
        loss, metrics = means(sums)
        counts = {name: sums.get(f"count/{name}", 0.0) for name in ("loss", *metrics)}
        return Figures(samples=int(sums.get("samples", 0)), means={"loss": loss, **metrics}, counts=counts)

    def publish(self, files: Files, folder: str) -> None:
        self._world.on_first_rank(
            lambda: publish(files, self._plan.outline, Path(folder), self._prepared.assets)
        )

    def close(self) -> None:
        if self._job:
            self._job.close()
            self._job = None
