"""The federation's X.509 certificate authority, its P-256 keys, and the TLS contexts of both sides."""

import hashlib
import ipaddress
import ssl
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from oarlock.checkpoint.files import replace_file, writing
from oarlock.errors import BadInput

AUTHORITY_LIFE, LIFE = timedelta(days=3650), timedelta(days=365)
_CLOCK_SKEW = timedelta(days=1)
_PEM = serialization.Encoding.PEM
_USES = (
    "digital_signature",
    "content_commitment",
    "key_encipherment",
    "data_encipherment",
    "key_agreement",
    "key_cert_sign",
    "crl_sign",
    "encipher_only",
    "decipher_only",
)
Key = ec.EllipticCurvePrivateKey


def new_key(path: Path) -> Key:
    key = ec.generate_private_key(ec.SECP256R1())
    with writing(path):
        pem = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        replace_file(path, [pem], private=True)
    return key


def read_key(path: Path) -> Key:
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (OSError, ValueError, TypeError):
        key = None
    if not isinstance(key, Key):
        raise BadInput(f"{path} is missing or is not a key; restore it from a backup")
    return key


def _name(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def request_for(key: Key) -> str:
    """Make a certificate signing request, which shows the public key and proves possession of the private one."""
    request = x509.CertificateSigningRequestBuilder().subject_name(_name("silo")).sign(key, hashes.SHA256())
    return request.public_bytes(_PEM).decode()


def requested_key(request: str) -> ec.EllipticCurvePublicKey | None:
    """The public key in a certificate signing request, or None unless it is a P-256 key with a valid signature."""
    try:
        parsed = x509.load_pem_x509_csr(request.encode())
        key = parsed.public_key()
    except ValueError:
        return None
    usable = isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)
    return key if usable and parsed.is_signature_valid else None  # type: ignore[return-value]


def fingerprint(key: ec.EllipticCurvePublicKey) -> str:
    der = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(der).hexdigest()


def name_in(certificate: x509.Certificate) -> str:
    return str(certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)[0].value)


def holder_of(der: bytes) -> tuple[str, ec.EllipticCurvePublicKey]:
    """The name and key in a certificate, which the caller must have verified."""
    certificate = x509.load_der_x509_certificate(der)
    key = certificate.public_key()
    assert isinstance(key, ec.EllipticCurvePublicKey)
    return name_in(certificate), key


def as_der(certificate: str) -> bytes:
    return x509.load_pem_x509_certificate(certificate.encode()).public_bytes(serialization.Encoding.DER)


def expiry_of(der: bytes) -> float:
    return x509.load_der_x509_certificate(der).not_valid_after_utc.timestamp()


def time_left(certificate: str) -> timedelta:
    return x509.load_pem_x509_certificate(certificate.encode()).not_valid_after_utc - datetime.now(UTC)


class Authority:
    """Issues the federation's certificates, as PEM."""

    def __init__(self, key: Key, federation: str) -> None:
        self._key, self._name = key, _name(f"Oarlock federation {federation}")

    def own_certificate(self) -> str:
        return self._sign(self._name, self._key.public_key(), AUTHORITY_LIFE, [])

    def for_silo(self, silo: str, key: ec.EllipticCurvePublicKey) -> str:
        return self._sign(_name(silo), key, LIFE, [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])])

    def for_coordinator(self, hosts: Sequence[str], key: ec.EllipticCurvePublicKey) -> str:
        names = x509.SubjectAlternativeName(list(map(_general_name, hosts)))
        use = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        return self._sign(_name("coordinator"), key, LIFE, [names, use])

    def _sign(
        self,
        name: x509.Name,
        key: ec.EllipticCurvePublicKey,
        life: timedelta,
        more: Sequence[x509.ExtensionType],
    ) -> str:
        now, is_own = datetime.now(UTC), name == self._name
        allowed = ("key_cert_sign", "crl_sign") if is_own else ("digital_signature",)
        builder = (
            x509.CertificateBuilder(self._name, name, key, x509.random_serial_number())
            .not_valid_before(min(now, now + life) - _CLOCK_SKEW)
            .not_valid_after(now + life)
            .add_extension(x509.BasicConstraints(is_own, 0 if is_own else None), critical=True)
            .add_extension(x509.KeyUsage(*(use in allowed for use in _USES)), critical=True)
        )
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        for extension in (x509.SubjectKeyIdentifier.from_public_key(key), issuer, *more):
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM).decode()


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def tls(authority: str, own: tuple[Path, Path] | None, serving: bool = False) -> ssl.SSLContext:
    """A TLS 1.3 context that trusts the federation's authority, and no other. `own` is a certificate and its key."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if serving else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.load_verify_locations(cadata=authority)
    if serving:
        # A silo has no certificate when it comes to enrol. Every other request is refused without one.
        context.verify_mode = ssl.CERT_OPTIONAL
    if own:
        context.load_cert_chain(*own)
    return context
