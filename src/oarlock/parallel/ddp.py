"""Data parallelism: sum the gradients of replicated parameters once a step, in buckets, overlapped with backward.

torch's DDP is not used because every rank would have to run a backward pass over the same parameters in every step,
and because its buckets cannot live in shared memory.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from oarlock.comm.api import scope
from oarlock.comm.compression.compressor import Compressor
from oarlock.comm.group import Group, Wait
from oarlock.comm.host import copy_into
from oarlock.shards import Span

_ALIGNMENT = 16


@dataclass
class Bucket:
    """A flat buffer that one collective reduces, with a view of it for each parameter's gradient."""

    flat: Tensor
    views: dict[str, Tensor]
    rows: dict[str, Span | None]
    """The gradients whose sums this rank needs, with the rows that it needs of each; None for all."""
    shares: Sequence[Tensor] | None = None
    """Under ZeRO-1, each rank's slice of `flat`: the bucket is then reduce-scattered."""
    kept: set[str] = field(default_factory=set)
    """Gradients whose sum only this rank needs. They are summed in autograd's own tensor, with no copy to `flat`."""
    awaited: set[str] = field(default_factory=set)
    wait: Wait | None = None

    def offset_of(self, name: str) -> int:
        return int(self.views[name].storage_offset() - self.flat.storage_offset())

    def place_in(self, flat: Tensor, name: str) -> Tensor:
        """Return the view that `name` would have in another buffer of the bucket's size."""
        return flat.as_strided(self.views[name].shape, self.views[name].stride(), self.offset_of(name))

    def needed(self, name: str, unsharded: Tensor) -> Tensor:
        """Return the rows of an unsharded tensor that this rank needs."""
        rows = self.rows[name]
        return unsharded if rows is None else unsharded[rows[0] : rows[1]]


class BucketReducer:
    """Copies gradients into buckets as autograd produces them, and starts a collective for each full bucket."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        group: Group,
        bucket_bytes: float,
        tied: Set[str] = frozenset(),
        partial: Set[str] = frozenset(),
        fixed_order: bool = False,
    ) -> None:
        """Parameters `tied` to another pipeline stage's get a bucket each, so both stages shard them alike.
        For the same reason, those whose gradients are `partial` along `tp` share no bucket with others.

        With `fixed_order`, no bucket is sent before the last of the task's own collectives. A rank that does not use
        a parameter fills its bucket later than the others, and NCCL may deadlock if ranks differ in which comes first.
        """
        self.parameters, self.group, self.sharded_alike = parameters, group, {*tied, *partial}
        together = {name: each for name, each in parameters.items() if name not in self.sharded_alike}
        apart = {name: each for name, each in parameters.items() if name in partial and name not in tied}
        sets = [together, apart, *({name: each} for name, each in parameters.items() if name in tied)]
        self.buckets = [
            bucket for each in sets if group.size > 1 for bucket in _buckets(each, group, bucket_bytes)
        ]
        self._bucket_of = {name: bucket for bucket in self.buckets for name in bucket.views}
        self.compressor: Compressor | None = None
        self._launched = 0
        self._overlap = False
        self._fixed_order, self._is_predictable = fixed_order, False
        self._expected = set(parameters)
        self._late: set[str] = set()
        self._stragglers: dict[str, Tensor | None] = {}
        self.sums: dict[str, Tensor] = {}
        self.squares: dict[str, float] = {}
        """The squared norms of those `sums` whose reduction computed one as a by-product."""

    def begin_step(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None
        for bucket in self.buckets:
            bucket.wait = None
        self._launched, self._overlap = 0, False
        scope.current().due_in_backward = 0
        self._late, self.sums, self.squares = set(), {}, {}

    def before_backward(self, overlap: bool) -> None:
        """Prepare for a backward pass. With `overlap`, each bucket is reduced as soon as it is full."""
        # Ranks may fill a bucket at different times, so a blocking reduction could deadlock with a rank
        # that waits in another layer's collective.
        self._overlap = overlap and (self.compressor is None or self.compressor.works_in_background)
        if not self._overlap:
            return
        for bucket in self.buckets:
            # Waiting for a parameter that the last step did not use would hold up all later buckets.
            bucket.awaited = self._expected.intersection(bucket.views)

    def arrived(self, name: str) -> None:
        """Move a parameter's new gradient into its bucket, and start the reductions that are ready."""
        if (bucket := self._bucket_of.get(name)) is None:
            return
        parameter = self.parameters[name]
        assert parameter.grad is not None
        if bucket.wait is not None:
            self._late.add(name)
            return
        if name not in bucket.kept and parameter.grad is not (view := bucket.views[name]):
            parameter.grad = copy_into(view, parameter.grad)
        bucket.awaited.discard(name)
        if self._fixed_order and (scope.current().due_in_backward or not self._is_predictable):
            return
        while self._overlap and self._launched < len(self.buckets):
            if self.buckets[self._launched].awaited:
                break
            self._launch_next()

    def _launch_next(self) -> None:
        """Start reducing the next bucket. The order is the same on every rank, however the gradients arrived."""
        bucket = self.buckets[self._launched]
        self._launched += 1
        for name, view in bucket.views.items():
            parameter = self.parameters[name]
            if (gradient := parameter.grad) is None:
                gradient = torch.zeros_like(view) if name in bucket.kept else view.zero_()
            if name in bucket.rows:
                self.sums[name] = bucket.needed(name, gradient)
            # A late gradient must not be added to memory that is being reduced.
            parameter.grad = None
        if self.compressor:
            bucket.wait = self.compressor.start(bucket.views)
        elif bucket.shares is None:
            bucket.wait = self.group.start_all_reduce(bucket.flat)
        elif self.group.is_shared(bucket.flat):
            pairs = {name: (self.sums[name], bucket.needed(name, bucket.views[name])) for name in bucket.rows}
            bucket.wait = self.group.start_adding(pairs, self.squares)
        else:
            bucket.wait = self.group.start_reduce_scatter(bucket.shares)

    def finish(self, used: Set[str]) -> set[str]:
        """Reduce the remaining buckets and wait for `sums`. Returns the parameters whose gradient missed its bucket."""
        self._overlap = False
        # Not if a hook or a recomputed block has called a collective, since no forward pass announces those.
        self._is_predictable = scope.current().due_in_backward == 0
        while self._launched < len(self.buckets):
            self._launch_next()
        for bucket in self.buckets:
            assert bucket.wait is not None
            bucket.wait()
        for name in self._late:
            self._stragglers[name], self.parameters[name].grad = self.parameters[name].grad, None
        if not self.buckets:
            self.sums = {
                name: torch.zeros_like(each) if each.grad is None else each.grad
                for name, each in self.parameters.items()
            }
        self._expected = set(used) or self._expected
        return self._late

    def stragglers(self, late_on_any_rank: Set[str]) -> dict[str, Tensor]:
        """All-reduce the gradients that missed their bucket on any rank. The caller adds them to `sums`."""
        additions = {}
        for name, bucket in self._bucket_of.items():
            if name in late_on_any_rank:
                straggler = self._stragglers.pop(name, None)
                addition = torch.zeros_like(bucket.views[name]) if straggler is None else straggler
                self.group.all_reduce(addition := addition.contiguous())
                if name in bucket.rows:
                    additions[name] = bucket.needed(name, addition)
        return additions


def _buckets(parameters: Mapping[str, nn.Parameter], group: Group, limit: float) -> Iterator[Bucket]:
    """Fill buckets of about `limit` bytes from the last parameter to the first, roughly the order of backward."""
    for dtype, device in dict.fromkeys((each.dtype, each.device) for each in parameters.values()):
        offsets, end = {}, 0
        for name, parameter in reversed(list(parameters.items())):
            if (parameter.dtype, parameter.device) == (dtype, device):
                offsets[name] = end
                end += -(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT
        buffer = group.empty(end, dtype, device)
        start, views = 0, {}
        for (name, offset), stop in zip(offsets.items(), [*list(offsets.values())[1:], end], strict=True):
            # Fused optimizers assume that a gradient has its parameter's strides.
            like = torch.empty_like(parameters[name], device="meta")
            views[name] = buffer.as_strided(like.shape, like.stride(), offset)
            if (stop - start) * dtype.itemsize >= limit or name == next(reversed(offsets)):
                yield Bucket(buffer[start:stop], views, dict.fromkeys(views))
                start, views = stop, {}
