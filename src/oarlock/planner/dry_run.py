"""Find a task's workload by running one micro-batch on fake tensors, so that a model of any size can be planned."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple, cast
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from oarlock import seeds
from oarlock.comm.group import Group
from oarlock.config.layout import Layout
from oarlock.config.training import Settings
from oarlock.data.batch import to_device
from oarlock.data.order import Batching
from oarlock.errors import BadInput, OarlockError
from oarlock.parallel import blocks
from oarlock.parallel.context.checks import check_layers
from oarlock.parallel.expert.layers import ExpertParallel
from oarlock.parallel.expert.modules import find_experts
from oarlock.parallel.logits.head import find_head
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.pipeline import stages
from oarlock.parallel.pipeline.stubs import Stubs
from oarlock.parallel.pipeline.trace import Trace, probe
from oarlock.parallel.precision import (
    PrecisionPolicy,
    WeightCasts,
    autocast_grouped_mm,
    expert_weights,
    loop_over_float64_experts,
    own_precision,
)
from oarlock.parallel.spec import build_model, first_names, switch_off_caches
from oarlock.parallel.tensor.layers import TensorParallel
from oarlock.parallel.tensor.rules import Rule, find_rules
from oarlock.parallel.tensor.sequence import split_sequence
from oarlock.planner.fakes import FakeWeights, tensors_in
from oarlock.planner.optimizers import Optimizers
from oarlock.planner.parameters import split_parameters, with_weights
from oarlock.planner.tracing import Tracer
from oarlock.planner.workload import Logits, ModuleCost, Workload
from oarlock.task import Splits, Task
from oarlock.torch_private import BatchNorm
from oarlock.training.forward import as_mean

_CPU = torch.device("cpu")
# A model that reads what it has computed cannot run on fake tensors. Up to this size it is run on real ones.
_MOST_REAL_PARAMETERS = 250e6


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
            raise BadInput('the "train" dataset is empty')
        example = task.collate(samples)
    dry_run = _DryRun(task, settings, example, len(samples))
    try:
        with _quiet_fakes() as fakes:
            dry_run.trace(fakes.building(), fakes, devices)
    except OarlockError:
        raise
    except Exception as error:
        if dry_run.parameters > _MOST_REAL_PARAMETERS:
            raise BadInput(
                f"the task cannot run on fake tensors ({type(error).__name__}: {str(error).partition(chr(10))[0]}), "
                "and is too large to try for real; plan a smaller version, or its size with --params"
            ) from None
        dry_run.trace(contextlib.nullcontext(), contextlib.nullcontext(), devices)
    return dry_run.workload(None if is_stream else len(dataset), devices)


@contextlib.contextmanager
def _quiet_fakes() -> Iterator[FakeWeights]:
    level = logging.root.manager.disable
    logging.disable(max(level, logging.ERROR))
    try:
        # Module.to(), which peft calls, cannot swap fake tensors. `_DryRun` sets their dtypes and devices anyway.
        with patch.object(torch.utils, "swap_tensors", lambda *_: None):
            yield FakeWeights()
    finally:
        logging.disable(level)


class _Pass(NamedTuple):
    tracer: Tracer
    modules: list[ModuleCost]


class _DryRun:
    """Builds the model and traces it. `parameters` is set first, so that it is known even if tracing fails."""

    def __init__(self, task: Task, settings: Settings, example: Any, samples: int) -> None:
        self._task, self._settings, self._example, self._samples = task, settings, example, samples
        self.parameters = 0

    def _build(self) -> None:
        """Build the model, with its weights in the dtypes that training would keep them in."""
        self._model = model = build_model(self._task, self._settings.seed, _CPU)
        self.parameters = sum(each.numel() for each in model.parameters())
        precision = "bf16" if self._settings.amp else self._settings.precision or own_precision(model)
        self._policy, fresh = PrecisionPolicy.of(precision), dict[int, Tensor]()
        for module in model.modules():
            for name, tensor in [
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            ]:
                dtype = self._policy.stored_dtype(tensor)
                values = (
                    torch.zeros(tensor.shape, dtype=dtype) if tensor.is_meta else tensor.detach().to(dtype)
                )
                made = (
                    nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
                )
                setattr(module, name, fresh.setdefault(id(tensor), made))
        switch_off_caches(model.modules())
        loop_over_float64_experts(model)
        if not model.training:
            model.train()

    def trace(self, building: Any, running: Any, devices: int) -> None:
        """The model is built within the context `building`, and run within `running`."""
        with building:
            self._build()
        model, task = self._model, self._task
        self._splits = task.splits(model) or Splits()
        self._blocks = blocks.find_blocks(model, self._splits.blocks)
        self._names, self._experts = list(blocks.top_level_modules(model, self._blocks)), find_experts(model)
        self._data = to_device(self._example, _CPU, self._policy.master)
        self._refusals: dict[str, str] = {}
        self._rules: Mapping[str, Rule] = {}
        with self._noting("tp"):
            self._rules = find_rules(model, self._splits.tensor, 1)
            split_parameters(model, self._rules)
        if "tp" in self._refusals:
            self._rules = {}
        if self._policy.half and (of_experts := expert_weights(model)):
            casts = WeightCasts(model, self._names, self._policy, _CPU)
            for name in of_experts:
                casts.add(name, self._policy.half)
        with running, seeds.generators_preserved():
            self._plain = self._under_ep = self._run()
            self._optimizers = Optimizers(task, model, self._settings)
            if devices > 1:
                self._try_axes()

    @contextlib.contextmanager
    def _noting(self, axis: str) -> Iterator[None]:
        try:
            yield
        except BadInput as error:
            self._refusals.setdefault(axis, str(error))

    def _score(self, output: Any) -> Any:
        return as_mean(self._task.loss(output, self._data), self._samples, "the loss").total

    def _run(self) -> _Pass:
        def loss() -> Any:
            with self._policy.autocast(_CPU):
                total = self._score(self._task.forward(self._model, self._data))
            if not (isinstance(total, Tensor) and total.requires_grad):
                raise BadInput(
                    "the loss does not depend on any trainable parameter; compute it from the model's output"
                )
            return total

        self._model.zero_grad()
        # The autocast rule lasts as long as a reference to it does.
        _rule = self._policy.half and autocast_grouped_mm(_CPU)
        modules = {name: name in self._blocks for name in self._names}
        tracer = Tracer(self._model, modules, self._rules, self._samples, self._experts)
        return _Pass(tracer, tracer.run(loss))

    def _try_axes(self) -> None:
        """Apply each axis to the model as training would, on one rank, and note its refusal."""
        model, task = self._model, self._task
        with self._noting("ep"):
            ExpertParallel(model, cast(Mesh, SimpleNamespace(experts=Group()))).apply()
            self._under_ep = self._run()
        with self._noting("cp"):
            if not self._blocks:
                raise BadInput("cp finds no blocks in this model; name them in splits()")
            for name in self._blocks:
                check_layers(name, model.get_submodule(name))
        self._probed: Trace | None = None
        if type(task).forward is not Task.forward:
            self._refusals["pp"] = "a pipeline cannot run the task's own forward()"
        else:
            try:
                stubs = Stubs(model, self._names)
                self._probed = probe(model, stubs, lambda: task.forward(model, self._data), self._score)
            # As in training, any failure of the trace means that the model cannot be pipelined.
            except Exception as error:
                self._refusals["pp"] = (
                    f"the model cannot be cut into stages ({str(error).partition(chr(10))[0]})"
                )
        with self._noting("tp"):
            tensor = TensorParallel(model, self._rules, Group(), _CPU)
            with self._noting("sequence"):
                if not self._blocks:
                    raise BadInput("--sequence-parallel finds no blocks in this model; name them in splits()")
                split_sequence(model, [[name] for name in self._blocks], tensor)

    def _check(self) -> Callable[[Layout, bool], None]:
        @functools.cache
        def of_tp(ranks: int) -> str | None:
            try:
                find_rules(self._model, self._splits.tensor, ranks)
            except BadInput as error:
                return str(error)
            return None

        def check(layout: Layout, sequence_parallel: bool) -> None:
            used = {"tp": layout.tp, "cp": layout.cp, "ep": layout.ep, "sequence": 1 + sequence_parallel}
            reasons = [of_tp(layout.tp)] if layout.tp > 1 else []
            reasons += [self._refusals.get(axis) for axis, size in used.items() if size > 1]
            if reason := next(filter(None, reasons), None):
                raise BadInput(reason.replace("ep=1", f"ep={layout.ep}"))
            if layout.ep > (fewest := min((kind.count for kind in self._experts.values()), default=1)):
                raise BadInput(f"ep={layout.ep} is more than the {fewest} experts of a layer")

        return check

    def _stages(self, count: int) -> list[int]:
        if self._probed is None:
            raise BadInput(self._refusals["pp"])
        order = [module.name for module in self._plain.modules]
        return [
            order.index(stage.first)
            for stage in stages.plan(self._probed, self._names, count, self._splits.stages)
        ]

    def _with_chunked_head(self, modules: list[ModuleCost], split: Mapping[str, str]) -> list[ModuleCost]:
        """Adjust the head's costs for logits on demand, since the trace ran on full logits."""
        if not self._task.logits_on_demand or self._settings.sample_noise:
            return modules
        head = find_head(self._model, self._task.logits_on_demand, self._blocks)
        layer, shape = self._model.get_submodule(head), self._plain.tracer.output_shapes.get(head)
        if shape is None or not isinstance(layer, nn.Linear):
            return modules
        is_split = first_names(self._model).get(f"{head}.weight") in split
        logits = Logits(shape[:-1].numel() / self._samples, shape[-1], layer.in_features, is_split)
        return [
            replace(
                each,
                logits=logits,
                flops=each.flops.also_by_cp(),
                memory_traffic=each.memory_traffic.also_by_cp(),
            )
            if each.name == head
            else each
            for each in modules
        ]

    def _description(self) -> str:
        idle = sum(
            each.numel() * (1 - self._plain.tracer.choices.get(path, kind.count) / kind.count)
            for path, kind in self._experts.items()
            for each in self._model.get_submodule(path).parameters()
        )
        active = f", {self.parameters - round(idle):,} of them active for a token" if idle else ""
        return f"{type(self._task).__name__}, with {self.parameters:,} parameters{active}"

    def workload(self, length: int | None, devices: int) -> Workload:
        task, settings, model = self._task, self._settings, self._model
        (states, granularity), split = self._optimizers.describe(), split_parameters(model, self._rules)

        def costs(traced: _Pass, under_ep: bool) -> list[ModuleCost]:
            found = with_weights(
                traced.modules, model, split, traced.tracer.cast, states, self._experts, under_ep
            )
            return self._with_chunked_head(found, split)

        least = 1 + any(isinstance(module, BatchNorm) for module in model.modules())
        batch_size = (
            settings.batch_size_per_rank * devices if settings.batch_size_per_rank else settings.batch_size
        )
        per_epoch = length and Batching(batch_size, batch_size, settings.drop_last, least > 1).steps(length)
        ids = next(iter(tensors_in(task.inputs(self._example))), None)
        return Workload(
            self._description(),
            costs(self._plain, under_ep=False),
            self._policy.name,
            batch_size,
            self._check(),
            functools.cache(self._stages),
            least,
            per_epoch,
            settings.steps or (per_epoch and per_epoch * (settings.epochs or 1)),
            ids.shape[1] if ids is not None and ids.ndim == 2 and ids.dtype == torch.int64 else None,
            granularity,
            min((kind.count for kind in self._experts.values()), default=1),
            () if self._under_ep is self._plain else costs(self._under_ep, under_ep=True),
            self._plain.tracer.caveats.about,
            self._plain.tracer.caveats.changes_dropout,
        )
