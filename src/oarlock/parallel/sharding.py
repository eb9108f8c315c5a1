"""How each tensor of a model lies on the mesh, before ZeRO divides it further."""

from collections.abc import Mapping
from dataclasses import dataclass

from oarlock.comm.group import Group
from oarlock.parallel.mesh import Mesh
from oarlock.shards import Region


@dataclass(frozen=True)
class Sharding:
    region: Region | None
    """This rank's part of it. None is all, whatever shape a buffer takes later."""
    split_along: tuple[str, ...]
    """The axes whose ranks hold other regions: `tp`, `ep` or none."""
    summed_along: tuple[str, ...]
    """Those along which its gradient is summed during backward, and ZeRO shards it."""
    gradients: Group
    """The ranks along `summed_along`."""
    copies: Group
    """The ranks that hold the same region, apart from those along `tp` and `pp`. Hybrid sharding's replicas count."""


def shardings_of(
    names: list[str], mesh: Mesh, regions: Mapping[str, Mapping[str, Region]]
) -> dict[str, Sharding]:
    """`regions` has, for `tp` and `ep`, the tensors that the axis splits. All ranks call this together."""
    layout, shardings = mesh.layout, {}
    for name in names:
        split = tuple(axis for axis in regions if name in regions[axis])
        summed = layout.gradient_axes(of_experts="ep" in split)
        shardings[name] = Sharding(
            regions[split[-1]][name] if split else None,
            split,
            summed,
            mesh.group("gradients", *summed),
            mesh.group("data", *layout.replica_axes, *summed),
        )
    return shardings
