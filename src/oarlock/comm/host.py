"""The local machine: choosing a rank's device, dividing the cores, and tuning the process's memory allocation.

The tuning uses glibc and Linux. Elsewhere it does nothing, except `advise` and `give_back_pages`, which only Linux
may call.
"""

import ctypes
import itertools
import math
import mmap
import os
import platform
import signal
import socket
import sys
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import psutil
import torch
from torch import Tensor

from oarlock.errors import BadInput

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -2, -3, -4
_PR_SET_PDEATHSIG = 1


def identity() -> str:
    """An id that is equal for processes that can share memory and Unix sockets.

    It is made of the boot, the network namespace and the user. Without /proc it is the host's name.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/net').readlink()} {os.geteuid()}"
    except OSError:
        return socket.gethostname()


def choose_device(asked: str, local_rank: int, local_size: int) -> tuple[torch.device, str | None]:
    """This rank's device for `--device`, and a notice if the user should hear of the choice.

    It does not initialise CUDA.
    """
    if asked == "cpu":
        return torch.device("cpu"), None
    gpus = torch.cuda.device_count()
    if asked == "auto" and gpus == 0:
        return torch.device("cpu"), "no GPU was found, so this runs on the CPU"
    if gpus == 0:
        raise BadInput(f"--device {asked} was asked for, but PyTorch finds no GPU here; use --device cpu")
    first = int(asked.partition(":")[2] or 0)
    if first + local_size > gpus:
        raise BadInput(
            f"{local_size} ranks from cuda:{first} on need {first + local_size} GPUs, and this machine has "
            f"{gpus}; use fewer ranks, or --device cpu"
        )
    return torch.device("cuda", first + local_rank), None


def processors() -> list[int]:
    """Return the processors that this process's affinity mask allows."""
    return sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else list(range(os.cpu_count() or 1))


def _quota() -> int:
    """The container's CPU quota, in processors."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):
        return sys.maxsize


def cores() -> int:
    """How many processors this process may use, given its affinity mask and its container's CPU quota."""
    return min(len(processors()), _quota())


def cores_of_rank(masks: Sequence[Sequence[int]]) -> int:
    """This rank's share of the processors. `masks` has the `processors()` of each rank on the host.

    Those that Slurm or mpirun has bound to this rank alone are not divided again.
    """
    users = Counter(itertools.chain(*masks))
    share = sum(Fraction(1, users[each] or 1) for each in processors())
    return max(1, min(int(share), _quota() // len(masks)))


def share_cores(local_size: int, threads: int | None, own: int | None = None) -> None:
    """Set torch's thread count to `threads`, or else, unless OMP_NUM_THREADS is set, to this rank's share.

    `own` is `cores_of_rank`, where the ranks' masks may differ.
    """
    if threads is None and local_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        own = own or cores() // local_size
        # torch's own default counts physical cores, which is the better limit where there are fewer.
        physical = (psutil.cpu_count(logical=False) or sys.maxsize) // local_size
        threads = max(1, min(torch.get_num_threads(), own, physical))
    if threads is not None:
        torch.set_num_threads(threads)


def _glibc() -> ctypes.CDLL | None:
    """A handle on glibc. None for another libc, or if the user has already tuned the allocator."""
    tuned = any(name.startswith("MALLOC_") and name.endswith("_") for name in os.environ)
    if platform.libc_ver()[0] != "glibc" or tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return None
    return ctypes.CDLL(None)


def keep_freed_memory() -> None:
    """Make malloc keep freed blocks.

    Every step allocates the same ones again, so this saves thousands of page faults.
    """
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_TOP_PAD, 16 << 20)


def return_freed_memory(smallest: int = 32 << 20) -> None:
    """Make malloc give freed blocks of `smallest` bytes or more back to the system, and give back what is free now."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_MMAP_THRESHOLD, smallest)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.mallopt(_M_TOP_PAD, 128 << 10)
    trim_heap()


def trim_heap() -> None:
    """Give back what is free now, and leave malloc's settings as they are."""
    if libc := _glibc():
        libc.malloc_trim(0)


def ask_for_huge_pages() -> None:
    """Make torch allocate transparent huge pages, which are far cheaper to touch for the first time.

    Large tensors then also begin on a page, which keeps glibc from filling the gaps between them with small blocks.
    Call it early: torch reads the variable once, when it allocates its first tensor.
    """
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def start_copy(values: Tensor, device: torch.device) -> Tensor:
    """Copy from the host to `device` through pinned memory, so that the host does not wait for the device."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)`, by memmove where that is faster.

    On one thread libc copies a third faster than torch, because it does not read the memory that it overwrites.
    """
    alike = target.is_contiguous() and source.is_contiguous() and target.dtype == source.dtype
    plain = target.is_cpu and source.is_cpu and not (source.is_conj() or source.is_neg())
    if (
        alike
        and plain
        and target.shape == source.shape
        and target.nbytes > 1 << 16
        and torch.get_num_threads() == 1
    ):
        ctypes.memmove(target.data_ptr(), source.data_ptr(), target.nbytes)
        return target
    return target.copy_(source)


def advise(dense: Tensor, advice: int) -> None:
    """Call `madvise` on the pages that lie entirely within a dense tensor."""
    start = -(-dense.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (dense.data_ptr() + dense.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)


def give_back_pages(unneeded: Tensor) -> None:
    """Free the pages that lie entirely within a dense tensor in shared memory. They read as zeros afterwards."""
    advise(unneeded, mmap.MADV_REMOVE)


def die_with_parent(parent: int) -> None:
    """Have Linux kill this process when its parent dies, and exit now if `parent` has died already."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
