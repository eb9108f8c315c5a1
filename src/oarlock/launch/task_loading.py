"""Import the task that the user named, convert the `--set` values to its constructor's types, and instantiate it."""

import contextlib
import importlib
import importlib.util
import inspect
import json
import sys
import traceback
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from torch import nn

from oarlock import seeds
from oarlock.compat import lightning
from oarlock.config import advice, files, resolve
from oarlock.config.training import Settings, Values
from oarlock.errors import BadInput, listing, suggest
from oarlock.launch import import_guard
from oarlock.task import Task

BUILT_IN = {
    "chat": "oarlock.tasks.text.chat.task:Chat",
    "digits": "oarlock.tasks.digits:Digits",
    "images": "oarlock.tasks.images:Images",
    "table": "oarlock.tasks.table.task:Table",
    "text": "oarlock.tasks.text:Text",
}


@dataclass(frozen=True)
class TaskSource:
    """A task as the user named it: by a string, as a class, or as an instance.

    Each rank makes its own task from this.
    """

    named: str | type[Task] | Task
    kinds: tuple[type[Any], ...] = (Task,)
    keep_out_of: Path | None = None
    """The folder of the run that named the task, if the user did not. Nothing is imported from it."""

    def task_class(self) -> type[Task]:
        """Import the class if need be, and check that it is a complete subclass of one of `kinds`."""
        import_guard.keep_out_of(self.keep_out_of)
        found: Any = find(self.named, self.kinds) if isinstance(self.named, str) else self.named
        found = lightning.as_task(found) if isinstance(found, type) else found
        found = type(found) if isinstance(found, self.kinds) else found
        if not (isinstance(found, type) and issubclass(found, self.kinds)):
            raise BadInput(f"{self.named!r} is not a task; a task is a subclass of oarlock.Task")
        if inspect.isabstract(found):
            raise BadInput(
                f"{found.__name__} lacks {listing(f'{m}()' for m in sorted(vars(found)['__abstractmethods__']))}"
            )
        return found

    def arguments(self, values: Values) -> dict[str, Any]:
        """The constructor's arguments, from `--set` and `--data-dir`, converted to their annotated types."""
        explicit = dict(values.get("set", {}))
        if "data_dir" in values:
            explicit["data_dir"] = str(values["data_dir"])
        if isinstance(self.named, str | type):
            return _converted(self.task_class(), explicit)
        if explicit:
            raise BadInput(
                f"the task is already made, so {listing(explicit)} cannot reach it; pass its class"
            )
        return {}

    def made_with(self, values: Values) -> dict[str, Any] | None:
        """Like `arguments`, but None for a task that came as an object."""
        return self.arguments(values) if isinstance(self.named, str | type) else None

    def make(self, values: Values) -> Task:
        """Instantiate the task, with the random generators seeded by `--seed`."""
        arguments = self.arguments(values)
        if not isinstance(self.named, str | type):
            return _checked(self.named)
        kind = self.task_class()
        try:
            inspect.signature(kind).bind(**arguments)
        except TypeError as error:
            raise BadInput(f"{kind.__name__} is {error}; give it with --set NAME=VALUE") from None
        with seeds.seeded(values.get("seed", 0)):
            return _checked(kind(**arguments))


def from_file(path: Path, kind: type[Settings], kinds: tuple[type[Any], ...]) -> tuple[TaskSource, Values]:
    """A settings file's task and settings. An argument that wants text gets it as written, as from `--set`."""
    name, values = files.read(path, kind)
    source = TaskSource(name, kinds)
    if arguments := values.get("set"):
        annotations, written = _annotations(source.task_class()), files.arguments_as_written(path)
        for key, value in arguments.items():
            adapter = _adapter(annotations.get(key.replace("-", "_"), Any))
            if not _accepts(adapter, value) and _accepts(adapter, written[key]):
                arguments[key] = written[key]
    return source, values


def _checked(task: Task) -> Task:
    """Refuse a task that has overwritten its `model` or `dataset` method with an attribute."""
    if not isinstance(task, Task):  # an ArraySilo
        return task
    kind = type(task).__name__
    for name in ("model", "dataset"):
        if not callable(held := getattr(task, name)) or (
            isinstance(held, nn.Module) and list(held.parameters())
        ):
            raise BadInput(
                f"{kind} sets self.{name}, which hides its {name}(); give the attribute another name"
            )
    return task


def find(spec: str, kinds: tuple[type[Any], ...]) -> object:
    """Import what `spec` names: a built-in task, file.py:Name, module:Name, or a file.py with one of `kinds`."""
    place, colon, name = BUILT_IN.get(spec, spec).rpartition(":")
    if not colon:
        place, name = name, ""
    if not (colon or place.endswith(".py")):
        hint = suggest(spec, BUILT_IN)
        raise BadInput(f"{spec} is not a built-in task, file.py:Class, module:Class or a .yaml file{hint}")
    try:
        module = _import_file(Path(place).expanduser()) if place.endswith(".py") else _import_module(place)
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        raise BadInput(f"{place} fails to import{_where(error)}: {type(error).__name__}: {error}") from None
    tasks = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, kinds) and value.__module__ == module.__name__
    }
    tasks = tasks or {
        key: value
        for key, value in vars(module).items()
        if lightning.is_module(value) and value.__module__ == module.__name__
    }
    if not name and len(tasks) == 1:
        return next(iter(tasks.values()))
    if not name:
        raise BadInput(
            f"{place} has the tasks {listing(tasks, 8)}; name one, as in {place}:{next(iter(tasks))}"
            if tasks
            else f"{place} has no subclass of oarlock.Task; put the model, its data and its loss in one"
        )
    if not hasattr(module, name):
        raise BadInput(f"{place} has no {kinds[0].__name__.lower()} {name}{suggest(name, tasks)}")
    return getattr(module, name)


def _where(error: BaseException) -> str:
    """The location of an import error, in the user's own code if possible."""
    ours = ("<frozen", str(Path(__file__)), str(Path(importlib.__file__)))
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)
    ]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    return f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""


def _import_module(name: str) -> ModuleType:
    if not name.startswith("oarlock.") and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise BadInput(f"the task's file {path} does not exist")
    path, name = path.resolve(), path.stem
    # The file may be named like a module that is in use, such as data.py or tokenize.py.
    while name in sys.modules or name in sys.stdlib_module_names:
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _annotations(kind: type[Task]) -> dict[str, Any]:
    """The type of each of the constructor's named arguments: its annotation, or else that of a simple default."""
    try:
        hints = typing.get_type_hints(kind.__init__, include_extras=True)
    except (NameError, TypeError):
        hints = {}
    return {
        name: hints.get(name, type(each.default) if isinstance(each.default, str | int | float) else Any)
        for name, each in inspect.signature(kind).parameters.items()
        if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }


def _converted(kind: type[Task], explicit: Mapping[str, Any]) -> dict[str, Any]:
    named = _annotations(kind)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(kind).parameters.values())
    arguments = {}
    for spelled, value in explicit.items():
        key = spelled.replace("-", "_")
        if key not in named and not takes_any:
            if key == "data_dir":
                raise BadInput(f"{kind.__name__} has no argument named data_dir; leave out --data-dir")
            is_setting = key in Settings.model_fields or key in resolve.ALIASES
            hint = (
                f"; did you mean {resolve.flag(key)}?"
                if is_setting
                else advice.for_argument(key, named, Settings.model_fields, resolve.flag)
            )
            raise BadInput(f"{kind.__name__} has no argument {key}{hint or suggest(key, named)}")
        arguments[key] = _convert(key, value, named.get(key, Any))
    return arguments


def _adapter(annotation: Any) -> TypeAdapter[Any]:
    try:
        return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))
    except PydanticUserError:  # a model or dataclass, which has a config of its own
        return TypeAdapter(annotation)


def _accepts(adapter: TypeAdapter[Any], value: Any) -> bool:
    try:
        adapter.validate_python(value)
    except ValidationError:
        return False
    return True


def _convert(key: str, value: Any, annotation: Any) -> Any:
    """Validate `value` as the annotated type, trying each of its readings in turn."""
    adapter, readings = _adapter(annotation), [value]
    if isinstance(value, str):
        readings = _readings(value, text_first=annotation is not Any and key != "data_dir")
        readings = [value] if key == "data_dir" else [*_as_json(value, adapter), *readings]
    elif isinstance(value, int | float) and not isinstance(value, bool):
        readings.append(str(value))
    failures = []
    for reading in readings:
        try:
            return adapter.validate_python(reading)
        except ValidationError as error:
            failures.append(resolve.complaint(error))
    raise BadInput(f"--set {key} {failures[0]}, not {value!r}")


def _as_json(text: str, adapter: TypeAdapter[Any]) -> list[Any]:
    """null, true, false, a list or a dict, if the type names that beside text. `--hosts` sends them so."""
    if text in ("null", "true", "false") or text.startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError, NotImplementedError):
            adapter.validate_json(text, strict=True)
            return [json.loads(text)]
    return []


def _readings(text: str, text_first: bool) -> list[Any]:
    """The values that a command-line word can stand for, in order of preference.

    `text_first` prefers the text itself.
    """
    others: list[Any] = [None] if text.lower() in ("none", "null") else []
    try:
        others.append(json.loads(text))
    except (ValueError, RecursionError):
        others += [text.lower() == "true"] if text.lower() in ("true", "false") else []
    if not text_first:
        return [*others, text]
    return [text, *others, [item.strip() for item in text.split(",")]]
