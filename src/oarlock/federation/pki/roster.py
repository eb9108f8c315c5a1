"""The roster, federation.json, which lists a federation's silos and their keys; and the invites that admit them."""

import fcntl
import hashlib
import hmac
import os
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from oarlock.checkpoint.files import replace_file, writing
from oarlock.errors import BadInput
from oarlock.federation import stored
from oarlock.federation.audit import Audit
from oarlock.federation.pki import certificates
from oarlock.federation.pki.signatures import Credentials
from oarlock.federation.protocol import Refused
from oarlock.federation.transport.endpoints import Endpoints

ROSTER, AUTHORITY_KEY = "federation.json", "authority.key"
NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"
HOST = r"[A-Za-z0-9_:][A-Za-z0-9_.:-]{0,252}"
Name = Annotated[str, Field(pattern=f"^{NAME}$")]
HostName = Annotated[str, Field(pattern=f"^{HOST}$")]
Port = Annotated[int, Field(gt=0, lt=65536)]
StrPath = str | os.PathLike[str]


class _WithTransport(stored.MultiFormat):
    newest_format = 2
    mqtt: Endpoints | None = None
    """None for a federation on HTTPS."""

    def format_needed(self) -> int:
        return 2 if self.mqtt else 1


class Invite(_WithTransport):
    """What a silo needs to enrol: the coordinator's address, the CA certificate and a one-time token."""

    federation: Name
    silo: Name
    host: HostName
    port: Port
    authority: str
    token: str
    expires: float


class RosterEntry(BaseModel):
    expected: bool
    """Whether rounds wait for it. A silo that is invited after `fed init` is expected once it has joined."""
    token_hash: str | None = None
    expires: float = 0
    token_used: bool = False
    key: str | None = None
    """The fingerprint of its public key, once it has enrolled."""
    revoked: bool = False


class Federation(_WithTransport):
    """The content of federation.json."""

    id: Name
    hosts: Annotated[list[HostName], Field(min_length=1)]
    port: Port
    authority: str
    silos: dict[Name, RosterEntry]


def numbered_silos(count: int) -> list[str]:
    """Generate silo names.

    Simulations and MPI use the same ones, since a name seeds a silo's data order and selection.
    """
    return [f"silo-{number:0{len(str(count))}}" for number in range(1, count + 1)]


def hash_of(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class Roster:
    """Reads and edits the roster.

    Commands may edit it while the coordinator runs, so it is reread whenever the file changes.
    """

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder).expanduser()
        self._path = self.folder / ROSTER
        if not self._path.is_file():
            raise BadInput(f"{self.folder} holds no federation; make one with oarlock fed init")
        self._known: tuple[object, Federation] | None = None

    def current(self) -> Federation:
        found = self._path.stat()
        stamp = (found.st_ino, found.st_mtime_ns, found.st_size)
        if self._known is None or self._known[0] != stamp:
            self._known = stamp, stored.read(self._path, Federation, "a federation's roster")
        return self._known[1]

    @contextmanager
    def changing(self) -> Iterator[Federation]:
        """Edit the roster under a file lock, and save it."""
        with writing(self._path), (self.folder / ".roster-lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield (federation := stored.read(self._path, Federation, "a federation's roster"))
            stored.write(self._path, federation)

    def expected(self) -> list[str]:
        return sorted(
            name for name, each in self.current().silos.items() if each.expected and not each.revoked
        )

    def expect(self, silo: str) -> None:
        if not self.current().silos[silo].expected:
            with self.changing() as federation:
                federation.silos[silo].expected = True

    def _authority(self) -> certificates.Authority:
        return certificates.Authority(certificates.read_key(self.folder / AUTHORITY_KEY), self.current().id)

    def coordinator_credentials(self) -> Credentials:
        """Make a new key and certificate, as at each start, for the hosts that the roster names now."""
        federation, key = self.current(), certificates.new_key(self.folder / "coordinator.key")
        certificate = self._authority().for_coordinator(federation.hosts, key.public_key())
        return Credentials(key, certificate, federation.authority)

    def coordinator_tls(self) -> ssl.SSLContext:
        own, path = self.coordinator_credentials(), self.folder / "coordinator.pem"
        replace_file(path, [own.certificate.encode()])
        return certificates.tls(own.authority, (path, self.folder / "coordinator.key"), serving=True)

    def enrol(self, silo: str, token: str, request: str) -> str:
        """Redeem an invite's token for a certificate for the silo's own key.

        The same key may ask again, since an answer can get lost.
        """
        again = f"ask for a new one, from oarlock fed renew DIR {silo}"
        with self.changing() as federation:
            member, key = federation.silos.get(silo), certificates.requested_key(request)
            if not (member and key and hmac.compare_digest(member.token_hash or "", hash_of(token))):
                raise Refused("denied", f"the invite of {silo} is unknown, revoked or replaced; {again}")
            if member.token_used and member.key != certificates.fingerprint(key):
                raise Refused(
                    "denied",
                    f"the invite of {silo} has been used; join with the --output-dir that holds its key, or {again}",
                )
            if time.time() > member.expires:
                raise Refused("denied", f"the invite of {silo} has expired; {again}")
            member.token_used, member.key = True, certificates.fingerprint(key)
        Audit(self.folder).write("enrolled", silo=silo, key=member.key)
        return self._authority().for_silo(silo, key)

    def identify(self, certificate: bytes | None) -> str:
        """The name of the silo that holds this verified certificate.

        Raises `Refused` unless its key is the current one.
        """
        if certificate:
            silo, key = certificates.holder_of(certificate)
            member = self.current().silos.get(silo)
            if member and member.key == certificates.fingerprint(key):
                return silo
        raise Refused("denied", "this certificate is unknown, revoked or replaced; ask for a new invite")

    def prolong(self, certificate: bytes) -> str:
        """Issue a new certificate for the same key."""
        return self._authority().for_silo(self.identify(certificate), certificates.holder_of(certificate)[1])
