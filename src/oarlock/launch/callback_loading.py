"""Import the callbacks that `--callbacks` names. A name that only a run's folder has is never imported."""

import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from oarlock.config.training import Values
from oarlock.errors import BadInput
from oarlock.launch import task_loading

NONE = "none"


class Callback:
    """Gives `task_loading.find` the word for its messages."""


def split(callbacks: Any) -> tuple[str | None, list[Callable[..., object]]]:
    """`oarlock.train`'s argument, as the setting and the callbacks that are objects already."""
    is_several = isinstance(callbacks, Iterable) and not (callable(callbacks) or isinstance(callbacks, str))
    given = list(callbacks) if is_several else [callbacks]
    names = [each for each in given if isinstance(each, str)]
    return ",".join(names) or None, [_checked(each) for each in given if not isinstance(each, str)]


def named(explicit: Values, earlier: dict[str, Any] | None = None) -> list[Callable[..., object]]:
    """Import the callbacks that the user's settings name. `earlier` describes the run that this one continues from."""
    before = earlier["settings"].get("callbacks", NONE) if earlier else NONE
    if "callbacks" not in explicit and before != NONE:
        raise BadInput(
            "the run has callbacks, which are not imported unless you name them; add "
            f"--callbacks {shlex.quote(str(before))} if you trust that, or --callbacks none to continue without"
        )
    specs = explicit.get("callbacks", NONE)
    return [] if specs == NONE else [each for spec in specs.split(",") for each in _imported(spec.strip())]


def _imported(spec: str) -> list[Callable[..., object]]:
    """A function, a callable object, a class to make one of, or a list of these."""
    place, _, name = spec.rpartition(":")
    if not (place and name):
        raise BadInput(f"--callbacks takes file.py:name or module:name, separated by commas, not {spec!r}")
    if place.endswith(".py") and not Path(place).expanduser().is_file():
        raise BadInput(f"--callbacks names {place}, which does not exist")
    found = task_loading.find(spec, (Callback,))
    return [_checked(_made(each)) for each in (found if isinstance(found, list | tuple) else [found])]


def _made(found: Any) -> Any:
    try:
        return found() if isinstance(found, type) else found
    except TypeError as error:
        raise BadInput(
            f"the callback {found.__name__} cannot be made without arguments ({error}); give them defaults, "
            "or name an instance"
        ) from None


def _checked(callback: Any) -> Callable[..., object]:
    if not callable(callback):
        raise BadInput(f"a callback is called as callback(engine, report), and {callback!r} cannot be")
    return callback  # type: ignore[no-any-return]
