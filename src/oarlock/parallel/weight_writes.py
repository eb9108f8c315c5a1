"""Notice weights that a forward pass changes in place, such as a teacher that follows its student.

A version counter shows most changes, in any step. `.data` has a counter of its own, so the first passes also note each
use of that.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oarlock.torch_private import version, without_torch_function

_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]


class WeightWrites(TorchFunctionMode):
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._weights = dict(weights)
        self._names = {id(each): name for name, each in weights.items()}
        self._versions: dict[str, int] = {}
        self._aliases: list[tuple[str, Tensor]] = []
        self.written: set[str] = set()
        """All that a pass has ever changed."""
        self.remember(weights)

    def add(self, name: str, tensor: Tensor) -> None:
        self.remove(name)
        self._weights[name], self._names[id(tensor)], self._versions[name] = tensor, name, version(tensor)

    def remove(self, name: str) -> None:
        if name in self._weights:
            del self._names[id(self._weights.pop(name))]

    def _chosen(self, names: Iterable[str] | None) -> Iterable[str]:
        return self._weights if names is None else names

    def remember(self, names: Iterable[str] | None = None) -> None:
        """Record the weights' versions, so that `look` reports only later changes."""
        with without_torch_function():
            self._versions |= {name: version(self._weights[name]) for name in self._chosen(names)}

    def look(self, names: Iterable[str] | None = None) -> None:
        """Add to `written` the weights that have changed since `remember`."""
        weights, versions = self._weights, self._versions
        with without_torch_function():
            self.written.update(
                name for name in self._chosen(names) if version(weights[name]) != versions[name]
            )
            self.written.update(name for name, alias in self._aliases if version(alias))

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with self:
                yield
            self.look(())
        finally:
            self._aliases.clear()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs or {})
        result = function(*args, **kwargs or {})
        if args and (name := self._names.get(id(args[0]))):
            if function == _GET_DATA:
                self._aliases.append((name, result))
            elif function == _SET_DATA:
                self.written.add(name)
        return result
