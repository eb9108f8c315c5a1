"""What this rank holds of a laid-out model, and what its optimizer updates."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oarlock import torch_private
from oarlock.comm.compression.compressor import Compressor, Method, bytes_of_all_reduce
from oarlock.comm.shm.group import SharedMemoryGroup
from oarlock.errors import BadInput, listing
from oarlock.parallel.buffers import Buffers
from oarlock.parallel.ddp import Replicas
from oarlock.parallel.fsdp import local
from oarlock.parallel.grad_sync import Gradients, Team
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.offload import HostCopies
from oarlock.parallel.optimizer_sharding import Reach, checked_reach, repoint
from oarlock.parallel.parallelize import Options, Placement
from oarlock.parallel.rng import BlockSeeds
from oarlock.parallel.spec import is_within, tensors_of
from oarlock.parallel.towers import Towers
from oarlock.parallel.usage_check import UsageCheck
from oarlock.parallel.zero1 import SplitUpdate
from oarlock.shards import ModelState, Part, Region, Span

# CPU ranks that share memory split the update of a model this large, as under zero=1, because it is faster.
WORTH_SPLITTING_BYTES = 4 << 20


class LaidOut:
    def __init__(self, model: nn.Module, placement: Placement, mesh: Mesh, options: Options) -> None:
        self.model, self._placement, self._mesh, self._options = model, placement, mesh, options
        self.plain, self.pipeline, self.sharding = placement.plain, placement.pipeline, placement.sharding
        self._keys = [
            key for key in self.plain.shapes if key not in self.plain.aliases and placement.holds(key)
        ]
        self._sharded = self.sharding.parameters if self.sharding else {}
        self._owners = self._deal_replicated_tensors()
        self._parameters = {name: each for name, each in model.named_parameters() if placement.holds(name)}
        self._frozen = {name: each for name, each in self._parameters.items() if not each.requires_grad}
        self.trainable = {
            name: part
            for name, parameter in self._parameters.items()
            if parameter.requires_grad and (part := self._part(name, parameter)).tensor.numel()
        }
        """The tensors that get gradients and updates on this rank."""
        self.optimized = self.trainable
        """The optimizer's own view of them, which under offloading is a copy on the host."""
        self._around_update: list[SplitUpdate | HostCopies] = []
        self.gradients = self._route_gradients()
        self.buffers = Buffers(model, set(self._keys), mesh.data)
        self.seeds = BlockSeeds(model, placement.pieces, mesh.world.device)
        at_risk = (placement.tensor or self.sharding) and not options.compile
        self.first_pass = UsageCheck(model, placement.tensor, self.sharding) if at_risk else None
        """None from the first update on."""
        self.towers = Towers(model, options.towers, set(self._keys), self.buffers) if options.towers else None
        self.compressor: Compressor | None = None
        self.compressed: dict[str, Region] = {}
        """The part of each gradient that the compressor sums."""
        self._plain_bytes = 0.0

    def _deal_replicated_tensors(self) -> dict[str, int]:
        tensors, loads, owners = tensors_of(self.model), [0] * self._mesh.data.size, {}
        for key in (key for key in self._keys if key not in self._sharded):
            owners[key] = owner = loads.index(min(loads))
            loads[owner] += tensors[key].numel()
        return owners

    def _first_copy(self, key: str) -> bool:
        """Whether no rank along the tensor and pipeline axes has a better claim to the same values."""
        split, place = self._placement.tensor, self._mesh.place
        along_tensor = place["tp"] == 0 or (split is not None and key in split.regions)
        return along_tensor and place["pp"] == self._placement.holders[key][-1]

    def _part(self, key: str, tensor: Tensor) -> Part:
        split, mesh = self._placement.tensor, self._mesh
        region = (split.regions.get(key) if split else None) or Region.whole(self.plain.shapes[key])
        if self.sharding and key in self._sharded:
            owned = self._first_copy(key) and mesh.replicas.rank == 0
            return Part(local(self._sharded[key]), region.take(0, [self.sharding.rows(key)]), owned)
        return Part(tensor, region, self._first_copy(key) and self._owners[key] == mesh.data.rank)

    def _route_gradients(self) -> Gradients:
        mesh, holders, bucket_bytes = self._mesh, self._placement.holders, self._options.bucket_mb * 2**20
        trainable = {name: each for name, each in self._parameters.items() if each.requires_grad}
        rank_groups: list[Team] = [(mesh.replicas, list(trainable))] if mesh.replicas.size > 1 else []
        tied = [name for name in self.plain.trainable if len(holders[name]) > 1]
        for places in sorted({tuple(holders[name]) for name in tied}):
            rank_groups.append(
                (mesh.among_pipeline_ranks(places), [name for name in tied if tuple(holders[name]) == places])
            )
        unsharded = {name: each for name, each in trainable.items() if name not in self._sharded}
        seen_by_autograd = {
            name: self.sharding.gathered.get(name, each) if self.sharding else each
            for name, each in trainable.items()
        }
        if self._placement.tensor:
            self._placement.tensor.sum_partial_gradients(seen_by_autograd)
        replicas = Replicas(unsharded, mesh.gradients, bucket_bytes, set(tied))
        return Gradients(seen_by_autograd, replicas, self.sharding, rank_groups, bucket_bytes)

    def state(self) -> ModelState:
        if self.sharding:
            self.sharding.release()
        tensors = tensors_of(self.model)
        parts = {key: self._part(key, tensors[key]) for key in self._keys}
        extra = {key: module.get_extra_state() for key, module in self._modules_with_extra_state().items()}
        return ModelState(self.plain.shapes, self.plain.aliases, parts, extra)

    def gradient_state(self) -> ModelState:
        """The last step's gradients, as the optimizer got them."""
        parts = {
            name: replace(part, tensor=self.gradients.sums[name]) for name, part in self.trainable.items()
        }
        return ModelState({name: self.plain.shapes[name] for name in self.plain.trainable}, {}, parts)

    def load_extra_state(self, extra: Mapping[str, Any]) -> None:
        for key, module in self._modules_with_extra_state().items():
            if key in extra:
                module.set_extra_state(extra[key])

    def _modules_with_extra_state(self) -> dict[str, nn.Module]:
        stages = self.pipeline.stages[self.pipeline.rank :: self.pipeline.ranks] if self.pipeline else []
        elsewhere = set(self._placement.pieces if stages else ()).difference(
            *(stage.pieces for stage in stages)
        )
        return {
            key: self.model.get_submodule(key.rpartition(".")[0])
            for key in self.plain.extra_keys
            if not any(is_within(key, piece) for piece in elsewhere)
        }

    def adopt(self, optimizer: Optimizer, built_in: bool) -> None:
        """Point the optimizer at plain local tensors. It then works alike in every layout, fused or not."""
        mesh, layout = self._mesh, self._mesh.layout
        large = sum(part.tensor.nbytes for part in self.trainable.values()) >= WORTH_SPLITTING_BYTES
        in_buckets = self._options.compression and not layout.zero
        for_speed = built_in and large and isinstance(mesh.gradients, SharedMemoryGroup) and not in_buckets
        splits = mesh.gradients.size > 1 and not self.sharding and (layout.zero == 1 or for_speed)
        allowed = Reach.TENSOR if splits or layout.pp > 1 else Reach.MODEL
        allowed = Reach.ELEMENT if self.sharding or layout.tp > 1 else allowed
        reach = checked_reach(optimizer, allowed, layout)
        whole = self.trainable
        rows = self._split_update(by_rows=reach is Reach.ELEMENT) if splits else {}
        summed = self.trainable if layout.zero else whole
        self._plain_bytes = bytes_of_all_reduce(
            sum(part.tensor.nbytes for part in summed.values()), layout.copies
        )
        if self._options.compression:
            self._compress(self._options.compression)
        self.optimized = self.trainable
        if self._options.offload == "optimizer":
            self._around_update.append(copies := HostCopies(self.trainable))
            self.optimized = copies.parts
        repoint(
            optimizer,
            {self._parameters[name]: (part.tensor, rows.get(name)) for name, part in self.optimized.items()},
        )

    def _compress(self, method: Method) -> None:
        mesh, split, hybrid = self._mesh, self._placement.tensor, self._mesh.layout.zero > 0
        group = mesh.world.plain_group(
            "compression", mesh.layout.rank_groups("replica" if hybrid else "shard")
        )
        self.compressor = Compressor(group, method, mesh.world.device)
        self.compressed = {name: part.region for name, part in self.trainable.items()}
        # Ranks outside the group hold these too, and rounding would let their copies drift apart.
        exact = {
            name
            for name in self.trainable
            if (split and name not in split.regions) or (self.sharding and name not in self._sharded)
        }
        if hybrid:
            shards = {name: part.tensor.detach() for name, part in self.trainable.items()}
            self.gradients.compress_between_replicas(self.compressor, shards, exact)
        else:
            self.gradients.compress_within_buckets(self.compressor, exact)

    def place_among_holders(self, name: str) -> tuple[int, int]:
        """This rank's place among the ranks of its pipeline that hold a tensor, and their number."""
        holders = self._placement.holders[name]
        return holders.index(self._mesh.place["pp"]), len(holders)

    @property
    def bytes_sent(self) -> float:
        """Of gradients, in the last step, to the other copies of this rank's part of the model."""
        return self.compressor.sent if self.compressor else self._plain_bytes

    def device_of(self, micro_batch: int) -> torch.device:
        return self.towers.device_of(micro_batch) if self.towers else self._mesh.world.device

    def begin_passes(self) -> None:
        self.buffers.begin_step()
        if self.towers:
            self.towers.begin()

    @contextmanager
    def running(self, micro_batch: int) -> Iterator[None]:
        """Under towers, the model is the one that this micro-batch is dealt to."""
        if self.towers is None:
            yield
            return
        own = self.seeds.device, self.buffers
        try:
            with self.towers.running(micro_batch) as (self.seeds.device, self.buffers):
                yield
        finally:
            self.seeds.device, self.buffers = own

    def _split_update(self, by_rows: bool) -> dict[str, Span | None]:
        """Narrow `trainable` to this rank's share. Returns the rows that it has of each parameter."""
        self._around_update.append(
            split := SplitUpdate(self.gradients.replicas, self._mesh.gradients, by_rows)
        )
        whole, self.trainable = self.trainable, {}
        for name, (weight, rows) in split.mine.items():
            region = whole[name].region.take(0, [rows]) if rows else whole[name].region
            self.trainable[name] = Part(
                weight, region, self._first_copy(name) and self._mesh.replicas.rank == 0
            )
        return {name: rows for name, (_, rows) in split.mine.items()}

    def begin_gradients(self) -> None:
        if thawed := [name for name, parameter in self._frozen.items() if parameter.requires_grad]:
            raise BadInput(
                f"{listing(thawed)} became trainable after the model was laid out, so no rank would share their "
                "gradients; leave them trainable in model() and freeze them afterwards, or start a new run"
            )
        for part in self.trainable.values():
            part.tensor.grad = None
        self.gradients.begin_step()

    def squared_gradient_norm(self) -> Tensor | float:
        """This rank's share of it."""
        return self.gradients.squared_norm([name for name, part in self.trainable.items() if part.owned])

    @contextmanager
    def updating(self, unused: list[str], factor: float) -> Iterator[None]:
        """Hand the optimizer its gradients, times `factor`; afterwards, give all ranks the new weights."""
        # As in one process, an unused parameter has no gradient, so momentum and decay leave it alone.
        gradients = {name: self.gradients.sums[name] for name in self.trainable.keys() - unused}
        for name in self.compressor.residuals.keys() & unused if self.compressor else ():
            assert self.compressor
            self.compressor.take_back(name, self.gradients.sums[name] / self.place_among_holders(name)[1])
        if gradients and not math.isclose(factor, 1, rel_tol=1e-15):
            torch_private.multiply_all(list(gradients.values()), factor)
        for name, part in self.trainable.items():
            part.tensor.grad = gradients.get(name)
        for helper in self._around_update:
            helper.before_update()
        yield
        self.first_pass = None
        for helper in reversed(self._around_update):
            helper.after_update()

    def end_step(self) -> None:
        """Forget what recomputation needed."""
        self.seeds.end_step()
        if self._placement.tensor:
            self._placement.tensor.randomness.end_step()
            self._placement.tensor.forget_spread()

    def close(self) -> None:
        if self.compressor:
            self.compressor.close()
        self.gradients.remove()
        self.seeds.remove()
