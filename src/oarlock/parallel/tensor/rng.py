"""Give each rank its own RNG stream for dropout on its slices, and a shared one for replicated tensors.

Hooks switch between the two. While a block is compiled they leave markers in its graph, which `with_switches` turns
into operations between the random ones. Most markers have no random operation after them, and cost nothing.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx

from oarlock import seeds, torch_private
from oarlock.parallel import seeded_graph

# A graph gets a switch's number as an input. As a constant, it would give each block a graph of its own.
_switches: weakref.WeakValueDictionary[int, Callable[[], None]] = weakref.WeakValueDictionary()
_compiler = SimpleNamespace(takes_markers=False)


class ShardRng:
    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank, self._generators = rank, seeds.torch_generators(device)
        # Keyed by the seed that replaced them, so the right ones are found even after recomputation rewinds the RNG.
        self._shared_states: dict[int, list[Tensor]] = {}

    def fork_hook(self, place: str) -> Callable[..., None]:
        """Return a hook that switches to this rank's own stream, unless that is in use. `place` goes into its seed."""
        return _hook(partial(self._fork, place), forks=True)

    def rejoin_hook(self) -> Callable[..., None]:
        """Return a hook that switches back to the stream that all ranks share, as it was at the fork."""
        return _hook(partial(self._rejoin), forks=False)

    def _fork(self, place: str) -> None:
        if self._generators[0].initial_seed() not in self._shared_states:
            states = [generator.get_state() for generator in self._generators]
            seed = seeds.derive(int(torch.randint(2**62, (), device="cpu")), place, self._rank)
            self._shared_states[seed] = states
            for generator in self._generators:
                generator.manual_seed(seed)

    def _rejoin(self) -> None:
        states = self._shared_states.get(self._generators[0].initial_seed(), ())
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(state)

    def end_step(self) -> None:
        self._shared_states.clear()


def _hook(switch: Callable[[], None], forks: bool) -> Callable[..., None]:
    torch.compiler.allow_in_graph(_marker)
    _switches[id(switch)] = switch
    number, outside_graphs = torch.tensor(id(switch), device="cpu"), torch.compiler.disable(lambda: switch())

    def hook(*_: Any) -> None:
        if not torch.compiler.is_compiling():
            if not torch_private.is_faking():
                switch()
        elif _compiler.takes_markers:
            _marker(number, forks)
        else:
            outside_graphs()

    return hook


@contextmanager
def leaving_markers() -> Iterator[None]:
    """Make the hooks leave markers, for the back end `with_switches`. Outside this context they break the graph."""
    before, _compiler.takes_markers = _compiler.takes_markers, True
    try:
        yield
    finally:
        _compiler.takes_markers = before


def _marker(number: Tensor, forks: bool) -> None:
    if not torch_private.is_faking():
        _switches[int(number)]()


def _switch(token: Tensor, number: Tensor) -> Tensor:
    _switches[int(number)]()
    return token.clone()


# Inductor keeps the order of operations with the first tag. Each takes the token of the last, so none is left out.
_library = torch.library.Library("oarlock", "FRAGMENT")
_library.define(
    "switch_stream(Tensor token, Tensor number) -> Tensor",
    tags=(torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe),
)
_library.impl("switch_stream", _switch, "CPU")
_library.impl("switch_stream", lambda token, number: torch.empty_like(token), "Meta")


def _markers_of(graph: fx.GraphModule) -> list[fx.Node]:
    return list(graph.graph.find_nodes(op="call_function", target=_marker))


def _needed(markers: list[fx.Node], is_forked: bool | None) -> list[Any]:
    """Return the fewest switches that equal these markers, which have no random operation between them.

    `is_forked` is None if the stream in use is unknown.
    """
    after = max((place + 1 for place, each in enumerate(markers) if not each.args[1]), default=0)
    rejoin = markers[after - 1 : after] if after and is_forked is not False else []
    fork = markers[after : after + 1] if after or not is_forked else []
    return [each.args[0] for each in (*rejoin, *fork)]


def with_switches(
    backend: Callable[..., Any], graph: fx.GraphModule, inputs: list[Any]
) -> Callable[..., Any]:
    """Compile a graph that may have markers."""
    if any(_markers_of(each) for each in seeded_graph.subgraphs(graph)):
        # Inside a checkpointed function, the compiler would repeat some draws without their switches.
        return graph.forward
    if not (markers := _markers_of(graph)):
        return backend(graph, inputs)  # type: ignore[no-any-return]
    drawing, pending = seeded_graph.drawing_nodes(graph), list[fx.Node]()
    is_forked = token = None
    for node in list(graph.graph.nodes):
        if node.target is _marker:
            pending.append(node)
        elif node in drawing and pending:
            with graph.graph.inserting_before(node):
                for number in _needed(pending, is_forked):
                    token = graph.graph.call_function(
                        torch.ops.oarlock.switch_stream.default, (token or number, number)
                    )
                    token.meta["example_value"] = number.meta["example_value"]
            is_forked, pending = bool(pending[-1].args[1]), []
    placeholders = list(graph.graph.find_nodes(op="placeholder"))
    afterwards = [placeholders.index(number) for number in _needed(pending, is_forked)]
    for node in markers:
        graph.graph.erase_node(node)
    if has_token := token is not None:
        output: Any = graph.graph.output_node()
        output.args = ((*output.args[0], token),)
    graph.recompile()
    with torch_private.random_operations_in_order() if has_token else nullcontext():
        compiled = backend(graph, inputs)

    def run(*args: Any) -> Any:
        outputs = compiled(*args)
        for place in afterwards:
            _switches[int(args[place])]()
        return outputs[:-1] if has_token else outputs

    return run
