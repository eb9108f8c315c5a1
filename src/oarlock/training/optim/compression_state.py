"""Gradient compression's error feedback in a checkpoint, under the plain model's names, so that any layout can
take it over."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch

from oarlock.checkpoint.folder import Checkpoint
from oarlock.checkpoint.save import Snapshot
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.optimizer_sharding import OptimizerShards
from oarlock.shards import Part, Region
from oarlock.training.state import Stateful

_KIND = "compression"


class CompressionState(Stateful):
    """The residuals that each rank has yet to send, and PowerSGD's bases."""

    def __init__(
        self, shards: OptimizerShards, holders: Mapping[str, Sequence[int]], mesh: Mesh, method: str | None
    ) -> None:
        self._compressor, self._parts = shards.compressor, shards.trainable
        self._holders, self._mesh, self._method = holders, mesh, method if shards.compressor else None

    def _stage(self, name: str) -> int:
        """This rank's place among the ranks of its pipeline that hold a parameter."""
        return self._holders[name].index(self._mesh.place["pp"])

    def _residual_keys(self, name: str) -> Iterator[str]:
        """This rank's own key, and then those of the ranks of a larger job that it takes over."""
        assert self._compressor
        group, method = self._compressor.group, self._compressor.method.name
        places = itertools.count(
            self._stage(name) * group.size + group.rank, len(self._holders[name]) * group.size
        )
        return (f"{name}/{method}-residual-{place}" for place in places)

    def _basis_key(self, name: str) -> str:
        spans = self._parts[name].region.spans
        region = "x".join("+".join(f"{start}:{stop}" for start, stop in each) for each in spans)
        return f"{name}/basis-{self._stage(name)}-{region}"

    def save(self, snapshot: Snapshot) -> None:
        snapshot.training["compress"] = self._method
        if (compressor := self._compressor) is None:
            return
        parts = snapshot.tensors[_KIND] = {}
        for name, residual in compressor.residuals.items():
            parts[next(self._residual_keys(name))] = Part(residual, self._parts[name].region, True)
        for name, basis in compressor.bases.items():
            parts[self._basis_key(name)] = Part(basis, Region.whole(basis.shape), compressor.group.rank == 0)

    def load(self, checkpoint: Checkpoint) -> None:
        """Only the sum of the residuals matters, so another number of ranks can share them out."""
        self.reset()
        before = checkpoint.training.get("compress")
        if before and before != self._method:
            self._mesh.world.say(
                f"the checkpoint was trained with --compress {before}, and this run is not; "
                "what it had left to send is dropped"
            )
        if self._compressor is None:
            return
        stored = checkpoint.tensors(_KIND)
        for name, residual in self._compressor.residuals.items():
            region = self._parts[name].region
            for key in self._residual_keys(name):
                # Another layout may have factored only some shards of this parameter.
                if not stored.holds(key, region.shape):
                    break
                stored.read_into(key, region, unsent := torch.empty_like(residual))
                residual.add_(unsent)
        for name, basis in self._compressor.bases.items():
            if stored.holds(key := self._basis_key(name), basis.shape):
                stored.read_into(key, Region.whole(basis.shape), basis)

    def reset(self) -> None:
        if self._compressor:
            self._compressor.start_afresh()
