"""Validate settings, and merge layers of them: flags over a file over a task's defaults.

Flags, files, `defaults()` and Python keywords all pass through `checked`, so they accept the same names and values.
"""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from pydantic import (
    BaseModel,
    ValidationError,
)

from oarlock.config import advice
from oarlock.config.training import SWITCHES, Settings, Values
from oarlock.errors import BadInput

# Pairs of settings that exclude each other, such as two units for one quantity.
_ALTERNATIVES = [
    ("epochs", "steps"),
    ("batch_size", "batch_size_per_rank"),
    ("precision", "amp"),
    ("recompute", "activation_checkpointing"),
    ("warmup_steps", "warmup_epochs"),
    ("warmup_steps", "warmup_ratio"),
    ("warmup_epochs", "warmup_ratio"),
    ("decay_steps", "decay_epochs"),
    ("resume", "overwrite"),
    ("hosts", "hostfile"),
    ("local_epochs", "local_steps"),
]


ALIASES = {
    "min_loss_scale": "least_loss_scale",
    "noise_multiplier": "sample_noise",
    "max_sample_grad_norm": "sample_clip",
}
"""Other accepted names of settings. `checked` replaces them, so none reaches a checkpoint or the wire."""


def aliases_of(name: str) -> list[str]:
    return [alias for alias, target in ALIASES.items() if target == name]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def names(*sections: type[BaseModel]) -> frozenset[str]:
    """The names of all settings in these sections."""
    return frozenset(name for section in sections for name in section.model_fields)


def _without_negation(item: tuple[str, Any], kind: type[Settings]) -> tuple[str, Any]:
    """Read `no_shuffle: true` as `shuffle: false`, like the flag --no-shuffle."""
    key, value = item
    field = kind.model_fields.get(name := str(key).removeprefix("no_"))
    switch = SWITCHES.get(str(value).lower())
    return (
        (name, not switch)
        if name != key and field and field.annotation is bool and switch is not None
        else item
    )


def checked(raw: Mapping[str, Any], source: str | None = None, kind: type[Settings] = Settings) -> Values:
    """Validate one layer of settings, and return them converted to their types, with aliases replaced.

    None stands for a setting that was not given. Errors name `source`, such as a file; without one they name the
    flag.
    """
    where = f"{source}: " if source else ""
    raw = dict(_without_negation(item, kind) for item in raw.items())
    explicit: Values = {}
    spellings: dict[str, str] = {}  # for messages: each setting as the user wrote it
    for key, value in raw.items():
        if (name := ALIASES.get(key, key)) not in kind.model_fields:
            hint = advice.for_unknown(str(key), [*kind.model_fields, *ALIASES])
            raise BadInput(f"{where}unknown setting {key}{hint}")
        if value is None:
            continue
        spelling = key if source else flag(key)
        if name in explicit:
            raise BadInput(f"{where}{spellings[name]} and {spelling} are the same setting; give one of them")
        explicit[name], spellings[name] = value, spelling
    settings = _validated(explicit, kind, spellings, where)
    values = _with_none_spelled({key: getattr(settings, key) for key in explicit}, explicit)
    for first, second in _ALTERNATIVES:
        if values.get(first, False) is not False and values.get(second, False) is not False:
            raise BadInput(f"{where}{flag(first)} and {flag(second)} exclude each other; give one of them")
    return {key: value.expanduser() if isinstance(value, Path) else value for key, value in values.items()}


def _validated(
    values: Values, kind: type[Settings], spellings: Mapping[str, str], where: str = ""
) -> Settings:
    try:
        return kind(**values)
    except ValidationError as error:
        if isinstance(cause := error.errors()[0].get("ctx", {}).get("error"), BadInput):
            raise BadInput(f"{where}{cause}") from None
        name = str(error.errors()[0]["loc"][0])
        spelling = spellings.get(name, flag(name))
        raise BadInput(f"{where}{spelling} {complaint(error)}, not {values[name]!r}") from None


def _with_none_spelled(converted: Values, raw: Values) -> Values:
    """`--compress none` converts to None, which in a layer would mean that it was not given."""
    return {key: raw[key] if value is None else value for key, value in converted.items()}


def complaint(error: ValidationError) -> str:
    """pydantic's first error message, reworded to follow a setting's name."""
    message = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return message.split(", unable to")[0].replace("less than or equal to", "at most")


def layered(*layers: Values) -> Values:
    """Merge validated layers. A later one overrides the same setting and its alternative; `set` merges key by key."""
    merged: Values = {}
    for layer in layers:
        for pair in _ALTERNATIVES:
            for name, other in (pair, pair[::-1]):
                if layer.get(name, False) is not False:
                    merged.pop(other, None)
        if "activation_checkpointing" in layer:
            merged.pop("recompute", None)
        if layer.get("set", {}).keys() & {"data_dir", "data-dir"}:
            merged.pop("data_dir", None)
        arguments = {
            key.replace("-", "_"): value
            for each in (merged, layer)
            for key, value in each.get("set", {}).items()
        }
        merged |= layer
        if arguments:
            merged["set"] = arguments
    return merged


def only(values: Values, allowed: Container[str]) -> Values:
    return {key: value for key, value in values.items() if key in allowed}


def as_json(values: Values, kind: type[Settings] = Settings) -> Values:
    """The settings as JSON data, for storing or sending. Task arguments that JSON cannot hold are left out."""

    def storable(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(map(storable, value))
        if isinstance(value, dict):
            return all(isinstance(key, str) and storable(item) for key, item in value.items())
        return isinstance(value, str | int | float | Path | None)

    if "set" in values:
        values = values | {"set": {key: value for key, value in values["set"].items() if storable(value)}}
    return _with_none_spelled(
        _validated(values, kind, {}).model_dump(mode="json", include=set(values)), values
    )
