"""The operations that lazy logits take without becoming whole.

Some rearrange the tokens, or transform each token's logits, and are only recorded. The others reduce over the words,
and run in chunks. A rule returns NotImplemented for arguments that it does not understand.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from oarlock import torch_private
from oarlock.parallel.logits.chunks import widened
from oarlock.parallel.logits.lazy import LazyArgmax, Logits


def apply(logits: Logits, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    is_operand = any(each is logits for each in args[: 1 + (name in _POINTWISE)])
    if name not in _RULES or "out" in kwargs or not is_operand:
        return NotImplemented
    if logits.axis != logits.ndim - 1 and _RULES[name] not in (_loss, _cast, _unchanged):
        return NotImplemented
    return _RULES[name](logits, _Operation(name, function, args, kwargs))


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
    cast = partial(Tensor.to, dtype=result.dtype)
    return logits.transformed(cast, logits.selection.words, result.dtype, of_slice=cast)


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
    # A learnt tensor would get only a part of its gradient from a slice.
    fits_slice = not result.requires_grad and all(each.numel() == 1 for each in tensors)
    return logits.transformed(
        operation, result.shape[1], result.dtype, result.requires_grad, operation if fits_slice else None
    )


def _softmax(logits: Logits, operation: _Operation) -> Any:
    if (named := operation.over_words(logits, "dim")) is None:
        return NotImplemented
    # Autocast may choose its dtype, and be off when the chunks are computed.
    dtype = operation.function(logits.empty(), **named).dtype
    selection = logits.selection

    def of_slice(mine: Tensor) -> Tensor:
        assert selection.vocabulary
        scores = selection.vocabulary.log_softmax(widened(mine.to(dtype)))
        return (scores if operation.name == "log_softmax" else scores.exp()).to(dtype)

    softmax = partial(operation.function, **named | {"dtype": dtype})
    return logits.transformed(softmax, selection.words, dtype, of_slice=of_slice)


def _reshape(logits: Logits, operation: _Operation) -> Any:
    like = torch.empty(logits.shape, dtype=logits.dtype, device="meta")
    result, selection = operation(like), logits.selection
    if result.shape[-1:] != like.shape[-1:] or result.dtype != like.dtype:
        return NotImplemented
    return logits.derived(operation, replace(selection, tokens=selection.tokens.reshape(result.shape[:-1])))


def _transpose(logits: Logits, operation: _Operation) -> Any:
    """Record a permutation of the axes, as `cross_entropy` needs for batch x vocabulary x length."""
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
        transforms = (*selection.joined().transforms, lambda chunk: chunk[:, of_words])
        selection = replace(selection, words=words, transforms=transforms, vocabulary=None)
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
    predictions = LazyArgmax.shaped(logits.selection.tokens.shape, torch.int64, logits.device)
    predictions.logits = logits
    return predictions


def _reduce(logits: Logits, operation: _Operation) -> Any:
    if (named := operation.over_words(logits, *_REDUCTIONS[operation.name])) is None:
        return NotImplemented
    shape, dtype, columns = logits.selection.tokens.shape, logits.dtype, []
    if "index" in named:
        if (index := named.pop("index")).shape[:-1] != shape:
            return NotImplemented
        columns.append(index.reshape(shape.numel(), index.shape[-1]))

    selection = logits.selection if operation.name in ("gather", "logsumexp") else logits.selection.joined()

    def of_chunk(chunk: Tensor, index: Tensor | None = None) -> Any:
        if selection.vocabulary and index is not None:
            return selection.vocabulary.gather(chunk.to(dtype), index)
        if selection.vocabulary:
            total = selection.vocabulary.logsumexp(widened(chunk)).to(dtype)
            return total[:, None] if named.get("keepdim") else total
        return operation.function(chunk.to(dtype), **named, **{} if index is None else {"index": index})

    with _grad_mode(logits):
        results = logits.call.map(selection, of_chunk, *columns)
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
