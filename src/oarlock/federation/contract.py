"""Compare two parties' tasks: their classes and columns by name, and their code and arguments by hash.

Other classes or columns break the contract, and the silo is refused. Other code may be meant, so it is only shown.
"""

import contextlib
import hashlib
import inspect
import json
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oarlock.errors import BadInput, listing
from oarlock.federation.protocol import TaskIdentity
from oarlock.task import contract_of

Arguments = Mapping[str, Any] | None
"""Those that a task's constructor got. None if the task came as an object."""


def file_digest(kind: type) -> str | None:
    """Hash the file that defines a class, ignoring line endings. None for Oarlock's own classes."""
    with contextlib.suppress(TypeError, OSError):
        if not kind.__module__.startswith("oarlock."):
            return _digest(inspect.getsource(inspect.getmodule(kind)).lstrip("\ufeff"))  # type: ignore[arg-type]
    return None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def identity_of(
    task: object, arguments: Arguments, classes: list[str] | None = None, labels: list[str] | None = None
) -> TaskIdentity:
    """Describe a task for the other side. `classes` name the model's outputs, and `labels` the data's classes."""
    declared = contract_of(task)
    return TaskIdentity(
        name=type(task).__name__,
        file=file_digest(type(task)),
        arguments=None if arguments is None else _digests(type(task), arguments, declared.arguments),
        classes=classes,
        columns=None if declared.columns is None else list(map(str, declared.columns)),
        labels=None if classes else labels,
    )


def _digests(kind: type, given: Mapping[str, Any], chosen: Sequence[str] | None) -> dict[str, str]:
    """Hash each argument that changes the model. Defaults are filled in, so typing one changes nothing."""
    parameters = inspect.signature(kind).parameters
    values = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    values |= given
    if chosen is None:
        chosen = [name for name in values if not _is_path(name, values[name], parameters.get(name))]
    elif unknown := [name for name in chosen if name not in values and name not in parameters]:
        raise BadInput(
            f"contract() names {listing(unknown)}, which {kind.__name__} does not take as arguments"
        )
    return {name: _digest(json.dumps(_plain(values.get(name)))) for name in sorted(chosen)}


def _is_path(name: str, value: Any, parameter: inspect.Parameter | None) -> bool:
    annotation = parameter.annotation if parameter else None
    is_annotated = Path in (annotation, *typing.get_args(annotation))
    return name == "data_dir" or isinstance(value, Path) or is_annotated


def _plain(value: Any) -> Any:
    """Convert to JSON that does not depend on the process. A default of 1 and a typed 1.0 are the same."""
    if isinstance(value, Mapping):
        return sorted((str(key), json.dumps(_plain(item))) for key, item in value.items())
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str | int | float | None):
        return value
    text = getattr(value, "__qualname__", None) or str(value)
    return type(value).__name__ if " at 0x" in text else text


def hashes_of(task: TaskIdentity | None) -> dict[str, Any] | None:
    """What the audit logs of both sides record of a task."""
    return task.model_dump(include={"name", "file", "arguments"}) if task else None


def differences(ours: TaskIdentity, theirs: TaskIdentity | None) -> list[str]:
    """A phrase for each way in which the code or its arguments differ."""
    if theirs is None:
        return ["an older Oarlock, which does not describe its task"]
    if ours.name != theirs.name:
        return [f"the class ({min(ours.name, theirs.name)} and {max(ours.name, theirs.name)})"]
    found = ["the task's file"] if ours.file != theirs.file else []
    if ours.arguments is None or theirs.arguments is None:
        return found + ["how it was made (as a class and as an object)"] * (
            ours.arguments != theirs.arguments
        )
    names = sorted(ours.arguments.keys() | theirs.arguments.keys())
    return found + [
        f"--set {name}" for name in names if ours.arguments.get(name) != theirs.arguments.get(name)
    ]


def breach(due: TaskIdentity, theirs: TaskIdentity) -> str | None:
    """Why a silo with `theirs` cannot take part, with what it should do; or None."""
    classes = theirs.classes or theirs.labels
    if due.classes and classes and (fault := _unlike("classes", due.classes, classes)):
        return (
            f"{fault}; a label is a place in the list {listing(due.classes, 12)}, so have its task number the "
            "samples by that list, and declare it in contract()"
        )
    if due.columns and theirs.columns and (fault := _unlike("columns", due.columns, theirs.columns)):
        return f"{fault}; have its task read {listing(due.columns, 12)}, in that order"
    return None


def _unlike(what: str, due: list[str], found: list[str]) -> str | None:
    if due == found:
        return None
    known, had = set(due), set(found)
    extra, missing = [name for name in found if name not in known], [name for name in due if name not in had]
    faults = [f"have {listing(map(repr, extra))}, unknown to the federation"] if extra else []
    faults += [f"lack {listing(map(repr, missing))}"] if missing else []
    return f"its {what} " + (", and ".join(faults) or f"are in another order, {listing(found, 12)}")
