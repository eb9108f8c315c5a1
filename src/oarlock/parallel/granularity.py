"""Find out whether an optimizer, and the hooks on its step, can work on a share of the weights."""

import copy
import random
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from oarlock import torch_private
from oarlock.errors import BadInput

_TRIALS = 6


class Granularity(IntEnum):
    """What an optimizer's update of one value depends on."""

    ELEMENT = 0
    TENSOR = 1
    MODEL = 2


def has_modes(optimizer: Optimizer) -> bool:
    """Schedule-free optimizers do: `eval()` puts the weights to score and keep in place of those that are trained."""
    return all(callable(getattr(type(optimizer), name, None)) for name in ("train", "eval"))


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


def granularity(optimizer: Optimizer, group: dict[str, object]) -> Granularity:
    """Of one parameter group. Any optimizer but torch's element-wise ones is tried on small tensors."""
    kind = type(optimizer)
    if kind.__module__.startswith("torch.optim.") and kind.__name__ in _ELEMENT_WISE:
        return Granularity.ELEMENT
    generator = torch.Generator().manual_seed(0)
    # Each holds a weight and its gradients for three steps, large enough for any built-in clipping to act.
    first, second = (
        torch.randn(4, 6, 4, generator=generator, dtype=torch.float64) * size for size in (30, 200)
    )

    def same(ours: Tensor, theirs: Tensor) -> bool:
        return torch.allclose(ours, theirs, rtol=1e-12, atol=0)

    try:
        (alone,) = _stepped(optimizer, group, [first])
        if torch.equal(alone, first[0]) or not same(_stepped(optimizer, group, [first, second])[0], alone):
            return Granularity.MODEL
        is_element_wise = same(_stepped(optimizer, group, [first[:, :2, :3]])[0], alone[:2, :3]) and all(
            same(_stepped(optimizer, group, [first], trial)[0], alone) for trial in range(1, _TRIALS + 1)
        )
        return Granularity.ELEMENT if is_element_wise else Granularity.TENSOR
    except Exception:  # it is the user's code, on tensors that it has never seen
        return Granularity.MODEL


def _stepped(
    optimizer: Optimizer, group: dict[str, object], problems: Sequence[Tensor], trial: int = 0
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
    twin.param_groups = [
        {**group, "params": weights, "lr": 0.1, **({"fused": False} if "fused" in group else {})}
    ]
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
    """A user's hook on the step, where the optimizer has only a share. Trying it beforehand would have side effects."""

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
