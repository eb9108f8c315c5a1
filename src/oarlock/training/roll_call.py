"""Check that all ranks are in the same call of the engine, so that a mistake is an error and not a hang."""

from collections.abc import Callable

from oarlock.comm import stats
from oarlock.comm.group import Group
from oarlock.errors import LostRank, TrainingFailed

_CALLS = (
    "step()",
    "batches()",
    "evaluate()",
    "save()",
    "load()",
    "export()",
    "the training loop",
    "predict()",
)
_VOTES = 4


def start(group: Group, call: str, vote: int = 0) -> Callable[[], int]:
    """Announce `call`, without waiting. The result waits for the others, checks, and gives the top vote."""

    def lost(error: LostRank) -> LostRank:
        return LostRank(f"{error} in {call}, which every rank must call")

    try:
        collect = group.announce(_CALLS.index(call) * _VOTES + vote)
    except LostRank as error:
        raise lost(error) from None

    def check() -> int:
        try:
            answers = collect()
        except LostRank as error:
            raise lost(error) from None
        for rank, answer in enumerate(answers):
            theirs = _CALLS[answer // _VOTES] if 0 <= answer < len(_CALLS) * _VOTES else "a collective"
            if theirs != call:
                raise TrainingFailed(
                    f"rank {group.rank} entered {call} while rank {rank} entered {theirs}; every rank must "
                    "make the same calls of the engine, so do not put them under `if rank == 0`"
                )
        stats.account().progress += 1
        return max(answers) % _VOTES

    return check


def take(group: Group, call: str) -> None:
    start(group, call)()


def highest_vote(group: Group, vote: int) -> int:
    return start(group, "the training loop", vote)()
