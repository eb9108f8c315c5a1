"""Transfer files in checksummed chunks, so that an interrupted transfer resumes after its last complete chunk."""

import hashlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from oarlock.comm import host
from oarlock.federation.protocol import CHUNK_BYTES, FileManifest, Refused

BUFFER_BYTES = 256 << 10
SPARE = ".spare"
"""The suffix of a file that is no longer needed, and waits for a new one to be written over it.

Overwriting a file's cached pages costs a fraction of freeing them and getting new ones.
"""


def read_range(path: Path, offset: int, length: int) -> Iterator[bytes]:
    """Read a range of a file in buffers small enough that many transfers at once take little memory."""
    with path.open("rb", buffering=0) as file:
        for start in range(offset, offset + length, BUFFER_BYTES):
            yield os.pread(file.fileno(), min(BUFFER_BYTES, offset + length - start), start)


def _checksum(path: Path, offset: int, length: int) -> str:
    digest = hashlib.sha256()
    for data in read_range(path, offset, length):
        digest.update(data)
    return digest.hexdigest()


def manifest_of(path: Path) -> FileManifest:
    size = path.stat().st_size
    starts = range(0, size, CHUNK_BYTES)
    if len(starts) < 4:
        return FileManifest(bytes=size, chunks=[_checksum(path, start, CHUNK_BYTES) for start in starts])
    with ThreadPoolExecutor(min(4, host.cores())) as pool:
        return FileManifest(
            bytes=size, chunks=list(pool.map(lambda start: _checksum(path, start, CHUNK_BYTES), starts))
        )


class IncomingFile:
    """A file that is being received. Whatever is at its path already is verified, and kept as far as it is right."""

    def __init__(self, path: Path, manifest: FileManifest) -> None:
        self.path, self.manifest = path, manifest
        self._lock = threading.Lock()
        self._writer: ChunkWriter | None = None
        self.next_chunk = 0
        path.parent.mkdir(parents=True, exist_ok=True)
        while path.exists() and not self.is_complete:
            if _checksum(path, *manifest.span(self.next_chunk)) != manifest.chunks[self.next_chunk]:
                break
            self.next_chunk += 1
        if not path.exists() and (spare := path.with_suffix(SPARE)).exists():
            spare.rename(path)
        with path.open("ab") as file:
            # Overwriting the last round's pages is cheaper than getting new ones.
            file.truncate(min(manifest.bytes, file.tell()))

    @property
    def is_complete(self) -> bool:
        return self.next_chunk == len(self.manifest.chunks)

    def begin(self, chunk: int) -> "ChunkWriter":
        """Start receiving the next chunk.

        Any earlier writer, whose connection may be dead without its knowing, is cut off.
        """
        self.abandon()
        if chunk != self.next_chunk or self.is_complete:
            raise Refused("again", f"chunk {chunk} came where chunk {self.next_chunk} is expected")
        self._writer = ChunkWriter(self, chunk)
        return self._writer

    def abandon(self) -> None:
        with self._lock:
            self._writer = None


class ChunkWriter:
    """Writes one chunk as its bytes arrive. `finish` verifies the checksum, and only then counts the chunk."""

    def __init__(self, incoming: IncomingFile, chunk: int) -> None:
        self._incoming, self._chunk, self._digest = incoming, chunk, hashlib.sha256()
        self._offset, self._left = incoming.manifest.span(chunk)

    def _check_turn(self) -> None:
        if self._incoming._writer is not self:
            raise Refused("again", f"chunk {self._chunk} was begun again")

    def write(self, data: bytes) -> None:
        if len(data) > self._left:
            raise Refused("again", f"chunk {self._chunk} is longer than was announced")
        with self._incoming._lock:
            self._check_turn()
            descriptor, written = os.open(self._incoming.path, os.O_WRONLY), 0
            try:
                while written < len(data):
                    written += os.pwrite(descriptor, data[written:], self._offset + written)
            finally:
                os.close(descriptor)
        self._digest.update(data)
        self._offset, self._left = self._offset + len(data), self._left - len(data)

    def finish(self) -> None:
        with self._incoming._lock:
            self._check_turn()
            self._incoming._writer = None
            if self._digest.hexdigest() != self._incoming.manifest.chunks[self._chunk] or self._left:
                raise Refused("again", f"chunk {self._chunk} does not match its checksum")
            self._incoming.next_chunk += 1
