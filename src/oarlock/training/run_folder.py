"""Choose a run's output folder, lock it, and keep it from overwriting another run."""

import contextlib
import fcntl
import itertools
import json
import re
import shlex
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from oarlock.checkpoint import folder
from oarlock.checkpoint.files import replace_file
from oarlock.checkpoint.folder import Checkpoint
from oarlock.config.training import is_utf8
from oarlock.errors import BadInput, listing
from oarlock.training.logging.metrics_log import Best

FORMAT = 1
CONFIG = "config.json"
EARLIER = "earlier_recipes"
"""In config.json: the settings that held `until` a resume changed them, which a replay needs."""
_CONTENTS = (
    CONFIG,
    "privacy.json",
    "metrics.jsonl",
    "logs",
    "checkpoints",
    "best.safetensors",
    "model.safetensors",
    "model",
)
_RESULTS = ("model.safetensors", "best.safetensors", "model", "metrics.jsonl")
_RUNS = Path("runs")
_LOCK_TIMEOUT = 3


def choose(task_name: str, output_dir: Path | None, resume: bool | Path) -> Path:
    """Return `output_dir`, or else the folder of the run to resume, or else a new one under runs/."""
    if output_dir:
        return output_dir
    if isinstance(resume, Path):
        for run in (resume, *list(resume.absolute().parents)[:2]):
            if (run / CONFIG).exists() and (run / "checkpoints").is_dir():
                return run
    name = re.sub(r"[^\w.-]", "_", task_name.lower())
    candidates = (_RUNS / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    if resume is True and (
        taken := [
            run
            for run in _RUNS.glob(f"*/{CONFIG}")
            if re.fullmatch(rf"{re.escape(name)}(-\d+)?", run.parent.name)
        ]
    ):
        return max(taken, key=lambda config: config.stat().st_mtime).parent
    return next(run for run in candidates if not run.exists())


def of_launch(launch: str, output_dir: Path | None, resume: bool | Path) -> Path | None:
    """Return the folder that an earlier attempt of this launch began, if any."""
    near = [resume, *list(resume.absolute().parents)[:2]] if isinstance(resume, Path) else []
    for run in [output_dir] if output_dir else [*near, *_RUNS.glob("*")]:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            if json.loads((run / CONFIG).read_bytes()).get("launch") == launch:
                return run
    return None


def lock(
    path: Path, say: Callable[[str], None], advice: str = "stop it, or choose another --output-dir"
) -> IO[bytes]:
    """Create the folder and lock it. Closing the returned file releases the lock."""
    if not is_utf8(str(path)):
        raise BadInput(f"the name of {path} is not UTF-8, so weights in it could not be read; rename it")
    try:
        path.mkdir(parents=True, exist_ok=True)
        file = (path / ".lock").open("ab")
    except OSError as error:
        raise BadInput(f"cannot write to {path}: {error.strerror}; choose another --output-dir") from None
    # The ranks of a run that was just killed take a moment to exit.
    deadline = time.monotonic() + _LOCK_TIMEOUT
    while True:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            if time.monotonic() < deadline:
                time.sleep(0.1)
                continue
            file.close()
            raise BadInput(f"another run is using {path}; {advice}") from None
        except OSError:
            say(f"{path} cannot be locked; take care that no other run uses it")
        return file


class RunFolder:
    """A run's output folder. Only rank 0 has one."""

    def __init__(self, path: Path, task_name: str, say: Callable[[str], None]) -> None:
        self.path, self._task_name, self._say = path, task_name, say
        self._lock: IO[bytes] | None = None
        self._made = not path.exists()

    def claim(self, resume: bool | Path, overwrite: bool) -> Checkpoint | None:
        """Lock the folder, and return the checkpoint to resume, if any. Nothing in it changes until `begin`."""
        self._lock = lock(self.path, self._say)
        present = [name for name in _CONTENTS if (self.path / name).exists()]
        config = self._config()
        if present and config is None and not (resume and present == ["checkpoints"]):
            raise BadInput(
                f"{self.path} is not an Oarlock run, and holds {listing(present)}, which a run would replace; "
                "choose another --output-dir"
            )
        elsewhere = isinstance(resume, Path) and not resume.resolve().is_relative_to(self.path.resolve())
        if self._holds_work(present) and not overwrite and (not resume or elsewhere):
            raise BadInput(
                f"{self.path} already holds a run; continue it with --resume, replace it with --overwrite, "
                "or choose another --output-dir"
            )
        if resume and config and config.get("task") != self._task_name:
            raise BadInput(
                f"{self.path} holds a run of {config.get('task')}, not of {self._task_name}; "
                "choose another --output-dir"
            )
        if isinstance(resume, Path):
            return folder.find(resume, self._say)
        checkpoint = folder.newest_whole(self.path, self._say) if resume else None
        if resume and not checkpoint:
            self._say(f"{self.path} holds no complete checkpoint, so this run starts from the beginning")
        return checkpoint

    def _holds_work(self, present: list[str]) -> bool:
        """Whether the folder has results. An attempt that logged nothing has none, so its command can be rerun."""
        metrics = self.path / "metrics.jsonl"
        has_lines = metrics.exists() and metrics.stat().st_size > 0
        return has_lines or bool(set(present) - {CONFIG, "logs", metrics.name})

    def _config(self) -> dict[str, Any] | None:
        try:
            config = json.loads((self.path / CONFIG).read_bytes())
        except (OSError, ValueError):
            return None
        return config if isinstance(config, dict) and "oarlock" in config else None

    def saved_config(self) -> Any:
        """Return the resolved config that an earlier attempt wrote to config.json, or None."""
        return (self._config() or {}).get("recipe")

    def set_aside_later_best(self, step: int, rule: str) -> None:
        """Move best.safetensors aside if it is from after `step`, the step that the run goes back to."""
        best = self.path / "best.safetensors"
        if (Best(rule).recall(best)[1] or 0) > step:
            self._say(f"moved {best} to {folder.set_aside(best).name}, since it is from after step {step}")

    def begin(self, config: dict[str, Any], resumed_step: int | None, overwrite: bool) -> None:
        """Clear what the run replaces, and write config.json. Call it after set-up, so a failed start loses nothing."""
        if overwrite:
            # The config continues marking the folder as a run until the new one replaces it.
            for path in (self.path / name for name in _CONTENTS if name != CONFIG):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        elif resumed_step is None:
            self._set_aside_results()
        folder.set_aside_after(self.path, -1 if resumed_step is None else resumed_step, self._say)
        if resumed_step and not overwrite and (earlier := self._earlier(resumed_step, config.get("recipe"))):
            config = config | {EARLIER: earlier}
        content = json.dumps({"format": FORMAT, "task": self._task_name, **config}, indent=2)
        replace_file(self.path / CONFIG, [content.encode(), b"\n"])

    def _earlier(self, step: int, recipe: Any) -> list[dict[str, Any]]:
        """The recipes up to `step`, from which the run continues with `recipe`."""
        before = self._config() or {}
        earlier = before.get(EARLIER, [])
        kept = [each for each in earlier if each["until"] < step]
        last = earlier[len(kept)]["recipe"] if len(kept) < len(earlier) else before.get("recipe")
        is_same = not last or all(last.get(key) == recipe.get(key) for key in ("settings", "resolved"))
        return kept if is_same else [*kept, {"until": step, "recipe": last}]

    def _set_aside_results(self) -> None:
        """Rename the results of a run whose checkpoints are gone. Metrics without a model are not kept."""
        if any((self.path / name).exists() for name in _RESULTS[:2]):
            moved = [folder.set_aside(path) for name in _RESULTS if (path := self.path / name).exists()]
            self._say(
                f"moved the earlier results to {listing(each.name for each in moved)}; to continue from "
                f"their weights, start a new run with --init-from {shlex.quote(str(moved[0]))}"
            )

    def release(self) -> None:
        """Unlock the folder, and remove it if this run created it and wrote nothing."""
        if self._lock:
            self._lock.close()
            if self._made and [each.name for each in self.path.iterdir()] == [".lock"]:
                shutil.rmtree(self.path)
