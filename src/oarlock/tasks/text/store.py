"""Tokenise a corpus once, into memory-mapped arrays that ranks and later runs share.

A store is a folder with one file for each array, to which blocks are appended in order. `store.json` says how many
blocks and values are safely on the disk, and whether those are all. A build that was killed continues from there.
"""

import fcntl
import hashlib
import itertools
import json
import mmap
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from rich import progress
from rich.console import Console
from torch.utils.data import DataLoader, Dataset

import oarlock
from oarlock.tasks.file_tree import cache_folder
from oarlock.tasks.text.files import Corpus

FORMAT = 1
ENDS = "ends"
"""An array of this name holds places in the array "tokens". A block counts them from its own start."""
_COMMIT_SECONDS, _LINE_SECONDS = 2, 30
_WORTH_A_BAR = 1 << 21
Arrays = Mapping[str, NDArray[Any]]


def tokenized(
    corpus: Corpus,
    key: object,
    dtypes: Mapping[str, DTypeLike],
    blocks: Iterable[Any],
    work: Callable[[Any], Arrays],
) -> Arrays:
    """Apply `work` to the lazy `blocks`, or map the cached result.

    `key` is JSON of all that the result depends on, apart from the corpus's files.
    """
    name = hashlib.sha256(json.dumps([FORMAT, corpus.identity(), key]).encode()).hexdigest()[:32]
    cache = cache_folder("tokens")
    try:
        with _folder_for(cache, name) as folder:
            if not (state := _state(folder, dtypes))["whole"]:
                # Unlike flock, this lock is not handed on to the workers, which a kill may leave behind.
                with (folder / "lock").open("w") as lock:
                    fcntl.lockf(lock, fcntl.LOCK_EX)
                    if not (state := _state(folder, dtypes))["whole"]:
                        _build(folder, state, corpus, dtypes, blocks, work)
            return {
                name: _mapped(folder / name, dtype, 0, state["sizes"][name]) for name, dtype in dtypes.items()
            }
    except OSError as error:
        raise oarlock.BadInput(
            f"cannot keep the tokens of {corpus.root} in {cache}: {error.strerror}; make room there, or set "
            "XDG_CACHE_HOME to another folder"
        ) from error


@contextmanager
def _folder_for(cache: Path, name: str) -> Iterator[Path]:
    """Yield the store's folder, or a temporary one if the cache is read-only."""
    if os.access(next(each for each in (cache, *cache.parents) if os.path.exists(each)), os.W_OK):  # noqa: PTH110
        (folder := cache / name).mkdir(mode=0o700, parents=True, exist_ok=True)
        yield folder
    else:
        with tempfile.TemporaryDirectory(prefix="oarlock-") as scratch:
            yield Path(scratch)


def _state(folder: Path, dtypes: Mapping[str, DTypeLike]) -> dict[str, Any]:
    """Read `store.json`. If it is missing or promises more than the files hold, return an empty store's state."""
    try:
        state: dict[str, Any] = json.loads((folder / "store.json").read_bytes())
        sizes = (
            ((folder / name).stat().st_size, state["sizes"][name] * np.dtype(each).itemsize)
            for name, each in dtypes.items()
        )
        if all(held >= needed for held, needed in sizes):
            return state
    except (FileNotFoundError, ValueError, KeyError):
        pass
    return {"format": FORMAT, "whole": False, "blocks": 0, "sizes": dict.fromkeys(dtypes, 0)}


def _build(
    folder: Path,
    state: dict[str, Any],
    corpus: Corpus,
    dtypes: Mapping[str, DTypeLike],
    blocks: Iterable[Any],
    work: Callable[[Any], Arrays],
) -> None:
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("ab")) for name in dtypes}
        sizes, show = state["sizes"], stack.enter_context(_progress(corpus))

        def commit() -> float:
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
            (partial := folder / "store.partial").write_text(json.dumps(state))
            partial.replace(folder / "store.json")
            return time.monotonic()

        committed = commit()
        for name, file in files.items():
            file.truncate(sizes[name] * np.dtype(dtypes[name]).itemsize)
        for arrays in _on_all_cores(work, itertools.islice(blocks, state["blocks"], None)):
            start = sizes["tokens"]
            for name, values in arrays.items():
                files[name].write((values + start if name == ENDS else values).astype(dtypes[name]).tobytes())
                sizes[name] += len(values)
            state["blocks"] += 1
            show()
            if time.monotonic() > committed + _COMMIT_SECONDS:
                committed = commit()
        state["whole"] = True
        commit()


class _Work(Dataset[Any]):
    """Runs `work` in a DataLoader, with blocks as indices. Its workers keep the order, and end with their parent."""

    def __init__(self, work: Callable[[Any], Arrays]) -> None:
        self._work = work

    def __getitem__(self, block: Any) -> Any:
        try:
            return self._work(block)
        except oarlock.BadInput as error:
            return error  # raised, it would come back with a traceback in its message


def _on_all_cores(work: Callable[[Any], Arrays], blocks: Iterator[Any]) -> Iterator[Arrays]:
    first = list(itertools.islice(blocks, 2))
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    workers = len(os.sched_getaffinity(0)) if can_fork and len(first) > 1 else 0
    for result in DataLoader(
        _Work(work),
        batch_size=None,
        sampler=itertools.chain(first, blocks),
        num_workers=workers,
        collate_fn=lambda result: result,
        multiprocessing_context="fork" if workers else None,
        # The task's own random numbers must not depend on whether the store was there.
        generator=torch.Generator(),
    ):
        if isinstance(result, oarlock.BadInput):
            raise result
        yield result


@contextmanager
def _progress(corpus: Corpus) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, and otherwise a line now and then."""
    console, size, printed = Console(stderr=True, markup=False, highlight=False), corpus.size, -float("inf")
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(),
    )
    has_bar = console.is_terminal and size >= _WORTH_A_BAR
    with progress.Progress(*columns, console=console, auto_refresh=False, disable=not has_bar) as bar:
        row = bar.add_task(title := f"Tokenising {corpus.root}", total=size)

        def show() -> None:
            nonlocal printed
            if has_bar:
                bar.update(row, completed=corpus.position, refresh=True)
            elif size >= _WORTH_A_BAR and time.monotonic() > printed + _LINE_SECONDS:
                printed = time.monotonic()
                print(
                    f"{title}: {corpus.position / size:.0%} of {size / 1e6:,.0f} MB",
                    file=sys.stderr,
                    flush=True,
                )

        yield show


class _Mapped(np.memmap[Any, Any]):
    """A memory map that pickles as its place in the file, not as its values."""

    def __reduce__(self) -> Any:
        whole: Any = self
        while not isinstance(whole.base, mmap.mmap | None):
            whole = whole.base
        if not (
            whole.base is not None
            and self.filename
            and self.flags.c_contiguous
            and Path(self.filename).exists()
        ):
            return np.array(self).__reduce__()
        offset = whole.offset + self.ctypes.data - whole.ctypes.data
        return _mapped, (Path(self.filename), self.dtype, offset, len(self))


def _mapped(path: Path, dtype: DTypeLike, offset: int, size: int) -> NDArray[Any]:
    return _Mapped(path, dtype, "r", offset, (size,)) if size else np.empty(0, dtype)
