"""What a silo reports about its machine, for `fed status`. The learners and the heartbeat thread both use it."""

import contextlib
import platform
import subprocess

import psutil
import torch

from oarlock.comm import host
from oarlock.federation.protocol import Usage
from oarlock.version import __version__


def description(device: torch.device) -> str:
    """The system, the processor or GPU, and the versions of torch and Oarlock, in one line."""
    processor = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{host.cores()} cores"
    return f"{platform.system()} {platform.machine()}, {processor}, torch {torch.__version__}, Oarlock {__version__}"


def usage(on_gpu: bool) -> Usage:
    """The current CPU and memory load, and the GPUs' if nvidia-smi gives it."""
    memory = psutil.virtual_memory()
    found = Usage(cpu=psutil.cpu_percent(), memory=memory.total - memory.available, memory_total=memory.total)
    query = ["nvidia-smi", "--query-gpu=utilization.gpu,memory.used", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        lines = subprocess.check_output(query, text=True, timeout=3).splitlines() if on_gpu else []
        busy, used = zip(*(map(float, line.split(",")) for line in lines), strict=True)
        found.gpu, found.gpu_memory = sum(busy) / len(busy), sum(used) * 2**20
    return found
