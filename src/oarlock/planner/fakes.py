"""Run a model on fake tensors, which have shapes and no memory, while its ids, masks and routing keep their values.

Under torch's fake mode alone nothing has a value, so transformers builds masks that a real batch would not need, and
a mixture cannot route. Here all that comes from the weights is fake, and what comes from the batch alone is real.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock.torch_private import (
    TorchDispatchMode,
    changed_in_place,
    fake_tensors,
    tree_flatten,
    tree_map_only,
)

_MOST_REAL_FLOATS, _MOST_REAL_INTEGERS = 2**21, 2**25


def tensors_in(value: Any) -> list[Tensor]:
    """List the tensors in a nested value. It runs for every operation, so it avoids pytree where it can."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [
            tensor
            for each in value
            if not isinstance(each, int | float | None)
            for tensor in tensors_in(each)
        ]
    if type(value) is dict:
        return tensors_in(list(value.values()))
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, Tensor)]


def is_fake(tensor: Tensor) -> bool:
    return hasattr(tensor, "fake_mode")


class FakeWeights(TorchDispatchMode):
    """New floating-point tensors are fake, and so is whatever is computed from a fake tensor, or is large."""

    def __init__(self) -> None:
        super().__init__()
        self._fake_mode = fake_tensors()

    @contextmanager
    def building(self) -> Iterator[None]:
        """In place of this mode, while a model is built: all tensors are fake."""
        with self._fake_mode, _NothingOutOfRange():
            yield

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        if operation is torch.ops.prim.device.default:
            return operation(*args)
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        inputs = tensors_in((args, kwargs))
        if not any(map(is_fake, inputs)) and self._stays_real(operation, inputs, args, kwargs):
            return operation(*args, **kwargs)
        if name == "index":
            args = args[0], [part for each in args[1] for part in _as_places(each)]
        output = self._faked(_grouped_mm if name == "_grouped_mm" else operation, inputs, args, kwargs)
        if name == "topk":
            return output[0], _dealt_evenly(output[1], args[0].shape, *args[2:3])
        # A real tensor cannot take fake values, and keeps its own.
        changed = changed_in_place(operation, args, kwargs)
        return changed[0] if isinstance(output, Tensor) and changed else output

    def _faked(self, function: Any, inputs: list[Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
        def fake(tensor: Tensor) -> Tensor:
            if is_fake(tensor) or tensor.layout != torch.strided:
                return tensor
            return torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            )

        with self._fake_mode:
            # torch would convert them too, but much more slowly.
            if not all(map(is_fake, inputs)):
                args, kwargs = tree_map_only(Tensor, fake, (args, kwargs))
            return function(*args, **kwargs)

    def _stays_real(self, operation: Any, inputs: list[Tensor], args: Any, kwargs: dict[str, Any]) -> bool:
        if operation.namespace != "aten" or operation.is_view or changed_in_place(operation, args, kwargs):
            return True
        device = kwargs.get("device") or (inputs[0].device if inputs else None)
        if device == torch.device("meta") or _needs_values(operation):
            return True
        outputs = tensors_in(self._faked(operation, inputs, args, kwargs))
        # torch.zeros() and new_empty() make what fake values will be written into.
        most_floats = _MOST_REAL_FLOATS if any(not each.is_meta for each in inputs) else -1
        if operation.overloadpacket.__name__.startswith("new_"):
            most_floats = -1
        return all(
            each.numel() <= (most_floats if each.is_floating_point() else _MOST_REAL_INTEGERS)
            for each in outputs
        )


class _NothingOutOfRange(TorchDispatchMode):
    """Reads fake booleans as False, so that a truncated normal's rejection loop ends."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_read = operation.overloadpacket.__name__ == "_local_scalar_dense"
        if is_read and args[0].dtype == torch.bool and is_fake(args[0]) and args[0].constant is None:
            return False
        return operation(*args, **kwargs or {})


@functools.cache
def _needs_values(operation: Any) -> bool:
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))


def _as_places(index: Tensor | None) -> Any:
    """Turn a real boolean mask into indices, so that the fake result has a known size."""
    is_mask = index is not None and index.dtype == torch.bool and not is_fake(index)
    return index.nonzero().unbind(1) if index is not None and is_mask else [index]


def _dealt_evenly(like: Tensor, scores: torch.Size, dim: int = -1) -> Tensor:
    """Make up a router's choices: each expert in turn, so that all get as many tokens."""
    turns = torch.arange(like.numel()) % max(1, scores[dim])
    return turns.view(like.movedim(dim, -1).shape).movedim(-1, dim).contiguous()


def _grouped_mm(
    left: Tensor, right: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """Give the output shape of `grouped_mm`, whose own fake kernel takes only bfloat16."""
    groups = {(2, 2): (len(offs),) if offs is not None else (), (3, 3): left.shape[:1]}
    shape = (*groups.get((left.ndim, right.ndim), ()), left.shape[-2], right.shape[-1])
    return left.new_empty(shape, dtype=out_dtype or left.dtype)
