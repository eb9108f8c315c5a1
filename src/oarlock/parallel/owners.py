"""Optimizers that need whole tensors, such as Muon, where a layout has cut those up.

Each such tensor has one owner, which keeps the optimizer's state of it. For an update, the ranks send their parts of
the weight and the gradient to the owner, and get their parts of the new weight back. The whole weights and gradients
exist only meanwhile, and cost a rank about as much memory as its parts of them do.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

import torch
from torch import Tensor, nn

from oarlock import torch_private
from oarlock.comm.group import Group
from oarlock.errors import BadInput, listing
from oarlock.shards import Box, Part, Region

# One all-to-all carries at most this much from or to a rank, which bounds the buffers.
EXCHANGE_BYTES = 32 << 20


class Whole(NamedTuple):
    """A tensor that needs an owner."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    """Where its update runs."""


def saves_unsplit(part: Part) -> bool:
    """Return whether this rank saves a tensor's unsplit state, such as its step count. Exactly one rank does."""
    return part.owned and all(spans and spans[0][0] == 0 for spans in part.region.spans)


def deal(costs: Sequence[Mapping[str, float]], sizes: Mapping[str, int], ranks: int) -> dict[str, int]:
    """Return each tensor's owner. The costliest go first, to the rank with the least work and then the least memory.

    The costs of different optimizers cannot be compared, so each of `costs` is balanced separately.
    """
    owners, memory = {}, [0] * ranks
    for cost in costs:
        work = [0.0] * ranks
        for name in sorted(cost, key=lambda name: -cost[name]):
            owners[name] = owner = min(range(ranks), key=lambda rank: (work[rank], memory[rank]))
            work[owner] += cost[name]
            memory[owner] += sizes[name]
    return owners


class _Chunk(NamedTuple):
    """Some rows of one rank's part of a tensor."""

    name: str
    in_whole: Box
    in_part: Box
    size: int
    is_source: bool
    """Of the ranks that have the same part, only one sends it to the owner."""


class _Route(NamedTuple):
    """What one all-to-all carries between this rank and each other."""

    dtype: torch.dtype
    as_holder: list[list[_Chunk]]
    as_owner: list[list[_Chunk]]


class Owners:
    """Moves tensors to their owners and back. All ranks of `group` create it, and call its methods, together."""

    def __init__(
        self,
        wholes: Mapping[str, Whole],
        costs: Sequence[Mapping[str, float]],
        shares: Mapping[str, Part],
        group: Group,
        device: torch.device,
    ) -> None:
        """`shares` has this rank's parts, of which it may lack some. `device` is the one that communicates."""
        self._wholes, self._group, self._device = wholes, group, device
        self._shares = {name: shares[name] for name in wholes if name in shares}
        sizes = {name: math.prod(each.shape) * each.dtype.itemsize for name, each in wholes.items()}
        self.owner = deal(costs, sizes, group.size)
        regions, saved = self._survey()
        self._absent = {
            name: _absent(each) for name, each in wholes.items() if self.owner[name] == group.rank
        }
        self.parts = {
            name: Part(nn.Parameter(each), Region.whole(each.shape), name in saved)
            for name, each in self._absent.items()
        }
        """The tensors that this rank owns. They have values only between `gather` and `scatter`."""
        self._is_gathered = False
        self._routes = [
            route
            for dtype in dict.fromkeys(each.dtype for each in wholes.values())
            for route in self._plan(dtype, regions)
        ]

    def _survey(self) -> tuple[dict[str, dict[int, Region]], set[str]]:
        """Each rank's region of each tensor, and those whose state this group saves: others may have copies."""
        mine = {name: (part.region.spans, saves_unsplit(part)) for name, part in self._shares.items()}
        regions: dict[str, dict[int, Region]] = defaultdict(dict)
        saved = set()
        for rank, theirs in enumerate(self._group.all_gather_json(mine)):
            for name, (spans, saves) in theirs.items():
                if saves:
                    saved.add(name)
                regions[name][rank] = Region(
                    self._wholes[name].shape, tuple(tuple(map(tuple, each)) for each in spans)
                )
        return regions, saved

    def _plan(self, dtype: torch.dtype, regions: Mapping[str, Mapping[int, Region]]) -> list[_Route]:
        """Plan the all-to-alls. Both ranks of a pair list its chunks in one order, and so divide them alike."""
        me, ranks = self._group.rank, range(self._group.size)
        most = max(1, EXCHANGE_BYTES // dtype.itemsize // len(ranks))
        as_holder: list[list[_Chunk]] = [[] for _ in ranks]
        as_owner: list[list[_Chunk]] = [[] for _ in ranks]
        for name in (name for name, each in self._wholes.items() if each.dtype == dtype):
            owner, held = self.owner[name], regions[name]
            sources: dict[Region, int] = {}
            for rank in sorted(held, key=lambda rank: (rank - owner) % len(ranks)):
                is_source = sources.setdefault(held[rank], rank) == rank
                if rank == me:
                    as_holder[owner] += _chunks(name, held[rank], is_source, most)
                if owner == me:
                    as_owner[rank] += _chunks(name, held[rank], is_source, most)
        sides = [[_in_turns(chunks, most) for chunks in side] for side in (as_holder, as_owner)]
        count = max(self._group.announce(max(len(turns) for side in sides for turns in side))())
        return [
            _Route(dtype, *([turns[turn] if turn < len(turns) else [] for turns in side] for side in sides))
            for turn in range(count)
        ]

    def collect(self, shares: Mapping[str, Tensor], names: Set[str]) -> dict[str, Tensor]:
        """Put together those of `names` that this rank owns. `shares` lie as this rank's parts of the weights do."""
        wholes = {
            name: torch.empty(each.shape, dtype=each.dtype, device=each.device)
            for name, each in self._wholes.items()
            if name in names and name in self.parts
        }
        for route in self._routes_of(names):
            sent = [
                [shares[each.name][each.in_part] for each in chunks if each.is_source and each.name in names]
                for chunks in route.as_holder
            ]
            received = [
                [wholes[each.name][each.in_whole] for each in chunks if each.is_source and each.name in names]
                for chunks in route.as_owner
            ]
            self._exchange(sent, received, route.dtype)
        return wholes

    @torch.no_grad()
    def gather(self, names: Set[str], with_gradients: Set[str]) -> None:
        """Give `parts` their values. The weights come each time, since a load or a callback may have changed them."""
        assigned = [
            name for name, each in self._absent.items() if not self.parts[name].tensor.is_set_to(each)
        ]
        if assigned and not self._is_gathered:
            raise BadInput(
                f"{listing(assigned)} was changed through the optimizer's param_groups, which in this layout have its "
                "values only during a step; change the model's own parameter"
            )
        self._is_gathered = True
        weights = {name: part.tensor for name, part in self._shares.items()}
        for name, whole in self.collect(weights, names).items():
            self.parts[name].tensor.data = whole
        gradients = {name: each.grad for name, each in weights.items() if each.grad is not None}
        for name, whole in self.collect(gradients, with_gradients).items():
            self.parts[name].tensor.grad = whole

    @torch.no_grad()
    def scatter(self, names: Set[str]) -> None:
        """Give each rank its parts of the owners' weights, and free those."""
        for part in self.parts.values():
            part.tensor.grad = None
        for route in self._routes_of(names):
            sent = [
                [self.parts[each.name].tensor[each.in_whole] for each in chunks if each.name in names]
                for chunks in route.as_owner
            ]
            received = [
                [self._shares[each.name].tensor[each.in_part] for each in chunks if each.name in names]
                for chunks in route.as_holder
            ]
            self._exchange(sent, received, route.dtype)
        for name, part in self.parts.items():
            part.tensor.data = self._absent[name]
        self._is_gathered = False

    def _routes_of(self, names: Set[str]) -> list[_Route]:
        dtypes = {each.dtype for name, each in self._wholes.items() if name in names}
        return [route for route in self._routes if route.dtype in dtypes]

    @torch.no_grad()
    def _exchange(self, sent: list[list[Tensor]], received: list[list[Tensor]], dtype: torch.dtype) -> None:
        """`sent[i]` goes to rank i, and `received[i]` is filled from it."""
        me = self._group.rank
        _copy(received[me], sent[me])
        sent[me], received[me] = [], []
        outgoing, places = self._buffers(sent, dtype)
        _copy(places, [each for views in sent for each in views])
        incoming, places = self._buffers(received, dtype)
        self._group.all_to_all(outgoing, incoming)
        _copy([each for views in received for each in views], places)

    def _buffers(
        self, by_rank: list[list[Tensor]], dtype: torch.dtype
    ) -> tuple[Sequence[Tensor], list[Tensor]]:
        """A flat buffer for each rank, and the place in those of each tensor."""
        tensors = [each for views in by_rank for each in views]
        flat = torch.empty(sum(map(Tensor.numel, tensors)), dtype=dtype, device=self._device)
        places = zip(flat.split([each.numel() for each in tensors]) if tensors else (), tensors, strict=True)
        buffers = flat.split([sum(map(Tensor.numel, views)) for views in by_rank])
        return buffers, [place.view(each.shape) for place, each in places]


def _absent(whole: Whole) -> Tensor:
    """Return a NaN placeholder with the tensor's shape and no memory, so that a use between updates shows."""
    return torch.full((), math.nan, dtype=whole.dtype, device=whole.device).expand(whole.shape)


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch_private.copy_all(targets, sources)


def _chunks(name: str, region: Region, is_source: bool, most: int) -> Iterator[_Chunk]:
    """Divide a region into chunks of at most `most` values, or else of one row."""
    for (rows, *in_whole), (local_rows, *in_part) in region.boxes():
        width = math.prod(each.stop - each.start for each in in_part)
        step, count = max(1, most // width), rows.stop - rows.start
        for start in range(0, count, step):
            stop = min(count, start + step)
            yield _Chunk(
                name,
                (slice(rows.start + start, rows.start + stop), *in_whole),
                (slice(local_rows.start + start, local_rows.start + stop), *in_part),
                (stop - start) * width,
                is_source,
            )


def _in_turns(chunks: list[_Chunk], most: int) -> list[list[_Chunk]]:
    turns: list[list[_Chunk]] = []
    room = 0
    for chunk in chunks:
        if chunk.size > room:
            turns.append([])
            room = most
        turns[-1].append(chunk)
        room -= chunk.size
    return turns
