"""A federation's JSON files: versioned documents that are replaced atomically, and append-only logs of JSON lines."""

import json
import os
from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ValidationError

from oarlock.checkpoint.files import replace_file, writing
from oarlock.errors import BadInput
from oarlock.strict_json import with_nulls

FORMAT = 1
Model = TypeVar("Model", bound=BaseModel)


class MultiFormat(BaseModel):
    """A document with more than one format. It is written in the oldest that no version of Oarlock would misread."""

    newest_format: ClassVar[int]

    @abstractmethod
    def format_needed(self) -> int: ...


def write(path: Path, content: BaseModel, private: bool = False) -> None:
    """Replace `path` atomically. A `private` file is readable by its owner only."""
    version = content.format_needed() if isinstance(content, MultiFormat) else FORMAT
    text = json.dumps({"format": version, **content.model_dump()}, indent=1)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, [text.encode(), b"\n"], private)


def read(path: Path, kind: type[Model], what: str, most_bytes: int | None = None) -> Model:
    """Read and validate a document. `what` describes it in errors."""
    try:
        with path.open("rb") as file:
            text = file.read(most_bytes and most_bytes + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}, which should be {what}: {error.strerror}") from None
    if most_bytes and len(text) > most_bytes:
        raise BadInput(
            f"{path} should be {what}, which has at most {most_bytes / 2**20:g} MiB; name that file"
        )
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        raise BadInput(f"{path} should be {what}, and is not whole JSON") from None
    version = content.pop("format", None) if isinstance(content, dict) else None
    newest = kind.newest_format if issubclass(kind, MultiFormat) else FORMAT
    if isinstance(version, int) and version > newest:
        raise BadInput(f"{path} has format {version}, from a newer Oarlock than this; upgrade Oarlock")
    try:
        if version in range(FORMAT, newest + 1):
            return kind.model_validate(content)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise BadInput(f"{path} is not {what}: its {field} is missing or wrong") from None
    raise BadInput(f"{path} is not {what}")


def read_if_there(path: Path, kind: type[Model], what: str) -> Model | None:
    return read(path, kind, what) if path.exists() else None


JsonLine = dict[str, Any]


def append_line(path: Path, line: JsonLine) -> None:
    """Append a line and sync it. If a crash left the last line unfinished, start a new one."""
    with writing(path), path.open("a+b", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        cut_short = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" * cut_short + json.dumps(with_nulls(line)).encode() + b"\n")
        os.fsync(file.fileno())


def read_lines(path: Path) -> list[JsonLine]:
    if not path.exists():
        return []
    lines = []
    for text in path.read_bytes().splitlines():
        try:
            lines.append(json.loads(text))
        except ValueError:
            continue  # cut short by a crash
    return [line for line in lines if isinstance(line, dict)]
