"""The silo's half of FedProx, SCAFFOLD and FedNova: what they add to each local optimizer step.

FedProx adds `mu * (w - w_global)` to the gradient. SCAFFOLD adds the global control variate minus the silo's own.
SCAFFOLD and FedNova both track the round's distance: how far its SGD steps would move a weight whose gradient is
always 1. Each rank handles its own shards, so all this works in any layout.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from oarlock.checkpoint.tensor_files import Tensors
from oarlock.errors import BadInput
from oarlock.federation.protocol import CONTROL, LocalRule
from oarlock.shards import Part


def check_optimizer(rule: LocalRule, kind: str) -> None:
    if rule in ("scaffold", "fednova") and kind.lower() != "sgd":
        raise BadInput(
            f"{rule} needs SGD, and the optimizer is {kind}; use --optimizer sgd, or another --algorithm"
        )


class LocalRound:
    """Applies a local rule for one round, as a pre-step hook on the optimizer, and so after gradient clipping."""

    def __init__(
        self,
        rule: LocalRule,
        mu: float,
        optimizers: Sequence[Optimizer],
        parts: Mapping[str, Part],
        model: Tensors,
        controls: Tensors | None,
    ) -> None:
        """`parts` are this rank's shards of the optimized parameters, and `model` is the global model.

        `controls` holds this silo's control variates, if it has taken part before.
        """
        self._rule, self._mu, self._parts, self._model, self._controls = rule, mu, parts, model, controls
        self._anchors = {name: self._read(model, name, name) for name in parts if rule == "fedprox"}
        self._corrections = {
            name: self._read(model, CONTROL + name, name) - self._own_control(name)
            for name in parts
            if rule == "scaffold"
        }
        self._optimizers, groups = optimizers, [group for each in optimizers for group in each.param_groups]
        self._group_of = {tensor: place for place, group in enumerate(groups) for tensor in group["params"]}
        self.momenta, self.distances = [0.0] * len(groups), [0.0] * len(groups)
        # The first optimizer steps first, so its hook serves all.
        self._hook = optimizers[0].register_step_pre_hook(self._before_step)

    def _read(self, source: Tensors, key: str, name: str) -> Tensor:
        part = self._parts[name]
        source.read_into(key, part.region, local := torch.empty_like(part.tensor, requires_grad=False))
        return local

    def _own_control(self, name: str) -> Tensor:
        if self._controls and name in self._controls.specs:
            return self._read(self._controls, name, name)
        return torch.zeros_like(self._parts[name].tensor, requires_grad=False)

    @torch.no_grad()
    def _before_step(self, *_: Any) -> None:
        if self._rule in ("fedprox", "scaffold"):
            self._correct_gradients()
        if self._rule in ("scaffold", "fednova"):
            self._track_distances()

    def _correct_gradients(self) -> None:
        for name, part in self._parts.items():
            if (gradient := part.tensor.grad) is not None and self._rule == "fedprox":
                gradient.add_(part.tensor - self._anchors[name], alpha=self._mu)
            elif gradient is not None:
                gradient.add_(self._corrections[name])

    def _track_distances(self) -> None:
        """Mirror torch's SGD on a gradient of 1, for each parameter group."""
        for place, group in enumerate(group for each in self._optimizers for group in each.param_groups):
            momentum, so_far = group["momentum"], self.momenta[place]
            self.momenta[place] = held = (
                momentum * so_far + 1 - group["dampening"] if so_far and momentum else 1.0
            )
            self.distances[place] += float(group["lr"]) * (1 + momentum * held if group["nesterov"] else held)

    def close(self) -> None:
        self._hook.remove()

    @torch.no_grad()
    def new_controls(self, trained: Mapping[str, Part]) -> tuple[dict[str, Part], dict[str, Part]]:
        """SCAFFOLD's option II. Returns this silo's new control variates, and their changes under the names that
        are sent.
        """
        if self._rule != "scaffold":
            return {}, {}
        variates, changes = {}, {}
        for name, part in self._parts.items():
            place, own = self._group_of.get(part.tensor), self._own_control(name)
            change = torch.zeros_like(own)
            if place is not None and self.distances[place]:
                moved = self._read(self._model, name, name) - trained[name].tensor.to(own.device)
                # A value that never moved had no gradient, and so got no correction either.
                change = torch.where(
                    moved == 0, 0, moved / self.distances[place] - self._corrections[name] - own
                )
            variates[name] = replace(part, tensor=own + change)
            changes[CONTROL + name] = replace(part, tensor=change)
        return variates, changes
