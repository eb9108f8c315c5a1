"""Weigh the losses that ranks compute on their shares of a batch, so that they add up to the whole batch's loss.

The user's loop has computed the loss before Oarlock sees it, so its autograd graph has to tell what it is a mean over.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from oarlock.comm.group import Group
from oarlock.errors import BadInput
from oarlock.task import Mean
from oarlock.torch_private import saved_by

_LINEAR = {"Add", "Sub", "Rsub", "Mul", "Div", "Neg", "ToCopy", "Clone", "Alias", "View"}
_NOT_LINEAR = {"Sqrt", "Log", "Exp", "Pow"}
_OF_PENALTIES = {
    *_NOT_LINEAR,
    "Abs",
    "Sum",
    "Mean",
    "LinalgVectorNorm",
    "Norm",
    "Stack",
    "Cat",
    "View",
    "Add",
}
_REDUCTIONS = {1: "Mean", 2: "Sum"}
_GATHER = "compute it on oarlock.comm.all_gather of the outputs and labels, and pass oarlock.Mean(loss, 1)"
_DIVIDED = (
    "the loss divides a sum by something other than its number of samples, which may or may not depend on this "
    "rank's share; pass oarlock.Mean(total, count), or multiply by a constant"
)


class _Term(NamedTuple):
    """A reduction to one number, of which the loss is a linear function."""

    node: Any
    kind: Literal["mean", "sum", "quotient", "penalty"]
    """A quotient is a sum that the loop divides itself. A penalty depends on the weights alone."""
    elements: float | None = None
    """What a mean divides by. None stands for the samples."""


def weighed(loss: Tensor | Mean, samples: int, group: Group) -> tuple[Tensor, float]:
    """This rank's part of the whole batch's loss, and of its samples. All ranks call it together."""
    if isinstance(loss, Tensor) and loss.element_size() < 4:
        loss = loss.float()
    if group.size == 1:
        return torch.as_tensor(loss.total) / loss.count if isinstance(loss, Mean) else loss, 1
    if isinstance(loss, Mean):
        counts, sizes = zip(
            *group.all_gather_json([float(loss.count) if samples else 0, samples]), strict=True
        )
        return torch.as_tensor(loss.total) / sum(counts), _part(sizes, group.rank)
    terms = list(_terms(loss.grad_fn))
    _check_quotients(terms, samples)
    mine = [samples if term.elements is None or not samples else term.elements for term in terms]
    everyones = group.all_gather_json([samples, *mine])
    if len({len(each) for each in everyones}) > 1:  # the ranks took different branches
        everyones = [[each[0]] * (1 + len(terms)) for each in everyones]
    by_samples, *parts = (_part(counts, group.rank) for counts in zip(*everyones, strict=True))
    weights = [1.0 if term.kind == "sum" else part for term, part in zip(terms, parts, strict=True)]
    # The first term's weight scales the whole loss, and hooks correct the gradients of the others.
    first = next(filter(None, weights), 0.0 if terms else by_samples)
    for term, weight in zip(terms, weights, strict=True):
        if weight != first:
            term.node.register_prehook(partial(_scaled, weight / first))
    # The mean of nothing is NaN.
    return loss * first if first else loss.nan_to_num(0) * 0, by_samples


def _scaled(factor: float, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if each is None else each * factor for each in gradients)


def _part(counts: Sequence[float], rank: int) -> float:
    return counts[rank] / (sum(counts) or 1)


def _kind(node: Any) -> str:
    return str(node.name()).partition("Backward")[0]


def _inputs(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions]


def _is_penalty(node: Any) -> bool:
    return (
        node is None
        or hasattr(node, "variable")
        or (_kind(node) in _OF_PENALTIES and all(map(_is_penalty, _inputs(node))))
    )


def _terms(root: Any) -> Iterator[_Term]:
    """Yield the terms of a loss's graph. It does not recurse, since a loop may add up thousands."""
    waiting, seen = [root], set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        kind, inputs = _kind(node), _inputs(node)
        if kind == "Div" or (kind == "Mul" and inputs[1:] and all(inputs)):
            yield from _of_product(node)
        elif kind in _LINEAR:
            waiting += reversed(inputs)
        elif _is_penalty(node):
            yield _Term(node, "penalty")
        elif kind in _NOT_LINEAR:
            raise BadInput(
                f"the loss has the {kind.lower()} of a mean or sum over the batch, which ranks cannot compute "
                f"from their shares; {_GATHER}"
            )
        else:
            yield _reduction(node)


def _of_product(node: Any) -> list[_Term]:
    """The terms of a product or a quotient. A factor that depends on weights alone is no term."""
    first, second = (list(_terms(each)) for each in [*_inputs(node), None][:2])
    left, right = ([term for term in terms if term.kind != "penalty"] for terms in (first, second))
    if right and (left or _kind(node) == "Div"):
        raise BadInput(
            "the loss has a product or ratio of sums over the batch, which ranks cannot compute from their "
            f"shares; {_GATHER}"
        )
    if _kind(node) == "Div" and not second and any(term.kind == "sum" for term in left):
        if any(term.kind != "sum" for term in first):
            raise BadInput(_DIVIDED)
        # Only torch's own losses divide by a number that is no tensor, and that is their count.
        return [_Term(node, "quotient" if _inputs(node)[1:] else "mean", float(saved_by(node, "other")))]
    return first if not second else left or right or [_Term(node, "penalty")]


def _check_quotients(terms: Sequence[_Term], samples: int) -> None:
    counts = [
        samples,
        *(term.elements for term in terms if term.kind == "mean" and term.elements is not None),
    ]
    for divisor in (term.elements or 0 for term in terms if term.kind == "quotient"):
        if samples and not any(math.isclose(divisor, count, rel_tol=1e-4) for count in counts):
            raise BadInput(_DIVIDED)


def _reduction(node: Any) -> _Term:
    kind = _REDUCTIONS.get(saved_by(node, "reduction"), _kind(node))
    if kind != "Mean":
        return _Term(node, "sum" if kind == "Sum" else "mean")
    if (labels := saved_by(node, "total_weight")) is not None:
        return _Term(node, "mean", float(labels))
    sizes = saved_by(node, "self_sym_sizes") or getattr(saved_by(node, "self"), "shape", None)
    return _Term(node, "mean", None if sizes is None else math.prod(sizes))
