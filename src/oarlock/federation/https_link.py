"""A silo's side of the wire. It only dials out, directly or through the proxy that the environment names."""

import base64
import contextlib
import http.client
import json
import re
import secrets
import ssl
import threading
import urllib.parse
import urllib.request
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from oarlock.checkpoint.files import replace_file, writing
from oarlock.errors import BadInput
from oarlock.federation import certificates, parcels
from oarlock.federation.https_wire import (
    CHUNK_SECONDS,
    MESSAGE_BYTES,
    MESSAGE_SECONDS,
    PREFIX,
    SESSION,
    STATUS,
)
from oarlock.federation.membership import Invite, hash_of
from oarlock.federation.messages import Parcel, Refused, Unreachable
from oarlock.federation.signatures import Credentials

_CONNECT_SECONDS = 15.0


def _proxy_for(host: str) -> urllib.parse.SplitResult | None:
    if not (named := urllib.request.getproxies().get("https")) or urllib.request.proxy_bypass(host):
        return None
    with contextlib.suppress(ValueError):
        proxy = urllib.parse.urlsplit(named if "://" in named else f"http://{named}")
        if proxy.scheme == "http" and proxy.hostname and proxy.port != 0:
            return proxy
    raise BadInput(
        "HTTPS_PROXY should be http://HOST:PORT, or http://USER:PASSWORD@HOST:PORT; TLS runs through it"
    )


class HttpsLink:
    """Each thread has a connection of its own."""

    def __init__(self, invite: Invite, folder: Path) -> None:
        self._invite, self._proxy = invite, _proxy_for(invite.host)
        self.address = f"{invite.host}:{invite.port}"
        # A new invite gets a new key.
        identity = folder / "identity" / hash_of(invite.token)[:16]
        self._certificate, self._key = identity / "certificate.pem", identity / "key.pem"
        self._tls = certificates.tls(invite.authority, None)
        self._own: str | None = None
        self._session = secrets.token_hex(16)
        self._local = threading.local()
        self._incoming: parcels.Incoming | None = None
        self.chunks_moved = 0

    def authenticate(self) -> None:
        """Enrol the first time. Later, get a new certificate once half of the old one's life has passed."""
        if self._own is None and self._certificate.exists():
            self._use(self._certificate.read_text(errors="replace"))
        if self._own is None:
            with writing(self._key):
                self._key.parent.mkdir(parents=True, exist_ok=True)
            key = certificates.read_key(self._key) if self._key.exists() else certificates.new_key(self._key)
            asked = {
                "silo": self._invite.silo,
                "token": self._invite.token,
                "request": certificates.request_for(key),
            }
            self._keep(self.ask("enrol", asked))
        elif (left := certificates.time_left(self._own)) < timedelta(0):
            raise Refused("denied", f"this silo's certificate has expired; {self._how_to_renew}")
        elif left < certificates.LIFE / 2:
            self._keep(self.ask("prolong", {}))

    def credentials(self) -> Credentials:
        assert self._own
        return Credentials(certificates.read_key(self._key), self._own, self._invite.authority)

    @property
    def _how_to_renew(self) -> str:
        return f"ask for a new invite, from oarlock fed renew DIR {self._invite.silo}"

    def _keep(self, answer: dict[str, Any]) -> None:
        with writing(self._certificate):
            replace_file(self._certificate, [str(answer.get("certificate")).encode()])
        self._use(str(answer.get("certificate")))

    def _use(self, certificate: str) -> None:
        try:
            self._tls = certificates.tls(self._invite.authority, (self._certificate, self._key))
        except OSError:
            raise BadInput(
                f"the key or certificate in {self._key.parent} is damaged; {self._how_to_renew}"
            ) from None
        self._own = certificate
        self.hang_up()

    def ask(self, request: str, content: Any) -> dict[str, Any]:
        # An offer's answer waits until the whole update has been checked.
        patience = CHUNK_SECONDS if request == "offer" else MESSAGE_SECONDS
        return self._exchange("POST", request, json.dumps(content).encode(), patience)

    def fetch(self, parcel: Parcel, path: Path) -> None:
        if (incoming := self._incoming) is None or (incoming.path, incoming.parcel) != (path, parcel):
            with writing(path):
                self._incoming = incoming = parcels.Incoming(path, parcel)
        digest = parcel.digest
        for chunk in range(incoming.next_chunk, len(parcel.chunks)):
            writer = incoming.begin(chunk)

            def write(piece: bytes, writer: parcels.ChunkWriter = writer) -> None:
                with writing(path):
                    writer.write(piece)

            self._exchange("GET", f"models/{digest}/{chunk}", None, MESSAGE_SECONDS, write)
            writer.finish()
            self.chunks_moved += 1
        self._incoming = None

    def send(self, parcel: Parcel, path: Path, first_chunk: int) -> None:
        digest = parcel.digest
        with path.open("rb") as file:
            for chunk in range(first_chunk, len(parcel.chunks)):
                offset, length = parcel.span(chunk)
                file.seek(offset)
                self._exchange("PUT", f"updates/{digest}/{chunk}", file.read(length), CHUNK_SECONDS)
                self.chunks_moved += 1

    def _exchange(
        self,
        method: str,
        route: str,
        body: bytes | None,
        patience: float,
        write: Callable[[bytes], None] | None = None,
    ) -> dict[str, Any]:
        try:
            connection = self._connection()
            connection.sock.settimeout(patience)
            connection.request(method, PREFIX + route, body, {SESSION: self._session})
            response = connection.getresponse()
            if write and response.status == 200:
                while piece := response.read(parcels.PIECE_BYTES):
                    write(piece)
                return {}
            answer = json.loads(response.read(MESSAGE_BYTES))
        except BaseException as error:
            self.hang_up()
            if isinstance(error, OSError | http.client.HTTPException | json.JSONDecodeError):
                raise self._trouble(error) from None
            raise
        if not isinstance(answer, dict) or (response.status != 200 and answer.get("reason") not in STATUS):
            raise Refused("invalid", f"{self.address} does not answer as a coordinator does")
        if response.status != 200:
            self.hang_up()
            raise Refused(answer["reason"], str(answer.get("error")))
        return answer

    def _trouble(self, error: Exception) -> Exception:
        if isinstance(error, ssl.SSLCertVerificationError):
            return BadInput(
                f"{self.address} is not this invite's coordinator, or its certificate is not valid: "
                f"{error.verify_message.rstrip('.')}; check the address and both clocks, or ask for a new invite"
            )
        if refusal := re.match(r"Tunnel connection failed: (4\d\d.*)", str(error)):
            return BadInput(
                f"the proxy refuses to connect to {self.address} ({refusal[1]}); check HTTPS_PROXY"
            )
        return Unreachable(getattr(error, "strerror", None) or str(error) or type(error).__name__)

    def _connection(self) -> http.client.HTTPSConnection:
        connection: http.client.HTTPSConnection | None = getattr(self._local, "connection", None)
        if connection and connection.sock:
            return connection
        proxy, target = self._proxy, (self._invite.host, self._invite.port)
        dialled = (proxy.hostname or "", proxy.port or 80) if proxy else target
        connection = http.client.HTTPSConnection(*dialled, timeout=_CONNECT_SECONDS, context=self._tls)
        if proxy:
            secret = urllib.parse.unquote(f"{proxy.username}:{proxy.password or ''}").encode()
            headers = {"Proxy-Authorization": f"Basic {base64.b64encode(secret).decode()}"}
            connection.set_tunnel(*target, headers=headers if proxy.username else {})
        self._local.connection = connection
        connection.connect()
        return connection

    def hang_up(self) -> None:
        if connection := vars(self._local).pop("connection", None):
            connection.close()
