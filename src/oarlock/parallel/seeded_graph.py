"""Compile a whole model that has dropout seeds between its layers.

Dynamo captures one graph, in which `marker` nodes stand for the seeds. A seed that no random operation follows can
wait until the graph has run, and the first one that is needed can be set before. The graph is cut only at the others.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.autograd.graph import saved_tensors_hooks
from torch.fx.passes.split_module import split_module

from oarlock import torch_private


def marker(place: str) -> None:
    """Stands in a graph where eager code seeds the generators."""


def uses_python_generator(graph: fx.GraphModule) -> bool:
    """Return whether the graph uses `random`, whose functions Dynamo calls beforehand and passes in as values."""
    return any("random_value" in node.name for node in graph.graph.find_nodes(op="placeholder"))


class _FindDraws(torch_private.TorchDispatchMode):
    found, supports_higher_order_operators = False, True

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # What a higher-order operator calls is not seen here, so it may draw.
        is_opaque = not hasattr(operation, "overloadpacket") and operation.__name__ != "flex_attention"
        self.found |= is_opaque or torch_private.draws(operation, args, kwargs or {})
        return operation(*args, **kwargs or {})


def _run_on_fakes(interpreter: fx.Interpreter) -> None:
    fakes = [node.meta["example_value"] for node in interpreter.graph.find_nodes(op="placeholder")]
    # Inside `checkpoint`, these tensors would count as saved by the block.
    is_hooked = torch_private.saved_tensors_hooks() is not None
    apart = saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved) if is_hooked else nullcontext()
    with torch_private.fake_mode_of(fakes), apart:
        interpreter.run(*torch_private.tree_map_only(torch.Tensor, torch.clone, fakes))


def subgraphs(graph: fx.GraphModule) -> list[fx.GraphModule]:
    """Return a graph's nested graphs, such as that of a checkpointed function."""
    return [each for each in graph.modules() if isinstance(each, fx.GraphModule) and each is not graph]


def drawing_nodes(graph: fx.GraphModule) -> set[fx.Node]:
    _run_on_fakes(found := _Partitioner(graph))
    return found.drawing


class _Partitioner(fx.Interpreter):
    """Runs a graph on fake tensors, and starts a partition at each random operation that needs a new seed."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph)
        self.partition_of: dict[fx.Node, int] = {}
        self.seeds_before: list[list[str]] = []
        self.seeds_after: list[str] = []
        self.drawing: set[fx.Node] = set()

    def run_node(self, node: fx.Node) -> Any:
        if node.target is marker:
            self.seeds_after.append(str(node.args[0]))
            return None
        # A float that varies is read from a tensor, whose copy here has no value.
        is_read = node.op == "call_method" and node.target == "item"
        with _FindDraws() as watch:
            result = node.meta["example_value"] if is_read else super().run_node(node)
        if watch.found:
            self.drawing.add(node)
        if watch.found and (self.seeds_after or not self.seeds_before):
            self.seeds_before.append(self.seeds_after)
            self.seeds_after = []
        self.partition_of[node] = max(0, len(self.seeds_before) - 1)
        return result


class _Seeded(torch.nn.Module):
    def __init__(self, seed: Callable[[], None], function: Callable[..., Any]) -> None:
        super().__init__()
        self._seed, self._function = seed, function

    def forward(self, *args: Any) -> Any:
        self._seed()
        return self._function(*args)


def compile_with_seeds(
    graph: fx.GraphModule,
    inputs: list[Any],
    seed: Callable[[Sequence[str]], None],
    backend: Callable[..., Any],
    compile_function: Callable[[Callable[..., Any]], Callable[..., Any]],
) -> Callable[..., Any]:
    """A back end for torch.compile. `backend` gets an uncut graph, and `compile_function` each part of a cut one."""
    if any(each.graph.find_nodes(op="call_function", target=marker) for each in subgraphs(graph)):
        raise NotImplementedError("a seed lies inside a checkpointed function")
    if uses_python_generator(graph):
        raise NotImplementedError("the model uses Python's generator")
    _run_on_fakes(found := _Partitioner(graph))
    for node in graph.graph.find_nodes(op="call_function", target=marker):
        graph.graph.erase_node(node)
    graph.recompile()

    first, *later = found.seeds_before or [[]]
    if later:
        compiled = split_module(graph, graph, found.partition_of.__getitem__, keep_original_order=True)
        for number, places in enumerate([[], *later]):
            part = getattr(compiled, name := f"submod_{number}")
            # The parts generate their code lazily, in a function that Dynamo skips.
            function = compile_function(fx.GraphModule(part, part.graph).forward)
            setattr(compiled, name, _Seeded(partial(seed, places), function))
    else:
        compiled = backend(graph, inputs)

    def run(*args: Any) -> Any:
        seed(first)
        outputs = compiled(*args)
        seed(found.seeds_after)
        return outputs

    return run
