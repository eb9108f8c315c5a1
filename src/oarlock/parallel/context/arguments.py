"""Find which of a block's arguments have a value for each position, and cut those."""

import re
from typing import Any

from torch import Tensor

from oarlock import torch_private
from oarlock.errors import BadInput
from oarlock.parallel.context.sequence import ADVICE, Parts, gathered

_STAYS_WHOLE = re.compile("mask|bias|alibi|encoder_|memory|context|cu_seq")
"""Arguments that only attention reads."""
_OF_POSITIONS = re.compile("pos|rope|rot|freq|cos|sin")


class Arguments:
    """Splits one block's arguments along the sequence."""

    def __init__(self, block: str) -> None:
        self._block = block
        self._dims: dict[tuple[str, int], int | None] = {}
        """Each tensor's sequence dimension, or None, by argument name and index among its leaves."""

    def part_of(self, name: str, value: Any, hidden: Tensor, parts: Parts) -> Any:
        """Return this rank's part of one argument, such as the hidden states or the rotary cosines and sines."""
        if value is hidden:
            return parts.mine(hidden, -2)
        leaves, structure = torch_private.tree_flatten(value)
        length, mine = hidden.shape[-2], list(leaves)
        for place, tensor in enumerate(leaves):
            if not isinstance(tensor, Tensor):
                continue
            # The first call decides, and is checked. Later, another dimension may have that length by chance.
            if (dim := self._dims.setdefault((name, place), _dim_of_positions(name, tensor, hidden))) is None:
                mine[place] = gathered(tensor)
            elif tensor.shape[dim] == length:
                mine[place] = parts.mine(tensor, dim)
            else:
                raise BadInput(
                    f"the argument {name} of {self._block} had a value for each position, and now has the shape "
                    f"{list(tensor.shape)} for {length} positions; if only attention reads it, put 'memory' in its "
                    f"name; else cut it to the sequence's length, or {ADVICE}"
                )
        is_same = all(ours is theirs for ours, theirs in zip(mine, leaves, strict=True))
        return value if is_same else torch_private.tree_unflatten(mine, structure)


def _dim_of_positions(name: str, tensor: Tensor, hidden: Tensor) -> int | None:
    """Return a tensor's sequence dimension, or None if it stays whole.

    It knows [batch, length, ...], [batch, heads, length, features], [length, features] and ids of [batch, length].
    """
    if _STAYS_WHOLE.search(name) or not tensor.ndim:
        return None
    has_features = tensor.is_floating_point() or tensor.is_complex()
    if tensor.ndim < 2 or not has_features:
        dims = [tensor.ndim - 1]
    elif tensor.ndim == 2:
        dims = [1, 0] if tensor.shape == hidden.shape[:-1] else [0]
    else:
        dims = [1, tensor.ndim - 2, 0]
    if hidden.ndim > 2 and len(tensor) == len(hidden) and not _OF_POSITIONS.search(name):
        # A sample's condition, as in a diffusion transformer, whose batch or width may equal its length.
        is_vector = has_features and tensor.shape[1:] == hidden.shape[-1:]
        dims = [dim for dim in dims if dim and not is_vector]
    return next((dim for dim in dims if tensor.shape[dim] == hidden.shape[-2]), None)
