"""The loss and the metrics of predicting the next token."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import oarlock
from oarlock.tasks.text.tokens import IGNORED


def loss(logits: Tensor, labels: Tensor) -> oarlock.Mean:
    # A sum over thousands of tokens overflows half precision.
    logits, labels = (
        logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32)),
        labels.flatten(),
    )
    total = functional.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="sum")
    return oarlock.Mean(total, (labels != IGNORED).sum())


def balanced(loss: oarlock.Mean, output: Any, weight: float) -> oarlock.Mean:
    """In training, add a mixture's balancing loss, as transformers does. Validation scores the text alone."""
    term = getattr(output, "aux_loss", None)
    if not (weight and isinstance(term, Tensor) and torch.is_grad_enabled()):
        return loss
    # Its float32 would round the product in a float64 run.
    term = term.to(getattr(loss.total, "dtype", term.dtype))
    return oarlock.Mean(loss.total + weight * term * loss.count, loss.count)


def balancing_metric(output: Any, labels: Tensor) -> dict[str, oarlock.Mean]:
    if not isinstance(term := getattr(output, "aux_loss", None), Tensor):
        return {}
    count = (labels != IGNORED).sum()
    return {"balancing_loss": oarlock.Mean(term * count, count)}


def metrics(logits: Tensor, labels: Tensor) -> dict[str, Any]:
    counted = labels != IGNORED
    return {"accuracy": oarlock.Mean((logits.argmax(-1) == labels).sum(), counted.sum())}
