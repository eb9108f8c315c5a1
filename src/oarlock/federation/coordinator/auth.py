"""What every transport's server shares: silos' enrolment and identity, certificate renewal, and errors as refusals.

It stands apart from service.py, which knows nothing of the roster, so that transports can be served by any service.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from pydantic import BaseModel

from oarlock.errors import OarlockError
from oarlock.federation.coordinator.access_log import AccessLog
from oarlock.federation.pki import certificates
from oarlock.federation.pki.roster import Denied, Roster, expired
from oarlock.federation.protocol import Refused, parsed
from oarlock.federation.transport.chunks import ChunkWriter


class Service(Protocol):
    """What a transport's server needs of the coordinator. Its methods may raise `Refused`."""

    listeners: list[Callable[[], object]]
    """Called when there are new instructions, so that transports can end their long polls."""

    def answer(self, silo: str, session: str, request: str, content: Any, /) -> dict[str, Any]: ...

    def chunk_to_send(self, silo: str, session: str, digest: str, chunk: int, /) -> tuple[Path, int, int]: ...

    def chunk_to_receive(self, silo: str, session: str, digest: str, chunk: int, /) -> ChunkWriter: ...


class _Enrolment(BaseModel):
    silo: str
    token: str
    request: str


class Authenticator:
    """Connects a `Service` to the roster, which says who may call it, and logs those who may not.

    A transport's server is built on one.
    """

    def __init__(self, service: Service, roster: Roster, say: Callable[[str], None]) -> None:
        self.service, self.roster, self.say = service, roster, say
        self._troubles: set[str] = set()
        self._access = AccessLog(roster.folder, say)

    def identify(self, certificate: bytes | None, address: str | None = None) -> str:
        """The name of the silo that holds this verified certificate. `address` is the peer's, if known."""
        silo = self.roster.identify(certificate)
        self._access.seen(silo, address)
        return silo

    def enrol(self, content: Any, address: str | None = None) -> dict[str, str]:
        """Exchange an invite's token and a certificate signing request for a certificate."""
        asked = parsed(_Enrolment, content)
        certificate = self.roster.enrol(asked.silo, asked.token, asked.request)
        self._access.seen(asked.silo, address)
        return {"certificate": certificate}

    def prolong(self, certificate: bytes | None) -> dict[str, str]:
        """Issue a fresh certificate for the caller's key."""
        return {"certificate": self.roster.prolong(certificate or b"")}

    def log_expired(self) -> None:
        """Log the silos whose certificates have expired.

        Such a silo does not dial, and TLS would turn it away unseen, so only the roster can tell.
        """
        try:
            silos = self.roster.current().silos
        except (OSError, OarlockError) as error:
            self.report(str(error))
            return
        for silo, member in silos.items():
            if member.certificate_expires is not None and member.certificate_expires < time.time():
                self._access.denied(expired(silo, member.key), None)

    def refusal_for(
        self, error: OSError | OarlockError, certificate: bytes | None = None, address: str | None = None
    ) -> dict[str, str]:
        """Turn an error into the refusal that the caller is sent, and log it if it is a denial."""
        if isinstance(error, Denied):
            self._access.denied(error, address)
        elif isinstance(error, Refused) and error.reason == "denied":
            silo = certificates.holder_of(certificate)[0] if certificate else None
            self._access.denied(Denied(str(error), silo, str(error), silo), address)
        if isinstance(error, Refused):
            return {"reason": error.reason, "error": str(error)}
        if isinstance(error, FileNotFoundError):
            return {"reason": "stale", "error": "that round has closed"}
        self.report(str(error))
        return {"reason": "again", "error": "the coordinator cannot use its folder at the moment"}

    def report(self, trouble: str) -> None:
        """Tell the coordinator's user of a problem, once."""
        if trouble not in self._troubles:
            self._troubles.add(trouble)
            self.say(f"{trouble}; the silos will try again")
