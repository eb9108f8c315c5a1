"""Read what a replay needs from a run's folder: its settings over time, its checkpoints and its metrics."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock.checkpoint import folder
from oarlock.checkpoint.folder import Checkpoint
from oarlock.errors import BadInput
from oarlock.training.reports import logged_lines
from oarlock.training.run_folder import CONFIG, EARLIER

Line = dict[str, Any]
_OF_A_FEDERATION = ("federation.json", "run.json", "silo.json", "rounds")
_FURTHEST_CHECK = 200
"""A replay continues for at most this many steps, to a line of metrics.jsonl that covers its step."""


def training_lines(run: Path) -> dict[int, Line]:
    """The training lines of metrics.jsonl, by step."""
    return {line["step"]: line for line in logged_lines(run) if line["split"] == "train"}


@dataclass(frozen=True)
class RunRecord:
    path: Path
    config: dict[str, Any]
    recipes: list[tuple[float, dict[str, Any]]]
    """Each with the last step that it held for, in order."""
    lines: dict[int, Line]

    @classmethod
    def read(cls, path: Path) -> "RunRecord":
        """Refuses what cannot be replayed."""
        if not path.is_dir():
            raise BadInput(f"{path} is not a folder; name the output folder of oarlock train")
        if any((path / name).exists() for name in _OF_A_FEDERATION):
            raise BadInput(
                f"{path} is of a federation, which cannot be replayed: its steps depend on other silos' data"
            )
        if (path / folder.MANIFEST).exists():
            raise BadInput(f"{path} is a checkpoint; name its run's folder, and replay finds the nearest one")
        try:
            config = json.loads((path / CONFIG).read_bytes())
            recipes = [(int(each["until"]), each["recipe"]) for each in config.get(EARLIER, [])]
            record = cls(path, config, [*recipes, (math.inf, config["recipe"])], training_lines(path))
            is_private = any(recipe["settings"].get("sample_noise") for _, recipe in record.recipes)
            _ = config["layout"], config["device"], [recipe["resolved"] for _, recipe in record.recipes]
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise BadInput(
                f"{path} has no {CONFIG} from oarlock train, so it cannot be replayed; an Engine's steps are "
                "up to the loop that drives it"
            ) from None
        if is_private:
            raise BadInput(
                f"{path} was trained by DP-SGD (--sample-noise), which cannot be replayed: its batches and its "
                "noise are secret, and were never stored"
            )
        return record

    def check(self, step: int) -> None:
        """Refuse a step that the run lacks. An unfinished run may have made some after its last line."""
        last = max([0, *self.lines, *folder.steps_saved(self.path)])
        if len(self.recipes) > 1 or not (self.path / "model.safetensors").exists():
            period = int(self.config.get("print_freq", 10))
            last = (last // period + 1) * period
        if not 1 <= step <= last:
            raise BadInput(
                f"{self.path} has no step {step}; give --step from 1 to {last}, as in metrics.jsonl"
            )

    def checkpoint_before(self, step: int, say: Callable[[str], None]) -> Checkpoint | None:
        return folder.newest_of(
            self.path, [each for each in folder.steps_saved(self.path) if each < step], say
        )

    def from_the_start(self, recipe: dict[str, Any]) -> dict[str, Any]:
        """`recipe`, with its initial weights where they are now. Those of a task's defaults are left to the task."""
        settings = dict(recipe["settings"])
        if (named := settings.pop("init_from", None)) and "init_from" in recipe["given"]:
            # If both were typed as relative paths, the run's folder shows what they were relative to.
            typed, here = Path(self.config.get("output_dir") or "").parts, self.path.absolute().parts
            bases = [Path(*here[: -len(typed)])] if typed and here[-len(typed) :] == typed else []
            if not (found := [base / named for base in (*bases, Path()) if (base / named).exists()]):
                raise BadInput(f"the run started from {named}, which is not there; name it with --init-from")
            settings["init_from"] = str(found[0])
        return recipe | {"settings": settings}

    def line_covering(self, step: int) -> int | None:
        return min((each for each in self.lines if step <= each <= step + _FURTHEST_CHECK), default=None)

    @property
    def streams(self) -> int:
        """How many training streams the run had: one for each rank, if they differ by rank."""
        for saved in reversed(folder.steps_saved(self.path)):
            try:
                return int(Checkpoint.open(folder.step_folder(self.path, saved)).training["train_streams"])
            except BadInput:
                continue
        return 1

    @property
    def tie_to_ranks(self) -> str | None:
        """What made the run's result depend on its number of ranks, if anything is known to."""
        if self.config.get("world_size", 1) == 1:
            return None
        if self.streams > 1:
            return "a stream for each rank"
        if self.config.get("sync_batch_norm"):
            return "--sync-batch-norm"
        compress = self.config.get("compress")
        return f"--compress {compress}" if compress not in (None, "none") else None
