"""Store what a task took from its training data, such as classes or scaling, with the weights that depend on it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oarlock.checkpoint.folder import Checkpoint, NewerFormat
from oarlock.errors import BadInput
from oarlock.task import Task

KEY = "preprocessing"
"""In a checkpoint's training state, and in a weights file's metadata."""
FORMAT = 1
State = dict[str, Any]


def of_task(task: Task) -> State | None:
    """The task's `preprocessing_state()`, as it will come back from a file."""
    if (state := task.preprocessing_state()) is None:
        return None
    if not isinstance(state, Mapping):
        raise BadInput(f"preprocessing_state() should return a dict, not a {type(state).__name__}")
    plain: State = _as_json(state, "preprocessing_state()")
    return plain


def _as_json(value: Any, name: str) -> Any:
    if isinstance(value, Mapping):
        if others := [key for key in value if not isinstance(key, str)]:
            raise BadInput(
                f"{name} has the key {others[0]!r}, which JSON would change; use text keys, or a list"
            )
        return {key: _as_json(item, f"{name}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item, name) for item in value]
    if not isinstance(value, str | int | float | None):
        raise BadInput(
            f"{name} holds a {type(value).__name__}, which JSON cannot; "
            "give text, numbers, lists and dicts, for example with .tolist()"
        )
    return value


def stored(state: State) -> dict[str, Any]:
    return {"format": FORMAT, "state": state}


def metadata_for(state: State | None) -> dict[str, str]:
    return {} if state is None else {KEY: json.dumps(stored(state))}


def read(note: Any, path: Path) -> State | None:
    """The inverse of `stored`. None if there is no note, or if it is another program's."""
    if not (isinstance(note, dict) and isinstance(note.get("format"), int) and "state" in note):
        return None
    if note["format"] > FORMAT:
        raise NewerFormat(f"{path} is from a newer Oarlock than this; upgrade Oarlock")
    return note["state"] if isinstance(note["state"], dict) else None


def in_checkpoint(checkpoint: Checkpoint | None) -> State | None:
    return read(checkpoint.training.get(KEY), checkpoint.path) if checkpoint else None


def restore(task: Task, state: State | None) -> None:
    """Hand `state` to the task, before any other call: even `defaults()` may depend on it."""
    if state is not None:
        task.load_preprocessing_state(state)
