"""Wrap a process group that the user made with torch.distributed in a `Group`.

This is how the public collectives work outside a task, or with `group=`.
"""

import weakref

import torch
import torch.distributed as dist

from oarlock.comm.group import Group
from oarlock.comm.shm import select

_fastest: weakref.WeakKeyDictionary[dist.ProcessGroup, Group] = weakref.WeakKeyDictionary()


def backends(process_group: dist.ProcessGroup | None) -> dict[str, str]:
    """The backend for each device type, such as {"cpu": "gloo", "cuda": "nccl"}."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(process_group).split(","))
    return {device: backend for device, _, backend in pairs}


def plain(process_group: dist.ProcessGroup) -> Group:
    """Wrap the process group without communicating, so one rank can call this alone."""
    if "cpu" in backends(process_group):
        return Group(process_group)
    gpu = process_group.bound_device_id or torch.device("cuda", torch.cuda.current_device())
    return Group(process_group, gpu)


def fastest(process_group: dist.ProcessGroup) -> Group:
    """Wrap the process group, on shared memory if possible.

    The result is cached; all ranks make the first call together.
    """
    if process_group not in _fastest:
        group = plain(process_group)
        if group.size > 1 and backends(process_group).get("cpu") == "gloo":
            group = select.in_place_of_gloo(process_group, group)
        group.hold_weakly()
        _fastest[process_group] = group
    return _fastest[process_group]
