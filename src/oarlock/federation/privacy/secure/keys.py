"""The cryptography of secure aggregation: key agreement, encryption and signatures."""

import hashlib
import secrets

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from oarlock.federation.pki.signatures import Credentials, Signer, signer_of
from oarlock.federation.privacy.secure.messages import Advert, Claim

_PURPOSE = "secure aggregation keys"


def public(private: bytes) -> str:
    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw().hex()


def hash_of(seed: bytes) -> str:
    return hashlib.sha256(b"oarlock seed" + seed).hexdigest()


def _agreed(private: bytes, theirs: str, purpose: bytes) -> bytes:
    shared = X25519PrivateKey.from_private_bytes(private).exchange(
        X25519PublicKey.from_public_bytes(bytes.fromhex(theirs))
    )
    return HKDF(hashes.SHA256(), 32, None, purpose).derive(shared)


def pair_mask(mask_key: bytes, own: Claim, other: Claim) -> tuple[bytes, int]:
    """The seed of the mask that two silos share, and its sign in the upload of `own`.

    The other has the opposite sign.
    """
    return _agreed(mask_key, other.mask_key, b"mask " + own.context), 1 if own.silo < other.silo else -1


def _cipher(seal_key: bytes, theirs: str, sender: Claim, receiver: Claim) -> AESGCM:
    return AESGCM(_agreed(seal_key, theirs, f"seal {sender.silo}/{receiver.silo} ".encode() + sender.context))


def seal(content: bytes, seal_key: bytes, own: Claim, receiver: Claim) -> str:
    """Encrypt shares for `receiver`, so that the coordinator can relay them without reading them."""
    nonce = secrets.token_bytes(12)
    return (nonce + _cipher(seal_key, receiver.seal_key, own, receiver).encrypt(nonce, content, None)).hex()


def unseal(sealed: str, seal_key: bytes, own: Claim, sender: Claim) -> bytes | None:
    """Decrypt shares from `sender`, or return None if they are not genuine."""
    content = bytes.fromhex(sealed)
    try:
        return _cipher(seal_key, sender.seal_key, sender, own).decrypt(content[:12], content[12:], None)
    except (InvalidTag, ValueError):
        return None


def advertised(claim: Claim, credentials: Credentials) -> Advert:
    signature = credentials.sign(_PURPOSE, claim.signed_bytes())
    return Advert(claim=claim, signature=signature.hex(), certificate=credentials.certificate)


def author_of(advert: Advert, authority: str) -> Signer | None:
    """The advert's signer, or None unless that is the silo that it names."""
    claim, signature = advert.claim, bytes.fromhex(advert.signature)
    signer = signer_of(_PURPOSE, claim.signed_bytes(), signature, advert.certificate, authority)
    return signer if signer and not signer.is_coordinator and signer.name == claim.silo else None
