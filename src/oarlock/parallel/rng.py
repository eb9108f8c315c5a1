"""Make dropout independent of the layout, by seeding the generators before and after each top-level module.

A seed is a hash of the run's seed, the step, the micro-batch and the module's name, so it is the same on whichever
rank runs that micro-batch or that module. The labels ("into ", "after ", "task", "loss") decide the random numbers
of stored runs, and must never change.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import nn

from oarlock import seeds, torch_private
from oarlock.parallel.seeded_graph import marker

Key = tuple[int | str, ...]


def is_stochastic_depth(module: nn.Module) -> bool:
    """Return whether the module drops whole samples, so that ranks with parts of one sequence must decide alike."""
    return any(name in type(module).__name__ for name in ("DropPath", "StochasticDepth"))


class ModuleSeeds:
    def __init__(self, model: nn.Module, top_level: Iterable[str], device: torch.device) -> None:
        self.device = device
        self.in_evaluation = False
        self.in_graphs: Literal["skip", "break", "mark"] = "skip"
        """What a hook does while it is being compiled. A model that compiles itself keeps its graph."""
        self._key: Key = ()
        self._calls: Counter[str] = Counter()
        self._used: dict[tuple[str, int], int] = {}
        self._model = model
        self._seed_outside_graphs = torch.compiler.disable(self.seed)
        self._handles = [model.register_forward_pre_hook(self._hook("into "), prepend=True)]
        for name in top_level:
            module = model.get_submodule(name)
            self._handles.append(module.register_forward_pre_hook(self._hook(f"into {name}"), prepend=True))
            self._handles.append(module.register_forward_hook(self._hook(f"after {name}"), prepend=True))

    def begin_pass(self, *key: int | str) -> None:
        self._key = key
        self._calls.clear()

    def seed(self, place: str) -> None:
        """Each visit to a place within one pass gets a seed of its own, and recomputation gets that seed again."""
        # Before recomputing, torch restores the generator; its last seed then tells which call this was.
        visit = (place, torch.default_generator.initial_seed())
        if not torch_private.in_backward():
            self._used[visit] = seeds.derive(*self._key, place, self._calls[place])
            self._calls[place] += 1
        if visit in self._used:
            seeds.seed_generators(self._used[visit], self.device)

    def seeding(self, place: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, with the generators seeded for `place` before each call."""

        def seeded(*args: Any) -> Any:
            self.seed(place)
            return function(*args)

        return seeded

    def pass_over(self, name: str) -> None:
        """Leave the generators as they are after this module, on a rank that does not run it."""
        self._hook(f"after {name}")(self._model.get_submodule(name))

    def seed_in_turn(self, places: Sequence[str]) -> None:
        """Visit places between which nothing draws, so that only the last seed matters."""
        self._calls.update(places[:-1])
        if places:
            self.seed(places[-1])

    def end_step(self) -> None:
        self._used.clear()

    def _hook(self, place: str) -> Callable[..., None]:
        def hook(module: nn.Module, *_: Any) -> None:
            # A model that the user calls between steps, to sample from it, keeps the user's own randomness.
            if not (module.training or self.in_evaluation):
                return
            if not torch.compiler.is_compiling():
                self.seed(place)
            elif self.in_graphs == "break":
                self._seed_outside_graphs(place)
            elif self.in_graphs == "mark":
                marker(place)

        return hook

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
