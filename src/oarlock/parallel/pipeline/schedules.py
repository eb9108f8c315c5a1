"""Pipeline schedules: the order of a rank's forward and backward passes. Stage s lives on rank s % ranks."""

import functools
import itertools
from collections import deque
from typing import NamedTuple


class Action(NamedTuple):
    """One forward or backward pass of one micro-batch through one stage."""

    backward: bool
    stage: int
    micro: int


def actions(rank: int, ranks: int, stages_per_rank: int, micro_batches: int, gpipe: bool) -> list[Action]:
    """Return a rank's schedule: 1F1B, interleaved if it has several stages. With too few micro-batches, GPipe."""
    # Micro-batches go round the ranks in groups of at least one for each rank.
    count = max(1, micro_batches // ranks) if stages_per_rank > 1 and not gpipe else 1
    edges = [micro_batches * number // count for number in range(count + 1)]
    groups = [range(start, stop) for start, stop in itertools.pairwise(edges)]
    stages = range(rank, ranks * stages_per_rank, ranks)
    forwards = [Action(False, stage, micro) for group in groups for stage in stages for micro in group]
    backwards = [
        Action(True, stage, micro) for group in groups for stage in reversed(stages) for micro in group
    ]
    if gpipe or micro_batches < ranks:
        ahead = len(forwards)
    elif stages_per_rank == 1:
        ahead = ranks - 1 - rank
    else:
        ahead = (stages_per_rank - 1) * max(map(len, groups)) + 2 * (ranks - 1 - rank)
    steady = itertools.chain.from_iterable(zip(forwards[ahead:], backwards, strict=False))
    return [*forwards[:ahead], *steady, *backwards[max(0, len(forwards) - ahead) :]]


class Transfer(NamedTuple):
    """A rank's side of passing on one action's result: activations or, if `backward`, gradients."""

    backward: bool
    sends: bool


@functools.lru_cache(16)
def transfers(
    rank: int, ranks: int, stages_per_rank: int, micro_batches: int, gpipe: bool, training: bool
) -> tuple[Transfer, ...]:
    """Return a rank's sends and receives, in an order that cannot deadlock even if each blocks until it is matched.

    The schedules are simulated, and all transfers are sorted by when their tensors are ready. Every rank keeps to
    that one order, so both sides of the earliest unfinished transfer always reach it.
    """
    last = ranks * stages_per_rank - 1
    todo = [
        deque(
            a
            for a in actions(each, ranks, stages_per_rank, micro_batches, gpipe)
            if training or not a.backward
        )
        for each in range(ranks)
    ]
    clocks, ready = [0] * ranks, dict[Action, int]()
    while any(todo):
        for each, waiting in enumerate(todo):
            while waiting:
                backward, stage, micro = waiting[0]
                needed = Action(backward, stage + 1 if backward else stage - 1, micro)
                if 0 <= needed.stage <= last and needed not in ready:
                    break
                # A backward pass takes about twice as long.
                clocks[each] = ready[waiting.popleft()] = (
                    max(clocks[each], ready.get(needed, 0)) + 1 + backward
                )
    order = []
    for backward, stage, _ in sorted(ready, key=lambda action: (ready[action], action)):
        receiver = stage - 1 if backward else stage + 1
        if 0 <= receiver <= last and rank in (stage % ranks, receiver % ranks):
            order.append(Transfer(backward, sends=stage % ranks == rank))
    return tuple(order)
