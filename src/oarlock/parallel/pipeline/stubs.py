"""What a module would return, in shape only, for a rank that does not hold it."""

import copy
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.flop_counter import FlopCounterMode

from oarlock import seeds
from oarlock.parallel.spec import tensors_of
from oarlock.torch_private import tree_flatten, tree_map_only

Interceptor = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_MOST_REMEMBERED = 4096
_SLOT = "_oarlock_stub"


class Effect(NamedTuple):
    returned: Any
    stored: dict[tuple[str, str], Any]
    """What the call left in attributes, such as an auxiliary loss, by inner module and attribute."""
    flops: int


class Stubs:
    """Takes over the calls of the model's pieces, hooks and all, while `interceptor` is set."""

    def __init__(self, model: nn.Module, modules: Sequence[str]) -> None:
        self.interceptor: Interceptor | None = None
        self._hollow = {name: _hollow_copy(model.get_submodule(name)) for name in modules}
        self._kinds = {name: repr(module) for name, module in self._hollow.items()}
        self._known: dict[Any, Effect] = {}
        for name in modules:
            module: Any = model.get_submodule(name)
            vars(module)[_SLOT] = partial(Stubs._call, self, name)
            module.__class__ = _intercepted(type(module))

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def _call(
        self, name: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return self.interceptor(name, call, args, kwargs) if self.interceptor else call(*args, **kwargs)

    def output(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
    ) -> Effect:
        """With zeros in place of all tensors."""
        leaves, _ = tree_flatten((args, kwargs))
        form = (self._kinds[name], *map(_form, leaves))
        if form not in self._known:
            if len(self._known) > _MOST_REMEMBERED:
                self._known.clear()
            self._known[form] = self._try(name, args, kwargs)
        effect: Effect = tree_map_only(
            Tensor, lambda like: torch.zeros_like(like, device=device), self._known[form]
        )
        return effect

    def _try(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Effect:
        try:
            return self._run(name, args, kwargs, torch.device("meta"))
        except (RuntimeError, NotImplementedError):
            # Code that looks at values, such as the routing of experts, needs some.
            return self._run(name, args, kwargs, torch.device("cpu"))

    def _run(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> Effect:
        module = self._hollow[name]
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
        ):
            output = functional_call(module, tensors, args, kwargs, tie_weights=False)
        stored = {key: value for key, value in _attributes(module).items() if value is not before.get(key)}
        effect: Effect = tree_map_only(
            Tensor, lambda tensor: tensor.to("meta"), Effect(output, stored, counter.get_total_flops())
        )
        return effect


@cache
def _intercepted(original: Any) -> Any:
    """One subclass for all instances, so that equal blocks stay equal for the compiler.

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


def _form(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return (tuple(leaf.shape), leaf.dtype)
    return leaf if isinstance(leaf, int | float | str | None) else type(leaf)


def _hollow_copy(module: nn.Module) -> nn.Module:
    """On the meta device, and in evaluation mode, where BatchNorm takes a batch of any size."""
    memo: dict[int, Any] = {}
    for tensor in tensors_of(module).values():
        meta = tensor.detach().to("meta")
        memo[id(tensor)] = (
            nn.Parameter(meta, requires_grad=False) if isinstance(tensor, nn.Parameter) else meta
        )
    return copy.deepcopy(module, memo).eval()
