"""Diagnose a hang: read one rank's status off its Python stack, and summarise the statuses of all ranks.

The watchdog calls these functions. They keep no state and do not communicate.
"""

import sysconfig
import threading
import traceback
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from torch import Tensor

from oarlock import torch_private
from oarlock.errors import listing

_PACKAGE = Path(__file__).parent.parent
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(_PACKAGE),
    "<frozen",
)
_OUTERMOST = ("oarlock.launch.exit_status", "oarlock.launch.api")
_SLOW_MODULES = ("oarlock.checkpoint.", "torch._dynamo.convert_frame", "torch._inductor.compile_fx")


@dataclass(frozen=True)
class RankStatus:
    """What a rank's training thread is doing, as its watchdog publishes it."""

    since_progress: float
    """Seconds since its last forward or backward pass."""
    waiting_in: str | None
    waiting: float
    """Seconds that it has spent in the collective `waiting_in`."""
    location: str
    exemption: str | None
    """Why it may stand still: "debugger" suspends the timeout, and "slow" (checkpoint I/O, compiling) lengthens it."""
    is_stepping: bool


def stack_of(thread: int, earlier: Set[int]) -> list[tuple[FrameType, int]]:
    """A thread's frames with their lines, innermost first. Empty once it has ended.

    On a GPU, `backward` hands its work to a thread of autograd's and waits, so that thread's frames come first. It is
    neither one of `threading`'s, nor among the `earlier` ones, which had frames outside any backward pass.
    """
    frames = torch_private.frames()
    # This function's own frame would close a cycle, which keeps the other threads' tensors until a garbage collection.
    del frames[threading.get_ident()]
    own = list(traceback.walk_stack(frames[thread])) if thread in frames else []
    if own and torch_private.is_running_backward(own[0][0]):
        for other in frames.keys() - earlier - {thread}:
            stack = list(traceback.walk_stack(frames[other]))
            if stack[-1][0].f_globals.get("__name__") != "threading":
                return stack + own
    return own


def inspect_stack(
    frames: Sequence[tuple[FrameType, int]], inside: str | None
) -> tuple[str | None, object, str, str | None]:
    """Read a thread's stack. `inside` names the Oarlock collective that the thread is in, if any.

    Returns the collective that it waits in (also a direct torch.distributed call), a token that tells this call
    from the next, its source location (in the user's code if possible), and its exemption.
    """
    stack = [(each, line, each.f_globals.get("__name__", "")) for each, line in frames]
    modules = {module for *_, module in stack}
    calls = [each for each, _, module in stack if module == "torch.distributed.distributed_c10d"]
    if calls and not inside:
        tensor = next(
            (value for value in list(calls[-1].f_locals.values()) if isinstance(value, Tensor)), None
        )
        inside = f"torch.distributed.{calls[-1].f_code.co_name}" + (
            "" if tensor is None else f" of {list(tensor.shape)}"
        )
    own = (
        each
        for each in stack
        if not each[0].f_code.co_filename.startswith(_LIBRARIES) or each[2].startswith("oarlock.tasks")
    )
    # Frames outside the launcher's or the loop's are the same for the whole run, and tell nothing.
    depth = next((index for index, (*_, module) in enumerate(stack) if module in _OUTERMOST), len(stack))
    telling = (
        each
        for each in stack
        if not each[2].startswith(("oarlock.comm", "torch.distributed", "threading", "concurrent"))
    )
    found, line, _ = next((each for each in own if stack.index(each) < depth), None) or next(
        telling, stack[0]
    )
    exemption = "debugger" if modules & {"bdb", "pdb"} else None
    if not (exemption or inside) and any(module.startswith(_SLOW_MODULES) for module in modules):
        exemption = "slow"
    return (
        inside,
        calls[-1:],
        f"{found.f_code.co_filename}, line {line}, in {found.f_code.co_name}",
        exemption,
    )


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listing(ranks, 8)}"


def stalled_for(statuses: Mapping[int, RankStatus]) -> float:
    """For how many seconds the job has stalled.

    0 if any rank advances, or if all are busy outside the training loop.
    """
    since_progress = min(each.since_progress for each in statuses.values())
    if any(each.is_stepping for each in statuses.values()):
        return since_progress
    return min(since_progress, max(each.waiting for each in statuses.values()))


def is_deadlock(statuses: Mapping[int, RankStatus], size: int, seconds: float) -> bool:
    """Whether all ranks have waited for `seconds`, and not all in the same collective."""
    waiting = [each for each in statuses.values() if each.waiting_in and each.waiting >= seconds]
    return len(waiting) == size and len({(each.waiting_in, each.location) for each in waiting}) > 1


def describe(statuses: Mapping[int, RankStatus], size: int) -> str:
    """A summary of who waits for whom, and then a line for each set of ranks at the same location."""
    rank_groups: dict[tuple[str | None, str], list[int]] = defaultdict(list)
    for rank, each in sorted(statuses.items()):
        rank_groups[each.waiting_in, each.location].append(rank)
    silent = [rank for rank in range(size) if rank not in statuses]
    awaited = sorted(silent + [rank for rank, each in statuses.items() if not each.waiting_in])
    if not awaited:
        summary = (
            "all ranks wait in one collective"
            if len(rank_groups) == 1
            else "all ranks wait, in different collectives"
        )
    else:
        summary = (
            f"the others wait for {_ranks(awaited)}" if len(awaited) < size else "no rank waits for another"
        )
    lines = [f"{_ranks(silent)}: no answer; stopped, cut off, or in native code"] if silent else []
    lines += [
        f"{_ranks(ranks)}: {f'in {collective}, from' if collective else 'at'} {location}"
        for (collective, location), ranks in sorted(rank_groups.items(), key=lambda item: bool(item[0][0]))[
            :12
        ]
    ]
    return "\n  ".join([summary, *lines])
