"""Base classes for code that was written against FedML's. Name yours with --trainer and --aggregator."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

# The readers of FedML's files are in this package, and must load without torch.
if TYPE_CHECKING:
    from torch import Tensor, nn

__all__ = ["ClientTrainer", "ServerAggregator"]

Weighted = Sequence[tuple[float, Mapping[str, "Tensor"]]]


class _Party(ABC):
    """What FedML's trainer and aggregator have in common."""

    def __init__(self, model: nn.Module, args: Any) -> None:
        self.model, self.args, self.id = model, args, 0

    def set_id(self, number: int) -> None:
        self.id = number

    def is_main_process(self) -> bool:
        import torch.distributed as dist

        return not dist.is_initialized() or dist.get_rank() == 0

    @abstractmethod
    def get_model_params(self) -> Mapping[str, Tensor]: ...

    @abstractmethod
    def set_model_params(self, model_parameters: Mapping[str, Tensor]) -> None: ...


class ClientTrainer(_Party):
    """In each round: update_dataset, set_model_params, on_before_local_training, train, on_after_local_training,
    get_model_params. Noise and secure aggregation apply outside it, so no override can switch them off."""

    local_train_dataset: Any = None
    local_test_dataset: Any = None
    local_sample_number = 0

    def update_dataset(
        self, local_train_dataset: Any, local_test_dataset: Any, local_sample_number: int
    ) -> None:
        self.local_train_dataset, self.local_test_dataset = local_train_dataset, local_test_dataset
        self.local_sample_number = local_sample_number

    @abstractmethod
    def train(self, train_data: Any, device: Any, args: Any) -> Any: ...

    def on_before_local_training(self, train_data: Any, device: Any, args: Any) -> None:
        return None

    def on_after_local_training(self, train_data: Any, device: Any, args: Any) -> None:
        return None

    def test(self, test_data: Any, device: Any, args: Any) -> Any:
        """Called as `test_on_clients` says. The task's own loss and metrics are reported either way."""
        return None


class ServerAggregator(_Party):
    """In each round: on_before_aggregation, aggregate, on_after_aggregation, set_model_params, get_model_params."""

    def on_before_aggregation(self, raw_client_model_or_grad_list: Weighted) -> tuple[Weighted, list[int]]:
        return raw_client_model_or_grad_list, list(range(len(raw_client_model_or_grad_list)))

    def aggregate(self, raw_client_model_or_grad_list: Weighted) -> Mapping[str, Tensor]:
        updates = raw_client_model_or_grad_list
        total = sum(count for count, _ in updates)
        return OrderedDict(
            (
                name,
                sum(
                    (state[name] * (count / total) for count, state in updates[1:]),
                    first * (updates[0][0] / total),
                ),
            )
            for name, first in updates[0][1].items()
        )

    def on_after_aggregation(self, aggregated_model_or_grad: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return aggregated_model_or_grad

    def assess_contribution(self) -> None:
        return None

    @abstractmethod
    def test(self, test_data: Any, device: Any, args: Any) -> Any: ...

    def test_all(self, train_data_local_dict: Any, test_data_local_dict: Any, device: Any, args: Any) -> bool:
        """Never called, since the coordinator does not have the silos' data."""
        return False
