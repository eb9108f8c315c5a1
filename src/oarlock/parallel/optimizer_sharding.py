"""Point optimizers at the part of the model that this rank updates.

An optimizer is built on the parallel model, and its parameters are then replaced by plain local tensors: FSDP's
shards, zero=1's shares of the buckets, copies on the host, or the whole tensors that this rank owns. It thus works
alike in every layout, fused or not.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from oarlock import torch_private
from oarlock.comm.compression.compressor import Compressor, Method, bytes_of_all_reduce
from oarlock.errors import BadInput
from oarlock.parallel.fsdp import local
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.model import ParallelModel
from oarlock.parallel.offload import HostCopies
from oarlock.parallel.optimizer_needs import OptimizerNeeds
from oarlock.parallel.owners import Owners, Whole
from oarlock.parallel.repointing import StateByParameter, collect_states, repoint
from oarlock.parallel.zero1 import Zero1
from oarlock.shards import ModelState, Part, Span

# CPU ranks that share memory split the update of a model this large, as under zero=1, because it is faster.
WORTH_SPLITTING_BYTES = 4 << 20


class OptimizerShards:
    """The weights that this rank updates. It hands their gradients to the optimizers."""

    def __init__(
        self,
        model: ParallelModel,
        optimizers: Sequence[Optimizer],
        mesh: Mesh,
        built_in: bool,
        offload: bool,
        compression: Method | None,
    ) -> None:
        self.model, self._mesh, self._grad_sync = model, mesh, model.grad_sync
        layout, parameters = mesh.layout, model.trainable
        held = {name: model.part(name, each) for name, each in parameters.items()}
        self.trainable = held = {name: part for name, part in held.items() if part.tensor.numel()}
        """The tensors that get gradients and updates on this rank."""
        self._around_update: list[Zero1 | HostCopies] = []
        is_large = sum(part.tensor.nbytes for part in held.values()) >= WORTH_SPLITTING_BYTES
        in_buckets = compression and not layout.zero
        for_speed = built_in and is_large and mesh.gradients.shares_memory and not in_buckets
        uses_zero1 = mesh.gradients.size > 1 and not model.fsdp and (layout.zero == 1 or for_speed)
        self.is_divided = bool(uses_zero1 or model.is_sharded)
        """The optimizers have only a share of the model."""
        self._needs = needs = OptimizerNeeds(model, optimizers, self.is_divided)
        # Without ZeRO, owners look for a tensor's parts only within their replica.
        self._uses_zero1 = uses_zero1 and bool(layout.zero or not needs.owned)
        self._rows = rows = self._apply_zero1(needs.by_rows.union(needs.owned)) if self._uses_zero1 else {}
        summed = self.trainable if layout.zero else held
        self._plain_bytes = bytes_of_all_reduce(
            sum(part.tensor.nbytes for part in summed.values()), layout.copies
        )
        self.compressor = self._compress(compression) if compression else None
        self.shares = self.trainable
        """`trainable`, or under offloading its copy on the host."""
        if offload:
            self._around_update.append(copies := HostCopies(self.trainable))
            self.shares = copies.parts
        self.owners = self._assign_owners(offload)
        self.optimized = self.shares
        """What the optimizers hold: `shares`, except that a tensor with an owner is whole there, and nowhere else."""
        if self.owners:
            others = {name: part for name, part in self.shares.items() if name not in self.owners.owner}
            self.optimized = others | self.owners.parts
        self._places: dict[Tensor, tuple[Tensor, Span | None]] = {
            parameters[name]: (part.tensor, rows.get(name)) for name, part in self.optimized.items()
        }
        self._optimizers = optimizers
        self.groups: list[dict[str, Any]] = []
        self.held: set[str] = set()
        """The parameters that an optimizer has, on whichever rank."""
        self.held_by: dict[Optimizer, list[str]] = defaultdict(list)
        self.adopt_groups()

    def adopt_groups(self) -> list[list[str]]:
        """Point any new parameter groups at this rank's shares. Returns the names of each one's parameters."""
        if sum(len(each.param_groups) for each in self._optimizers) == len(self.groups):
            return []
        model, found = self.model, []
        model.reshard()
        names = {each: name for name, each in model.module.named_parameters()}
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                if not any(group is each for each in self.groups):
                    found.append(self._adopt(optimizer, group, names))
        self.follow_reload()
        return found

    def _adopt(self, optimizer: Optimizer, group: dict[str, Any], names: Mapping[Any, str]) -> list[str]:
        if not all(each in names for each in group["params"]):
            raise BadInput(
                "the optimizer was given parameters that are not the model's; take them from engine.model"
            )
        held = [names[each] for each in group["params"]]
        if self.groups:
            self._needs.check_added(optimizer, group, held)
        self.held.update(held)
        self.held_by[optimizer] += held
        if isinstance(optimizer, torch.optim.SparseAdam):
            self._track_rows(held)
        of_owners, parameters = {}, dict(zip(held, group["params"], strict=True))
        if self.owners:
            of_owners = collect_states(optimizer, parameters, self.owners, self._rows, self.model.split)
        repoint(optimizer, group, self._places)
        for name, state in of_owners.items():
            optimizer.state[self.optimized[name].tensor] = state
        return held

    def _track_rows(self, names: Sequence[str]) -> None:
        for name in names:
            if name in self.model.split:
                raise BadInput(
                    f"SparseAdam cannot tell which rows of {name} were used, since that is split; drop its rule"
                )
            if name in self.model.trainable:
                self._grad_sync.track_rows(name)

    def follow_reload(self) -> None:
        """Track the groups and state again, after `load_state_dict` has replaced them."""
        shares = {each: share for each, share in self._places.items() if share[0] is not each}
        for optimizer in self._optimizers:
            if shares and type(vars(optimizer).get("state")) is defaultdict:
                optimizer.state = state = StateByParameter(dict, optimizer.state)
                state.shares = shares
        self.groups = [group for each in self._optimizers for group in each.param_groups]

    def _assign_owners(self, offload: bool) -> Owners | None:
        """Give an owner to each tensor that an optimizer needs whole.

        Under zero=0 each data-parallel replica has its own owners, and under hybrid sharding each group.
        """
        mesh, model, needs = self._mesh, self.model, self._needs
        if not needs.wants_whole_tensors or (mesh.layout.tp * mesh.layout.ep == 1 and not model.fsdp):
            return None
        axes = ("dp_shard", "ep", "cp", "tp") if mesh.layout.zero else ("ep", "tp")
        # Stages that need no owners take part in making the groups.
        group, wholes = mesh.group("owners", *axes), {}
        for name in needs.owned:
            shard = local(model.trainable[name])
            device = torch.device("cpu") if offload else shard.device
            wholes[name] = Whole(model.spec.shapes[name], shard.dtype, device)
        return Owners(wholes, needs.costs, self.shares, group, mesh.world.device) if wholes else None

    def _apply_zero1(self, by_rows: Set[str]) -> dict[str, Span | None]:
        """Narrow `trainable` to this rank's share. Returns the rows that it has of each parameter."""
        held, trainable, kept_rows = self.trainable, dict(self.trainable), {}
        for reducer in (each for each in self._grad_sync.reducers if each.buckets):
            self._around_update.append(zero1 := Zero1(reducer, by_rows, self.model.arrivals))
            for name in reducer.parameters:
                trainable.pop(name, None)
            for name, (weight, rows) in zero1.mine.items():
                region = held[name].region.take(0, [rows]) if rows else held[name].region
                owned = self.model.has_first_copy(name) and self._mesh.replicas.rank == 0
                trainable[name], kept_rows[name] = Part(weight, region, owned), rows
        self.trainable = trainable
        return kept_rows

    def _compress(self, method: Method) -> Compressor:
        mesh, tensor, fsdp, is_hybrid = (
            self._mesh,
            self.model.tensor,
            self.model.fsdp,
            self._mesh.layout.zero > 0,
        )
        group = mesh.world.plain_group(
            "compression", mesh.layout.rank_groups(*mesh.layout.replica_axes or mesh.layout.gradient_axes())
        )
        compressor = Compressor(group, method, mesh.world.device)
        # Ranks outside the group hold these too, and rounding would let their copies drift apart.
        exact = {
            name
            for name in self.trainable
            if (tensor and name not in tensor.regions) or (fsdp and name not in fsdp.parameters)
        }
        if is_hybrid:
            shards = {name: part.tensor.detach() for name, part in self.trainable.items()}
            self._grad_sync.compress_between_replicas(compressor, shards, exact)
        else:
            self._grad_sync.compress_within_buckets(compressor, exact)
        return compressor

    @property
    def bytes_sent(self) -> float:
        """The bytes of gradients that this rank sent to its replicas in the last step."""
        return self.compressor.sent if self.compressor else self._plain_bytes

    @property
    def is_on_device(self) -> bool:
        """Whether the update runs on this rank's device, and leaves nothing on the host that depends on its outcome."""
        device = self._mesh.world.device
        is_offloaded = self.shares is not self.trainable
        return not (is_offloaded or self.compressor) and all(
            part.tensor.device == device for part in self.trainable.values()
        )

    def zero_grad(self) -> None:
        for part in self.trainable.values():
            part.tensor.grad = None

    def squared_gradient_norm(self) -> Tensor | float:
        """Return this rank's term of the squared gradient norm."""
        counted = [name for name, part in self.trainable.items() if part.owned and name in self.held]
        return self._grad_sync.squared_norm(counted)

    def run_hooks(self, unscale: float, used: Set[str]) -> None:
        """Pass the whole gradients through the user's hooks. `unscale` turns the sums into true gradients."""
        model, mesh, sums = self.model, self._mesh, self._grad_sync.sums
        for name in (name for name in model.hooks if name in used):
            whole = torch.zeros(
                model.spec.shapes[name], dtype=model.trainable[name].dtype, device=mesh.world.device
            )
            boxes = list(self.trainable[name].region.boxes()) if name in self.trainable else []
            for there, here in boxes:
                whole[there] = sums[name][here]
            if self._uses_zero1 or (model.fsdp and name in model.fsdp.parameters):
                model.shardings[name].gradients.all_reduce(whole)
            for axis in model.shardings[name].split_along:
                mesh.group(axis, axis).all_reduce(whole)
            whole = model.hooks.run(name, whole * unscale) / unscale
            for there, here in boxes:
                sums[name][here] = whole[there]
            self._grad_sync.squares.pop(name, None)

    def gradient_state(self) -> ModelState:
        """The last step's gradients, as the optimizers got them."""
        spec, sums = self.model.spec, self._grad_sync.sums
        parts = {name: replace(part, tensor=sums[name]) for name, part in self.trainable.items()}
        return ModelState({name: spec.shapes[name] for name in spec.trainable}, {}, parts)

    @contextmanager
    def updating(self, scale: Tensor | float, unused: Set[str]) -> Iterator[None]:
        """Hand the optimizers their gradients, times `scale`. Afterwards, give all ranks the new weights."""
        sums = self._grad_sync.sums
        # As in one process, an unused parameter has no gradient, so momentum and decay leave it alone.
        gradients = {name: sums[name] for name in self.trainable if name not in unused}
        if self.compressor:
            for name in self.compressor.residuals.keys() & unused:
                self.compressor.take_back(name, sums[name] / len(self.model.holders[name]))
        if isinstance(scale, Tensor):
            # One kernel takes all gradients only if the factor has their dtype.
            for dtype in {each.dtype for each in gradients.values()}:
                torch_private.multiply_all(
                    [each for each in gradients.values() if each.dtype == dtype], scale.to(dtype)
                )
        elif gradients and not math.isclose(scale, 1, rel_tol=1e-15):
            torch_private.multiply_all(list(gradients.values()), scale)
        for name, part in self.trainable.items():
            part.tensor.grad = gradients.get(name)
        with self.changing_shares(), self._on_owners(self.held, self.held - unused):
            self._make_sparse()
            yield

    def _make_sparse(self) -> None:
        for name, touched in self._grad_sync.rows.items():
            self._mesh.copies.all_reduce(touched)
            if (part := self.optimized.get(name)) and (dense := part.tensor.grad) is not None:
                rows = torch.cat([touched[start:stop] for start, stop in part.region.spans[0]])
                rows = rows.to(dense.device).nonzero().T
                part.tensor.grad = None
                part.tensor.grad = torch.sparse_coo_tensor(
                    rows, dense[rows[0]], dense.shape, check_invariants=False
                )

    @contextmanager
    def changing_weights(self) -> Iterator[None]:
        """Surround code that reads or changes `optimized` outside an update. All ranks enter it together."""
        with self.changing_shares(), self._on_owners(self.model.trainable.keys(), set()):
            yield

    @contextmanager
    def _on_owners(self, names: Set[str], with_gradients: Set[str]) -> Iterator[None]:
        if self.owners:
            self.owners.gather(names, with_gradients)
        yield
        if self.owners:
            self.owners.scatter(names)

    @contextmanager
    def changing_shares(self) -> Iterator[None]:
        """Surround code that reads or changes `shares`. Afterwards, all ranks have the new weights."""
        for helper in self._around_update:
            helper.before_update()
        yield
        for helper in reversed(self._around_update):
            helper.after_update()

    def close(self) -> None:
        if self.compressor:
            self.compressor.close()
