"""DP-SGD's batches: each sample is in each one by its own chance, drawn in secret, and once for all ranks."""

from collections.abc import Iterator
from typing import Any

import torch

from oarlock import secret_random
from oarlock.data.indexed import MapLoader, Planned
from oarlock.data.loading import LoaderConfig


def draw(key: bytes, number: int, length: int, rate: float) -> list[int]:
    """The chance is rounded down, so that the accountant's is never too low."""
    uniform = secret_random.stream(key, (0, number), length, torch.int32)
    return torch.nonzero(uniform <= int(rate * 2**32) - 2**31 - 1).flatten().tolist()


class PoissonLoader(MapLoader):
    def __init__(self, dataset: Any, loading: LoaderConfig) -> None:
        super().__init__(dataset, loading, shuffle=False, sampler=None)
        self.rate = min(1.0, loading.batching.batch_size / len(dataset))

    def _planned(self, epoch: int, first: int) -> Iterator[Planned]:
        key = self._loading.group.all_gather_bytes(secret_random.new_key())[0]
        steps = self._loading.batching.steps(self._size)

        def planned(number: int) -> Planned:
            # Augmentation is seeded by position, which must not be known either.
            position = int(secret_random.stream(key, (1, number), 1, torch.int64)) % 2**62
            indices = draw(key, number, self._size, self.rate)
            return Planned(number, position, indices, number == steps - 1, is_fresh_draw=True)

        return map(planned, range(first, steps))
