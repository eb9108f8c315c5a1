"""From the gradients that autograd leaves on a rank to the sums that its optimizer needs, in any layout."""

from collections.abc import Iterator, Mapping, Sequence, Set
from functools import partial

from torch import Tensor, nn

from oarlock.comm.compression.compressor import Compressor
from oarlock.comm.group import Group, all_reduce_coalesced
from oarlock.parallel.ddp import Replicas
from oarlock.parallel.fsdp import Sharding

Team = tuple[Group, Sequence[str]]


class Gradients:
    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        replicas: Replicas,
        sharding: Sharding | None,
        rank_groups: Sequence[Team],
        bucket_bytes: float,
    ) -> None:
        """Each of `teams` is ranks that hold the same parts of the named parameters, and sum them afterwards."""
        self.replicas, self._sharding, self._teams, self._bucket_bytes = (
            replicas,
            sharding,
            rank_groups,
            bucket_bytes,
        )
        self._between_replicas: tuple[Compressor, list[list[str]]] | None = None
        self.used: set[str] = set()
        self.sums: dict[str, Tensor] = {}
        self._open, self._real = False, True
        self.stray = False
        """A backward pass has run outside a step."""
        self._handles = [
            parameter.register_post_accumulate_grad_hook(partial(self._arrived, name))
            for name, parameter in parameters.items()
        ]

    def compress_within_buckets(self, compressor: Compressor, exact: Set[str]) -> None:
        self.replicas.compressor = compressor
        for bucket in self.replicas.buckets:
            compressor.add_set(bucket.views, exact)

    def compress_between_replicas(
        self, compressor: Compressor, shards: Mapping[str, Tensor], exact: Set[str]
    ) -> None:
        """Under hybrid sharding, where the first team is the replicas."""
        self._between_replicas = compressor, list(_bundles(shards, self._bucket_bytes))
        for names in self._between_replicas[1]:
            compressor.add_set({name: shards[name] for name in names}, exact)

    def _arrived(self, name: str, parameter: Tensor) -> None:
        if not self._open:
            self.stray = True
            return
        if self._real:
            self.used.add(name)
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
        self.replicas.arrived(name)

    def begin_step(self) -> None:
        self.used, self.sums = set(), {}
        self._open, self.stray = True, False
        self.replicas.begin_step()
        if self._sharding:
            self._sharding.begin_step()

    def before_backward(self, last: bool, real: bool) -> None:
        """A filler's pass is not `real`, and uses no parameter."""
        self._real = real
        # Sharding's collectives use the same channels, and cannot come between a bucket's start and its end.
        self.replicas.before_backward(overlap=last and not self._sharding)
        if self._sharding:
            self._sharding.before_backward(last)

    def finish(self) -> dict[str, float]:
        """Wait for `sums`. The flags are to be summed over all ranks; if any is late, `settle` comes next."""
        self._open = False
        self.sums = self._sharding.finish() if self._sharding else {}
        late = self.replicas.finish(self.used)
        self.sums |= self.replicas.sums
        if self._between_replicas:
            compressor, bundles = self._between_replicas
            for wait in [compressor.start({name: self.sums[name] for name in names}) for names in bundles]:
                wait()
            self.replicas.squares.clear()
        self._sum_within_teams(self.sums, self._teams[bool(self._between_replicas) :])
        return {f"late/{name}": 1 for name in late} | {f"used/{name}": 1 for name in self.used}

    def settle(self, flags: Mapping[str, float]) -> None:
        """Add the gradients that came after their bucket had left, on any rank."""
        additions = self.replicas.stragglers(
            {flag.removeprefix("late/") for flag in flags if flag.startswith("late/")}
        )
        self._sum_within_teams(additions, self._teams)
        for name, addition in additions.items():
            self.sums[name].add_(addition)
            self.replicas.squares.pop(name, None)

    def squared_norm(self, names: Sequence[str]) -> Tensor | float:
        known = self.replicas.squares
        others = [self.sums[name] for name in names if name not in known]
        rest = nn.utils.get_total_norm(others, foreach=True).double().square() if others else 0.0
        return rest + sum(known[name] for name in names if name in known)

    def _sum_within_teams(self, gradients: Mapping[str, Tensor], rank_groups: Sequence[Team]) -> None:
        for group, names in rank_groups:
            for name in names:
                self.replicas.squares.pop(name, None)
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
