"""Turn the failure of a library that reads a model's files into one line."""

from collections.abc import Iterator
from contextlib import contextmanager

import oarlock


@contextmanager
def as_bad_input(what: str, fix: str) -> Iterator[None]:
    """Turn any exception into a one-line `BadInput`. For a bad file, libraries raise even a bare Exception."""
    try:
        yield
    except (oarlock.BadInput, MemoryError):
        raise
    except Exception as error:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        raise oarlock.BadInput(f"{what} ({lines[0].split('. ')[0].rstrip('.: ')}); {fix}") from error
