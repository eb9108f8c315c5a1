"""Find a task's workload by running one micro-batch on fake tensors, so that a model of any size can be planned."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from oarlock import seeds
from oarlock.config.training import Precision, Settings
from oarlock.data.batch import to_device
from oarlock.data.order import Batching
from oarlock.errors import BadInput, OarlockError
from oarlock.parallel import blocks
from oarlock.parallel.granularity import Granularity, granularity
from oarlock.parallel.logits.chunks import CHUNKS
from oarlock.parallel.logits.head import find_head
from oarlock.parallel.pipeline import stages
from oarlock.parallel.pipeline.stubs import Stubs
from oarlock.parallel.pipeline.trace import probe
from oarlock.parallel.precision import PrecisionPolicy, own_precision
from oarlock.parallel.spec import build_model, switch_off_caches
from oarlock.parallel.tensor.rules import Rule, find_rules
from oarlock.planner.tracing import Tracer
from oarlock.planner.workload import TPAmount, Workload
from oarlock.task import Splits, Task
from oarlock.torch_private import BatchNorm, fake_tensors, tree_flatten
from oarlock.training.forward import as_mean

_CPU = torch.device("cpu")
# A model with data-dependent control flow cannot run on fake tensors. Up to this size it is run on real ones.
_MOST_REAL_PARAMETERS = 250e6


def states_of(settings: Settings) -> float:
    """Return how many values the built-in optimizer and `--ema` keep for each parameter."""
    own = float(bool(settings.momentum)) if settings.optimizer == "sgd" else 2.0 + settings.amsgrad
    return own + bool(settings.ema)


def workload_of(task: Task, settings: Settings, devices: int) -> Workload:
    """Trace the task on its first two samples: on fake tensors, or on real ones if that fails and it is small."""
    with seeds.seeded(settings.seed):
        dataset: Any = task.dataset("train")
        if dataset is None:
            raise BadInput('dataset("train") returned None; return the training data')
        is_stream = isinstance(dataset, IterableDataset)
        samples = list(
            itertools.islice(dataset if is_stream else (dataset[n] for n in range(len(dataset))), 2)
        )
        if not samples:
            raise BadInput('the "train" data set is empty')
        example = task.collate(samples)
    length = None if is_stream else len(dataset)
    dry_run = _DryRun(task, settings, example, len(samples))
    try:
        with _quiet_fakes():
            workload = dry_run.workload(length, devices)
    except OarlockError:
        raise
    except Exception as error:
        if dry_run.parameters > _MOST_REAL_PARAMETERS:
            raise BadInput(
                f"the task cannot run on fake tensors ({type(error).__name__}: {str(error).partition(chr(10))[0]}), "
                "and is too large to try for real; plan a smaller version, or its size with --params"
            ) from None
        workload = dry_run.workload(length, devices)
    groups = (granularity(each, group) for each in dry_run.optimizers for group in each.param_groups)
    return replace(workload, granularity=max(groups, default=Granularity.ELEMENT))


@contextlib.contextmanager
def _quiet_fakes() -> Iterator[None]:
    logging.disable(logging.ERROR)
    try:
        # Module.to(), which peft calls, cannot swap fake tensors. `_DryRun` sets their dtypes and devices anyway.
        with fake_tensors(), patch.object(torch.utils, "swap_tensors", lambda *_: None):
            yield
    finally:
        logging.disable(logging.NOTSET)


class _DryRun:
    """Builds the model and traces it. `parameters` is set first, so that it is known even if tracing fails."""

    def __init__(self, task: Task, settings: Settings, example: Any, samples: int) -> None:
        self._task, self._settings, self._example, self._samples = task, settings, example, samples
        self.parameters = 0
        self.optimizers: Sequence[torch.optim.Optimizer] = ()

    def _model(self) -> tuple[nn.Module, Precision]:
        """Build the model, with its weights in the dtypes that training would keep them in."""
        model = build_model(self._task, self._settings.seed, _CPU)
        self.parameters = sum(each.numel() for each in model.parameters())
        precision = "bf16" if self._settings.amp else self._settings.precision or own_precision(model)
        policy, fresh = PrecisionPolicy.of(precision), dict[int, Tensor]()
        for module in model.modules():
            for name, tensor in [
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            ]:
                dtype = policy.stored_dtype(tensor)
                values = (
                    torch.zeros(tensor.shape, dtype=dtype) if tensor.is_meta else tensor.detach().to(dtype)
                )
                made = (
                    nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
                )
                setattr(module, name, fresh.setdefault(id(tensor), made))
        switch_off_caches(model.modules())
        return model if model.training else model.train(), precision

    def workload(self, length: int | None, devices: int) -> Workload:
        task, settings, (model, precision) = self._task, self._settings, self._model()
        splits, data = (
            task.splits(model) or Splits(),
            to_device(self._example, _CPU, PrecisionPolicy.of(precision).master),
        )
        found = blocks.find_blocks(model, splits.blocks)
        names = list(blocks.top_level_modules(model, found))

        def rules(ranks: int) -> dict[str, Rule]:
            with contextlib.suppress(BadInput):
                return find_rules(model, splits.tensor, ranks)
            return {}

        def score(output: Any) -> Any:
            return as_mean(task.loss(output, data), self._samples, "the loss").total

        def loss() -> Any:
            with PrecisionPolicy.of(precision).autocast(_CPU):
                total = score(task.forward(model, data))
            if not (isinstance(total, Tensor) and total.requires_grad):
                raise BadInput(
                    "the loss does not depend on any trainable parameter; compute it from the model's output"
                )
            return total

        with seeds.generators_preserved():
            modules = Tracer(model, {name: name in found for name in names}, rules(1), self._samples).run(
                loss
            )
        if task.logits_on_demand and not settings.sample_noise:
            head = find_head(model, task.logits_on_demand, found)
            for cost in modules:
                if cost.name == head:
                    # The trace ran on whole logits, and charged the loss's copies of them to the head.
                    cost.saved, cost.largest_output = TPAmount(cost.input_bytes), cost.largest_output / CHUNKS
        states, probed = self._states(model), None
        if devices > 1 and type(task).forward is Task.forward:
            # As in training, any failure of the trace means that the model cannot be pipelined.
            with contextlib.suppress(Exception):
                probed = probe(model, Stubs(model, names), lambda: task.forward(model, data), score)

        @functools.cache
        def starts(count: int) -> list[int] | None:
            with contextlib.suppress(BadInput):
                planned = stages.plan(probed, names, count, splits.stages) if probed else []
                return [[module.name for module in modules].index(stage.first) for stage in planned] or None
            return None

        least = 1 + any(isinstance(module, BatchNorm) for module in model.modules())
        batch_size = (
            settings.batch_size_per_rank * devices if settings.batch_size_per_rank else settings.batch_size
        )
        per_epoch = length and Batching(batch_size, batch_size, settings.drop_last, least > 1).steps(length)
        ids = next(
            (each for each in tree_flatten(task.inputs(self._example))[0] if isinstance(each, Tensor)), None
        )
        return Workload(
            f"{type(task).__name__}, with {self.parameters:,} parameters",
            modules,
            precision,
            states,
            batch_size,
            functools.cache(lambda ranks: bool(rules(ranks))),
            starts,
            least,
            per_epoch,
            settings.steps or (per_epoch and per_epoch * (settings.epochs or 1)),
            ids.shape[1] if ids is not None and ids.ndim == 2 and ids.dtype == torch.int64 else None,
        )

    def _states(self, model: nn.Module) -> float:
        """Return the optimizer's values for each parameter. A task's own optimizer takes a step to show them."""
        if (made := self._task.optimizer(model)) is None:
            return states_of(self._settings)
        optimizers = made if isinstance(made, Sequence) else [made]
        self.optimizers = [each for each in optimizers if isinstance(each, torch.optim.Optimizer)]
        # Optimizers call item() on their step count, which can fail on a fake tensor.
        with contextlib.suppress(Exception):
            for optimizer in optimizers:
                optimizer.step()
            kept = (
                each
                for optimizer in optimizers
                for state in optimizer.state.values()
                for each in state.values()
                if isinstance(each, Tensor)
            )
            return bool(self._settings.ema) + sum(each.numel() for each in kept) / sum(
                each.numel() for each in model.parameters() if each.requires_grad
            )
        return 2.0 + bool(self._settings.ema)
