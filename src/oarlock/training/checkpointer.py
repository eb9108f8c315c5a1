"""Write checkpoints, and find the one to resume from. `StateRegistry` decides what goes into them."""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from oarlock.checkpoint import folder, hugging_face
from oarlock.checkpoint.background import Background, frozen
from oarlock.checkpoint.folder import Checkpoint
from oarlock.checkpoint.save import Snapshot, save
from oarlock.comm.world import World
from oarlock.errors import BadInput


class Checkpointer:
    """Writes one checkpoint at a time, either at once or from a copy while training continues."""

    def __init__(self, world: World, in_background: bool, pinned: bool) -> None:
        self._pinned = pinned and world.device.type == "cuda"
        self._world, self._in_background, self._background = world, in_background, Background()

    def write(self, path: Path, snapshot: Snapshot, then: Callable[[], None]) -> None:
        """Save `snapshot` to `path`, and call `then` once it is complete. Call `wait` before taking the snapshot."""
        group = self._world.group("background") if self._in_background else self._world.everyone

        def write(snapshot: Snapshot, copied: torch.cuda.Event | None = None) -> None:
            if copied:
                copied.synchronize()
            save(path, snapshot, group)
            then()

        if self._in_background:
            snapshot = frozen(snapshot, self._pinned)
            copied = torch.cuda.current_stream(self._world.device).record_event() if self._pinned else None
            self._background.start(partial(write, snapshot, copied))
        else:
            write(snapshot)

    def check(self) -> None:
        """Raise the error of a background save that has failed."""
        self._background.check()

    def wait(self) -> None:
        self._background.wait()


def agreed(world: World, choose: Callable[[], Checkpoint | None]) -> Checkpoint | None:
    """Call `choose` on rank 0, and open the checkpoint that it returns on all ranks."""
    path = world.on_first_rank(lambda: (chosen := choose()) and str(chosen.path))
    return Checkpoint.open(Path(path)) if path else None


def to_resume(resume: bool | Path, output_dir: Path | None, say: Callable[[str], None]) -> Checkpoint | None:
    """Return the checkpoint at the path `resume` or, if that is True, the newest complete one in `output_dir`."""
    if isinstance(resume, Path):
        return folder.find(resume, say)
    if resume and output_dir is None:
        raise BadInput("resume=True needs an output_dir to look in; give one, or a checkpoint's path")
    return folder.newest_whole(output_dir, say) if resume and output_dir else None


def describing(located: Path) -> Checkpoint | None:
    """Open the checkpoint at this path or, for a weights file in a run's folder, that run's newest readable one."""
    if located.is_dir() and not hugging_face.weight_files(located):
        return Checkpoint.open(located)
    for step in reversed(folder.steps_saved(located.parent)):
        with contextlib.suppress(BadInput):
            return Checkpoint.open(folder.step_folder(located.parent, step))
    return None
