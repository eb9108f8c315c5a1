"""Find what a scalar loss is a mean over, so that micro-batches with more tokens weigh more, as in the whole batch.

The count is that of a cross-entropy's labels, of the elements that a mask has selected, or the sum of a mask that
divides a total. It is followed through scaling and casts to the scalar that the task returns.
"""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from oarlock.task import Mean
from oarlock.torch_private import tree_flatten

_OF_LABELS = ("cross_entropy", "nll_loss")
_KEEPS = ("float", "double", "to", "type", "type_as", "mean", "sum", "squeeze", "view", "reshape")
_DIVIDES = ("div", "truediv", "itruediv", "true_divide")
_SCALES = ("mul", "rmul", "imul", "neg", *_DIVIDES)
_ADDS = ("add", "radd", "iadd", "sub", "isub")
_GUARDS = ("clamp", "clamp_min", "clip", *_ADDS)
_RESHAPES = ("view", "reshape", "flatten")
_WRITES_BACK = ("put", "scatter", "index_add", "index_copy")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_of(function: Any) -> str:
    return getattr(function, "__name__", "").strip("_")


class _Scalar(NamedTuple):
    tensor: Tensor
    kind: Literal["sum", "guarded sum", "mean", "mean and more", "other"]
    """A guarded sum is kept from 0, so that it can divide."""
    counted: Any = None
    total: Tensor | None = None
    """Of a mean, where the task has computed it. It stays finite when the count is 0."""
    unguarded: Tensor | None = None


class Counts(TorchFunctionMode):
    """Watches the torch calls of one micro-batch, and notes what each scalar is a mean over."""

    def __init__(self, is_traced: bool = False) -> None:
        """`is_traced` says that it is itself inside what may be compiled. Otherwise it leaves compiled code alone."""
        super().__init__()
        self._is_traced = is_traced
        self._scalars: list[_Scalar] = []
        self._counts_read: list[float] = []
        self._selected: Any = None
        """The tensors that have a row for each element that a mask has selected."""
        self.uses_host = self.saw_empty_mask = self.has_other_terms = False
        self.means: list[tuple[Any, int | None]] = []
        """The count of each, and what that would be without a mask, if known."""

    def _find(self, value: Any) -> _Scalar | None:
        for each in self._scalars[::-1]:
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
        if not torch.compiler.is_compiling():
            self._note_reads(name, args, result)
            self._note_selections(name, args, result)
        if args and isinstance(result, Tensor) and result.ndim == 0 and name != "get":
            self._scalars.append(self._follow(name, args, kwargs, result) or _Scalar(result, "other"))
        return result

    def _is_selected(self, value: Any) -> bool:
        return self._selected is not None and isinstance(value, Tensor) and value in self._selected

    def _note_reads(self, name: str, args: Any, result: Any) -> None:
        """Note when Python code reads a mask's sum or a selection's size."""
        if not (args and isinstance(result, int | float | torch.Size)):
            return
        read = self._find(args[0]) if name in ("item", "int", "float", "bool") else None
        if read and not args[0].requires_grad:
            self.uses_host, self.saw_empty_mask = True, self.saw_empty_mask or not result
            if read.kind.endswith("sum") and not isinstance(result, bool | torch.Size):
                self._counts_read.append(result)
        elif self._is_selected(args[0]) and not isinstance(result, bool):
            self._counts_read += [args[0].numel(), args[0].shape[0]]

    def _note_selections(self, name: str, args: Any, result: Any) -> None:
        finds = name in ("masked_select", "nonzero", "argwhere") or (name == "where" and len(args) == 1)
        if not (finds or name == "getitem" or self._selected):
            return
        made = [each for each in tree_flatten(result)[0] if isinstance(each, Tensor) and each.ndim]
        if name == "getitem":
            indices = [each for each in tree_flatten(args[1])[0] if isinstance(each, Tensor)]
            first = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
            finds = bool(indices) and first is indices[0] and first.dtype == torch.bool
        if not finds:
            rows = {each.shape[0] for each in tree_flatten(args)[0] if self._is_selected(each)}
            is_kept = bool(rows) and not any(word in name for word in _WRITES_BACK)
            made = [each for each in made if is_kept and (each.shape[0] in rows or name in _RESHAPES)]
        for each in made:
            self._selected = self._selected or WeakIdKeyDictionary()
            self._selected[each] = self.uses_host = True
            self.saw_empty_mask |= not each.numel()

    def _follow(self, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> _Scalar | None:
        other = args[1] if len(args) > 1 else None
        first, second, is_number = self._find(args[0]), self._find(other), not isinstance(other, Tensor)
        means = [each for each in (first, second) if each is not None and each.counted is not None]
        if name in _ADDS and len(means) == 1:
            return _Scalar(result, means[0].kind if is_number else "mean and more", means[0].counted)
        if first is None:
            return self._reduced(name, args, kwargs, result)
        if name in _KEEPS:
            return _Scalar(result, first.kind, first.counted, first.total, first.unguarded)
        is_count = second is not None and second.kind.endswith("sum") and not second.tensor.requires_grad
        if (
            first.kind == "sum"
            and name in _DIVIDES
            and (is_count or (is_number and other in self._counts_read))
        ):
            if second is not None and second.unguarded is not None:
                # An empty micro-batch must not count as the guard's 1.
                other = other * ((second.unguarded != 0) | (args[0].detach() != 0))
            self.means.append((other, None))
            return _Scalar(result, "mean", other, None if result is args[0] else args[0])
        if name in _SCALES and is_number:
            if first.total is None:
                return _Scalar(result, first.kind, first.counted)
            factor = -1 if other is None else 1 / other if name in _DIVIDES else other
            return _Scalar(result, first.kind, first.counted, first.total * factor)
        is_guarded = first.kind.endswith("sum") and name in _GUARDS and is_number
        return _Scalar(result, "guarded sum", unguarded=args[0]) if is_guarded else None

    def _reduced(self, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> _Scalar | None:
        count: Any
        is_loss = name.endswith("_loss") or "cross_entropy" in name
        is_deprecated = kwargs.get("size_average") is not None or kwargs.get("reduce") is not None
        if not (isinstance(args[0], Tensor) and args[0].ndim) or is_deprecated:
            return None
        reduction = kwargs.get("reduction", "mean") if is_loss else "sum" if name == "count_nonzero" else name
        if name == "nanmean":
            self.means.append((count := (~args[0].isnan()).sum(), args[0].numel()))
            return _Scalar(result, "mean", count)
        if reduction != "mean":
            return _Scalar(result, "sum") if reduction == "sum" else None
        is_selected = self._is_selected(args[0])
        if name in _OF_LABELS and len(args) == 2 and not (labels := args[1]).is_floating_point():
            is_counted, weights = labels != kwargs.get("ignore_index", -100), kwargs.get("weight")
            count = (is_counted if weights is None else weights[labels * is_counted] * is_counted).sum()
            # A number spares the step some operations, and on a CPU reading it costs nothing.
            count = count.item() if count.is_cpu and not torch.compiler.is_compiling() else count
            self.means.append((count, None if is_selected else labels.numel()))
        elif name in _OF_LABELS and args[0].ndim > 1:
            # Soft labels, which other micro-batches may not have.
            count = args[0].numel() // args[0].shape[1]
            self.means.append((count, None if is_selected else count))
        elif is_selected:
            self.means.append((count := args[0].numel(), None))
        else:
            return None
        return _Scalar(result, "mean", count)

    def accept_other_terms(self) -> None:
        """Count the terms added so far, such as a balancing loss, as means over the same tokens."""
        self.has_other_terms = any(each.kind == "mean and more" for each in self._scalars)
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
