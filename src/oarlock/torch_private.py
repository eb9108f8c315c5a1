"""Oarlock's imports and calls of torch's private API, so that an upgrade mostly touches one file."""

import json
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.distributed.fsdp._fully_shard._fsdp_api import AllGather, ReduceScatter
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as NormWithStatistics
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from torch.utils.data._utils.collate import default_collate_fn_map

__all__ = [
    "AllGather",
    "BatchNorm",
    "NormWithStatistics",
    "ReduceScatter",
    "TorchDispatchMode",
    "tree_flatten",
    "tree_map_only",
    "tree_unflatten",
]

multiply_all = torch._foreach_mul_
copy_all = torch._foreach_copy_
flatten_all = torch._utils._flatten_dense_tensors
functional_collectives = torch.ops._c10d_functional
register_process_group: Any = torch._C._distributed_c10d._register_process_group


def collate_with(kind: type[Any], collate: Callable[[Any], Any]) -> None:
    """Make `default_collate` hand a list of samples of this type to `collate`."""
    default_collate_fn_map[kind] = lambda samples, **_: collate(samples)


def buffer_of(module: torch.nn.Module, name: str) -> torch.Tensor:
    """Return a module's own buffer, ten times faster than `getattr`."""
    buffer = module._buffers[name]
    assert buffer is not None
    return buffer


def swap(module: torch.nn.Module, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Put a tensor in the place of a parameter or buffer, and return the former one."""
    slots: Any = module._parameters if name in module._parameters else module._buffers
    former: torch.Tensor = slots[name]
    slots[name] = tensor
    return former


@contextmanager
def recurrent_weights_replaced(model: torch.nn.Module) -> Iterator[None]:
    """Let RNN weights be swapped, as `Module.to` does: drop their weak references, and flatten them afterwards."""
    layers = [each for each in model.modules() if isinstance(each, torch.nn.RNNBase)]
    for layer in layers:
        layer._flat_weight_refs.clear()
    yield
    for layer in layers:
        layer._init_flat_weights()


def local_tensor(sharded: Any) -> torch.Tensor:
    """Return a DTensor's shard. It is the same object each time, where `to_local` makes a new view."""
    tensor: torch.Tensor = sharded._local_tensor
    return tensor


def version(tensor: torch.Tensor) -> int:
    """Return a tensor's version counter, which rises with each in-place change."""
    return int(tensor._version)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def _hook_tables(module: torch.nn.Module) -> list[dict[int, Any]]:
    return [table for name, table in vars(module).items() if "_hooks" in name and isinstance(table, dict)]


def hook_ids(module: torch.nn.Module) -> list[int]:
    return [number for table in _hook_tables(module) for number in table]


def remove_hooks(module: torch.nn.Module, ids: set[int]) -> None:
    """Remove hooks by id, for those whose handles nobody kept, such as FSDP's."""
    for table in _hook_tables(module):
        for number in ids & table.keys():
            del table[number]


def forward_hooks(module: torch.nn.Module) -> dict[int, Any]:
    return {**module._forward_pre_hooks, **module._forward_hooks}


def move_hooks_outermost(module: Any, ids: set[int]) -> None:
    """Run these forward hooks last, and these pre-hooks first, in the order that they have."""
    for number in [each for each in module._forward_hooks if each in ids]:
        module._forward_hooks.move_to_end(number)
    for number in [each for each in reversed(module._forward_pre_hooks) if each in ids]:
        module._forward_pre_hooks.move_to_end(number, last=False)


def next_node_number() -> int:
    """Return the number that autograd will give the next node that this thread makes."""
    return torch._C._autograd._get_sequence_nr()


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def gradient_hooks(tensor: Any) -> tuple[dict[int, Any], dict[int, Any]]:
    """Return a tensor's tables of hooks that run before and after its gradient is accumulated."""
    return tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}


def next_hook_id() -> int:
    """Return a counter that rises with each hook that is registered on anything."""
    return torch.utils.hooks.RemovableHandle.next_id


def is_persistent(model: torch.nn.Module, name: str) -> bool:
    path, _, attribute = name.rpartition(".")
    return attribute not in model.get_submodule(path)._non_persistent_buffers_set


def loads_in_its_own_way(module: torch.nn.Module) -> bool:
    return type(module)._load_from_state_dict is not torch.nn.Module._load_from_state_dict


def forget_finished_backward(unit: Any) -> None:
    """Reset an FSDP unit after its backward pass, so that it reduces again if reentrant checkpointing reruns it."""
    state = unit._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    if all(group._training_state.name == "POST_BACKWARD" for group in groups):
        state._training_state = type(state._training_state).IDLE


def reduce_unused_parameters_too(unit: Any) -> None:
    """Give an FSDP unit's unused parameters zero gradients, or ranks that use different ones would mix them up."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):  # from torch 2.13 on
        unit.set_reduce_scatter_unused_params(True, recurse=False)
        return
    if (group := unit._get_fsdp_state()._fsdp_param_group) is None:
        return
    reduce = group.post_backward

    def post_backward(*arguments: Any) -> None:
        for gathered in (each.unsharded_param for each in group.fsdp_params):
            if gathered.requires_grad and gathered.grad is None:
                gathered.grad = torch.zeros_like(gathered)
        reduce(*arguments)

    group.post_backward = post_backward


never_compiled: Any = torch._disable_dynamo
"""`torch.compiler.disable`, without importing the compiler until the first call."""
without_subclasses = torch._C.DisableTorchFunctionSubclass
without_torch_function = torch._C.DisableTorchFunction


def tensor_without_values(kind: Any, shape: Any, dtype: Any, device: Any, requires_grad: bool) -> Any:
    return torch.Tensor._make_wrapper_subclass(
        kind, shape, dtype=dtype, device=device, requires_grad=requires_grad
    )


def saved_tensors_hooks() -> Any:
    """Return the innermost saved-tensors hooks, such as those of `checkpoint`, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def onednn_linear(input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(input, weight, None, "none", [], "")
    return output


def is_transformed() -> bool:
    """Whether code runs under the compiler, `torch.func` or forward-mode differentiation."""
    if torch.compiler.is_compiling():
        return True
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def in_function() -> bool:
    """Whether this is inside an `autograd.Function`, which unlike `no_grad` also stops forward-mode gradients."""
    return not torch._C._is_fwd_grad_enabled()


def muon_update(
    weights: list[torch.Tensor], gradients: list[torch.Tensor], momenta: list[torch.Tensor], group: Any
) -> None:
    """The arithmetic of `torch.optim.Muon`, with the values of a parameter group."""
    from torch.optim._muon import muon

    keys = (
        "lr",
        "weight_decay",
        "momentum",
        "nesterov",
        "ns_coefficients",
        "ns_steps",
        "eps",
        "adjust_lr_fn",
    )
    muon(weights, gradients, momenta, has_complex=False, **{key: group[key] for key in keys})


def own_step_hooks(optimizer: Any) -> list[dict[int, Any]]:
    """Return this optimizer's tables of step pre-hooks and post-hooks."""
    return [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]


def step_hooks(optimizer: Any) -> list[Any]:
    """Return all hooks that run before or after an optimizer's step, global ones included."""
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    own = own_step_hooks(optimizer)
    return [
        hook
        for table in (*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks)
        for hook in table.values()
    ]


@contextmanager
def skipping(optimizer: Any, flag: torch.Tensor) -> Iterator[None]:
    """Make a fused optimizer's kernels do nothing if `flag` is set, as GradScaler does after an overflow."""
    optimizer.found_inf = flag.float()
    try:
        yield
    finally:
        del optimizer.found_inf


def has_kernel(operator: str, dispatch_key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(operator, dispatch_key))


def grouped_mm(*args: Any, **kwargs: Any) -> Any:
    return torch._grouped_mm(*args, **kwargs)


def compiler_options(dynamo: dict[str, Any], autograd: dict[str, Any]) -> Callable[..., Any]:
    """A function that calls another with these options of Dynamo and AOTAutograd set. Faster than `config.patch`."""
    import torch._dynamo
    import torch._functorch.config

    set_dynamo = torch._dynamo.config._make_closure_patcher(**dynamo)
    set_autograd = torch._functorch.config._make_closure_patcher(**autograd)  # type: ignore[attr-defined]

    def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        reset_dynamo, reset_autograd = set_dynamo(), set_autograd()
        try:
            return function(*args, **kwargs)
        finally:
            reset_dynamo()
            reset_autograd()

    return call


def compiler_backend(name: str, cuda_graphs: bool = False, async_tp: bool = False) -> Callable[..., Any]:
    """The back end that `torch.compile` takes for this name."""
    import torch._dynamo

    backend: Callable[..., Any] = torch._dynamo.lookup_backend(name)
    if name != "inductor":
        return backend
    options = {"triton.cudagraphs": cuda_graphs} | ({"_micro_pipeline_tp": True} if async_tp else {})
    return partial(backend, config_patches=_options_for_eager_masks() | options)


def enable_symmetric_memory(group_name: Any) -> None:
    """Enable symmetric memory for a group. torch calls this needless, but Inductor fuses only such groups."""
    from torch.distributed import _symmetric_memory

    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        _symmetric_memory.enable_symm_mem_for_group(group_name)


def random_operations_in_order() -> Any:
    """Return a context for compiling in which older torch releases do not reorder random operations by fusion."""
    from torch._inductor import config
    from torch._inductor.fx_passes import post_grad

    return config.patch(
        {} if hasattr(post_grad, "_chain_random_ops_for_ordering") else {"max_fusion_size": 1}
    )


def _options_for_eager_masks() -> dict[str, Any]:
    """Make Inductor draw as eager code does: with torch's kernels, in the same order and the same memory layout."""
    from torch._inductor import lowering
    from torch._inductor.fx_passes import post_grad

    # Newer releases do these two things themselves.
    if not lowering.maybe_layout_constraints(dropout := torch.ops.aten.native_dropout.default):
        lowering.add_layout_constraint(dropout, lowering.constrain_to_fx_strides)
    if not hasattr(post_grad, "_chain_random_ops_for_ordering"):
        return {"fallback_random": True, "reorder_for_peak_memory": False, "reorder_for_locality": False}
    return {"fallback_random": True}


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return False
    return True


def compiler_errors() -> tuple[type[Exception], type[Exception]]:
    """The class of all that the compiler raises, and that of its back end's failures."""
    from torch._dynamo import exc

    return exc.TorchDynamoException, exc.ShortenTraceback


def recompile_limit_error() -> type[Exception]:
    from torch._dynamo import exc

    return exc.FailOnRecompileLimitHit


def prefer_oldest_graph() -> bool:
    """Make Dynamo try a function's graphs in the order in which it made them. False if this torch cannot."""
    set_lru_cache = getattr(torch._C._dynamo.eval_frame, "_set_lru_cache", None)
    if set_lru_cache:
        set_lru_cache(False)
    return set_lru_cache is not None


def is_faking() -> bool:
    """Whether new tensors are fake ones."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@contextmanager
def fake_mode_of(values: list[Any]) -> Iterator[None]:
    """Enter the fake mode of these tensors. `detect_fake_mode` gives the back end's, which refuses Dynamo's tensors."""
    from torch._dispatch.python import enable_python_dispatcher

    # Many of the kernels in C++ take no symbolic sizes.
    with next(each.fake_mode for each in values if hasattr(each, "fake_mode")), enable_python_dispatcher():
        yield


def changes_in_place(operation: Any) -> bool:
    return bool(operation._schema.is_mutable)


def _argument(operation: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return an ATen operation's argument by name, or None if it was left at its default."""
    names = (each.name for each in operation._schema.arguments)
    return (dict(zip(names, args, strict=False)) | kwargs).get(name)


def draws(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether an ATen operation uses random numbers. torch tags attention so even without dropout."""
    if operation.__name__.startswith("_scaled_dot_product"):
        return bool(_argument(operation, "dropout_p", args, kwargs))
    return torch.Tag.nondeterministic_seeded in getattr(operation, "tags", ())


def changed_in_place(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if not changes_in_place(operation):
        return []
    written = (
        each.name for each in operation._schema.arguments if each.alias_info and each.alias_info.is_write
    )
    leaves = tree_flatten([_argument(operation, name, args, kwargs) for name in written])[0]
    return [each for each in leaves if isinstance(each, torch.Tensor) and each.layout == torch.strided]


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def storage_users(tensor: torch.Tensor) -> int:
    """Return the use count of a tensor's storage, which rises with each tensor that shares it."""
    return int(torch._C._storage_Use_Count(storage_id(tensor)))


def in_backward() -> bool:
    """True while autograd runs, which is when a checkpointed block is recomputed."""
    return bool(torch._C._current_graph_task_id() != -1)


def current_node() -> Any:
    """Return the autograd node that is running, during a backward pass."""
    return torch._C._current_autograd_node()


def fake_tensors() -> Any:
    """A context in which new tensors have shapes, and no memory."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    # Fake mode pretends to have a GPU. Were autograd first used there, it would start a thread, and refuse forks.
    torch.zeros((), requires_grad=True).backward()
    return FakeTensorMode(allow_non_fake_inputs=True)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def gloo_timeout(process_group: Any) -> float:
    gloo = process_group._get_backend(torch.device("cpu"))
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps the backend.
    return float(getattr(gloo, "wrapped_pg", gloo).options._timeout.total_seconds())


def frames() -> dict[int, FrameType]:
    """The innermost frame of each thread."""
    return sys._current_frames()


def is_running_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def flight_records() -> dict[str, Any]:
    """Return the flight recorder's entries, by back end. A build without NCCL has only gloo's."""
    dumps = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
    found = {backend: getattr(torch._C._distributed_c10d, name, None) for backend, name in dumps.items()}
    return {backend: json.loads(dump()) for backend, dump in found.items() if dump}


def default_group_calls() -> int:
    """How many collectives the default process group has started. 0 if its back end does not count."""
    group: Any = torch.distributed.group.WORLD
    try:
        return int(group._get_sequence_number_for_group()) if group else 0
    except RuntimeError:
        return 0


def preload() -> None:
    """Import what every optimizer imports on first use, so that forked ranks share the cost."""
    import torch._dynamo  # noqa: F401


def processes_of(context: Any) -> list[Any]:
    """The multiprocessing.Process of each rank that torchelastic has started."""
    return list(context._pc.processes)


def saved_by(node: Any, name: str) -> Any:
    """What an autograd node keeps for its backward pass under this name, or None."""
    return getattr(node, f"_saved_{name}", None)
