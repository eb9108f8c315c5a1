"""The groups that a layout needs."""

from collections.abc import Collection

import torch

from oarlock.comm.group import Group
from oarlock.comm.world import World
from oarlock.config.layout import Layout, choices, divisors
from oarlock.errors import BadInput


class Mesh:
    def __init__(self, world: World, layout: Layout) -> None:
        self.world, self.layout = world, layout.over(world.size)
        rank_groups = self.layout.rank_groups
        if any(len({world.hosts[rank] for rank in team}) > 1 for team in rank_groups("tp")):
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
        """Of the ranks that see the same samples, one counts their loss and metrics."""
        return self.place["tp"] == 0 and self.place["pp"] == self.layout.pp - 1

    def among_pipeline_ranks(self, places: Collection[int]) -> Group:
        """Joins these ranks of each pipeline. Any other rank is left by itself."""
        rank_groups = []
        for pipeline in self.layout.rank_groups("pp"):
            rank_groups.append([rank for place, rank in enumerate(pipeline) if place in places])
            rank_groups += [[rank] for place, rank in enumerate(pipeline) if place not in places]
        return self.world.group("ties", rank_groups)
