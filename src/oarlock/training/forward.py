"""One micro-batch's forward pass, loss and metrics.

`ForwardLoss` calls no collective of its own, so it runs alike in every executor and in evaluation.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oarlock.data.batch import MicroBatch
from oarlock.errors import BadInput
from oarlock.parallel.expert.load import ExpertLoad
from oarlock.parallel.logits.lazy import computed, none_of
from oarlock.parallel.model import ParallelModel
from oarlock.task import Mean, Task, WholeSet
from oarlock.torch_private import tree_flatten
from oarlock.training.reports import RESERVED_NAMES
from oarlock.training.weighting import Weighting


class Loss(NamedTuple):
    """A micro-batch's result. It is a tuple, so that FSDP finds `total` in it."""

    total: Tensor | float
    counted: Tensor | float
    metrics: Mapping[str, Mean | WholeSet] = {}
    is_constant: bool = False
    """The task's loss depends on no parameter, which is how it says that there is nothing to learn."""


@dataclass(frozen=True)
class ForwardLoss:
    task: Task
    weighting: Weighting
    """It has the task's loss, seeded and perhaps compiled."""
    metrics: Callable[[Any, Any], Any]
    expert_load: ExpertLoad

    def __call__(self, model: nn.Module, micro: MicroBatch) -> Loss:
        counts = self.weighting.for_forward()
        with self.expert_load.in_forward(is_dummy=not micro.samples), counts or nullcontext():
            output = self.task.forward(model, micro.data)
        loss = as_mean(self.weighting.loss(output, micro.data, counts), micro.samples, "the loss")
        training = torch.is_grad_enabled()
        with torch.no_grad():
            metrics = _checked(self.metrics(output, micro.data), micro.samples, training)
        if not training or (isinstance(loss.total, Tensor) and loss.total.requires_grad):
            return Loss(loss.total, loss.count, metrics)
        # Other ranks may need this one in their backward pass, so tie the constant to the output.
        outputs = (
            leaf for leaf in tree_flatten(output)[0] if isinstance(leaf, Tensor) and leaf.requires_grad
        )
        return Loss(sum((none_of(each).sum() for each in outputs), loss.total), loss.count, metrics, True)


def forward_loss_of(task: Task, model: ParallelModel, is_private: bool) -> ForwardLoss:
    """Build the task's `ForwardLoss`. Under DP-SGD it does not weight by tokens, since each sample is clipped alone."""
    compiler = model.compiler
    if compiler and model.head:
        # The task's loss only records what to do with the logits. The work is in the chunks.
        model.head.shared.kernel = compiler.loss(model.head.shared.kernel)

    def with_weights(function: Callable[..., Any]) -> Callable[..., Any]:
        is_compiled = compiler.is_on if compiler else lambda: False
        if model.expert_reads:
            function = model.expert_reads.in_loss(function, is_compiled)
        return model.whole_weights.in_loss(function, is_compiled) if model.whole_weights else function

    def prepare(loss: Callable[..., Any]) -> Callable[..., Any]:
        return model.rng.seeding(
            "loss", with_weights(compiler.loss(loss) if compiler and not model.head else loss)
        )

    weighting = Weighting(task.loss, prepare, is_off=is_private)
    return ForwardLoss(task, weighting, with_weights(task.metrics), model.expert_load)


def _checked(metrics: Any, samples: int, training: bool) -> dict[str, Mean | WholeSet]:
    """Validate what `metrics()` returned. Those of a dummy micro-batch are dropped."""
    if not isinstance(metrics, Mapping):
        raise BadInput(f"metrics() should return a dict of names and values, not {_described(metrics)}")
    if not samples:
        return {}
    checked: dict[str, Mean | WholeSet] = {}
    for name, value in metrics.items():
        if not isinstance(name, str) or name in RESERVED_NAMES:
            raise BadInput(f"metrics() uses the name {name!r}, which Oarlock cannot report; rename it")
        if isinstance(value, WholeSet):
            # Training lines leave it out, so only evaluation needs its values.
            checked[name] = (
                value if training else WholeSet(value.function, *computed(value.tensors, "WholeSet"))
            )
        elif value is not None:
            checked[name] = as_mean(value, samples, f"the metric {name}")
    return checked


def _is_scalar(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)


def _described(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def as_mean(value: Any, samples: int, what: str) -> Mean:
    """Check what a task returned as a loss or a metric. A scalar is a mean over the samples."""
    if isinstance(value, Mean):
        for name, number in (("total", value.total), ("count", value.count)):
            if not _is_scalar(number):
                raise BadInput(f"the {name} of {what} should be one number, not {_described(number)}; sum it")
        return Mean(_widened(value.total), value.count)
    if value is None:
        raise BadInput(
            f"{what} is None; return one from loss(). If that is output.loss, the model got no labels, "
            'since inputs() drops "labels": define inputs(self, batch) to return the whole batch'
        )
    if not _is_scalar(value):
        raise BadInput(
            f"{what} should be a scalar or oarlock.Mean(total, count), not {_described(value)}; "
            "take the mean over the samples"
        )
    return Mean(_widened(value) * samples, samples)


def _widened(number: Any) -> Any:
    """Cast half precision to float32, since a total would overflow in it."""
    if not isinstance(number, Tensor):
        return number
    return (number.float() if number.dtype in (torch.float16, torch.bfloat16) else number).reshape(())
