"""Sum named numbers over the ranks in one small collective, even if ranks know different names."""

from collections.abc import Mapping

import torch
from torch import Tensor

from oarlock.comm.group import Group
from oarlock.comm.stats import communicating


class ScalarReducer:
    def __init__(self, group: Group, device: torch.device) -> None:
        self._group, self._device = group, device
        self._places: dict[str, int] = {}

    def sum(self, numbers: Mapping[str, Tensor | float]) -> dict[str, float]:
        """The sums, the same on every rank. A name whose sum is 0 may be left out."""
        if self._group.size == 1:
            self._learn(list(numbers))
        unknown = [name for name in numbers if name not in self._places]
        *sums, ranks_with_news = self._sum_of_numbers(numbers, bool(unknown))
        if ranks_with_news:
            for theirs in self._group.all_gather_json(unknown):
                self._learn(theirs)
            return self.sum(numbers)
        return {name: total for name, total in zip(self._places, sums, strict=True) if total != 0}

    def _learn(self, names: list[str]) -> None:
        for name in names:
            self._places.setdefault(name, len(self._places))

    @communicating
    def _sum_of_numbers(self, numbers: Mapping[str, Tensor | float], news: bool) -> list[float]:
        """On a GPU, reading the result is the step's only wait for the device."""
        values: list[float] = [0.0] * len(self._places) + [news]
        on_device: dict[int, Tensor] = {}
        for name, number in numbers.items():
            if (place := self._places.get(name)) is None:
                continue
            if isinstance(number, Tensor) and number.is_cuda:
                on_device[place] = number.reshape(()).double()
            else:
                values[place] = float(number)
        vector = torch.tensor(values, dtype=torch.float64).to(self._device, non_blocking=True)
        if on_device:
            places = torch.tensor(list(on_device)).to(self._device, non_blocking=True)
            vector.index_copy_(0, places, torch.stack(list(on_device.values())))
        self._group.all_reduce(vector)
        return vector.tolist()
