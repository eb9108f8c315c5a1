"""The errors that users see. The command prints an error's message without a traceback, and exits with its code."""

import difflib
import errno
import itertools
import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

LESS_MEMORY = (
    "lower --micro-batch-size or set it to auto; or try --recompute full, --precision bf16, "
    "or on several devices (--nproc) --layout zero=3"
)
_NO_MEMORY = (
    "^OutOfMemoryError|can't allocate memory|CUDA (error: )?out of memory|Storage size calculation overflowed"
)


class OarlockError(Exception):
    """The base of Oarlock's errors."""

    exit_code = 1
    was_told = False
    """Whether another process has already shown it to the user."""


class BadInput(OarlockError, ValueError):
    """A setting, file or task that cannot work. The message names the cause and the fix."""

    exit_code = 2


class BadSample(BadInput):
    """Raised by a dataset for one unreadable sample, which `skip_bad_samples` then leaves out."""


class TrainingFailed(OarlockError, RuntimeError):
    """The job started and could not finish."""


class Diverged(TrainingFailed):
    """The loss or gradients were not finite for many steps in a row. All ranks raise it together."""


class LostRank(TrainingFailed):
    """Another rank has exited. Its own error, if it had one, is the one to show."""


class Interrupted(OarlockError):
    """A signal stopped the job, and its work is saved."""

    exit_code = 75


def _libraries() -> tuple[str, ...]:
    """Return the path prefixes of code that is not the user's, with Oarlock's first."""
    return (
        f"{Path(__file__).parent}/",
        "<frozen",
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
    )


def trace_of(error: BaseException) -> str:
    """Format a traceback from where Oarlock called the user's code, or in full if their code is not in it."""
    ours, *_ = libraries = _libraries()
    place, is_inside = error.__traceback__, False
    while place:
        file = place.tb_frame.f_code.co_filename
        if is_inside and not file.startswith(libraries):
            break
        place, is_inside = place.tb_next, is_inside or file.startswith(ours)
    return "".join(traceback.format_exception(type(error), error, place or error.__traceback__))


def _place_of(error: BaseException) -> str:
    """The last line of the user's code that Oarlock had called, if any."""
    ours, *_ = libraries = _libraries()
    frames = itertools.dropwhile(
        lambda frame: not frame.filename.startswith(ours), traceback.extract_tb(error.__traceback__)
    )
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    return f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""


def _memory_failure(error: BaseException) -> str | None:
    """Say what could not be allocated and where, or None if the error is of another kind."""
    if isinstance(error, OarlockError):
        return None
    is_torchs = isinstance(error, RuntimeError) and re.search(_NO_MEMORY, f"{type(error).__name__}: {error}")
    if not (is_torchs or isinstance(error, MemoryError)):
        return None
    size = re.search(r"to allocate ([\d.]+) (bytes|[KMGTPE]iB)", str(error))
    amount = (
        f"{int(size[1]):,} bytes" if size and size[2] == "bytes" else " ".join(size.groups()) if size else ""
    )
    where = "the GPU" if "CUDA" in str(error) else "this machine"
    return f"{where} cannot allocate {amount or 'what is asked'}{_place_of(error)}"


@contextmanager
def must_fit(what: str, advice: str) -> Iterator[None]:
    """Turn a failed allocation inside this block into a `BadInput` that names `what`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if failure := _memory_failure(error):
            raise BadInput(f"{what} does not fit: {failure}; {advice}") from None
        raise


def dead_loader_worker(error: BaseException) -> TrainingFailed | None:
    """Explain a DataLoader worker's death, which torch raises from a signal handler. None for other errors."""
    found = re.match(r"DataLoader worker \(pid\S* [\d, ]+\) ([^.]*)", str(error))
    if not (found and isinstance(error, RuntimeError)):
        return None
    cause = (
        "/dev/shm is probably full: enlarge it, or lower --workers"
        if "Bus error" in found[1]
        else "if nobody killed it, it ran out of memory or the dataset crashed: lower --workers, or try --workers 0"
    )
    return TrainingFailed(f"a loader worker {found[1]}; {cause}. --resume continues from the last checkpoint")


def explained(error: BaseException) -> OarlockError | None:
    """A message for a failure of the machine, about which a traceback says nothing. None for any other error."""
    if failure := _memory_failure(error):
        return TrainingFailed(f"out of memory: {failure}; {LESS_MEMORY}")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return TrainingFailed(
            f"cannot write {error.filename or 'a file'}{_place_of(error)}: {error.strerror}; "
            "make room, and continue from what was saved earlier"
        )
    return dead_loader_worker(error)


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
