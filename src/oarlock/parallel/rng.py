"""Seed the generators on the way into and out of each block, so that dropout does not depend on which rank
runs the micro-batch or the block."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from oarlock import seeds, torch_private


class BlockSeeds:
    def __init__(self, model: nn.Module, pieces: Iterable[str], device: torch.device) -> None:
        self.device = device
        self._key: tuple[int | str, ...] = ()
        self._calls: Counter[str] = Counter()
        self._used: dict[tuple[str, int], int] = {}
        self.in_evaluation = False
        self._model = model
        self._handles = [model.register_forward_pre_hook(self._hook("into "), prepend=True)]
        for name in pieces:
            piece = model.get_submodule(name)
            self._handles.append(piece.register_forward_pre_hook(self._hook(f"into {name}"), prepend=True))
            self._handles.append(piece.register_forward_hook(self._hook(f"after {name}"), prepend=True))

    def pass_over(self, piece: str) -> None:
        """Leave the generators as they are on the rank that runs this piece."""
        self._hook(f"after {piece}")(self._model.get_submodule(piece))

    def begin_pass(self, *key: int | str) -> None:
        self._key = key
        self._calls.clear()

    def seed(self, place: str) -> None:
        """Each visit to a place within one pass gets a seed of its own."""
        # Before recomputing, torch restores the generator; its last seed then tells which call this was.
        visit = (place, torch.default_generator.initial_seed())
        if not torch_private.in_backward():
            self._used[visit] = seeds.derive(*self._key, place, self._calls[place])
            self._calls[place] += 1
        if visit in self._used:
            seeds.seed_generators(self._used[visit], self.device)

    def end_step(self) -> None:
        self._used.clear()

    def _hook(self, place: str) -> Any:
        def hook(module: nn.Module, *_: Any) -> None:
            # A model that the user calls between steps, to sample from it, keeps the user's own randomness.
            if not torch.compiler.is_compiling() and (module.training or self.in_evaluation):
                self.seed(place)

        return hook

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
