"""Pipeline schedules: the order of a rank's forward and backward passes. Stage s lives on rank s % ranks."""

import itertools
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
