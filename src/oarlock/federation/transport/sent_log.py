"""What a silo's audit log says of its traffic: the SHA-256 and size of each request and file, before it leaves."""

import hashlib
import threading
import time
from pathlib import Path
from typing import Any

from oarlock.checkpoint.files import writing
from oarlock.federation.audit import Audit
from oarlock.federation.protocol import FileManifest

_POLLS = ("plan", "order", "heartbeat")
_FOLD_SECONDS = 600.0
"""The longest that polls are kept in memory, where a crash loses them."""


class SentLog:
    """Logs what a silo sends. Polls are too many, so their count, bytes and digest go into the next entry."""

    def __init__(self, folder: Path) -> None:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        self._audit, self._lock, self._is_closed = Audit(folder), threading.RLock(), False
        self._reset()

    def _reset(self) -> None:
        self._count, self._bytes, self._digest, self._since = 0, 0, hashlib.sha256(), time.monotonic()

    def write(self, event: str, **details: Any) -> None:
        with self._lock:
            if self._count:
                details["polls"] = {
                    "count": self._count,
                    "bytes": self._bytes,
                    "sha256": self._digest.hexdigest(),
                }
            self._audit.write(event, **details)
            self._reset()

    def request(self, name: str, body: bytes) -> None:
        if name in _POLLS:
            self.poll(name, body)
        else:
            self.write("sent", request=name, sha256=hashlib.sha256(body).hexdigest(), bytes=len(body))

    def file(self, manifest: FileManifest, first_chunk: int) -> None:
        self.write("sent", update=manifest.digest, bytes=manifest.bytes, first_chunk=first_chunk)

    def poll(self, route: str, body: bytes) -> None:
        with self._lock:
            self._count, self._bytes = self._count + 1, self._bytes + len(body)
            self._digest.update(b"%s %s\n" % (route.encode(), body))
            if self._is_closed or time.monotonic() - self._since > _FOLD_SECONDS:
                self.write("polls")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._count:
                self.write("polls")
