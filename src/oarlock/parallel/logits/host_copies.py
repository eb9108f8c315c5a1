"""Read a batch's labels on the host without waiting for the device. They came from there."""

from typing import Any

from torch import Tensor

from oarlock import torch_private


class HostCopies:
    def __init__(self) -> None:
        self._pairs: list[tuple[Tensor, int, Tensor]] = []

    def remember(self, on_host: Any, on_device: Any) -> None:
        """Record a micro-batch before and after its copy to the device, in place of the previous one."""
        leaves = zip(*(torch_private.tree_flatten(each)[0] for each in (on_host, on_device)), strict=False)
        self._pairs = [
            (moved, torch_private.version(moved), original)
            for original, moved in leaves
            if isinstance(original, Tensor) and isinstance(moved, Tensor) and moved is not original
            if (original.dtype, original.shape, original.stride())
            == (moved.dtype, moved.shape, moved.stride())
        ]

    def of(self, tensor: Tensor) -> Tensor:
        """Return a tensor's values on the host. Only an unchanged batch tensor, or a view of one, needs no sync."""
        base = torch_private.base_of(tensor)
        for moved, version, original in self._pairs:
            if moved is base and version == torch_private.version(tensor) and tensor.dtype == moved.dtype:
                offset = original.storage_offset() + tensor.storage_offset()
                return original.as_strided(tensor.shape, tensor.stride(), offset).cpu()
        return tensor.cpu()
