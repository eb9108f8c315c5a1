"""The coordinator's half of the federated algorithms: how the silos' changes are combined and applied.

An algorithm is a server optimizer on the weighted mean of the changes, plus a rule for the silos' steps (local.py).
The Byzantine-robust rules at the end replace that mean. Under them all silos weigh the same, since a faulty one can
claim any weight.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from oarlock.config.resolve import flag
from oarlock.errors import BadInput, suggest
from oarlock.federation.protocol import LocalRule


@dataclass(frozen=True)
class Change:
    """One silo's change to one parameter in a round."""

    silo: str
    share: float
    """The silo's weight. The shares of a round add up to 1."""
    tensor: Tensor
    """The silo's value minus the global model's, in float64."""


class Aggregator:
    """Subclass this for an aggregation rule of your own. It sees parameters only; buffers take the weighted mean."""

    state_names: ClassVar[tuple[str, ...]] = ()
    """The names of the state tensors to keep for each parameter. They start as zeros, and outlast a restart."""
    element_wise: ClassVar[bool] = False
    """If true, parameters come as flat blocks, which bounds the memory."""

    def combine(self, name: str, changes: Iterable[Change]) -> Tensor:
        """Combine the silos' changes into one. They are read one at a time, in the order of the silos' names."""
        return weighted_sum(changes)

    def step(self, name: str, change: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Return what to add to the parameter. Change the tensors in `state` in place, or assign new ones."""
        return change


def weighted_sum(changes: Iterable[Change]) -> Tensor:
    first = next(rest := iter(changes))
    total = first.tensor * first.share
    for change in rest:
        total.add_(change.tensor, alpha=change.share)
    return total


@dataclass(frozen=True)
class Averaging(Aggregator):
    """FedAvg: apply the mean change, times the server's learning rate."""

    element_wise = True
    lr: float

    def step(self, name: str, change: Tensor, state: dict[str, Tensor]) -> Tensor:
        return change.mul_(self.lr)


@dataclass(frozen=True)
class Momentum(Aggregator):
    """FedAvgM, and with Nesterov momentum DiLoCo's outer optimizer."""

    state_names, element_wise = ("momentum",), True
    lr: float
    momentum: float
    nesterov: bool = False

    def step(self, name: str, change: Tensor, state: dict[str, Tensor]) -> Tensor:
        velocity = state["momentum"].mul_(self.momentum).add_(change)
        return self.lr * (change + self.momentum * velocity if self.nesterov else velocity)


@dataclass(frozen=True)
class Adaptive(Aggregator):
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


@dataclass(frozen=True)
class Algorithm:
    """Both halves of an algorithm.

    `keeps_optimizer` is whether silos keep their optimizer's state between rounds by default.
    """

    aggregator: Aggregator
    local_rule: LocalRule = "plain"
    prox_mu: float = 0.0
    keeps_optimizer: bool = False


_PLAIN = {"server_lr": 1.0}
_ADAPTIVE = {"server_lr": 0.01, "server_momentum": 0.9, "server_beta2": 0.99, "server_epsilon": 1e-3}
_BUILT_IN: dict[str, tuple[dict[str, float], Callable[..., Algorithm]]] = {
    "fedavg": (_PLAIN, lambda lr: Algorithm(Averaging(lr))),
    "fedprox": (_PLAIN | {"prox_mu": 0.01}, lambda lr, mu: Algorithm(Averaging(lr), "fedprox", mu)),
    "fedavgm": (_PLAIN | {"server_momentum": 0.9}, lambda lr, momentum: Algorithm(Momentum(lr, momentum))),
    "fedadam": (_ADAPTIVE, lambda *values: Algorithm(Adaptive(*values))),
    "fedyogi": (
        _ADAPTIVE,
        lambda lr, first, second, epsilon: Algorithm(Adaptive(lr, first, second, epsilon, True)),
    ),
    "scaffold": (_PLAIN, lambda lr: Algorithm(Averaging(lr), "scaffold")),
    "fednova": (_PLAIN, lambda lr: Algorithm(Averaging(lr), "fednova")),
    "diloco": (
        {"server_lr": 0.7, "server_momentum": 0.9},
        lambda lr, momentum: Algorithm(Momentum(lr, momentum, nesterov=True), keeps_optimizer=True),
    ),
}
_OPTIONS = {*_ADAPTIVE, "prox_mu"}


def choose(name: str, explicit: Mapping[str, Any], own: Aggregator | None) -> Algorithm:
    """Build the named algorithm, or one around the user's aggregator. Refuse options that it does not take."""
    if own is None and name not in _BUILT_IN:
        raise BadInput(
            f"--algorithm {name} is neither built in nor file.py:Class{suggest(name.lower(), _BUILT_IN)}"
        )
    defaults, make = ({}, lambda: Algorithm(own)) if own else _BUILT_IN[name]
    if unfit := _OPTIONS & explicit.keys() - defaults.keys():
        option = min(unfit)
        users = ", ".join(each for each, (options, _) in _BUILT_IN.items() if option in options)
        raise BadInput(f"{flag(option)} applies to {users}, not to {name}; leave it out")
    return make(*(explicit.get(option, default) for option, default in defaults.items()))


def least_robust_silos(rule: str, faulty: int) -> int:
    """The fewest updates with which a robust rule withstands `faulty` silos."""
    return 2 * faulty + (3 if rule == "krum" else 1)


def trimmed_mean(rule: str, values: Sequence[Tensor], faulty: int) -> Tensor:
    """The coordinate-wise mean without the `faulty` highest and lowest values.

    The "median" rule trims all but the middle.
    """
    cut = (len(values) - 1) // 2 if rule == "median" else faulty
    return torch.stack(list(values), -1).sort(-1).values[..., cut : len(values) - cut].mean(-1)


def krum(blocks: Iterable[Tensor], silos: int, faulty: int) -> int:
    """The index of the silo nearest to its neighbours (Blanchard et al., 2017). Each block has a row for each silo."""
    distances = torch.zeros(silos, silos, dtype=torch.float64)
    for block in blocks:
        products = block @ block.T
        distances += products.diag()[:, None] + products.diag() - 2 * products
    nearest = distances.fill_diagonal_(torch.inf).sort(1).values[:, : silos - faulty - 2]
    return int(nearest.sum(1).argmin())
