"""List data folders in the same order on every platform, skipping the files that file managers leave behind."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

import oarlock

SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation")}

_ANY_SPLIT_NAMES = SPLIT_NAMES | {"test": ("test", "testing")}
_CLUTTER = frozenset(
    {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "desktop.ini", "icon\r", "lost+found", "thumbs.db"}
)


def cache_folder(name: str) -> Path:
    """Return the folder of this name in Oarlock's part of the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "oarlock" / name


def composed(name: str) -> str:
    """Normalise a name to NFC. macOS stores "é" as two code points, and most other systems as one."""
    return unicodedata.normalize("NFC", name)


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """List a folder, sorted, without hidden files and clutter."""
    try:
        with os.scandir(folder) as found:
            visible = [e for e in found if not e.name.startswith(".") and e.name.lower() not in _CLUTTER]
    except OSError as error:
        raise oarlock.BadInput(f"cannot list {folder}: {error.strerror}; check the path") from error
    return sorted(visible, key=lambda entry: (composed(entry.name), entry.name))


def is_folder(entry: os.DirEntry[str]) -> bool:
    """Return whether this is a folder or a link to one. A broken link counts as a file."""
    try:
        return entry.is_dir()
    except OSError:
        return False


def walk(folder: str | Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield the paths of all files under a folder, following links. As strings, since a million `Path`s are slow."""
    real = Path(folder).resolve()
    if any(ancestor.is_relative_to(real) for ancestor in above):
        raise oarlock.BadInput(f"{folder} links back to {real}, which contains it; remove the link")
    for entry in entries(folder):
        if is_folder(entry):
            yield from walk(entry.path, (*above, real))
        else:
            yield entry.path


def find_split(root: Path, split: str, suffixes: Iterable[str] = ("",)) -> Path | None:
    """Find the entry of `root` that is named for a split, in any letter case."""
    names = {name + suffix for suffix in suffixes for name in _ANY_SPLIT_NAMES.get(split, (split.lower(),))}
    found = [entry.name for entry in entries(root) if entry.name.lower() in names]
    if len(found) > 1:
        raise oarlock.BadInput(f"{root} has both {found[0]} and {found[1]}; keep one as the {split} data")
    return root / found[0] if found else None
