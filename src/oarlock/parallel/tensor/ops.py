"""The collectives of tensor parallelism, as autograd functions.

A replicated tensor is the same on all ranks of the group, and so is its gradient. A partial one is a term of a sum.
Each backward pass is another of these functions, so that a gradient penalty can differentiate it.
"""

from typing import Any

import torch
from torch import Tensor

from oarlock.comm.api.functional import even_shares
from oarlock.comm.group import Group


def lengths_of(length: int, group: Group) -> list[int]:
    """Return each rank's share of a dimension of this length, which need not divide evenly."""
    return even_shares(length, range(group.size), group.size)


def summed(partial: Tensor, group: Group) -> Tensor:
    """All-reduce a copy of `partial`."""
    group.all_reduce(total := partial.clone(memory_format=torch.contiguous_format))
    return total


def _joined(mine: Tensor, dim: int, lengths: list[int], group: Group) -> Tensor:
    shape = list(mine.shape)
    parts = [mine.new_empty([*shape[:dim], length, *shape[dim + 1 :]]) for length in lengths]
    parts[group.rank].copy_(mine)
    group.all_gather(parts)
    return torch.cat(parts, dim)


def _summed_part(partial: Tensor, dim: int, lengths: list[int], group: Group) -> Tensor:
    parts = [part.clone(memory_format=torch.contiguous_format) for part in partial.split(lengths, dim)]
    group.reduce_scatter(parts)
    mine: Tensor = parts[group.rank]
    return mine


class Spread(torch.autograd.Function):
    """Identity forward, all-reduce backward (Megatron's f): a replicated tensor enters a split layer."""

    @staticmethod
    def forward(context: Any, replicated: Tensor, group: Group) -> Tensor:
        context.group = group
        return replicated.view_as(replicated)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return Sum.apply(gradient, context.group), None


class Sum(torch.autograd.Function):
    """All-reduce forward, identity backward (Megatron's g): partial results become a replicated one."""

    @staticmethod
    def forward(context: Any, partial: Tensor, group: Group) -> Tensor:
        context.group = group
        return summed(partial, group)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return (Spread.apply(gradient, context.group) if gradient.requires_grad else gradient), None


class Split(torch.autograd.Function):
    """Slice a replicated tensor or, with `add`, reduce-scatter partial ones. Backward is an all-gather."""

    @staticmethod
    def forward(
        context: Any, tensor: Tensor, dim: int, group: Group, add: bool, lengths: list[int] | None = None
    ) -> Tensor:
        context.place, context.add = (
            (dim, lengths := lengths or lengths_of(tensor.shape[dim], group), group),
            add,
        )
        return (
            _summed_part(tensor, dim, lengths, group)
            if add
            else tensor.split(lengths, dim)[group.rank].clone()
        )

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return Join.apply(gradient, *context.place)[context.add], None, None, None, None


class Join(torch.autograd.Function):
    """All-gather slices, and return the result twice: as it is, and as `Spread` would give it.

    The second one's backward is a reduce-scatter, half the traffic of the all-reduce in `Spread`.
    """

    @staticmethod
    def forward(
        context: Any, mine: Tensor, dim: int, lengths: list[int], group: Group
    ) -> tuple[Tensor, Tensor]:
        context.place = (dim, lengths, group)
        context.set_materialize_grads(False)
        replicated = _joined(mine, dim, lengths, group)
        return replicated, replicated.detach()

    @staticmethod
    def backward(
        context: Any, replicated: Tensor | None, partial: Tensor | None
    ) -> tuple[Any, None, None, None]:
        dim, lengths, group = context.place
        terms = [
            Split.apply(gradient, dim, group, add, lengths)
            for gradient, add in ((replicated, False), (partial, True))
            if gradient is not None
        ]
        return (sum(terms[1:], terms[0]) if terms else None), None, None, None
