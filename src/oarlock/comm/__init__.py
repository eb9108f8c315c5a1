"""Collectives for use in a task, where they span the data-parallel ranks, or in any torch.distributed
program. In one process they are harmless."""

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
