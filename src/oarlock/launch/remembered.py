"""What a run's folder remembers of its task and arguments, so that the folder is enough to use or continue it.

A run has this in config.json, and a federation or a silo in task.json.
"""

import inspect
import json
import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from oarlock import fetching
from oarlock.checkpoint import folder as checkpoints
from oarlock.checkpoint import preprocessing
from oarlock.checkpoint.files import replace_file, writing
from oarlock.config import files, resolve
from oarlock.config.training import BatchSettings, TaskSettings, Values
from oarlock.errors import BadInput
from oarlock.launch import import_guard, recorded_code
from oarlock.launch.recorded_code import Code, Untrusted
from oarlock.launch.recorded_paths import RecordedPath
from oarlock.launch.task_loading import BUILT_IN, TaskSource
from oarlock.task import Task
from oarlock.training import checkpointer, resolved_config, run_folder

OF_FEDERATION = "task.json"
_NAMES_CODE = re.compile(r".+\.py(:\w+)?")
Training = dict[str, Any]
"""A checkpoint's `training`, or a run's `recipe`: the task's class name and the settings."""


class Record(BaseModel):
    format: Literal[1] = 1
    task: Code | None = None
    """None for a built-in task, and for one that cannot be imported."""
    has_all_arguments: bool = True
    """False if the task was made by a program, or got objects that JSON cannot hold."""
    code: dict[str, Code] = {}
    """For callbacks and arguments that name code, by their text."""
    paths: list[RecordedPath] = []


def names_weights(named: object) -> bool:
    """Whether a command's first word is a run, a checkpoint or a weights file, and not a task."""
    if not isinstance(named, str | os.PathLike):
        return False
    path = Path(named).expanduser()
    if path.suffix.lower() in (".py", *files.SUFFIXES) or not os.path.exists(path):  # noqa: PTH110 (any text)
        return False
    # A folder of data may well be called images or text.
    return os.fspath(named) not in BUILT_IN or (path / "checkpoints").is_dir()


def is_federation(path: Path) -> bool:
    return any((path / name).is_file() for name in ("run.json", "silo.json", "silo-run.json"))


@dataclass(frozen=True)
class Run:
    path: Path
    """As it was named: the run's folder, or a checkpoint or weights in it."""
    folder: Path
    recipe: Training | None = None
    record: Record | None = None
    """None for a run of a release that kept none."""

    @classmethod
    def at(cls, path: Path) -> "Run":
        """Read what there is. Links are not followed upwards, since they could shrink what counts as the folder."""
        folder = Path(os.path.abspath(path))  # noqa: PTH100
        if not (folder / "checkpoints").is_dir() and not is_federation(folder):
            if folder.parent.name == "checkpoints":
                folder = folder.parents[1]
            elif folder.name in ("checkpoints", "model") or folder.is_file():
                folder = folder.parent
        for name in (run_folder.CONFIG, OF_FEDERATION):
            with suppress(OSError, ValueError, RecursionError):
                content = json.loads((folder / name).read_bytes())
                if isinstance(content, dict) and _is_training(recipe := content.get("recipe")):
                    with suppress(ValidationError):
                        return cls(path, folder, recipe, Record.model_validate(content.get("source")))
                    return cls(path, folder, recipe)
        return cls(path, folder)

    def task_source(self, command: str) -> TaskSource:
        """The run's task. If that may not be loaded, the error advises `command`, with {task} and {run} filled in."""
        training = self._training()
        name = re.sub(r"\W", "", str(training["task"])) if training else "Class"
        import_guard.keep_out_of(self.folder)
        try:
            return TaskSource(self._task_spec(training), keep_out_of=self.folder)
        except Untrusted as reason:
            advice = command.replace("{task}", f"FILE.py:{name}").replace(
                "{run}", shlex.quote(str(self.path))
            )
            raise BadInput(f"{reason}; name the task too: {advice}") from None
        finally:
            import_guard.keep_out_of(None)

    def _training(self) -> Training | None:
        if self.recipe or is_federation(self.folder):
            return self.recipe
        path = self.path
        if (path / "checkpoints").is_dir() or path.name == "checkpoints":
            path = checkpoints.find(path, lambda _: None).path
        checkpoint = checkpointer.describing(path)
        return checkpoint.training if checkpoint else None

    def _task_spec(self, training: Training | None) -> str:
        for built_in, spec in BUILT_IN.items():
            if training and training.get("built_in") and spec.endswith(f":{training['task']}"):
                return built_in
        if not (training and self.record):
            raise Untrusted(f"{self.path} has no record of its task")
        if not self.record.task:
            raise Untrusted(
                f"{self.path} was trained with a class that cannot be imported, such as one in a function, in a "
                'notebook or in a script without `if __name__ == "__main__"`'
            )
        if not self.record.has_all_arguments:
            raise Untrusted(f"{self.path} does not know its task's arguments, so give them with --set")
        return self.record.task.trusted(self.folder)

    def make_task(
        self,
        source: TaskSource,
        explicit: Values,
        earlier: Training | None,
        state: preprocessing.State | None,
        say: Callable[[str], None] = lambda _: None,
    ) -> Task:
        """Build the task, and hand it `state`. What `earlier` saved of the same task is the default."""
        if earlier and earlier["task"] == source.task_class().__name__ and not isinstance(source.named, Task):
            saved = resolved_config.saved_layers(earlier)[0]
            if source.keep_out_of:
                given = arguments_in(explicit)
                fetching.hold_back(
                    {key: value for key, value in arguments_in(saved).items() if key not in given}
                )
            explicit = resolve.layered(saved, self._arguments(source, saved, explicit, say), explicit)
        task = source.make(explicit)
        preprocessing.restore(task, state)
        return task

    def _arguments(
        self, source: TaskSource, saved: Values, explicit: Values, say: Callable[[str], None]
    ) -> Values:
        """The saved arguments that must be spelled anew here. Raises for one that names code that is not trusted."""
        changed, stored, given = {}, arguments_in(saved), arguments_in(explicit)
        is_named = source.keep_out_of is None
        for key, value in (_defaults_of(source) | stored).items():
            if key in given or not isinstance(value, str | Path):
                continue
            text = str(value)
            names_code = key in stored and _NAMES_CODE.fullmatch(text) and source.named not in BUILT_IN
            # The file may as well be data, which a task that the user named is free to read.
            if names_code and (
                not is_named or import_guard.is_inside(recorded_code.parts_of(text)[0], self.folder)
            ):
                changed[key] = self._trusted(text, f"--set {key}=")
                continue
            for each in (self.record or Record()).paths:
                is_this = (each.argument, each.given) == (key, str(Path(text)))
                if is_this and (moved := each.moved(self.folder, here_first=is_named)):
                    changed[key] = str(moved)
                    if Path(text).exists():
                        say(f"{key} is {moved}, as in training, and not the {text} that is here")
        data_dir = {"data_dir": Path(changed.pop("data_dir"))} if "data_dir" in changed else {}
        return data_dir | {"set": changed}

    def _trusted(self, spec: str, flag: str) -> str:
        try:
            if not (self.record and spec in self.record.code):
                raise Untrusted("it has no hash of that code")
            code, (place, name) = self.record.code[spec], recorded_code.parts_of(spec)
            trusted = code.trusted(self.folder)
            is_the_same_here = place.endswith(".py") and (Path(place).resolve(), name) == (
                code.file,
                code.name,
            )
            if "," in trusted and not is_the_same_here:
                raise Untrusted(f"{code.file} has a comma in its path")
            return spec if is_the_same_here else trusted
        except Untrusted as reason:
            raise BadInput(
                f"{self.path} was trained with {spec!r}, but {reason}; if you trust it, name it with {flag}..."
            ) from None

    def vetted_settings(self, earlier: Training | None, explicit: Values) -> Values:
        """The saved settings that name code and are not given anew, spelled for here. Raises if one is not trusted."""
        if "callbacks" in explicit or not (specs := _callbacks_in(earlier["settings"] if earlier else {})):
            return {}
        return {"callbacks": ",".join(self._trusted(spec, "--callbacks ") for spec in specs)}


def record_of(
    source: TaskSource, values: Values, folder: Path, explicit: Values, before: Run | None = None
) -> dict[str, Any]:
    """What to remember of a run in `folder`, with these settings. `before` is the run that it continues from."""
    earlier, kind = (before and before.record) or Record(), source.task_class()
    arguments = arguments_in(values)
    if isinstance(source.named, Task):
        has_all = not inspect.signature(kind).parameters
    else:
        has_all = arguments.keys() == arguments_in(resolve.as_json(_of_task(values))).keys()
    named = source.named if isinstance(source.named, str | type) else kind
    spec = named if isinstance(named, str) else recorded_code.spec_of(named)
    specs = [each for each in arguments.values() if isinstance(each, str) and _NAMES_CODE.fullmatch(each)]
    code = {each: found for each in (*specs, *_callbacks_in(values)) if (found := Code.of(each))}
    typed = _defaults_of(source)
    with suppress(BadInput):  # saved arguments need not suit a task that is already made, or another class
        typed |= source.arguments(_of_task(values))
    paths = {(each.argument, each.given): each for each in earlier.paths} | {
        (key, path.given): path
        for key, value in typed.items()
        if (path := RecordedPath.of(key, value, folder))
    }
    for each in earlier.paths:
        moved = each.moved(before.folder, here_first=source.keep_out_of is None) if before else None
        if moved and each.argument not in arguments_in(explicit):
            paths[each.argument, each.given] = RecordedPath.at(each.argument, each.given, moved, folder)
    return Record(
        task=Code.of(spec) if spec and spec not in BUILT_IN else None,
        has_all_arguments=has_all,
        code=earlier.code | code,
        paths=list(paths.values()),
    ).model_dump(mode="json")


def write_for_federation(folder: Path, source: TaskSource, values: Values) -> None:
    kind = source.task_class()
    settings = resolve.as_json(resolve.only(values, resolve.names(TaskSettings, BatchSettings)))
    recipe = {
        "task": kind.__name__,
        "built_in": kind.__module__.startswith("oarlock.tasks."),
        "settings": settings,
        "given": sorted(settings),
    }
    content = {
        "format": 1,
        "recipe": recipe,
        "source": record_of(source, values, folder, values),
    }
    with writing(path := folder / OF_FEDERATION):
        replace_file(path, [json.dumps(content, indent=2).encode(), b"\n"])


def _is_training(value: Any) -> bool:
    kinds = {"task": str, "settings": dict, "given": list}
    return isinstance(value, dict) and all(isinstance(value.get(key), kind) for key, kind in kinds.items())


def _callbacks_in(values: Values) -> list[str]:
    specs = str(values.get("callbacks", "none"))
    return [] if specs == "none" else [spec.strip() for spec in specs.split(",")]


def _of_task(values: Values) -> Values:
    return resolve.only(values, resolve.names(TaskSettings))


def arguments_in(values: Values) -> dict[str, Any]:
    arguments = {key.replace("-", "_"): value for key, value in values.get("set", {}).items()}
    return arguments | resolve.only(values, frozenset({"data_dir"}))


def _defaults_of(source: TaskSource) -> dict[str, Any]:
    parameters = inspect.signature(source.task_class()).parameters
    return {name: each.default for name, each in parameters.items() if each.default is not each.empty}
