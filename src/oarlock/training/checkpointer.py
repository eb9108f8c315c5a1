"""Put a job into a checkpoint, and bring it back from one."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from oarlock.checkpoint import background, export, folder, hugging_face, weights
from oarlock.checkpoint import save as saving
from oarlock.checkpoint.folder import Checkpoint
from oarlock.comm.world import World
from oarlock.config import resolve
from oarlock.errors import BadInput, listing
from oarlock.training import compression_state, consistency, resolved_config
from oarlock.training.privacy import account as privacy
from oarlock.training.state import TrainState
from oarlock.training.trainer import Job


def agreed(world: World, choose: Callable[[], Checkpoint | None]) -> Checkpoint | None:
    """One rank chooses and checks a checkpoint for all."""
    path = world.on_first_rank(lambda: (chosen := choose()) and str(chosen.path))
    return Checkpoint.open(Path(path)) if path else None


def to_resume(resume: bool | Path, output_dir: Path | None, say: Callable[[str], None]) -> Checkpoint | None:
    if isinstance(resume, Path):
        return folder.find(resume, say)
    if resume and output_dir is None:
        raise BadInput("resume=True needs an output_dir to look in; give one, or a checkpoint's path")
    return folder.newest_whole(output_dir, say) if resume and output_dir else None


def describing(located: Path) -> Checkpoint | None:
    """The checkpoint at this path; or for a weights file in a run's folder, one that tells of that run."""
    if located.is_dir() and not hugging_face.weight_files(located):
        return Checkpoint.open(located)
    for step in reversed(folder.steps_saved(located.parent)):
        with contextlib.suppress(BadInput):
            return Checkpoint.open(folder.step_folder(located.parent, step))
    return None


def begin_training(job: Job, resumed: Checkpoint | None) -> None:
    if not (resumed and job.settings.init_from):
        load_first_weights(job)
    job.prepare_updates()
    if resumed:
        restore(job, resumed)


def load_first_weights(job: Job) -> None:
    if job.settings.init_from:
        _init_from(job, job.settings.init_from)
    elif job.settings.init_partial:
        raise BadInput("--init-partial applies to --init-from; add that, or leave it out")


def recipe_of(job: Job, names: frozenset[str]) -> dict[str, Any]:
    return {
        "task": type(job.task).__name__,
        "built_in": type(job.task).__module__.startswith("oarlock.tasks."),
        "settings": resolve.as_json(resolve.only(job.values, names)),
        "given": sorted(job.explicit & names),
        "resolved": dataclasses.asdict(job.resolved),
    }


def keep_account_in(job: Job, run: Path) -> None:
    """A run's record has the steps that were lost in a crash too."""
    if job.account:
        job.account.take_in(job.world.on_first_rank(lambda: privacy.recorded_in(run)))
        job.account.keep_in(run)


def record_privacy(job: Job) -> None:
    """Before anything that the steps have made is written."""
    if job.account:
        job.world.on_first_rank(job.account.record)


def save(job: Job, path: Path, then: Callable[[], None] = lambda: None) -> None:
    """`then` runs once the checkpoint is whole."""
    consistency.take(job.world.everyone, "save()")
    job.saving.wait()
    record_privacy(job)
    training = recipe_of(job, resolved_config.SAVED) | {
        "progress": dataclasses.asdict(job.progress),
        "optimizer": type(job.updater.optimizer).__name__,
        "optimizer_groups": job.updater.changed_by_hand(),
        "train_samples": job.loaders.train_samples,
        "train_streams": job.loaders.train_streams,
        "loop": job.loop_state,
        "compress": job.settings.compress,
        "privacy": job.account.ledger.entries if job.account else None,
    }
    owed = compression_state.parts_of(job)
    snapshot = saving.Snapshot(job.laid_out.state(), *job.updater.state(), training, job.assets, owed)
    in_background = job.settings.save_in_background
    group = job.world.group("background") if in_background else job.world.everyone

    def write(snapshot: saving.Snapshot) -> None:
        saving.save(path, snapshot, group)
        then()

    if in_background:
        job.saving.start(partial(write, background.frozen(snapshot)))
    else:
        write(snapshot)


def load(job: Job, path: Path) -> None:
    consistency.take(job.world.everyone, "load()")
    job.saving.wait()
    checkpoint = agreed(job.world, lambda: folder.find(path, job.world.say))
    assert checkpoint is not None
    restore(job, checkpoint)


def restore(job: Job, checkpoint: Checkpoint) -> None:
    """All checks come before the first change."""
    training = checkpoint.training
    resolved = resolved_config.continued(job.resolved, job.settings, training)
    streams, streams_before = job.loaders.train_streams, training["train_streams"]
    if resolved.precision != job.resolved.precision:
        raise BadInput(
            f"{checkpoint.path} was trained in {resolved.precision}; give the Engine that precision"
        )
    if training["progress"]["steps_in_epoch"] and streams != streams_before:
        raise BadInput(
            f"{checkpoint.path} stopped inside {streams_before} streams, one for each rank, which {streams} "
            f"cannot take over; resume on {streams_before} ranks, or from the end of an epoch"
        )
    if (kind := type(job.updater.optimizer).__name__) != training["optimizer"]:
        raise BadInput(
            f"{checkpoint.path} was trained with {training['optimizer']}, and cannot go on with {kind}; "
            "start a new run from its weights with --init-from"
        )
    if bool(job.account) != (training.get("privacy") is not None):
        raise BadInput(
            f"{checkpoint.path} was trained {'without' if job.account else 'by'} DP-SGD, so epsilon would not cover "
            "the whole run; keep that, or start a new run from its weights with --init-from"
        )
    fill_model(job, weights.Weights.of(checkpoint))
    if resized := job.loaders.train_samples != training["train_samples"] and streams == streams_before:
        job.world.say(
            f"the training data had {training['train_samples']} samples at the checkpoint and has "
            f"{job.loaders.train_samples} now, so this epoch goes on in another order"
        )
    job.resolved, job.progress, job.loop_state = (
        resolved,
        TrainState(**training["progress"]),
        training["loop"],
    )
    job.loaders.rebatch(resolved.batch_size, resolved.micro_batch_size)
    if resized and (per_epoch := job.loaders.steps_per_epoch):
        done = job.progress
        done.steps_over = done.steps - done.epochs_done * per_epoch - min(done.steps_in_epoch, per_epoch)
    job.start_schedule()
    if account := job.account:
        account.go_on(job.loaders.sampling_rate, training["privacy"])
        if checkpoint.path.parent.name == "checkpoints":
            account.take_in(
                job.world.on_first_rank(lambda: privacy.recorded_in(checkpoint.path.parent.parent))
            )
    before = resolved_config.saved_layers(training)[0]
    if "loss_scale" in job.values and before.get("loss_scale") != job.settings.loss_scale:
        job.progress.loss_scale = job.settings.loss_scale
    overruled = {name for name, value in job.values.items() if before.get(name) != value}
    job.updater.load(checkpoint, training["optimizer_groups"], overruled)
    compression_state.load(job, checkpoint)


def _init_from(job: Job, path: Path) -> None:
    located = job.world.on_first_rank(lambda: str(weights.locate(path, job.world.say)))
    advice = "; --init-partial loads what fits"
    stored = weights.open_weights(Path(located))
    if kept := fill_model(job, stored, job.settings.init_partial, advice):
        job.world.say(f"{listing(kept, 8)} did not come from {path}, and keep their first values")
    if stored.pretrained and (unused := weights.left_over(job.laid_out.state(), stored)):
        job.world.say(f"{path} also holds {listing(unused, 8)}, which the model does not have")


def fill_model(job: Job, stored: weights.Weights, in_part: bool = False, advice: str = "") -> list[str]:
    kept = weights.load_into(job.laid_out.state(), stored, in_part, advice)
    job.laid_out.load_extra_state(stored.extra)
    return kept


def export_weights(job: Job, path: Path, metadata: Mapping[str, str] | None = None) -> None:
    consistency.take(job.world.everyone, "export()")
    record_privacy(job)
    export.export_live(job.laid_out.state(), job.world.everyone, path, metadata or {}, job.assets)
