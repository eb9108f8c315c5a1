"""Fit an optimizer to a layout: find how finely its work can be divided, and point it at a rank's share."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import IntEnum

import torch
from torch import Tensor
from torch.optim import Optimizer

from oarlock.config.layout import Layout
from oarlock.errors import BadInput
from oarlock.parallel.fsdp import local
from oarlock.shards import Span


class Reach(IntEnum):
    """What the update of one value depends on."""

    ELEMENT = 0
    TENSOR = 1
    MODEL = 2


def repoint(optimizer: Optimizer, shares: Mapping[Tensor, tuple[Tensor, Span | None]]) -> None:
    """Put in each parameter's place its share, which is some rows of it or all. Those without one leave."""
    states = dict(optimizer.state)
    optimizer.state.clear()
    for group in optimizer.param_groups:
        kept = [place for place, parameter in enumerate(group["params"]) if parameter in shares]
        for key in {"params", "param_names"} & group.keys():
            group[key] = [group[key][place] for place in kept]
        group["params"] = [shares[parameter][0] for parameter in group["params"]]
    # Some optimizers, such as Adagrad, make their state at once.
    for parameter, (share, rows) in shares.items():
        for key, value in states.get(parameter, {}).items():
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                value = (local(value)[slice(*rows)] if rows else local(value)).to(share.device, copy=True)
            optimizer.state[share][key] = value


def checked_reach(optimizer: Optimizer, allowed: Reach, layout: Layout) -> Reach:
    reach = allowed if allowed is Reach.MODEL else _reach_of(optimizer)
    if reach > allowed:
        needs, usable = (
            ("whole tensors", "zero=1 or pp") if reach is Reach.TENSOR else ("all tensors", "dp alone")
        )
        raise BadInput(
            f"{type(optimizer).__name__} is not element-wise: it needs {needs} at once, so under {layout} it "
            f"would train another model; use a layout with {usable}, or an optimizer such as AdamW"
        )
    return reach


def _reach_of(optimizer: Optimizer) -> Reach:
    """Any but torch's own is tried on small tensors."""
    kind = type(optimizer)
    if kind.__module__.startswith("torch.optim.") and kind.__name__ in _ELEMENT_WISE:
        return Reach.ELEMENT
    return max(_reach(optimizer, group) for group in optimizer.param_groups)


_ELEMENT_WISE = frozenset(
    ["SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta", "ASGD", "Rprop"]
)


def _reach(optimizer: Optimizer, group: dict[str, object]) -> Reach:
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
            return Reach.MODEL
        return (
            Reach.ELEMENT
            if same(_stepped(optimizer, group, [first[:, :2, :3]])[0], alone[:2, :3])
            else Reach.TENSOR
        )
    except Exception:  # it is the user's code, on tensors that it has never seen
        return Reach.MODEL


def _stepped(optimizer: Optimizer, group: dict[str, object], problems: Sequence[Tensor]) -> list[Tensor]:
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
    for step in (1, 2, 3):
        for weight, problem in zip(weights, problems, strict=True):
            weight.grad = problem[step].clone().contiguous()
        type(optimizer).step(twin)
    return [weight.detach() for weight in weights]
