"""`--offload optimizer`: the optimizer's state stays, and its update runs, in the host's memory."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from oarlock.shards import Part


class HostCopies:
    """Copies in host memory of this rank's shards of the weights and their gradients."""

    def __init__(self, parts: Mapping[str, Part]) -> None:
        self._on_device = parts
        self.parts = {
            name: replace(
                part, tensor=torch.empty_like(part.tensor, device="cpu", pin_memory=part.tensor.is_cuda)
            )
            for name, part in parts.items()
        }
        self._gradients = {
            name: torch.empty_like(part.tensor, pin_memory=part.tensor.is_pinned())
            for name, part in self.parts.items()
        }

    @torch.no_grad()
    def before_update(self) -> None:
        """Copy the gradients to the host, and the weights too, since a load or a callback may have changed them."""
        for name, part in self._on_device.items():
            host = self.parts[name].tensor
            host.grad = None
            host.copy_(part.tensor, non_blocking=True)
            if part.tensor.grad is not None:
                host.grad = self._gradients[name].copy_(part.tensor.grad, non_blocking=True)
        if any(part.tensor.is_cuda for part in self._on_device.values()):
            torch.cuda.current_stream().synchronize()

    @torch.no_grad()
    def after_update(self) -> None:
        for name, part in self._on_device.items():
            part.tensor.copy_(self.parts[name].tensor, non_blocking=True)
