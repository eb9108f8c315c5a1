"""QLoRA: hold the frozen linear layers in bitsandbytes' 4-bit NormalFloat."""

from typing import Any

import torch
from bitsandbytes import functional as nf4
from bitsandbytes import matmul_4bit
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_BLOCK = 64


class Linear4bit(nn.Module):
    """A frozen linear layer in NF4. It is quantised as it loads, so no rank holds the whole base unquantised."""

    packed: Tensor
    scales: Tensor

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        super().__init__()
        self.weight_shape, self._is_transposed = layer.weight.shape, isinstance(layer, Conv1D)
        self.out_features, self.in_features = (
            reversed(self.weight_shape) if self._is_transposed else self.weight_shape
        )
        self.bias, size = layer.bias, layer.weight.numel()
        self.register_buffer("packed", torch.zeros((size + 1) // 2, 1, dtype=torch.uint8), persistent=False)
        # As bits, since a run's precision changes the dtype of floating-point buffers.
        self.register_buffer("scales", torch.zeros(-(-size // _BLOCK), dtype=torch.int32), persistent=False)
        if not layer.weight.is_meta:
            self.quantize_weight(layer.weight.detach())

    def quantize_weight(self, weight: Tensor) -> None:
        if not self.packed.numel():
            return  # another stage of the pipeline has this layer
        weight = (weight.T if self._is_transposed else weight).to(self.packed.device, torch.float32)
        packed, state = nf4.quantize_4bit(weight.contiguous(), blocksize=_BLOCK, quant_type="nf4")
        self.packed.copy_(packed)
        self.scales.copy_(state.absmax.view(torch.int32))

    def _state(self, dtype: torch.dtype) -> Any:
        shape = torch.Size([self.out_features, self.in_features])
        return nf4.QuantState(
            self.scales.view(torch.float32), shape, blocksize=_BLOCK, quant_type="nf4", dtype=dtype
        )

    @property
    def weight(self) -> Tensor:
        """The dequantised weight, for code that reads it without calling the layer."""
        weight: Tensor = nf4.dequantize_4bit(self.packed, self._state(torch.float32))
        return weight.T if self._is_transposed else weight

    def forward(self, inputs: Tensor) -> Tensor:
        device = inputs.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
        bias = None if self.bias is None else self.bias.to(dtype)
        output: Tensor = matmul_4bit(inputs.to(dtype), self.packed.t(), self._state(dtype), bias=bias)
        return output.double() if inputs.dtype == torch.float64 else output


def quantize(model: Any) -> None:
    """Replace the frozen linear layers, as transformers would: all but the head."""
    head = set(model.get_output_embeddings().modules())
    for name, layer in list(model.named_modules()):
        if type(layer) in (nn.Linear, Conv1D) and layer not in head and not layer.weight.requires_grad:
            model.set_submodule(name, Linear4bit(layer))
