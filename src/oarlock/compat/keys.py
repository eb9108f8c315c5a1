"""Account for every key of another tool's configuration: each is applied, reported as having no effect, or refused."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import Annotated, Any, TypeVar, cast

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from oarlock.config import resolve
from oarlock.config.training import Values, as_number
from oarlock.errors import BadInput

Kind = TypeVar("Kind")
Default = TypeVar("Default")


@dataclass(frozen=True)
class Conversion:
    """The settings that a file converts to, notices for the user, and the task if the file names one."""

    values: Values
    remarks: list[str] = field(default_factory=list)
    task: str | None = None


def flattened(content: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested mappings, under dotted keys."""
    for key, value in content.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(Annotated[kind, BeforeValidator(as_number)] if kind in (int, float) else kind)


class Keys:
    """A file's keys. A converter consumes them one by one, and `left` holds those that remain."""

    def __init__(self, source: str, values: Mapping[str, Any]) -> None:
        self._source, self.left = source, dict(values)
        self._ignored: list[str] = []
        self._refusals: list[str] = []
        self.remarks: list[str] = []
        self.known: set[str] = set()
        """The keys and sections that the converter has looked for."""

    def take(self, key: str, kind: type[Kind]) -> Kind | None:
        """Consume a key, and return its value validated as `kind`: None if it is absent or null."""
        self.known.add(key)
        if (value := self.left.pop(key, None)) is None:
            return None
        try:
            return cast(Kind, _adapter(cast(Any, kind)).validate_python(value))
        except ValidationError as error:
            raise BadInput(f"{self._source}: {key} {resolve.complaint(error)}, not {value!r}") from None

    def take_or(self, key: str, kind: type[Kind], default: Default) -> Kind | Default:
        """Like `take`, with a default for an absent or null key."""
        return default if (value := self.take(key, kind)) is None else value

    def within(self, *sections: str) -> list[str]:
        """Return the unconsumed keys that have one of these names, or lie in one of these sections."""
        wanted, depth = set(sections), 1 + max((each.count(".") for each in sections), default=0)
        return [
            key
            for key in self.left
            if not wanted.isdisjoint(accumulate(key.split(".", depth)[:depth], "{}.{}".format))
        ]

    def no_effect(self, *sections: str) -> None:
        """Consume keys, or entire sections, that do not change the result."""
        self.known.update(sections)
        for key in self.within(*sections):
            self._ignored.append(key)
            del self.left[key]

    def refuse(self, key: str, reason: str) -> None:
        """Consume a key as an error, which `finish` raises."""
        self.left.pop(key, None)
        self._refusals.append(f"{key} {reason}")

    def only_if(self, key: str, harmless: Any, reason: str) -> None:
        """Consume a key that has no effect at the value `harmless`, and refuse it at any other."""
        value = self.left.get(key, harmless)
        if value is None or str(value).lower() == str(harmless).lower() or value == harmless:
            self.no_effect(key)
        else:
            self.refuse(key, f"is {value!r}, {reason}")

    def finish(self, unknown: str) -> list[str]:
        """Return the remarks, or raise one error for all refused and remaining keys. `unknown` describes the latter."""
        if faults := [*self._refusals, *(f"{key} {unknown}" for key in self.left)]:
            listed = faults[0] if len(faults) == 1 else "".join(f"\n  {fault}" for fault in faults)
            raise BadInput(f"{self._source} cannot be followed as it is: {listed}")
        ignored = [f"no effect on the result: {', '.join(self._ignored)}"] if self._ignored else []
        return [f"{self._source}: {remark}" for remark in (*self.remarks, *ignored)]
