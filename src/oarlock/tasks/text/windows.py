"""Cut a corpus's tokens into samples of one length."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset

from oarlock.tasks.text.tokens import IGNORED, Ids


class Windows(Dataset[tuple[Tensor, Tensor]]):
    """Consecutive (ids, next ids) windows. Every token but the first is a label exactly once.

    Each window begins with the tokens `start`, since a model such as Gemma has never seen a sequence without them.
    """

    def __init__(self, tokens: Ids, context: int, start: Sequence[int] = (), source: str = "") -> None:
        self.tokens, self._source = tokens, source
        self.context = context
        self._start = torch.tensor(start[:context], dtype=torch.int64)
        self._stride = context + 1 - max(1, len(self._start))
        self._first_label = len(self._start) * self._has_start(self._span(0, context)) if start else 1

    def __len__(self) -> int:
        return math.ceil((len(self.tokens) - self._first_label) / self._stride)

    def __getitem__(self, position: int) -> tuple[Tensor, Tensor]:
        first = self._first_label + range(len(self))[position] * self._stride
        window = self._span(first, first + self._stride)
        if not len(self._start):
            window = self._span(first - 1, first + self._stride)
        elif not self._has_start(window) or len(window) == len(self._start):
            window = torch.cat([self._start, window])
        padding = (0, self.context + 1 - len(window))
        return functional.pad(window[:-1], padding), functional.pad(window[1:], padding, value=IGNORED)

    def describe(self, position: int) -> str:
        first = self._first_label + range(len(self))[position] * self._stride
        return f"{self._source}, tokens {first} to {min(first + self._stride, len(self.tokens)) - 1}"

    def _span(self, start: int, stop: int) -> Tensor:
        return torch.from_numpy(self.tokens[start:stop].astype("int64"))

    def _has_start(self, window: Tensor) -> bool:
        return torch.equal(window[: len(self._start)], self._start)


def separated(ids: Tensor, labels: Tensor, end_of_text: int) -> tuple[dict[str, Any], Tensor]:
    """Windows as one packed row, in which each document is a sequence of its own."""
    from oarlock.tasks.text.huggingface.packing import packed

    is_last = ids == end_of_text
    # Nothing of its own document comes before a first token.
    labels = labels.masked_fill(is_last, IGNORED)
    is_last[:, -1] = True
    ends = is_last.flatten().nonzero().flatten()[:-1] + 1
    return packed(ids.flatten().tensor_split(ends)), labels.view(1, -1)
