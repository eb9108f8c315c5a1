"""Activation checkpointing: blocks keep their inputs, and run again in the backward pass.

Selective recomputation also keeps the results of matrix products, so that only cheap operations run again. torch's
own version is not used: it fails where such a result is changed in place, and by skipping attention with dropout it
gives later dropout other masks.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from oarlock import torch_private
from oarlock.errors import BadInput
from oarlock.parallel.wrapping import Forward, wrap_forward

_PRODUCTS = frozenset(["mm", "addmm", "_grouped_mm", "convolution"])


def apply(model: nn.Module, names: Sequence[str], selective: bool, is_compiled: Callable[[], bool]) -> None:
    """A compiled block needs no wrapper to recompute selectively, since the compiler does that."""
    if not names:
        raise BadInput("recomputation finds no blocks in this model; name them in splits()")
    options: dict[str, Any] = {"context_fn": _selective_contexts} if selective else {}

    def wrap(forward: Forward) -> Forward:
        def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled() or (selective and is_compiled()):
                return forward(module, *args, **kwargs)
            # checkpoint() saves the RNG state of each GPU that it finds among the positional arguments.
            return checkpoint(
                lambda a, k: forward(module, *a, **k), args, kwargs, use_reentrant=False, **options
            )

        return run

    for name in names:
        wrap_forward(model.get_submodule(name), wrap)


def _is_kept(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    name = operation.overloadpacket.__name__
    is_product = name in _PRODUCTS or name.startswith("_scaled_dot_product")
    return is_product and not torch_private.draws(operation, args, kwargs)


def _detached(result: Any) -> Any:
    return torch_private.tree_map_only(Tensor, Tensor.detach, result)


class _Keep(torch_private.TorchDispatchMode):
    def __init__(self, results: list[Any]) -> None:
        super().__init__()
        self._results, self._places = results, dict[int, int]()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs := kwargs or {}))
        if _is_kept(operation, args, kwargs):
            first = result if isinstance(result, Tensor) else result[0]
            self._places[torch_private.storage_id(first)] = len(self._results)
            self._results.append(_detached(result))
        for changed in torch_private.changed_in_place(operation, args, kwargs):
            if (place := self._places.pop(torch_private.storage_id(changed), None)) is not None:
                self._results[place] = None
        return result


class _Reuse(torch_private.TorchDispatchMode):
    """Hands out each result once, so that it is freed. A second backward pass recomputes all."""

    def __init__(self, results: list[Any]) -> None:
        super().__init__()
        self._results = results

    def __exit__(self, *details: Any) -> None:
        self._results.clear()
        super().__exit__(*details)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kept = self._results.pop(0) if self._results and _is_kept(operation, args, kwargs or {}) else None
        return operation(*args, **kwargs or {}) if kept is None else kept


def _selective_contexts() -> tuple[_Keep, _Reuse]:
    results: list[Any] = []
    return _Keep(results), _Reuse(results)


def move_outside_of_forward(model: nn.Module, blocks: Sequence[str]) -> None:
    """For Hugging Face layers that checkpoint themselves: inside `forward`, that would keep it from compiling."""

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
