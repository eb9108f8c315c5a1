"""Before the first step on GPUs: start CUDA, give each rank a GPU of its own, and connect NCCL.

Each of these fails on some cluster, and torch's errors then do not say what to do.
"""

import contextlib
import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from oarlock.comm import host
from oarlock.comm.group import Group
from oarlock.errors import TrainingFailed

SITE_NCCL_FILE = Path("/etc/nccl.conf")


def are_wanted(asked: str) -> bool:
    """Whether `--device` means a GPU here. They are counted by NVML, which works with any driver."""
    return asked != "cpu" and torch.cuda.device_count() > 0


def failure_to_start(device: torch.device | None = None) -> str | None:
    """Start CUDA and, if `device` is given, run a kernel on it. Returns the message for the user if that fails."""
    try:
        torch.cuda.init()
        if device:
            torch.cuda.set_device(device)
            torch.ones(1, device=device).item()
    except RuntimeError as error:
        return (
            f"{socket.gethostname()} has a GPU, but torch {torch.__version__} cannot use it: {_first_line(error)}\n"
            f"This torch needs an NVIDIA driver for CUDA {torch.version.cuda}; nvidia-smi shows the driver's CUDA "
            "version, and who else uses the GPU. Update the driver, install a torch that was built for this driver "
            "and GPU, or use --device cpu"
        )
    return None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


class View(NamedTuple):
    """What one rank knows of its GPUs."""

    machine: str
    uuids: list[str]
    """The ids of the GPUs that it sees, from the one that `--device` names on."""
    local_rank: int | None


def view(asked: str) -> View:
    first, count = int(asked.partition(":")[2] or 0), torch.cuda.device_count() if are_wanted(asked) else 0
    uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in range(first, count)]
    local_rank = os.environ.get("LOCAL_RANK", "")
    # Containers on one machine share its boot id, and may see the same GPUs.
    return View(host.identity().split()[0], uuids, int(local_rank) if local_rank.isdecimal() else None)


def place(views: Sequence[View], rank: int) -> tuple[int, int]:
    """Which of its GPUs a rank takes, and how many of them it must have.

    That is LOCAL_RANK, if it gives each rank on the machine another GPU. Otherwise the ranks that see the same GPUs
    take them in turn.
    """
    mine = views[rank]
    beside = [each for each in views if each.machine == mine.machine]
    named = {
        each.uuids[each.local_rank]
        for each in beside
        if each.local_rank is not None and each.local_rank < len(each.uuids)
    }
    if mine.local_rank is not None and len(named) == len(beside):
        return mine.local_rank, mine.local_rank + 1
    sharing = [(each.machine, each.uuids) == (mine.machine, mine.uuids) for each in views]
    return sum(sharing[:rank]), sum(sharing)


def connect(group: Group, device: torch.device, views: Sequence[View]) -> None:
    """Run NCCL's first collective, which is when it finds out whether the GPUs can reach each other."""
    try:
        group.all_reduce(one := torch.ones(1, device=device))
        one.item()
    except RuntimeError as error:
        advice = "run with NCCL_DEBUG=INFO for the cause; between hosts, --interface chooses the network"
        if len({(each.machine, *each.uuids) for each in views}) > len({each.machine for each in views}):
            advice = (
                "ranks on one machine do not see each other's GPUs, as under Slurm's --gpus-per-task. Ask for "
                "--gpus-per-node instead, or add --gpu-bind=none. Failing that, NCCL_P2P_DISABLE=1 with "
                "NCCL_SHM_DISABLE=1 goes through the network, which is slower"
            )
        raise TrainingFailed(
            f"NCCL cannot connect the ranks: {str(error).strip()}\nTo fix it: {advice}"
        ) from None


def nccl_is_told(name: str) -> bool:
    """Whether a setting is in the environment or in one of NCCL's files. Setting the variable would override those."""
    own = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")  # noqa: PTH111
    for path in (Path(own), SITE_NCCL_FILE):
        with contextlib.suppress(OSError):
            if any(line.startswith(f"{name}=") for line in path.read_text(errors="replace").splitlines()):
                return True
    return name in os.environ
