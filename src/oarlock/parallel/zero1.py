"""ZeRO stage 1: each rank reduces and updates one shard of every gradient bucket, then all-gathers the weights.

Ranks that share memory keep one copy of the weights between them, and need no all-gather. On GPUs it overlaps the next
forward pass.
"""

import itertools
from collections.abc import Mapping, Set

import torch
from torch import Tensor, nn

from oarlock import torch_private
from oarlock.comm import host
from oarlock.comm.group import Group
from oarlock.parallel.arrivals import Arrivals
from oarlock.parallel.ddp import Bucket, BucketReducer
from oarlock.shards import Span


class _Weights:
    """One bucket's weights, in a flat buffer ordered like its gradients, so that each shard is contiguous."""

    def __init__(
        self, bucket: Bucket, cuts: list[int], parameters: Mapping[str, nn.Parameter], group: Group
    ) -> None:
        self._group = group
        size, dtype = len(bucket.flat), bucket.flat.dtype
        self._one_copy = group.one_copy(size, dtype) if size else None
        self.updated = self._one_copy.shared if self._one_copy else torch.zeros_like(bucket.flat)
        self._read = self._one_copy.private if self._one_copy else self.updated
        self._shares = self.updated.tensor_split(cuts[1:-1])
        self._mine = slice(cuts[group.rank], cuts[group.rank + 1])
        self._places = [(parameters[name], bucket.place_in(self._read, name)) for name in bucket.views]
        self._written, self._own_users = False, 0
        self.take_in_changes()
        group.barrier()
        self.share()

    def count_own_users(self) -> None:
        self._own_users = torch_private.storage_users(self.updated)

    def take_in_changes(self) -> None:
        """Pick up weights that the task or a callback changed in place, or assigned to `.data`."""
        for parameter, place in self._places:
            if parameter.data_ptr() != place.data_ptr():
                parameter.data = place.copy_(parameter.detach())
        if self._one_copy and self._one_copy.was_written():
            self.updated[self._mine] = self._read[self._mine]
            self._written = True

    def share(self, arrivals: Arrivals | None = None) -> None:
        """Make every rank's updated shard visible to the model. Call it once all ranks have updated."""
        # Nothing could make a view of a weight wait, such as the task may have kept from `state_dict()`.
        if (
            self._one_copy is None
            and arrivals
            and torch_private.storage_users(self.updated) <= self._own_users
        ):
            arrivals.expect(
                [parameter for parameter, _ in self._places], self._group.start_all_gather(self._shares)
            )
        elif self._one_copy is None:
            self._group.all_gather(self._shares)
        elif self._written:
            self._one_copy.forget_writes()
            self._written = False


class Zero1:
    """Divides a `BucketReducer`'s buckets among the ranks, so that each holds a share of the optimizer state."""

    def __init__(self, ddp: BucketReducer, by_rows: Set[str], arrivals: Arrivals | None) -> None:
        """Only parameters in `by_rows` may be split. Any other goes to a single rank, as Muon and LAMB need."""
        self._group = group = ddp.group
        self._arrivals = arrivals
        self._weights: list[_Weights] = []
        self.mine: dict[str, tuple[Tensor, Span | None]] = {}
        """The weights that this rank updates, and which rows of their parameter they are; None for all."""
        loads = [0] * group.size
        for bucket in ddp.buckets:
            cuts = _cuts(
                bucket, [0] * group.size if ddp.sharded_alike & bucket.views.keys() else loads, by_rows
            )
            bucket.shares = bucket.flat.tensor_split(cuts[1:-1])
            bucket.rows = _rows_within(bucket, cuts[group.rank], cuts[group.rank + 1])
            if group.is_shared(bucket.flat):
                bucket.kept = {name for name, rows in bucket.rows.items() if rows is None}
                for name in bucket.kept:
                    host.give_back_pages(bucket.views[name])
            self._weights.append(weights := _Weights(bucket, cuts, ddp.parameters, group))
            for name, rows in bucket.rows.items():
                self.mine[name] = (bucket.needed(name, bucket.place_in(weights.updated, name)), rows)
            weights.count_own_users()

    def before_update(self) -> None:
        if self._arrivals:
            self._arrivals.wait_for_all()
        for weights in self._weights:
            weights.take_in_changes()

    def after_update(self) -> None:
        if self._group.shares_memory:
            self._group.barrier()
        # Buckets are in the order of the backward pass.
        for weights in reversed(self._weights):
            weights.share(self._arrivals)


def _rows_within(bucket: Bucket, start: int, stop: int) -> dict[str, Span | None]:
    """Return the rows of each parameter that lie in `flat[start:stop]`; None where all do."""
    rows: dict[str, Span | None] = {}
    for name, view in bucket.views.items():
        offset = bucket.offset_of(name)
        low, high = max(start - offset, 0), min(stop - offset, view.numel())
        if low < high:
            rows[name] = (
                None if high - low == view.numel() else (low // view[0].numel(), high // view[0].numel())
            )
    return rows


def _cuts(bucket: Bucket, loads: list[int], by_rows: Set[str]) -> list[int]:
    """Return the shards' boundaries in a bucket. `loads` carries any imbalance over to the next bucket."""
    size = len(bucket.flat)
    fair = (sum(loads) + size) / len(loads)
    cuts = [0]
    for wanted in itertools.accumulate(fair - load for load in loads[:-1]):
        allowed = [size]
        for name, view in bucket.views.items():
            start = bucket.offset_of(name)
            allowed.append(start)
            can_cut = name in by_rows and view.ndim and view.is_contiguous()
            if can_cut and start < wanted < start + view.numel():
                allowed.append(start + round((wanted - start) / view[0].numel()) * view[0].numel())
        cuts.append(max(cuts[-1], min(allowed, key=lambda place: abs(place - wanted))))
    cuts.append(size)
    for rank, (start, stop) in enumerate(itertools.pairwise(cuts)):
        loads[rank] += stop - start
    return cuts
