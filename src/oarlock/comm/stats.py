"""Each thread's account of its time in collectives, for the watchdog, the profile and the search for slow ranks."""

import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass
class CommStats:
    waited: float = 0.0
    collectives: int = 0
    inside: str | None = None
    progress: int = 0
    """Rises with each pass, and each call of the engine that all ranks have reached."""
    is_stepping: bool = False
    """In a loop that should never stand still, even if no rank waits for another."""


_threads = threading.local()


def current() -> CommStats:
    found: CommStats = vars(_threads).get("stats") or vars(_threads).setdefault("stats", CommStats())
    return found


def communicating(function: Callable[Arguments, Result], name: str = "") -> Callable[Arguments, Result]:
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
