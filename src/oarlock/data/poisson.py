"""Poisson sampling for DP-SGD: each sample joins each batch independently, by a secret draw that all ranks share."""

from collections.abc import Iterator
from typing import Any

import torch

from oarlock import secret_random
from oarlock.data.indexed import MapLoader, StepIndices
from oarlock.data.loading import LoaderConfig


def draw(key: bytes, number: int, length: int, rate: float) -> list[int]:
    """Return the indices in batch `number`. The rate is rounded down, so that the accountant's is never too low."""
    uniform = secret_random.stream(key, (0, number), length, torch.int32)
    return torch.nonzero(uniform <= int(rate * 2**32) - 2**31 - 1).flatten().tolist()


class PoissonLoader(MapLoader):
    """A `MapLoader` whose batches are drawn under a new secret key for each epoch."""

    def __init__(self, dataset: Any, config: LoaderConfig) -> None:
        super().__init__(dataset, config, shuffle=False, sampler=None)
        self.rate = min(1.0, config.batching.batch_size / len(dataset))

    def _steps(self, epoch: int, first: int) -> Iterator[StepIndices]:
        key = self._config.group.all_gather_bytes(secret_random.new_key())[0]
        steps = self._config.batching.steps(self._size)

        def step_indices(number: int) -> StepIndices:
            # Augmentation is seeded by position, which must not be known either.
            position = int(secret_random.stream(key, (1, number), 1, torch.int64)) % 2**62
            indices = draw(key, number, self._size, self.rate)
            return StepIndices(number, position, indices, number == steps - 1, is_fresh_draw=True)

        return map(step_indices, range(first, steps))
