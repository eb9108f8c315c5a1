"""Decide which groups communicate through shared memory. The rest of `comm` uses this package only through here."""

import sys
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from oarlock import torch_private
from oarlock.comm import host
from oarlock.comm.group import Group
from oarlock.comm.shm.group import NoSharedMemory, SharedMemoryGroup
from oarlock.comm.shm.hierarchical import HierarchicalGroup

RankGroups = Sequence[Sequence[int]]


def fastest(
    rank_groups: RankGroups,
    hosts: Sequence[str],
    device: torch.device,
    new_group: Callable[[RankGroups], Group],
    say: Callable[[str], None],
) -> Group:
    """Return this rank's group out of `rank_groups`. All ranks call it together.

    CPU ranks on one Linux host get shared memory, and on several such hosts a hierarchical reduction. Any others get
    the plain group that `new_group` makes. `hosts` has each rank's host.
    """
    group = new_group(rank_groups)
    if device.type != "cpu" or sys.platform != "linux":
        return group
    by_host = [_by_host(members, hosts) for members in rank_groups]
    process_group, mine = group.process_group, _by_host(group.ranks, hosts)
    if any(1 < len(each) < len(members) for each, members in zip(by_host, rank_groups, strict=True)):
        local = fastest([ranks for each in by_host for ranks in each], hosts, device, new_group, say)
        firsts = [[ranks[0] for ranks in each] for each in by_host]
        others = [[rank] for each in by_host for ranks in each for rank in ranks[1:]]
        leaders = new_group(firsts + others)
        if process_group and 1 < len(mine) < group.size:
            return HierarchicalGroup(process_group, mine, local, leaders)
    if process_group and group.size > 1 and len(mine) == 1:
        try:
            return SharedMemoryGroup(process_group, say)
        except NoSharedMemory as shortage:
            say(f"{shortage}, so ranks communicate by gloo, which is slower")
    return group


def in_place_of_gloo(process_group: dist.ProcessGroup, plain: Group) -> Group:
    """Return a group on shared memory, with the timeout of the user's gloo `process_group`, or else `plain`."""
    if len(set(plain.all_gather_json(host.identity()))) > 1 or sys.platform != "linux":
        return plain
    try:
        return SharedMemoryGroup(process_group, lambda _: None, torch_private.gloo_timeout(process_group))
    except NoSharedMemory:
        return plain


def _by_host(members: Sequence[int], hosts: Sequence[str]) -> list[list[int]]:
    found: dict[str, list[int]] = {}
    for rank in members:
        found.setdefault(hosts[rank], []).append(rank)
    return list(found.values())
