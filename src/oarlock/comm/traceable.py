"""Collectives for use inside layers: torch.compile traces them, and autograd differentiates them to any order.

They are torch's functional collectives, in the forms that Inductor's asynchronous tensor parallelism looks for. None
changes its input, and a group of one rank returns it. Each backward pass is the adjoint, so the gradient is that of
the sum of all ranks' losses.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from oarlock.comm.group import Group
from oarlock.comm.stats import communicating
from oarlock.torch_private import functional_collectives as operators


def lengths_of(length: int, group: Group) -> list[int]:
    """Each rank's part of a length, as `tensor_split` divides it: the first ranks may have one more."""
    return [(length + group.size - 1 - rank) // group.size for rank in range(group.size)]


def span_of(length: int, group: Group) -> tuple[int, int]:
    """Where this rank's part of a length starts and stops."""
    lengths = lengths_of(length, group)
    return sum(lengths[: group.rank]), sum(lengths[: group.rank + 1])


def all_reduce(tensor: Tensor, group: Group) -> Tensor:
    """The sum over the ranks."""
    return tensor if group.size == 1 else _AllReduce.apply(tensor, group)


def all_gather(tensor: Tensor, group: Group, dim: int, length: int | None = None) -> Tensor:
    """The ranks' tensors, concatenated along `dim`. They have one shape, or else the `lengths_of(length)`."""
    length = tensor.shape[dim] * group.size if length is None else length
    return tensor if group.size == 1 else _AllGather.apply(tensor, group, dim % tensor.ndim, length)


def reduce_scatter(tensor: Tensor, group: Group, dim: int) -> Tensor:
    """This rank's `span_of` the sum, along `dim`."""
    return tensor if group.size == 1 else _ReduceScatter.apply(tensor, group, dim % tensor.ndim)


def all_to_all(tensor: Tensor, group: Group, sent: Sequence[int], received: Sequence[int]) -> Tensor:
    """Send the next `sent[i]` rows to rank i. Returns the `received[i]` rows from each rank i, in rank order."""
    return tensor if group.size == 1 else _AllToAll.apply(tensor, group, list(sent), list(received))


def _run(label: str, operator: Callable[..., Tensor], tensor: Tensor, *arguments: Any) -> Tensor:
    if tensor.is_complex():  # which NCCL lacks
        pairs = _run(label, operator, torch.view_as_real(tensor.resolve_conj()), *arguments)
        return torch.complex(*pairs.unbind(-1))

    def run() -> Tensor:
        result: Tensor = operators.wait_tensor(operator(tensor.contiguous(), *arguments))
        return result

    return run() if torch.compiler.is_compiling() else communicating(run, label)()


def _padded(tensor: Tensor, dim: int, length: int) -> Tensor:
    missing = length - tensor.shape[dim]
    return functional.pad(tensor, [0, 0] * (tensor.ndim - 1 - dim) + [0, missing]) if missing > 0 else tensor


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Group) -> Tensor:
        context.group = group
        return _run("all_reduce", operators.all_reduce, tensor, "sum", group.name)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return all_reduce(gradient, context.group), None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Group, dim: int, length: int) -> Tensor:
        context.group, context.dim = group, dim
        if length % group.size == 0:
            whole = _run("all_gather", operators.all_gather_into_tensor, tensor, group.size, group.name)
            return torch.cat(whole.chunk(group.size), dim) if dim else whole
        lengths = lengths_of(length, group)
        padded = _padded(tensor, dim, lengths[0])
        whole = _run("all_gather", operators.all_gather_into_tensor, padded, group.size, group.name)
        parts = whole.chunk(group.size)
        return torch.cat([parts[rank].narrow(dim, 0, each) for rank, each in enumerate(lengths)], dim)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return reduce_scatter(gradient, context.group, context.dim), None, None, None


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Group, dim: int) -> Tensor:
        context.group, context.dim, context.length = group, dim, tensor.shape[dim]
        if tensor.shape[dim] % group.size == 0:
            parts = torch.cat(tensor.chunk(group.size, dim)) if dim else tensor
            return _run(
                "reduce_scatter", operators.reduce_scatter_tensor, parts, "sum", group.size, group.name
            )
        lengths = lengths_of(tensor.shape[dim], group)
        parts = torch.cat([_padded(each, dim, lengths[0]) for each in tensor.split(lengths, dim)])
        mine = _run("reduce_scatter", operators.reduce_scatter_tensor, parts, "sum", group.size, group.name)
        # A view could not be changed in place afterwards.
        return mine.narrow(dim, 0, lengths[group.rank]).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return all_gather(gradient, context.group, context.dim, context.length), None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Group, sent: list[int], received: list[int]) -> Tensor:
        context.group, context.sent, context.received = group, sent, received
        return _run("all_to_all", operators.all_to_all_single, tensor, received, sent, group.name)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return all_to_all(gradient, context.group, context.received, context.sent), None, None, None
