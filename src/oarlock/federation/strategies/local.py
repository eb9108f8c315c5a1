"""Run a strategy's silo side for one round, as a pre-step hook on the optimizer, and so after gradient clipping.

Each rank handles its own shards, so it works in any layout.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from oarlock.checkpoint.tensor_files import Tensors
from oarlock.errors import BadInput
from oarlock.federation.strategies.base import Strategy, overrides
from oarlock.shards import Part


@dataclass(frozen=True)
class LocalModel:
    """This rank's shards of the parameters that the federation shares."""

    optimizers: Sequence[Optimizer]
    optimized: Mapping[str, Part]
    """The tensors that the optimizers hold."""
    global_model: Tensors
    earlier: Tensors | None
    """What the strategy kept at the end of this silo's last round."""

    def _read(self, source: Tensors, name: str, key: str) -> Tensor:
        part = self.optimized[name]
        source.read_into(key, part.region, local := torch.empty_like(part.tensor, requires_grad=False))
        return local

    def of_global(self, name: str, key: str) -> Tensor:
        """The shard of the global model's tensor `key` that lies as the parameter `name` does."""
        return self._read(self.global_model, name, key)

    def kept(self, name: str, key: str) -> Tensor:
        """Likewise from `earlier`, or zeros."""
        if self.earlier and key in self.earlier.specs:
            return self._read(self.earlier, name, key)
        return torch.zeros_like(self.optimized[name].tensor, requires_grad=False)


class RoundEnd(NamedTuple):
    kept: dict[str, Part]
    """For the silo's next round."""
    sent: dict[str, Part]
    """Beside the model's tensors, or in place of some."""


class LocalRound:
    def __init__(self, strategy: Strategy, model: LocalModel) -> None:
        self._strategy, self._model = strategy, model
        corrected = model.optimized if overrides(strategy, "local_gradient") else {}
        self._starts = {name: model.of_global(name, name) for name in corrected}
        self._states = {
            name: {key: model.kept(name, f"{name}/{key}") for key in strategy.local_state_names}
            for name in model.optimized
        }
        groups = sum(len(each.param_groups) for each in model.optimizers)
        self.momenta, self.distances = [0.0] * groups, [0.0] * groups
        """For each parameter group: how far the round's SGD steps would move a weight whose gradient is always 1."""
        # The first optimizer steps first, so its hook serves all.
        self._hook = model.optimizers[0].register_step_pre_hook(self._before_step)

    @torch.no_grad()
    def _before_step(self, *_: Any) -> None:
        self._correct_gradients()
        if self._strategy._measures_steps:
            self._track_distances()

    def _correct_gradients(self) -> None:
        for name, start in self._starts.items():
            weight = self._model.optimized[name].tensor
            if (gradient := weight.grad) is not None:
                returned = self._strategy.local_gradient(name, gradient, weight - start, self._states[name])
                if returned is not gradient:
                    gradient.copy_(self._checked("local_gradient", name, returned))

    def _checked(self, method: str, name: str, returned: object) -> Tensor:
        state, shape = self._states[name], self._model.optimized[name].tensor.shape
        fits = all(isinstance(each, Tensor) and each.shape == shape for each in (returned, *state.values()))
        if not (
            fits and isinstance(returned, Tensor) and state.keys() == {*self._strategy.local_state_names}
        ):
            raise BadInput(
                f"{type(self._strategy).__name__}.{method}() should return a tensor of shape {list(shape)} for "
                f"{name}, and keep state of that shape under its local_state_names only"
            )
        return returned

    def _track_distances(self) -> None:
        """Mirror torch's SGD on a gradient of 1, for each parameter group."""
        for place, group in enumerate(
            group for each in self._model.optimizers for group in each.param_groups
        ):
            momentum, so_far = group["momentum"], self.momenta[place]
            self.momenta[place] = held = (
                momentum * so_far + 1 - group["dampening"] if so_far and momentum else 1.0
            )
            self.distances[place] += float(group["lr"]) * (1 + momentum * held if group["nesterov"] else held)

    def close(self) -> None:
        self._hook.remove()

    @torch.no_grad()
    def finish(self, trained: Mapping[str, Part]) -> RoundEnd:
        """Call it after the round's last step. `trained` has the same regions of the model itself."""
        model, end = self._model, RoundEnd({}, {})
        for name, part in model.optimized.items():
            if overrides(self._strategy, "local_update"):
                start = model.of_global(name, name)
                change = trained[name].tensor.to(start.device) - start
                returned = self._strategy.local_update(name, change, self._states[name])
                end.sent[name] = replace(part, tensor=start + self._checked("local_update", name, returned))
            for key, tensor in self._states[name].items():
                end.kept[f"{name}/{key}"] = replace(part, tensor=tensor)
        return end
