"""Cryptographically secure random tensors: AES in counter mode, under a key from the operating system.

Privacy noise and masks must not follow from the run's seed. torch's and NumPy's generators will not do either,
as their state can be recovered from their output.
"""

import secrets

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

from oarlock.shards import raw_bytes

_ZEROS = memoryview(bytes(1 << 20))


def new_key() -> bytes:
    return secrets.token_bytes(32)


def stream(key: bytes, place: tuple[int, int], count: int, dtype: torch.dtype) -> Tensor:
    """Return `count` uniform integers. Each `place`, a pair of numbers below 2^48, selects an independent stream."""
    counter = b"".join(number.to_bytes(6) for number in place) + bytes(4)
    cipher = Cipher(algorithms.AES(key), modes.CTR(counter)).encryptor()
    values = torch.empty(count, dtype=dtype)
    target = raw_bytes(values)
    for start in range(0, len(target), len(_ZEROS)):
        cipher.update_into(_ZEROS[: len(target) - start], target[start:])
    return values


def normal(count: int, device: torch.device | None = None) -> Tensor:
    """Return standard normal values in float64, of 52 random bits each, under a new key."""
    bits = stream(new_key(), (0, 0), count, torch.int64).to(device) & (2**52 - 1)
    values: Tensor = torch.special.ndtri(bits.double().add_(0.5).div_(2**52))
    return values
