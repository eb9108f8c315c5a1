"""Stop a run's folder, which may be untrusted, from triggering downloads.

A model or dataset that only the folder names is used if it is already on this machine, and is otherwise refused.
"""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oarlock.errors import BadInput

_NAME_DOWNLOADS = ("model", "reference", "dataset")
_unnamed: dict[str, str] = {}


def hold_back(arguments: Mapping[str, Any]) -> None:
    """Forbid downloads named by these task arguments, which came from a run's folder. Replaces earlier calls."""
    _unnamed.clear()
    _unnamed.update({key: str(arguments[key]) for key in _NAME_DOWNLOADS if arguments.get(key)})


def _held_back(name: str) -> list[str]:
    # An argument may say more than the name, as torchvision/ResNet50.DEFAULT does.
    return [f"{key}={value}" for key, value in _unnamed.items() if name.lower() in value.lower()]


def check(name: str) -> None:
    """Raise if only a run's folder has named this model or dataset. Call it before a download."""
    if arguments := _held_back(name):
        flags = " ".join(f"--set {shlex.quote(each)}" for each in arguments)
        raise BadInput(
            f"{name} is not on this machine, and nothing is downloaded on the word of a run's folder; "
            f"if you trust it, add {flags}"
        )


def from_hub(name: str, **options: Any) -> Path:
    """Call `snapshot_download` and return its folder. A name that `hold_back` forbade must be cached already."""
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, local_files_only=bool(_held_back(name)), **options))
    except errors.LocalEntryNotFoundError:
        check(name)
        raise
