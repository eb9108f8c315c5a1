"""Make a model's head return lazy logits while the task's forward pass, loss and metrics run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from oarlock import seeds, torch_private
from oarlock.comm.group import Group
from oarlock.errors import BadInput, suggest
from oarlock.parallel.logits import rules
from oarlock.parallel.logits.call import HeadCall, Shared
from oarlock.parallel.logits.lazy import Logits
from oarlock.parallel.spec import is_within
from oarlock.parallel.wrapping import Forward, Replacing, wrap_forward

_CHECKED_TOKENS = 4


def find_head(model: nn.Module, wanted: object, blocks: Sequence[str]) -> str:
    """The head's name. `wanted` is the task's `logits_on_demand`: a name, or True to find it."""
    names: dict[Any, str] = {module: name for name, module in model.named_modules()}
    if isinstance(wanted, str):
        if wanted not in names.values():
            hint = suggest(wanted, filter(None, names.values()))
            raise BadInput(f"logits_on_demand names {wanted}, but the model has no such module{hint}")
        return wanted
    if wanted is not True:
        raise BadInput(
            f"logits_on_demand should be True, False or the name of the model's head, not {wanted!r}"
        )
    declared = (
        each.get_output_embeddings() for each in names if hasattr(type(each), "get_output_embeddings")
    )
    outside = (each for each in reversed(names) if not any(is_within(names[each], block) for block in blocks))
    linear = sorted(
        (each for each in outside if isinstance(each, nn.Linear)), key=lambda each: -each.out_features
    )
    if (head := next((each for each in (*declared, *linear) if each in names), None)) is None:
        raise BadInput(
            "logits_on_demand finds no nn.Linear outside the model's blocks; make the head one, or leave that out"
        )
    return names[head]


class Head:
    def __init__(self, model: nn.Module, shared: Shared, group: Group) -> None:
        """`group` is the ranks that split the head, and so must all treat it alike."""
        self.name, self.shared, self._group = shared.head, shared, group
        self._calls: list[HeadCall] | None = None
        self._autograd: Any = None
        self._agrees: bool | None = None
        self.is_checking = False
        wrap_forward(model.get_submodule(self.name), self._wrap)

    @contextmanager
    def on_demand(self, first: bool = True) -> Iterator[None]:
        self.shared.is_first_pass = first
        self._calls, self._autograd = [], _autograd_state()
        try:
            yield
        finally:
            calls, self._calls = self._calls, None
            for call in calls:
                call.end()

    def warn_if_unused(self) -> None:
        """Say so if the head was never deferred. Call it after a micro-batch has been through the whole model."""
        if self._agrees is None:
            self.shared.say(
                f"logits on demand are off: the model does not call {self.name}, or calls it compiled or recomputed"
            )

    def _may_defer(self) -> bool:
        """Return whether logits may be lazy here.

        They may under a plain `no_grad`, as around a reference model's pass.
        """
        now = _autograd_state()
        is_alike = self._autograd == now or (
            self._autograd == (True, now[1]) and not torch_private.in_function()
        )
        return self._calls is not None and is_alike

    def _wrap(self, forward: Forward) -> Forward:
        def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            # What is compiled or recomputed must do the same each time, also outside `on_demand`.
            if torch.compiler.is_compiling() or not self._may_defer():
                return forward(module, *args, **kwargs)
            if self._agrees is None:
                self._check(lambda *few: forward(module, *few, **kwargs), *args)
            if not self._agrees:
                return forward(module, *args, **kwargs)
            with Replacing(functional.linear, self._logits):
                return forward(module, *args, **kwargs)

        return run

    def _logits(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        # A subclass, such as a quantised weight, may know no other product than this one.
        is_plain = {type(input), type(weight)} <= {Tensor, nn.Parameter}
        if not is_plain or self._calls is None or not self._may_defer():
            return functional.linear(input, weight, bias)
        if not torch.is_grad_enabled():
            # The chunks may be computed after the task has left `no_grad`.
            input, weight, bias = input.detach(), weight.detach(), bias if bias is None else bias.detach()
        # A product of no tokens checks the shapes, and tells what autocast and autograd make of it.
        none = functional.linear(input.new_empty(0, input.shape[-1]), weight.detach()[:0])
        needs_gradient = any(each is not None and each.requires_grad for each in (input, weight, bias))
        shared = replace(self.shared, say=lambda _: None) if self.is_checking else self.shared
        shared.flops += 2 * input.numel() * len(weight) * (1 + input.requires_grad + weight.requires_grad)
        self._calls.append(call := HeadCall(input, weight, bias, none.dtype, shared))
        return Logits.of(call, none.dtype, needs_gradient and torch.is_grad_enabled(), rules.apply)

    def _check(self, forward: Callable[..., Any], hidden: Any = None, *others: Any) -> None:
        """On the first micro-batch: a chunk of a few tokens must have the logits that the head itself gives them."""
        agrees = isinstance(hidden, Tensor) and hidden.ndim > 1 and not others
        if agrees:
            few = hidden.detach()[(slice(1),) * (hidden.ndim - 2) + (slice(_CHECKED_TOKENS),)]
            autograd, self.is_checking = self._autograd, True
            with torch.no_grad(), seeds.generators_preserved(hidden.device):
                own, self._autograd = forward(few), _autograd_state()
                with Replacing(functional.linear, self._logits):
                    lazy = forward(few)
                agrees = isinstance(lazy, Logits) and lazy.whole is None and _close(lazy, own)
            self._autograd, self.is_checking = autograd, False
        for group in (self._group, self.shared.context):
            agrees = all(group.announce(agrees)())
        self._agrees = agrees
        if not self._agrees:
            self.shared.say(
                f"logits on demand are off: {self.name} is not one linear layer, so its logits are whole"
            )


def _close(lazy: Logits, own: Tensor) -> bool:
    ours = lazy.call.map(lazy.selection, lambda chunk: chunk).view(own.shape).to(own.dtype)
    tolerance = (
        4 * torch.finfo(ours.dtype).eps ** 0.5 * float(own.abs().nan_to_num(0, 0).sum() / max(1, own.numel()))
    )
    return torch.allclose(ours, own, atol=tolerance, equal_nan=True)


def _autograd_state() -> tuple[bool, Any]:
    """Return a value that changes inside `checkpoint`, and inside an autograd.Function."""
    return torch.is_grad_enabled(), torch_private.saved_tensors_hooks()
