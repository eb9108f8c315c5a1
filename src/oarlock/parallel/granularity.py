"""Find out whether an optimizer, and the hooks on its step, can work on a share of the weights."""

import copy
import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from oarlock import torch_private
from oarlock.errors import BadInput

_TRIALS, _LARGE = 6, 130
STACKED = "stacked"
"""The key of a parameter group whose tensors are stacks of matrices, each of which is updated by itself."""


class Granularity(IntEnum):
    """What an optimizer's update of one value depends on."""

    ELEMENT = 0
    TENSOR = 1
    MODEL = 2


def has_modes(optimizer: Optimizer) -> bool:
    """Return whether it has `train()` and `eval()`, with which schedule-free optimizers swap their weights."""
    return all(callable(getattr(type(optimizer), name, None)) for name in ("train", "eval"))


def is_muon(optimizer: Optimizer) -> bool:
    """Return whether the optimizer's class or a base has "muon" in its name, as torch's and timm's do."""
    return any("muon" in kind.__name__.lower() for kind in type(optimizer).__mro__)


def update_cost(optimizer: Optimizer, shape: Sequence[int]) -> float:
    """Return the relative cost of updating a tensor: Newton-Schulz's three products, or else its size."""
    size = math.prod(shape)
    if not is_muon(optimizer) or len(shape) < 2:
        return size
    short, long = sorted([shape[0], size // shape[0]])
    return short**2 * (2 * long + short)


_ELEMENT_WISE = frozenset(
    [
        "SGD",
        "Adam",
        "AdamW",
        "Adamax",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Adagrad",
        "Adadelta",
        "ASGD",
        "Rprop",
        "SparseAdam",
    ]
)


def granularity(optimizer: Optimizer, group: dict[str, Any]) -> Granularity:
    """Return a parameter group's granularity. Any optimizer but torch's element-wise ones is tried on test tensors."""
    kind = type(optimizer)
    if kind.__module__.startswith("torch.optim.") and kind.__name__ in _ELEMENT_WISE:
        return Granularity.ELEMENT
    # A constructor may note in the state how each parameter is to be updated.
    states = {repr(each): each for each in (_first_state(optimizer, each) for each in group["params"])}
    return max(_tried(optimizer, group, state) for state in states.values() or [{}])


def _first_state(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any]:
    """Return a parameter's state as a template, with `...` for values of its shape; empty if that is impossible."""
    state: dict[str, Any] = {}
    for key, value in optimizer.state.get(parameter, {}).items():
        if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
            state[key] = ...
        elif isinstance(value, Tensor) and not value.ndim:
            state[key] = torch.zeros((), dtype=value.dtype)
        elif isinstance(value, str | int | float | None):
            state[key] = value
        else:
            return {}
    return state


def _tried(optimizer: Optimizer, group: dict[str, Any], state: Mapping[str, Any]) -> Granularity:
    generator = torch.Generator().manual_seed(0)
    # Each holds a weight and its gradients for three steps, large enough for any built-in clipping to act.
    first, second = (
        torch.randn(4, 6, 4, generator=generator, dtype=torch.float64) * size for size in (30, 200)
    )

    def same(ours: Tensor, theirs: Tensor) -> bool:
        return torch.allclose(ours, theirs, rtol=1e-12, atol=0)

    stepped = partial(_stepped, optimizer, group, state)
    try:
        (alone,) = stepped([first])
        if torch.equal(alone, first[0]) or not same(stepped([first, second])[0], alone):
            return Granularity.MODEL
        is_element_wise = same(stepped([first[:, :2, :3]])[0], alone[:2, :3]) and all(
            same(stepped([first], trial)[0], alone) for trial in range(1, _TRIALS + 1)
        )
    except Exception:  # it is the user's code, on tensors that it has never seen
        return Granularity.MODEL
    if not is_element_wise:
        return Granularity.TENSOR
    # Some treat only large matrices as a whole, or only convolutions.
    for ndim in sorted({each.ndim for each in group["params"]} - {0}):
        shape = (_LARGE,) * min(ndim, 2) + (2,) * (ndim - 2)
        large = 30 * torch.randn(4, *shape, generator=generator, dtype=torch.float64)
        corner = (slice(2), slice(3), *[slice(None)] * ndim)[:ndim]
        try:
            is_element_wise &= same(stepped([large[:, *corner]])[0], stepped([large])[0][corner])
        except Exception:
            return Granularity.TENSOR
    return Granularity.ELEMENT if is_element_wise else Granularity.TENSOR


def _stepped(
    optimizer: Optimizer,
    group: dict[str, Any],
    state: Mapping[str, Any],
    problems: Sequence[Tensor],
    trial: int = 0,
) -> list[Tensor]:
    weights = [problem[0].clone().contiguous().requires_grad_() for problem in problems]
    twin = object.__new__(type(optimizer))
    # Shallow copies, so that counters and lists on the real optimizer stay as they are.
    vars(twin).update(
        {
            key: copy.copy(value) if isinstance(value, list | dict) else value
            for key, value in vars(optimizer).items()
        }
    )
    twin.state = defaultdict(dict)
    for weight in weights:
        twin.state[weight] = {
            key: torch.ones_like(weight) if value is ... else copy.deepcopy(value)
            for key, value in state.items()
        }
    values = {key: each.clone() if isinstance(each, Tensor) else each for key, each in group.items()}
    values |= {"params": weights, "lr": 0.1} | ({"fused": False} if "fused" in group else {})
    if "param_names" in group:
        values["param_names"] = [f"{place}.weight" for place in range(len(weights))]
    twin.param_groups = [values]
    for hooks in torch_private.own_step_hooks(twin):
        hooks.clear()
    if has_modes(optimizer):
        type(optimizer).train(twin)  # type: ignore[attr-defined]
    for step in (1, 2, 3):
        for weight, problem in zip(weights, problems, strict=True):
            weight.grad = problem[step].clone().contiguous()
        with _WrongReductions(3 * trial + step) if trial else nullcontext():
            type(optimizer).step(twin)
    return [weight.detach() for weight in weights]


def _floats(value: Any) -> list[Tensor]:
    leaves = torch_private.tree_flatten(value)[0]
    return [each for each in leaves if isinstance(each, Tensor) and each.is_floating_point()]


def _reduces(operation: Any, args: Any, result: Any) -> bool:
    if getattr(operation, "is_view", True) or operation.__name__.startswith("new_"):
        return False
    before, after = (max(map(Tensor.numel, _floats(each)), default=0) for each in (args, result))
    return 0 < after < before


class _WrongReductions(torch_private.TorchDispatchMode):
    """Scales each reduction's result at random. An update that depends on one only now and then will show it."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._random = random.Random(seed)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        if _reduces(operation, args, result):
            for each in _floats(result):
                each.mul_(self._random.choice([1e-8, 1, 1e8]))
        return result


class _HookWatch(torch_private.TorchDispatchMode):
    has_reduced = has_written = False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        written = torch_private.changed_in_place(operation, args, kwargs or {})
        self.has_written |= self.has_reduced and any(each.ndim for each in written)
        self.has_reduced |= _reduces(operation, args, result)
        return result


@dataclass(frozen=True)
class CheckedHook:
    """Wraps a user's step hook, to refuse one that reduces a shard. A trial run would have side effects."""

    hook: Callable[..., Any]
    layout: str

    def __call__(self, *args: Any) -> Any:
        try:
            with (watch := _HookWatch()):
                result = self.hook(*args)
        except RuntimeError as error:
            if not re.search("DTensor|Sharding propagation", str(error)):
                raise
            raise self._refusal() from error
        if watch.has_written:
            raise self._refusal()
        return result

    def _refusal(self) -> BadInput:
        return BadInput(
            f"the hook {getattr(self.hook, '__name__', self.hook)} on the optimizer's step changes tensors "
            f"by a norm or sum of them, and under {self.layout} the optimizer has only this rank's share; register it "
            "in optimizer() and use dp alone, or clip with --clip-norm or a hook on the parameter"
        )
