"""Check the names of classes: those that the user gives, and a folder's against a stored model's."""

import difflib
import shlex
from collections.abc import Sequence
from pathlib import Path

import oarlock
from oarlock.tasks.file_tree import composed

_MOST_SHOWN = 12


def checked(classes: Sequence[str | int] | str) -> list[str]:
    """Parse and validate the argument `classes`."""
    names = [
        composed(str(each))
        for each in (map(str.strip, classes.split(",")) if isinstance(classes, str) else classes)
    ]
    if len(set(names)) < max(2, len(names)) or not all(names):
        raise oarlock.BadInput(
            f"classes={','.join(names)} should name two or more classes, each once, as in cat,dog"
        )
    return names


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_SHOWN
    return ", ".join(names[:_MOST_SHOWN]) + f" and {more} more" * (more > 0)


def _argument(names: Sequence[str]) -> str:
    can_list = len(names) <= _MOST_SHOWN and not any("," in name for name in names)
    return (
        f"--set {shlex.quote('classes=' + ','.join(names))}" if can_list else "all classes in --set classes="
    )


def nearest(name: str, classes: Sequence[str]) -> str | None:
    by_case = {known.lower(): known for known in classes}
    found = difflib.get_close_matches(name.lower(), by_case, n=1)
    return by_case[found[0]] if found else None


def check_given(stored: Sequence[str], given: Sequence[str]) -> None:
    if list(stored) != list(given):
        raise oarlock.BadInput(
            f"classes= names {_listed(given)}, and the stored model, or the coordinator's, has {_listed(stored)}, "
            "in that order; leave out classes=, or train a new model"
        )


def unknown_folder(folder: Path, stored: Sequence[str], beside: Sequence[str]) -> oarlock.BadInput:
    """Build the error for a class folder that a stored model lacks. `beside` names its sibling folders."""
    name = composed(folder.name)
    # The model's other classes have folders of their own, so this one is not a misspelling of those.
    meant = nearest(name, [each for each in stored if each not in beside or each.lower() == name.lower()])
    start = f"the stored model, or the coordinator's, has the classes {_listed(stored)}"
    if meant:
        return oarlock.BadInput(
            f"{start}: {f'the data lacks {meant}, and ' * (meant not in beside)}the model does not know {name}; "
            f"if that means {meant}, move the images of {folder} to {folder.with_name(meant)}"
        )
    every = [*stored, *(each for each in beside if each not in stored)]
    return oarlock.BadInput(
        f"{start}, and does not know {name}; move {folder} away, or start a new run with {_argument(every)} "
        "(in a federation, at the coordinator; from old weights, with --init-from and --init-partial)"
    )
