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


def metrics(logits: Tensor, labels: Tensor) -> dict[str, Any]:
    counted = labels != IGNORED
    return {"accuracy": oarlock.Mean((logits.argmax(-1) == labels).sum(), counted.sum())}
