"""Choose multiprocessing's start method: fork on Linux while CUDA has not been initialised, and otherwise spawn."""

import contextlib
import ctypes
import gc
import io
import os
import pickle
import re
import sys
import warnings
from collections.abc import Iterator
from types import FunctionType
from typing import Any, Literal

import torch

from oarlock.errors import BadInput


@contextlib.contextmanager
def start_method(work: object) -> Iterator[Literal["fork", "spawn"]]:
    """Yield the start method for processes that will run `work`. Start them inside the block.

    Forked processes start at once, share torch's memory, and can run a task defined in a notebook. Under spawn,
    `work` that cannot be pickled raises `BadInput`.
    """
    sys.stdout.flush()
    sys.stderr.flush()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*multi-threaded, use of fork", DeprecationWarning)
        can_fork = sys.platform == "linux" and not _cuda_has_started()
        with _ready_to_fork() if can_fork else _ready_to_spawn(work):
            yield "fork" if can_fork else "spawn"


def _cuda_has_started() -> bool:
    if torch.cuda.is_initialized() or not torch.cuda.device_count():
        return bool(torch.cuda.is_initialized())
    # is_available(), a backward pass on the CPU or another library also starts the driver. Only a child can tell.
    if (child := os.fork()) == 0:
        try:
            torch.cuda.init()
            torch.zeros((), requires_grad=True).backward()
            os._exit(0)
        except RuntimeError as error:
            # A new interpreter would fare no better with such a driver.
            os._exit(0 if re.search("driver.* too old|no NVIDIA driver|Error 80[34]", str(error)) else 1)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] != 0


@contextlib.contextmanager
def _ready_to_fork() -> Iterator[None]:
    # A child would wait for ever for OpenMP threads that only its parent has.
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD).omp_pause_resource_all(1)
    # Otherwise each child's garbage collector writes to every inherited object, and so copies its page.
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextlib.contextmanager
def _ready_to_spawn(work: object) -> Iterator[None]:
    if not hasattr(sys.modules["__main__"], "__file__"):
        # Some objects, such as queues, can be pickled only while a process starts, so ignore other errors here.
        with contextlib.suppress(RuntimeError, *_UNPICKLABLE):
            _NotebookCheck(io.BytesIO()).dump(work)
    try:
        yield
    except _UNPICKLABLE as error:
        raise _cannot_send(str(error)) from None


_UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError)


class _NotebookCheck(pickle.Pickler):
    """Finds classes and functions defined in a notebook.

    They pickle by name without an error, but cannot be loaded.
    """

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, type | FunctionType) and item.__module__ == "__main__":
            raise _cannot_send(f"{item.__qualname__} is defined in no file")
        return (int, ()) if isinstance(item, torch.Tensor) else NotImplemented


def _cannot_send(reason: str) -> BadInput:
    cause, other_fix = "this system cannot fork safely", ""
    if sys.platform == "linux":
        cause = "this process has used CUDA, so it cannot fork"
        other_fix = ", or start before anything uses CUDA, even torch.cuda.is_available()"
    return BadInput(
        f"{cause}, and the task or a callback cannot be sent to a new process ({reason}); "
        f"define them at the top level of a file{other_fix}"
    )
