"""Train a LightningModule, with its data, as a task. It may be of `lightning` or of `pytorch_lightning`.

The module is the model, and its steps are the forward pass. Its loaders are taken apart, since Oarlock shards the
samples itself. Lightning's Trainer never runs, so whatever only that would call is refused by name.
"""

import fcntl
import inspect
import os
import sys
import typing
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import Dataset, default_collate

from oarlock.compat.lightning_parts import hooks, loaders
from oarlock.compat.lightning_parts.logged import Logged, reported_name
from oarlock.compat.lightning_parts.optimizers import Configured
from oarlock.compat.lightning_parts.scoring_hooks import ScoringHooks
from oarlock.compat.lightning_parts.trainer import PlainRun, TrainerView
from oarlock.config.training import Settings
from oarlock.errors import BadInput, listing
from oarlock.task import Mean, Task

__all__ = ["LightningTask"]

_STAGES = {"train": "fit", "val": "fit", "test": "test", "predict": "predict"}
_STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step"}


class LightningTask(Task):
    """A LightningModule as a task. `data` is a LightningDataModule, or the training DataLoader with `val` beside it.

    Without `data`, the module's own loaders are used. The training loader gives the defaults of the batch size,
    which here is that of all ranks together, and of the order.
    """

    def __init__(self, module: nn.Module, data: Any = None, val: Any = None) -> None:
        if not hooks.is_module(type(module)):
            raise BadInput(f"LightningTask takes an instance of a LightningModule, not {module!r:.60}")
        is_data_module = hooks.is_data_module(type(data))
        if is_data_module and val is not None:
            raise BadInput("a LightningDataModule has its own val_dataloader(); leave out val")
        self._module: Any = module
        self._owners: list[Any] = [data, module] if is_data_module else [module]
        """Those with hooks for data, in the order in which Lightning calls them."""
        given = {"train": None if is_data_module else data, "val": val}
        self._loaders = {
            split: loaders.checked(each, split) for split, each in given.items() if each is not None
        }
        hooks.check(self._owners)
        if "train" not in self._loaders and not self._owner_of("train_dataloader"):
            raise BadInput(
                f"{type(module).__name__} has no train_dataloader(); put one LightningDataModule in its file, or "
                "give it data with oarlock.compat.lightning.LightningTask(module, data)"
            )
        self._trainer, self._logged = TrainerView(data if is_data_module else None), Logged()
        self._scoring_hooks = ScoringHooks(module, self._trainer, self._logged)
        self._stages: set[str] = set()
        self._configured: Configured | None = None
        self._missing: OSError | None = None
        self._attach()
        try:
            self._loader("train")
        except OSError as error:  # a coordinator has no data
            self._missing = error
        self._owners[-1].configure_model()

    def _attach(self) -> None:
        for owner in self._owners:
            owner.trainer = self._trainer
        for each in self._module.modules():
            if hooks.is_module(type(each)):
                vars(each).update(
                    log=self._logged.log, optimizers=self._trainer.optimizer, _trainer=self._trainer
                )

    def _owner_of(self, hook: str) -> Any:
        return next((each for each in self._owners if hooks.overrides(each, hook)), None)

    def _set_up(self, stage: str) -> None:
        if not self._stages:
            with _taking_turns(fcntl.LOCK_EX):
                for owner in self._owners:
                    owner.prepare_data()
        if stage not in self._stages:
            with _taking_turns(fcntl.LOCK_SH):
                for owner in self._owners:
                    owner.setup(stage=stage)
            self._stages.add(stage)

    def _loader(self, split: str) -> Any:
        if self._missing and _STAGES[split] == "fit":
            raise BadInput(f"{type(self._owners[0]).__name__} cannot read its data: {self._missing}")
        owner = self._owner_of(f"{split}_dataloader")
        if owner is not None or split in self._loaders:
            self._set_up(_STAGES[split])
        if owner is not None and split not in self._loaders:
            self._loaders[split] = loaders.checked(getattr(owner, f"{split}_dataloader")(), split)
        return self._loaders.get(split)

    def follow(self, run: Any) -> None:
        """Oarlock calls this before `optimizer`, so that `self.trainer` and `self.global_step` describe the run."""
        self._trainer.follow(run)

    def model(self) -> nn.Module:
        self._attach()
        return typing.cast(nn.Module, self._module)

    def dataset(self, split: str) -> Dataset[Any] | None:
        if split not in _STAGES or (split in _STEPS and not hooks.overrides(self._module, _STEPS[split])):
            return None
        if (loader := self._loader(split)) is None:
            return None
        return loaders.dataset_of(loader, split, self._collate_fn)

    @property
    def _collate_fn(self) -> Any:
        return self._loaders["train"].collate_fn if "train" in self._loaders else default_collate

    def collate(self, samples: list[Any]) -> Any:
        if isinstance(samples[0], loaders.OfSplit):
            split = samples[0].split
            return loaders.OfSplit(split, self._loaders[split].collate_fn([each.data for each in samples]))
        return self._collate_fn(samples)

    def sampler(self, dataset: Dataset[Any]) -> Any:
        return loaders.own_sampler(self._loader("train"), dataset)

    def defaults(self) -> dict[str, Any]:
        if self._missing:
            warnings.warn(
                f"the training loader cannot be made here ({self._missing}), so its batch size and order are "
                "unknown; a coordinator needs --batch-size",
                stacklevel=1,
            )
            return {}
        return loaders.settings_of(self._loader("train"))

    def begin_epoch(self, model: nn.Module, epoch: int) -> None:
        self._place()
        self._trainer.split = "train"
        self._module.on_train_epoch_start()

    def _place(self) -> None:
        """Tell `self.device` and torchmetrics where the weights are, since Oarlock does not call `to()`."""
        weight = next(self._module.parameters())
        device, dtype = (
            self._trainer.device or weight.device,
            torch.promote_types(weight.dtype, torch.float32),
        )
        if (device, dtype) == (self._module.device, self._module.dtype):
            return
        for each in self._module.modules():
            if hooks.is_module(type(each)):
                vars(each).update(_device=device, _dtype=dtype)
            elif hooks.is_metric(each):
                each.to(device)

    def forward(self, model: nn.Module, batch: Any) -> Any:
        split = "train" if torch.is_grad_enabled() else "val"
        if isinstance(batch, loaders.OfSplit):
            split, batch = batch
        self._place()
        self._trainer.split = split
        if owner := self._owner_of("on_after_batch_transfer"):
            batch = owner.on_after_batch_transfer(batch, 0)
        if split not in _STEPS:
            return {"batch": batch}
        with self._logged.recording(split) as values:
            result = self._call(model, _STEPS[split], batch)
        if split == "train" and isinstance(self._trainer.run, PlainRun):
            self._trainer.run.count_step()
        loss = result.get("loss") if isinstance(result, Mapping) else result
        if split != "train":
            loss = self._loss_to_score(loss, values)
        elif result is not None and not isinstance(loss, Tensor):
            raise BadInput('training_step() should return the loss, a dict with the key "loss", or None')
        return {"loss": loss, "figures": values, "batch": batch}

    def _call(self, model: Any, name: str, batch: Any) -> Any:
        step = getattr(model, name)
        arguments = (batch, self._trainer.batch_idx, 0)
        return step(*arguments[: hooks.arguments_of(type(model), name)])

    def _loss_to_score(self, returned: Any, values: Mapping[str, Any]) -> Any:
        """Pick a validation or test step's loss: the logged one, or else what the step returned."""
        if name := self._loss_among(name for name, each in values.items() if isinstance(each, Tensor | Mean)):
            return values[name]
        return returned if isinstance(returned, Tensor) and returned.numel() == 1 else None

    @property
    def _monitor(self) -> str | None:
        return (
            reported_name(self._configured.monitor) if self._configured and self._configured.monitor else None
        )

    def _loss_among(self, names: Iterable[str]) -> str | None:
        losses = [name for name in names if "loss" in name.lower()]
        return self._monitor if self._monitor in losses else min(losses, key=len, default=None)

    def loss(self, output: Any, batch: Any) -> Tensor | Mean:
        if "loss" not in output:
            raise BadInput("the predict split has no loss; score val or test")
        return Mean(0, 0) if output["loss"] is None else typing.cast(Tensor, output["loss"])

    def metrics(self, output: Any, batch: Any) -> Any:
        return output["figures"]

    def predictions(self, output: Any, batch: Any) -> Any:
        if hooks.overrides(self._module, "predict_step"):
            return self._call(self._module, "predict_step", output["batch"])
        return super().forward(self._module, output["batch"])

    def optimizer(self, model: nn.Module) -> Optimizer:
        if self._trainer.run is None:
            self.follow(PlainRun(self._length(), self._length(), Settings()))
        self._configured = Configured(model)
        if isinstance(run := self._trainer.run, PlainRun):
            run.optimizers.optimizers = [self._configured.optimizer]
        return self._configured.optimizer

    def schedule(self, optimizer: Optimizer, total_steps: int) -> LRScheduler | None:
        assert self._configured
        scheduler = self._configured.scheduler(self._trainer.steps_per_epoch)
        if isinstance(scheduler, ReduceLROnPlateau):
            self._trainer.check_monitor(str(self._configured.monitor), scheduler.mode)
        return scheduler

    def _length(self) -> int | None:
        with suppress(TypeError):  # a stream may have none
            return len(self._loader("train"))
        return None


def scoring_hooks(task: Task, split: str) -> tuple[ScoringHooks, int] | None:
    """The module's hooks around a pass over the split, if it has any, and the batch size of its loader."""
    if not (isinstance(task, LightningTask) and task._scoring_hooks.exist(split)):
        return None
    task._place()
    loader = task._loader(split) or task._loader("train")
    return task._scoring_hooks, loader.batch_sampler.batch_size


def name_of_loss(task: LightningTask, split: str, values: Mapping[str, float], has_loss: bool) -> str | None:
    """Return which logged metric of a pass is its loss. `has_loss` says that its steps gave one."""
    if split == "val" and task._monitor and task._monitor not in values:
        raise BadInput(
            f"ReduceLROnPlateau monitors {task._monitor}, and validation logs {listing(values) or 'nothing'}; "
            "monitor a metric that it logs"
        )
    name = task._loss_among(values)
    if not (name or has_loss):
        warnings.warn(
            f"{_STEPS[split]}() neither logs nor returns a loss; choose a --best-metric", stacklevel=1
        )
    return name


@contextmanager
def _taking_turns(kind: int) -> Iterator[None]:
    """Lock the current folder, so that no rank writes the data while another reads or writes it."""
    with ExitStack() as held:
        with suppress(OSError):  # some network file systems lock no folder
            held.callback(os.close, folder := os.open(".", os.O_RDONLY))
            fcntl.flock(folder, kind)
        yield


def is_module(found: object) -> bool:
    """Whether it is a LightningModule's class. It imports nothing."""
    return isinstance(found, type) and hooks.is_module(found)


def as_task(found: Any) -> Any:
    """A task for a LightningModule, and a task's class for its class. Anything else stays as it is."""
    if is_module(found):
        return _task_class(found)
    return LightningTask(found) if is_module(type(found)) else found


def _data_module_beside(kind: type[Any]) -> type[Any] | None:
    if hooks.overrides(kind, "train_dataloader"):
        return None
    names = vars(sys.modules[kind.__module__]) if kind.__module__ in sys.modules else {}
    found = {
        each
        for each in names.values()
        if isinstance(each, type) and hooks.is_data_module(each) and hooks.overrides(each, "train_dataloader")
    }
    if len(found) > 1:
        raise BadInput(
            f"{kind.__name__}'s file has the data modules {listing(sorted(each.__name__ for each in found))}; choose "
            "one in a subclass of oarlock.compat.lightning.LightningTask"
        )
    return found.pop() if found else None


def _parameters(kind: type[Any]) -> dict[str, inspect.Parameter]:
    hints: dict[str, Any] = {}
    with suppress(NameError, TypeError):
        hints = typing.get_type_hints(kind.__init__, include_extras=True)
    return {
        name: each.replace(kind=each.KEYWORD_ONLY, annotation=hints.get(name, each.empty))
        for name, each in list(inspect.signature(kind.__init__).parameters.items())[1:]
        if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }


@cache
def _task_class(kind: type[Any]) -> type[Task]:
    """Make a task class whose arguments are the module's and its data module's. A shared one goes to both."""
    parts = {each: _parameters(each) for each in (kind, _data_module_beside(kind)) if each}

    def __init__(self: LightningTask, **arguments: Any) -> None:
        made = (
            part(**{name: arguments[name] for name in names if name in arguments})
            for part, names in parts.items()
        )
        LightningTask.__init__(self, *made)

    merged: dict[str, inspect.Parameter] = {}
    for name, each in (item for parameters in parts.values() for item in parameters.items()):
        merged[name] = each if each.default is each.empty else merged.get(name, each)
    first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    __init__.__signature__ = inspect.Signature([first, *merged.values()])  # type: ignore[attr-defined]
    __init__.__annotations__ = {
        name: each.annotation for name, each in merged.items() if each.annotation is not each.empty
    }
    members = {
        "__init__": __init__,
        "__module__": kind.__module__,
        "__doc__": kind.__doc__,
        "made_of": tuple(parts),
    }
    return type(kind.__name__, (LightningTask,), members)
