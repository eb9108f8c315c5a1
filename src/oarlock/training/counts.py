"""Find what a scalar loss is a mean over, so that micro-batches with more tokens weigh more, as in the whole batch.

The count is that of a cross-entropy's labels, of the elements that a mask has selected, or the sum of a mask that
divides a total. It is followed through scaling and casts to the scalar that the task returns.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oarlock.task import Mean

_OF_LABELS = ("cross_entropy", "nll_loss")
_KEEPS = ("float", "double", "to", "type", "type_as", "mean", "sum", "squeeze", "view", "reshape")
_DIVIDES = ("div", "truediv", "itruediv", "true_divide")
_SCALES = ("mul", "rmul", "imul", "neg", *_DIVIDES)
_ADDS = ("add", "radd", "iadd", "sub", "isub")
_GUARDS = ("clamp", "clamp_min", "clip", *_ADDS)


@torch.compiler.assume_constant_result
def _name_of(function: Any) -> str:
    return getattr(function, "__name__", "").strip("_")


class _Scalar(NamedTuple):
    tensor: Tensor
    kind: Literal["sum", "guarded sum", "mean", "mean and more", "other"]
    """A guarded sum is kept from 0, so that it can divide."""
    counted: Any = None
    total: Tensor | None = None
    """Of a mean, where the task has computed it. It stays finite when the count is 0."""


class Counts(TorchFunctionMode):
    """Watches one micro-batch."""

    def __init__(self, is_traced: bool = False) -> None:
        """`is_traced` says that it is itself inside what may be compiled. Otherwise it leaves compiled code alone."""
        super().__init__()
        self._is_traced = is_traced
        self._scalars: list[_Scalar] = []
        self._sums_read: list[float] = []
        self._selections: list[int] = []
        self.means: list[tuple[Any, int | None]] = []
        """The count of each, and what that would be without a mask, if known."""

    def _find(self, value: Any) -> _Scalar | None:
        for each in reversed(self._scalars):
            if each.tensor is value:
                return each
        return None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name_of(function)
        if self._is_traced or not torch.compiler.is_compiling():
            return self._call(function, name, args, kwargs or {})
        if name in _OF_LABELS:
            return torch.compiler.disable(self._call)(function, name, args, kwargs or {})
        return function(*args, **kwargs or {})

    def _call(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if name == "item":
            if (read := self._find(args[0])) and read.kind.endswith("sum") and not args[0].requires_grad:
                self._sums_read.append(result)
        elif not (args and isinstance(result, Tensor)) or name == "get":
            pass
        elif result.ndim == 0:
            self._scalars.append(self._follow(name, args, kwargs, result) or _Scalar(result, "other"))
        elif name in ("getitem", "masked_select") and len(args) > 1:
            index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
            if isinstance(index, Tensor) and index.dtype == torch.bool:
                self._selections.append(result.shape[0])
        return result

    def _follow(self, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> _Scalar | None:
        other = args[1] if len(args) > 1 else None
        first, second, is_number = self._find(args[0]), self._find(other), not isinstance(other, Tensor)
        means = [each for each in (first, second) if each is not None and each.counted is not None]
        if name in _ADDS and len(means) == 1:
            return _Scalar(result, means[0].kind if is_number else "mean and more", means[0].counted)
        if first is None:
            return self._reduced(name, args, kwargs, result)
        if name in _KEEPS:
            return _Scalar(result, first.kind, first.counted, first.total)
        is_count = second is not None and second.kind.endswith("sum") and not second.tensor.requires_grad
        if (
            first.kind == "sum"
            and name in _DIVIDES
            and (is_count or (is_number and other in self._sums_read))
        ):
            self.means.append((other, None))
            return _Scalar(result, "mean", other, None if result is args[0] else args[0])
        if name in _SCALES and is_number:
            if first.total is None:
                return _Scalar(result, first.kind, first.counted)
            factor = -1 if other is None else 1 / other if name in _DIVIDES else other
            return _Scalar(result, first.kind, first.counted, first.total * factor)
        is_guarded = first.kind.endswith("sum") and name in _GUARDS and is_number
        return _Scalar(result, "guarded sum") if is_guarded else None

    def _reduced(self, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> _Scalar | None:
        is_loss = name.endswith("_loss") or "cross_entropy" in name
        is_deprecated = kwargs.get("size_average") is not None or kwargs.get("reduce") is not None
        if not (isinstance(args[0], Tensor) and args[0].ndim) or is_deprecated:
            return None
        reduction = kwargs.get("reduction", "mean") if is_loss else "sum" if name == "count_nonzero" else name
        if reduction != "mean":
            return _Scalar(result, "sum") if reduction == "sum" else None
        is_selected = args[0].shape[0] in self._selections
        if name in _OF_LABELS and len(args) == 2 and not (labels := args[1]).is_floating_point():
            is_counted, weights = labels != kwargs.get("ignore_index", -100), kwargs.get("weight")
            count = (is_counted if weights is None else weights[labels * is_counted] * is_counted).sum()
            # A number spares the step some operations, and on a CPU reading it costs nothing.
            count = count.item() if count.is_cpu and not torch.compiler.is_compiling() else count
            self.means.append((count, None if is_selected else labels.numel()))
        elif is_selected:
            self.means.append((count := args[0].numel(), None))
        else:
            return None
        return _Scalar(result, "mean", count)

    def accept_other_terms(self) -> None:
        """Those so far, such as a mixture's balancing loss, which is itself a mean over the tokens."""
        self._scalars = [
            each._replace(kind="mean") if each.counted is not None else each for each in self._scalars
        ]

    def weighed(self, value: Any) -> Any:
        """The loss as a `Mean` if its count is known, and otherwise as it is."""
        if (found := self._find(value)) is None or found.kind != "mean":
            return value
        if found.total is not None:
            return Mean(found.total, found.counted)
        # In half precision the total could overflow, and the mean of nothing is NaN.
        total = (value.float() if value.element_size() < 4 else value) * found.counted
        if isinstance(found.counted, Tensor):
            return Mean(torch.where(found.counted > 0, total, 0), found.counted)
        return Mean(total if found.counted else total.nan_to_num(0), found.counted)

    def saw_mask(self, may_wait: bool) -> bool:
        readable = (each for each in self.means if may_wait or not isinstance(each[0], Tensor))
        return any(unmasked is None or count != unmasked for count, unmasked in readable)


class Weighting:
    """Runs the task's loss under `Counts`, and its forward pass too if the model computes the loss."""

    def __init__(
        self, loss: Callable[[Any, Any], Any], prepare: Callable[[Any], Callable[..., Any]], is_off: bool
    ) -> None:
        """`prepare` wraps a loss as the layout needs, and may compile it. With `is_off`, counts are never used."""
        self._task_loss, self._is_off = loss, is_off
        self._plain, self._counted = prepare(loss), prepare(self._loss_with_counts)
        self._seen: set[bool] = set()
        self._is_scalar = True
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
        if not (isinstance(loss, Mean) or torch.compiler.is_compiling()):
            self.is_unknown = self.is_unknown or counts.saw_mask(may_wait)
        return loss

    def for_forward(self) -> Counts | None:
        """What the next forward pass must run under, if anything."""
        return Counts() if self.in_model or torch.is_grad_enabled() not in self._seen else None

    def loss(self, output: Any, batch: Any, counts: Counts | None) -> Any:
        """`counts` is from `for_forward`."""
        if counts is None:
            return (self._counted if self._is_scalar else self._plain)(output, batch)
        is_training, in_model = torch.is_grad_enabled(), bool(counts.means)
        is_first = is_training not in self._seen
        if hasattr(output, "to_tuple"):  # a Hugging Face model's
            counts.accept_other_terms()
        with counts, torch.compiler.set_stance("force_eager"):
            value = self._plain(output, batch)
        loss = self._weighed(counts, value, may_wait=is_first)
        # A constant says that this micro-batch has nothing to learn from, and so nothing about the others.
        if is_first and (
            isinstance(value, Mean) or getattr(value, "requires_grad", False) or not is_training
        ):
            self._seen.add(is_training)
            self._is_scalar = not isinstance(value, Mean)
        self.in_model |= in_model and loss is not value
        return loss
