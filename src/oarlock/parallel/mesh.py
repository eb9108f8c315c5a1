"""The rank groups of a layout, and the choices that depend on the kind of device."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from oarlock.comm.group import Group
from oarlock.comm.world import World
from oarlock.config.layout import Layout, choices, divisors
from oarlock.errors import BadInput


@dataclass(frozen=True)
class DevicePolicy:
    """What is done differently on GPUs. No choice changes the result, so tests can switch each on for CPU ranks."""

    defer_host_reads: bool = False
    """Statistics stay tensors until the step's one read, and checks that would wait for the device are left out."""
    native_fsdp_collectives: bool = False
    """FSDP uses torch's own collectives, also between replicas, and prefetches the next unit."""
    reduce_once: bool = False
    """zero=2 keeps unsharded gradients until a step's last micro-batch, if they take little of the memory."""
    overlap_gather: bool = False
    """zero=1 all-gathers the new weights during the next forward pass."""
    connect_early: bool = False
    """Pipeline neighbours exchange a tensor at the start, because NCCL blocks at a pair's first transfer."""
    fixed_order: bool = False
    """All ranks keep one order of transfers and collectives, also between groups, because NCCL's kernels block."""
    loader_workers: bool = False
    """Spare cores load data, unless the user sets `workers`."""
    prepare_on_device: bool = False
    """Built-in data sets send their images as bytes, and normalise them on the device."""
    tune_convolutions: bool = False
    """cuDNN searches for its fastest kernels, and convolutions get channels-last inputs, where those pay."""
    tune_allocator: bool = False
    """Activations lie on glibc's heap, so its thresholds matter."""
    experimental: bool = False
    """What only a GPU can run, and none has yet: a copy stream, pinned saves, SyncBatchNorm's kernels and nvJPEG."""


CPU_POLICY = DevicePolicy(tune_allocator=True)
GPU_POLICY = DevicePolicy(
    defer_host_reads=True,
    native_fsdp_collectives=True,
    reduce_once=True,
    overlap_gather=True,
    connect_early=True,
    fixed_order=True,
    loader_workers=True,
    prepare_on_device=True,
    tune_convolutions=True,
)


def policy_for(device: torch.device) -> DevicePolicy:
    if device.type != "cuda":
        return CPU_POLICY
    return (
        replace(GPU_POLICY, experimental=True)
        if os.environ.get("OARLOCK_EXPERIMENTAL") == "1"
        else GPU_POLICY
    )


class Mesh:
    """This rank's place along each axis of the layout, and its group for each."""

    def __init__(self, world: World, layout: Layout) -> None:
        self.world, self.layout = world, layout.over(world.size)
        self.policy = policy_for(world.device)
        rank_groups = self.layout.rank_groups
        if any(len({world.hosts[rank] for rank in ranks}) > 1 for ranks in rank_groups("tp")):
            fewest = min(world.hosts.count(host) for host in world.hosts)
            raise BadInput(
                f"tp={layout.tp} would reach across hosts, where its traffic is far too slow; with {fewest} "
                f"ranks on a host, use tp={choices(divisors(fewest))}, and pp or zero=3 between hosts"
            )
        self.place = self.layout.place(world.rank)
        self.data = world.group("data", rank_groups("replica", "shard"))
        """The ranks that see different data, for the task's own collectives."""
        self.gradients = world.group("gradients", rank_groups("shard"))
        """Those that sum gradients during backward: all of `data`, unless the sharding is hybrid."""
        # NCCL connects a group at its first use, and blocks meanwhile. That must not be inside a backward pass.
        self.gradients.all_reduce(torch.zeros(1, device=world.device))
        self.replicas = world.group("replicas", rank_groups("replica"))
        self.tensor = world.group("tensor", rank_groups("tp"))

    @property
    def reports(self) -> bool:
        """Whether this rank counts the loss and the metrics, of those that see the same samples."""
        return self.place["tp"] == 0 and self.place["pp"] == self.layout.pp - 1

    @property
    def first_reporter(self) -> int:
        """The rank that speaks for the last pipeline stage."""
        return self.layout.rank_groups("pp")[0][-1]

    def say_for_stage(self, remark: str) -> None:
        """Print once what only the ranks of this pipeline stage know."""
        self.world.say_once(remark, self.layout.rank_groups("pp")[0][self.place["pp"]])

    def among_pipeline_ranks(self, places: Collection[int]) -> Group:
        """Joins these ranks of each pipeline. Any other rank is left by itself."""
        rank_groups = []
        for pipeline in self.layout.rank_groups("pp"):
            rank_groups.append([rank for place, rank in enumerate(pipeline) if place in places])
            rank_groups += [[rank] for place, rank in enumerate(pipeline) if place not in places]
        return self.world.group("ties", rank_groups)
