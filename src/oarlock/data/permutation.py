"""Shuffle more samples than an array of their indices could hold."""

import numpy as np
from numpy.typing import NDArray

from oarlock import seeds

_ROUNDS = 6


class Permutation:
    """A Feistel network permutes all numbers of so many bits. One that lands beyond `length` goes round again."""

    def __init__(self, length: int, seed: int) -> None:
        self._length, self._half = length, np.uint64(max(1, -(-(length - 1).bit_length() // 2)))
        self._keys = [np.uint64(seeds.derive(seed, turn) % 2**64) for turn in range(_ROUNDS)]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, places: slice) -> NDArray[np.int64]:
        found = self._permuted(np.arange(*places.indices(self._length), dtype=np.uint64))
        while (is_beyond := found >= self._length).any():
            found[is_beyond] = self._permuted(found[is_beyond])
        return found.astype(np.int64)

    def _permuted(self, numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
        mask = (np.uint64(1) << self._half) - np.uint64(1)
        left, right = numbers >> self._half, numbers & mask
        for key in self._keys:
            # SplitMix64's multipliers.
            mixed = (right + key) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0x94D049BB133111EB)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        return np.asarray((left << self._half) | right)
