"""Copy batches to a GPU on a stream of their own.

The host runs ahead of the device, so such a copy overlaps the kernels of the micro-batch before.
"""

from typing import Any

import torch
from torch import Tensor

from oarlock.data.batch import map_tensors, to_device


class CopyStreams:
    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def to_device(self, data: Any, device: torch.device, dtype: torch.dtype) -> Any:
        if device.type != "cuda":
            return to_device(data, device, dtype)
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        copying, computing = self._streams[device], torch.cuda.current_stream(device)

        def copy(tensor: Tensor) -> Tensor:
            # One that is on a GPU already may still be being computed.
            if not (tensor.is_cpu and tensor.is_pinned()):
                return tensor
            with torch.cuda.stream(copying):
                moved = tensor.to(device, non_blocking=True)
            # Or its memory would go to the next copy while kernels still read it.
            moved.record_stream(computing)
            return moved

        data = map_tensors(copy, data)
        computing.wait_stream(copying)
        return to_device(data, device, dtype)
