"""Call an object in another process, or on all ranks, through a typed interface.

Arguments and results cross as JSON data, and the interface's annotations convert them on both sides.
"""

import inspect
import typing
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter

Interface = TypeVar("Interface")
Send = Callable[[str, dict[str, Any]], Any]
"""Takes a method's name and its arguments, and returns what `answer` gave."""


@cache
def _adapters(interface: type, method: str) -> dict[str, TypeAdapter[Any]]:
    return {
        name: TypeAdapter(kind) for name, kind in typing.get_type_hints(getattr(interface, method)).items()
    }


class _Proxy:
    def __init__(self, interface: type, send: Send) -> None:
        self._interface, self._send = interface, send

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, method: str, /, *positional: Any, **named: Any) -> Any:
        adapters = _adapters(self._interface, method)
        bound = inspect.signature(getattr(self._interface, method)).bind(self, *positional, **named).arguments
        arguments = {
            name: adapters[name].dump_python(value) for name, value in bound.items() if name != "self"
        }
        return adapters["return"].validate_python(self._send(method, arguments))


def proxy(interface: Callable[..., Interface], send: Send) -> Interface:
    """An object with the interface's methods, each of which is sent."""
    return cast(Interface, _Proxy(cast(type, interface), send))


def answer(interface: Any, target: object, method: str, arguments: dict[str, Any]) -> Any:
    """Make a call that a proxy has sent."""
    adapters = _adapters(interface, method)
    converted = {name: adapters[name].validate_python(value) for name, value in arguments.items()}
    return adapters["return"].dump_python(getattr(target, method)(**converted))
