"""The roster, federation.json, which lists a federation's silos and their keys; and the invites that admit them."""

import fcntl
import functools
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
from oarlock.config.federation import MOST_SILOS
from oarlock.errors import BadInput
from oarlock.federation import stored
from oarlock.federation.audit import Audit
from oarlock.federation.pki import certificates
from oarlock.federation.pki.signatures import Credentials
from oarlock.federation.protocol import Name, Refused
from oarlock.federation.transport.endpoints import Endpoints

ROSTER, AUTHORITY_KEY = "federation.json", "authority.key"
HOST = r"[A-Za-z0-9_:][A-Za-z0-9_.:-]{0,252}"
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


class Address(_WithTransport):
    """Where a federation's silos reach its coordinator."""

    federation: Name
    host: HostName
    port: Port

    def __str__(self) -> str:
        if self.mqtt:
            return self.mqtt.broker
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def put_into(self, invite: Invite) -> Invite:
        return invite.model_copy(update={"host": self.host, "port": self.port, "mqtt": self.mqtt})


class RosterEntry(BaseModel):
    expected: bool
    """Whether rounds wait for it. A silo that is invited after `fed init` is expected once it has joined."""
    token_hash: str | None = None
    expires: float = 0
    token_used: bool = False
    key: str | None = None
    """The fingerprint of its public key, once it has enrolled."""
    revoked: bool = False
    certificate_expires: float | None = None
    """When its newest certificate expires, in Unix time."""

    def is_invited_by(self, token: str) -> bool:
        return hmac.compare_digest(self.token_hash or "", hash_of(token))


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


class Denied(Refused):
    """The roster does not admit a caller. The caller is sent `message`, and the coordinator logs `cause`.

    `proof` is the hash of the token or key of this federation that the caller holds. A stranger has none.
    """

    def __init__(self, message: str, silo: str | None, cause: str, proof: str | None = None) -> None:
        super().__init__("denied", message)
        self.silo, self.cause, self.proof = silo, cause, proof


class InviteReused(Denied):
    """A second key came with an invite's token, which is the only sign that the invite has leaked."""


def expired(silo: str, key: str | None) -> Denied:
    message = f"this silo's certificate has expired; ask for a new invite, from oarlock fed renew DIR {silo}"
    return Denied(message, silo, "its certificate has expired", key)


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
        again, proof = f"ask for a new one, from oarlock fed renew DIR {silo}", hash_of(token)
        with self.changing() as federation:
            member, key = federation.silos.get(silo), certificates.requested_key(request)
            if not (member and key and member.is_invited_by(token)):
                raise Denied(
                    f"the invite of {silo} is unknown, revoked or replaced; {again}",
                    silo if member else None,
                    "its invite is unknown, revoked or replaced",
                )
            is_repeated = member.token_used
            if is_repeated and member.key != certificates.fingerprint(key):
                raise InviteReused(
                    f"the invite of {silo} has been used; join with the --output-dir that holds its key, or {again}",
                    silo,
                    "its invite was used a second time, with another key",
                    proof,
                )
            if time.time() > member.expires:
                raise Denied(
                    f"the invite of {silo} has expired; {again}", silo, "its invite has expired", proof
                )
            certificate = self._authority().for_silo(silo, key)
            member.token_used, member.key = True, certificates.fingerprint(key)
            member.certificate_expires = certificates.expiry_of(certificates.as_der(certificate))
            if not is_repeated:
                Audit(self.folder).write("enrolled", silo=silo, key=member.key)
        return certificate

    def identify(self, certificate: bytes | None) -> str:
        """The name of the silo that holds this verified certificate.

        Raises `Denied` unless its key is the current one, and it is in date.
        """
        message = "this certificate is unknown, revoked or replaced; ask for a new invite"
        if not certificate:
            raise Denied(message, None, "it has no valid certificate")
        silo, key, expires = _holder(certificate)
        member = self.current().silos.get(silo)
        if not member or member.key != key:
            cause = "revoked" if not member or member.revoked else "revoked or replaced"
            raise Denied(message, silo, f"its key was {cause}", key)
        # A connection can outlast the certificate that it was made with.
        if time.time() > expires:
            raise expired(silo, key)
        # An older Oarlock kept no expiry.
        if member.certificate_expires is None:
            self._keep_expiry(certificate)
        return silo

    def prolong(self, certificate: bytes) -> str:
        """Issue a new certificate for the same key."""
        fresh = self._authority().for_silo(self.identify(certificate), certificates.holder_of(certificate)[1])
        self._keep_expiry(certificates.as_der(fresh))
        return fresh

    def _keep_expiry(self, certificate: bytes) -> None:
        silo, key, expires = _holder(certificate)
        with self.changing() as federation:
            if (member := federation.silos[silo]).key == key:
                member.certificate_expires = expires


@functools.lru_cache(MOST_SILOS)
def _holder(certificate: bytes) -> tuple[str, str, float]:
    """A certificate's name, its key's fingerprint and its expiry. Every request needs them."""
    silo, key = certificates.holder_of(certificate)
    return silo, certificates.fingerprint(key), certificates.expiry_of(certificate)
