"""`oarlock train TASK --help`: the task's own arguments, from its constructor and its docstring."""

import inspect
import re
import shutil
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import docstring_parser
from cyclopts import CycloptsError

from oarlock.cli import short_help
from oarlock.cli.commands import app

_HELP = ("--help", "-h")


def task_in(arguments: Sequence[str]) -> str | None:
    """The task whose help is asked for, if any."""
    words = [word for word in arguments if word not in _HELP]
    if short_help.ALL in words or len(words) == len(arguments) or words[:1] != ["train"] or not words[1:]:
        return None
    try:
        named = words[1] if not words[1].startswith("-") else app.parse_args(words)[1].arguments.get("task")
    except CycloptsError:
        return None
    # A run's folder may be a stranger's, and help is no reason to import what it names.
    return None if named is None or (Path(named) / "config.json").exists() else str(named)


def text_for(named: str) -> str:
    from oarlock.launch import api

    source, _ = api.resolve(named)
    kind = source.task_class()
    # A LightningModule's arguments are described in its own docstring, and in its data module's.
    documented = [base for each in getattr(kind, "made_of", [kind]) for base in reversed(each.__mro__)]
    descriptions = {
        each.arg_name: each.description or ""
        for base in documented
        for text in (base.__doc__, base.__init__.__doc__)
        for each in docstring_parser.parse(text or "").params
    }
    docstring = docstring_parser.parse(kind.__doc__ or "")
    paragraphs = [docstring.short_description, *(docstring.long_description or "").split("\n\n")]
    lines = [f"Usage: oarlock train {named} [--set KEY=VALUE ...] [FLAGS]", ""]
    lines += [f"{_wrapped(each, 0)}\n" for each in paragraphs if each]
    parameters = [
        each
        for each in inspect.signature(kind).parameters.values()
        if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    lines.append(f"Arguments of {kind.__name__}:" if parameters else f"{kind.__name__} has no arguments.")
    for each in parameters:
        flag = "--data-dir PATH" if each.name == "data_dir" else f"--set {each.name}=VALUE"
        default = "required" if each.default is each.empty else f"default: {each.default}"
        lines.append(f"  {flag}  ({', '.join(filter(None, [_type_of(each), default]))})")
        if description := descriptions.get(each.name):
            lines.append(_wrapped(description, 6))
    return "\n".join([*lines, "", "For the settings that every task takes: oarlock train --help"])


def _type_of(parameter: inspect.Parameter) -> str:
    annotation: Any = parameter.annotation
    if annotation is parameter.empty:
        return type(parameter.default).__name__ if isinstance(parameter.default, str | int | float) else ""
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"\b(pathlib(\._local)?|collections\.abc)\.", "", text)


def _wrapped(text: str, indent: int) -> str:
    width, margin = max(40, min(120, shutil.get_terminal_size().columns)), " " * indent
    return textwrap.fill(" ".join(text.split()), width, initial_indent=margin, subsequent_indent=margin)
