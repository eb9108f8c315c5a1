"""Keep Python from importing anything out of a run's folder, which may be a stranger's.

The folder can be within reach of imports as the current directory, or as a package beside the task's file.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from oarlock import fetching
from oarlock.errors import BadInput

_OURS = "oarlock"


def is_inside(path: Path | str, folder: Path) -> bool:
    """Whether `path` is within `folder`. It compares inodes, since a file system may ignore case."""
    real = Path(path).resolve()
    return folder.exists() and any(each.exists() and each.samefile(folder) for each in (real, *real.parents))


class _Guard:
    """Stands before Python's own path finder, and searches the same places but for those in the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # A project's folder may hold both a run and this very installation.
        self._installed = [
            each for each in (Path(sys.prefix), Path(__file__).parents[1]) if is_inside(each, folder)
        ]

    def _is_foreign(self, place: str) -> bool:
        return is_inside(place, self.folder) and not any(is_inside(place, each) for each in self._installed)

    def _finds_foreign(self, spec: ModuleSpec | None) -> bool:
        return bool(spec and spec.origin and self._is_foreign(spec.origin))

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if not self._finds_foreign(spec):
            return spec
        places = sys.path if path is None else path
        others = [each for each in places if not self._finds_foreign(PathFinder.find_spec(name, [each]))]
        if found := PathFinder.find_spec(name, others, target):
            return found
        raise BadInput(
            f"the module {name} lies in the run's folder {self.folder}, from which no code is loaded; "
            "if you trust it, name the task before the folder"
        )


def keep_out_of(folder: Path | None) -> None:
    """Guard this folder from now on, in place of any other. None guards none."""
    sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, _Guard)]
    if os.environ.get("PYTHONSAFEPATH") == _OURS:
        del os.environ["PYTHONSAFEPATH"]
    if folder:
        if is_inside(Path.cwd(), folder):
            # A spawned rank's Python would search the current directory before it gets this far.
            os.environ.setdefault("PYTHONSAFEPATH", _OURS)
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Guard(folder))


@contextmanager
def released() -> Iterator[None]:
    """At its end, the caller's own imports and downloads are free again."""
    try:
        yield
    finally:
        keep_out_of(None)
        fetching.hold_back({})
