"""Copy each rank's output and traceback to a log file of its own."""

import contextlib
import faulthandler
import os
import socket
import sys
import traceback
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, TextIO

from oarlock.checkpoint.files import writing
from oarlock.errors import OarlockError


class _Tee:
    def __init__(self, stream: TextIO, log: TextIO) -> None:
        self._stream, self._log = stream, log

    def write(self, text: str) -> int:
        # The progress bar is all control codes; and a full disk is reported by the next save.
        with contextlib.suppress(OSError, ValueError):
            self._log.write("" if ("\x1b[2K" in text or text.startswith("\r")) and "\n" not in text else text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def kept(folder: Path, rank: int, size: int) -> Iterator[None]:
    """Tee stdout and stderr to logs/rank-N.log within the context, and record exceptions and crashes there."""
    with writing(path := folder / "logs" / f"rank-{rank}.log"):
        path.parent.mkdir(parents=True, exist_ok=True)
        when = datetime.now().astimezone().isoformat(timespec="seconds")
        with path.open("a") as log:
            print(
                f"--- {when}: rank {rank} of {size}, process {os.getpid()} on {socket.gethostname()}",
                file=log,
            )
        log = path.open("a", buffering=1, errors="replace")
    crashes_unwatched = not faulthandler.is_enabled()
    if crashes_unwatched:
        faulthandler.enable(log)
    try:
        with (
            contextlib.redirect_stdout(_Tee(sys.stdout, log)),
            contextlib.redirect_stderr(_Tee(sys.stderr, log)),
        ):
            yield
    except Exception as error:
        with contextlib.suppress(OSError):
            print(error if isinstance(error, OarlockError) else traceback.format_exc(), file=log)
        raise
    finally:
        if crashes_unwatched:
            faulthandler.disable()
        with contextlib.suppress(OSError):
            log.close()
