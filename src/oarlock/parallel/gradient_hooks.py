"""Run the user's hooks on parameters once a step, on the whole gradient, as a plain loop over the whole batch does.

During the backward passes a rank has only its micro-batch's term of the gradient, scaled, and perhaps of a slice. So
the hooks are silent then.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import torch_private
from oarlock.errors import BadInput

Table = dict[int, Any]
Tables = tuple[Table, Table]
"""A parameter's hooks from `register_hook`, and from `register_post_accumulate_grad_hook`."""


class OwnHook(partial[Any]):
    """A hook of Oarlock's, which unlike the user's does run during the backward passes."""


class _Silenced:
    """Takes a hook's place in torch's own table, so that the user's handle can still remove it."""

    def __init__(self, hook: Callable[[Tensor], Any]) -> None:
        self.hook = hook

    def __call__(self, _: Tensor) -> None:
        return None


def tables_of(model: nn.Module) -> dict[str, Tables]:
    """Return each parameter's hook tables. Call it before the layout replaces any parameter."""
    tables = {name: torch_private.gradient_hooks(each) for name, each in model.named_parameters()}
    return {name: each for name, each in tables.items() if any(each)}


class GradientHooks:
    def __init__(
        self, parameters: Mapping[str, nn.Parameter], earlier: Mapping[str, Tables], cut: Collection[str]
    ) -> None:
        """`earlier` is from `tables_of`. `cut` names the parameters that no rank holds whole."""
        self._parameters, self._earlier, self._cut = parameters, earlier, cut
        self._newest = -1
        self._tables: dict[str, list[Tables]] = {}
        self.find()

    def find(self) -> None:
        """Find and silence the user's hooks. Call it before each step, since a callback may have registered one."""
        if self._newest == (newest := torch_private.next_hook_id()):
            return
        self._newest, self._tables = newest, {}
        with torch_private.without_torch_function():
            present = {name: torch_private.gradient_hooks(each) for name, each in self._parameters.items()}
        for name, tables in (*self._earlier.items(), *present.items()):
            theirs = [
                (table, key) for table in tables for key in table if not isinstance(table[key], OwnHook)
            ]
            if theirs and name in present:
                self._tables.setdefault(name, []).append(tables)
                for table, key in theirs:
                    table[key] = table[key] if isinstance(table[key], _Silenced) else _Silenced(table[key])
                if name in self._cut and self._hooks(name, 1):
                    raise BadInput(
                        f"{name} has a post-accumulate-grad hook, which needs the parameter whole, and this layout "
                        "shards it; use register_hook, which gets the whole gradient, or dp, zero=1 or pp"
                    )

    def _hooks(self, name: str, kind: int) -> list[Callable[[Tensor], Any]]:
        hooks = {key: hook for tables in self._tables[name] for key, hook in tables[kind].items()}
        return [each.hook for each in hooks.values() if isinstance(each, _Silenced)]

    def __iter__(self) -> Iterator[str]:
        """The parameters that have any, in the order of the backward pass."""
        return (name for name in reversed(list(self._parameters)) if name in self._tables)

    def __bool__(self) -> bool:
        return bool(self._tables)

    @torch.no_grad()
    def run(self, name: str, gradient: Tensor) -> Tensor:
        for hook in self._hooks(name, 0):
            gradient = changed if (changed := hook(gradient)) is not None else gradient
        if not (hooks := self._hooks(name, 1)):
            return gradient
        parameter = self._parameters[name]
        parameter.grad = gradient
        for hook in hooks:
            hook(parameter)
        left, parameter.grad = parameter.grad, None
        return torch.zeros_like(gradient) if left is None else left

    def remove(self) -> None:
        for table in (table for each in self._tables.values() for tables in each for table in tables):
            table.update({key: each.hook for key, each in table.items() if isinstance(each, _Silenced)})
