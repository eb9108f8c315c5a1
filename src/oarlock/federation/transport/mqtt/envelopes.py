"""The packets of the MQTT transport.

Each is signed by its sender. Requests and answers are also encrypted, with a key that serves one exchange only.
"""

import hashlib
import hmac
import os
from dataclasses import dataclass
from typing import Annotated, Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from pydantic import BaseModel, Field

from oarlock.federation.pki.signatures import Credentials, Signer, signer_of
from oarlock.federation.protocol import Refused, Unsigned
from oarlock.federation.transport import framing
from oarlock.federation.transport.mqtt.bucket import S3Bucket

VERSION = 1
HELLO, WELCOME, REQUEST, ANSWER, NOTICE = b"H", b"W", b"Q", b"A", b"N"
INLINE_BYTES = 96 << 10
"""Larger frames go through the bucket. With its envelope, a packet stays under AWS IoT's 128 KiB."""
SIGNS_NOTICES = "\n"
"""Follows the key in a welcome. There it is signed, and older silos skip it as they parse the key."""
_NONCE, _TAG = 12, 16
Way = Literal["request", "answer"]


class Forged(Exception):
    """A packet is not from the party that it should be from, or not for this exchange."""


def topic(federation: str, *levels: str) -> str:
    return "/".join(["oarlock", federation, *levels])


def packet(kind: bytes, exchange: bytes = b"", rest: bytes = b"") -> bytes:
    return b"".join([bytes([VERSION]), kind, exchange, rest])


def parts_of(content: bytes) -> tuple[bool, bytes, bytes, bytes]:
    """Split a packet into: whether it has this version, its kind, its exchange's name, and the rest."""
    return content[:1] == bytes([VERSION]), content[1:2], content[2:34], content[34:]


class _Signed(BaseModel):
    statement: str
    certificate: str = ""
    signature: str = ""


def signed(own: Credentials | None, context: str, statement: str, payload: bytes = b"") -> bytes:
    """Frame a statement with its signature. `own` is None only for enrolment, when a silo has no certificate yet."""
    content = _Signed(statement=statement)
    if own:
        content.certificate, content.signature = own.certificate, own.sign(context, statement.encode()).hex()
    return framing.encode_frame(content.model_dump(), payload)


@dataclass(frozen=True)
class Checked:
    signer: Signer | None
    certificate: str
    statement: str
    payload: bytes


def checked(frame: bytes, context: str, authority: str) -> Checked:
    """Parse a signed frame. Its `signer` is None unless the signature is valid."""
    try:
        head, payload = framing.decode_frame(frame)
        found = _Signed.model_validate(head)
        claim = found.statement.encode(), bytes.fromhex(found.signature), found.certificate
    except (Refused, ValueError):
        raise Forged from None
    return Checked(signer_of(context, *claim, authority), found.certificate, found.statement, payload)


def welcome_context(federation: str, exchange: bytes) -> str:
    return f"mqtt {VERSION} welcome {federation} {exchange.hex()}"


def hello_context(federation: str, silo: str, name: bytes) -> str:
    return f"mqtt {VERSION} hello {federation} {silo} {name.hex()}"


def notice_context(federation: str, name: bytes) -> str:
    return f"mqtt {VERSION} notice {federation} {name.hex()}"


def token_proof(token_hash: str, context: str) -> str:
    """Stands in for the signature of a silo that has only its invite. The roster has the token's hash too."""
    return hmac.new(token_hash.encode(), context.encode(), "sha256").hexdigest()


class EnvelopeHeader(BaseModel):
    """The signed part of an envelope. Its checksum covers the frame, wherever that is sent."""

    session: Annotated[str, Field(max_length=64)]
    number: Unsigned
    request: Annotated[str, Field(max_length=200)]
    bytes: Annotated[int, Field(ge=0, le=framing.MESSAGE_BYTES)] = 0
    sha256: str = ""


@dataclass(frozen=True)
class Envelope:
    signer: Signer | None
    certificate: str
    header: EnvelopeHeader
    inline: bytes
    """The frame, or empty if that is in the bucket."""


class Exchange:
    """Encrypts one request and its answer.

    Its name is the public half of an X25519 key that the silo makes for it alone.
    """

    def __init__(
        self, federation: str, silo: str, name: bytes, coordinator: bytes, own: X25519PrivateKey
    ) -> None:
        """`own` is the private half of `name` at the silo, and of `coordinator` at the coordinator."""
        self.silo, self.name = silo, name
        self._context = f"mqtt {VERSION} {federation} {silo} {name.hex()} {coordinator.hex()}"
        theirs = coordinator if own.public_key().public_bytes_raw() == name else name
        try:
            shared = own.exchange(X25519PublicKey.from_public_bytes(theirs))
        except ValueError:
            raise Forged from None
        self._cipher = AESGCM(HKDF(hashes.SHA256(), 32, None, self._context.encode()).derive(shared))

    def _encrypt(self, label: str, content: bytes) -> bytes:
        return (nonce := os.urandom(_NONCE)) + self._cipher.encrypt(nonce, content, label.encode())

    def _decrypt(self, label: str, content: bytes) -> bytes:
        try:
            return self._cipher.decrypt(content[:_NONCE], content[_NONCE:], label.encode())
        except (InvalidTag, ValueError):
            raise Forged from None

    def _object(self, way: Way) -> str:
        return f"{self.silo}/{self.name.hex()}.{way}"

    def seal(
        self, way: Way, own: Credentials | None, header: EnvelopeHeader, frame: bytes, bucket: S3Bucket
    ) -> bytes:
        """Sign and encrypt a frame, and return the packet to publish.

        A large frame is in the bucket when this returns.
        """
        header = header.model_copy(update={"bytes": len(frame), "sha256": hashlib.sha256(frame).hexdigest()})
        if len(frame) > INLINE_BYTES:
            bucket.put(self._object(way), self._encrypt(self._object(way), frame))
            frame = b""
        content = signed(own, f"{self._context} {way}", header.model_dump_json(), frame)
        return packet(REQUEST if way == "request" else ANSWER, self.name, self._encrypt(way, content))

    def open(self, way: Way, sealed: bytes, authority: str) -> Envelope:
        """Decrypt a packet, and check its signature. The caller decides whether the signer is the right one."""
        found = checked(self._decrypt(way, sealed), f"{self._context} {way}", authority)
        try:
            header = EnvelopeHeader.model_validate_json(found.statement)
        except ValueError:
            raise Forged from None
        return Envelope(found.signer, found.certificate, header, found.payload)

    def frame_of(self, way: Way, envelope: Envelope, bucket: S3Bucket) -> bytes:
        """The envelope's frame, fetched from the bucket if need be, and verified against the signed checksum."""
        name, header = self._object(way), envelope.header
        try:
            frame = envelope.inline or self._decrypt(name, bucket.take(name, _NONCE + header.bytes + _TAG))
        except Forged:
            frame = b""
        if not frame or hashlib.sha256(frame).hexdigest() != header.sha256:
            raise Refused("again", "an object in the bucket is not the one that its sender signed")
        return frame
