"""DDP for a model that leaves its device and comes back, as it does in FedML's `get_model_params`."""

from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.distributed import ProcessGroup


def _accumulator(model: nn.Module) -> Node | None:
    return next((get_gradient_edge(each).node for each in model.parameters() if each.requires_grad), None)


class MovableDDP(nn.parallel.DistributedDataParallel):
    def __init__(self, module: nn.Module, group: ProcessGroup) -> None:
        super().__init__(module, process_group=group)
        self._hooked = _accumulator(module)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        # A move replaces the gradient accumulators that DDP has hooked, and the ranks would silently train apart.
        if torch.is_grad_enabled() and _accumulator(self.module) is not self._hooked:
            MovableDDP.__init__(self, self.module, self.process_group)
            self.training = self.module.training
        return super().forward(*inputs, **named)
