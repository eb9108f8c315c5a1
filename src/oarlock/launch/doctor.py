"""`oarlock doctor`: start the ranks that a job would have, check their machines, and measure their links."""

import os
import platform
import shutil
import socket
import sys
from dataclasses import asdict
from functools import partial
from typing import Any

import psutil
import torch

from oarlock.comm import host
from oarlock.comm.world import World, launched_size
from oarlock.config.training import Values
from oarlock.errors import BadInput
from oarlock.launch import launcher
from oarlock.planner import microbenchmarks
from oarlock.training import consistency
from oarlock.training.trainer import join
from oarlock.version import __version__

_SHARED_MEMORY = "/dev/shm"
_LARGE_BYTES, _LEAST_SHARED_BYTES = 16 << 20, 256 << 20


def examine(explicit: Values) -> dict[str, Any]:
    """Start the ranks, by default one for each GPU or two on the CPU, and return their findings as JSON data."""
    if not explicit.keys() & {"nproc", "nnodes", "hosts", "hostfile"} and not launched_size():
        gpus = 0 if explicit.get("device") == "cpu" else torch.cuda.device_count()
        explicit = explicit | {"nproc": gpus or 2}
    found: dict[str, Any] = launcher.start(partial(_examine, explicit), explicit, ["doctor"])
    return found


def _examine(explicit: Values) -> dict[str, Any]:
    """What each rank runs."""
    world = join(explicit)
    host.share_cores(world.local_size, explicit.get("threads"), world.cores)
    ranks = world.everyone.all_gather_json(_machine(world))
    firsts = [rank for rank, each in enumerate(world.hosts) if world.hosts.index(each) == rank]
    machines = [ranks[rank] | {"first_rank": rank} for rank in firsts]
    peers = sorted({*firsts, 1} - {0}) if world.size > 1 else []
    links = [_link(world, peer) for peer in peers]
    problems = _problems(machines)
    if "output_dir" in explicit:
        try:
            consistency.check_shared_folder(world, explicit["output_dir"], always=True)
        except BadInput as error:
            problems.append(str(error))
    return {
        "machines": machines,
        "links": links,
        "all_reduce": _all_reduce(world),
        "hardware": asdict(microbenchmarks.measure(world)),
        "transport": world.transport,
        "problems": problems,
    }


def _machine(world: World) -> dict[str, Any]:
    on_gpu = world.device.type == "cuda"
    return {
        "name": socket.gethostname(),
        "ranks": world.local_size,
        "device": torch.cuda.get_device_name(world.device) if on_gpu else "cpu",
        "device_memory": torch.cuda.get_device_properties(world.device).total_memory if on_gpu else None,
        "cores": host.cores(),
        "memory": psutil.virtual_memory().total,
        "shared_memory": _free_shared_memory(),
        "interface": os.environ.get("GLOO_SOCKET_IFNAME"),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "oarlock": __version__,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if on_gpu else None,
    }


def _free_shared_memory() -> int | None:
    """Free bytes in /dev/shm. None on other systems than Linux, which have no such folder and need none."""
    if sys.platform != "linux":
        return None
    try:
        return shutil.disk_usage(_SHARED_MEMORY).free
    except OSError:
        return 0


def _problems(machines: list[dict[str, Any]]) -> list[str]:
    """Versions or devices that differ between hosts, and hosts that are short of shared memory."""
    problems = [
        f"the hosts differ in {name}: {', '.join(sorted(found))}"
        for name in ("python", "torch", "nccl", "device")
        if len(found := {str(machine[name]) for machine in machines}) > 1
    ]
    return problems + [
        f"{machine['name']} has {machine['shared_memory'] / 2**20:,.0f} MiB free in {_SHARED_MEMORY}, too little "
        "for ranks and loader workers; in Docker, raise --shm-size"
        for machine in machines
        if machine["shared_memory"] is not None and machine["shared_memory"] < _LEAST_SHARED_BYTES
    ]


def _link(world: World, peer: int) -> dict[str, Any]:
    """Measure latency and bandwidth by a ping-pong between rank 0 and `peer`, while the other ranks are idle."""
    group = world.everyone

    def echo(tensor: torch.Tensor) -> None:
        if world.rank == 0:
            group.send(tensor, peer)
            group.receive(tensor, peer)
        elif world.rank == peer:
            group.receive(tensor, 0)
            group.send(tensor, 0)

    small, large = (
        microbenchmarks.seconds(
            partial(echo, torch.zeros(size, dtype=torch.uint8, device=world.device)), world.device, repeats
        )
        / 2
        for size, repeats in ((1, 50), (_LARGE_BYTES, 3))
    )
    small, large = group.all_gather_json([small, large])[0]
    return {"peer": peer, "latency": small, "bytes_per_second": _LARGE_BYTES / large}


def _all_reduce(world: World) -> dict[str, float] | None:
    if world.size == 1:
        return None
    small, large = (
        microbenchmarks.seconds(
            partial(world.everyone.all_reduce, torch.zeros(size // 4, device=world.device)),
            world.device,
            repeats,
        )
        for size, repeats in ((4, 50), (_LARGE_BYTES, 3))
    )
    return {"latency": small, "bytes_per_second": _LARGE_BYTES / large}
