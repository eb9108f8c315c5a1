"""Run a public collective under a single autograd node, however many tensors it carries.

Every rank then runs exactly one backward collective for the call, whichever of the results its own loss uses.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from oarlock.comm.api import scope
from oarlock.comm.api.consistency import CollectiveCall, Fingerprint, check_consistent
from oarlock.comm.api.ops import CollectiveOp
from oarlock.errors import BadInput

_TensorMeta = tuple[torch.Size, torch.dtype, torch.device]


def run(
    call: CollectiveCall, make_op: Callable[[str], CollectiveOp], senders: Sequence[int]
) -> dict[str, list[Tensor]]:
    """Run `make_op(path)` for each path of the call's pytree, and return the results by path.

    A result requires a gradient on all ranks if its input does on any of `senders`.
    """
    ops = {path: make_op(path) for path in call.kinds}
    if call.group.size == 1:
        return {path: [tensor.clone() for tensor in call.tensors[path]] for path in ops}
    differentiable = sorted({path for rank in senders for path in call.fingerprints[rank].requires_grad})
    results = {}
    # Autocast would change the dtypes that the ranks have agreed on.
    with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext():
        with torch.no_grad():
            for path in sorted(ops.keys() - set(differentiable)):
                results[path] = _forward(ops[path], call.tensors.get(path, []), call.is_dummy)[0]
        if differentiable:
            inputs = [call.tensors.get(path, []) for path in differentiable]
            node = _Node(call, [ops[path] for path in differentiable], inputs)
            # This brings a rank into the backward pass even if its own inputs need no gradient.
            anchor = torch.empty(0, requires_grad=True)
            outputs = _Collective.apply(node, anchor, *itertools.chain(*inputs))
            results.update(zip(differentiable, _regrouped(outputs, node.outputs), strict=True))
    return results


def _forward(
    op: CollectiveOp, inputs: list[Tensor], is_dummy: bool
) -> tuple[list[Tensor], list[_TensorMeta]]:
    """Run one op. Returns its results, and the metadata of the gradients that its backward function takes."""
    results = op.forward(inputs)
    metas = _metas(results)
    return op.for_dummy(inputs, results) if is_dummy else results, metas


def _metas(tensors: Iterable[Tensor]) -> list[_TensorMeta]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]


def _zeros(metas: Iterable[_TensorMeta]) -> list[Tensor]:
    return [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in metas]


def _regrouped(tensors: Iterable[Tensor], like: Sequence[Sequence[object]]) -> list[list[Tensor]]:
    """Split a flat sequence into lists with the lengths of those in `like`."""
    rest = iter(tensors)
    return [list(itertools.islice(rest, len(each))) for each in like]


class _Node:
    """The state of one differentiable call. It keeps the inputs' shapes and dtypes, but not the inputs."""

    def __init__(self, call: CollectiveCall, ops: list[CollectiveOp], inputs: list[list[Tensor]]) -> None:
        self._group, self._ops, self._is_dummy = call.group, ops, call.is_dummy
        self._name = f"the backward pass of {call.name} (collective number {call.number})"
        self._absent = [
            rank for rank, fingerprint in enumerate(call.fingerprints) if not fingerprint.grad_enabled
        ]
        self._inputs = [_metas(each) for each in inputs]
        self.outputs: list[list[_TensorMeta]] = []
        scope.current().due_in_backward += 1

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = []
        for op, own in zip(self._ops, _regrouped(inputs, self._inputs), strict=True):
            results, metas = _forward(op, own, self._is_dummy)
            outputs += results
            self.outputs.append(metas)
        return outputs

    def backward(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        if self._absent:
            raise BadInput(
                f"{self._name} needs rank {self._absent[0]}, which made the call under torch.no_grad(); "
                "enable gradients on all ranks, or detach the input"
            )
        scope.current().due_in_backward -= 1
        check_consistent(self._group, Fingerprint(self._name))
        returned = []
        for index, own in enumerate(_regrouped(gradients, self.outputs)):
            if self._is_dummy:
                # A dummy micro-batch's gradients are zero times something, which may be NaN, so send true zeros.
                self._ops[index].backward(_zeros(self.outputs[index]))
                returned += _zeros(self._inputs[index])
            else:
                returned += self._ops[index].backward(own)
        return returned


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, node: _Node, _anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        context.node = node
        return tuple(node.forward(inputs))

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *context.node.backward(gradients)
