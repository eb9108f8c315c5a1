"""Apply a layout to a plain model, one axis after another, without ever holding more of it than is needed."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from oarlock.comm.compression.compressor import Method
from oarlock.comm.world import together
from oarlock.errors import BadInput, OarlockError
from oarlock.parallel import blocks as block_tools
from oarlock.parallel import precision
from oarlock.parallel.fsdp import Sharding, find_units
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.meta_init import MetaInit
from oarlock.parallel.pipeline import stages
from oarlock.parallel.pipeline import trace as stage_probe
from oarlock.parallel.pipeline.runtime import Pipeline
from oarlock.parallel.pipeline.stubs import Stubs
from oarlock.parallel.spec import ModelSpec, agree_on_first_weights, is_within, tensors_of
from oarlock.parallel.tensor import rules as tensor_rules
from oarlock.parallel.tensor import sequence
from oarlock.parallel.tensor.layers import TensorSplit
from oarlock.task import Splits
from oarlock.torch_private import recurrent_weights_replaced


@dataclass(frozen=True)
class Options:
    seed: int
    weights_follow: bool
    """All of the state dict is about to be loaded, so it needs no first values."""
    bucket_mb: float
    compile: bool
    activation_checkpointing: bool
    sequence_parallel: bool
    gpipe: bool
    stages_per_rank: int
    offload: Literal["optimizer", "parameters"] | None
    compression: Method | None
    towers: Sequence[torch.device]


@dataclass(frozen=True)
class Example:
    """The task's forward pass and its loss, on a few samples."""

    forward: Callable[[], Any]
    score: Callable[[Any], Any]


class Placement:
    def __init__(
        self,
        model: nn.Module,
        splits: Splits,
        mesh: Mesh,
        options: Options,
        example: Callable[[], Example | None],
    ) -> None:
        self._model, self._mesh, self._options = model, mesh, options
        layout = mesh.layout
        self.plain = ModelSpec(model)
        self._blocks = block_tools.find_blocks(model, splits.blocks)
        self.pieces = list(block_tools.find_pieces(model, self._blocks))
        agree_on_first_weights(model, mesh.world.everyone)
        self._first_weights = None
        if any(tensor.is_meta for tensor in tensors_of(model).values()):
            self._first_weights = MetaInit(model, self._blocks, options.seed)
            if not options.weights_follow and not self._first_weights.has_own_initialiser:
                mesh.world.say_once(
                    "the model is on the meta device and has no init_weights(), so each layer's "
                    "reset_parameters() fills it; any initialisation in a constructor is lost"
                )
        if layout.pp > 1 or options.activation_checkpointing:
            precision.switch_off_caches(model)
        units = find_units(model, self._blocks, explicit=splits.blocks is not None)

        self.holders = {first: list(range(layout.pp)) for first in self.plain.first_name.values()}
        """For each tensor, the ranks of a pipeline that hold it."""
        self.pipeline = self._cut_into_stages(splits, example) if layout.pp > 1 else None
        self.tensor = self._split_tensors(splits) if layout.tp > 1 else None
        self.sharding = None
        if layout.zero >= 2 and mesh.gradients.size > 1:
            offload = options.offload == "parameters"
            self.sharding = Sharding(model, mesh.gradients, mesh.world.device, layout.zero, offload)
        if options.compile:
            whole = (
                self.pieces if self.pipeline or self.sharding or options.activation_checkpointing else [""]
            )
            block_tools.compile_blocks(model, self._blocks or whole)
        # Around the compiled code: inside it, inductor fails on a micro-batch of one sample.
        if options.activation_checkpointing:
            block_tools.recompute_activations(model, self._blocks or self.pieces)
        with recurrent_weights_replaced(model):
            self._materialise(units)

    def holds(self, name: str) -> bool:
        return self._mesh.place["pp"] in self.holders[self.plain.first_name[name]]

    def _cut_into_stages(self, splits: Splits, example: Callable[[], Example | None]) -> Pipeline:
        mesh, stubs = self._mesh, Stubs(self._model, self.pieces)
        count = mesh.layout.pp * self._options.stages_per_rank

        def plan() -> Any:
            if (sample := example()) is None:
                return None
            try:
                trace = stage_probe.probe(self._model, stubs, sample.forward, sample.score)
            except OarlockError:
                raise
            except Exception as error:
                raise BadInput(
                    f"{type(self._model).__name__} cannot be cut into stages: with zeros in place of its layers' "
                    f"outputs it fails with {type(error).__name__}: {error}; check that it trains without pp, "
                    "and then use --layout zero=3, which takes any model"
                ) from error
            planned = stages.plan(trace, self.pieces, count, splits.stages)
            if remark := stages.imbalance(trace, planned):
                mesh.world.say_once(remark)
            return [list(map(dataclasses.asdict, planned)), sorted(trace.used_outside)]

        if (planned := next(filter(None, together(mesh.world.everyone, plan)), None)) is None:
            raise BadInput(
                "a pipeline finds its stages by running the model on some data, and the task has none"
            )
        pipeline = Pipeline([stages.Stage(**stage) for stage in planned[0]], stubs, mesh, self._options.gpipe)
        places: dict[str, set[int]] = {}
        for name, first in self.plain.first_name.items():
            piece = next((piece for piece in self.pieces if is_within(name, piece)), None)
            everywhere = piece is None or first in planned[1]
            places.setdefault(first, set()).update(
                index % pipeline.ranks
                for index, stage in enumerate(pipeline.stages)
                if everywhere or piece in stage.pieces
            )
        self.holders = {first: sorted(ranks) for first, ranks in places.items()}
        return pipeline

    def _split_tensors(self, splits: Splits) -> TensorSplit:
        mesh = self._mesh
        rules = tensor_rules.find_rules(self._model, splits.tensor, mesh.layout.tp)
        split = TensorSplit(self._model, rules, mesh.tensor, mesh.world.device)
        split.apply()
        if self._options.sequence_parallel:
            if not self._blocks:
                raise BadInput("--sequence-parallel finds no blocks in this model; name them in splits()")
            sequence.split_sequence(self._model, self._runs_of_blocks(), split)
        return split

    def _runs_of_blocks(self) -> list[list[str]]:
        """Blocks of one container that follow each other within a stage."""
        runs = []
        for pieces in [stage.pieces for stage in self.pipeline.stages] if self.pipeline else [self.pieces]:
            containers = itertools.groupby(
                pieces, lambda name: name in self._blocks and (name.rpartition(".")[0],)
            )
            runs += [list(run) for container, run in containers if container]
        return runs

    def _materialise(self, units: Sequence[str]) -> None:
        tensors = {
            name: each
            for name, each in tensors_of(self._model).items()
            if self.plain.first_name[name] == name
        }
        for name in [name for name in tensors if not self.holds(name)]:
            # Other stages' tensors stay, empty, so that the model keeps its names and its attributes.
            tensor = tensors.pop(name)
            _replace(
                tensor,
                torch.empty([0] * max(1, tensor.ndim), dtype=tensor.dtype, device=self._mesh.world.device),
            )
        for unit in units if self.sharding else ():
            names = [name for name in Sharding.own_tensors(unit, self.plain.first_name) if name in tensors]
            for name in names:
                self._fill(name, tensors.pop(name))
            if self.sharding:
                self.sharding.add_unit(unit, names)
        names = list(tensors)
        for name in names:
            self._fill(name, tensors.pop(name))
        if self.sharding:
            self.sharding.close_root(names)
        self._first_weights = None

    def _fill(self, name: str, tensor: Tensor) -> None:
        """Give a tensor this rank's part of its values, on its device."""
        values, region = tensor.detach(), self.tensor.regions.get(name) if self.tensor else None
        # A pretrained folder has no adapters, and at zero they would never learn.
        loaded = self._options.weights_follow and name in self.plain.shapes and ".lora_" not in name
        if tensor.is_meta and loaded:
            values = torch.zeros(region.local_shape if region else tensor.shape, dtype=tensor.dtype)
        else:
            if tensor.is_meta and self._first_weights:
                values = self._first_weights.whole(name)
            values = region.cut(values) if region else values
        _replace(tensor, values.to(self._mesh.world.device))


def _replace(tensor: Tensor, values: Tensor) -> None:
    """In place, so that ties and the task's own references hold."""
    if tensor.is_meta:
        kept = (
            nn.Parameter(values, tensor.requires_grad)
            if isinstance(tensor, nn.Parameter)
            else values.detach()
        )
        torch.utils.swap_tensors(tensor, kept)
    else:
        tensor.data = values
