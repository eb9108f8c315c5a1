"""A tensor of logits that has a shape and no values, so that unchanged models and tasks can run on it.

It records operations that rearrange its tokens, or that transform each token's logits. A reduction over the words
then runs in chunks. Any other operation computes the whole tensor, and goes on as plain PyTorch.
"""

import inspect
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional

from oarlock import torch_private
from oarlock.errors import BadInput
from oarlock.parallel.logits.call import ADVICE, HeadCall, Selection
from oarlock.parallel.logits.chunks import Transform

_METADATA = frozenset(
    "shape size dim ndim ndimension numel nelement __len__ dtype device layout is_cuda is_cpu is_meta is_sparse "  # noqa: SIM905
    "is_nested is_floating_point is_complex element_size get_device requires_grad grad_fn _base __hash__".split()
)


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
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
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
        args, kwargs = computed((args, kwargs), f"{name}()")
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise BadInput(f"logits on demand reached {operation} in compiled code or an extension; {ADVICE}")


def _refuse_gradient(_: Tensor) -> NoReturn:
    raise BadInput(f"logits on demand went into an autograd.Function; give it logits.clone(), or {ADVICE}")


def computed(value: Any, reason: str) -> Any:
    """`value`, with plain tensors for the lazy ones in it."""
    if not any(isinstance(each, Lazy) for each in torch_private.tree_flatten(value)[0]):
        return value
    return torch_private.tree_map_only(Lazy, lambda each: each.computed(reason), value)


def none_of(tensor: Tensor) -> Tensor:
    """No values, but in the tensor's autograd graph."""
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
    """That of the words."""
    relatives: list["weakref.ref[Logits]"]
    """All that come from one call of the head, oldest first."""
    compute: Callable[[], Tensor] | None

    @classmethod
    def of(cls, call: HeadCall, dtype: torch.dtype, requires_grad: bool) -> "Logits":
        hidden, weight, _ = call.inputs()
        tokens = torch.arange(hidden.shape[:-1].numel()).view(hidden.shape[:-1])
        logits = cls.shaped([*tokens.shape, len(weight)], dtype, call.device, requires_grad)
        logits.call, logits.selection, logits.axis = call, Selection(tokens, len(weight)), tokens.ndim
        logits.compute = _as_now(lambda: functional.linear(*call.inputs()), call.device)
        logits.relatives = [weakref.ref(logits)]
        return logits

    def computed(self, reason: str) -> Tensor:
        """Its relatives are computed too, since a change in place must reach its views and not its copies."""
        if self.whole is None:
            self.call.inputs()
            self.call.shared.say(
                f"{reason} needs the whole tensor of logits, so logits on demand save no memory"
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
        self.relatives.append(weakref.ref(result))
        return result

    def transformed(
        self, transform: Transform, words: int, dtype: torch.dtype, learns: bool = False
    ) -> "Logits":
        """`transform` takes words along the last axis, after any number of others."""
        before, selection, is_attached = self.dtype, self.selection, self.requires_grad

        def of_chunk(chunk: Tensor) -> Tensor:
            return transform((chunk if is_attached or not learns else chunk.detach()).to(before))

        selection = Selection(
            selection.tokens, words, (*selection.transforms, of_chunk), selection.learns or learns
        )
        return self.derived(transform, selection, dtype)

    def lazily(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in ("register_hook", "retain_grad", "grad") and self.call.has_loss:
            raise BadInput(f"a loss in chunks has no gradient of the whole logits for {name}(); {ADVICE}")
        is_operand = any(each is self for each in args[: 1 + (name in _POINTWISE)])
        # Inside `checkpoint`, the operation would be repeated when these logits are gone.
        is_recomputed = torch_private.saved_tensors_hooks() != self.call.saved_tensors_hooks
        if name not in _RULES or "out" in kwargs or not is_operand or is_recomputed:
            return NotImplemented
        if self.axis != self.ndim - 1 and _RULES[name] not in (_loss, _cast, _unchanged):
            return NotImplemented
        return _RULES[name](self, _Operation(name, function, args, kwargs))

    def empty(self) -> Tensor:
        """Plain logits of no tokens, on which torch tells an operation's dtype at no cost."""
        return torch.empty(0, self.selection.words, dtype=self.dtype, device=self.device)


class Guesses(Lazy):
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


class _Operation:
    """A call of torch on lazy logits, which can be repeated on other ones."""

    def __init__(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.name, self.function, self.kwargs = name, function, kwargs
        self._place = next(place for place, each in enumerate(args) if isinstance(each, Logits))
        self.others = [*args[: self._place], *args[self._place + 1 :]]

    def __call__(self, logits: Tensor) -> Any:
        return self.function(*self.others[: self._place], logits, *self.others[self._place :], **self.kwargs)

    def named(self, *names: str) -> dict[str, Any]:
        return dict(zip(names, self.others, strict=False)) | self.kwargs

    def over_words(self, logits: Logits, *names: str) -> dict[str, Any] | None:
        """The arguments by name, with `dim` for logits of any shape; None unless `dim` is that of the words."""
        named = self.named(*names)
        dim = named.get("dim", -1 if self.name == "topk" else None)
        is_understood = len(self.others) <= len(names) and named.keys() <= {*names, "dtype", "_stacklevel"}
        if not (is_understood and isinstance(dim, int) and dim in (-1, logits.axis)):
            return None
        return named | {"dim": -1}


def _unchanged(logits: Logits, operation: _Operation) -> Any:
    return logits.derived(operation, logits.selection, axis=logits.axis, detached=operation.name == "detach")


def _cast(logits: Logits, operation: _Operation) -> Any:
    result = operation(logits.empty())
    if result.device != logits.device or not result.is_floating_point():
        return NotImplemented
    # Reductions widen their chunks anyway, and logits that differ only so can share an argmax.
    if result.dtype in (logits.dtype, torch.promote_types(logits.dtype, torch.float32)):
        return logits.derived(operation, logits.selection, result.dtype, logits.axis)
    if logits.axis != logits.ndim - 1:
        return NotImplemented
    return logits.transformed(partial(Tensor.to, dtype=result.dtype), logits.selection.words, result.dtype)


def _pointwise(logits: Logits, operation: _Operation) -> Any:
    others = [*operation.others, *operation.kwargs.values()]
    tensors = [each for each in others if isinstance(each, Tensor)]
    if not all(isinstance(each, Tensor | Real | None) for each in others):
        return NotImplemented
    if any(each.shape[:-1].numel() != 1 or each.ndim > min(2, logits.ndim) for each in tensors):
        return NotImplemented
    # The model may change them, as a running mean, before the chunks are computed.
    operation.others, operation.kwargs = torch_private.tree_map_only(
        Tensor, torch.clone, (operation.others, operation.kwargs)
    )
    result = operation(logits.empty())
    return logits.transformed(operation, result.shape[1], result.dtype, result.requires_grad)


def _softmax(logits: Logits, operation: _Operation) -> Any:
    if (named := operation.over_words(logits, "dim")) is None:
        return NotImplemented
    # Autocast may choose its dtype, and be off when the chunks are computed.
    dtype = operation.function(logits.empty(), **named).dtype
    return logits.transformed(
        partial(operation.function, **named | {"dtype": dtype}), logits.selection.words, dtype
    )


def _reshape(logits: Logits, operation: _Operation) -> Any:
    like = torch.empty(logits.shape, dtype=logits.dtype, device="meta")
    result, selection = operation(like), logits.selection
    if result.shape[-1:] != like.shape[-1:] or result.dtype != like.dtype:
        return NotImplemented
    return logits.derived(operation, replace(selection, tokens=selection.tokens.reshape(result.shape[:-1])))


def _transpose(logits: Logits, operation: _Operation) -> Any:
    """As `cross_entropy` needs for batch x words x length."""
    marks = operation(torch.empty(tuple(range(2, logits.ndim + 2)), device="meta"))
    order = [size - 2 for size in marks.shape]
    tokens = logits.selection.tokens.permute([each for each in order if each != logits.axis])
    return logits.derived(operation, replace(logits.selection, tokens=tokens), axis=order.index(logits.axis))


def _index(logits: Logits, operation: _Operation) -> Any:
    (index,), selection = operation.others, logits.selection
    index = list(index) if isinstance(index, tuple) else [index]
    if not index or not all(isinstance(each, Tensor | slice | int | None) or each is ... for each in index):
        return NotImplemented
    axes = sum(
        each.ndim if getattr(each, "dtype", None) == torch.bool else each is not None for each in index
    )
    has_ellipsis = any(each is ... for each in index)
    of_words = index.pop() if (index[-1] is not ... if has_ellipsis else axes == logits.ndim) else slice(None)
    if not isinstance(of_words, slice):
        return NotImplemented
    on_host = (
        logits.call.shared.host_copies.of(each) if isinstance(each, Tensor) else each for each in index
    )
    selection = replace(selection, tokens=selection.tokens[tuple(on_host)])
    if (words := len(range(selection.words)[of_words])) != selection.words:
        transforms = (*selection.transforms, lambda chunk: chunk[:, of_words])
        selection = replace(selection, words=words, transforms=transforms)
    return logits.derived(operation, selection)


def _grad_mode(logits: Logits) -> torch.set_grad_enabled:
    return torch.set_grad_enabled(torch.is_grad_enabled() and logits.requires_grad)


def _loss(logits: Logits, operation: _Operation) -> Any:
    if operation.function not in _SIGNATURES:
        return NotImplemented
    bound = _SIGNATURES[operation.function].bind(logits, *operation.others, **operation.kwargs)
    bound.apply_defaults()
    _, labels, *_ = bound.args
    options = {name: value for name, value in bound.arguments.items() if name not in ("input", "target")}
    ignored, reduction = options.pop("ignore_index"), options.pop("reduction")
    is_usual = options.pop("size_average") is options.pop("reduce") is None and reduction in (
        "none",
        "sum",
        "mean",
    )
    fits = logits.axis == 1 and labels.shape == logits.selection.tokens.shape and labels.dtype == torch.int64
    if not (is_usual and fits):
        return NotImplemented
    with _grad_mode(logits):
        return logits.call.loss(logits.selection, operation.function, labels, ignored, reduction, **options)


def _argmax(logits: Logits, operation: _Operation) -> Any:
    if (named := operation.over_words(logits, "dim", "keepdim")) is None:
        return NotImplemented
    if named.get("keepdim"):
        return logits.call.argmax(logits.selection)[..., None]
    guesses = Guesses.shaped(logits.selection.tokens.shape, torch.int64, logits.device)
    guesses.logits = logits
    return guesses


def _reduce(logits: Logits, operation: _Operation) -> Any:
    if (named := operation.over_words(logits, *_REDUCTIONS[operation.name])) is None:
        return NotImplemented
    shape, dtype, columns = logits.selection.tokens.shape, logits.dtype, []
    if "index" in named:
        if (index := named.pop("index")).shape[:-1] != shape:
            return NotImplemented
        columns.append(index.reshape(shape.numel(), index.shape[-1]))

    def of_chunk(chunk: Tensor, index: Tensor | None = None) -> Any:
        return operation.function(chunk.to(dtype), **named, **{} if index is None else {"index": index})

    with _grad_mode(logits):
        results = logits.call.map(logits.selection, of_chunk, *columns)
    if isinstance(results, Tensor):
        return results.view((*shape, *results.shape[1:]))
    return getattr(torch.return_types, operation.name)(
        [each.view((*shape, *each.shape[1:])) for each in results]
    )


_SIGNATURES = {each: inspect.signature(each) for each in (functional.cross_entropy, functional.nll_loss)}
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow", "neg")
_POINTWISE = {
    *(form.format(name) for name in _ARITHMETIC for form in ("{}", "__{}__", "__r{}__")),
    *("tanh", "sigmoid", "exp", "square", "rsqrt", "clamp", "clip"),
}
_REDUCTIONS = {
    **dict.fromkeys(("logsumexp", "sum", "mean", "max", "amax"), ("dim", "keepdim")),
    "gather": ("dim", "index"),
    "topk": ("k", "dim", "largest", "sorted"),
}
_RULES: dict[str, Callable[[Logits, _Operation], Any]] = {
    **dict.fromkeys(("contiguous", "detach"), _unchanged),
    **dict.fromkeys(("to", "type_as", "float", "double", "half", "bfloat16"), _cast),
    **dict.fromkeys(_POINTWISE, _pointwise),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **dict.fromkeys(("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("transpose", "permute", "movedim", "swapaxes", "mT"), _transpose),
    "__getitem__": _index,
    **dict.fromkeys(("cross_entropy", "nll_loss"), _loss),
    "argmax": _argmax,
    **dict.fromkeys(_REDUCTIONS, _reduce),
}
