"""Follow the storages of a traced pass from their allocation to their release, and find where memory may peak."""

import functools
import operator
import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from oarlock.planner.workload import Amount, Cut, Moment
from oarlock.torch_private import storage_id


@dataclass(eq=False)
class Storage:
    """What is known of one storage. Later operations may tell more, so nothing is added up before the end."""

    size: int
    cut: Cut = Cut.NONE
    is_constant: bool = False
    """It depends on no weight, as a mask does, so every rank makes all of it."""
    is_buffer: bool = False
    is_made: bool = False
    """By the pass."""
    weight: str | None = None
    """The parameter that it is, or is computed from with no activation."""
    is_weight_gradient: bool = False
    sources: list["Storage"] = field(default_factory=list)
    """Those that it is a copy or a sum of."""
    saved_by: str | None = None

    @property
    def is_activation(self) -> bool:
        return self.weight is None and not self.is_weight_gradient

    @property
    def is_sharded(self) -> bool:
        return self.cut in (Cut.TP, Cut.CP_AND_TP)

    def mark_as_weight_gradient(self) -> None:
        found = [self]
        while found:
            (each := found.pop()).is_weight_gradient = True
            found += [source for source in each.sources if not source.is_weight_gradient]


Place = tuple[str, bool]
"""A module's name, and whether this is its backward pass."""


class Lifetimes:
    def __init__(self) -> None:
        self._live: dict[int, Storage] = {}
        self._events: list[tuple[Storage, Place | None, float]] = []
        """A storage's allocation, with its place and the share of gradients by then; or, with none, its release."""

    def find(self, tensor: Tensor) -> Storage | None:
        return self._live.get(storage_id(tensor))

    def add(self, tensor: Tensor, storage: Storage, place: Place | None = None, gradients: float = 0) -> None:
        """Record a storage's allocation. Without a `place`, it existed before the pass."""
        self._live[key := storage_id(tensor)] = storage
        if place:
            storage.is_made = True
            self._events.append((storage, place, gradients))
        weakref.finalize(tensor.untyped_storage(), _release, weakref.ref(self), key)

    def release(self, key: int) -> None:
        if (storage := self._live.pop(key)).is_made:
            self._events.append((storage, None, 0))

    def saved(self, samples: int) -> dict[str, Amount]:
        """The bytes of a sample's activations that each module saves."""
        terms = defaultdict(list)
        for storage, place, _ in self._events:
            if place and storage.is_activation and storage.saved_by is not None:
                terms[storage.saved_by].append((storage.cut, storage.size / samples))
        return defaultdict(Amount, {name: Amount.of(*each) for name, each in terms.items()})

    def moments(self, order: Iterable[str], samples: int) -> dict[Place, tuple[Moment, ...]]:
        """For each place, the moments at which some layout may have the most alive. `order` is that of the modules."""
        saved, earlier, total = self.saved(samples), {}, Amount()
        for name in order:
            earlier[name], total = total.parts, Amount.sum([total, saved[name]])
        live, found = [0.0] * len(Cut), defaultdict(list)
        for storage, place, gradients in self._events:
            if storage.is_activation:
                live[storage.cut] += storage.size / samples * (1 if place else -1)
            if place:
                found[place].append((*map(round, map(operator.sub, live, earlier[place[0]])), gradients))
        return defaultdict(tuple, {place: _undominated(tuple(points)) for place, points in found.items()})


def _release(lifetimes: "weakref.ref[Lifetimes]", key: int) -> None:
    if alive := lifetimes():
        alive.release(key)


@functools.lru_cache(16)
def _undominated(points: tuple[tuple[float, ...], ...]) -> tuple[Moment, ...]:
    kept: list[tuple[float, ...]] = []
    for point in sorted(set(points), reverse=True):
        if not any(all(map(operator.ge, other, point)) for other in kept):
            kept.append(point)
    return tuple(Moment(Amount(point[:-1]), point[-1]) for point in kept)
