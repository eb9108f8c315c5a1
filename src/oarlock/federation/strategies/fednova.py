"""FedNova: divide each silo's change by how far its steps could go, so that one with more steps counts no more."""

from collections.abc import Sequence

from oarlock.federation.strategies.fedopt import Averaging


class FedNova(Averaging):
    _rule, _measures_steps = "fednova", True

    def _parameter_shares(self, shares: Sequence[float], distances: Sequence[float]) -> list[float]:
        pairs = list(zip(shares, distances, strict=True))
        mean = sum(share * distance for share, distance in pairs)
        return [share * mean / distance if distance else 0.0 for share, distance in pairs]
