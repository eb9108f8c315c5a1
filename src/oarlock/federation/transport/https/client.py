"""The silo's side of the HTTPS transport.

It only dials out, directly or through the proxy that the environment names.
"""

import base64
import contextlib
import http.client
import json
import re
import ssl
import threading
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oarlock.errors import BadInput
from oarlock.federation.pki.roster import Invite
from oarlock.federation.protocol import Refused, Unreachable
from oarlock.federation.transport import chunks
from oarlock.federation.transport.client import RemoteTransport, Write
from oarlock.federation.transport.framing import (
    CHUNK_SECONDS,
    MESSAGE_BYTES,
    MESSAGE_SECONDS,
    PREFIX,
    SESSION,
    STATUS,
    timeout_for,
)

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


class HttpsTransport(RemoteTransport):
    """Keeps one persistent connection for each thread that uses it."""

    def __init__(self, invite: Invite, folder: Path) -> None:
        self._proxy, self._local = _proxy_for(invite.host), threading.local()
        proxy = self._proxy.netloc.rpartition("@")[2] if self._proxy else None
        super().__init__(invite, folder, f"{invite.host}:{invite.port}", proxy=proxy)

    def _connect(self) -> None:
        with self._troubles():
            self._connection()

    def _post(self, request: str, body: bytes) -> dict[str, Any]:
        return self._exchange("POST", request, body, timeout_for(request))

    def _get(self, route: str, write: Write) -> None:
        self._exchange("GET", route, None, MESSAGE_SECONDS, write)

    def _put(self, route: str, chunk: bytes) -> None:
        self._exchange("PUT", route, chunk, CHUNK_SECONDS)

    def _exchange(
        self,
        method: str,
        route: str,
        body: bytes | None,
        timeout: float,
        write: Write | None = None,
    ) -> dict[str, Any]:
        with self._troubles():
            connection = self._connection()
            connection.sock.settimeout(timeout)
            connection.request(method, PREFIX + route, body, {SESSION: self._session})
            response = connection.getresponse()
            if write and response.status == 200:
                while data := response.read(chunks.BUFFER_BYTES):
                    write(data)
                return {}
            answer = json.loads(response.read(MESSAGE_BYTES))
        if not isinstance(answer, dict) or (response.status != 200 and answer.get("reason") not in STATUS):
            raise Refused("invalid", f"{self.address} does not answer as a coordinator does")
        if response.status != 200:
            self.disconnect()
            raise Refused(answer["reason"], str(answer.get("error")))
        return answer

    @contextlib.contextmanager
    def _troubles(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.disconnect()
            if isinstance(error, OSError | http.client.HTTPException | json.JSONDecodeError):
                raise self._trouble(error) from None
            raise

    def _trouble(self, error: Exception) -> Exception:
        """Classify a network error: `BadInput` if the user must fix it, or `Unreachable` if a retry may work."""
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
        tls = self._identity.tls
        if connection and connection.sock and self._local.tls is tls:
            return connection
        # A new certificate needs a new handshake.
        self.disconnect()
        proxy, target = self._proxy, (self._invite.host, self._invite.port)
        dialled = (proxy.hostname or "", proxy.port or 80) if proxy else target
        connection = http.client.HTTPSConnection(*dialled, timeout=_CONNECT_SECONDS, context=tls)
        if proxy:
            secret = urllib.parse.unquote(f"{proxy.username}:{proxy.password or ''}").encode()
            headers = {"Proxy-Authorization": f"Basic {base64.b64encode(secret).decode()}"}
            connection.set_tunnel(*target, headers=headers if proxy.username else {})
        self._local.connection, self._local.tls = connection, tls
        connection.connect()
        return connection

    def disconnect(self) -> None:
        if connection := vars(self._local).pop("connection", None):
            connection.close()
