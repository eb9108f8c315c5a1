"""The device mesh of a layout, its rank groups, and the choices that depend on the kind of device.

The axes are `pp`, `dp_replicate`, `dp_shard`, `ep`, `cp` and `tp`. Three sets of ranks differ once there is `cp` or
`ep`: those that load other samples (`data`), those that sum a gradient (`gradients`), and those whose losses are
summed (`reports`).
"""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from oarlock.comm.group import Group
from oarlock.comm.world import World
from oarlock.config.layout import DATA_AXES, Layout, choices, divisors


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
    """What only a GPU can run, and none has yet: a copy stream, pinned saves, SyncBatchNorm, nvJPEG, async TP."""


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
        self._groups: dict[tuple[str, tuple[str, ...]], Group] = {}
        self.place = self.layout.place(world.rank)
        self._warn_if_tp_spans_hosts()
        self.data = self.group("data", *DATA_AXES)
        """The ranks that load other samples, for the task's own collectives."""
        self.gradients = self.group("gradients", *self.layout.gradient_axes())
        """The ranks that sum a gradient during backward, and that ZeRO shards over."""
        self.expert_gradients = self.group("gradients", *self.layout.gradient_axes(of_experts=True))
        """The same for an expert, which only some of `gradients` hold."""
        self.replicas = self.group("dp_replicate", *self.layout.replica_axes)
        """The ranks that hold the same shards under hybrid sharding."""
        self.copies = self.group("data", *self.layout.replica_axes, *self.layout.gradient_axes())
        """The ranks that hold a dense weight, or shards of it: `data`, and the ranks along `cp`."""
        self.experts, self.context, self.tensor = (self.group(axis, axis) for axis in ("ep", "cp", "tp"))
        # NCCL connects a group at its first use, and blocks meanwhile. That must not be inside a backward pass.
        for group in dict.fromkeys([self.gradients, self.expert_gradients]):
            group.all_reduce(torch.zeros(1, device=world.device))

    def group(self, purpose: str, *axes: str) -> Group:
        """The ranks that differ from this one only along `axes`. All ranks make their first call together."""
        key = purpose, axes
        if key not in self._groups:
            self._groups[key] = self.world.group(purpose, self.layout.rank_groups(*axes))
        return self._groups[key]

    @cached_property
    def device_mesh(self) -> DeviceMesh:
        """torch's mesh over the same process groups, with each axis that has several ranks."""
        axes = tuple(axis for axis, size in self.layout.sizes.items() if size > 1)
        groups = [self.group("gradients" if axis == "dp_shard" else axis, axis) for axis in axes]
        return self._named(axes, groups, list(range(self.world.size)))

    def for_fsdp(self, axes: tuple[str, ...], with_replicas: bool) -> DeviceMesh:
        """The slice of `device_mesh` that shards along `axes`, which are flattened into one if there are several."""
        outer = self.layout.replica_axes if with_replicas else ()
        if self.layout.size(*axes) == self.layout.sizes["dp_shard"]:
            return self.device_mesh[*outer, "dp_shard"]
        groups = [*(self.replicas for _ in outer), self.group("gradients", *axes)]
        ranks = next(each for each in self.layout.rank_groups(*outer, *axes) if self.world.rank in each)
        return self._named((*outer, "_".join(axes)), groups, ranks)

    def _named(self, names: tuple[str, ...], groups: list[Group], ranks: list[int]) -> DeviceMesh:
        process_groups: Any = [group.process_group for group in groups]
        grid = torch.tensor(ranks, dtype=torch.int).view([group.size for group in groups])
        return DeviceMesh.from_group(process_groups, self.world.device.type, grid, mesh_dim_names=names)

    def _warn_if_tp_spans_hosts(self) -> None:
        hosts = self.world.hosts
        if any(len({hosts[rank] for rank in ranks}) > 1 for ranks in self.layout.rank_groups("tp")):
            fewest = min(map(hosts.count, set(hosts)))
            self.world.say_once(
                f"tp={self.layout.tp} reaches across hosts, and communicates in every layer; unless their link is as "
                f"fast as a host's own, use tp={choices(divisors(fewest))}, and pp or zero=3 between hosts"
            )

    @property
    def reports(self) -> bool:
        """Whether this rank counts the loss and the metrics, of those that see the same samples."""
        return self.place["tp"] == self.place["cp"] == 0 and self.place["pp"] == self.layout.pp - 1

    @property
    def first_reporter(self) -> int:
        """The rank that speaks for the last pipeline stage."""
        return self.layout.rank_groups("pp")[0][-1]

    def say_for_stage(self, notice: str) -> None:
        """Print once what only the ranks of this pipeline stage know."""
        self.world.say_once(notice, self.layout.rank_groups("pp")[0][self.place["pp"]])

    def among_pipeline_ranks(self, places: Collection[int]) -> Group:
        """Return the group of these ranks of each pipeline. Any other rank gets a group of one."""
        rank_groups = []
        for pipeline in self.layout.rank_groups("pp"):
            rank_groups.append([rank for place, rank in enumerate(pipeline) if place in places])
            rank_groups += [[rank] for place, rank in enumerate(pipeline) if place not in places]
        return self.world.group("ties", rank_groups)
