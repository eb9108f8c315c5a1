"""Out-of-place collectives: wrappers of `Group`'s in-place ones that take any dense tensor on any device.

They neither check their arguments nor record gradients.
"""

import math
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from oarlock.comm.api import external_groups
from oarlock.comm.compression import ring
from oarlock.comm.compression.codecs import Codec
from oarlock.comm.group import Group
from oarlock.comm.host import advise, copy_into

# From this size up, glibc takes each block afresh from the kernel.
_HUGE_BYTES = 32 << 20


def _route(group: Group, device: torch.device) -> tuple[Group, torch.device]:
    """The group that can send tensors of `device`, and the device on which they must be staged for it."""
    if device.type == "cpu" or group.message_device.type != "cpu":
        return group, group.message_device
    if external_groups.backends(group.process_group).get("cuda", "").startswith("nccl"):
        return Group(group.process_group), device
    # gloo has only some of its collectives for GPUs
    return group, group.message_device


def _dense(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device).resolve_conj().resolve_neg().contiguous()


def _empty(like: Tensor, shape: Sequence[int], device: torch.device) -> Tensor:
    """Allocate a result; a large one in huge pages, or its page faults would take longer than the collective."""
    tensor = like.new_empty(shape, device=device)
    if tensor.nbytes >= _HUGE_BYTES and tensor.is_cpu and sys.platform == "linux":
        advise(tensor, mmap.MADV_HUGEPAGE)
    return tensor


def _flat_real(dense: Tensor) -> Tensor:
    # view(-1) would keep the odd stride that a tensor of one element may have.
    flat = dense.as_strided((dense.numel(),), (1,))
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def _bytes(dense: Tensor) -> Tensor:
    """View as bytes, because the back ends support only some dtypes."""
    return _flat_real(dense).view(torch.uint8)


def _by_rows(flat: Tensor, lengths: list[int]) -> Sequence[Tensor]:
    row = flat.numel() // sum(lengths)
    return flat.split_with_sizes([length * row for length in lengths])


def all_reduce(group: Group, term: Tensor, codec: Codec | None = None) -> Tensor:
    """The sum of `term` over the ranks. With a codec it is computed on the ring."""
    carrier, device = _route(group, term.device)
    total = _empty(term, term.shape, device)
    if total.numel() and codec is not None:
        ring.all_reduce(carrier, _flat_real(copy_into(total, term)), codec)
    elif total.numel():
        carrier.all_reduce_into(_flat_real(total), _flat_real(_dense(term, device)))
    return total.to(term.device)


def reduce_scatter(group: Group, term: Tensor, lengths: list[int]) -> Tensor:
    """This rank's rows of the sum of `term`. Rank i gets `lengths[i]` rows."""
    carrier, device = _route(group, term.device)
    share = _empty(term, (lengths[group.rank], *term.shape[1:]), device)
    if term.numel():
        carrier.reduce_scatter_into(_flat_real(share), _by_rows(_flat_real(_dense(term, device)), lengths))
    return share.to(term.device)


def all_gather(group: Group, rows: Tensor, lengths: list[int]) -> Tensor:
    """The ranks' rows, concatenated. Rank i has `lengths[i]` of them."""
    carrier, device = _route(group, rows.device)
    full = _empty(rows, (sum(lengths), *rows.shape[1:]), device)
    if full.numel():
        copy_into(full.narrow(0, sum(lengths[: group.rank]), lengths[group.rank]), rows)
        carrier.all_gather(_by_rows(_bytes(full), lengths))
    return full.to(rows.device)


def broadcast(group: Group, tensor: Tensor, source: int) -> Tensor:
    """The source's tensor. On the other ranks, `tensor` gives only the shape, dtype and device."""
    carrier, device = _route(group, tensor.device)
    copy = _empty(tensor, tensor.shape, device)
    if group.rank == source:
        copy_into(copy, tensor)
    if copy.numel():
        carrier.broadcast(_bytes(copy), source)
    return copy.to(tensor.device)


def all_to_all(group: Group, sent: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Send `sent[i]` to rank i, and receive a tensor of `shapes[i]` from it."""
    carrier, device = _route(group, sent[0].device)
    received = [_empty(sent[0], shape, device) for shape in shapes]
    carrier.all_to_all([_bytes(_dense(part, device)) for part in sent], [_bytes(part) for part in received])
    return [part.to(sent[0].device) for part in received]


def even_shares(rows: int, takers: Sequence[int], size: int) -> list[int]:
    """How many rows each of `size` ranks gets, if the ranks in `takers` divide them as `tensor_split` does."""
    lengths = [0] * size
    for turn, rank in enumerate(takers):
        lengths[rank] = math.ceil((rows - turn) / len(takers))
    return lengths
