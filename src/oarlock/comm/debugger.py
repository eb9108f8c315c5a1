"""`oarlock.breakpoint`: open pdb in one rank of a running job."""

import inspect
import pdb
import sys

import torch
import torch.distributed as dist

from oarlock.errors import BadInput


@torch.compiler.disable  # type: ignore[untyped-decorator]
def breakpoint(rank: int = 0) -> None:
    """Open pdb here in one rank. The others run to their next collective, and wait there without a time limit."""
    mine, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if not 0 <= rank < size:
        raise BadInput(f"breakpoint(rank={rank}) names no rank; there are {size}, from 0")
    if mine != rank:
        return
    frame = inspect.currentframe()
    while frame and frame.f_globals["__name__"].startswith((__name__, "torch._dynamo")):
        frame = frame.f_back
    if size == 1:
        debugger = pdb.Pdb()
    else:
        # multiprocessing replaces sys.stdin in its children, so reopen the terminal.
        debugger = pdb.Pdb(stdin=open(0, closefd=False), stdout=sys.stdout, nosigint=True)  # noqa: SIM115
        debugger.prompt = f"(Pdb rank {rank}) "
    debugger.set_trace(frame)
