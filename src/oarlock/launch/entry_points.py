"""What each rank runs for `train`.

`api.py` hands that function to the launcher, which calls it on every rank. Results go back through JSON.
"""

import dataclasses
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from oarlock.checkpoint import folder, preprocessing
from oarlock.checkpoint.files import writing
from oarlock.comm import flight_recorder
from oarlock.config import resolve
from oarlock.config.layout import AUTO
from oarlock.config.training import Values
from oarlock.errors import BadInput
from oarlock.launch import auto_layout, auto_micro_batch, callback_loading, local, remembered
from oarlock.launch.task_loading import TaskSource
from oarlock.task import Task
from oarlock.training import checkpointer, consistency, resolved_config, run_folder
from oarlock.training.banner import banner
from oarlock.training.logging import rank_log
from oarlock.training.loop import Callback, Loop
from oarlock.training.resolved_config import ResolvedConfig
from oarlock.training.trainer import Trainer, join
from oarlock.training.weight_loading import first_preprocessing
from oarlock.version import __version__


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
        before = remembered.Run.at(resume if isinstance(resume, Path) else path)
        explicit = explicit | before.vetted_settings(earlier, explicit)
        callbacks = [*callback_loading.named(explicit, earlier), *callbacks]
        start_from = resolve.layered(resolved_config.saved_layers(begun)[0] if begun else {}, explicit)

        def make() -> Task:
            made = before.make_task(source, explicit, earlier, state, world.say_once)
            if not resumed:
                preprocessing.restore(made, first_preprocessing(made, start_from, world))
            return made

        task = make()
        if measures := explicit.get("micro_batch_size") == AUTO:
            explicit = {key: value for key, value in explicit.items() if key != "micro_batch_size"}
        if explicit.get("layout") == AUTO:
            # The planner gets its own instance: a task that has seen fake tensors may keep them.
            explicit = explicit | auto_layout.chosen(make(), explicit, world, resumed)
        if measures:
            explicit = auto_micro_batch.chosen(make, explicit, world, resumed, begun)
        trainer = Trainer(task, ResolvedConfig(task, explicit, resumed, begun=begun), world, resumed)
        cleanup.callback(trainer.close)
        _check_data(trainer)
        trainer.config.check_length(trainer.state)
        if trainer.account and not trainer.state.steps and not trainer.account.affords():
            raise BadInput("--privacy-budget does not pay for one step; raise it, or --sample-noise")

        def begin() -> None:
            record = remembered.record_of(
                source, trainer.config.values, path, explicit, before if earlier else None
            )
            config = _config(trainer) | {"launch": launch, "source": record}
            with writing(path):
                run.begin(config, trainer.state.steps if resumed else None, overwrite)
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
        "threads": torch.get_num_threads(),
    }
    return {
        "oarlock": __version__,
        **settings,
        **dataclasses.asdict(trainer.config.resolved),
        **used,
        "recipe": begun,
    }
