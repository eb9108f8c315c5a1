"""Read a YAML settings file: its keys are the flags' names, and `task` names what to train.

A file may come from anyone, so its size and nesting are limited.
"""

import re
import typing
from pathlib import Path
from typing import Any

import yaml

from oarlock.config.resolve import checked
from oarlock.config.training import Settings, Values
from oarlock.errors import BadInput

SUFFIXES = (".yaml", ".yml")
MOST_BYTES, MOST_DEPTH, MOST_VALUES = 1 << 20, 20, 100_000


class _Loader(yaml.SafeLoader):
    """A safe loader that refuses duplicate keys, and reads scalars as the command line would."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            name = str(key.value).replace("-", "_")
            if name in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Keep as text what YAML 1.1 would convert: 2:4 is not 124, 010 is not 8, and a date is not parsed."""
        tag = super().resolve(kind, value, implicit)
        is_number = tag.endswith((":int", ":float")) and not re.fullmatch(r"[-+]?0\d+|.*:.*", value)
        return (
            tag
            if is_number or not tag.endswith((":int", ":float", ":timestamp"))
            else self.DEFAULT_SCALAR_TAG
        )


class _SettingsLoader(_Loader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """1e-4 is a number, although YAML 1.1 wants a dot and a sign in it."""
        if kind is yaml.ScalarNode and implicit[0] and re.fullmatch(r"-?\d+(\.\d*)?[eE][-+]?\d+", value):
            return "tag:yaml.org,2002:float"
        return super().resolve(kind, value, implicit)


class _TextLoader(_Loader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Keep numbers and switches as they are written: 1.10 is not 1.1, and no is not False."""
        tag = super().resolve(kind, value, implicit)
        return self.DEFAULT_SCALAR_TAG if tag.endswith((":int", ":float", ":bool")) else tag


def read(path: Path, kind: type[Settings] = Settings) -> tuple[str, Values]:
    """The task that the file names, and its validated settings. A task's file is looked for beside it first."""
    raw, written = _keys(path, _SettingsLoader), _keys(path, _TextLoader)
    for key in raw.keys() & kind.model_fields.keys():
        is_switch = key == "resume" and isinstance(raw[key], bool)
        if _is_text(kind.model_fields[key].annotation) and not is_switch:
            raw[key] = written[key]
    task = raw.pop("task", None)
    if not isinstance(task, str):
        raise BadInput(f"{path} does not say what to train; add a line such as `task: digits`")
    values = checked(raw, str(path), kind)
    if callbacks := values.get("callbacks"):
        values["callbacks"] = ",".join(_beside(path, each.strip()) for each in callbacks.split(","))
    return _beside(path, task), values


def _beside(path: Path, named: str) -> str:
    file, _, name = named.rpartition(":")
    return (
        f"{path.parent / file}:{name}" if file.endswith(".py") and (path.parent / file).is_file() else named
    )


def arguments_as_written(path: Path) -> dict[str, Any]:
    """The file's `set`, with text in place of each number and switch."""
    return dict(_keys(path, _TextLoader).get("set") or {})


def parse_settings(path: Path) -> Any:
    """Load a YAML file in which 1e-4 is a number."""
    return parse(path, _SettingsLoader)


def _keys(path: Path, loader: type[_Loader]) -> dict[str, Any]:
    if not isinstance(content := parse(path, loader), dict):
        raise BadInput(f"{path} should hold `key: value` lines, starting with `task: NAME`")
    return {str(key).replace("-", "_"): value for key, value in content.items()}


def _is_text(annotation: Any) -> bool:
    if typing.get_origin(annotation) is dict:
        return False
    return annotation is str or annotation is Path or any(map(_is_text, typing.get_args(annotation)))


def text_of(path: Path, what: str) -> str:
    """Read a small text file, in UTF-8 or UTF-16, with any byte-order mark and line ends.

    `what` names it in errors.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read the {what} {path}: {error.strerror}") from None
    if len(content) > MOST_BYTES:
        raise BadInput(f"{path} is over 1 MiB, too large for a {what}")
    try:
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise BadInput(f"cannot read the {what} {path}: it is not text; save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text).rstrip("\x1a")


def parse(path: Path, loader: type[_Loader] = _Loader) -> Any:
    """Load a YAML file. Any fault in it raises `BadInput`."""
    try:
        content = yaml.load(text_of(path, "settings file"), loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "; use spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise BadInput(f"{path}{line}: {error.problem}{advice}") from None
    except RecursionError:
        raise _too_deep(path) from None
    except (KeyError, AttributeError):
        raise BadInput(f"{path} has a value that does not suit its !!tag; leave the tag out") from None
    except (yaml.YAMLError, ValueError) as error:
        raise (
            error if isinstance(error, BadInput) else BadInput(f"{path} is not YAML text; save it as UTF-8")
        ) from None
    check_nesting(content, path)
    return content


def _too_deep(path: Path) -> BadInput:
    return BadInput(
        f"{path} nests more than {MOST_DEPTH} deep, or holds over {MOST_VALUES:,} values; simplify it"
    )


def check_nesting(content: Any, path: Path) -> None:
    """Refuse content that is too deep or too large. YAML's aliases can make a short file endless."""
    level, count = [content], 0
    for _ in range(MOST_DEPTH + 1):
        containers = [
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, dict | list)
        ]
        if (count := count + sum(map(len, containers))) > MOST_VALUES:
            break
        if not (level := [item for each in containers for item in each]):
            return
    raise _too_deep(path)
