"""Trace a model's top-level modules: their order, their cost, and whose outputs each one reads.

The model's own forward runs once, on stubs. No weights are needed, and none of the model's state changes.
"""

import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from oarlock import seeds, transformers_private
from oarlock.errors import BadInput
from oarlock.parallel.pipeline.stubs import Stubs
from oarlock.parallel.spec import tensors_of
from oarlock.torch_private import TorchDispatchMode, changes_in_place, storage_id, tree_flatten, tree_map_only

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Visit:
    """One call of a top-level module."""

    name: str
    cost: int
    inputs: list[int]
    """The indices, in its flattened arguments, of those that come from earlier visits."""
    sources: set[int]
    """The earlier visits whose outputs reach those arguments."""
    recomputed: bool
    """The model calls it through torch's `checkpoint`, which would call it again on a stub's zeros."""


@dataclass
class Trace:
    visits: list[Visit] = field(default_factory=list)
    final_sources: set[int] = field(default_factory=set)
    used_outside: set[str] = field(default_factory=set)
    """Tensors that the model reads outside the top-level modules' calls."""


class _Tracker(TorchDispatchMode):
    """Tracks which visits each tensor comes from. It goes by storage, to follow views and in-place changes too."""

    def __init__(self, tensors: Mapping[str, Tensor], saved: Collection[str], trace: Trace) -> None:
        super().__init__()
        self._names = {id(tensor): name for name, tensor in reversed(list(tensors.items()))}
        self._trace = trace
        self._storages = {storage_id(tensors[name]): name for name in saved if name in tensors}
        self._sources: dict[int, set[int]] = {}
        self._kept: list[Any] = []
        self.decisions: set[int] = set()
        """Visits whose outputs were read as Python numbers, and so may steer all that follows."""
        self.paused = False

    def sources(self, value: Any) -> set[int]:
        tensors = (leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, Tensor))
        return set().union(*(self._sources.get(storage_id(tensor), ()) for tensor in tensors))

    def mark(self, value: Any, sources: set[int]) -> None:
        self._kept.append(value)
        for leaf in tree_flatten(value)[0]:
            if isinstance(leaf, Tensor):
                self._sources.setdefault(storage_id(leaf), set()).update(sources)

    def note_use(self, leaves: list[Any]) -> None:
        self._trace.used_outside |= {self._names[id(leaf)] for leaf in leaves if id(leaf) in self._names}

    def _for_probe(self, tensor: Tensor) -> Tensor:
        if (name := self._names.get(id(tensor))) is None:
            return tensor
        self._trace.used_outside.add(name)
        copy = (
            torch.zeros_like(tensor, device=_CPU) if tensor.is_meta else tensor.detach().to(_CPU, copy=True)
        )
        if storage_id(tensor) in self._storages:
            self._kept.append(copy)
            self._storages[storage_id(copy)] = name
        return copy

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.paused:
            return operation(*args, **kwargs or {})
        args, kwargs = tree_map_only(Tensor, self._for_probe, (args, kwargs or {}))
        changed = args[0] if changes_in_place(operation) and isinstance(args[0], Tensor) else None
        if changed is not None and (owner := self._storages.get(storage_id(changed))):
            raise _changed_outside(owner)
        output = operation(*args, **kwargs | ({"device": _CPU} if kwargs.get("device") else {}))
        name = operation.overloadpacket.__name__
        if not name.endswith("_like") and not name.startswith("new_"):
            self.mark(output, sources := self.sources((args, kwargs)))
            self.decisions |= sources if name in ("_local_scalar_dense", "equal") else set()
        return output

    @contextmanager
    def pause(self) -> Iterator[None]:
        self.paused = True
        try:
            yield
        finally:
            self.paused = False


def probe(model: nn.Module, stubs: Stubs, forward: Callable[[], Any], score: Callable[[Any], Any]) -> Trace:
    """Run `forward` and then `score` on its output, with every top-level module stubbed, and return the trace."""
    trace, tensors, cleanup = Trace(), tensors_of(model), ExitStack()
    tracker = _Tracker(tensors, saved := model.state_dict().keys(), trace)
    options = ["output_hidden_states", "output_attentions"]
    if not any(map(transformers_private.records_router_logits, model.modules())):
        options.append("output_router_logits")
    for path, module in model.named_modules():
        if hasattr(vars(module).get("config"), "output_hidden_states"):
            refuse = partial(_refuse_collecting, options, path)
            cleanup.enter_context(module.register_forward_pre_hook(refuse, with_kwargs=True))

    def visit(name: str, _call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves = tree_flatten((args, kwargs))[0]
        with tracker.pause():
            tracker.note_use(leaves)
            output, stored, flops, router_logits = stubs.output(name, args, kwargs, _CPU)
        # Each stage passes them on, so they never prevent a stage boundary.
        if (collected := transformers_private.router_logits()) is not None:
            collected += router_logits
        for (path, attribute), value in stored.items():
            inner = model.get_submodule(name).get_submodule(path)
            cleanup.enter_context(patch.object(inner, attribute, value, create=True))
        # Layers that multiply nothing still move their output.
        size = sum(leaf.numel() for leaf in tree_flatten(output)[0] if isinstance(leaf, Tensor))
        inputs = [place for place, leaf in enumerate(leaves) if tracker.sources(leaf)]
        sources = tracker.sources(leaves) | tracker.decisions
        tracker.mark([output, stored], {len(trace.visits)})
        trace.visits.append(Visit(name, flops + 8 * size, inputs, sources, _within_checkpoint()))
        return output

    stubs.interceptor = visit
    try:
        with cleanup, torch.no_grad(), seeds.generators_preserved(), tracker:
            output = forward()
            steering = set(tracker.decisions)
            trace.final_sources = tracker.sources([output, score(output)]) | steering
    finally:
        stubs.interceptor = None
    after = tensors_of(model)
    for name in saved & tensors.keys():
        if after.get(name) is not tensors[name]:
            raise _changed_outside(name)
    return trace


def _within_checkpoint() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_globals.get("__name__") == checkpoint.__module__ for frame in frames)


def _changed_outside(name: str) -> BadInput:
    return BadInput(
        f"the model changes {name} outside any block or module with weights, so no one stage owns it; "
        "add its module to the blocks in splits(), or use --layout zero=3"
    )


def _refuse_collecting(
    options: list[str], path: str, module: nn.Module, _args: Any, kwargs: dict[str, Any]
) -> None:
    for option in options:
        if getattr(module.config, option, False) if kwargs.get(option) is None else kwargs[option]:
            # The model around it may need them, as LLaVA does those of its vision tower.
            where = f" of {path}" if path else ""
            raise BadInput(
                f"{option} collects from every layer{where}, and a pipeline's last stage has only its own; "
                "use --layout zero=3, or switch it off if the model can do without it"
            )
