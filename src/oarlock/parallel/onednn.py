"""Multiply by frozen float32 weights with oneDNN, on AMD's processors, where torch's MKL is far slower."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import torch_private
from oarlock.parallel.wrapping import Forward, wrap_forward

# Below these, preparing the kernel costs more than it saves.
_LEAST_WEIGHTS, _LEAST_ROWS = 1 << 16, 64


@cache
def pays() -> bool:
    with suppress(OSError):
        is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
        return (
            is_amd
            and torch.backends.mkldnn.is_available()
            and torch.backends.cpu.get_cpu_capability() == "AVX512"
        )
    return False


def use_for_frozen_layers(model: Any) -> None:
    """Make large frozen linear layers use oneDNN, unless they are wrapped already, as a lazy head is."""
    for module in model.modules():
        is_plain = type(module) is nn.Linear and "forward" not in vars(module)
        if is_plain and module.weight.numel() >= _LEAST_WEIGHTS and not module.weight.requires_grad:
            wrap_forward(module, _with_onednn)


def _with_onednn(forward: Forward) -> Forward:
    def run(module: Any, input: Tensor) -> Any:
        weight, bias = module.weight, module.bias
        is_suited = _suits(input) and _suits(weight) and not weight.requires_grad
        if not is_suited or input.numel() < _LEAST_ROWS * input.shape[-1]:
            return forward(module, input)
        output = _Product.apply(input, weight)
        return output if bias is None else output + bias

    return run


def _suits(tensor: Tensor) -> bool:
    is_plain = (
        type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    )
    is_float32 = tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return (
        is_plain and is_float32 and tensor.is_cpu and tensor.ndim > 1 and not torch_private.is_transformed()
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        return torch_private.onednn_linear(input.contiguous(), weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (weight,) = context.saved_tensors
        return _Product.apply(gradient, weight.T) if _suits(gradient) else gradient @ weight, None
