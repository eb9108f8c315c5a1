"""Reduce logits over the vocabulary, a chunk of tokens at a time, so that only one chunk of them ever exists.

A summed cross-entropy finds its gradients during the forward pass, for the three matrix products of a plain head.
Anything else recomputes each chunk in the backward pass, for a fourth.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from oarlock.parallel.logits.vocabulary import Vocabulary

Transform = Callable[[Tensor], Tensor]
"""Maps tokens x words to the same, each token by itself: soft-capping, scaling, or `Vocabulary.join`."""
CHUNKS = 8
# Each chunk reads the whole weight and adds to its gradient, which a chunk of fewer tokens would not repay.
_LEAST_TOKENS, _MOST_TOKENS, _LEAST_LOGITS = 256, 2048, 2**21


@dataclass(frozen=True)
class Projection:
    """The logits `transforms(linear(hidden, weight, bias))`, computed in the dtype of `hidden`."""

    hidden: Tensor
    """tokens x width"""
    weight: Tensor
    bias: Tensor | None
    transforms: tuple[Transform, ...]
    words: int
    """The vocabulary's size after the transforms, over all ranks."""
    vocabulary: Vocabulary | None
    """If set, this rank has only its slice of them."""

    def spans(self, recomputed: bool = False) -> Iterator[slice]:
        """Yield the chunks. There is at least one, so that a micro-batch without tokens still joins the collectives."""
        # Autograd keeps about twice as many copies of a chunk as `_SummedCrossEntropy` does.
        tokens = len(self.hidden)
        size = min(_MOST_TOKENS, max(_LEAST_TOKENS, -(-tokens // (CHUNKS * (1 + recomputed)))))
        size = max(size, _LEAST_LOGITS // self.words)
        return (slice(start, start + size) for start in range(0, max(1, tokens), size))

    def cast(self) -> "Projection":
        dtype = self.hidden.dtype
        return replace(
            self, weight=self.weight.to(dtype), bias=None if self.bias is None else self.bias.to(dtype)
        )

    def linear(self, span: slice, spare: Tensor | None = None) -> Tensor:
        """Return a chunk of the linear layer's output, written over `spare` if that is given."""
        cast, hidden = self.cast(), self.hidden[span]
        with torch.autocast(hidden.device.type, enabled=False):
            if spare is None:
                return functional.linear(hidden, cast.weight, cast.bias)
            if cast.bias is None:
                return torch.mm(hidden, cast.weight.T, out=spare[: len(hidden)])
            return torch.addmm(cast.bias, hidden, cast.weight.T, out=spare[: len(hidden)])

    def transformed(self, logits: Tensor) -> Tensor:
        for transform in self.transforms:
            logits = transform(logits)
        return logits

    def argmax(self, logits: Tensor) -> Tensor:
        return self.vocabulary.argmax(logits) if self.vocabulary else logits.argmax(1)

    def losses(
        self, function: Any, logits: Tensor, labels: Tensor, ignored: int = -100, **options: Any
    ) -> Tensor:
        """Return each token's loss. `function` is `cross_entropy` or `nll_loss`, and no label is the `ignored` one."""
        if not self.vocabulary:
            losses: Tensor = function(
                widened(logits), labels, reduction="none", ignore_index=ignored, **options
            )
            return losses
        scores = widened(logits)
        scores = self.vocabulary.log_softmax(scores) if function is functional.cross_entropy else scores
        return self.vocabulary.nll_loss(scores, labels, **options)


def map_chunks(projection: Projection, function: Callable[..., Any], *columns: Tensor) -> Any:
    """Join the results of `function(logits, *columns)` over the chunks. Each column has a row for each token."""
    is_recomputed = torch.is_grad_enabled()
    # With gradients, a cast for each chunk lets the weight's gradient add up in the master dtype.
    projection = projection if is_recomputed else projection.cast()

    def of_chunk(span: slice) -> Any:
        return function(projection.transformed(projection.linear(span)), *(each[span] for each in columns))

    results = [
        checkpoint(of_chunk, span, use_reentrant=False, preserve_rng_state=False)
        if is_recomputed
        else of_chunk(span)
        for span in projection.spans(is_recomputed)
    ]
    if isinstance(results[0], Tensor):
        return torch.cat(results)
    return tuple(torch.cat(column) for column in zip(*results, strict=True))


def widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def loss_and_gradient(
    logits: Tensor, labels: Tensor, smoothing: float, in_place: bool, vocabulary: Vocabulary | None
) -> tuple[Tensor, Tensor]:
    """A chunk's summed cross-entropy, and its gradient. Works in one buffer, and --compile fuses it."""
    wide = torch.promote_types(logits.dtype, torch.float32)
    in_place = in_place and logits.dtype == wide and not torch.compiler.is_compiling()
    if vocabulary:
        total, gradient = vocabulary.loss_and_gradient(logits.to(wide, copy=not in_place), labels, smoothing)
        return total, gradient.to(logits.dtype)
    scores = torch.log_softmax(logits, 1, out=logits) if in_place else logits.log_softmax(1, dtype=wide)
    labels = labels[:, None]
    total = scores.gather(1, labels).sum() * (smoothing - 1)
    if smoothing:
        total -= smoothing * scores.mean(1).sum()
    gradient = scores.exp_().scatter_add_(
        1, labels, torch.full_like(labels, smoothing - 1, dtype=scores.dtype)
    )
    if smoothing:
        gradient -= smoothing / logits.shape[1]
    return total, gradient.to(logits.dtype)


@dataclass(frozen=True)
class CrossEntropy:
    labels: Tensor
    smoothing: float
    kernel: Callable[[Tensor, Tensor, float, bool, Vocabulary | None], tuple[Tensor, Tensor]]
    """`loss_and_gradient`, perhaps compiled."""
    predictions: list[Tensor] | None
    """Collects each chunk's argmax, if the task is going to ask for it."""

    def summed(self, projection: Projection) -> Tensor:
        """Return the summed loss. No transform may hold a tensor that needs a gradient."""
        total: Tensor = _SummedCrossEntropy.apply(
            projection.hidden, projection.weight, projection.bias, projection, self
        )
        return total


class _SummedCrossEntropy(torch.autograd.Function):
    """The loss is a scalar, so backward only has to scale the gradients that forward has left."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        given: Projection,
        loss: CrossEntropy,
    ) -> Tensor:
        context.save_for_backward(hidden, weight, bias)
        context.others, context.loss = (given.transforms, given.words, given.vocabulary), loss
        projection, totals = given.cast(), []
        of_hidden = torch.empty_like(hidden) if context.needs_input_grad[0] else None
        of_weight = of_bias = spare = None
        with torch.autocast(hidden.device.type, enabled=False):
            for span in projection.spans():
                total, gradient = _of_chunk(projection, span, loss, spare)
                totals.append(total)
                if of_hidden is not None:
                    torch.mm(gradient, projection.weight, out=of_hidden[span])
                if context.needs_input_grad[1]:
                    of_weight = _add_product(of_weight, gradient.T, hidden[span])
                if context.needs_input_grad[2]:
                    of_bias = gradient.sum(0, dtype=total.dtype) + (0 if of_bias is None else of_bias)
                # glibc may not fit an aligned block into the hole that an equal one left, and would keep every chunk.
                spare = gradient if gradient.is_cpu else None
                del gradient
        context.gradients = of_hidden, of_weight, of_bias
        return torch.stack(totals).sum()

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        if gradients and not torch.is_grad_enabled():
            return *(None if each is None else widened(each).mul_(scale) for each in gradients), None, None
        # A second backward pass, or one that is itself differentiated.
        hidden, weight, bias = inputs = context.saved_tensors
        loss, differentiated = context.loss, torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that `grad` stops here: a tied weight also lies behind `hidden`.
            hidden, weight, bias = inputs = [each if each is None else each.view_as(each) for each in inputs]
            projection = Projection(hidden, weight, bias, *context.others)
            losses = partial(projection.losses, functional.cross_entropy, label_smoothing=loss.smoothing)
            total = map_chunks(projection, losses, loss.labels).sum()
        wanted = [each for each, needed in zip(inputs, context.needs_input_grad, strict=False) if needed]
        found = iter(torch.autograd.grad(total, wanted, scale, create_graph=differentiated))
        return tuple(next(found) if needed else None for needed in context.needs_input_grad)


def _of_chunk(
    projection: Projection, span: slice, loss: CrossEntropy, spare: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A chunk's loss, and its gradient with respect to the linear layer's output."""
    raw = projection.linear(span, spare)
    with torch.enable_grad():
        logits = projection.transformed(raw.requires_grad_(bool(projection.transforms)))
    if loss.predictions is not None:
        loss.predictions.append(projection.argmax(logits))
    # A transform may have saved its result. CUDA's softmax has not been tried in place.
    in_place = logits is raw and raw.is_cpu
    total, gradient = loss.kernel(
        logits.detach(), loss.labels[span], loss.smoothing, in_place, projection.vocabulary
    )
    if logits is raw:
        return total, gradient
    return total, torch.autograd.grad(logits, raw, gradient)[0]


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Half-precision products are added up in float32."""
    if total is None:
        return widened(left @ right)
    return total.addmm_(left, right) if total.dtype == left.dtype else total.add_(left @ right)
