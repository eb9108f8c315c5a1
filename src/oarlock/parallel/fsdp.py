"""ZeRO stages 2 and 3, on torch's FSDP2 (`fully_shard`).

Each block is a unit: its weights are all-gathered for its forward and backward passes, and its gradients are
reduce-scattered. All other weights belong to a root unit around the task's forward pass and loss. Stage 2 keeps the
gathered weights until the step's last backward pass; stage 3 frees them after each use.

Under half precision only the root is gathered in the master dtype. A loss may read its weights, as for a penalty,
and must not get rounded ones.
"""

import math
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from oarlock import torch_private
from oarlock.comm.group import Group
from oarlock.errors import TrainingFailed
from oarlock.parallel.blocks import callable_children
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.precision import PrecisionPolicy, gathered_in_half
from oarlock.parallel.sharding import Sharding
from oarlock.parallel.spec import is_within
from oarlock.shards import Span

# A unit costs three collectives a pass, which anything smaller does not repay.
_LEAST_BLOCK, _LEAST_OTHER_UNIT = 2**14, 2**18
REDUCE_ONCE_BELOW = 0.1
"""The share of a GPU that zero=2 may spend on unsharded gradients, to reduce them once a step."""
_DIFFERENT_BLOCKS = (
    "the ranks ran different blocks, and zero=2 and zero=3 need all to run the same; use zero=1, or "
    "name only blocks that always run in splits(), for example oarlock.Splits(blocks=[])"
)


def find_units(model: nn.Module, blocks: Sequence[str], explicit: bool) -> list[str]:
    """The modules that are gathered one at a time. All else is gathered for the whole pass."""
    if explicit:
        return list(blocks)

    def always_runs(name: str) -> bool:
        container = name.rpartition(".")[0]
        owner = model.get_submodule(container.rpartition(".")[0])
        return not (isinstance(model.get_submodule(container), nn.ModuleDict) or _drops_layers(owner))

    names = blocks or _by_size(model, "", max(_LEAST_OTHER_UNIT, _size(model) // 8))
    return [name for name in names if _size(model.get_submodule(name)) >= _LEAST_BLOCK and always_runs(name)]


_SHARDED: Any = WeakIdKeyDictionary()


def _assign_data_in_place(parameters: Iterable[Tensor]) -> None:
    """Make `weight.data = ...` change the shard. On a DTensor it would change nothing, without a word."""
    plain: Any = Tensor.data

    def assign(tensor: Tensor, value: Tensor) -> None:
        if tensor in _SHARDED and isinstance(value, DTensor):
            tensor.detach().copy_(value)
        else:
            plain.__set__(tensor, value)

    _SHARDED.update(dict.fromkeys(parameters, True))
    DTensor.data = property(plain.__get__, assign)  # type: ignore[assignment]


def _drops_layers(module: nn.Module) -> bool:
    """Return whether the module uses transformers' LayerDrop, so that each micro-batch skips other layers."""
    rate = vars(module).get("layerdrop", getattr(vars(module).get("config"), "layerdrop", 0))
    has_layers = any(isinstance(each, nn.ModuleList) for each in module.children())
    return has_layers and isinstance(rate, int | float) and rate > 0


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _by_size(module: nn.Module, prefix: str, most: int) -> Iterator[str]:
    for name in callable_children(module):
        child = module.get_submodule(name)
        # An embedding is often read from outside its own forward, and attention so reads its children.
        if _size(child) < _LEAST_OTHER_UNIT or isinstance(child, nn.Embedding):
            continue
        if _size(child) <= most or isinstance(child, nn.MultiheadAttention) or not list(child.children()):
            yield prefix + name
        else:
            yield from _by_size(child, f"{prefix}{name}.", most)


def local(tensor: Tensor) -> Tensor:
    """This rank's shard as a plain tensor."""
    return torch_private.local_tensor(tensor) if isinstance(tensor, DTensor) else tensor


class _Root(nn.Module):
    """The root unit. Whatever runs inside its call, such as the task's loss, finds the weights gathered."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return _without_views(work())


def _without_views(output: Any) -> Any:
    """Clone outputs that are views. Changing one in place would lose the hook that gathers weights for backward."""

    def is_view(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.requires_grad and torch_private.is_view(leaf)

    if not any(map(is_view, torch_private.tree_flatten(output)[0])):
        return output
    return torch_private.tree_map_only(Tensor, lambda each: each.clone() if is_view(each) else each, output)


def _before_recomputation(unit: nn.Module, _: Any) -> None:
    if torch_private.in_backward():
        torch_private.forget_finished_backward(unit)


@contextmanager
def _with_advice() -> Iterator[None]:
    try:
        yield
    except TrainingFailed as error:
        if "same collectives" not in str(error):
            raise
        raise TrainingFailed(_DIFFERENT_BLOCKS) from error


class _OurCollective:
    """Lets FSDP communicate through a `Group`, and so through shared memory."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_OurCollective, torch_private.AllGather):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> None:
        # The input is this rank's part of the output already.
        with _with_advice():
            self._group.all_gather(output_tensor.view(self._group.size, -1).unbind())


class _ReduceScatter(_OurCollective, torch_private.ReduceScatter):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        with _with_advice():
            self._group.reduce_scatter_into(output_tensor, input_tensor.view(self._group.size, -1).unbind())
        # torch would keep it through the next unit's backward pass, for a transfer that is already over.
        input_tensor.untyped_storage().resize_(0)


def _total_memory(device: torch.device) -> int:
    is_gpu = device.type == "cuda"
    return int(
        torch.cuda.get_device_properties(device).total_memory if is_gpu else psutil.virtual_memory().total
    )


class FSDP:
    """Shards a model with `fully_shard`.

    Call `add_unit` for each unit as soon as its weights exist, and then `add_root`.
    """

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        shardings: Mapping[str, Sharding],
        precision: PrecisionPolicy,
        offload: bool,
        compresses: bool,
    ) -> None:
        """With `compresses`, the caller sums gradients between the replicas of hybrid sharding."""
        self._group, device = mesh.gradients, mesh.world.device
        self._shardings, self._dense = shardings, mesh.layout.gradient_axes()
        self._model, self._stage, self._policy = model, mesh.layout.zero, mesh.policy
        self._precision = precision
        self.sums_replicas = mesh.policy.native_fsdp_collectives and mesh.replicas.size > 1 and not compresses
        self._in_step = mesh.copies if self.sums_replicas else self._group
        """The ranks whose collectives pair up by their order, and so must run the same units."""
        sharded_along = [
            self._dense,
            *(each.summed_along for each in shardings.values() if each.gradients.size > 1),
        ]
        self._meshes = {
            axes: mesh.for_fsdp(axes, self.sums_replicas) for axes in dict.fromkeys(sharded_along)
        }
        if self.sums_replicas:
            # NCCL connects a group at its first use, and blocks meanwhile. That must not be inside a backward pass.
            mesh.replicas.all_reduce(torch.zeros(1, device=device))
        # All ranks must decide alike, and a resume too, so this goes by the smallest device and not by what is free.
        self._room = (
            min(self._group.announce(_total_memory(device))()) * REDUCE_ONCE_BELOW
            if mesh.policy.reduce_once
            else 0
        )
        self._reduces_once = self._is_accumulating = False
        self._offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else OffloadPolicy()
        self._root = _Root(model)
        self._units: list[FSDPModule] = []
        self.parameters: dict[str, nn.Parameter] = {}
        """The sharded ones. `gathered` has the unsharded ones that autograd sees."""
        self.gathered: dict[str, nn.Parameter] = {}
        self.gathered_in_half: dict[str, dict[str, nn.Parameter]] = {}
        """Those of `gathered` that have half precision, by unit."""
        self.root_parameters: list[str] = []
        """Those that stay gathered for the whole pass."""
        self.units: dict[nn.Module, list[str]] = {}
        """The modules that are gathered as one, the root included, with their sharded parameters."""
        self.originals: weakref.WeakValueDictionary[str, nn.Parameter] = weakref.WeakValueDictionary()
        """Those that the sharded ones have replaced, as long as anything holds them."""
        self._trainable: list[str] = []
        self._unreduced: dict[str, Tensor] = {}
        self._calls, self._say, self._is_holding = 0, mesh.world.say_once, False
        for layer in (each for each in model.modules() if isinstance(each, nn.RNNBase)):
            # cuDNN would move the weights out of the memory that each gather fills, and they would never change.
            layer.flatten_parameters = lambda: None  # type: ignore[method-assign]

    @staticmethod
    def own_tensors(unit: str, first_name: Mapping[str, str]) -> list[str]:
        """Return the unit's tensors that are tied to nothing outside it."""
        shared = {first for name, first in first_name.items() if not is_within(name, unit)}
        return [first for first in dict.fromkeys(first_name.values()) if first not in shared]

    def add_unit(self, name: str, names: Sequence[str]) -> None:
        module = self._model.get_submodule(name)
        if sharded := self._shard(module, names, reshard=self._stage == 3):
            if in_half := [
                each for each in sharded if self.gathered[each].dtype != self.parameters[each].dtype
            ]:
                self.gathered_in_half[name] = {each: self.gathered[each] for each in in_half}
            module.register_forward_hook(lambda _, _inputs, output: _without_views(output), prepend=True)
            module.register_forward_pre_hook(partial(self._note_call, name.encode()))
            module.register_forward_pre_hook(_before_recomputation, prepend=True)

    def add_root(self, names: Sequence[str]) -> None:
        # FSDP would not look inside the units, so what one of them shares with another module stays replicated.
        in_units = {each for unit in self.units for each in unit.parameters()}
        tied = {name for name, each in self._model.named_parameters() if each in in_units}
        self.root_parameters = self._shard(
            self._root, [name for name in names if name not in tied], reshard=False
        )
        self._trainable = [name for name, each in self.parameters.items() if each.requires_grad]
        gradients = sum(
            each.numel() * each.element_size() for each in self.parameters.values() if each.requires_grad
        )
        self._reduces_once = self._stage == 2 and gradients < self._room
        for module in filter(_drops_layers, self._model.modules()):
            # transformers would run the layers that it drops, to keep the ranks in step, and use their outputs.
            vars(module).pop("_is_fsdp_managed_module", None)
        for original in (each for each in self.originals.values() if each.requires_grad):
            # This frees its memory, and a use that nothing redirects cannot pass for the trained weight.
            original.data = original.new_full((), math.nan).expand_as(original)

    def _shard(self, module: nn.Module, names: Sequence[str], reshard: bool) -> list[str]:
        """Returns the parameters that it has sharded. The others stay replicated."""
        # A unit has one mesh. Experts have units of their own, unless no other rank holds them.
        names = [name for name in names if self._shardings[name].gradients.size > 1]
        all_axes = {self._shardings[name].summed_along for name in names}
        axes = all_axes.pop() if len(all_axes) == 1 and module is not self._root else self._dense
        names = [name for name in names if self._shardings[name].summed_along == axes]
        chosen, half = self._choose(names, None if module is self._root else self._precision.half)
        if not chosen and module is not self._root:
            return []
        sharded = {self._model.get_parameter(name) for name in chosen}
        for each in sharded:
            each.data = each.data.contiguous()
        ignored = {each for each in module.parameters() if not isinstance(each, DTensor)} - sharded
        self.originals.update({name: self._model.get_parameter(name) for name in chosen})
        del sharded
        unit: Any = fully_shard(
            module,
            mesh=self._meshes[axes],
            reshard_after_forward=reshard,
            # Autocast casts the inputs where it should.
            mp_policy=MixedPrecisionPolicy(half, half and self._precision.reduce, cast_forward_inputs=False),
            offload_policy=self._offload,
            ignored_params=ignored,
        )
        # The step divides once, by the count.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        torch_private.reduce_unused_parameters_too(unit)
        if chosen and not self._policy.native_fsdp_collectives:
            group = self._shardings[chosen[0]].gradients
            unit.set_custom_all_gather(_AllGather(group))
            unit.set_custom_reduce_scatter(_ReduceScatter(group))
            # The cores that compute also copy, so fetching the next unit early would only take memory.
            unit.set_modules_to_backward_prefetch([unit])
        self._units.append(unit)
        self.units[module] = chosen
        self.parameters |= {name: self._model.get_parameter(name) for name in chosen}
        _assign_data_in_place(self.parameters[name] for name in chosen)
        unit.unshard()
        self.gathered |= {name: self._model.get_parameter(name) for name in chosen}
        unit.reshard()
        return chosen

    def _choose(self, names: Sequence[str], half: torch.dtype | None) -> tuple[list[str], torch.dtype | None]:
        """The parameters to shard, and the half-precision dtype to gather them in, if any."""
        every = dict(self._model.named_parameters())
        candidates = {name: every[name] for name in names if name in every}
        dtypes = Counter(each.dtype for each in candidates.values() if each.requires_grad)
        # fully_shard takes no scalars, and one gradient dtype per unit.
        chosen = {
            name: each
            for name, each in candidates.items()
            if each.ndim
            and each.numel()
            and (not each.requires_grad or each.dtype == dtypes.most_common(1)[0][0])
        }
        if half and (matrices := gathered_in_half(self._model, chosen)):
            return list(matrices), half
        return list(chosen), None

    def rows(self, name: str) -> Span:
        """Return the rows of a parameter that this rank holds."""
        length, group = self.parameters[name].shape[0], self._shardings[name].gradients
        start = min(length, -(-length // group.size) * group.rank)
        return start, start + len(local(self.parameters[name]))

    def is_gathered(self, name: str) -> bool:
        return self._model.get_parameter(name) is self.gathered[name]

    def gather(self, name: str) -> Tensor:
        """A whole copy of one parameter, outside its unit. Pass its gradient to `add_gradient`."""
        self._note_call(name.encode())
        shard, group = self.parameters[name], self._shardings[name].gradients
        whole = torch.empty(shard.shape, dtype=shard.dtype, device=self.gathered[name].device)
        step = -(-len(whole) // group.size)
        parts = [whole[rank * step : (rank + 1) * step] for rank in range(group.size)]
        parts[group.rank].copy_(local(shard).detach())
        with _with_advice():
            group.all_gather(parts)
        return whole

    def add_gradient(self, name: str, gradient: Tensor) -> None:
        """Keep a gradient of the unsharded parameter that no unit will reduce, for `finish`."""
        gradient = gradient.to_dense().to(self.parameters[name].dtype)
        self._unreduced[name] = self._unreduced[name] + gradient if name in self._unreduced else gradient

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Keep all weights gathered, for a backward pass inside the forward pass, where no hook would gather them."""
        root = self._units[-1]
        if not self._is_holding and self._stage == 3:
            self._say("the task takes a gradient in its forward pass, so weights stay gathered for each step")
        self._is_holding = True
        root.set_reshard_after_forward(False)
        root.set_reshard_after_backward(False)
        root.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            root.set_requires_gradient_sync(True)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` inside the root unit."""
        # FSDP would move any tensor among the root's arguments to the device.
        return self._root(partial(function, *args))

    def _note_call(self, name: bytes, *_: Any) -> None:
        self._calls = zlib.crc32(name, self._calls)

    def begin_step(self) -> None:
        self.release()
        self._unreduced.clear()
        for parameter in (*self.parameters.values(), *self.gathered.values()):
            parameter.grad = None

    def before_backward(self, last: bool | None) -> None:
        """`last` is None where the user's own loop decides how many passes there are."""
        root, more_follow = self._units[-1], last is False
        if self._stage == 2 and not self._is_holding:
            root.set_reshard_after_backward(bool(last))
        if self._reduces_once:
            root.set_requires_gradient_sync(not more_follow)
            if more_follow and not self._is_accumulating:
                # FSDP widens what it accumulates, and fails on a unit that also has a gradient in half precision.
                for each in (each for unit in self.gathered_in_half.values() for each in unit.values()):
                    each.grad = torch.zeros_like(each) if each.requires_grad else None
            self._is_accumulating = more_follow
        if self.sums_replicas:
            root.set_requires_all_reduce(not more_follow)

    def finish(self) -> dict[str, Tensor]:
        """Check that all ranks ran the same units, and return this rank's shards of the summed gradients."""
        self.release()
        for name, each in self.gathered.items():
            if each.grad is not None:  # it came after its unit's reduction
                self.add_gradient(name, each.grad)
                each.grad = None
        with _with_advice():
            calls, self._calls = self._in_step.announce(2 * self._calls + bool(self._unreduced))(), 0
        if len({each // 2 for each in calls}) > 1:
            raise TrainingFailed(_DIFFERENT_BLOCKS)
        trainable = {name: self.parameters[name] for name in self._trainable}
        # A unit that never ran has no gradient, though a tied copy on another stage may.
        sums = {
            name: torch.zeros_like(local(each)) if each.grad is None else local(each.grad)
            for name, each in trainable.items()
        }
        if any(each % 2 for each in calls):
            self._reduce_unreduced(sums)
        return sums

    def _reduce_unreduced(self, sums: Mapping[str, Tensor]) -> None:
        names = {name for each in self._in_step.all_gather_json(list(self._unreduced)) for name in each}
        for name in sorted(names):
            shard, device = self.parameters[name], self.gathered[name].device
            whole = self._unreduced.pop(name, None)
            whole = torch.zeros(shard.shape, dtype=shard.dtype, device=device) if whole is None else whole
            sharding = self._shardings[name]
            (sharding.copies if self.sums_replicas else sharding.gradients).all_reduce(
                whole := whole.contiguous()
            )
            sums[name].add_(whole[slice(*self.rows(name))].to(sums[name].device))

    def release(self) -> None:
        """Drop the gathered weights, which an update or a load would leave stale."""
        for unit in self._units:
            unit.reshard()
