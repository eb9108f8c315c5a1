"""`--micro-batch-size auto`: train a copy of the task on growing micro-batches, and keep the largest that fits.

Each size is tried only if the one before it predicts that it fits. Running out of memory is no way to find the limit:
the kernel kills a CPU rank for it, and the other ranks are left in a collective.
"""

import copy
import gc
import math
import weakref
from collections.abc import Callable
from contextlib import closing
from typing import Any

from torch import nn

from oarlock import torch_private
from oarlock.checkpoint.folder import Checkpoint
from oarlock.comm import memory
from oarlock.comm.world import World
from oarlock.config.training import Values
from oarlock.errors import BadInput
from oarlock.task import Task
from oarlock.training.engine import engine_over
from oarlock.training.rank_shares import MICRO_BATCHES_A_RANK
from oarlock.training.resolved_config import ResolvedConfig
from oarlock.training.state import TrainState
from oarlock.training.trainer import Trainer

# The rest is for longer samples than those tried, validation, saving and fragmentation.
# A CPU rank keeps its freed blocks, and over many passes its heap may double.
_USABLE = {"cuda": 0.8, "cpu": 0.4}
_MOST_SKIPPED_STEPS = 20


def chosen(
    make: Callable[[], Task],
    explicit: Values,
    world: World,
    resumed: Checkpoint | None,
    begun: dict[str, Any] | None,
) -> Values:
    """`explicit` with a number in place of `auto`. A resumed run keeps its size, which decides its result."""
    if resumed:
        return explicit | {"micro_batch_size": resumed.training["resolved"]["micro_batch_size"]}
    task = _for_trials(make)
    # A compiled model needs no more memory, and would compile again for each size. Each rank must try each size.
    trial = {
        key: value
        for key, value in explicit.items()
        if key not in ("micro_batch_size", "compile", "cuda_graphs", "rank_shares")
    }
    # Trials take the first samples again and again, and one of them may be bad.
    trial["max_skipped_steps"] = 1000 * _MOST_SKIPPED_STEPS
    if (config := ResolvedConfig(task, trial, begun=begun)).settings.sample_noise:
        raise BadInput("--micro-batch-size auto would read samples outside DP-SGD's account; give a number")
    with closing(Trainer(task, config, world)) as trainer:
        size, peak, limit = _largest(trainer, MICRO_BATCHES_A_RANK if explicit.get("rank_shares") else 1)
    del trainer, task
    gc.collect()
    memory.release(world.device)
    world.say_once(
        f"--micro-batch-size auto takes {size}, which used {peak / 2**30:.2f} of {limit / 2**30:.2f} GiB; "
        f"to get the same dropout and batch statistics elsewhere, give --micro-batch-size {size}"
    )
    return explicit | {"micro_batch_size": size}


def _for_trials(make: Callable[[], Task]) -> Task:
    """A task whose training leaves the real one's model as it is."""
    first, second = make(), make()
    try:
        trial = copy.deepcopy(first) if first is second else first
    except (TypeError, RuntimeError, copy.Error) as error:
        raise BadInput(
            f"--micro-batch-size auto trains a copy of the task, which cannot be copied ({error}); pass its class"
        ) from None
    build, others = trial.model, [weakref.ref(each) for each in second.model().parameters()]

    def model() -> nn.Module:
        del trial.model
        made = build()
        if {id(each) for each in made.parameters()} & {id(each()) for each in others}:
            raise BadInput(
                "--micro-batch-size auto trains a copy of the model, and model() returns the same parameters each "
                "time; build the model in model(), or give a number"
            )
        return made

    trial.model = model  # type: ignore[method-assign]
    return trial


def _largest(trainer: Trainer, least_passes: int) -> tuple[int, int, int]:
    """A size that leaves each rank `least_passes`, and this rank's bytes: those that it took, and all that it has."""
    world, resolved, layout = trainer.world, trainer.config.resolved, trainer.mesh.layout
    # Unlike the engine's step(), this calls no callbacks.
    start_step = engine_over(trainer)[1]
    ranks = len(trainer.settings.towers.split(",")) if trainer.settings.towers else trainer.mesh.data.size

    def peak_at(size: int, position: TrainState) -> int:
        # A second pass runs beside the first one's gradients. A pipeline holds many micro-batches at once.
        batch_size = resolved.batch_size if layout.pp > 1 else min(resolved.batch_size, 2 * size * ranks)
        trainer.loaders.rebatch(batch_size, size)
        memory.reset_peak(world.device)
        try:
            start_step(next(trainer.loaders.train_batches(position, lambda: False)))()
        except Exception as error:
            error.add_note(
                f"--micro-batch-size auto was trying {size}; if the task cannot take that, give a number"
            )
            raise
        return memory.peak(world.device)

    has_batch_norm = any(isinstance(each, torch_private.BatchNorm) for each in trainer.model.module.modules())
    size = min(resolved.micro_batch_size, 1 + any(world.everyone.all_gather_json(has_batch_norm)))
    most = max(size, math.ceil(resolved.micro_batch_size / least_passes))
    # The optimizer's state exists only after an update, which a bad sample or fp16's loss scale may put off.
    while not trainer.state.updates and trainer.state.steps < _MOST_SKIPPED_STEPS:
        peak_at(size, trainer.state)
    memory.release(world.device)
    fixed = memory.in_use(world.device)
    world.everyone.barrier()
    free = memory.free(world.device, world.local_size)
    while True:
        peak = peak_at(size, TrainState())
        more = (fixed + _USABLE[world.device.type] * free - peak) * size / max(1, peak - fixed)
        fits = min(world.everyone.all_gather_json(min(most, 2 * size, size + math.floor(more))))
        if fits <= size or (fits < most and fits < 1.05 * size):
            break
        size = fits
    # Micro-batches of equal size take no more passes, and less memory.
    return math.ceil(most / math.ceil(most / size)), peak, fixed + free
