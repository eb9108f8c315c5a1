"""Generate a command's flags and their help from the settings' definitions in `config/`.

The parser only collects text. `resolve.checked` converts and validates it, as it does for files and Python
keywords.
"""

import inspect
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter, UnknownOptionError
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from oarlock.config import advice, federation, planner, resolve
from oarlock.config.training import (
    BatchSettings,
    FileSettings,
    HardwareSettings,
    LayoutSettings,
    LinkSettings,
    LoopSettings,
    MachineSettings,
    PrivacySettings,
    Settings,
    StartSettings,
    TaskSettings,
    TrainingSettings,
    Values,
)
from oarlock.errors import BadInput

Command = Callable[..., None]
Json = Annotated[bool, Parameter(name="--json", negative=(), show_default=False)]
Switch = Annotated[bool, Parameter(negative=(), show_default=False)]
SECTIONS: dict[type[BaseModel], str] = {
    TaskSettings: "Task",
    FileSettings: "DeepSpeed files",
    federation.FedMLSettings: "FedML files and classes",
    federation.SimulationSettings: "Simulation",
    federation.RoundSettings: "Rounds",
    federation.AlgorithmSettings: "Algorithm",
    federation.UpdatePrivacySettings: "Secure aggregation, noise and robustness",
    federation.TrafficSettings: "Update compression",
    federation.SiloPolicySettings: "Silo policy (remembered between runs)",
    federation.SiloSettings: "Silo",
    federation.ServerSettings: "Coordinator",
    BatchSettings: "Batches and precision",
    TrainingSettings: "Training",
    PrivacySettings: "Differential privacy",
    LayoutSettings: "Parallelism",
    LinkSettings: "Gradient compression",
    StartSettings: "Output, resuming and initial weights",
    LoopSettings: "Logging, validation and checkpoints",
    HardwareSettings: "Hardware and speed",
    MachineSettings: "Several machines and restarts",
}
TITLES: dict[type[BaseModel], str] = {planner.QuestionSettings: "What to plan for", **SECTIONS}
_GROUPS = {section: Group(title, sort_key=place) for place, (section, title) in enumerate(TITLES.items())}


def with_settings(
    *sections: type[BaseModel], without: Collection[str] = (), hidden: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Replace a command's `**flags` with a flag for each field of `sections`, except those in `without`.

    Only the flags that were typed reach the command, as text or as switches. `hidden` ones are parsed, but
    left out of the help and the reference. `short_help.py` says which of the others `--help` lists.
    """

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        flags = [
            inspect.Parameter(
                spelling,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=_annotation(name, field, section, shown=spelling == name and name not in hidden),
            )
            for section in sections
            for name, field in section.model_fields.items()
            if name not in without
            # An alias is a flag of its own, so that `resolve.checked` sees which spellings were typed.
            for spelling in (name, *resolve.aliases_of(name))
        ]
        command.__signature__ = signature.replace(parameters=[*own, *flags])  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in (*own, *flags)}
        return command

    return decorate


def _annotation(name: str, field: FieldInfo, section: type[BaseModel], shown: bool) -> Any:
    """The annotation that tells cyclopts a flag's type, group and help."""
    description = field.description or ""
    description += "".join(f" Alias: {resolve.flag(alias)}." for alias in resolve.aliases_of(name))
    options: dict[str, Any] = {"group": _GROUPS[section], "show_default": False, "show": shown}
    if field.annotation is bool:
        return Annotated[
            bool | None, Parameter(help=description + " Default: on." * field.default, **options)
        ]
    if name == "set":
        return Annotated[
            list[str] | None, Parameter(help=description, negative=(), metavar="KEY=VALUE", **options)
        ]
    if choices := choices_of(field.annotation):
        description += f" One of {', '.join(choices)}."
    if field.default not in (None, False, "") or (field.default == 0 and field.default is not False):
        description += f" Default: {field.default}."
    metavar = "[PATH]" if name == "resume" else "CHOICE" if choices else _metavar(field.annotation)
    return Annotated[str | None, Parameter(help=description, metavar=metavar, **options)]


def _metavar(annotation: Any) -> str:
    """By the first plain type within an annotation."""
    while inner := typing.get_args(annotation):
        annotation = inner[0]
    return {int: "N", float: "NUMBER", Path: "PATH"}.get(annotation, "TEXT")


def choices_of(annotation: Any) -> list[str]:
    """The values of any `Literal` within a type."""
    if typing.get_origin(annotation) is Literal:
        return list(typing.get_args(annotation))
    return [choice for inner in typing.get_args(annotation) for choice in choices_of(inner)]


def prepared(arguments: Sequence[str]) -> list[str]:
    """Rewrite a bare `--resume` as `--resume=true`, because the parser has no flags with an optional value."""
    following = [*arguments[1:], "-"]
    return [
        "--resume=true" if word == "--resume" and after.startswith("-") else word
        for word, after in zip(arguments, following, strict=False)
    ]


def unknown_flag(error: UnknownOptionError) -> str:
    """The message for an unknown flag. The parser's own would suggest hidden flags, and ones that only look alike."""
    typed = (error.token.keyword or error.token.value).partition("=")[0]
    if not typed.startswith("--"):
        return str(error)
    offered = [
        name[2:].replace("-", "_")
        for argument in error.argument_collection
        for name in argument.names
        if argument.show and name.startswith("--")
    ]
    return f"unknown flag {typed}{advice.for_unknown(typed[2:].replace('-', '_'), offered, resolve.flag)}"


def explicit(flags: Mapping[str, Any], kind: type[Settings] = Settings) -> Values:
    """Validate the parsed flags, and return them as explicit settings."""
    pairs = [pair.partition("=") for pair in flags.get("set") or ()]
    for key, equals, _ in pairs:
        if not key or not equals:
            raise BadInput(f"--set takes key=value, not {key}{equals}")
    return resolve.checked({**flags, "set": {key: value for key, _, value in pairs} or None}, kind=kind)
