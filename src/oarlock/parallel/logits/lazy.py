"""A tensor of logits that has a shape and no values, so that unchanged models and tasks can run on it.

`rules.py` has the operations that need no values, or only a chunk at a time. Any other computes the whole tensor, and
continues as plain PyTorch.
"""

import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional

from oarlock import torch_private
from oarlock.errors import BadInput
from oarlock.parallel.logits.call import ADVICE, HeadCall, Selection
from oarlock.parallel.logits.chunks import Transform
from oarlock.parallel.logits.vocabulary import Vocabulary
from oarlock.parallel.torch_functions import METADATA, name_of

_METADATA = METADATA | {"grad_fn", "_base"}


class Lazy(Tensor):
    """A tensor whose values are computed when an operation needs them."""

    whole: Tensor | None = None

    @classmethod
    def shaped(
        cls, shape: Any, dtype: torch.dtype, device: torch.device, requires_grad: bool = False
    ) -> Self:
        made: Self = torch_private.tensor_without_values(cls, shape, dtype, device, requires_grad)
        if requires_grad:
            with torch_private.without_subclasses():
                made.register_hook(_refuse_gradient)
        return made

    def computed(self, reason: str) -> Tensor:
        raise NotImplementedError

    def lazily(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an operation whose only lazy argument is this one, or else NotImplemented."""
        raise NotImplementedError

    @classmethod
    @torch_private.never_compiled  # type: ignore[untyped-decorator]
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(function)
        lazies = [each for each in torch_private.tree_flatten((args, kwargs))[0] if isinstance(each, Lazy)]
        with torch_private.without_subclasses():
            # Only an autograd.Function that returns one can have put it into a graph.
            if any(each.grad_fn is not None for each in lazies):
                _refuse_gradient(lazies[0])
            if len(lazies) == 1 and lazies[0].whole is None:
                if name in _METADATA:
                    return function(*args, **kwargs)
                if (result := lazies[0].lazily(name, function, args, kwargs)) is not NotImplemented:
                    return result
        is_new = any(each.whole is None for each in lazies)
        args, kwargs = computed((args, kwargs), f"{name}(){_caller()}" if is_new else "")
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise BadInput(f"logits on demand reached {operation} in compiled code or an extension; {ADVICE}")


def _caller() -> str:
    """The line of the model or the task that is running."""
    for frame, line in traceback.walk_stack(None):
        if not frame.f_globals.get("__name__", "").startswith(("torch.", "oarlock.parallel.")):
            return f" at {Path(frame.f_code.co_filename).name}:{line}"
    return ""


def _refuse_gradient(_: Tensor) -> NoReturn:
    raise BadInput(f"logits on demand went into an autograd.Function; give it logits.clone(), or {ADVICE}")


def computed(value: Any, reason: str) -> Any:
    """`value`, with plain tensors for the lazy ones in it."""
    if not any(isinstance(each, Lazy) for each in torch_private.tree_flatten(value)[0]):
        return value
    return torch_private.tree_map_only(Lazy, lambda each: each.computed(reason), value)


def none_of(tensor: Tensor) -> Tensor:
    """Return an empty tensor that is part of this tensor's autograd graph."""
    if isinstance(tensor, Logits) and tensor.whole is None and tensor.axis == tensor.ndim - 1:
        return tensor.reshape(-1, tensor.shape[-1])[:0].sum(-1)
    return tensor.reshape(-1)[:0]


def _as_now(function: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """`function`, to be called later as autograd and autocast are now."""
    records, infers, hooks = (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch_private.saved_tensors_hooks(),
    )
    autocasts, half = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)

    def later() -> Tensor:
        with ExitStack() as modes:
            modes.enter_context(torch.inference_mode(infers))
            modes.enter_context(torch.set_grad_enabled(records))
            modes.enter_context(torch.autocast(device.type, half, autocasts, cache_enabled=False))
            if torch_private.saved_tensors_hooks() != hooks:
                modes.enter_context(saved_tensors_hooks(*hooks or (Tensor.detach, lambda saved: saved)))
            return function()

    return later


class Logits(Lazy):
    call: HeadCall
    selection: Selection
    axis: int
    """The vocabulary's axis."""
    relatives: list["weakref.ref[Logits]"]
    """All that come from one call of the head, oldest first."""
    compute: Callable[[], Tensor] | None
    rules: Callable[..., Any]
    """`rules.apply`, which has the arguments and the result of `lazily`."""

    @classmethod
    def of(
        cls, call: HeadCall, dtype: torch.dtype, requires_grad: bool, rules: Callable[..., Any]
    ) -> "Logits":
        hidden, weight, _ = call.inputs()
        tokens = torch.arange(hidden.shape[:-1].numel()).view(hidden.shape[:-1])
        logits = cls.shaped([*tokens.shape, len(weight)], dtype, call.device, requires_grad)
        logits.call, logits.selection, logits.axis = call, Selection(tokens, len(weight)), tokens.ndim
        logits.compute = _as_now(lambda: functional.linear(*call.inputs()), call.device)
        logits.relatives, logits.rules = [weakref.ref(logits)], rules
        return logits

    def computed(self, reason: str) -> Tensor:
        """Compute the whole logits, and their relatives too, since an in-place change must reach views and not
        copies.
        """
        if self.whole is None:
            self.call.inputs()
            self.call.shared.say(
                f"{reason} needs the whole tensor of logits from {self.call.shared.head}, and not chunks of it"
            )
            for each in (reference() for reference in self.relatives):
                if each is not None and each.compute:
                    each.whole, each.compute = each.compute(), None
        assert self.whole is not None
        return self.whole

    def derived(
        self,
        operation: Callable[[Tensor], Tensor],
        selection: Selection,
        dtype: torch.dtype | None = None,
        axis: int | None = None,
        detached: bool = False,
    ) -> "Logits":
        """The lazy result of `operation(self)`."""
        shape, axis = list(selection.tokens.shape), selection.tokens.ndim if axis is None else axis
        shape.insert(axis, selection.words)
        requires_grad = torch.is_grad_enabled() and not detached and (self.requires_grad or selection.learns)
        selection = replace(selection, learns=selection.learns and requires_grad)
        result = Logits.shaped(shape, dtype or self.dtype, self.device, requires_grad)
        result.call, result.selection, result.axis, result.relatives = (
            self.call,
            selection,
            axis,
            self.relatives,
        )
        result.compute = _as_now(lambda: operation(self.computed("")), self.device)
        result.rules = self.rules
        self.relatives.append(weakref.ref(result))
        return result

    def transformed(
        self,
        transform: Transform,
        words: int,
        dtype: torch.dtype,
        learns: bool = False,
        of_slice: Transform | None = None,
    ) -> "Logits":
        """`transform` takes words along the last axis, after any number of others.

        `of_slice` does the same to this rank's slice of a split vocabulary, which is otherwise joined first.
        """
        selection = self.selection if of_slice else self.selection.joined()
        before, is_attached = self.dtype, self.requires_grad
        function = of_slice if of_slice and selection.vocabulary else transform

        def of_chunk(chunk: Tensor) -> Tensor:
            return function((chunk if is_attached or not learns else chunk.detach()).to(before))

        selection = replace(
            selection,
            words=words,
            transforms=(*selection.transforms, of_chunk),
            learns=selection.learns or learns,
        )
        return self.derived(transform, selection, dtype)

    def slice_of(self, vocabulary: Vocabulary) -> "Logits":
        """The logits of all words, of which these are this rank's."""
        return self.derived(
            vocabulary.join, replace(self.selection, words=vocabulary.words, vocabulary=vocabulary)
        )

    def lazily(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in ("register_hook", "retain_grad", "grad") and self.call.has_loss:
            raise BadInput(f"a loss in chunks has no gradient of the whole logits for {name}(); {ADVICE}")
        # Inside `checkpoint`, the operation would be repeated when these logits are gone.
        if torch_private.saved_tensors_hooks() != self.call.saved_tensors_hooks:
            return NotImplemented
        return self.rules(self, name, function, args, kwargs)

    def empty(self) -> Tensor:
        """Plain logits of no tokens, on which torch tells an operation's dtype at no cost."""
        return torch.empty(0, self.selection.words, dtype=self.dtype, device=self.device)


class LazyArgmax(Lazy):
    """An argmax over the words. Compared with labels, it needs no logits where those are negative."""

    logits: Logits

    def computed(self, reason: str) -> Tensor:
        if self.whole is None:
            self.whole = self.logits.call.argmax(self.logits.selection)
        return self.whole

    def lazily(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name not in ("eq", "__eq__", "ne", "__ne__") or len(args) != 2 or kwargs:
            return NotImplemented
        call, labels = self.logits.call, args[args[0] is self]
        if not isinstance(labels, Tensor) or labels.shape != self.shape:
            return NotImplemented
        return function(call.argmax(self.logits.selection, call.shared.host_copies.of(labels) >= 0), labels)
