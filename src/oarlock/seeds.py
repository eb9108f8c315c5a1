"""Derive seeds from names and positions, so that no random draw depends on the rank that makes it."""

import hashlib
import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

CPU = torch.device("cpu")


def derive(*key: int | str) -> int:
    """Hash `key` to a 64-bit seed. Stored runs depend on this function, so it must never change."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little")


def torch_generators(device: torch.device) -> list[torch.Generator]:
    """Return torch's default generators for the CPU and, if it is a GPU, for `device`."""
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


def seed_generators(seed: int, device: torch.device = CPU) -> None:
    """Seed torch, NumPy and Python. `torch.manual_seed` visits every backend, and is too slow per sample."""
    # All three are Mersenne Twisters, which would give related draws from one value.
    low, high = struct.unpack("<II", seed.to_bytes(8, "little"))
    for generator in torch_generators(device):
        generator.manual_seed(seed)
    np.random.seed(high ^ 0x9E3779B9)
    random.seed(high << 32 | low)


@contextmanager
def generators_preserved(device: torch.device = CPU) -> Iterator[None]:
    """Restore the random state of torch, NumPy and Python on exit."""
    generators = torch_generators(device)
    states = [generator.get_state() for generator in generators]
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Run set-up code as a plain script would after seeding each library with `seed`."""
    with generators_preserved(device):
        seed_generators(seed, device)
        np.random.seed(seed % 2**32)
        yield
