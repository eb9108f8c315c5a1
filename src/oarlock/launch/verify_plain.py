"""The second half of `oarlock verify`: one process against a plain PyTorch loop, with whole batches and with halves.

Whole batches leave only one right answer, also for dropout, BatchNorm and queues. Halves then show whether the result
depends on how a batch is cut, as that of a scalar loss over masked tokens may.
"""

import copy
import dataclasses
import random
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from oarlock import seeds
from oarlock.compat.lightning import LightningTask
from oarlock.compat.lightning_parts.trainer import PlainRun
from oarlock.config.training import Values
from oarlock.launch.task_loading import TaskSource
from oarlock.parallel.precision import loop_over_float64_experts
from oarlock.parallel.spec import build_model, tensors_of
from oarlock.task import Task
from oarlock.training import plain_loop, verification
from oarlock.training.evaluator import Evaluator
from oarlock.training.optim import muon
from oarlock.training.optim.factory import make_optimizers
from oarlock.training.optim.schedules import Schedule
from oarlock.training.resolved_config import Resolved, ResolvedConfig
from oarlock.training.trainer import Trainer, join
from oarlock.training.verification import Difference


class _Tap:
    """Keeps the batches that a task gets, and gives the same random numbers to every run."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._calls = device, 0
        self.batches: list[Any] = []
        self.validation: Any = None
        self.draws = False

    def _state(self) -> list[Any]:
        generators = [each.get_state().tolist() for each in seeds.torch_generators(self._device)]
        return [generators, random.getstate(), repr(np.random.get_state(legacy=False))]

    @contextmanager
    def on(self, task: Task) -> Iterator[None]:
        forward, loss = task.forward, task.loss

        def seeded(function: Any, first: Any, batch: Any) -> Any:
            self._calls += 1
            seeds.seed_generators(self._calls, self._device)
            before, result = self._state(), function(first, batch)
            self.draws |= self._state() != before
            return result

        def tapped(model: nn.Module, batch: Any) -> Any:
            if torch.is_grad_enabled():
                self.batches.append(copy.deepcopy(batch))
            else:
                self.validation = copy.deepcopy(batch)
            return seeded(forward, model, batch)

        # Not `setattr`, which a frozen dataclass forbids.
        with patch.dict(vars(task), forward=tapped, loss=lambda output, batch: seeded(loss, output, batch)):
            yield


class PlainComparison:
    def __init__(
        self, source: TaskSource, explicit: Values, resolved: Resolved, steps: int, scratch: Path
    ) -> None:
        """`explicit` and `resolved` are the one-process run's."""
        self._source, self._steps, self._scratch = source, steps, scratch
        # Half precision would only hide mistakes that are not its own.
        self.precision: Literal["fp32", "fp64"] = "fp64" if resolved.precision == "fp64" else "fp32"
        of_half = ("amp", "precision", "tf32")
        self._explicit = {
            key: each for key, each in explicit.items() if key not in of_half and "loss_scale" not in key
        }
        self._explicit["precision"] = self.precision
        # A user's whole batch may not fit.
        self.whole = min(resolved.batch_size, 2 * resolved.micro_batch_size)
        self.half = min(resolved.micro_batch_size, -(-self.whole // 2))
        self._resolved = dataclasses.replace(resolved, batch_size=self.whole, precision=self.precision)
        self._world = join(self._explicit, remark_on_device=False)
        self.why_no_halves = "a batch has one sample" if self.whole < 2 else None

    def with_whole_batches(self) -> list[Difference]:
        ours, self._tap = self._oarlock("whole", self.whole, is_steady=False)
        self._has_batch_norm = ours["has_batch_norm"]
        self._plain_record, _ = self._plain("plain", is_steady=False)
        if ours["has_collective"]:
            self.why_no_halves = "the task has a collective"
        elif ours["has_balancing_loss"]:
            self.why_no_halves = "each micro-batch has its own balancing loss"
        elif ours["is_in_order"]:
            self.why_no_halves = "each forward pass changes the model for the next"
        elif ours["has_batch_norm"] and self.half < 2:
            self.why_no_halves = "BatchNorm needs two samples"
        return self._compare("whole", ours, "plain", self._plain_record)

    def with_halves(self) -> list[Difference] | None:
        """None if the model does not allow it. Call `with_whole_batches` first."""
        if self.why_no_halves:
            return None
        folder, plain = "plain", self._plain_record
        if self._tap.draws or self._has_batch_norm:
            plain, draws = self._plain(folder := "steady", is_steady=True)
            if draws:
                self.why_no_halves = "the task draws random numbers other than dropout's"
                return None
        return self._compare("halves", self._oarlock("halves", self.half, is_steady=True)[0], folder, plain)

    def _compare(self, ours: str, our_record: Any, theirs: str, their_record: Any) -> list[Difference]:
        their_record = their_record | {"kinds": our_record["kinds"]}
        return verification.compare(self._scratch / ours, self._scratch / theirs, our_record, their_record)

    def _config(self, task: Task, micro_batch_size: int) -> ResolvedConfig:
        pinned = dataclasses.replace(self._resolved, micro_batch_size=micro_batch_size)
        return ResolvedConfig(task, self._explicit, pinned=pinned)

    @contextmanager
    def _steadied(self, model: nn.Module, is_steady: bool) -> Iterator[None]:
        """Without dropout and batch statistics, which depend on the micro-batch in any loop."""
        with ExitStack() as contexts:
            if is_steady:
                verification.freeze_batch_norm(model, synchronised_too=True)
                contexts.enter_context(verification.without_dropout())
            yield

    def _oarlock(self, folder: str, micro_batch_size: int, is_steady: bool) -> tuple[dict[str, Any], _Tap]:
        task, tap = self._source.make(self._explicit), _Tap(self._world.device)
        with (
            tap.on(task),
            closing(Trainer(task, self._config(task, micro_batch_size), self._world)) as trainer,
        ):
            trainer.model.rng.remove()
            self._lengths = trainer.total_steps, trainer.loaders.steps_per_epoch
            with self._steadied(trainer.model.module, is_steady):
                record = verification.record(trainer, self._scratch / folder, self._steps)
            return record | {"has_balancing_loss": trainer.forward_loss.weighting.has_balancing_loss}, tap

    def _plain(self, folder: str, is_steady: bool) -> tuple[dict[str, Any], bool]:
        """Returns its record, and whether it drew random numbers."""
        task, tap = self._source.make(self._explicit), _Tap(self._world.device)
        settings, explicit = (config := self._config(task, self.whole)).settings, config.explicit
        model = self._first_model(task, config)
        if isinstance(task, LightningTask):
            task.follow(PlainRun(*self._lengths, settings))
        with seeds.seeded(settings.seed, self._world.device):
            optimizers = make_optimizers(task, model, settings, explicit)
            muon.stop_rounding(optimizers)
            for group in (group for each in optimizers for group in each.param_groups):
                group["lr"] = group["lr"] * self._resolved.lr_factor
            own, built_in = Schedule(task, settings, explicit).start(optimizers, *self._lengths, 0)
            # One validation cannot make a plateau.
            schedulers = [each for each in (*own, *built_in) if not isinstance(each, ReduceLROnPlateau)]
            data = copy.deepcopy((self._tap.batches, self._tap.validation))
            with tap.on(task), self._steadied(model, is_steady), torch.enable_grad():
                rest = settings.clip_norm, settings.ema, self._lengths[1], *data, self._scratch / folder
                return plain_loop.train(task, model, optimizers, schedulers, *rest), tap.draws

    def _first_model(self, task: Task, config: ResolvedConfig) -> nn.Module:
        model = build_model(task, config.settings.seed, self._world.device)
        if config.settings.init_from or any(each.is_meta for each in tensors_of(model).values()):
            # Closing gives the plain model back, with its initial weights.
            with closing(Evaluator(task, config, self._world)) as evaluator:
                evaluator.load_first_weights()
            return evaluator.model.module
        model.to(self._world.device)
        model = model.double() if self.precision == "fp64" else model.float()
        loop_over_float64_experts(model)
        return model
