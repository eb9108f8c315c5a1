"""The collectives of tensor parallelism, each with the gradient that its place in the model needs.

A whole tensor is the same on all ranks of the group, and so is its gradient. A partial one is a term of a sum.
"""

from typing import Any

import torch
from torch import Tensor

from oarlock.comm.api.functional import even_shares
from oarlock.comm.group import Group


def lengths_of(length: int, group: Group) -> list[int]:
    return even_shares(length, range(group.size), group.size)


def summed(partial: Tensor, group: Group) -> Tensor:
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
    """A whole tensor enters work that each rank does a part of."""

    @staticmethod
    def forward(context: Any, whole: Tensor, group: Group) -> Tensor:
        context.group = group
        return whole.view_as(whole)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return summed(gradient, context.group), None


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, partial: Tensor, group: Group) -> Tensor:
        return summed(partial, group)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Split(torch.autograd.Function):
    """This rank's part of a whole tensor or, with `add`, of the sum of partial ones."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, dim: int, group: Group, add: bool) -> Tensor:
        context.place = (dim, lengths := lengths_of(tensor.shape[dim], group), group)
        return (
            _summed_part(tensor, dim, lengths, group)
            if add
            else tensor.split(lengths, dim)[group.rank].clone()
        )

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _joined(gradient, *context.place), None, None, None


class Join(torch.autograd.Function):
    """The whole tensor from its parts, twice: as it is, and as `Spread` would give it, for half the traffic."""

    @staticmethod
    def forward(
        context: Any, mine: Tensor, dim: int, lengths: list[int], group: Group
    ) -> tuple[Tensor, Tensor]:
        context.place = (dim, lengths, group)
        context.set_materialize_grads(False)
        whole = _joined(mine, dim, lengths, group)
        return whole, whole.detach()

    @staticmethod
    def backward(context: Any, whole: Tensor | None, partial: Tensor | None) -> tuple[Any, None, None, None]:
        dim, lengths, group = context.place
        terms = [] if whole is None else [whole.split(lengths, dim)[group.rank]]
        terms += [] if partial is None else [_summed_part(partial, dim, lengths, group)]
        return (sum(terms[1:], terms[0]) if terms else None), None, None, None
