"""Change what a module does without changing its class or its state-dict keys, and take the changes back."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from oarlock import torch_private

Forward = Callable[..., Any]
"""An unbound `forward`: it takes the module first."""


def wrap_forward(module: nn.Module, wrap: Callable[[Forward], Forward]) -> None:
    """Replace one module's `forward` by `wrap(forward)`.

    The wrapper is a bound method of the instance, so `copy.deepcopy` binds it to the copy. A subclass for each
    instance would make every block look new to the compiler.
    """
    bound: Any = module.forward
    is_method = isinstance(bound, MethodType) and bound.__self__ is module
    forward = original = bound.__func__ if is_method else lambda _, *args, **kwargs: bound(*args, **kwargs)
    if "forward" not in vars(module):
        forward = _class_forward
    # transformers reads the signature, which `__wrapped__` keeps.
    module.forward = MethodType(functools.update_wrapper(wrap(forward), original, updated=()), module)


def _class_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call the class's current `forward`. FSDP changes the class later, and transformers gives that its own."""
    return type(module).forward(module, *args, **kwargs)


class Replacing(TorchFunctionMode):
    """Replaces one torch function only, so a layer's subclass keeps whatever else its forward does."""

    def __init__(self, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        super().__init__()
        self._original, self._replacement = original, replacement

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._replacement if function is self._original else function)(*args, **kwargs or {})


class ModuleChanges:
    """The classes, attributes and hooks that a layout has changed on a model's modules.

    Make it before the first change and call `record` after the last. `undo` leaves alone whatever the user does later.
    """

    def __init__(self, model: nn.Module) -> None:
        self._before = {
            module: (type(module), dict(vars(module)), set(torch_private.hook_ids(module)))
            for module in model.modules()
        }
        self._undo = ExitStack()

    def on_undo(self, function: Callable[..., object], *args: Any) -> None:
        """Register the undoing of a change that lies outside the modules."""
        self._undo.callback(function, *args)

    def record(self) -> None:
        for module, (kind, attributes, hooks) in self._before.items():
            now = vars(module)
            if type(module) is not kind:
                self._undo.callback(setattr, module, "__class__", kind)
            for name in now.keys() - attributes.keys():
                self._undo.callback(now.pop, name, None)
            if replaced := {name: old for name, old in attributes.items() if now.get(name) is not old}:
                self._undo.callback(now.update, replaced)
            if added := set(torch_private.hook_ids(module)) - hooks:
                self._undo.callback(torch_private.remove_hooks, module, added)
        self._before = {}

    def undo(self) -> None:
        self._undo.close()
