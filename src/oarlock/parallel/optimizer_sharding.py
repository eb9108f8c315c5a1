"""Point optimizers at the part of the model that this rank updates.

An optimizer is built on the parallel model, and its parameters are then replaced by plain local tensors: FSDP's
shards, zero=1's shares of the buckets, or copies on the host. It thus works alike in every layout, fused or not.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from oarlock import torch_private
from oarlock.comm.compression.compressor import Compressor, Method, bytes_of_all_reduce
from oarlock.comm.shm.group import SharedMemoryGroup
from oarlock.errors import BadInput, listing
from oarlock.parallel.fsdp import local
from oarlock.parallel.granularity import Granularity, granularity
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.model import ParallelModel
from oarlock.parallel.zero1 import Zero1
from oarlock.shards import ModelState, Part, Span

# CPU ranks that share memory split the update of a model this large, as under zero=1, because it is faster.
WORTH_SPLITTING_BYTES = 4 << 20


class OptimizerShards:
    """The weights that this rank updates, and the way of their gradients into the optimizers."""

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
        for_speed = built_in and is_large and isinstance(mesh.gradients, SharedMemoryGroup) and not in_buckets
        uses_zero1 = mesh.gradients.size > 1 and not model.fsdp and (layout.zero == 1 or for_speed)
        element_wise = self._check_granularity(optimizers, divided=uses_zero1 or layout.pp > 1)
        rows = self._apply_zero1(element_wise) if uses_zero1 else {}
        summed = self.trainable if layout.zero else held
        self._plain_bytes = bytes_of_all_reduce(
            sum(part.tensor.nbytes for part in summed.values()), layout.copies
        )
        self.compressor = self._compress(compression) if compression else None
        self.optimized = self.trainable
        """The optimizers' own view of `trainable`, which under offloading is a copy on the host."""
        if offload:
            self._around_update.append(copies := HostCopies(self.trainable))
            self.optimized = copies.parts
        shares: dict[Tensor, tuple[Tensor, Span | None]] = {
            parameters[name]: (part.tensor, rows.get(name)) for name, part in self.optimized.items()
        }
        self._optimizers, self._shares = optimizers, shares
        self.is_divided = bool(uses_zero1 or model.is_sharded)
        """The optimizers have only a share of the model."""
        self._may_cut = element_wise if uses_zero1 else None
        self.groups: list[dict[str, Any]] = []
        self.held: set[str] = set()
        """The parameters that an optimizer has, on whichever rank."""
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
        if self.groups and self._may_cut is not None and granularity(optimizer, group) > Granularity.ELEMENT:
            raise BadInput(
                f"under zero=1, {type(optimizer).__name__} must get {listing(held)} in optimizer()"
            )
        self.held.update(held)
        for name in held if isinstance(optimizer, torch.optim.SparseAdam) else ():
            if self.model.tensor and name in self.model.tensor.regions:
                raise BadInput(
                    f"SparseAdam cannot tell which rows of {name} were used under tp; drop its rule"
                )
            if name in self.model.trainable:
                self._grad_sync.track_rows(name)
        _repoint(optimizer, group, self._shares)
        return held

    def follow_reload(self) -> None:
        """`load_state_dict` makes new groups of the same parameters, and a new state."""
        shares = {each: share for each, share in self._shares.items() if share[0] is not each}
        for optimizer in self._optimizers:
            if shares and type(vars(optimizer).get("state")) is defaultdict:
                optimizer.state = state = _StateByParameter(dict, optimizer.state)
                state.shares = shares
        self.groups = [group for each in self._optimizers for group in each.param_groups]

    def _check_granularity(self, optimizers: Sequence[Optimizer], divided: bool) -> set[str]:
        """Refuse a parameter group that needs more than a rank holds. Returns the parameters that may be cut."""
        model, layout, element_wise = self.model, self._mesh.layout, set()
        if not (divided or model.fsdp or model.tensor):
            return set()
        names = {each: name for name, each in model.module.named_parameters()}
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                held = {names[each] for each in group["params"]}
                is_cut = model.fsdp or (model.tensor and held & model.tensor.regions.keys())
                found = granularity(optimizer, group)
                if found > (Granularity.ELEMENT if is_cut else Granularity.TENSOR):
                    needs, usable = _NEEDS[found]
                    raise BadInput(
                        f"{type(optimizer).__name__} is not element-wise: it needs {needs} at once, so under {layout} "
                        f"it would train another model; use a layout with {usable}, or an optimizer such as AdamW"
                    )
                if found is Granularity.ELEMENT:
                    element_wise |= held
        return element_wise

    def _apply_zero1(self, by_rows: Set[str]) -> dict[str, Span | None]:
        """Narrow `trainable` to this rank's share. Returns the rows that it has of each parameter."""
        self._around_update.append(
            zero1 := Zero1(self._grad_sync.ddp, self._mesh.gradients, by_rows, self.model.arrivals)
        )
        held, self.trainable = self.trainable, {}
        for name, (weight, rows) in zero1.mine.items():
            region = held[name].region.take(0, [rows]) if rows else held[name].region
            owned = self.model.has_first_copy(name) and self._mesh.replicas.rank == 0
            self.trainable[name] = Part(weight, region, owned)
        return {name: rows for name, (_, rows) in zero1.mine.items()}

    def _compress(self, method: Method) -> Compressor:
        mesh, tensor, fsdp, is_hybrid = (
            self._mesh,
            self.model.tensor,
            self.model.fsdp,
            self._mesh.layout.zero > 0,
        )
        group = mesh.world.plain_group(
            "compression", mesh.layout.rank_groups("replica" if is_hybrid else "shard")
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
        """Of gradients, in the last step, to the other copies of this rank's part of the model."""
        return self.compressor.sent if self.compressor else self._plain_bytes

    @property
    def is_on_device(self) -> bool:
        """Whether the update runs on this rank's device, and leaves nothing on the host that depends on its outcome."""
        device = self._mesh.world.device
        is_offloaded = self.optimized is not self.trainable
        return not (is_offloaded or self.compressor) and all(
            part.tensor.device == device for part in self.trainable.values()
        )

    def zero_grad(self) -> None:
        for part in self.trainable.values():
            part.tensor.grad = None

    def squared_gradient_norm(self) -> Tensor | float:
        """This rank's term of it."""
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
            if self._may_cut is not None or (model.fsdp and name in model.fsdp.parameters):
                mesh.gradients.all_reduce(whole)
            if model.tensor and name in model.tensor.regions:
                mesh.tensor.all_reduce(whole)
            whole = model.hooks.run(name, whole * unscale) / unscale
            for there, here in boxes:
                sums[name][here] = whole[there]
            self._grad_sync.ddp.squares.pop(name, None)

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
        with self.changing_weights():
            self._make_sparse()
            yield

    def _make_sparse(self) -> None:
        for name, touched in self._grad_sync.rows.items():
            self._mesh.data.all_reduce(touched)
            if (part := self.optimized.get(name)) and (dense := part.tensor.grad) is not None:
                rows = torch.cat([touched[start:stop] for start, stop in part.region.spans[0]])
                rows = rows.to(dense.device).nonzero().T
                part.tensor.grad = None
                part.tensor.grad = torch.sparse_coo_tensor(
                    rows, dense[rows[0]], dense.shape, check_invariants=False
                )

    @contextmanager
    def changing_weights(self) -> Iterator[None]:
        """Around whatever an optimizer does to its weights. All ranks enter it together."""
        for helper in self._around_update:
            helper.before_update()
        yield
        for helper in reversed(self._around_update):
            helper.after_update()

    def close(self) -> None:
        if self.compressor:
            self.compressor.close()


class HostCopies:
    """Optimizer offloading: its state stays, and its update runs, in the host's memory."""

    def __init__(self, parts: Mapping[str, Part]) -> None:
        self._on_device = parts
        self.parts = {
            name: replace(
                part, tensor=torch.empty_like(part.tensor, device="cpu", pin_memory=part.tensor.is_cuda)
            )
            for name, part in parts.items()
        }
        self._gradients = {
            name: torch.empty_like(part.tensor, pin_memory=part.tensor.is_pinned())
            for name, part in self.parts.items()
        }

    @torch.no_grad()
    def before_update(self) -> None:
        """The weights come too, since a load or a callback may have changed them."""
        for name, part in self._on_device.items():
            host = self.parts[name].tensor
            host.grad = None
            host.copy_(part.tensor, non_blocking=True)
            if part.tensor.grad is not None:
                host.grad = self._gradients[name].copy_(part.tensor.grad, non_blocking=True)
        if any(part.tensor.is_cuda for part in self._on_device.values()):
            torch.cuda.current_stream().synchronize()

    @torch.no_grad()
    def after_update(self) -> None:
        for name, part in self._on_device.items():
            part.tensor.copy_(self.parts[name].tensor, non_blocking=True)


def _repoint(
    optimizer: Optimizer, group: dict[str, Any], shares: Mapping[Tensor, tuple[Tensor, Span | None]]
) -> None:
    """Replace each parameter by this rank's share, which is some of its rows or all. Drop those without one."""
    # Some optimizers, such as Adagrad, make their state at once.
    states = {each: optimizer.state.pop(each) for each in group["params"] if each in optimizer.state}
    kept = [place for place, parameter in enumerate(group["params"]) if parameter in shares]
    for key in {"params", "param_names"} & group.keys():
        group[key] = [group[key][place] for place in kept]
    for parameter in group["params"]:
        share, rows = shares[parameter]
        for key, value in states.get(parameter, {}).items():
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                value = (local(value)[slice(*rows)] if rows else local(value)).to(share.device, copy=True)
            optimizer.state[share][key] = value
    group["params"] = [shares[parameter][0] for parameter in group["params"]]


_NEEDS = {
    Granularity.TENSOR: ("whole tensors", "zero=1 or pp"),
    Granularity.MODEL: ("all tensors", "dp alone"),
}


class _StateByParameter(defaultdict[Any, Any]):
    """An optimizer's state, where a callback finds that of this rank's share under the model's own parameter."""

    shares: Mapping[Any, tuple[Tensor, Span | None]] = MappingProxyType({})

    def _key(self, key: Any) -> Any:
        return self.shares[key][0] if key in self.shares else key

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self._key(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(self._key(key), value)

    def __delitem__(self, key: Any) -> None:
        super().__delitem__(self._key(key))

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(self._key(key))

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(self._key(key), default)

    def pop(self, key: Any, *default: Any) -> Any:
        return super().pop(self._key(key), *default)
