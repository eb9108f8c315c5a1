"""Turn a signal into a request to finish the step, save and exit."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
# Slurm signals every process of a job, and torchrun passes its own on, so a rank gets one request several times.
_SAME_REQUEST_SECONDS = 5


@contextmanager
def handlers_kept(*numbers: int) -> Iterator[Collection[int]]:
    """Restore these signals' handlers on exit. Yields those that this thread may handle: none off the main one."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.getsignal(number) for number in numbers if on_main_thread}
    try:
        yield earlier.keys()
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def handled(handle: Callable[[int], None]) -> Iterator[None]:
    """Call `handle` on any of `SIGNALS` within the context. A signal that is being ignored stays ignored."""
    with handlers_kept(*SIGNALS) as numbers:
        for number in numbers:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, lambda number, _frame: handle(number))
        yield


def acknowledge() -> None:
    print("\noarlock: finishing the step and saving; Ctrl-C again exits at once", file=sys.stderr)


class Request:
    """A handler that records signals. A second Ctrl-C, or a SIGTERM well after the first, exits at once."""

    def __init__(self) -> None:
        self.received: set[int] = set()
        self._first_time: dict[int, float] = {}

    def __call__(self, number: int) -> None:
        since_first = time.monotonic() - self._first_time.setdefault(number, time.monotonic())
        insists = number == signal.SIGINT or (
            number == signal.SIGTERM and since_first > _SAME_REQUEST_SECONDS
        )
        if number in self.received and insists:
            raise KeyboardInterrupt
        self.received.add(number)
