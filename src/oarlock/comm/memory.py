"""A rank's memory, in bytes: that of tensors on a GPU, and otherwise what the process has resident."""

import re
import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from oarlock.comm import host

_CGROUP = Path("/sys/fs/cgroup")
_STATUS = Path("/proc/self/status")


def in_use(device: torch.device) -> int:
    return (
        torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss
    )


def peak(device: torch.device) -> int:
    """Return the peak since the process began, or since `reset_peak`."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # On Linux, ru_maxrss also holds the peak of the program that started this one, and cannot be reset below it.
    with suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+) kB", _STATUS.read_bytes()):
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak(device: torch.device) -> None:
    """Reset `peak`. On a CPU this works only on Linux."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def release(device: torch.device) -> None:
    """Give back what the allocator keeps for later."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    else:
        host.trim_heap()


def free(device: torch.device, local_size: int) -> int:
    """This rank's share of what is free now, among the `local_size` ranks of its host."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] // -(-local_size // torch.cuda.device_count())
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):
        # memory.current would count the page cache, which the kernel frees when it must.
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        limit = int((_CGROUP / "memory.max").read_text())
        available = min(available, limit - int(used["anon"]) - int(used["shmem"]))
    return available // local_size
