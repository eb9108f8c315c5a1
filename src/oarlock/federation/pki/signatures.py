"""Sign statements with a party's key, so that anyone who has the federation's CA certificate can verify them."""

from dataclasses import dataclass
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from oarlock.federation.pki import certificates

_SCHEME = ec.ECDSA(hashes.SHA256())


@dataclass(frozen=True)
class Credentials:
    """A party's private key and certificate, with the CA's certificate."""

    key: certificates.Key
    certificate: str
    authority: str

    @property
    def name(self) -> str:
        return certificates.name_in(x509.load_pem_x509_certificate(self.certificate.encode()))

    def sign(self, purpose: str, content: bytes) -> bytes:
        """Sign `content`. `purpose` is signed too, so that a signature of one kind cannot pass for another."""
        return self.key.sign(_statement(purpose, content), _SCHEME)


@dataclass(frozen=True)
class Signer:
    name: str
    is_coordinator: bool
    fingerprint: str


def _statement(purpose: str, content: bytes) -> bytes:
    return f"oarlock {purpose}\0".encode() + content


def signer_of(
    purpose: str, content: bytes, signature: bytes, certificate: str, authority: str
) -> Signer | None:
    """Verify a signature, and return who made it.

    None unless it is valid, and its certificate is the CA's and in date.
    """
    try:
        found = x509.load_pem_x509_certificate(certificate.encode())
        found.verify_directly_issued_by(x509.load_pem_x509_certificate(authority.encode()))
        key = found.public_key()
        if not isinstance(key, ec.EllipticCurvePublicKey):
            return None
        key.verify(signature, _statement(purpose, content), _SCHEME)
        uses = found.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
    except (
        ValueError,
        TypeError,
        InvalidSignature,
        UnsupportedAlgorithm,
        x509.InvalidVersion,
        x509.ExtensionNotFound,
    ):
        return None
    if not found.not_valid_before_utc <= datetime.now(UTC) <= found.not_valid_after_utc:
        return None
    return Signer(
        certificates.name_in(found), ExtendedKeyUsageOID.SERVER_AUTH in uses, certificates.fingerprint(key)
    )
