"""The errors that users see. The command prints an error's message without a traceback, and exits with its code."""

import difflib
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path


class OarlockError(Exception):
    """The base of Oarlock's errors."""

    exit_code = 1
    was_told = False
    """Whether another process has already shown it to the user."""


class BadInput(OarlockError, ValueError):
    """A setting, file or task that cannot work. The message names the cause and the fix."""

    exit_code = 2


class BadSample(BadInput):
    """Raised by a data set for one unreadable sample, which `skip_bad_samples` then leaves out."""


class TrainingFailed(OarlockError, RuntimeError):
    """The job started and could not finish."""


class Diverged(TrainingFailed):
    """The loss or gradients were not finite for many steps in a row. All ranks raise it together."""


class LostRank(TrainingFailed):
    """Another rank has exited. Its own error, if it had one, is the one to show."""


class Interrupted(OarlockError):
    """A signal stopped the job, and its work is saved."""

    exit_code = 75


def trace_of(error: BaseException) -> str:
    """Format a traceback from where Oarlock called the user's code, or in full if their code is not in it."""
    ours = f"{Path(__file__).parent}/"
    libraries = (ours, "<frozen", *(sysconfig.get_path(name) for name in ("stdlib", "purelib")))
    place, is_inside = error.__traceback__, False
    while place:
        file = place.tb_frame.f_code.co_filename
        if is_inside and not file.startswith(libraries):
            break
        place, is_inside = place.tb_next, is_inside or file.startswith(ours)
    return "".join(traceback.format_exception(type(error), error, place or error.__traceback__))


def suggest(name: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown name: its nearest match, or else a short list of choices."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(name, choices, n=1):
        return f"; did you mean {nearest[0]}?"
    if 0 < len(choices) <= 12:
        return f"; choose from {', '.join(choices)}"
    return ""


def listing(names: Iterable[object], most: int = 4) -> str:
    """Join the first `most` names with commas, and count the rest."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest
