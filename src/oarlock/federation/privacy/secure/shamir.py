"""Shamir's secret sharing, which `cryptography` does not have."""

import functools
import secrets
from collections.abc import Mapping

_PRIME = 2**521 - 1
SHARE_BYTES = 66


def split_secret(secret: bytes, holders: int, threshold: int) -> list[bytes]:
    """Split 32 bytes into one share for each holder. Fewer than `threshold` shares reveal nothing."""
    terms = [*(secrets.randbelow(_PRIME) for _ in range(threshold - 1)), int.from_bytes(secret)]

    def at(point: int) -> int:
        return functools.reduce(lambda value, term: (value * point + term) % _PRIME, terms)

    return [at(place + 1).to_bytes(SHARE_BYTES) for place in range(holders)]


@functools.lru_cache(1)
def _lagrange_weights(points: tuple[int, ...]) -> list[int]:
    weights = []
    for point in points:
        above = below = 1
        for other in (other for other in points if other != point):
            above, below = above * other % _PRIME, below * (other - point) % _PRIME
        weights.append(above * pow(below, -1, _PRIME))
    return weights


def recover_secret(shares: Mapping[int, bytes]) -> bytes:
    """Recover a secret from shares, keyed by their holders' indices.

    Too few shares, or a wrong one, give other bytes.
    """
    weights = _lagrange_weights(tuple(place + 1 for place in shares))
    value = sum(
        weight * int.from_bytes(share) for weight, share in zip(weights, shares.values(), strict=True)
    )
    return (value % _PRIME % 2**256).to_bytes(32)
