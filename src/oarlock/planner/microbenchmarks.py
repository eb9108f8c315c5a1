"""Measure the running ranks' compute, memory and network speeds. All ranks measure at once, as they would train."""

import contextlib
import mmap
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial

import psutil
import torch

from oarlock.comm.compression.compressor import bytes_of_all_reduce
from oarlock.comm.group import Group
from oarlock.comm.world import World
from oarlock.planner.hardware import Hardware, Speeds

_SUM_BYTES, _FRESH_BYTES = 16 << 20, 32 << 20
_CPU = torch.device("cpu")


def seconds(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    """Return the median time of `work`, after one warm-up call."""
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def _flops(world: World, dtype: torch.dtype, side: int, repeats: int) -> float:
    left, right, product = (torch.ones(side, side, dtype=dtype, device=world.device) for _ in range(3))
    world.everyone.barrier()
    return 2 * side**3 / seconds(partial(torch.mm, left, right, out=product), world.device, repeats)


def _bandwidth(world: World, values: int, device: torch.device) -> float:
    first, second = (torch.ones(values, device=device) for _ in range(2))
    world.everyone.barrier()
    return 3 * first.nbytes / seconds(partial(first.add_, second), device, 7)


def _to_host(world: World) -> float:
    on_device, on_host = torch.ones(1 << 24, device=world.device), torch.empty(1 << 24, pin_memory=True)
    world.everyone.barrier()
    return on_host.nbytes / seconds(partial(on_host.copy_, on_device), world.device, 5)


def _first_touch(world: World) -> float:
    """Measure the seconds a byte that page faults cost in newly mapped memory."""

    def touch() -> None:
        with mmap.mmap(-1, _FRESH_BYTES, mmap.MAP_PRIVATE) as fresh:
            if sys.platform == "linux":
                # As sharded ranks do.
                with contextlib.suppress(OSError):
                    fresh.madvise(mmap.MADV_HUGEPAGE)
            fresh[:: mmap.PAGESIZE] = bytes(_FRESH_BYTES // mmap.PAGESIZE)

    world.everyone.barrier()
    return seconds(touch, world.device, 5) / _FRESH_BYTES


def _op_overhead(world: World) -> float:
    """Measure the seconds that it takes to dispatch one operation."""
    weight = torch.ones(1, device=world.device, requires_grad=True)

    def chain() -> None:
        value = weight
        for _ in range(100):
            value = value.sin()
        value.backward()

    # Each sin() is one operation forward, and two backward.
    return seconds(chain, world.device, 5) / 300


def _all_reduce_rate(group: Group, device: torch.device) -> float:
    elapsed = seconds(partial(group.all_reduce, torch.zeros(_SUM_BYTES // 4, device=device)), device, 3)
    return bytes_of_all_reduce(_SUM_BYTES, max(2, group.size)) / elapsed


def measure(world: World) -> Hardware:
    """Run the benchmarks on every rank, and return the worst result of each. All ranks call it together."""
    device, on_gpu = world.device, world.device.type == "cuda"
    hosts = [
        [rank for rank, each in enumerate(world.hosts) if each == host] for host in dict.fromkeys(world.hosts)
    ]
    # A CPU without half-precision units takes seconds over a large matmul.
    half, sides = (torch.float16, (4096, 8192)) if on_gpu else (torch.bfloat16, (768, 256))
    mine = Speeds(
        _flops(world, torch.float32, sides[0], 40),
        _flops(world, half, sides[1], 7),
        # Together, the ranks of a host must overflow its caches.
        _bandwidth(world, 1 << 26 if on_gpu else max(1 << 22, (1 << 26) // world.local_size), device),
        _op_overhead(world),
        within := _all_reduce_rate(world.group("host", hosts), device),
        _all_reduce_rate(world.everyone, device) if len(hosts) > 1 else within,
        seconds(partial(world.everyone.all_reduce, torch.zeros(1, device=device)), device, 20),
        0.0 if on_gpu else _first_touch(world),
    )
    if on_gpu:
        mine = replace(
            mine, to_host=_to_host(world), of_host=_bandwidth(world, 1 << 24, _CPU) * world.local_size
        )
    memory = (
        torch.cuda.get_device_properties(device).total_memory
        if on_gpu
        else psutil.virtual_memory().total / world.local_size
    )
    found = world.everyone.all_gather_json(
        asdict(mine) | {"memory": memory, "of_a_host": psutil.virtual_memory().total}
    )
    times = ("call", "latency", "first_touch")
    slowest = {name: (max if name in times else min)(each[name] for each in found) for name in found[0]}
    name = torch.cuda.get_device_name(device) if on_gpu else "CPU"
    memory, of_a_host = slowest.pop("memory"), slowest.pop("of_a_host")
    return Hardware(
        f"measured on {name}", on_gpu, world.size, max(map(len, hosts)), memory, Speeds(**slowest), of_a_host
    )
