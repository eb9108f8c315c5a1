"""A silo's key and certificate, kept in its folder. Enrolment and renewal work over any transport."""

from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from oarlock.checkpoint.files import replace_file, writing
from oarlock.errors import BadInput
from oarlock.federation.pki import certificates
from oarlock.federation.pki.roster import Invite, hash_of
from oarlock.federation.pki.signatures import Credentials
from oarlock.federation.protocol import Refused


class Identity:
    def __init__(self, invite: Invite, folder: Path) -> None:
        self._invite = invite
        # A new invite gets a new key.
        home = folder / "identity" / hash_of(invite.token)[:16]
        self._certificate, self._key = home / "certificate.pem", home / "key.pem"
        self._how_to_renew = f"ask for a new invite, from oarlock fed renew DIR {invite.silo}"
        self.tls = certificates.tls(invite.authority, None)
        self.credentials: Credentials | None = None

    def is_in_date(self) -> bool:
        """Whether the silo has a certificate that has not expired."""
        if self.credentials is None and self._certificate.exists():
            self._load()
        return bool(self.credentials and certificates.time_left(self.credentials.certificate) > timedelta(0))

    def establish(self, ask: Callable[[str, Any], dict[str, Any]]) -> None:
        """Enrol on first use, and renew the certificate once half of its life has passed. `ask` sends a request."""
        is_in_date = self.is_in_date()
        if self.credentials is None:
            self._keep(ask("enrol", self._enrolment()))
        elif not is_in_date:
            raise Refused("denied", f"this silo's certificate has expired; {self._how_to_renew}")
        elif certificates.time_left(self.credentials.certificate) < certificates.LIFE / 2:
            self._keep(ask("prolong", {}))

    def _enrolment(self) -> dict[str, str]:
        with writing(self._key):
            self._key.parent.mkdir(parents=True, exist_ok=True)
        key = certificates.read_key(self._key) if self._key.exists() else certificates.new_key(self._key)
        return {
            "silo": self._invite.silo,
            "token": self._invite.token,
            "request": certificates.request_for(key),
        }

    def _keep(self, answer: dict[str, Any]) -> None:
        with writing(self._certificate):
            replace_file(self._certificate, [str(answer.get("certificate")).encode()])
        self._load()

    def _load(self) -> None:
        try:
            self.tls = certificates.tls(self._invite.authority, (self._certificate, self._key))
        except OSError:
            raise BadInput(
                f"the key or certificate in {self._key.parent} is damaged; {self._how_to_renew}"
            ) from None
        certificate = self._certificate.read_text(errors="replace")
        self.credentials = Credentials(certificates.read_key(self._key), certificate, self._invite.authority)
