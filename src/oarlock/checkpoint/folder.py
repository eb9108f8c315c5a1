"""Open and verify a checkpoint folder, and find, prune and set aside the checkpoints of a run."""

import json
import re
import shutil
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock.checkpoint.files import checksum_of
from oarlock.checkpoint.hugging_face import Assets
from oarlock.checkpoint.tensor_files import TensorFiles
from oarlock.errors import BadInput

FORMAT, WITH_REFERENCES = 1, 2
"""The second is written only if frozen weights are left out, which a reader of the first would miss."""
MANIFEST = "checkpoint.json"
PARTIAL = ".partial"
_STEP = re.compile(r"step-(\d+)")
_SECTIONS = {"files": dict, "aliases": dict, "extra_state": dict, "optimizer_values": dict, "training": dict}


class NewerFormat(BadInput):
    """The checkpoint is from a newer Oarlock. Unlike a damaged one, it must never be skipped."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint folder and its parsed manifest, checkpoint.json."""

    path: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """Read and check the manifest only. `verify` checks the other files."""
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
        except FileNotFoundError:
            raise _incomplete(path, f"it has no {MANIFEST}, so its save was not finished") from None
        except (OSError, ValueError, RecursionError):
            raise _incomplete(path, f"its {MANIFEST} is not readable JSON") from None
        version = manifest.get("format") if isinstance(manifest, dict) else None
        if isinstance(version, int) and version > WITH_REFERENCES:
            raise NewerFormat(f"{path} has format {version}, from a newer Oarlock than this; upgrade Oarlock")
        if version not in (FORMAT, WITH_REFERENCES) or not all(
            isinstance(manifest.get(k), kind) for k, kind in _SECTIONS.items()
        ):
            raise _incomplete(path, f"its {MANIFEST} is not an Oarlock manifest")
        if manifest.pop("crc32", None) not in (None, crc32_of(manifest)):
            raise _incomplete(path, f"its {MANIFEST} does not match its checksum")
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in manifest["files"]):
            raise _incomplete(path, f"its {MANIFEST} names files outside it")
        return cls(path, manifest)

    @property
    def training(self) -> dict[str, Any]:
        """The trainer's state, as in `Snapshot.training`."""
        training: dict[str, Any] = self.manifest["training"]
        return training

    def verify(self) -> "Checkpoint":
        """Check every file's size and checksum against the manifest."""

        def check(name: str) -> None:
            expected, file = self.manifest["files"][name], self.path / name
            try:
                if (size := file.stat().st_size) != expected["bytes"]:
                    raise _incomplete(self.path, f"{name} has {size:,} bytes of {expected['bytes']:,}")
                if checksum_of(file) != expected:
                    raise _incomplete(self.path, f"{name} does not match its checksum")
            except OSError as error:
                raise _incomplete(self.path, f"{name} cannot be read ({error.strerror})") from None

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(check, self.manifest["files"]))
        return self

    def assets(self) -> Assets | None:
        """Read the Hugging Face files that were saved with the model, if any."""
        if not (described := self.manifest.get("hugging_face")):
            return None
        names = [name for name in self.manifest["files"] if name.startswith("assets/")]
        files = {name.removeprefix("assets/"): (self.path / name).read_bytes() for name in names}
        return Assets(files, Path(described["weights_file"]).name, described["keys"])

    def tensors(self, kind: str) -> TensorFiles:
        """Open the tensors of one `kind`: "model", "optimizer" or "compression"."""
        return TensorFiles(self.path / name for name in self.manifest["files"] if name.startswith(f"{kind}/"))


def crc32_of(manifest: dict[str, Any]) -> int:
    """The checksum of a manifest's content, however that is spaced. Checkpoints of the first releases have none."""
    return zlib.crc32(json.dumps(manifest).encode())


def _incomplete(path: Path, reason: str) -> BadInput:
    return BadInput(f"the checkpoint {path} is incomplete or damaged: {reason}")


def step_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step}"


def steps_saved(run: Path) -> list[int]:
    names = (_STEP.fullmatch(path.name) for path in (run / "checkpoints").glob("step-*"))
    return sorted(int(name[1]) for name in names if name)


def newest_whole(run: Path, say: Callable[[str], None]) -> Checkpoint | None:
    """Return the run's newest checkpoint that verifies, and `say` why each newer one is skipped."""
    for unfinished in (run / "checkpoints").glob(f"step-*{PARTIAL}"):
        say(f"skipping {unfinished}: its save was not finished")
    return newest_of(run, steps_saved(run), say)


def newest_of(run: Path, steps: list[int], say: Callable[[str], None]) -> Checkpoint | None:
    """Like `newest_whole`, among the checkpoints of these `steps`."""
    for step in reversed(steps):
        try:
            return Checkpoint.open(step_folder(run, step)).verify()
        except NewerFormat:
            raise
        except BadInput as error:
            say(f"{error}; skipping it")
    return None


def find(path: Path, say: Callable[[str], None]) -> Checkpoint:
    """Return the verified checkpoint at `path`, or the newest intact one if `path` is a run's folder."""
    if not path.is_dir():
        what = (
            "is a file; to start from its weights alone, use --init-from"
            if path.exists()
            else "does not exist"
        )
        raise BadInput(f"a checkpoint is a folder such as RUN/checkpoints/step-100, and {path} {what}")
    run = path.parent if path.name == "checkpoints" else path
    if (run / "checkpoints").is_dir() or any(
        (run / name).exists() for name in ("metrics.jsonl", "silo.json")
    ):
        if checkpoint := newest_whole(run, say):
            return checkpoint
        weights = run / "model.safetensors"
        raise BadInput(
            f"{path} holds no complete checkpoint" + f"; its final weights are {weights}" * weights.is_file()
        )
    try:
        return Checkpoint.open(path).verify()
    except NewerFormat:
        raise
    except BadInput as error:
        raise BadInput(f"{error}; name another, or the run's folder for its newest complete one") from None


def remove(path: Path) -> None:
    """Delete a checkpoint. It is renamed first, so that a crash cannot leave half of it under a real name."""
    renamed = path.with_name(path.name + ".removed")
    shutil.rmtree(renamed, ignore_errors=True)
    shutil.rmtree(path.rename(renamed))


def prune(run: Path, keep: int, best_step: int | None) -> None:
    """Delete all but the newest `keep` checkpoints and the best one. 0 keeps them all."""
    if not keep:
        return
    for step in steps_saved(run)[:-keep]:
        if step != best_step:
            remove(step_folder(run, step))


def set_aside_after(run: Path, step: int, say: Callable[[str], None]) -> None:
    """Rename the checkpoints after `step`, so that a run that continues from there never resumes from them.

    What unfinished saves and removals left behind is deleted.
    """
    for pattern in (f"step-*{PARTIAL}", "step-*.removed"):
        for leftover in (run / "checkpoints").glob(pattern):
            shutil.rmtree(leftover)
    for later in steps_saved(run):
        if later > step:
            path = step_folder(run, later)
            say(f"moved {path} to {set_aside(path).name}, since this run continues from step {step}")


def set_aside(path: Path) -> Path:
    """Rename `path` to the first free name with "old-" prefixes, and return that."""
    target = path
    while target.exists():
        target = target.with_name(f"old-{target.name}")
    return path.rename(target)
