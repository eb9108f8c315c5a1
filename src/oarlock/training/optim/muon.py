"""`--optimizer muon`: torch's Muon, also for convolutions and stacks of experts, and what a run says about it."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from oarlock import torch_private
from oarlock.errors import listing
from oarlock.parallel.granularity import STACKED, is_muon


class Muon(torch.optim.Muon):
    """torch's takes only 2-D parameters. This one hands its arithmetic the matrices within any other.

    An update has the size of AdamW's, so one rate and one weight decay serve both.
    """

    def __init__(
        self,
        groups: Sequence[dict[str, Any]],
        lr: float,
        weight_decay: float,
        momentum: float,
        nesterov: bool,
    ) -> None:
        super().__init__(
            [{"params": []}], lr, weight_decay, momentum, nesterov, adjust_lr_fn="match_rms_adamw"
        )
        self.param_groups.clear()
        self.defaults[STACKED] = False
        for group in groups:
            self.add_param_group(group)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                if not (state := self.state[weight]):
                    state["momentum_buffer"] = weight.new_zeros(weight.shape)
                # Only a contiguous tensor can be viewed as matrices.
                dense = weight.contiguous()
                tensors = (dense, weight.grad, state["momentum_buffer"])
                matrices, gradients, momenta = (_matrices(each, group[STACKED]) for each in tensors)
                torch_private.muon_update(matrices, gradients, momenta, group)
                if dense is not weight:
                    weight.copy_(dense)
        return loss


def _matrices(tensor: Tensor, is_stack: bool) -> list[Tensor]:
    return list(tensor.reshape(-1, *tensor.shape[-2:])) if is_stack else [tensor.flatten(1)]


def describe(held: Mapping[str, Sequence[str]], shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """A line for each optimizer. `held` has the names of its parameters."""
    total, lines = sum(math.prod(shapes[name]) for names in held.values() for name in names), []
    for kind, names in held.items():
        matrices = [name for name in names if len(shapes[name]) > 1]
        words = list(dict.fromkeys(map(_shortened, matrices)))
        vectors = len(names) - len(matrices)
        parts = [listing(words, 10)] * bool(words) + [f"{vectors} vector{'s' * (vectors > 1)}"] * bool(
            vectors
        )
        share = sum(math.prod(shapes[name]) for name in names) / total
        lines.append(f"{kind} has {share:.1%} of the trained values: {'; '.join(parts)}")
    return lines


def _shortened(name: str) -> str:
    """What follows a block's number stands for that layer of all blocks."""
    layer = re.sub(r"(?<=[^\d.])(\.default)?\.weight$", "", name)
    return re.sub(r"^.*\d\.(?!(\d+\.)?weight$)", "*.", layer)


def stop_rounding(optimizers: Sequence[Optimizer]) -> bool:
    """For `verify`: let any Muon orthogonalise in its weights' dtype. Returns whether there is one.

    In bfloat16, gradients that differ in float32's last bit give updates that differ by about 0.4%.
    """
    found = list(filter(is_muon, optimizers))
    for optimizer in found:
        # A scheduler expects a method.
        optimizer.step = MethodType(_unrounded(optimizer.step), optimizer)  # type: ignore[method-assign]
    return bool(found)


def _unrounded(step: Any) -> Any:
    @functools.wraps(step)
    def run(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        dtypes = (each.dtype for group in optimizer.param_groups for each in group["params"])
        with _InPlaceOfBfloat16(functools.reduce(torch.promote_types, dtypes, torch.float32)):
            return step(*args, **kwargs)

    return run


class _InPlaceOfBfloat16(torch_private.TorchDispatchMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("dtype") == torch.bfloat16:
            kwargs = kwargs | {"dtype": self._dtype}
        return operation(*args, **kwargs)
