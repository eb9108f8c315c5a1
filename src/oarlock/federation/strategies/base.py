"""What an algorithm is: a step on the weighted mean of the silos' changes, and a rule for their local steps."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from oarlock.errors import BadInput
from oarlock.federation.protocol import LocalRule

if TYPE_CHECKING:
    from oarlock.federation.strategies.local import LocalModel, LocalRound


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
    """The names of the state tensors to keep for each parameter. They start as zeros, and survive a restart."""
    element_wise: ClassVar[bool] = False
    """If true, parameters come as flat blocks, which bounds the memory."""
    _rule: ClassVar[LocalRule] = "plain"
    """The name under which the plan asks silos for a built-in silo side."""
    _keeps_optimizer: ClassVar[bool] = False
    """The default of `--keep-optimizer`."""
    _measures_steps: ClassVar[bool] = False
    """Whether it relies on how far the steps of a fresh SGD go, which silos report and nothing bounds."""

    def combine(self, name: str, changes: Iterable[Change]) -> Tensor:
        """Combine the silos' changes into one. They are read one at a time, in the order of the silos' names."""
        return weighted_sum(changes)

    def step(self, name: str, change: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Return what to add to the parameter. Change the tensors in `state` in place, or assign new ones."""
        return change

    def _parameter_shares(self, shares: Sequence[float], distances: Sequence[float]) -> list[float]:
        return list(shares)

    def _check_optimizer(self, kind: str) -> None:
        if self._measures_steps and kind.lower() != "sgd":
            raise BadInput(
                f"{self._rule} needs SGD, and the optimizer is {kind}; use --optimizer sgd, or another --algorithm"
            )


class Strategy(Aggregator):
    """An `Aggregator` that also changes the silos' local training, through its `local_` methods.

    Those get this rank's shard of each parameter, so they must work element-wise. `change` is the
    silo's weight minus the global model's. `state` has a tensor for each of `local_state_names`.
    """

    local_state_names: ClassVar[tuple[str, ...]] = ()
    """The tensors that a silo keeps for each parameter from round to round. They start as zeros, and are never sent."""

    def local_gradient(self, name: str, gradient: Tensor, change: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Return the gradient for the optimizer. Runs before each local step, after clipping."""
        return gradient

    def local_update(self, name: str, change: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Return the change to send. Runs after the round's last step."""
        return change

    def _local_round(self, model: "LocalModel") -> "LocalRound":
        from oarlock.federation.strategies.local import LocalRound

        return LocalRound(self, model)


def overrides(aggregator: Aggregator, method: str) -> bool:
    return getattr(type(aggregator), method, None) not in (None, getattr(Strategy, method))


def has_users_silo_side(aggregator: Aggregator) -> bool:
    """Whether silos need the user's code for it. A built-in silo side is named by its `_rule`."""
    has_half = overrides(aggregator, "local_gradient") or overrides(aggregator, "local_update")
    return isinstance(aggregator, Strategy) and aggregator._rule == "plain" and has_half


def weighted_sum(changes: Iterable[Change]) -> Tensor:
    first = next(rest := iter(changes))
    total = first.tensor * first.share
    for change in rest:
        total.add_(change.tensor, alpha=change.share)
    return total
