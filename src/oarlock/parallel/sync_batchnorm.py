"""Synchronised BatchNorm: statistics over the micro-batches that the data-parallel ranks run at the same time.

Unlike `nn.SyncBatchNorm`, it works on CPUs and leaves dummy micro-batches out of the statistics.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from oarlock.comm.api import scope
from oarlock.comm.group import Group
from oarlock.errors import BadInput
from oarlock.parallel.mesh import policy_for
from oarlock.parallel.wrapping import Replacing, wrap_forward
from oarlock.torch_private import BatchNorm


def synchronise(model: nn.Module, all_layers: bool) -> bool:
    """Wrap each `nn.SyncBatchNorm` in place, or every BatchNorm with `all_layers`. Returns whether there was any."""
    layers = [
        each for each in model.modules() if isinstance(each, BatchNorm if all_layers else nn.SyncBatchNorm)
    ]
    for number, layer in enumerate(layers):
        is_torchs = getattr(layer.forward, "__func__", None) is nn.SyncBatchNorm.forward
        wrap_forward(layer, partial(_across_ranks, number, is_torchs))
    return bool(layers)


def _across_ranks(number: int, is_torchs: bool, forward: Callable[..., Any]) -> Callable[..., Any]:
    plain: Callable[..., Any] = BatchNorm.forward if is_torchs else forward

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def synchronised(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not layer.training:
            return plain(layer, *args, **kwargs)
        with Replacing(functional.batch_norm, partial(_batch_norm, number)):
            return plain(layer, *args, **kwargs)

    return synchronised  # type: ignore[no-any-return]


def _batch_norm(
    layer: int,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`functional.batch_norm` with the statistics of all ranks. `layer` identifies the caller to the other ranks."""
    current = scope.current()
    if training and current.before_collective:
        current.before_collective()
    if not training or current.group.size == 1:
        return functional.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    current.due_in_backward += 1
    # gloo aborts on unequal sizes. On a GPU the check would cost a network round trip in every layer.
    checks = not policy_for(input.device).defer_host_reads
    if checks and len(set(current.group.announce(layer << 32 | input.shape[1])())) > 1:
        raise BadInput(
            "the ranks reached different synchronised BatchNorm layers, or another collective; all must run the "
            "same ones in the same order, so keep them out of branches that depend on the data"
        )
    if _has_kernels(input):
        input = _dense(input)
    with torch.no_grad():
        count, mean, variance = _statistics(input, eps, current.group, current.dummy)
        if running_mean is not None and running_var is not None:
            # Through `.data`, as torch's own kernel changes them without telling autograd.
            running_mean.data.lerp_(mean.to(running_mean), momentum)
            running_var.data.lerp_((variance * count / (count - 1)).to(running_var), momentum)
    output: Tensor = _Normalise.apply(
        input, weight, bias, mean, variance, eps, count, current.group, current.dummy
    )
    return output


def _has_kernels(values: Tensor) -> bool:
    """Return whether to use nn.SyncBatchNorm's CUDA kernels, which make no float32 copies of the values."""
    return policy_for(values.device).experimental and values.numel() > 0


def _dense(values: Tensor) -> Tensor:
    """Return the values as contiguous or channels-last, the two layouts that the kernels take."""
    return values if values.is_contiguous(memory_format=torch.channels_last) else values.contiguous()


def _other_dimensions(values: Tensor) -> list[int]:
    return [0, *range(2, values.ndim)]


def _statistics(values: Tensor, eps: float, group: Group, dummy: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return each channel's count, mean and variance over all ranks.

    Each rank sends its variance about its own mean, because sums of squares cancel where the mean is large.
    """
    wide, channels = torch.promote_types(values.dtype, torch.float32), values.shape[1]
    table = values.new_zeros((group.size, 3, channels), dtype=torch.float64)
    if values.numel() and not dummy:
        mine = table[group.rank]
        mine[0] = values.numel() // channels
        if _has_kernels(values):
            mine[1], inverse = torch.batch_norm_stats(values, eps)
            mine[2] = (inverse.double().pow(-2) - eps).clamp(min=0).nan_to_num(torch.nan, 0)
        else:
            mine[2], mine[1] = torch.var_mean(values.to(wide), _other_dimensions(values), correction=0)
    group.all_gather(table.unbind())
    counts, means, variances = table.unbind(1)
    count = counts.sum(0)
    # On a GPU, this would wait for the device in every layer. There the step is skipped as not finite.
    if not policy_for(count.device).defer_host_reads and count[0] == 1:
        raise BadInput(
            "BatchNorm got one value a channel over all ranks; use --micro-batch-size 2 or more, or --drop-last"
        )
    mean = (counts * means).sum(0) / count
    variance = (counts * (variances + (means - mean).square())).sum(0) / count
    return count.to(wide), mean.to(wide), variance.to(wide)


class _Normalise(torch.autograd.Function):
    """Normalises with statistics from all ranks, and all-reduces their gradients in backward."""

    @staticmethod
    def forward(
        context: Any, values: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any
    ) -> Tensor:
        mean, variance, eps, context.count, context.group, context.dummy = rest
        context.save_for_backward(values, weight, mean, torch.rsqrt(variance + eps))
        weight, bias = (None if each is None else each.to(mean.dtype) for each in (weight, bias))
        return functional.batch_norm(values, mean, variance, weight, bias, False, 0.0, eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, weight, mean, inverse = context.saved_tensors
        if _has_kernels(values):
            return *_gradients_by_kernels(context, _dense(gradient)), *[None] * 6
        dimensions, by_channel = _other_dimensions(values), (-1, *[1] * (values.ndim - 2))
        gradient = gradient.to(mean.dtype)
        normal = (values - mean.view(by_channel)).mul_(inverse.view(by_channel))
        own = torch.stack([(gradient * normal).sum(dimensions), gradient.sum(dimensions)])
        of_values = None
        if context.needs_input_grad[0]:
            context.group.all_reduce(sums := own.clone())
            along, level = (each.view(by_channel) for each in sums / context.count)
            # A dummy micro-batch had no part in the statistics.
            gain = (inverse if weight is None else inverse * weight) * (not context.dummy)
            of_values = normal.mul_(-along).add_(gradient).sub_(level).mul_(gain.view(by_channel))
        of_weight, of_bias = (own[place] if context.needs_input_grad[place + 1] else None for place in (0, 1))
        return of_values, of_weight, of_bias, *[None] * 6


def _gradients_by_kernels(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    values, weight, mean, inverse = context.saved_tensors
    gain = torch.ones_like(mean) if weight is None else weight.to(mean.dtype)
    *own, of_weight, of_bias = torch.batch_norm_backward_reduce(
        gradient, values, mean, inverse, gain, True, True, True
    )
    of_values = None
    if context.needs_input_grad[0]:
        context.group.all_reduce(sums := torch.stack(own))
        # The kernel divides by a count of 32 bits. It gets means instead, and a dummy micro-batch gets no gain.
        one = torch.ones(1, dtype=torch.int32, device=values.device)
        level, along = sums / context.count
        of_values = torch.batch_norm_backward_elemt(
            gradient, values, mean, inverse, gain * (not context.dummy), level, along, one
        )
    return of_values, *(
        each if context.needs_input_grad[place] else None for place, each in [(1, of_weight), (2, of_bias)]
    )
