"""Tell from a block's operations whether it is sure to work on a part of each sequence.

`cp` checks a model on real values, at its first step, and sequence parallelism takes the user's word. The planner can
do neither, so it offers them only for blocks that are made of operations known to treat each position by itself.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_ELEMENT_WISE = frozenset(
    "_to_copy clone detach alias expand unsqueeze squeeze copy_ bernoulli_ native_dropout masked_fill masked_fill_ "  # noqa: SIM905
    "empty_like zeros_like ones_like full_like floor_divide add_ sub_ mul_ div_ relu_".split()
)
_VIEWS = frozenset(["view", "_unsafe_view"])
_NORMS = frozenset(["native_layer_norm", "_fused_rms_norm"])
_ALONG_A_DIMENSION = {
    **dict.fromkeys(["mean", "sum", "var", "var_mean", "std", "amax", "max", "logsumexp"], 1),
    **dict.fromkeys(["_softmax", "_safe_softmax", "_log_softmax", "gather", "scatter", "scatter_"], 1),
    **dict.fromkeys(["slice", "select", "unbind", "cat", "stack"], 1),
    **dict.fromkeys(["split", "split_with_sizes", "topk", "linalg_vector_norm"], 2),
}
"""The place of the argument that names it."""


def is_position_wise(operation: Any, args: Any, outputs: Sequence[Tensor], hidden: torch.Size) -> bool:
    """Whether an operation treats each position by itself. `hidden` is the shape of the block's input."""
    name, lengths = operation.overloadpacket.__name__, (hidden[-2], hidden[:-1].numel())
    if name in _ELEMENT_WISE or torch.Tag.pointwise in operation.tags or "scaled_dot_product" in name:
        return True
    if name in _VIEWS:
        return args[0].shape[-1:] == outputs[0].shape[-1:] or _keeps_positions(args[0], outputs[0], hidden)
    if name in ("mm", "addmm"):
        return bool(args[name == "addmm"].shape[0] == lengths[1])
    if name in _NORMS:
        return len(args[1]) == 1
    if name == "transpose":
        return all(dim % args[0].ndim != args[0].ndim - 1 for dim in args[1:3])
    if name == "permute":
        return bool(args[1][-1] % args[0].ndim == args[0].ndim - 1)
    if name not in _ALONG_A_DIMENSION or (
        len(args) <= (place := _ALONG_A_DIMENSION[name]) and name != "topk"
    ):
        return name == "unbind" and len(args[0]) not in lengths
    dims = args[place] if len(args) > place else -1
    shape = outputs[0].shape if name in ("cat", "stack") else args[0].shape
    if name == "slice" and outputs[0].shape == shape:
        return True
    if name == "cat":
        shape = max((each.shape for each in args[0]), key=len)
    named = [dim % len(shape) for dim in ([dims] if isinstance(dims, int) else dims or range(len(shape)))]
    return all(dim == len(shape) - 1 or not _may_be_positions(shape, dim, lengths) for dim in named)


def _may_be_positions(shape: torch.Size, dim: int, lengths: Sequence[int]) -> bool:
    return shape[dim] in lengths or not any(size in lengths for size in shape[:-1])


def _keeps_positions(before: Tensor, after: Tensor, hidden: torch.Size) -> bool:
    """Whether a view leaves the positions in place, as splitting or joining attention heads does."""
    return all(
        each.shape[:2] == hidden[:2] or each.shape[0] == hidden[:-1].numel() for each in (before, after)
    )
