"""Let a forward pass begin while zero=1's all-gather is still under way.

Each top-level module waits for its own weights. Any other use of one (a tied weight, a penalty in the loss, a callback)
waits too, because a parameter has another class until it has arrived.
"""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import nn

from oarlock import torch_private
from oarlock.comm.group import Wait

_NEEDS_NO_VALUES = frozenset(["grad", "requires_grad", "shape", "dtype", "device", "is_sparse"])


class _Arriving(nn.Parameter):
    waits: ClassVar[dict[int, Wait]] = {}

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attribute = getattr(getattr(function, "__self__", None), "__name__", None)
        if attribute in _NEEDS_NO_VALUES:
            with torch_private.without_subclasses():
                return function(*args, **kwargs or {})
        _wait_for(torch_private.tree_flatten((args, kwargs))[0])
        return function(*args, **kwargs or {})

    def __deepcopy__(self, memo: Any) -> Any:
        _wait_for([self])
        return self.__deepcopy__(memo)


def _wait_for(parameters: Iterable[Any]) -> None:
    for each in parameters:
        if type(each) is _Arriving:
            _Arriving.waits[id(each)]()


class Arrivals:
    def __init__(self, model: nn.Module, top_level: Sequence[str], in_one_graph: bool) -> None:
        """Add the hooks that wait for weights. A model `in_one_graph` waits at its start, since a graph cannot."""
        self._pending: list[Wait] = []
        inside = {each for name in top_level for each in model.get_submodule(name).parameters()}
        rest = [each for each in model.parameters() if in_one_graph or each not in inside]
        _wait_before(model, rest)
        for module in map(model.get_submodule, top_level):
            _wait_before(module, list(module.parameters()))

    def expect(self, parameters: Sequence[nn.Parameter], wait: Wait) -> None:
        """Mark parameters whose all-gather is running, so that their first use calls `wait`."""
        if any(type(each) is not nn.Parameter for each in parameters):
            wait()
            return

        @cache
        def arrive() -> None:
            wait()
            for each in parameters:
                each.__class__ = nn.Parameter
                del _Arriving.waits[id(each)]

        self._pending.append(arrive)
        for each in parameters:
            each.__class__, _Arriving.waits[id(each)] = _Arriving, arrive

    def wait_for_all(self) -> None:
        while self._pending:
            self._pending.pop(0)()


def _wait_before(module: nn.Module, parameters: list[nn.Parameter]) -> None:
    module.register_forward_pre_hook(partial(_hook, parameters), prepend=True)


def _hook(parameters: list[nn.Parameter], *_: Any) -> None:
    if not torch.compiler.is_compiling():
        _wait_for(parameters)
