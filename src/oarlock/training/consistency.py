"""Checks that turn a mistake into an error, where it would be a hang or a wrong model.

Each `Engine` method starts an asynchronous all-reduce of its id, so ranks that call different methods get an error.
At the start, ranks compare their settings and check that they see one output folder.
"""

import secrets
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from torch import Tensor, nn

from oarlock import torch_private
from oarlock.comm import stats
from oarlock.comm.group import Group
from oarlock.comm.world import World
from oarlock.config import resolve
from oarlock.config.resolve import flag
from oarlock.config.training import MachineSettings, Settings, Values
from oarlock.errors import BadInput, LostRank, TrainingFailed, listing
from oarlock.parallel.fsdp import local

_CALLS = (
    "step()",
    "batches()",
    "evaluate()",
    "save()",
    "load()",
    "export()",
    "the training loop",
    "predict()",
    "close()",
)
_VOTES = 4


def start(group: Group, call: str, vote: int = 0) -> Callable[[], int]:
    """Start telling the other ranks that this one is in `call`.

    The returned function waits for them, raises if any is in another call, and returns the highest `vote`.
    """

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
        stats.current().progress += 1
        return max(answers) % _VOTES

    return check


def take(group: Group, call: str) -> None:
    """Check that all ranks are in `call`, and wait for the answer."""
    start(group, call)()


def highest_vote(group: Group, vote: int) -> int:
    """Return the highest of the ranks' votes on whether the training loop should stop."""
    return start(group, "the training loop", vote)()


_MAY_DIFFER = resolve.names(MachineSettings) | {
    "nproc",
    "device",
    "threads",
    "workers",
    "data_dir",
    "set",
    "output_dir",
    "resume",
    "overwrite",
}
_FOLDER_TIMEOUT = 5.0


def shared_settings(explicit: Values) -> Values:
    """Return the settings that must be equal on all ranks, keyed by flag."""
    settings = Settings(**{key: value for key, value in explicit.items() if key not in _MAY_DIFFER})
    return {
        flag(name): value
        for name, value in settings.model_dump(mode="json", exclude=set(_MAY_DIFFER)).items()
    }


def check_settings(world: World, explicit: Values) -> None:
    """Raise if the ranks' settings differ. Different --set values only warn, since they may be paths."""
    first, *others = world.everyone.all_gather_json(
        shared_settings(explicit) | {"set": resolve.as_json(explicit).get("set")}
    )
    for rank, theirs in enumerate(others, 1):
        if name := next((name for name in first if theirs[name] != first[name] and name != "set"), None):
            raise BadInput(
                f"the ranks disagree: {name} is {first[name]} on rank 0 and {theirs[name]} on rank "
                f"{rank}; give all nodes the same settings"
            )
    for rank, theirs in enumerate(others, 1):
        if theirs["set"] != first["set"]:
            world.say_once(
                f"warning: rank {rank} has other --set values than rank 0, which is right only for paths"
            )
            return


def check_shared_folder(world: World, folder: Path, always: bool = False) -> None:
    """Raise unless all ranks see `folder`: each writes its own shard of a checkpoint, and rank 0 commits them."""
    if len(set(world.hosts)) == 1 and not always:
        return

    def leave_mark() -> str:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (path := folder / f".mark-{secrets.token_hex(8)}").touch()
        except OSError as error:
            raise BadInput(
                f"cannot write to {folder}: {error.strerror}; choose another --output-dir"
            ) from None
        return path.name

    mark, deadline = folder / world.on_first_rank(leave_mark), time.monotonic() + _FOLDER_TIMEOUT
    # Listing the folder makes a network file system forget that the file was absent.
    while not (seen := mark in folder.glob(".mark-*")) and time.monotonic() < deadline:
        time.sleep(0.1)
    blind = [rank for rank, sees in enumerate(world.everyone.announce(seen)()) if not sees]
    world.on_first_rank(mark.unlink)
    if blind:
        raise BadInput(
            f"rank {listing(blind, 8)} cannot see what rank 0 writes into {folder}, and checkpoints need a folder "
            "that all hosts share; give --output-dir on a shared file system"
        )


class GradientWatch:
    """Detects changes to gradients between `backward()` and `update()`, within one step."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        """Not the model's own list, in which a forward pass leaves FSDP's gathered copies."""
        self._parameters = list(parameters)
        self._remembered: tuple[list[int | None], Tensor] | None = None
        self._shards_changed: Tensor | bool = False

    def remember(self) -> None:
        self._remembered = self._marks()

    def check(self, wait_for_device: bool) -> None:
        """Raise if gradients changed since `remember`. Sharded ones are checked only with `wait_for_device`."""
        if self._remembered is None:
            return
        (versions, norm), (versions_before, norm_before) = self._marks(), self._remembered
        self._shards_changed = self._shards_changed | (norm != norm_before)
        if versions != versions_before or (wait_for_device and self._shards_changed):
            raise BadInput(
                "the gradients were changed between backward() and update(), when each rank has only a part of "
                "them; clip with engine.update(clip_norm=...), and leave out zero_grad()"
            )

    def _marks(self) -> tuple[list[int | None], Tensor]:
        gradients = [each.grad for each in self._parameters]
        versions = [None if each is None else torch_private.version(each) for each in gradients]
        # A sharded gradient's version does not rise when it is clipped, so its values have to tell.
        shards = [local(each) for each in gradients if each is not None and local(each) is not each]
        return versions, nn.utils.get_total_norm(shards).nan_to_num(-1)
