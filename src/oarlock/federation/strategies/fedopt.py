"""FedAvg, and the algorithms that differ from it only in the coordinator's optimizer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from oarlock.federation.strategies.base import Strategy


@dataclass(frozen=True)
class Averaging(Strategy):
    """FedAvg: apply the mean change, times the server's learning rate."""

    element_wise = True
    lr: float

    def step(self, name: str, change: Tensor, state: dict[str, Tensor]) -> Tensor:
        return change.mul_(self.lr)


@dataclass(frozen=True)
class Momentum(Strategy):
    """FedAvgM."""

    state_names, element_wise = ("momentum",), True
    lr: float
    momentum: float

    def step(self, name: str, change: Tensor, state: dict[str, Tensor]) -> Tensor:
        return self.lr * state["momentum"].mul_(self.momentum).add_(change)


class DiLoCo(Momentum):
    """Nesterov momentum outside, and local optimizers that keep their state."""

    _keeps_optimizer = True

    def step(self, name: str, change: Tensor, state: dict[str, Tensor]) -> Tensor:
        velocity = state["momentum"].mul_(self.momentum).add_(change)
        return self.lr * (change + self.momentum * velocity)


@dataclass(frozen=True)
class Adaptive(Strategy):
    """FedAdam and FedYogi, as in Reddi et al., "Adaptive Federated Optimization": without Adam's bias correction."""

    state_names, element_wise = ("mean", "variance"), True
    lr: float
    momentum: float
    beta2: float
    epsilon: float
    yogi: bool = False

    def step(self, name: str, change: Tensor, state: dict[str, Tensor]) -> Tensor:
        mean, variance, square = state["mean"].lerp_(change, 1 - self.momentum), state["variance"], change**2
        if self.yogi:
            variance.sub_(square * torch.sign(variance - square), alpha=1 - self.beta2)
        else:
            variance.lerp_(square, 1 - self.beta2)
        return self.lr * mean / (variance.sqrt() + self.epsilon)
