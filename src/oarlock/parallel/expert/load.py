"""Count the tokens that each expert gets in a training step, in any layout, without waiting for the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oarlock.parallel.expert.modules import Kind, count_rows, find_experts
from oarlock.parallel.wrapping import Forward, wrap_forward

FIGURES = ("expert_load", "idle_experts")


class Load(NamedTuple):
    counts: Tensor
    """[layers, experts]: the tokens of each expert, in float64."""
    sizes: Tensor
    """[layers]: how many experts each has."""

    def figures(self) -> Tensor:
        """The totals of `FIGURES` over the layers that ran, and then the number of those.

        They are the busiest expert's tokens over the mean, and the share of experts with none. Being ratios, they
        do not change where the ranks along `tp` all count the same tokens.
        """
        counts, sizes = self
        tokens = counts.sum(1)
        has_run = tokens > 0
        busiest = counts.amax(1) * sizes / tokens.clamp(min=1)
        idle = (1 - (counts > 0).sum(1) / sizes) * has_run
        return torch.stack([busiest.sum(), idle.sum(), has_run.sum(dtype=counts.dtype)])


class _Layer:
    """Collects one layer's routing choices. They are counted outside the compiled graph, and not when recomputed."""

    def __init__(self, path: str, kind: Kind) -> None:
        self.path, self.kind, self.is_on, self.choices = path, kind, False, list[Tensor]()


def _noting(layer: _Layer, forward: Forward) -> Forward:
    def run(experts: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if layer.is_on and torch.is_grad_enabled():
            layer.choices.append(layer.kind.routed(*args, **kwargs).choices)
        return forward(experts, *args, **kwargs)

    return run


class ExpertLoad:
    def __init__(
        self, model: nn.Module, device: torch.device, repeats: Callable[[str], int] | None = None
    ) -> None:
        """`repeats` tells how many ranks along `cp` have just run a module on the same tokens."""
        self._layers, self._device, self._repeats = list[_Layer](), device, repeats
        for path, kind in find_experts(model).items():
            self._layers.append(layer := _Layer(path, kind))
            wrap_forward(model.get_submodule(path), partial(_noting, layer))
        sizes = [layer.kind.count for layer in self._layers]
        self._shape = len(sizes), max(sizes, default=0)
        self._sizes = torch.tensor(sizes, dtype=torch.float64, device=device)
        self._counts: Tensor | None = None

    @contextmanager
    def in_step(self) -> Iterator[Load | None]:
        """Count during a step's passes. It spans backward too: a block must be recomputed by the graph that ran it.

        Yields the load that this rank's passes will add to, or None for a model without experts.
        """
        if not self._layers:
            yield None
            return
        self._counts = torch.zeros(self._shape, dtype=torch.float64, device=self._device)
        self._switch(True)
        try:
            yield Load(self._counts, self._sizes)
        finally:
            self._switch(False)

    def _switch(self, on: bool) -> None:
        for layer in self._layers:
            layer.is_on = on
            layer.choices.clear()

    @contextmanager
    def in_forward(self, is_dummy: bool) -> Iterator[None]:
        for layer in self._layers:
            layer.choices.clear()
        yield
        for row, layer in enumerate(self._layers):
            while layer.choices:
                choices, count = layer.choices.pop(), layer.kind.count
                if self._counts is not None and not is_dummy:
                    share = 1 / self._repeats(layer.path) if self._repeats else 1
                    self._counts[row, :count].add_(count_rows(choices, count).to(self._device), alpha=share)
