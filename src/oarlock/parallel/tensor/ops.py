"""The collectives of tensor parallelism whose backward pass is not the adjoint, since all ranks have the same loss.

A replicated tensor is the same on all ranks of the group, and so is its gradient. A partial one is a term of a sum.
A copied one is the same on all ranks, and has a partial gradient: `traceable.all_gather` gives one. Each backward pass
is another of these functions, so that a gradient penalty can differentiate it.
"""

from typing import Any

import torch
from torch import Tensor

from oarlock.comm import traceable
from oarlock.comm.group import Group


class Copy(torch.autograd.Function):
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
        return traceable.all_reduce(partial, group)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return (Copy.apply(gradient, context.group) if torch.is_grad_enabled() else gradient), None


class Split(torch.autograd.Function):
    """Take this rank's slice of a replicated tensor. Backward is an all-gather."""

    @staticmethod
    def forward(context: Any, replicated: Tensor, group: Group, dim: int) -> Tensor:
        context.group, context.dim, context.length = group, dim, replicated.shape[dim]
        start, stop = traceable.span_of(replicated.shape[dim], group)
        return replicated.narrow(dim, start, stop - start).clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return Join.apply(gradient, context.group, context.dim, context.length), None, None


class Join(torch.autograd.Function):
    """All-gather slices into a replicated tensor of this length. Backward takes a slice."""

    @staticmethod
    def forward(context: Any, mine: Tensor, group: Group, dim: int, length: int) -> Tensor:
        context.group, context.dim = group, dim
        return traceable.all_gather(mine, group, dim, length)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return Split.apply(gradient, context.group, context.dim), None, None, None


class Replicate(torch.autograd.Function):
    """Treat a copied tensor as a replicated one. Its gradient is whole on each rank, so only one may pass it on."""

    @staticmethod
    def forward(context: Any, copied: Tensor, group: Group) -> Tensor:
        context.group = group
        return copied.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _KeepOnFirstRank.apply(gradient, context.group), None


class _KeepOnFirstRank(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, replicated: Tensor, group: Group) -> Tensor:
        context.group = group
        # Unlike zeros, a product leaves all ranks' graphs with the same dependencies, and so the same collectives.
        return replicated * int(group.rank == 0)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return Replicate.apply(gradient, context.group), None
