"""Hierarchical reduction for CPU ranks on several hosts, so that each host sends its data only once.

Ranks sum within their host through shared memory, the hosts' first ranks sum over gloo, and each broadcasts the
result within its host.
"""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock.comm.group import Group, Wait
from oarlock.comm.stats import communicating

# Below this, one trip over the network is quicker than three steps.
LEAST_BYTES = 1 << 16


class HierarchicalGroup(Group):
    def __init__(
        self, process_group: dist.ProcessGroup, hosts: Sequence[Sequence[int]], local: Group, leaders: Group
    ):
        """`hosts` lists this group's ranks by host. `local` spans this host, and `leaders` each host's first rank."""
        super().__init__(process_group)
        self._local, self._leaders = local, leaders
        self._hosts = [[self.ranks.index(rank) for rank in host] for host in hosts]
        # One thread keeps the order, and lets the backward pass go on while a bucket is on the network.
        self._thread = ThreadPoolExecutor(1, "oarlock-reduce", torch.set_grad_enabled, (False,))

    def _start(self, work: Callable[[], None], name: str) -> Wait:
        return communicating(self._thread.submit(work).result, name)

    @communicating
    def all_reduce(self, tensor: Tensor) -> None:
        self.start_all_reduce(tensor)()

    @communicating
    def start_all_reduce(self, tensor: Tensor) -> Wait:
        if tensor.nbytes < LEAST_BYTES:
            return super().start_all_reduce(tensor)

        def work() -> None:
            self._local.all_reduce(tensor)
            self._leaders.all_reduce(tensor)
            self._local.broadcast(tensor)

        return self._start(work, "all_reduce")

    @communicating
    def start_reduce_scatter(self, parts: Sequence[Tensor]) -> Wait:
        if sum(part.nbytes for part in parts) < LEAST_BYTES:
            return super().start_reduce_scatter(parts)

        def work() -> None:
            flat = torch.cat([parts[rank].reshape(-1) for rank in itertools.chain(*self._hosts)])
            sizes = [[parts[rank].numel() for rank in host] for host in self._hosts]
            shares = flat.split(list(map(sum, sizes)))
            ours = next(place for place, host in enumerate(self._hosts) if self.rank in host)
            self._local.all_reduce(flat)
            if self._local.rank == 0:
                self._leaders.reduce_scatter(shares)
            self._local.broadcast(shares[ours])
            parts[self.rank].copy_(
                shares[ours].split(sizes[ours])[self._local.rank].view_as(parts[self.rank])
            )

        return self._start(work, "reduce_scatter")
