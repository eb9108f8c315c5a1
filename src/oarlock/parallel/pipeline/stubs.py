"""Stubs for the modules that other pipeline ranks hold: they return zeros of the right shapes, and need no weights."""

import copy
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.flop_counter import FlopCounterMode

from oarlock import seeds, transformers_private
from oarlock.parallel.expert.dispatch import assume_even_load
from oarlock.parallel.spec import tensors_of
from oarlock.parallel.wrapping import ModuleChanges
from oarlock.torch_private import tree_flatten, tree_map_only

Interceptor = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_MAX_CACHED = 4096
_SLOT = "_oarlock_stub"


class Effect(NamedTuple):
    """What one call of a module does."""

    returned: Any
    stored: dict[tuple[str, str], Any]
    """What the call left in attributes, such as an auxiliary loss, by inner module and attribute."""
    flops: int
    router_logits: list[Tensor]


class Stubs:
    """Routes calls of the model's top-level modules, hooks included, to `interceptor` while it is set."""

    def __init__(self, model: nn.Module, modules: Sequence[str]) -> None:
        self.interceptor: Interceptor | None = None
        self._meta = _meta_copies(model, modules)
        self._kinds = {name: (repr(module), *tensors_of(module)) for name, module in self._meta.items()}
        self._known: dict[Any, Effect] = {}
        for name in modules:
            module: Any = model.get_submodule(name)
            vars(module)[_SLOT] = partial(Stubs._call, self, name)
            module.__class__ = _intercepted(module.__class__)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def _call(
        self, name: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return self.interceptor(name, call, args, kwargs) if self.interceptor else call(*args, **kwargs)

    def output(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
    ) -> Effect:
        """Return the effect of calling the module, with zeros for all tensors. Shapes are cached by signature."""
        leaves, _ = tree_flatten((args, kwargs))
        signature = (self._kinds[name], *map(_signature, leaves))
        if signature not in self._known:
            if len(self._known) > _MAX_CACHED:
                self._known.clear()
            self._known[signature] = self._try(name, args, kwargs)
        effect: Effect = tree_map_only(
            Tensor, lambda like: torch.zeros_like(like, device=device), self._known[signature]
        )
        return effect

    def _try(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Effect:
        try:
            return self._run(name, args, kwargs, torch.device("meta"))
        except (RuntimeError, NotImplementedError):
            # Code that looks at values, such as a loop over experts, cannot run on meta.
            return self._run(name, args, kwargs, torch.device("cpu"))

    def _run(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> Effect:
        module = self._meta[name]
        tensors = {key: torch.zeros_like(each, device=device) for key, each in tensors_of(module).items()}
        dtype = next((each.dtype for each in tensors.values() if each.is_floating_point()), None)

        def moved(tensor: Tensor) -> Tensor:
            return tensor.detach().to(device, dtype if tensor.is_floating_point() else None, copy=True)

        args, kwargs = tree_map_only(Tensor, moved, (args, kwargs))
        before = _attributes(module)
        plainly = torch.autocast("cpu", enabled=False)
        with (
            torch.no_grad(),
            plainly,
            seeds.generators_preserved(),
            FlopCounterMode(display=False) as counter,
            transformers_private.recording_apart() as router_logits,
        ):
            output = functional_call(module, tensors, args, kwargs, tie_weights=False)
        stored = {key: value for key, value in _attributes(module).items() if value is not before.get(key)}
        made = Effect(output, stored, counter.get_total_flops(), router_logits)
        effect: Effect = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), made)
        return effect


@cache
def _intercepted(original: Any) -> Any:
    """Return a subclass whose calls go to the stub. It is cached, so that equal blocks stay equal for the compiler.

    Hooks cannot do this: a stub must replace the whole call, with its hooks and any `__call__` of the class.
    """

    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return vars(module)[_SLOT](original.__call__.__get__(module), args, kwargs)

    return type(original.__name__, (original,), {"__call__": call, "__module__": original.__module__})


def _attributes(module: nn.Module) -> dict[tuple[str, str], Tensor]:
    return {
        (path, name): value
        for path, inner in module.named_modules()
        for name, value in vars(inner).items()
        if isinstance(value, Tensor)
    }


def _signature(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return (tuple(leaf.shape), leaf.dtype)
    return leaf if isinstance(leaf, int | float | str | None) else type(leaf)


def _meta_copies(model: nn.Module, modules: Sequence[str]) -> dict[str, nn.Module]:
    """Copy the named modules to the meta device.

    Only the copies keep transformers' hooks that record router logits: on the model they would cost compiled graphs.
    """
    changes = ModuleChanges(model)
    for each in filter(transformers_private.records_router_logits, model.modules()):
        transformers_private.install_recorders(each)
    changes.record()
    copies = {name: _meta_copy(model.get_submodule(name)) for name in modules}
    changes.undo()
    for each in copies.values():
        assume_even_load(each)
    return copies


def _meta_copy(module: nn.Module) -> nn.Module:
    """Copy a module to the meta device, in evaluation mode, where BatchNorm takes a batch of any size."""
    memo: dict[int, Any] = {}
    for tensor in tensors_of(module).values():
        meta = tensor.detach().to("meta")
        memo[id(tensor)] = (
            nn.Parameter(meta, requires_grad=False) if isinstance(tensor, nn.Parameter) else meta
        )
    # Those that are computed from weights, as by weight_norm, cannot be copied with their graphs.
    for tensor in (each for each in _attributes(module).values() if not each.is_leaf):
        memo[id(tensor)] = tensor.detach().to("meta")
    return copy.deepcopy(module, memo).eval()
