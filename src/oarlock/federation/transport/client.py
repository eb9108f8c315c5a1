"""The silo's side of a transport: the interface, and what its implementations share.

The coordinator's side of each transport calls a `CoordinatorService`.
"""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from oarlock.checkpoint.files import writing
from oarlock.federation.pki.identity import Identity
from oarlock.federation.pki.roster import Invite
from oarlock.federation.pki.signatures import Credentials
from oarlock.federation.protocol import FileManifest, Refused
from oarlock.federation.transport import chunks, framing
from oarlock.federation.transport.sent_log import SentLog


class ClientTransport(Protocol):
    """What a silo's loop needs of a transport. Any call may raise `Unreachable`, or the coordinator's `Refused`.

    `ask` sends a JSON request and returns the reply. `fetch` and `send` download and upload a file, chunk by chunk.
    """

    address: str
    chunks_moved: int

    def authenticate(self) -> None: ...
    def credentials(self) -> Credentials: ...
    def ask(self, request: str, content: Any) -> dict[str, Any]: ...
    def fetch(self, manifest: FileManifest, path: Path) -> None: ...
    def send(self, manifest: FileManifest, path: Path, first_chunk: int) -> None: ...


Write = Callable[[bytes], None]


class RemoteTransport(ABC):
    """The base of transports to another process: it handles identity, chunking and the log of all that is sent.

    Several threads may use it at once. `via` names any other host that is dialled, for the log.
    """

    def __init__(self, invite: Invite, folder: Path, address: str, **via: str | None) -> None:
        self._invite, self._identity = invite, Identity(invite, folder)
        self._session = secrets.token_hex(16)
        self._incoming: chunks.IncomingFile | None = None
        self.address, self.chunks_moved = address, 0
        self._sent = SentLog(folder)
        self._sent.write("address", federation=invite.federation, silo=invite.silo, address=address, **via)

    @abstractmethod
    def _post(self, request: str, body: bytes) -> dict[str, Any]: ...

    @abstractmethod
    def _get(self, route: str, write: Write) -> None: ...

    @abstractmethod
    def _put(self, route: str, chunk: bytes) -> None: ...

    def _connect(self) -> None:  # noqa: B027
        """Reach the coordinator, so that a request which cannot leave is not logged as sent."""

    def disconnect(self) -> None:  # noqa: B027
        """Drop the calling thread's connection, on a transport that has one for each thread."""

    def close(self) -> None:
        self.disconnect()
        self._sent.close()

    def ask(self, request: str, content: Any) -> dict[str, Any]:
        body = json.dumps(content).encode()
        self._connect()
        self._sent.request(request, body)
        return self._post(request, body)

    def authenticate(self) -> None:
        self._identity.establish(self.ask)

    def credentials(self) -> Credentials:
        assert self._identity.credentials
        return self._identity.credentials

    def fetch(self, manifest: FileManifest, path: Path) -> None:
        def write(writer: chunks.ChunkWriter, data: bytes) -> None:
            with writing(path):
                writer.write(data)

        if (incoming := self._incoming) is None or (incoming.path, incoming.manifest) != (path, manifest):
            with writing(path):
                self._incoming = incoming = chunks.IncomingFile(path, manifest)
        digest = manifest.digest
        for chunk in range(incoming.next_chunk, len(manifest.chunks)):
            writer = incoming.begin(chunk)
            self._sent.poll(route := f"models/{digest}/{chunk}", b"")
            self._get(route, partial(write, writer))
            writer.finish()
            self.chunks_moved += 1
        self._incoming = None

    def send(self, manifest: FileManifest, path: Path, first_chunk: int) -> None:
        digest = manifest.digest
        with path.open("rb") as file:
            self._sent.file(manifest, first_chunk)
            for chunk in range(first_chunk, len(manifest.chunks)):
                offset, length = manifest.span(chunk)
                file.seek(offset)
                self._put(f"updates/{digest}/{chunk}", file.read(length))
                self.chunks_moved += 1


class FramedTransport(RemoteTransport):
    """The base of message-based transports, which exchange frames with the coordinator's `Dispatcher`."""

    @abstractmethod
    def _exchange(self, request: str, frame: bytes) -> bytes: ...

    def _call(self, request: str, body: bytes, payload: bytes = b"") -> tuple[dict[str, Any], bytes]:
        return answer_in(self._exchange(request, framing.frame_around(body, payload)))

    def _post(self, request: str, body: bytes) -> dict[str, Any]:
        return self._call(request, body)[0]

    def _get(self, route: str, write: Write) -> None:
        write(self._call(route, b"{}")[1])

    def _put(self, route: str, chunk: bytes) -> None:
        self._call(route, b"{}", chunk)


def answer_in(frame: bytes) -> tuple[dict[str, Any], bytes]:
    """Decode a reply's frame into its JSON and its payload, or raise the refusal in it."""
    match framing.decode_frame(frame):
        case {"answer": dict(answer)}, payload:
            return answer, payload
        case {"reason": reason, "error": str(error)}, _:
            raise Refused(reason, error)
    raise Refused("invalid", "it does not answer as a coordinator does")
