"""Accuracy, F1 and AUC, for a task's `metrics()`: `{"auc": oarlock.metrics.auc(output, labels)}`.

`logits` has the classes in its last dimension, or is one logit a sample for class 1 of two. `labels` has the
classes' numbers, and -100 for what does not count. The results equal scikit-learn's on the whole dataset.
"""

import math
from functools import partial

import torch
from torch import Tensor

from oarlock.errors import BadInput
from oarlock.task import Mean, WholeSet

__all__ = ["accuracy", "auc", "f1"]

_IGNORED = -100


def accuracy(logits: Tensor, labels: Tensor) -> Mean:
    """The fraction of samples whose predicted class is their label."""
    predicted, labels, _ = _predicted(logits, labels)
    return Mean((predicted == labels).sum(), (labels != _IGNORED).sum())


def f1(logits: Tensor, labels: Tensor) -> WholeSet:
    """The F1 score of class 1 for two classes, or else the macro average over labelled or predicted classes."""
    predicted, labels, classes = _predicted(logits, labels)
    return WholeSet(partial(_f1, classes), predicted.flatten(), labels.flatten())


def auc(logits: Tensor, labels: Tensor) -> WholeSet:
    """The area under the ROC curve. For more than two classes, the mean of each labelled one against the rest.

    It is NaN if all labels are the same.
    """
    logits, labels = _aligned(logits, labels)
    return WholeSet(_auc, logits.reshape(-1, logits.shape[-1]), labels.flatten())


def _aligned(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Give the logits one more dimension than the labels."""
    if not (isinstance(logits, Tensor) and isinstance(labels, Tensor) and logits.is_floating_point()):
        kinds = [getattr(each, "dtype", type(each).__name__) for each in (logits, labels)]
        raise BadInput(f"a metric needs a tensor of logits and one of labels, not {kinds[0]} and {kinds[1]}")
    if labels.ndim == logits.ndim > 1 and labels.shape[-1] == 1:
        labels = labels.squeeze(-1)
    if logits.shape == labels.shape and logits.ndim == 1:
        logits = logits[:, None]
    if logits.shape[:-1] != labels.shape:
        raise BadInput(
            f"a metric got logits of shape {list(logits.shape)} and labels of shape {list(labels.shape)}; "
            "put the classes in the logits' last dimension, and give each label as its class's number"
        )
    return logits, labels


def _predicted(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, int]:
    logits, labels = _aligned(logits, labels)
    if logits.shape[-1] == 1:
        return (logits[..., 0] > 0).long(), labels, 2
    return logits.argmax(-1), labels, logits.shape[-1]


def _counted(values: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Drop the ignored labels and their values, and refuse labels that are out of range."""
    values, labels = values[labels != _IGNORED], labels[labels != _IGNORED]
    if len(strays := labels[(labels < 0) | (labels >= classes) | (labels != labels.long())]):
        raise BadInput(
            f"a metric got the label {strays[0].item()}; number the classes from 0 to {classes - 1}"
        )
    return values, labels.long()


def _hits_and_sizes(classes: int, predicted: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    predicted, labels = _counted(predicted, labels, classes)
    hits = labels[predicted == labels].bincount(minlength=classes)
    return hits, labels.bincount(minlength=classes) + predicted.bincount(minlength=classes)


def _f1(classes: int, predicted: Tensor, labels: Tensor) -> float:
    hits, sizes = _hits_and_sizes(classes, predicted, labels)
    scores = 2 * hits.double() / sizes.clamp(min=1)
    return float(scores[1] if classes == 2 else scores[sizes > 0].mean())


def _auc(logits: Tensor, labels: Tensor) -> float:
    logits, labels = _counted(logits.double(), labels, max(2, logits.shape[1]))
    present = labels.unique().tolist()
    if len(present) < 2 or logits.isnan().any():
        return math.nan
    if logits.shape[1] <= 2:
        return _area(_margins(logits), labels == 1)
    scores = _probabilities(logits)
    return sum(_area(scores[:, each], labels == each) for each in present) / len(present)


def _margins(logits: Tensor) -> Tensor:
    """Return a binary classifier's log-odds, which rank as the probabilities do but never round to a tie at 1."""
    return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]


def _probabilities(logits: Tensor) -> Tensor:
    are_probabilities = bool((logits >= 0).all() and ((logits.sum(1) - 1).abs() < 1e-4).all())
    return logits if are_probabilities else logits.softmax(1)


def _area(scores: Tensor, is_positive: Tensor) -> float:
    """The Mann-Whitney statistic: tied scores share their mean rank."""
    _, group, sizes = torch.unique(scores, return_inverse=True, return_counts=True)
    ranks = sizes.cumsum(0) - (sizes.double() - 1) / 2
    positives = int(is_positive.sum())
    wins = float(ranks[group[is_positive]].sum()) - positives * (positives + 1) / 2
    return wins / (positives * (len(scores) - positives))
