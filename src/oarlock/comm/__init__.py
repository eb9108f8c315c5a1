"""Differentiable collectives.

In a task they span the data-parallel ranks; they also work in any torch.distributed program, and in a single
process, where the group has one rank.

`api/` implements them. The rest of the package is what the trainer communicates through: `world.py` joins the ranks
and makes each `Group`, `traceable.py` has the collectives for use inside layers, `shm/` and `compression/` are faster
ways to reduce, and `watchdog.py` reports hangs.
"""

from oarlock.comm.api.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    gather,
    rank,
    reduce,
    reduce_scatter,
    scatter,
    size,
)
from oarlock.comm.api.objects import all_gather_object, broadcast_object, gather_object, scatter_object

__all__ = [
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "broadcast_object",
    "gather",
    "gather_object",
    "rank",
    "reduce",
    "reduce_scatter",
    "scatter",
    "scatter_object",
    "size",
]
