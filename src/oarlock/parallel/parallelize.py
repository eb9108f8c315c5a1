"""Apply a layout to a plain model, one axis after another. No rank ever holds more of a meta model than it needs."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from oarlock.comm.compression.compressor import Method
from oarlock.config.training import Recompute
from oarlock.errors import BadInput
from oarlock.parallel import convolutions, gradient_hooks, onednn, recompute, sync_batchnorm
from oarlock.parallel.arrivals import Arrivals
from oarlock.parallel.blocks import find_blocks, top_level_modules
from oarlock.parallel.compile import CompileOptions, Compiler
from oarlock.parallel.fsdp import FSDP, find_units
from oarlock.parallel.logits.call import Shared
from oarlock.parallel.logits.head import Head, find_head
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.meta_init import MetaInit
from oarlock.parallel.model import ParallelModel
from oarlock.parallel.pipeline.runtime import Example, Pipeline
from oarlock.parallel.precision import PrecisionPolicy, WeightCasts, expert_weights
from oarlock.parallel.rng import ModuleSeeds
from oarlock.parallel.spec import ModelSpec, agree_on_first_weights, is_within, switch_off_caches, tensors_of
from oarlock.parallel.tensor import rules, sequence
from oarlock.parallel.tensor.layers import TensorParallel
from oarlock.parallel.wrapping import ModuleChanges
from oarlock.shards import Region
from oarlock.task import Splits
from oarlock.torch_private import recurrent_weights_replaced


@dataclass(frozen=True)
class Options:
    """The settings that shape a layout, beyond the sizes of its axes."""

    seed: int
    weights_follow: bool
    """All of the state dict is about to be loaded, so it needs no first values."""
    bucket_mb: float
    compile: bool
    cuda_graphs: bool
    recompute: Recompute
    logits_on_demand: bool | str
    has_own_forward: bool
    """The task's code may call parts of the model, and get their outputs."""
    sync_batch_norm: bool
    sequence_parallel: bool
    gpipe: bool
    stages_per_rank: int
    offload: Literal["optimizer", "parameters"] | None
    compression: Method | None
    towers: Sequence[torch.device]


def parallelize(
    model: nn.Module,
    splits: Splits,
    mesh: Mesh,
    precision: PrecisionPolicy,
    options: Options,
    example: Callable[[], Example | None],
) -> ParallelModel:
    layout, spec, changes = mesh.layout, ModelSpec(model), ModuleChanges(model)
    blocks, hooks = find_blocks(model, splits.blocks), gradient_hooks.tables_of(model)
    top_level, units = (
        list(top_level_modules(model, blocks)),
        find_units(model, blocks, splits.blocks is not None),
    )
    agree_on_first_weights(model, mesh.world.everyone)
    meta_init = _meta_init(model, blocks, options, mesh.world.say_once)
    _prepare(model, changes, keeps_caches=layout.pp == 1 and options.recompute == "none")
    syncs_batch_norm = sync_batchnorm.synchronise(model, all_layers=options.sync_batch_norm)
    if mesh.policy.tune_convolutions and precision.half and not options.has_own_forward:
        convolutions.use_channels_last(model)

    pipeline = head = tensor = compiler = casts = fsdp = None
    is_sharded = layout.zero >= 2 and mesh.gradients.size > 1
    if layout.pp > 1:
        pipeline = Pipeline(model, top_level, mesh, options.stages_per_rank, splits.stages, example)
    beside_head = top_level
    if options.logits_on_demand:
        head = _head(model, blocks, mesh, precision, options)
        # Its weight is used after its call: no unit may free it, and no graph or recomputation may hold the call.
        blocks, units, beside_head = (
            [name for name in names if not is_within(head.name, name)] for names in (blocks, units, top_level)
        )
    # The compiler, selective recomputation and tp's checks know only torch's own products.
    is_eager = not options.compile and options.recompute != "selective" and layout.tp == 1
    if mesh.world.device.type == "cpu" and precision.name == "fp32" and is_eager and onednn.pays():
        onednn.use_for_frozen_layers(model)
    if layout.tp > 1:
        tensor = TensorParallel(
            model, rules.find_rules(model, splits.tensor, layout.tp), mesh.tensor, mesh.world.device
        )
        tensor.apply()
        if options.sequence_parallel:
            sequence.split_sequence(model, _runs_of_blocks(blocks, top_level, pipeline), tensor)
    rng = ModuleSeeds(model, top_level, mesh.world.device)
    # Each of these three wraps the one before. Inside a graph, recomputation fails on a micro-batch of one sample.
    if options.compile:
        recomputes = options.recompute == "full" or any(
            getattr(each, "gradient_checkpointing", False) is True for each in model.modules()
        )
        is_cut = pipeline or head or tensor or is_sharded or recomputes or options.recompute == "selective"
        # One CUDA graph saves more launches than one for each block.
        in_one_graph = not is_cut and (options.cuda_graphs or not blocks)
        how = CompileOptions(in_one_graph, recomputes, options.recompute == "selective", options.cuda_graphs)
        compiler = Compiler(
            model, blocks, beside_head if top_level or head else [""], rng, how, mesh.world.say_once
        )
    if precision.half and ((experts := expert_weights(model)) or is_sharded):
        casts = WeightCasts(model, dict.fromkeys([*top_level, *units]), precision, mesh.world.device)
        for name in experts:
            casts.add(name, precision.half)
    if compiler:
        recompute.move_outside_of_forward(model, blocks)
    if options.recompute != "none":
        if beside_head and not blocks:
            mesh.world.say_once(
                "this model has no blocks, so each layer is recomputed by itself, which saves little; "
                "group its layers into modules, and name those in splits()"
            )
        is_compiled = compiler.is_on if compiler else lambda: False
        recompute.apply(model, blocks or beside_head, options.recompute == "selective", is_compiled)
    if is_sharded:
        fsdp = FSDP(
            model,
            mesh,
            precision,
            offload=options.offload == "parameters",
            compresses=bool(options.compression),
        )

    holders = pipeline.holders(spec.first_name) if pipeline else {first: [0] for first in spec.all_shapes}
    held = {name for name, ranks in holders.items() if mesh.place["pp"] in ranks}
    fill = _Initialiser(
        spec, meta_init, tensor.regions if tensor else {}, mesh.world.device, options.weights_follow
    )
    with recurrent_weights_replaced(model):
        _materialise(model, spec, held, fill, fsdp, units)
    arrivals = None
    if mesh.policy.overlap_gather and layout.zero == 1 and mesh.gradients.size > 1:
        arrivals = Arrivals(model, top_level, in_one_graph=bool(compiler and compiler.in_one_graph))
    return ParallelModel(
        model,
        spec,
        mesh,
        precision,
        holders=holders,
        pipeline=pipeline,
        head=head,
        tensor=tensor,
        fsdp=fsdp,
        compiler=compiler,
        casts=casts,
        arrivals=arrivals,
        rng=rng,
        changes=changes,
        hooks=hooks,
        syncs_batch_norm=syncs_batch_norm,
        towers=options.towers,
        bucket_bytes=options.bucket_mb * 2**20,
    )


def _head(
    model: nn.Module, blocks: Sequence[str], mesh: Mesh, precision: PrecisionPolicy, options: Options
) -> Head:
    keeps_many = options.gpipe and mesh.layout.pp > 1
    shared = Shared(
        find_head(model, options.logits_on_demand, blocks),
        partial(mesh.world.say_once, rank=mesh.first_reporter),
        gradients_in_forward=not (precision.scales_loss or keeps_many),
    )
    return Head(model, shared, mesh.tensor)


def _meta_init(
    model: nn.Module, blocks: Sequence[str], options: Options, say: Callable[[str], None]
) -> MetaInit | None:
    if not any(tensor.is_meta for tensor in tensors_of(model).values()):
        return None
    meta_init = MetaInit(model, blocks, options.seed)
    if not options.weights_follow and not meta_init.has_own_initialiser:
        say(
            "the model is on the meta device and has no init_weights(), so each layer's "
            "reset_parameters() fills it; any initialisation in a constructor is lost"
        )
    return meta_init


def _prepare(model: nn.Module, changes: ModuleChanges, keeps_caches: bool) -> None:
    """Switch off the inference features that a layout cannot carry."""
    for module in model.modules():
        # In evaluation, torch's encoder would pass its layers a kind of tensor that cannot be split or sent.
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    # Recomputation would add to a key-value cache twice.
    if not keeps_caches:
        for config in switch_off_caches(model.modules()):
            changes.on_undo(setattr, config, "use_cache", True)


def _runs_of_blocks(
    blocks: Collection[str], top_level: list[str], pipeline: Pipeline | None
) -> list[list[str]]:
    """Blocks of one container that follow each other within a stage."""
    if not blocks:
        raise BadInput("--sequence-parallel finds no blocks in this model; name them in splits()")
    runs = []
    for names in [stage.modules for stage in pipeline.stages] if pipeline else [top_level]:
        containers = itertools.groupby(names, lambda name: name in blocks and (name.rpartition(".")[0],))
        runs += [list(run) for container, run in containers if container]
    return runs


@dataclass(frozen=True)
class _Initialiser:
    """Gives a tensor this rank's part of its first values, on its device."""

    spec: ModelSpec
    meta_init: MetaInit | None
    regions: dict[str, Region]
    device: torch.device
    weights_follow: bool

    def __call__(self, name: str, tensor: Tensor) -> None:
        values, region = tensor.detach(), self.regions.get(name)
        # A pretrained folder has no adapters, and at zero they would never learn.
        is_loaded = self.weights_follow and name in self.spec.shapes and ".lora_" not in name
        if tensor.is_meta and is_loaded:
            values = torch.zeros(region.local_shape if region else tensor.shape, dtype=tensor.dtype)
        else:
            if tensor.is_meta and self.meta_init:
                values = self.meta_init.unsharded(name)
            values = region.cut(values) if region else values
        _replace(tensor, values.to(self.device))


def _materialise(
    model: nn.Module,
    spec: ModelSpec,
    held: Collection[str],
    fill: _Initialiser,
    fsdp: FSDP | None,
    units: list[str],
) -> None:
    """Fill and shard one unit at a time, so that only one is ever unsharded."""
    tensors = {name: each for name, each in tensors_of(model).items() if spec.first_name[name] == name}
    for name in [name for name in tensors if name not in held]:
        # Other stages' tensors stay, empty, so that the model keeps its names and its attributes.
        tensor = tensors.pop(name)
        _replace(tensor, torch.empty([0] * max(1, tensor.ndim), dtype=tensor.dtype, device=fill.device))
    if fsdp:
        for unit in units:
            names = [name for name in FSDP.own_tensors(unit, spec.first_name) if name in tensors]
            for name in names:
                fill(name, tensors.pop(name))
            fsdp.add_unit(unit, names)
    names = list(tensors)
    for name in names:
        fill(name, tensors.pop(name))
    if fsdp:
        fsdp.add_root(names)


def _replace(tensor: Tensor, values: Tensor) -> None:
    """In place, so that ties and the task's own references hold."""
    if tensor.is_meta:
        is_parameter = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(
            tensor, nn.Parameter(values, tensor.requires_grad) if is_parameter else values.detach()
        )
    else:
        tensor.data = values
