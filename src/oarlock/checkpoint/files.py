"""Write files so that a crash at any moment leaves the old content or the new, never a mix."""

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

from oarlock.errors import TrainingFailed


class FileChecksum(TypedDict):
    """A file's size and CRC-32, as the checkpoint's manifest lists them."""

    bytes: int
    crc32: int


def _write_synced(path: Path, chunks: Iterable[bytes | memoryview], mode: int) -> None:
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())


def write_durably(path: Path, chunks: Iterable[bytes | memoryview]) -> FileChecksum:
    """Write and fsync a file, and return its checksum."""
    checksum = 0

    def summed() -> Iterator[bytes | memoryview]:
        nonlocal checksum
        for chunk in chunks:
            checksum = zlib.crc32(chunk, checksum)
            yield chunk

    _write_synced(path, summed(), 0o666)
    return {"bytes": path.stat().st_size, "crc32": checksum}


def checksum_of(path: Path) -> FileChecksum:
    size = checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
    return {"bytes": size, "crc32": checksum}


def replace_file(path: Path, chunks: Iterable[bytes | memoryview], private: bool = False) -> None:
    """Replace a file atomically, through a temporary file and a rename. If `private`, only its owner can read it."""
    partial = path.with_name(path.name + ".partial")
    try:
        _write_synced(partial, chunks, 0o600 if private else 0o666)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Fsync a folder, so that new and renamed entries in it survive a crash."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(what: Path) -> Iterator[None]:
    """Turn an OSError, such as a full or read-only disk, into a `TrainingFailed` that names `what`."""
    try:
        yield
    except OSError as error:
        raise TrainingFailed(
            f"cannot write {what}: {error.strerror or error}; what was saved earlier is intact"
        ) from None
