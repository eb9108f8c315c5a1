"""From the gradients that autograd leaves on a rank to the sums that its optimizer needs, in any layout.

Replicated parameters go through DDP's buckets, and sharded ones through FSDP's reduce-scatter. After the backward
pass, ranks that hold the same values (hybrid sharding's replicas, stages with a tied weight) all-reduce those,
unless FSDP has. So do the ranks along `tp` for a whole parameter that acts on slices, such as a norm.
Gradients are summed, never averaged: the step divides once, by the loss's count.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from oarlock.comm.compression.compressor import Compressor
from oarlock.comm.group import Group, all_reduce_coalesced
from oarlock.errors import BadInput
from oarlock.parallel.ddp import BucketReducer
from oarlock.parallel.fsdp import FSDP
from oarlock.parallel.gradient_hooks import OwnHook
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.sharding import Sharding
from oarlock.parallel.tensor.layers import TensorParallel

Holders = tuple[Group, Sequence[str]]
"""Ranks that hold the same shards of the named parameters."""


class GradSync:
    passes_running = 0
    """Backward passes of any engine in this process. One may go through another's model, as a GAN's does."""

    def __init__(
        self,
        trainable: Mapping[str, nn.Parameter],
        tied: Mapping[str, Sequence[int]],
        shardings: Mapping[str, Sharding],
        mesh: Mesh,
        tensor: TensorParallel | None,
        fsdp: FSDP | None,
        bucket_bytes: float,
    ) -> None:
        """`trainable` is what this rank holds. `tied` has the pipeline ranks of each parameter that several hold."""
        self._fsdp, self._bucket_bytes = fsdp, bucket_bytes
        unsummed = [
            name for name in trainable if not (fsdp and fsdp.sums_replicas and name in fsdp.parameters)
        ]
        self._holders: list[Holders] = [(mesh.replicas, unsummed)] if mesh.replicas.size > 1 else []
        for places in sorted(set(map(tuple, tied.values()))):
            names = [name for name, each in tied.items() if tuple(each) == places]
            self._holders.append((mesh.among_pipeline_ranks(places), names))
        # Not in a hook on each: ranks whose compiled graphs differ would run those in different orders.
        partial = [name for name in trainable if tensor and name in tensor.partial]
        self._holders.append((mesh.tensor, partial))
        gathered = fsdp.gathered if fsdp else {}
        replicated = {name: each for name, each in trainable.items() if name not in gathered}
        by_group: dict[Group, dict[str, nn.Parameter]] = {mesh.gradients: {}}
        for name, parameter in replicated.items():
            by_group.setdefault(shardings[name].gradients, {})[name] = parameter
        self.reducers = [
            BucketReducer(parameters, group, bucket_bytes, set(tied), set(partial), mesh.policy.fixed_order)
            for group, parameters in by_group.items()
        ]
        """One for the dense parameters, and under `ep` another for the experts."""
        self.ddp = self.reducers[0]
        self._reducer_of = {name: each for each in self.reducers for name in each.parameters}
        # FSDP's collectives use the same channels, and cannot come between a bucket's start and its end. Under NCCL,
        # ranks that fill a bucket at different times would start it on different sides of the experts' all-to-all.
        self._overlaps = not fsdp and not (mesh.policy.fixed_order and mesh.experts.size > 1)
        self.squares: dict[str, float] = {}
        """The squared norms of those `sums` whose reduction computed one as a by-product."""
        self._between_replicas: tuple[Compressor, list[list[str]]] | None = None
        self.sums: dict[str, Tensor] = {}
        """This rank's part of each summed gradient, after `finish`."""
        self.used: set[str] = set()
        self.late: set[str] = set()
        """Parameters with a gradient that came after its bucket had been sent."""
        self.stray: set[str] = set()
        """Those with a gradient from a backward pass that no engine ran."""
        self.rows: dict[str, Tensor] = {}
        """Which rows of a sparse gradient this rank has touched, for those that `track_rows` names."""
        self._open, self._real = False, True
        self._seen = seen_by_autograd = {name: gathered.get(name, each) for name, each in trainable.items()}
        self._handles = [
            parameter.register_post_accumulate_grad_hook(OwnHook(self._arrived, name))
            for name, parameter in seen_by_autograd.items()
        ]

    @property
    def has_buckets(self) -> bool:
        return any(each.buckets for each in self.reducers)

    def compress_within_buckets(self, compressor: Compressor, exact: Set[str]) -> None:
        self.ddp.compressor = compressor
        for bucket in self.ddp.buckets:
            compressor.add_set(bucket.views, exact)

    def compress_between_replicas(
        self, compressor: Compressor, shards: Mapping[str, Tensor], exact: Set[str]
    ) -> None:
        """Under hybrid sharding, in place of the all-reduce between the replicas."""
        self._between_replicas = compressor, list(_bundles(shards, self._bucket_bytes))
        for names in self._between_replicas[1]:
            compressor.add_set({name: shards[name] for name in names}, exact)

    @contextmanager
    def uncompressed(self) -> Iterator[None]:
        """Within it the sums are exact, and error feedback stays as it is."""
        compressors = self.ddp.compressor, self._between_replicas
        self.ddp.compressor = self._between_replicas = None
        try:
            yield
        finally:
            self.ddp.compressor, self._between_replicas = compressors

    def _arrived(self, name: str, parameter: Tensor) -> None:
        if not GradSync.passes_running:
            self.stray.add(name)
        if not self._open:
            return
        self.note_use(name)
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
        if name in self._reducer_of:
            self._reducer_of[name].arrived(name)

    def note_use(self, name: str) -> None:
        if self._real:
            self.used.add(name)

    def track_rows(self, name: str) -> None:
        """Gradients are summed densely, and a row whose sum is zero may still have been looked up."""
        parameter = self._seen[name]
        self.rows[name] = torch.zeros(parameter.shape[0], dtype=torch.int32, device=parameter.device)
        self._handles.append(parameter.register_hook(OwnHook(self._mark_rows, name)))

    def _mark_rows(self, name: str, gradient: Tensor) -> None:
        if not gradient.is_sparse:
            raise BadInput(
                f"SparseAdam needs a sparse gradient, and that of {name} is dense; give it to Adam"
            )
        if self._open and self._real:
            self.rows[name][gradient.coalesce().indices()[0]] = 1

    def begin_step(self) -> None:
        self.used, self.sums = set(), {}
        self._open, self._real, self.stray = True, True, set()
        for rows in self.rows.values():
            rows.zero_()
        for reducer in self.reducers:
            reducer.begin_step()
        if self._fsdp:
            self._fsdp.begin_step()

    def before_backward(self, last: bool | None, real: bool) -> None:
        """Buckets are sent during the `last` backward pass. A pass that is not `real` uses no parameter."""
        self._real = real
        for reducer in self.reducers:
            reducer.before_backward(overlap=bool(last) and self._overlaps)
        if self._fsdp:
            self._fsdp.before_backward(last)

    def finish(self) -> None:
        """Wait for `sums`. If any rank then has `late` gradients, all must call `add_late`."""
        self._open = False
        self.sums = self._fsdp.finish() if self._fsdp else {}
        self.late, self.squares = set(), {}
        for reducer in self.reducers:
            self.late |= reducer.finish(self.used)
            self.sums |= reducer.sums
            self.squares |= reducer.squares
        if self._between_replicas:
            compressor, bundles = self._between_replicas
            for wait in [compressor.start({name: self.sums[name] for name in names}) for names in bundles]:
                wait()
            self.squares.clear()
        self._sum_among(self._holders[bool(self._between_replicas) :], self.sums)

    def add_late(self, late_on_any_rank: Set[str]) -> None:
        additions: dict[str, Tensor] = {}
        for reducer in self.reducers:
            additions |= reducer.stragglers(late_on_any_rank)
        self._sum_among(self._holders, additions)
        for name, addition in additions.items():
            self.sums[name].add_(addition)
            self.squares.pop(name, None)

    def squared_norm(self, names: Sequence[str]) -> Tensor | float:
        known = self.squares
        others = [self.sums[name] for name in names if name not in known]
        rest = nn.utils.get_total_norm(others, foreach=True).double().square() if others else 0.0
        return rest + sum(known[name] for name in names if name in known)

    def _sum_among(self, holders: Sequence[Holders], gradients: Mapping[str, Tensor]) -> None:
        for group, names in holders:
            for name in names:
                self.squares.pop(name, None)
            present = {name: gradients[name] for name in names if name in gradients}
            for bundle in _bundles(present, self._bucket_bytes):
                all_reduce_coalesced([present[name] for name in bundle], group.all_reduce)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()


def _bundles(tensors: Mapping[str, Tensor], limit: float) -> Iterator[list[str]]:
    for kind in dict.fromkeys((tensor.dtype, tensor.device) for tensor in tensors.values()):
        bundle, size = [], 0
        for name in (name for name, each in tensors.items() if (each.dtype, each.device) == kind):
            bundle.append(name)
            if (size := size + tensors[name].nbytes) >= limit:
                yield bundle
                bundle, size = [], 0
        if bundle:
            yield bundle
