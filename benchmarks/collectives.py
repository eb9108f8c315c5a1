"""Shared-memory collectives beside torch's on gloo: float32, CPU ranks on one host, one thread a rank.

The size is that of the whole tensor: the input of a reduction, the output of a gather. Contenders take turns,
and a turn lasts until its slowest rank is done.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from measuring import ratio

from oarlock import comm
from oarlock.comm import host
from oarlock.comm.api import external_groups
from oarlock.launch import local

GLOO, IN_PLACE, PUBLIC = "gloo, preallocated", "Group method, in place", "public call, new result"


def contenders(group, numel):
    whole, share = torch.zeros(numel), torch.zeros(numel // group.size)
    parts = whole.chunk(group.size)
    shared = group.empty(numel, torch.float32, torch.device("cpu"))
    return {
        "all-reduce": {
            GLOO: lambda: dist.all_reduce(whole),
            IN_PLACE: lambda: group.all_reduce(whole),
            f"{IN_PLACE}, shared buffer": lambda: group.all_reduce(shared),
            PUBLIC: lambda: comm.all_reduce(whole),
            f"{PUBLIC}, ring": lambda: comm.all_reduce(whole, algorithm="ring"),
            f"{PUBLIC}, ring, int8": lambda: comm.all_reduce(whole, compress="int8"),
        },
        "reduce-scatter": {
            GLOO: lambda: dist.reduce_scatter_single(share, whole),
            IN_PLACE: lambda: group.reduce_scatter(parts),
            f"{IN_PLACE}, shared buffer": lambda: group.start_reduce_scatter(shared.chunk(group.size))(),
            PUBLIC: lambda: comm.reduce_scatter(whole),
        },
        "all-gather": {
            GLOO: lambda: dist.all_gather_single(whole, share),
            # gloo copies a rank's own share into the output too
            IN_PLACE: lambda: (host.copy_into(parts[group.rank], share), group.all_gather(parts)),
            PUBLIC: lambda: comm.all_gather(share),
        },
    }


def seconds_a_call(group, call, repeats):
    group.barrier()
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    return max(group.announce(round((time.perf_counter() - started) * 1e9))()) / 1e9 / repeats


def measure(sizes, rounds, default_allocator):
    torch.set_num_threads(1)
    if not default_allocator:
        # As in training, and for all contenders: otherwise each new result pays for its page faults.
        host.keep_freed_memory()
    dist.init_process_group("gloo")
    group, rows = external_groups.fastest(dist.group.WORLD), []
    for mebibytes in sizes:
        numel, repeats = mebibytes * 2**18 // group.size * group.size, max(1, 10 // mebibytes)
        for collective, calls in contenders(group, numel).items():
            _warm_up, *turns = (
                {name: seconds_a_call(group, call, repeats) for name, call in calls.items()}
                for _ in range(rounds + 1)
            )
            rows.append((mebibytes, collective, {name: [turn[name] for turn in turns] for name in calls}))
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--mebibytes", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--default-allocator", action="store_true", help="as in a program of your own")
    options = parser.parse_args()
    results = local.run(
        lambda: measure(options.mebibytes, options.rounds, options.default_allocator), options.nproc
    )[0]
    print(
        "| MiB | Collective | Contender | Median, ms | Times gloo's speed (quartiles) |\n|---|---|---|---|---|"
    )
    for mebibytes, collective, times in results:
        for name, seconds in times.items():
            speed = "" if name == GLOO else ratio(times[GLOO], seconds)
            print(
                f"| {mebibytes} | {collective} | {name} | {statistics.median(seconds) * 1e3:.2f} | {speed} |"
            )
