"""The part of `Engine` that serves a bare model: the user's loop keeps its loader, its loss and its random numbers."""

import math
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import torch_private
from oarlock.data.batch import map_tensors, to_device
from oarlock.errors import BadInput, TrainingFailed
from oarlock.task import Mean
from oarlock.training import consistency, own_loader, own_loss
from oarlock.training.bare_model import BareModel
from oarlock.training.forward import Loss, as_mean
from oarlock.training.trainer import Trainer


def _rows(data: Any) -> int | None:
    """The length of the first tensor in nested data."""
    leaves = torch_private.tree_flatten(data)[0]
    return next((len(each) for each in leaves if isinstance(each, Tensor) and each.ndim), None)


class _InputRows:
    """A forward hook that notes the size of the last batch. A closure would keep the model from being pickled."""

    rows: int | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled():
            self.rows = _rows((args, kwargs))


class OwnLoop:
    def __init__(self, trainer: Trainer, bare: BareModel) -> None:
        self._trainer, self._world, self._input = trainer, trainer.world, _InputRows()
        self._group = trainer.mesh.data
        """It has all ranks too, and is free while an open step's check occupies the world's."""
        self._samples: int | None = None
        """This rank's, in the batch that the loop has now."""
        self._hook = trainer.model.module.register_forward_pre_hook(self._input, with_kwargs=True)
        # Seeding at each layer would change the loop's own draws, and so its loader's order.
        trainer.model.rng.remove()
        bare.restore_modes()
        if trainer.optimizers.shards.is_divided:
            whose = "the model's and the optimizer's" if trainer.model.fsdp else "the optimizer's"
            self._world.say_once(
                f"under {trainer.mesh.layout}, {whose} state_dict() has only this rank's share; in place of "
                "torch.save, call engine.export() or engine.save() on every rank"
            )

    def epoch(self, loader: Iterable[Any]) -> Generator[Any, None, None]:
        trainer, state, device = self._trainer, self._trainer.state, self._world.device
        if not isinstance(loader, Iterable):
            raise BadInput(f"batches() takes a DataLoader, not a {type(loader).__name__}")
        if self._world.size > 1 and not torch.is_grad_enabled():
            raise BadInput(
                "engine.batches() gives each rank a share, so metrics from it would not be the whole data's; "
                "to validate, loop over the loader itself"
            )
        self.check_same_call("batches()")
        first, dealer = state.steps, trainer.loaders.dealer
        unequal = dealer.shares if dealer else None
        try:
            with closing(
                own_loader.shares(loader, self._group, device, state.epochs_done, unequal)
            ) as shares:
                for data, samples in shares:
                    if trainer.settings.steps and trainer.finished():
                        return
                    self._samples, trainer.scope.dummy = samples, samples == 0
                    if trainer.settings.precision:
                        yield to_device(data, device, trainer.model.precision.master)
                    else:
                        yield map_tensors(lambda each: each.to(device), data, "to", device)
        finally:
            self._samples, trainer.scope.dummy = None, False
            if state.steps > first:
                state.end_epoch()

    def part_of(self, loss: Tensor | Mean, is_first: bool) -> tuple[Loss, int]:
        """This rank's part of a loss, and its samples. The counts of a step's parts add up to 1, so its losses add."""
        as_mean(loss, 1, "the loss")
        if (
            not isinstance(total := loss.total if isinstance(loss, Mean) else loss, Tensor)
            or not total.requires_grad
        ):
            raise BadInput(
                "the loss has no gradient; compute it outside torch.no_grad(), without .item() or .detach()"
            )
        if self._trainer.loaders.dealer and self._samples is None:
            raise BadInput(
                "rank_shares divides the batches of engine.batches(loader), and this loss is of none of them; "
                "loop over that, or leave it out"
            )
        self.check_same_call("backward()")
        samples = next(each for each in (self._samples, self._input.rows, 1) if each is not None)
        part, of_samples = own_loss.weighed(loss, samples, self._group)
        return Loss(part.reshape(()), of_samples * is_first), samples

    def keep_buffers(self, samples: int) -> None:
        """Commit the buffers after each pass, so that the next one starts from them as in a plain loop."""
        buffers = self._trainer.model.buffers
        if buffers.kinds == 1 and not buffers.in_place:
            return
        everyones = self._group.all_gather_json([samples, *map(float, buffers.changes())])
        total, *changes = map(sum, zip(*everyones, strict=True))
        # Otherwise the update sees that too, and skips the step.
        if total and all(map(math.isfinite, changes)):
            buffers.commit(changes, total)
            buffers.begin_step()

    def check_same_call(self, call: str) -> None:
        """Raise unless all ranks are in `call`. The step's own check would come after backward's collectives."""
        if not self._trainer.step.is_open:
            consistency.take(self._world.everyone, "step()")
        for rank, theirs in enumerate(self._group.all_gather_json(call)):
            if theirs != call:
                raise TrainingFailed(
                    f"rank {self._group.rank} entered {call} while rank {rank} entered {theirs}; over a bare model, "
                    "every rank makes the same calls, equally often"
                )

    def close(self) -> None:
        """Give the loop its optimizers back, unless they hold only this rank's share."""
        self._hook.remove()
        optimizers = self._trainer.optimizers
        if optimizers.shards.is_divided or not optimizers.shards.is_on_device:
            return
        for table in (
            table for each in optimizers.optimizers for table in torch_private.own_step_hooks(each)
        ):
            for key in [key for key, hook in table.items() if getattr(hook, "__self__", None) is optimizers]:
                del table[key]
