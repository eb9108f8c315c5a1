"""FedProx: FedAvg whose silos are pulled towards the global model."""

from dataclasses import dataclass

from torch import Tensor

from oarlock.federation.strategies.fedopt import Averaging


@dataclass(frozen=True)
class FedProx(Averaging):
    _rule = "fedprox"
    mu: float

    def local_gradient(self, name: str, gradient: Tensor, change: Tensor, state: dict[str, Tensor]) -> Tensor:
        return gradient.add_(change, alpha=self.mu)
