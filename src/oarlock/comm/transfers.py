"""A Group's in-place collectives, made to take any dense tensor on any device, and to return a new one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from oarlock.comm import adopted, ring
from oarlock.comm.group import Group
from oarlock.comm.host import copy_into
from oarlock.comm.wires import Wire


def _route(group: Group, device: torch.device) -> tuple[Group, torch.device]:
    """The group that carries tensors of `device`, and the device that they are on meanwhile."""
    if device.type == "cpu" or group.message_device.type != "cpu":
        return group, group.message_device
    if adopted.backends(group.process_group).get("cuda") == "nccl":
        return Group(group.process_group), device
    # gloo has only some of its collectives for GPUs
    return group, group.message_device


def _dense(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device).resolve_conj().resolve_neg().contiguous()


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    return copy_into(torch.empty(tensor.shape, dtype=tensor.dtype, device=device), tensor)


def _numbers(dense: Tensor) -> Tensor:
    # view(-1) would keep the odd stride that a tensor of one element may have.
    flat = dense.as_strided((dense.numel(),), (1,))
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def _bytes(dense: Tensor) -> Tensor:
    """The backends know only some dtypes."""
    return _numbers(dense).view(torch.uint8)


def summed(group: Group, term: Tensor, wire: Wire | None = None) -> Tensor:
    """With a wire, around the ring."""
    carrier, device = _route(group, term.device)
    total = _copy(term, device)
    if total.numel() and wire is not None:
        ring.all_reduce(carrier, _numbers(total), wire)
    elif total.numel():
        carrier.all_reduce(_numbers(total))
    return total.to(term.device)


def share_of_sum(group: Group, term: Tensor, lengths: list[int]) -> Tensor:
    """This rank's rows of the sum."""
    carrier, device = _route(group, term.device)
    parts = list(_dense(term, device).split(lengths))
    # Only a rank's own part is written to.
    parts[group.rank] = share = _copy(parts[group.rank], device)
    if term.numel():
        carrier.reduce_scatter([_numbers(part) for part in parts])
    return share.to(term.device)


def joined(group: Group, rows: Tensor, lengths: list[int]) -> Tensor:
    carrier, device = _route(group, rows.device)
    whole = rows.new_empty((sum(lengths), *rows.shape[1:]), device=device)
    parts = whole.split(lengths)
    copy_into(parts[group.rank], rows)
    if whole.numel():
        carrier.all_gather([_bytes(part) for part in parts])
    return whole.to(rows.device)


def copied(group: Group, tensor: Tensor, source: int) -> Tensor:
    """The source's tensor. On the other ranks, `tensor` gives only the shape, dtype and device."""
    carrier, device = _route(group, tensor.device)
    copy = _copy(tensor, device) if group.rank == source else tensor.new_empty(tensor.shape, device=device)
    if copy.numel():
        carrier.broadcast(_bytes(copy), source)
    return copy.to(tensor.device)


def exchanged(group: Group, sent: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Send one tensor to each rank, and get one of the given shape from each."""
    carrier, device = _route(group, sent[0].device)
    received = [sent[0].new_empty(shape, device=device) for shape in shapes]
    carrier.all_to_all([_bytes(_dense(part, device)) for part in sent], [_bytes(part) for part in received])
    return [part.to(sent[0].device) for part in received]


def even_shares(rows: int, takers: Sequence[int], size: int) -> list[int]:
    """How many rows each of `size` ranks gets, if `takers` share them as `tensor_split` does."""
    lengths = [0] * size
    for turn, rank in enumerate(takers):
        lengths[rank] = math.ceil((rows - turn) / len(takers))
    return lengths
