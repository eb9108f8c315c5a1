"""Handle reads of expert weights outside their modules, where a rank has only its own experts.

The task's loss and metrics, as for a penalty on all weights, are given the whole tensors. Any other use is refused.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from oarlock.comm import traceable
from oarlock.comm.group import Group
from oarlock.errors import BadInput
from oarlock.parallel.expert.modules import find_experts
from oarlock.parallel.fsdp import FSDP
from oarlock.torch_private import tree_flatten, tree_map_only

_PROPERTIES_OF_VALUES = ("shape", "data", "T", "mT")
_METHODS_OF_KIND = ("__hash__", "__set__", "dim", "element_size", "register_hook", "requires_grad_")


def _needs_values(function: Any) -> bool:
    if (name := getattr(function, "__name__", "")) == "__get__":
        return getattr(function.__self__, "__name__", "") in _PROPERTIES_OF_VALUES
    return not (name in _METHODS_OF_KIND or name.startswith("is_"))


class ExpertReads(TorchFunctionMode):
    def __init__(self, model: nn.Module, regions: Mapping[str, Any], fsdp: FSDP | None, group: Group) -> None:
        """`regions` has this rank's `Region` of each of the experts' weights."""
        super().__init__()
        self._modules = [model.get_submodule(path) for path in find_experts(model)]
        self._regions, self._group = regions, group
        self._names: Any = WeakIdKeyDictionary()
        self._wholes: Any = None
        """The whole weights that the running loss has read."""
        self._inside_experts = 0
        self.was_needed = False
        for tensors in (dict(model.named_parameters()), *((fsdp.gathered, fsdp.originals) if fsdp else ())):
            for name in regions.keys() & tensors.keys():
                self._names[tensors[name]] = name

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Refuse reads of the experts' weights outside their modules, during an eager pass."""

        def enter(*_: Any) -> None:
            self._inside_experts += 1

        def leave(*_: Any) -> None:
            self._inside_experts -= 1

        with ExitStack() as hooks, self:
            for module in self._modules:
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield

    def in_loss(self, function: Callable[..., Any], is_compiled: Callable[[], bool]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            if is_compiled():
                return function(*args)
            self._wholes = WeakIdKeyDictionary()
            try:
                with self.refusing():
                    return function(*args)
            finally:
                self._wholes = None

        return run

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._inside_experts or torch.compiler.is_compiling() or not _needs_values(function):
            return function(*args, **kwargs)
        is_cast = getattr(function, "__name__", "") in ("to", "type_as")
        leaves = args[:1] if is_cast else tree_flatten((args, kwargs))[0]
        names = [self._names[each] for each in leaves if isinstance(each, Tensor) and each in self._names]
        if not names:
            return function(*args, **kwargs)
        if self._wholes is not None and not is_cast:
            # In a first pass this mode is on the stack twice.
            self._inside_experts += 1
            try:
                args, kwargs = tree_map_only(Tensor, self._whole, (args, kwargs))
            finally:
                self._inside_experts -= 1
            return function(*args, **kwargs)
        result = function(*args, **kwargs)
        if is_cast:
            self._names[result] = names[0]
        elif any(isinstance(each, Tensor) and each.grad_fn for each in tree_flatten(result)[0]):
            raise BadInput(
                f"the model reads {names[0]} outside its own module, and under ep a rank has only some of its "
                "experts; read it in the task's loss, or use --layout zero=3"
            )
        return result

    def _whole(self, tensor: Tensor) -> Tensor:
        if (name := self._names.get(tensor)) is None:
            return tensor
        if tensor not in self._wholes:
            region, self.was_needed = self._regions[name], True
            ((start, stop),) = region.spans[0]
            padding = (0, 0) * (len(region.shape) - 1) + (start, region.shape[0] - stop)
            with torch.enable_grad():
                self._wholes[tensor] = traceable.all_reduce(nn.functional.pad(tensor, padding), self._group)
        whole: Tensor = self._wholes[tensor]
        return whole
