"""Run the simulated silos' loops. A silo has a thread only while a round needs it."""

import os
import shutil
import threading
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec

from oarlock.federation.coordinator.service import CoordinatorService
from oarlock.federation.pki import certificates
from oarlock.federation.pki.signatures import Credentials
from oarlock.federation.protocol import FileManifest, Instruction, Refused
from oarlock.federation.silo.loop import Silo
from oarlock.federation.silo.run import SiloRun
from oarlock.federation.transport import chunks

_SESSION = "simulated"


class News:
    """Lets any number of silos wait for the coordinator's next instructions."""

    def __init__(self) -> None:
        self.next = threading.Event()

    def tell(self) -> None:
        told, self.next = self.next, threading.Event()
        told.set()


class InProcessTransport:
    """A `ClientTransport` that calls the coordinator's service directly, and hard-links model files where it can."""

    address, chunks_moved = "the coordinator", 0

    def __init__(
        self, service: CoordinatorService, silo: str, authority: certificates.Authority, news: News
    ) -> None:
        self._service, self._silo, self._authority, self._news = service, silo, authority, news

    def authenticate(self) -> None:
        """There is nothing to authenticate within one process."""

    @cached_property
    def _credentials(self) -> Credentials:
        key, authority = ec.generate_private_key(ec.SECP256R1()), self._authority
        return Credentials(key, authority.for_silo(self._silo, key.public_key()), authority.own_certificate())

    def credentials(self) -> Credentials:
        return self._credentials

    def ask(self, request: str, content: Any) -> dict[str, Any]:
        news = self._news.next
        if (answer := self._service.answer(self._silo, _SESSION, request, content)).get("do") == "wait":
            news.wait(2)
        return answer

    def fetch(self, manifest: FileManifest, path: Path) -> None:
        for chunk in range(len(manifest.chunks)):
            source = self._service.chunk_to_send(self._silo, _SESSION, manifest.digest, chunk)[0]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        try:
            os.link(source, path)
        except FileNotFoundError:
            raise Refused("stale", "that model has been replaced by a newer one") from None
        except OSError:
            shutil.copyfile(source, path)

    def send(self, manifest: FileManifest, path: Path, first_chunk: int) -> None:
        for chunk in range(first_chunk, len(manifest.chunks)):
            writer = self._service.chunk_to_receive(self._silo, _SESSION, manifest.digest, chunk)
            for data in chunks.read_range(path, *manifest.span(chunk)):
                writer.write(data)
            writer.finish()


def finish(run: SiloRun, instruction: Instruction) -> None:
    """The coordinator's final model is beside them, so silos write their own only if it differs."""
    if run.config.first_local:
        run.keep_models(instruction)
    run.train_alone(instruction)


class SiloThreads:
    """Runs a thread for each silo that the open round needs."""

    def __init__(
        self, make: Callable[[str], Silo], wanted: Callable[[], list[str]], failures: list[Exception]
    ) -> None:
        self._make, self._wanted, self._failures = make, wanted, failures
        self._silos: dict[str, Silo] = {}
        self._attending: set[str] = set()
        self._running: set[str] = set()
        self._lock, self.ended = threading.Lock(), threading.Event()

    def start_wanted(self) -> None:
        """Start the silos that the open round needs."""
        with self._lock:
            self._attending = set(self._wanted())
            for name in sorted(self._attending - self._running):
                if not self._failures:
                    self._running.add(name)
                    threading.Thread(
                        target=self._attend, args=[name], name="oarlock-silo", daemon=True
                    ).start()

    def _is_wanted(self, name: str) -> bool:
        with self._lock:
            if name not in self._attending:
                self._running.discard(name)
            return name in self._attending

    def _attend(self, name: str) -> None:
        try:
            silo = self._silos[name] = self._silos.get(name) or self._make(name)
            silo.run(60, self.ended, lambda: self._is_wanted(name))
        except Exception as error:
            self._failures.append(error)
