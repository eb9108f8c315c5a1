"""Sum several tensors of one kind in one collective."""

from collections.abc import Callable, Sequence

from torch import Tensor

from oarlock import torch_private


def sum_jointly(tensors: Sequence[Tensor], all_reduce: Callable[[Tensor], object]) -> None:
    if tensors:
        all_reduce(flat := torch_private.flatten_all(tensors).contiguous())
        for tensor, piece in zip(tensors, flat.split([each.numel() for each in tensors]), strict=True):
            tensor.copy_(piece.view_as(tensor))
