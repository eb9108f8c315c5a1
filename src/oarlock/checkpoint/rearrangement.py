"""Record how a function rearranges named tensors, as JSON, and repeat it later on one tensor at a time.

A checkpoint thus knows how `save_pretrained` would split its stacked experts, and is exported without the model.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.torch_private import TorchDispatchMode

Expression = str | dict[str, Any]
"""A source's key, `{"of": [expression], "view": [size, stride, offset]}` or `{"of": expressions, "cat": dim}`.

A view is of its operand's values in row-major order.
"""


class NotRearranged(Exception):
    """The function computes new values."""


def record(
    function: Callable[[dict[str, Tensor]], Mapping[str, Tensor]], sources: dict[str, Tensor]
) -> dict[str, Expression]:
    """Call `function` on contiguous meta tensors, and return an expression for each of its results."""
    with _Recorder(sources) as recorder:
        results = function(dict(sources))
    return {key: recorder.expression(each) for key, each in results.items()}


class _Recorder(TorchDispatchMode):
    """Notes what each new storage was filled from. Views need no note, since their strides say it all."""

    def __init__(self, sources: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._storages: dict[torch.UntypedStorage, tuple[Expression, torch.Size]] = {
            each.untyped_storage(): (key, each.shape) for key, each in sources.items()
        }

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        made: Expression | None = None
        if func is torch.ops.aten.clone.default:
            made = self.expression(args[0])
        elif func is torch.ops.aten.cat.default:
            made = {"of": list(map(self.expression, args[0])), "cat": args[1] if len(args) > 1 else 0}
        elif func is torch.ops.aten.stack.default:
            dim = args[1] if len(args) > 1 else 0
            made = {"of": [self.expression(each.unsqueeze(dim)) for each in args[0]], "cat": dim}
        if made and result.is_contiguous():
            self._storages[result.untyped_storage()] = made, result.shape
        return result

    def expression(self, tensor: Tensor) -> Expression:
        if tensor.untyped_storage() not in self._storages:
            raise NotRearranged
        whole, shape = self._storages[tensor.untyped_storage()]
        if tensor.shape == shape and tensor.is_contiguous():
            return whole
        return {"of": [whole], "view": [list(tensor.shape), list(tensor.stride()), tensor.storage_offset()]}


def sources_of(expression: Expression) -> tuple[str, ...]:
    if isinstance(expression, str):
        return (expression,)
    return tuple(dict.fromkeys(key for operand in expression["of"] for key in sources_of(operand)))


def evaluate(expressions: Sequence[Expression], sources: Mapping[str, Tensor]) -> list[Tensor]:
    """Compute expressions over the same few sources. The results are mostly views of those."""
    operands: dict[str, Tensor] = {}
    return [_value(expression, sources, operands) for expression in expressions]


def _value(expression: Expression, sources: Mapping[str, Tensor], operands: dict[str, Tensor]) -> Tensor:
    """`operands` keeps the copies that were made, since each expert is a view of the same one."""
    if isinstance(expression, str):
        return sources[expression]
    if "cat" in expression:
        return torch.cat([_value(each, sources, operands) for each in expression["of"]], expression["cat"])
    if (name := json.dumps(expression["of"])) not in operands:
        operands[name] = _value(expression["of"][0], sources, operands).contiguous()
    size, stride, offset = expression["view"]
    return operands[name].as_strided(size, stride, operands[name].storage_offset() + offset)
