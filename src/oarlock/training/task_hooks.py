"""Find a task's `lr_factors`, `begin_epoch` and `callbacks` hooks.

A task that was written before these existed may use their names for something else, and is then not called.
"""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from oarlock.task import Task

_NAMES = ("lr_factors", "begin_epoch", "callbacks")


def _is_own_method(task: Task, name: str) -> bool:
    found = inspect.getattr_static(task, name)
    is_method = inspect.isfunction(found) or isinstance(found, staticmethod | classmethod)
    return is_method and name not in vars(task) and found is not getattr(Task, name)


def _why_not_called(task: Task, name: str) -> str | None:
    parameters = list(inspect.signature(getattr(Task, name)).parameters)[1:]
    try:
        inspect.signature(getattr(task, name)).bind(*parameters)
    except TypeError:
        return f"it cannot be called as {name}({', '.join(parameters)})"
    for kind in type(task).__mro__:
        for other, member in vars(kind).items():
            if other != name and inspect.isfunction(member) and name in _names_in(member.__code__):
                return f"its {other}() uses that name itself"
    return None


def _names_in(code: Any) -> set[str]:
    return set(code.co_names).union(*map(_names_in, filter(inspect.iscode, code.co_consts)))


def is_defined(task: Task, name: str) -> bool:
    """Whether the task has a method of that name for Oarlock to call."""
    return _is_own_method(task, name) and not _why_not_called(task, name)


def of(task: Task, name: str) -> Callable[..., Any]:
    """That method, or else the default."""
    return getattr(task, name) if is_defined(task, name) else MethodType(getattr(Task, name), task)


def warnings_about(task: Task) -> list[str]:
    return [
        f"warning: Oarlock does not call the task's {name}(), since {reason}"
        for name in _NAMES
        if _is_own_method(task, name) and (reason := _why_not_called(task, name))
    ]
