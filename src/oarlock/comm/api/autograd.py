"""Run a collective's moves under one autograd node, so that every rank has one backward step for it,
whichever of the tensors its own loss uses."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from oarlock.comm.api.consistency import Call, Offer, agree
from oarlock.comm.api.ops import Move
from oarlock.errors import BadInput

_Blank = tuple[torch.Size, torch.dtype, torch.device]


def run(call: Call, move_at: Callable[[str], Move], senders: Sequence[int]) -> dict[str, list[Tensor]]:
    """The results at each path. They require a gradient on all ranks if an input does on one of `senders`."""
    moves = {path: move_at(path) for path in call.kinds}
    if call.group.size == 1:
        return {path: [tensor.clone() for tensor in call.tensors[path]] for path in moves}
    learning = sorted({path for rank in senders for path in call.offers[rank].requires_grad})
    results = {}
    # Autocast would change the dtypes that the ranks have agreed on.
    with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext():
        with torch.no_grad():
            for path in sorted(moves.keys() - set(learning)):
                results[path] = _forward(moves[path], call.tensors.get(path, []), call.is_filler)[0]
        if learning:
            inputs = [call.tensors.get(path, []) for path in learning]
            node = _Node(call, [moves[path] for path in learning], inputs)
            # This brings a rank into the backward pass even if its own inputs need no gradient.
            anchor = torch.empty(0, requires_grad=True)
            outputs = _Collective.apply(node, anchor, *itertools.chain(*inputs))
            results.update(zip(learning, _regrouped(outputs, node.outputs), strict=True))
    return results


def _forward(move: Move, inputs: list[Tensor], is_filler: bool) -> tuple[list[Tensor], list[_Blank]]:
    """The results, and the form of the gradients that the move's backward step takes."""
    results = move.forward(inputs)
    blanks = _blanks(results)
    return move.for_filler(inputs, results) if is_filler else results, blanks


def _blanks(tensors: Iterable[Tensor]) -> list[_Blank]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]


def _zeros(blanks: Iterable[_Blank]) -> list[Tensor]:
    return [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in blanks]


def _regrouped(tensors: Iterable[Tensor], like: Sequence[Sequence[object]]) -> list[list[Tensor]]:
    rest = iter(tensors)
    return [list(itertools.islice(rest, len(each))) for each in like]


class _Node:
    """What the backward step needs, which is none of the inputs."""

    def __init__(self, call: Call, moves: list[Move], inputs: list[list[Tensor]]) -> None:
        self._group, self._moves, self._is_filler = call.group, moves, call.is_filler
        self._name = f"the backward pass of {call.name} (collective number {call.number})"
        self._absent = [rank for rank, offer in enumerate(call.offers) if not offer.grad_enabled]
        self._inputs = [_blanks(each) for each in inputs]
        self.outputs: list[list[_Blank]] = []

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = []
        for move, own in zip(self._moves, _regrouped(inputs, self._inputs), strict=True):
            results, blanks = _forward(move, own, self._is_filler)
            outputs += results
            self.outputs.append(blanks)
        return outputs

    def backward(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        if self._absent:
            raise BadInput(
                f"{self._name} needs rank {self._absent[0]}, which made the call under torch.no_grad(); "
                "enable gradients on all ranks, or detach the input"
            )
        agree(self._group, Offer(self._name))
        returned = []
        for index, own in enumerate(_regrouped(gradients, self.outputs)):
            if self._is_filler:
                # Its gradients are zero times something, which may be NaN.
                self._moves[index].backward(_zeros(self.outputs[index]))
                returned += _zeros(self._inputs[index])
            else:
                returned += self._moves[index].backward(own)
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
