"""Call the task's loss, and turn a scalar into a `Mean` where `Counts` can tell what it is a mean over."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from oarlock.task import Mean
from oarlock.training.counts import Counts


class Weighting:
    """Runs the task's loss under `Counts`, and its forward pass too if the model computes the loss."""

    def __init__(
        self, loss: Callable[[Any, Any], Any], prepare: Callable[[Any], Callable[..., Any]], is_off: bool
    ) -> None:
        """`prepare` wraps a loss as the layout needs, and may compile it. With `is_off`, counts are never used."""
        self._task_loss, self._is_off = loss, is_off
        self._plain, self._counted = prepare(loss), prepare(self._loss_with_counts)
        self._seen: set[bool] = set()
        self._is_scalar, self._uses_host = True, False
        self._was_counted: bool | None = None
        """Of the last loss that was not zero."""
        self.has_other_terms = self.has_balancing_loss = False
        self.in_model = False
        self.is_unknown = False
        """The loss was computed from a mean over masked tokens, in a way that hides its count."""

    def _loss_with_counts(self, output: Any, batch: Any) -> Any:
        counts = Counts(is_traced=True)  # `as` would give None after a graph break
        with counts:
            value = self._task_loss(output, batch)
        return self._weighed(counts, value, may_wait=False)

    def _weighed(self, counts: Counts, value: Any, may_wait: bool) -> Any:
        loss = value if self._is_off else counts.weighed(value)
        if isinstance(value, Mean) or torch.compiler.is_compiling():
            return loss
        if not (is_counted := isinstance(loss, Mean)):
            may_be_empty = counts.saw_empty_mask if self._was_counted is None else self._was_counted
            if may_be_empty and not self._is_off and _is_zero(value):
                return Mean(value, 0)  # as from `if not mask.any(): return 0 * output.sum()`
            self.is_unknown = self.is_unknown or counts.saw_mask(may_wait)
        self.is_unknown |= self._was_counted not in (None, is_counted)
        self._was_counted = is_counted
        return loss

    def for_forward(self) -> Counts | None:
        """What the next forward pass must run under, if anything."""
        return Counts() if self.in_model or torch.is_grad_enabled() not in self._seen else None

    def loss(self, output: Any, batch: Any, counts: Counts | None) -> Any:
        """`counts` is from `for_forward`."""
        if counts is None and not self._is_scalar:
            return self._plain(output, batch)
        if counts is None:
            # Compiled code hides what the host reads, and its graph would break there anyway.
            with torch.compiler.set_stance("force_eager") if self._uses_host else nullcontext():
                return self._counted(output, batch)
        is_training, in_model = torch.is_grad_enabled(), bool(counts.means)
        is_first = is_training not in self._seen
        if hasattr(output, "to_tuple"):  # a Hugging Face model's
            counts.accept_other_terms()
            self.has_balancing_loss |= isinstance(getattr(output, "aux_loss", None), Tensor)
        counts.uses_host = False
        with counts, torch.compiler.set_stance("force_eager"):
            value = self._plain(output, batch)
        self._uses_host |= counts.uses_host
        loss = self._weighed(counts, value, may_wait=is_first)
        # A constant says that this micro-batch has nothing to learn from, and so nothing about the others.
        if is_first and (
            isinstance(value, Mean) or getattr(value, "requires_grad", False) or not is_training
        ):
            self._seen.add(is_training)
            self._is_scalar = not isinstance(value, Mean)
        self.in_model |= in_model and loss is not value
        self.has_other_terms |= counts.has_other_terms and loss is not value
        return loss


def _is_zero(value: Any) -> bool:
    is_number = isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
    return is_number and bool(value == 0)
