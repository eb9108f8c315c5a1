"""Per-thread counters of the time spent in collectives.

The watchdog, the profiler and straggler detection read them.
"""

import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from oarlock import torch_private

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass
class CommStats:
    """One thread's seconds in collectives, how many it has finished, and the name of the one that it is inside."""

    waited: float = 0.0
    collectives: int = 0
    inside: str | None = None
    progress: int = 0
    """Rises with each forward or backward pass, and with each `Engine` call that all ranks have reached."""
    is_stepping: bool = False
    """True in a loop where a pause is a stall, even if no rank waits for another."""


_threads = threading.local()
_trainer = CommStats()


def claim_backward_threads() -> None:
    """Count what autograd's own threads do as the calling thread's. On a GPU, they run its backward passes."""
    global _trainer
    _trainer = current()


def current() -> CommStats:
    """The calling thread's counters."""
    found: CommStats | None = vars(_threads).get("stats")
    if found is None and torch_private.in_backward():
        return _trainer
    if found is None:
        found = _threads.stats = CommStats()
    return found


def communicating(function: Callable[Arguments, Result], name: str = "") -> Callable[Arguments, Result]:
    """Wrap a function that waits for other ranks, so that it is counted as one collective. Nested calls count once."""
    name = name or function.__name__.removeprefix("start_").strip("_")

    @functools.wraps(function)
    def timed(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if (mine := current()).inside:
            return function(*args, **kwargs)
        mine.inside, started = name, time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            mine.inside, mine.collectives = None, mine.collectives + 1
            mine.waited += time.perf_counter() - started

    return timed
