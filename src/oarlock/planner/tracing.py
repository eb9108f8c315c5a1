"""Count FLOPs, memory traffic and saved activations for each top-level module, in one forward and backward pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from oarlock.parallel.precision import gathered_in_half
from oarlock.parallel.spec import is_within, tensors_of
from oarlock.parallel.tensor.rules import Rule
from oarlock.planner.workload import ModuleCost
from oarlock.torch_private import TorchDispatchMode, cast_leaf, current_node, storage_id, tree_flatten


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, Tensor)]


def _flops(operation: Any, args: Any, kwargs: Any, output: Any) -> float:
    """Count one operation's FLOPs: by torch's formula, or by ours where torch's is missing or wrong."""
    name = operation.overloadpacket.__name__
    if "scaled_dot_product" in name:
        # torch's counter lacks the CPU's kernel, and counts the half that a causal mask skips.
        backward = "backward" in name
        query, key = args[backward], args[backward + 1]
        causal = kwargs.get("is_causal") or any(each is True for each in args)
        return float((10 if backward else 4) * query.numel() * key.shape[-2] / (2 if causal else 1))
    if name.startswith("mkldnn_rnn_layer"):
        values, from_input, from_state = args[:3]
        steps = values.numel() // values.shape[-1]
        return float((4 if "backward" in name else 2) * steps * (from_input.numel() + from_state.numel()))
    formula = flop_registry.get(operation.overloadpacket)
    return float(formula(*args, **kwargs, out_val=output)) if formula else 0.0


class Tracer(TorchDispatchMode):
    """A dispatch mode that charges each ATen operation to the top-level module that ran it.

    It also notes which costs tensor parallelism would shard: those from a column-parallel layer up to the next
    row-parallel one.
    """

    def __init__(
        self, model: nn.Module, modules: Mapping[str, bool], rules: Mapping[str, Rule], samples: int
    ) -> None:
        """`modules` maps each top-level module's name to whether it is a block.

        Work between two modules is charged to the earlier one.
        """
        super().__init__()
        self._model, self._rules, self._samples = model, rules, samples
        self._modules = {name: ModuleCost(name, is_block) for name, is_block in modules.items()} or {
            "": ModuleCost("")
        }
        self._order: dict[str, None] = {}
        self._current, self._is_sharded = next(iter(self._modules.values())), False
        self._weights = {storage_id(each) for each in tensors_of(model).values()}
        self._shapes = {tuple(sorted(each.shape)) for each in model.parameters() if each.ndim > 1}
        self._kept: dict[int, Tensor] = {}
        self._made: list[Tensor] = []

    def run(self, loss: Callable[[], Tensor]) -> list[ModuleCost]:
        """Trace `loss()` and its backward pass. Return the modules' costs in the order that they ran."""
        with self._hooked(), self:
            with torch.autograd.graph.saved_tensors_hooks(self._count_saved, lambda saved: saved):
                total = loss()
            self._label_nodes()
            total.backward()
        modules = [self._modules[name] for name in self._order | dict.fromkeys(self._modules)]
        self._count_parameters(modules)
        return modules

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name in filter(None, self._modules):
                module = self._model.get_submodule(name)
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(self._enter_module, name), with_kwargs=True)
                )
            for name, rule in self._rules.items():
                module = self._model.get_submodule(name)
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter_layer, rule.kind)))
                hooks.enter_context(module.register_forward_hook(partial(self._leave_layer, rule.kind)))
            yield

    def _enter_module(self, name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._label_nodes()
        self._order[name], self._current = None, self._modules[name]
        self._current.input_bytes = (
            sum(each.nbytes for each in _tensors((args, kwargs)) if each.requires_grad) / self._samples
        )

    def _enter_layer(self, kind: str, _: nn.Module, args: Any) -> None:
        if kind in ("column", "head") and not self._is_sharded and args:
            self._count_all_reduce(args[0])
            # The layer keeps its input, which is unsharded, unless autocast gives it a copy.
            if not torch.is_autocast_enabled("cpu"):
                self._count_saved(args[0])
        self._label_nodes()
        self._is_sharded = self._is_sharded or kind != "partial"

    def _leave_layer(self, kind: str, _: nn.Module, _args: Any, output: Tensor) -> None:
        if kind not in ("column", "partial"):
            self._label_nodes()
            self._is_sharded = False
            self._count_all_reduce(output)

    def _count_all_reduce(self, values: Tensor) -> None:
        self._current.tp_bytes += values.nbytes / self._samples
        self._current.tp_all_reduces += 1

    def _label_nodes(self) -> None:
        """Tag new autograd nodes with the current module, so that their backward work is charged to it."""
        for made in self._made:
            if node := cast(Any, made.grad_fn):
                node.metadata.setdefault("place", (self._current, self._is_sharded))
        self._made.clear()

    def _is_weight(self, tensor: Tensor) -> bool:
        return storage_id(tensor) in self._weights or cast_leaf(tensor) is not None

    def _count_saved(self, saved: Tensor) -> Tensor:
        if not self._is_weight(saved) and storage_id(saved) not in self._kept:
            self._kept[storage_id(saved)] = saved
            self._current.saved.add(saved.untyped_storage().nbytes() / self._samples, self._is_sharded)
        return saved

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = operation(*args, **(kwargs := kwargs or {}))
        if (node := current_node()) is None:
            self._made += _tensors(output)
        else:
            self._current, self._is_sharded = node.metadata.get("place", (self._current, self._is_sharded))
        if operation.namespace != "aten":
            return output
        cost, inputs = self._current, _tensors((args, kwargs))
        cost.calls += 1
        if operation.overloadpacket.__name__ == "_to_copy" and storage_id(args[0]) in self._weights:
            self._weights.add(storage_id(output))
            self._kept[storage_id(output)] = output
        sizes = [self._bytes_that_grow(tensors) for tensors in (inputs, _tensors(output))]
        if flops := _flops(operation, args, kwargs, output):
            cost.flops.add(flops / self._samples, self._is_sharded)
        elif not operation.is_view and operation.overloadpacket.__name__ != "_unsafe_view":
            cost.memory_traffic.add(sum(map(sum, sizes)) / self._samples, self._is_sharded)
        cost.largest_output = max(cost.largest_output, max(sizes[1], default=0) / self._samples)
        return output

    def _bytes_that_grow(self, tensors: list[Tensor]) -> list[int]:
        """Return the sizes of the tensors that scale with the batch. Weight-shaped ones count as weights."""
        return [
            min(each.nbytes, each.untyped_storage().nbytes())
            for each in tensors
            if each.layout == torch.strided and tuple(sorted(each.shape)) not in self._shapes
        ]

    def _count_parameters(self, modules: list[ModuleCost]) -> None:
        seen: dict[int, ModuleCost] = {}
        parameters = dict(self._model.named_parameters())
        matrices: dict[str, Tensor] = {}
        for module in [each for each in modules if each.is_block] or modules:
            unit = {name: each for name, each in parameters.items() if is_within(name, module.name)}
            matrices |= gathered_in_half(self._model, unit)
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            cost = next((cost for cost in modules if is_within(name, cost.name)), modules[0])
            rule = self._rules.get(name.rpartition(".")[0].removesuffix(".base_layer"))
            is_sharded = (
                rule is not None and rule.kind != "partial" and (parameter.ndim > 1 or rule.kind == "column")
            )
            if id(parameter) in seen:
                cost.tied.add(
                    parameter.numel() * parameter.requires_grad * (seen[id(parameter)] is not cost),
                    is_sharded,
                )
            elif parameter.requires_grad:
                cost.trainable.add(parameter.numel(), is_sharded)
            else:
                cost.frozen_bytes.add(parameter.nbytes, is_sharded)
            if name in matrices and parameter.dtype == torch.float32:
                cost.matrices.add(parameter.numel(), is_sharded)
            seen.setdefault(id(parameter), cost)
