"""Run stacked experts on rows that are sorted by expert: one grouped product for each of their two layers."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock import torch_private, transformers_private

_ALIGNMENT = 16


class Groups(NamedTuple):
    """The rows of each expert."""

    sizes: Sequence[int]
    ends: Tensor
    """[experts]: the running sum of `sizes`, on the device."""
    owners: Tensor
    """[rows]: each row's expert."""


def has_values(tensor: Tensor) -> bool:
    """False on the meta device, and for a fake tensor."""
    return tensor.untyped_storage().device.type != "meta"


def compute_dtype(experts: Any) -> torch.dtype:
    weight: Tensor = experts.down_proj
    device = weight.device.type
    is_cast = device != "meta" and torch.is_autocast_enabled(device) and weight.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else weight.dtype


def run_experts(experts: Any, adapted: Mapping[str, Tensor], rows: Tensor, groups: Groups) -> Tensor:
    """Run the experts on their rows, with `adapted` in place of some weights.

    Every weight takes part, so an expert without rows gets a gradient of zeros.
    """
    linear = partial(_linear, experts, adapted, groups)
    if not hasattr(experts, "is_transposed"):  # Llama 4's
        gate, up = linear("gate_up_proj", rows).chunk(2, 1)
        hidden = up * experts.act_fn(gate)
    elif getattr(experts, "has_gate", True):
        hidden = linear("gate_up_proj", rows)
        hidden = transformers_private.apply_gate(experts, hidden)
    else:
        hidden = experts.act_fn(linear("up_proj", rows))
    output = linear("down_proj", hidden.to(rows.dtype))
    return transformers_private.apply_post_norm(experts, output, groups.owners).to(rows.dtype)


def _linear(experts: Any, adapted: Mapping[str, Tensor], groups: Groups, name: str, rows: Tensor) -> Tensor:
    weight: Tensor = adapted.get(name, getattr(experts, name)).to(rows.dtype)
    is_transposed = getattr(experts, "is_transposed", True)
    if has_values(rows) and len(rows) and _suits_kernel(rows) and _suits_kernel(weight):
        output: Tensor = torch_private.grouped_mm(
            rows.contiguous(), weight if is_transposed else weight.mT, offs=groups.ends
        )
    elif has_values(rows):
        pairs = zip(rows.split(list(groups.sizes)), weight.unbind(), strict=True)
        output = torch.cat([mine @ (matrix if is_transposed else matrix.T) for mine, matrix in pairs])
    else:
        # It has the shapes, the operations and the memory of a grouped product.
        output = rows @ (weight[0] if is_transposed else weight[0].T)
    if getattr(experts, "has_bias", False):
        output = (output + getattr(experts, f"{name}_bias").index_select(0, groups.owners)).to(rows.dtype)
    return output


def _suits_kernel(tensor: Tensor) -> bool:
    """Return whether `grouped_mm` has a kernel for this tensor. Its GPU fallback would loop too, and also sync."""
    if tensor.is_cuda:
        has_kernel = tensor.dtype == torch.bfloat16 and _has_gpu_kernel(tensor.device)
    else:
        has_kernel = tensor.dtype != torch.float64
    lengths = (size * tensor.element_size() for size in tensor.shape[1:])
    return has_kernel and not any(each % _ALIGNMENT for each in (tensor.data_ptr(), *lengths))


@cache
def _has_gpu_kernel(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] in (9, 10)
