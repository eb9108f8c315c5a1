"""A group's own collectives as a torch process group, so that torch's functional collectives can run on them.

A compiled graph is then the same for shared memory as for NCCL, but for the group's name.
"""

import itertools
import math
import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor

from oarlock import torch_private
from oarlock.comm.group import Group

_numbers = itertools.count()


class _Finished(dist.Work):
    def wait(self, timeout: Any = None) -> bool:
        return True


class FunctionalBackend(dist.ProcessGroup):
    """Has only what `comm.traceable` calls: each reduction is a sum. torch holds it weakly."""

    def __init__(self, group: Group) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        self._group: Group = weakref.proxy(group)
        self.registered_as = f"oarlock-shm-{next(_numbers)}"
        torch_private.register_process_group(self.registered_as, self)

    def allreduce(self, tensors: list[Tensor], options: Any = None) -> dist.Work:  # type: ignore[override]
        self._group.all_reduce(tensors[0])
        return _Finished()

    def all_gather_single_coalesced(
        self, wholes: list[Tensor], shards: list[Tensor], options: Any = None
    ) -> dist.Work:
        for whole, shard in zip(wholes, shards, strict=True):
            parts = list(whole.view(self._group.size, shard.numel()))
            parts[self._group.rank].copy_(shard.view(-1))
            self._group.all_gather(parts)
        return _Finished()

    def reduce_scatter_single_coalesced(
        self, shards: list[Tensor], wholes: list[Tensor], options: Any = None
    ) -> dist.Work:
        for whole, shard in zip(wholes, shards, strict=True):
            self._group.reduce_scatter_into(shard.view(-1), list(whole.view(self._group.size, shard.numel())))
        return _Finished()

    def all_to_all_single(
        self, output: Tensor, input: Tensor, received: list[int], sent: list[int], options: Any = None
    ) -> dist.Work:
        width = math.prod(input.shape[1:])
        self._group.all_to_all(
            input.view(-1).split([rows * width for rows in sent]),
            output.view(-1).split([rows * width for rows in received]),
        )
        return _Finished()

    # As older releases of torch call them.
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]
