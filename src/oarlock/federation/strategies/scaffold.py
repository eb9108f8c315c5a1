"""SCAFFOLD: silos add the global control variate minus their own to each gradient.

The variates are sent beside the parameters, under the prefix `CONTROL`: the global ones down, and changes up.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from oarlock.federation.protocol import CONTROL
from oarlock.federation.strategies.fedopt import Averaging
from oarlock.federation.strategies.local import LocalModel, LocalRound, RoundEnd
from oarlock.shards import Part


class Scaffold(Averaging):
    _rule, _measures_steps = "scaffold", True

    def _local_round(self, model: LocalModel) -> LocalRound:
        return _CorrectedRound(self, model)


class _CorrectedRound(LocalRound):
    def __init__(self, strategy: Scaffold, model: LocalModel) -> None:
        super().__init__(strategy, model)
        self._corrections = {
            name: model.of_global(name, CONTROL + name) - model.kept(name, name) for name in model.optimized
        }

    def _correct_gradients(self) -> None:
        for name, part in self._model.optimized.items():
            if (gradient := part.tensor.grad) is not None:
                gradient.add_(self._corrections[name])

    @torch.no_grad()
    def finish(self, trained: Mapping[str, Part]) -> RoundEnd:
        """The paper's option II."""
        model, end = self._model, RoundEnd({}, {})
        groups = (group for each in model.optimizers for group in each.param_groups)
        distance_of = {
            tensor: far
            for group, far in zip(groups, self.distances, strict=True)
            for tensor in group["params"]
        }
        for name, part in model.optimized.items():
            own = model.kept(name, name)
            change = torch.zeros_like(own)
            if distance := distance_of.get(part.tensor):
                moved = model.of_global(name, name) - trained[name].tensor.to(own.device)
                # A value that never moved had no gradient, and so got no correction either.
                change = torch.where(moved == 0, 0, moved / distance - self._corrections[name] - own)
            end.kept[name] = replace(part, tensor=own + change)
            end.sent[CONTROL + name] = replace(part, tensor=change)
        return end


@dataclass(frozen=True)
class ControlShares:
    """The new global control variate is `kept` times the old one, plus each silo's change times its share."""

    kept: float
    shares: Mapping[str, float]


def control_shares(
    before: Mapping[str, float], after: Mapping[str, float], members: Sequence[int]
) -> ControlShares:
    """The shares that keep the global control variate the weighted mean of all silos' variates.

    A silo that has not yet taken part has a variate of zeros. `before` and `after` hold the first weight of each
    silo that had taken part before and after this round, and `members` the number of silos at those two times.
    """

    def total(weights: Mapping[str, float], silos: int) -> float:
        return sum(weights.values()) * max(1, silos / len(weights)) if weights else 0.0

    now = total(after, members[1])
    return ControlShares(total(before, members[0]) / now, {silo: each / now for silo, each in after.items()})
