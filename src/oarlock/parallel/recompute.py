"""Activation checkpointing: blocks keep their inputs, and run again in the backward pass.

Selective recomputation also keeps the results of matrix products, so that only cheap operations run again. torch's
own version is not used: it fails where such a result is changed in place, and by skipping attention with dropout it
gives later dropout other masks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from oarlock import torch_private
from oarlock.errors import BadInput
from oarlock.parallel.wrapping import Forward, wrap_forward

_PRODUCTS = frozenset(["mm", "addmm", "_grouped_mm", "convolution"])


def apply(model: nn.Module, names: Sequence[str], selective: bool, is_compiled: Callable[[], bool]) -> None:
    """Make the named modules recompute. A compiled block recomputes selectively through the compiler instead."""
    if not names:
        raise BadInput("recomputation finds no blocks in this model; name them in splits()")

    def wrap(forward: Forward) -> Forward:
        options: dict[str, Any] = {"context_fn": _Selection().contexts} if selective else {}
        rewind = _Rewind()

        def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled() or (selective and is_compiled()):
                return forward(module, *args, **kwargs)
            # checkpoint() saves the RNG state of each GPU that it finds among the positional arguments.
            call = rewind.around(module, lambda a, k: forward(module, *a, **k))
            return checkpoint(call, args, kwargs, use_reentrant=False, **options)

        return run

    for name in names:
        wrap_forward(model.get_submodule(name), wrap)


_Slot = tuple[nn.Module, str]


def _state_of(block: nn.Module) -> list[_Slot]:
    """Return a block's plain numbers and tensors, except a norm's statistics, which training does not read."""
    return [
        (module, name)
        for module in block.modules()
        if not isinstance(module, torch_private.NormWithStatistics)
        for name, value in (*vars(module).items(), *module.named_buffers(recurse=False))
        if type(value) in (bool, int, float, NoneType) or (type(value) is Tensor and not value.requires_grad)
    ]


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) and not value.requires_grad else value


def _has_changed(slot: _Slot, old: Any) -> bool:
    now = getattr(*slot)
    return (
        not (isinstance(now, Tensor) and torch.equal(old, now)) if isinstance(old, Tensor) else now is not old
    )


class _Rewind:
    """Gives a block that runs again the state that it first had. Spectral norm changes that, as does a counter."""

    def __init__(self) -> None:
        self._changing: list[_Slot] | None = None

    def around(self, block: nn.Module, call: Callable[..., Any]) -> Callable[..., Any]:
        if self._changing == []:
            return call
        before = {slot: _copy(getattr(*slot)) for slot in self._changing or _state_of(block)}

        def run(*arguments: Any) -> Any:
            if not torch_private.in_backward():
                result = call(*arguments)
                if self._changing is None:
                    self._changing = [slot for slot, old in before.items() if _has_changed(slot, old)]
                    for slot in before.keys() - self._changing:
                        del before[slot]
                return result
            present = {slot: getattr(*slot) for slot in before}
            for slot, old in before.items():
                setattr(*slot, _copy(old))
            try:
                return call(*arguments)
            finally:
                for slot, value in present.items():
                    setattr(*slot, value)

        return run


def _signature(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return what identifies an operation whose result is worth keeping, or else None.

    Products outside autograd are not kept: a block may make one only once, for a cache, and later results would
    shift.
    """
    name = operation.overloadpacket.__name__
    if not (name in _PRODUCTS or name.startswith("_scaled_dot_product")) or not torch.is_grad_enabled():
        return None
    operands = [each for each in args if isinstance(each, Tensor)]
    if torch_private.draws(operation, args, kwargs) or not any(each.requires_grad for each in operands):
        return None
    return operation, [each.shape for each in operands]


def _first(result: Any) -> Any:
    return result if isinstance(result, Tensor) else result[0]


@dataclass
class _Kept:
    signature: Any
    result: Any
    """None once it has been changed in place."""


class _Keep(torch_private.TorchDispatchMode):
    def __init__(self, kept: list[_Kept], overwritten: set[int], is_first: bool) -> None:
        """Collectives and custom kernels write unseen. The first pass finds where, and adds to `overwritten`."""
        super().__init__()
        self._kept, self._overwritten, self._is_first = kept, overwritten, is_first
        self._places, self._copies = dict[int, int](), dict[int, Tensor]()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs := kwargs or {}))
        if signature := _signature(operation, args, kwargs):
            place = self._places[torch_private.storage_id(_first(result))] = len(self._kept)
            self._kept.append(_Kept(signature, torch_private.tree_map_only(Tensor, Tensor.detach, result)))
            if self._is_first:
                self._copies[place] = _first(result).clone()
        for changed in torch_private.changed_in_place(operation, args, kwargs):
            if (written := self._places.pop(torch_private.storage_id(changed), None)) is not None:
                self._kept[written].result = None
        return result

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        for place, each in enumerate(self._kept):
            if self._is_first and not (
                each.result is None or torch.equal(_first(each.result), self._copies[place])
            ):
                self._overwritten.add(place)
            if place in self._overwritten:
                each.result = None
        self._copies.clear()


class _Reuse(torch_private.TorchDispatchMode):
    """Hands out each result once, so that it is freed. A second backward pass recomputes all."""

    def __init__(self, kept: list[_Kept]) -> None:
        super().__init__()
        self._kept = kept

    def __exit__(self, *details: Any) -> None:
        self._kept.clear()
        super().__exit__(*details)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._kept and (signature := _signature(operation, args, kwargs or {})):
            if (kept := self._kept.pop(0)).signature != signature:
                self._kept.clear()
            elif kept.result is not None:
                return kept.result
        return operation(*args, **kwargs or {})


class _Selection:
    """The state of one block's selective recomputation."""

    def __init__(self) -> None:
        self._overwritten, self._has_run = set[int](), False

    def contexts(self) -> tuple[_Keep, _Reuse]:
        kept, is_first, self._has_run = list[_Kept](), not self._has_run, True
        return _Keep(kept, self._overwritten, is_first), _Reuse(kept)


def move_outside_of_forward(model: nn.Module, blocks: Sequence[str]) -> None:
    """Move Hugging Face layers' own checkpointing outside the compiled `forward`, where it would stop compilation."""

    def wrap(forward: Forward) -> Forward:
        def run(module: Any, *args: Any, **kwargs: Any) -> Any:
            if not (module.training and torch.is_grad_enabled()):
                return forward(module, *args, **kwargs)
            return module._gradient_checkpointing_func(partial(forward, module, **kwargs), *args)

        return run

    for layer in map(model.get_submodule, blocks):
        if vars(layer).get("gradient_checkpointing") and "_gradient_checkpointing_func" in vars(layer):
            vars(layer)["gradient_checkpointing"] = False
            wrap_forward(layer, wrap)
