"""Record each rank's calls of its process groups, and replay them under NCCL's rules.

An NCCL kernel blocks until its peers have launched theirs, and any CUDA call may wait for it. So an order is safe only
if it finishes with each call blocking, whatever its group, and even if it was asynchronous.
"""

from collections import deque
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from oarlock.comm import traceable

_COLLECTIVES = (
    "allreduce",
    "allgather",
    "all_gather",
    "reduce_scatter",
    "alltoall",
    "all_to_all",
    "broadcast",
)


@contextmanager
def calls():
    """Yields a list of (the group's name, the ranks that take part, what they do)."""
    made = []

    def recorded(name):
        method = getattr(dist.ProcessGroup, name)

        def call(group, *args, **kwargs):
            ranks, what = dist.get_process_group_ranks(group), name
            if name in ("send", "recv"):
                ranks = [dist.get_rank(), ranks[args[1]]][:: 1 if name == "send" else -1]
                what = "transfer"
            if name in ("send", "recv", "allreduce", "broadcast"):
                tensor = args[0] if isinstance(args[0], torch.Tensor) else args[0][0]
                what += f" of {tensor.numel()} {tensor.dtype}"
            made.append((group.group_name, tuple(ranks), what))
            return method(group, *args, **kwargs)

        return mock.patch.object(dist.ProcessGroup, name, call)

    def functional(label, operator, tensor, *arguments, run=traceable._run):
        """These reach the process group from C++. Their last argument is its name."""
        ranks = dist.get_process_group_ranks(dist.distributed_c10d._resolve_process_group(arguments[-1]))
        made.append((arguments[-1], tuple(ranks), label))
        return run(label, operator, tensor, *arguments)

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(traceable, "_run", functional))
        for name in dir(dist.ProcessGroup):
            if name in ("send", "recv") or name.lstrip("_").startswith(_COLLECTIVES):
                patches.enter_context(recorded(name))
        yield made


def deadlock(by_rank):
    """The call at which each rank would be stuck. Empty if all finish."""
    left = [deque(each) for each in by_rank]
    while ready := next(
        (own[0] for own in left if own and all(left[rank] and left[rank][0] == own[0] for rank in own[0][1])),
        None,
    ):
        for rank in ready[1]:
            left[rank].popleft()
    return {rank: own[0] for rank, own in enumerate(left) if own}
