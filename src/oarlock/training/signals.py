"""Turn a signal into a request to finish the step, save and exit."""

import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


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
    """A handler that records signals. A second Ctrl-C or SIGTERM exits at once, in case the step never finishes."""

    def __init__(self) -> None:
        self.received: set[int] = set()

    def __call__(self, number: int) -> None:
        if number in self.received and number != signal.SIGUSR1:
            raise KeyboardInterrupt
        self.received.add(number)
