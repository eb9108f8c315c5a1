"""Apply a layout to a plain model, one axis after another."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import nn

from oarlock.comm.compression.compressor import Method
from oarlock.config.training import Recompute
from oarlock.errors import BadInput
from oarlock.parallel import convolutions, gradient_hooks, onednn, recompute, sync_batchnorm
from oarlock.parallel.arrivals import Arrivals
from oarlock.parallel.blocks import find_blocks, top_level_modules
from oarlock.parallel.compile import CompileOptions, Compiler
from oarlock.parallel.context.blocks import ContextParallel
from oarlock.parallel.expert.layers import ExpertParallel
from oarlock.parallel.expert.load import ExpertLoad
from oarlock.parallel.fsdp import FSDP, find_units
from oarlock.parallel.logits.call import Shared
from oarlock.parallel.logits.head import Head, find_head
from oarlock.parallel.materialise import Initialiser, materialise
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.meta_init import MetaInit
from oarlock.parallel.model import ParallelModel
from oarlock.parallel.pipeline.runtime import Example, Pipeline
from oarlock.parallel.precision import PrecisionPolicy, WeightCasts, expert_weights
from oarlock.parallel.rng import ModuleSeeds
from oarlock.parallel.sharding import shardings_of
from oarlock.parallel.spec import ModelSpec, agree_on_first_weights, is_within, switch_off_caches, tensors_of
from oarlock.parallel.tensor import rules, sequence
from oarlock.parallel.tensor.layers import TensorParallel
from oarlock.parallel.wrapping import ModuleChanges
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
    layout, device, spec, changes = mesh.layout, mesh.world.device, ModelSpec(model), ModuleChanges(model)
    outline, hooks = _Outline.of(model, splits), gradient_hooks.tables_of(model)
    agree_on_first_weights(model, mesh.world.everyone)
    meta_init = _meta_init(model, outline.blocks, options, mesh.world.say_once)
    _prepare(model, changes, mesh, precision, options)
    syncs_batch_norm = sync_batchnorm.synchronise(model, all_layers=options.sync_batch_norm)

    # The axes. Each wraps the modules as the one before has left them.
    pipeline = head = tensor = experts = context = fsdp = None
    if layout.pp > 1:
        pipeline = Pipeline(model, outline.top_level, mesh, options.stages_per_rank, splits.stages, example)
    if options.logits_on_demand:
        head = _head(model, outline.blocks, mesh, precision, options)
        outline = outline.beside(head.name)
    _choose_products(model, mesh, precision, options)
    if layout.tp > 1:
        tensor = _split_layers(model, splits, outline, pipeline, mesh, options)
    if layout.ep > 1:
        (experts := ExpertParallel(model, mesh)).apply()
    if layout.cp > 1:
        context = ContextParallel(
            model, outline.runs(pipeline, "cp"), mesh, precision.half or precision.master
        )
    regions = {"tp": tensor.regions if tensor else {}, "ep": experts.regions if experts else {}}
    shardings = shardings_of(list(spec.all_shapes), mesh, regions)
    expert_load = ExpertLoad(model, device, context.repeats if context else None)
    rng = ModuleSeeds(model, outline.top_level, device)
    is_sharded = layout.zero >= 2 and mesh.gradients.size > 1
    is_cut = bool(pipeline or head or tensor or context or is_sharded)
    compiler = _compile(model, outline, rng, mesh, options, is_cut) if options.compile else None
    casts = _casts(model, outline, precision, device, is_sharded)
    _recompute(model, outline, compiler, mesh, options)
    if is_sharded:
        fsdp = FSDP(
            model, mesh, shardings, precision, options.offload == "parameters", bool(options.compression)
        )

    # Only now does a rank take its share of the weights.
    holders = pipeline.holders(spec.first_name) if pipeline else {first: [0] for first in spec.all_shapes}
    held = {name for name, ranks in holders.items() if mesh.place["pp"] in ranks}
    fill = Initialiser(spec, meta_init, shardings, device, options.weights_follow)
    with recurrent_weights_replaced(model):
        materialise(model, spec, held, fill, fsdp, [*(experts.modules if experts else ()), *outline.units])
    if context:
        context.add_hooks()
    arrivals = None
    if mesh.policy.overlap_gather and layout.zero == 1 and mesh.gradients.size > 1:
        arrivals = Arrivals(model, outline.top_level, in_one_graph=bool(compiler and compiler.in_one_graph))
    return ParallelModel(
        model,
        spec,
        mesh,
        precision,
        holders=holders,
        shardings=shardings,
        pipeline=pipeline,
        head=head,
        tensor=tensor,
        context=context,
        fsdp=fsdp,
        compiler=compiler,
        casts=casts,
        arrivals=arrivals,
        expert_load=expert_load,
        rng=rng,
        changes=changes,
        hooks=hooks,
        syncs_batch_norm=syncs_batch_norm,
        towers=options.towers,
        bucket_bytes=options.bucket_mb * 2**20,
    )


@dataclass(frozen=True)
class _Outline:
    """The names of the modules that the axes work on."""

    blocks: list[str]
    top_level: list[str]
    """The blocks, and the largest modules outside them."""
    units: list[str]
    """Those that FSDP gathers one at a time."""
    beside_head: list[str]
    """`top_level`, less a head whose logits are on demand."""

    @classmethod
    def of(cls, model: nn.Module, splits: Splits) -> "_Outline":
        blocks = find_blocks(model, splits.blocks)
        top_level = list(top_level_modules(model, blocks))
        return cls(blocks, top_level, find_units(model, blocks, splits.blocks is not None), top_level)

    def beside(self, head: str) -> "_Outline":
        """Leave out the lazy head.

        Its weight is used after its call, so FSDP, compilation and recomputation skip it.
        """
        blocks, units, others = (
            [name for name in names if not is_within(head, name)]
            for names in (self.blocks, self.units, self.top_level)
        )
        return replace(self, blocks=blocks, units=units, beside_head=others)

    def runs(self, pipeline: Pipeline | None, asked_by: str) -> list[list[str]]:
        """Blocks of one container that follow each other within a stage."""
        if not self.blocks:
            raise BadInput(
                f"{asked_by} splits the sequences in a model's blocks, and finds no blocks; leave it out, "
                "or name them in splits()"
            )
        runs = []
        for names in [stage.modules for stage in pipeline.stages] if pipeline else [self.top_level]:
            containers = itertools.groupby(
                names, lambda name: name in self.blocks and (name.rpartition(".")[0],)
            )
            runs += [list(run) for container, run in containers if container]
        return runs


def _split_layers(
    model: nn.Module,
    splits: Splits,
    outline: _Outline,
    pipeline: Pipeline | None,
    mesh: Mesh,
    options: Options,
) -> TensorParallel:
    tensor = TensorParallel(
        model, rules.find_rules(model, splits.tensor, mesh.layout.tp), mesh.tensor, mesh.world.device
    )
    tensor.apply()
    if options.sequence_parallel:
        runs = outline.runs(pipeline, "--sequence-parallel")
        if mesh.layout.cp > 1:  # which expects its own parts of the sequence between the blocks
            runs = [[name] for run in runs for name in run]
        sequence.split_sequence(model, runs, tensor, _is_tp_asynchronous(mesh, options))
    return tensor


def _is_tp_asynchronous(mesh: Mesh, options: Options) -> bool:
    # Its kernels read the other GPUs' memory.
    on_one_host = len({mesh.world.hosts[rank] for rank in mesh.tensor.ranks}) == 1
    return mesh.policy.experimental and options.sequence_parallel and options.compile and on_one_host


def _compile(
    model: nn.Module, outline: _Outline, rng: ModuleSeeds, mesh: Mesh, options: Options, is_cut: bool
) -> Compiler:
    """Create the compiler. `is_cut` says that the layout runs code of its own between the model's layers."""
    selective = options.recompute == "selective"
    recomputes = options.recompute == "full" or any(
        getattr(each, "gradient_checkpointing", False) is True for each in model.modules()
    )
    # One CUDA graph saves more launches than one for each block.
    in_one_graph = not (is_cut or recomputes or selective) and (options.cuda_graphs or not outline.blocks)
    how = CompileOptions(
        in_one_graph, recomputes, selective, options.cuda_graphs, _is_tp_asynchronous(mesh, options)
    )
    modules = outline.beside_head if outline.top_level or options.logits_on_demand else [""]
    return Compiler(model, outline.blocks, modules, rng, how, mesh.world.say_once)


def _casts(
    model: nn.Module, outline: _Outline, precision: PrecisionPolicy, device: torch.device, is_sharded: bool
) -> WeightCasts | None:
    if not (precision.half and ((stacked := expert_weights(model)) or is_sharded)):
        return None
    casts = WeightCasts(model, dict.fromkeys([*outline.top_level, *outline.units]), precision, device)
    for name in stacked:
        casts.add(name, precision.half)
    return casts


def _recompute(
    model: nn.Module, outline: _Outline, compiler: Compiler | None, mesh: Mesh, options: Options
) -> None:
    """Apply recomputation around the compiled blocks. Inside a graph, it fails on a micro-batch of one sample."""
    if compiler:
        recompute.move_outside_of_forward(model, outline.blocks)
    if options.recompute == "none":
        return
    if outline.beside_head and not outline.blocks:
        mesh.world.say_once(
            "this model has no blocks, so each layer is recomputed by itself, which saves little; "
            "group its layers into modules, and name those in splits()"
        )
    is_compiled = compiler.is_on if compiler else lambda: False
    recompute.apply(
        model, outline.blocks or outline.beside_head, options.recompute == "selective", is_compiled
    )


def _choose_products(model: nn.Module, mesh: Mesh, precision: PrecisionPolicy, options: Options) -> None:
    # The compiler, selective recomputation and tp's checks know only torch's own products.
    is_eager = not options.compile and options.recompute != "selective" and mesh.layout.tp == 1
    if mesh.world.device.type == "cpu" and precision.name == "fp32" and is_eager and onednn.pays():
        onednn.use_for_frozen_layers(model)


def _head(
    model: nn.Module, blocks: Sequence[str], mesh: Mesh, precision: PrecisionPolicy, options: Options
) -> Head:
    keeps_many = options.gpipe and mesh.layout.pp > 1
    shared = Shared(
        find_head(model, options.logits_on_demand, blocks),
        partial(mesh.world.say_once, rank=mesh.first_reporter),
        gradients_in_forward=not (precision.scales_loss or keeps_many),
        context=mesh.context,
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


def _prepare(
    model: nn.Module, changes: ModuleChanges, mesh: Mesh, precision: PrecisionPolicy, options: Options
) -> None:
    """Switch off the inference features that a layout cannot carry, and choose the memory format."""
    for module in model.modules():
        # In evaluation, torch's encoder would pass its layers a kind of tensor that cannot be split or sent.
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    # No rank has a whole key-value cache under pp or cp, and recomputation would add to it twice.
    if mesh.layout.pp > 1 or mesh.layout.cp > 1 or options.recompute != "none":
        for config in switch_off_caches(model.modules()):
            changes.on_undo(setattr, config, "use_cache", True)
    if mesh.policy.tune_convolutions and precision.half and not options.has_own_forward:
        convolutions.use_channels_last(model)
