"""Write out torch's flight recorder, which has each rank's last collectives and whether they have finished.

torch does so when a process group times out. Ours never do, so the watchdog calls `dump`.
"""

import contextlib
import json
import threading
from collections.abc import Iterator
from pathlib import Path

from oarlock import torch_private

_folders: list[Path] = []


@contextlib.contextmanager
def dumping_into(folder: Path) -> Iterator[None]:
    _folders.append(folder)
    try:
        yield
    finally:
        _folders.pop()


def path_of(rank: int | str) -> Path | None:
    """Return the path of a rank's dump, or None outside `dumping_into`."""
    return _folders[-1] / f"collectives-rank-{rank}.json" if _folders else None


def dump(rank: int, seconds: float) -> None:
    """Write this rank's file, giving up after `seconds`: NCCL's recorder asks CUDA, which may be what hangs."""

    def write(path: Path) -> None:
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            path.write_text(json.dumps(torch_private.flight_records(), indent=1))

    if path := path_of(rank):
        (thread := threading.Thread(target=write, args=(path,), daemon=True)).start()
        thread.join(seconds)
