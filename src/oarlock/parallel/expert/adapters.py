"""LoRA on the experts' own weights, as peft's `target_parameters` adds it.

The adapters stay whole, like dense weights. A rank folds in only the factors of its own experts, so the sum of the
ranks' gradients is the adapter's.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.errors import BadInput
from oarlock.parallel.wrapping import wrap_forward
from oarlock.shards import Span

ADAPTERS = "oarlock_adapters"
"""The keyword under which the active wrappers reach the experts."""
_INNER = ".base_layer"


def wrappers_of(model: nn.Module, path: str) -> list[nn.Module]:
    """Return peft's wrappers around the experts at `path`: one for each adapted weight."""
    wrappers = []
    while path.endswith(_INNER):
        wrappers.append(model.get_submodule(path := path.removesuffix(_INNER)))
        wrapper: Any = wrappers[-1]
        if not hasattr(wrapper, "get_delta_factors") or wrapper.merged or wrapper.get_param().ndim != 3:
            raise BadInput(
                f"ep cannot split the adapter on the experts of {path}; it takes an unmerged LoRA of their matrices, "
                "with a recent peft; adapt only other layers, as with --set lora_targets=q_proj,v_proj, or leave ep out"
            )
    return wrappers


def pass_on(wrapper: nn.Module) -> None:
    """Make a wrapper pass itself to the experts, in place of peft's `forward`, which folds in all experts' factors."""
    wrap_forward(wrapper, lambda _: _forward)


def _forward(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    if not wrapper.disable_adapters:
        kwargs[ADAPTERS] = (*kwargs.get(ADAPTERS, ()), wrapper)
    return wrapper.base_layer(*args, **kwargs)


def adapted_weights(experts: nn.Module, wrappers: Sequence[Any], mine: Span) -> dict[str, Tensor]:
    """This rank's weights that have adapters, with those folded in."""
    weights: dict[str, Tensor] = {}
    for wrapper in wrappers:
        name = wrapper.parameter_name
        for adapter in (each for each in wrapper.active_adapters if each in wrapper.lora_A):
            left, right, scale = wrapper.get_delta_factors(adapter)
            weight = weights.get(name, getattr(experts, name))
            with torch.autocast(weight.device.type, enabled=False):
                factors = (each[slice(*mine)].to(weight.dtype) for each in (left, right))
                weights[name] = torch.baddbmm(weight, *factors, alpha=scale)
    return weights
