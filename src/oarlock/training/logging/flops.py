"""Count the model's FLOPs, for MFU, from the torch calls of its first micro-batch.

As in the PaLM paper, only products count: once forward, and once for each operand that needs a gradient. Recomputation
does not count, and causal attention counts in full. torch's FlopCounterMode is not used because under a dispatch mode
some operations take other kernels, so that a run's first micro-batch would round differently.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oarlock import torch_private
from oarlock.data.batch import MicroBatch
from oarlock.parallel.logits.head import Head

_MATMULS = {
    "matmul": 0,
    "__matmul__": 0,
    "mm": 0,
    "bmm": 0,
    "addmm": 1,
    "baddbmm": 1,
    "grouped_mm": 0,
    "_grouped_mm": 0,
}
"""Each with the place of its first factor."""


_KEYWORDS = ("input", "weight", "other", "mat1", "mat2", "batch1", "batch2", "mat_a", "mat_b", "query", "key")
"""The names of those factors, in their order."""


def token_ids(data: Any) -> Tensor | None:
    """A micro-batch's `input_ids`, or its first tensor if that looks like them."""
    if isinstance(data, Mapping):
        data = data.get("input_ids", list(data.values()))
    first = next((each for each in torch_private.tree_flatten(data)[0] if isinstance(each, Tensor)), None)
    return (
        first if first is not None and first.ndim == 2 and first.dtype in (torch.int64, torch.int32) else None
    )


def _sizes(micro: MicroBatch) -> tuple[float, float]:
    """What the layers' work is proportional to, and what attention's is."""
    if (ids := token_ids(micro.data)) is None:
        return micro.samples, micro.samples
    return ids.numel(), ids.numel() * ids.shape[1]


class FlopCounter(TorchFunctionMode):
    def __init__(self, head: Head | None) -> None:
        super().__init__()
        self._head, self._of_layers, self._of_attention, self._sizes = head, 0.0, 0.0, (1.0, 1.0)
        self.convolves = False

    @contextmanager
    def counting(self, micro: MicroBatch) -> Iterator[None]:
        """Around each stage's forward pass of one micro-batch."""
        before = self._head.shared.flops if self._head else 0
        with self:
            yield
        self._of_layers += self._head.shared.flops - before if self._head else 0
        # A dummy micro-batch of images does not say how many it has, and is mostly of two.
        self._sizes = _sizes(micro) if micro.samples or token_ids(micro.data) is not None else (2, 2)

    def of(self, micro: MicroBatch) -> float:
        """This rank's FLOPs for a micro-batch."""
        (linear, square), (first_linear, first_square) = _sizes(micro), self._sizes
        return self._of_layers * linear / max(1, first_linear) + self._of_attention * square / max(
            1, first_square
        )

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        operands = [*args, *(kwargs[name] for name in _KEYWORDS if name in kwargs)]
        first = result[0] if isinstance(result, tuple) and result else result
        if type(first) is Tensor and not (
            torch.compiler.is_compiling() or (self._head and self._head.is_checking)
        ):
            self._count(getattr(function, "__name__", ""), operands, first)
        return result

    def _count(self, name: str, operands: list[Any], result: Tensor) -> None:
        if name in _MATMULS:
            left, right = operands[_MATMULS[name] :][:2]
            self._of_layers += _product(result.numel() * left.shape[-1], left, right)
        elif name in ("linear", "conv1d", "conv2d", "conv3d"):
            values, weight = operands[:2]
            self._of_layers += _product(result.numel() * weight.shape[1:].numel(), values, weight)
            self.convolves |= name != "linear" and not result.is_meta
        elif name.startswith("conv_transpose"):
            values, weight = operands[:2]
            self._of_layers += _product(values.numel() * weight.shape[1:].numel(), values, weight)
        elif name == "scaled_dot_product_attention":
            query, key = operands[:2]
            self._of_attention += _product((query.numel() + result.numel()) * key.shape[-2], result, result)
        elif name == "multi_head_attention_forward":
            query, key, width = operands[0], operands[1], result.shape[-1]
            self._of_layers += _product(2 * (query.numel() + key.numel()) * width, query, result)
            self._of_attention += _product(2 * query.numel() * len(key), result, result)
        elif name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            weights = next(each for each in operands[2:] if isinstance(each, list) and each[0].ndim == 2)
            size = sum(each.numel() for each in weights if each.ndim == 2)
            self._of_layers += _product(result.shape[:-1].numel() * size, result, weights[0])


def _product(multiplications: float, left: Tensor, right: Tensor) -> float:
    """The FLOPs of a product, forward and backward. Other pipeline stages run on the meta device, and count 0."""
    return 0 if left.is_meta else 2 * multiplications * (1 + left.requires_grad + right.requires_grad)
