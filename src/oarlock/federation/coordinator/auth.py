"""What every transport's server shares: silos' enrolment, certificate renewal, and errors as refusals.

It stands apart from service.py, which knows nothing of the roster, so that transports can be served by any service.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from oarlock.errors import OarlockError
from oarlock.federation.pki.roster import Roster
from oarlock.federation.protocol import Refused, parsed

if TYPE_CHECKING:
    from oarlock.federation.coordinator.service import CoordinatorService


class _Enrolment(BaseModel):
    silo: str
    token: str
    request: str


class Authenticator:
    """Connects a `CoordinatorService` to the roster, which says who may call it.

    A transport's server is built on one.
    """

    def __init__(self, service: "CoordinatorService", roster: Roster, say: Callable[[str], None]) -> None:
        self.service, self.roster, self.say = service, roster, say
        self._troubles: set[str] = set()
        service.authority, service.on_join = roster.current().authority, roster.expect
        service.key_of = lambda silo: roster.current().silos[silo].key

    def enrol(self, content: Any) -> dict[str, str]:
        """Exchange an invite's token and a certificate signing request for a certificate."""
        asked = parsed(_Enrolment, content)
        return {"certificate": self.roster.enrol(asked.silo, asked.token, asked.request)}

    def prolong(self, certificate: bytes | None) -> dict[str, str]:
        """Issue a fresh certificate for the caller's key."""
        return {"certificate": self.roster.prolong(certificate or b"")}

    def refusal_for(self, error: OSError | OarlockError) -> dict[str, str]:
        """Turn an error into the refusal that the silo is sent."""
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
