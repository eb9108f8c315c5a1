"""Count FLOPs, memory traffic and live activations for each top-level module, in one forward and backward pass.

The pass runs once, unsplit. What tensor parallelism would shard follows from the weights: a split weight turns a whole
activation into a sharded one and a sharded one into a whole one, and any other operation keeps it sharded.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any, cast

import torch
from torch import Tensor, nn

from oarlock import transformers_private
from oarlock.parallel.blocks import callable_children
from oarlock.parallel.expert.modules import Kind
from oarlock.parallel.spec import is_within
from oarlock.parallel.tensor.plans import is_residual
from oarlock.parallel.tensor.rules import Rule
from oarlock.planner import operations
from oarlock.planner.caveats import Caveats
from oarlock.planner.fakes import tensors_in
from oarlock.planner.lifetimes import Lifetimes, Storage
from oarlock.planner.parameters import split_parameters
from oarlock.planner.workload import Amount, Cut, ModuleCost
from oarlock.torch_private import TorchDispatchMode, current_node

_COPIES = frozenset(["_to_copy", "clone", "add", "mul"])


@dataclass
class _Counts:
    """One module's, for all samples."""

    flops: list[tuple[Cut, float]] = field(default_factory=list)
    moved: list[tuple[Storage, int]] = field(default_factory=list)
    attention: list[tuple[Cut, float]] = field(default_factory=list)
    input_bytes: int = 0
    tp_bytes: list[int] = field(default_factory=list)
    routed_bytes: int = 0
    calls: int = 0
    gradients: int = 0
    """Values of its weights that have their gradient so far."""


class Tracer(TorchDispatchMode):
    """A dispatch mode that charges each ATen operation to the top-level module that ran it."""

    def __init__(
        self,
        model: nn.Module,
        modules: Mapping[str, bool],
        rules: Mapping[str, Rule],
        samples: int,
        experts: Mapping[str, Kind] = MappingProxyType({}),
    ) -> None:
        """`modules` maps each top-level module's name to whether it is a block.

        Work between two modules is charged to the earlier one.
        """
        super().__init__()
        self._model, self._rules, self._samples, self._experts = model, rules, samples, experts
        self._is_block = dict(modules) or {"": False}
        self._counts: dict[str, _Counts] = defaultdict(_Counts)
        self._order: dict[str, None] = {}
        self._current, self._in_layer = next(iter(self._is_block)), False
        self._lifetimes, self._split = Lifetimes(), split_parameters(model, rules)
        self._sizes: Counter[str] = Counter()
        for name, parameter in model.named_parameters():
            self._lifetimes.add(parameter, Storage(parameter.nbytes, weight=name))
            self._sizes[self._module_of(name)] += parameter.numel() * parameter.requires_grad
        for buffer in model.buffers():
            self._lifetimes.add(buffer, Storage(buffer.nbytes, is_constant=True, is_buffer=True))
        self._made: list[Tensor] = []
        self._spread: Storage | None = None
        self.cast: set[str] = set()
        """The parameters of which the pass saves a copy."""
        self.output_shapes: dict[str, torch.Size] = {}
        self.choices: dict[str, float] = {}
        """For each module of experts, how many of them a token goes to."""
        may_act_on_slices = [name for name, rule in rules.items() if rule.kind == "partial"]
        self.caveats = Caveats(
            self._split, _parameters_in(model, may_act_on_slices), _parameters_in(model, experts)
        )
        self._in_model = self._has_run_backward = False

    def _module_of(self, parameter: str) -> str:
        return next(
            (name for name in self._is_block if is_within(parameter, name)), next(iter(self._is_block))
        )

    def run(self, loss: Callable[[], Tensor]) -> list[ModuleCost]:
        """Trace `loss()` and its backward pass. Return each module's costs but its weights, in running order."""
        with self._hooked(), self:
            with torch.autograd.graph.saved_tensors_hooks(self._note_saved, lambda saved: saved):
                total = loss()
            self._label_nodes()
            if self._has_run_backward:
                self.caveats.note("cp", "the task takes a gradient in its forward pass")
            total.backward()
        order = list(self._order | dict.fromkeys(self._is_block))
        saved, moments = self._lifetimes.saved(self._samples), self._lifetimes.moments(order, self._samples)

        def per_sample(terms: Collection[tuple[Cut, float]]) -> Amount:
            return Amount.of(*((cut, amount / self._samples) for cut, amount in terms))

        return [
            ModuleCost(
                name,
                self._is_block[name],
                flops=per_sample((counts := self._counts[name]).flops),
                memory_traffic=per_sample(
                    [(each.cut, size) for each, size in counts.moved if each.is_activation]
                ),
                saved=saved[name],
                forward=moments[name, False],
                backward=moments[name, True],
                input_bytes=counts.input_bytes / self._samples,
                tp_bytes=sum(counts.tp_bytes) / self._samples,
                tp_all_reduces=len(counts.tp_bytes),
                attention_bytes=per_sample(counts.attention or [(Cut.CP_AND_TP, 4 * counts.input_bytes)]),
                routed_bytes=counts.routed_bytes / self._samples,
                calls=counts.calls,
            )
            for name in order
        ]

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        with ExitStack() as hooks:

            def around(
                name: str, before: Callable[..., None], after: Callable[..., None] | None = None
            ) -> None:
                module = self._model.get_submodule(name)
                hooks.enter_context(module.register_forward_pre_hook(partial(before, name), with_kwargs=True))
                if after:
                    hooks.enter_context(module.register_forward_hook(partial(after, name)))

            for name in filter(None, self._is_block):
                around(name, self._enter_module, self._leave_module)
            for block in filter(self._is_block.get, self._is_block):
                for layer in _layers_with_matrices(self._model, block):
                    around(layer, self._enter_layer, self._leave_layer)
            for name in self._rules:
                around(name, self._enter_split, self._leave_split)
            for name in self._experts:
                around(name, self._enter_experts, self._leave_experts)
            for name, module in self._model.named_modules():
                owned = (self._storage(each).weight for each in module.parameters(recurse=False))
                if name in self._rules or any(each in self._split for each in owned):
                    around(name, partial(self._count_split_layer, 1), partial(self._count_split_layer, -1))
            around(
                "", lambda *_: setattr(self, "_in_model", True), lambda *_: setattr(self, "_in_model", False)
            )
            for name, parameter in self._model.named_parameters():
                if parameter.requires_grad:
                    hooks.enter_context(
                        parameter.register_hook(partial(self._note_gradient, self._module_of(name)))
                    )
            yield

    def _recut(self, value: Any, cut: Cut) -> None:
        """Relabel activations at a boundary with the cut that a collective there would leave."""
        for storage in map(self._storage, tensors_in(value)):
            if storage.is_activation and not storage.is_constant and not storage.is_sharded:
                storage.cut = cut

    def _enter_module(self, name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._label_nodes()
        self._order[name], self._current = None, name
        inputs = [each for each in tensors_in((args, kwargs)) if not self._storage(each).is_constant]
        self._counts[name].input_bytes = sum(each.nbytes for each in inputs)
        self._recut(inputs, self._cut(is_sharded=False))
        if self._is_block[name]:
            self.caveats.enter_block(name, inputs)

    def _leave_module(self, name: str, _: nn.Module, _args: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            self.output_shapes[name] = output.shape
        if self._is_block[name]:
            returned = tensors_in((output, transformers_private.recorded_outputs()))
            self.caveats.leave_block([(self._storage(each), each) for each in returned])

    def _enter_layer(self, _name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._label_nodes()
        self._in_layer = True
        self._recut((args, kwargs), Cut.CP)

    def _leave_layer(self, _name: str, _: nn.Module, _args: Any, output: Any) -> None:
        self._label_nodes()
        self._in_layer = False
        self._recut(output, Cut.CP_AND_SEQUENCE)

    def _enter_split(self, name: str, _: nn.Module, args: Any, _kwargs: Any) -> None:
        """Count the all-reduce of a column layer's input gradient. Layers with the same input share one."""
        if (
            self._rules[name].kind in ("column", "head")
            and args
            and self._storage(args[0]) is not self._spread
        ):
            self._spread = self._storage(args[0])
            self._counts[self._current].tp_bytes.append(args[0].nbytes)

    def _leave_split(self, name: str, _: nn.Module, _args: Any, output: Any) -> None:
        if self._rules[name].kind in ("row", "row-whole", "embedding") or (
            self._rules[name].kind == "head" and self._is_block[self._current]
        ):
            self._counts[self._current].tp_bytes.append(sum(each.nbytes for each in tensors_in(output)))

    def _enter_experts(self, name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        rows, *others = tensors_in((args, kwargs))
        kind = self._experts[name]
        self.choices[name] = kind.scaled_top_k or others[0].shape[-1]
        tokens = rows.numel() / (kind.count if kind.scaled_top_k else 1)
        size = 2 if torch.is_autocast_enabled("cpu") else rows.element_size()
        self._counts[self._current].routed_bytes += int(tokens * size * self.choices[name])
        self.caveats.expert_layers += 1

    def _leave_experts(self, *_: Any) -> None:
        self.caveats.expert_layers -= 1

    def _count_split_layer(self, change: int, *_: Any) -> None:
        self.caveats.split_layers += change

    def _label_nodes(self) -> None:
        """Tag new autograd nodes with the current place, so that their backward work is charged to it."""
        made, self._made = self._made, []
        for node in (cast(Any, each.grad_fn) for each in made):
            if node:
                node.metadata.setdefault("place", (self._current, self._in_layer))

    def _storage(self, tensor: Tensor) -> Storage:
        """Return a tensor's storage. One that is not known yet belongs to the batch."""
        if tensor.layout != torch.strided:
            return Storage(0)
        if (storage := self._lifetimes.find(tensor)) is None:
            self._lifetimes.add(tensor, storage := Storage(tensor.nbytes, is_constant=True))
        return storage

    def _note_saved(self, saved: Tensor) -> Tensor:
        if (storage := self._storage(saved)).weight and storage.sources:
            self.cast.add(storage.weight)
        if storage.saved_by is None:
            storage.saved_by = self._current
        # An output that held itself through its node would outlive the pass.
        return saved.detach()

    def _note_gradient(self, module: str, gradient: Tensor) -> None:
        self._storage(gradient).mark_as_weight_gradient()
        self._counts[module].gradients += gradient.numel()

    def _cut(self, is_sharded: bool) -> Cut:
        if not self._is_block[self._current]:
            return Cut.TP if is_sharded else Cut.NONE
        return Cut.CP_AND_TP if is_sharded else Cut.CP if self._in_layer else Cut.CP_AND_SEQUENCE

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation.namespace == "prim":
            return operation(*args, **kwargs)
        if (node := current_node()) is None:
            self._label_nodes()
        else:
            self._has_run_backward = True
            self._current, self._in_layer = node.metadata.get("place", (self._current, self._in_layer))
        inputs = [(self._storage(each), each) for each in tensors_in((args, kwargs))]
        outputs = tensors_in(output := operation(*args, **kwargs))
        self._made = outputs if node is None else []
        counts, name = self._counts[self._current], operation.overloadpacket.__name__
        counts.calls += name != "detach"
        if operation.is_view or name == "_unsafe_view":
            if node is None:
                cut = self._cuts([storage for storage, _ in inputs], is_product=False)[0]
                self.caveats.watch(operation, args, kwargs, inputs, outputs, cut)
            return output
        flops = operations.flops(operation, args, kwargs, output)
        cut, cut_of_work = self._cuts(
            [storage for storage, _ in inputs], is_product=bool(flops) or name == "embedding"
        )
        place, share = (self._current, node is not None), counts.gradients / (self._sizes[self._current] or 1)
        for each in outputs:
            if each.layout == torch.strided and not self._lifetimes.find(each):
                self._lifetimes.add(each, made := _made_from(each, inputs, cut, name), place, min(1, share))
                self.caveats.note_result(made)
        moved = [(storage, min(each.nbytes, storage.size)) for storage, each in inputs if storage.size]
        moved += [(self._storage(each), each.nbytes) for each in outputs if each.layout == torch.strided]
        if flops:
            counts.flops.append((cut_of_work, flops))
        else:
            counts.moved += moved
        if node is None:
            self.caveats.watch(operation, args, kwargs, inputs, outputs, cut)
            # A weight's cast stands for the weight, so what counts is where that is used.
            if self._in_model and name != "_to_copy":
                self.caveats.watch_weights(inputs)
            if "scaled_dot_product" in name:
                counts.attention += [(cut, each.nbytes) for each in (*args[:3], outputs[0])]
        return output

    def _cuts(self, inputs: list[Storage], is_product: bool) -> tuple[Cut, Cut]:
        """Return the cut of an operation's result, and that of its work."""
        is_sharded = any(each.is_sharded for each in inputs)
        kinds = {self._split[each.weight] for each in inputs if each.weight in self._split}
        if not (kinds and is_product):
            return (self._cut(is_sharded),) * 2
        return self._cut(not is_sharded and kinds <= {"column", "row"}), self._cut(is_sharded=True)


def _layers_with_matrices(model: nn.Module, path: str) -> Iterator[str]:
    """The parts of a block that see whole sequences under sequence parallelism, such as its attention and its MLP."""
    for name in callable_children(model.get_submodule(path), f"{path}."):
        if is_residual(child := model.get_submodule(name)):
            yield from _layers_with_matrices(model, name)
        elif any(each.ndim > 1 for each in child.parameters()):
            yield name


def _parameters_in(model: nn.Module, modules: Collection[str]) -> set[str]:
    return {name for path in modules for name, _ in model.get_submodule(path).named_parameters(path)}


def _made_from(output: Tensor, inputs: list[tuple[Storage, Tensor]], cut: Cut, operation: str) -> Storage:
    size = output.untyped_storage().nbytes()
    sources = [each for each, tensor in inputs if operation in _COPIES and tensor.shape == output.shape]
    weight = next((each.weight for each, _ in inputs if each.weight), None)
    if weight and all(each.weight or (each.is_constant and not tensor.ndim) for each, tensor in inputs):
        return Storage(size, weight=weight, sources=sources)
    # A new tensor of floats is there to have activations written into it.
    if all(each.is_constant for each, _ in inputs) and (
        inputs or not output.is_floating_point() or not output.ndim
    ):
        return Storage(size, is_constant=True)
    return Storage(size, cut, sources=sources)
