"""Keep a run's folder, which may be a stranger's, from choosing what is downloaded.

A model or a data set that only the folder names is used if it is on this machine already, and is otherwise refused.
"""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oarlock.errors import BadInput

_NAME_DOWNLOADS = ("model", "reference", "dataset")
_unnamed: dict[str, str] = {}


def hold_back(arguments: Mapping[str, Any]) -> None:
    """These arguments of the task come from a folder, and not from the user. They replace any earlier ones."""
    _unnamed.clear()
    _unnamed.update({key: str(arguments[key]) for key in _NAME_DOWNLOADS if arguments.get(key)})


def _held_back(name: str) -> list[str]:
    # An argument may say more than the name, as torchvision/ResNet50.DEFAULT does.
    return [f"{key}={value}" for key, value in _unnamed.items() if name.lower() in value.lower()]


def check(name: str) -> None:
    """Call it before downloading the model or data set of this name."""
    if arguments := _held_back(name):
        flags = " ".join(f"--set {shlex.quote(each)}" for each in arguments)
        raise BadInput(
            f"{name} is not on this machine, and nothing is downloaded on the word of a run's folder; "
            f"if you trust it, add {flags}"
        )


def from_hub(name: str, **options: Any) -> Path:
    """The folder of `snapshot_download`."""
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, local_files_only=bool(_held_back(name)), **options))
    except errors.LocalEntryNotFoundError:
        check(name)
        raise
