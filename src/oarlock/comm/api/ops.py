"""The forward and backward functions of each collective, for the tensors at one path of a pytree.

Building an op checks the shapes in the same way on all ranks, so every error is raised before any data moves. A
rank with a dummy micro-batch takes part, but adds no rows and no terms.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from oarlock.comm.api import functional, pytree
from oarlock.comm.api.consistency import CollectiveCall
from oarlock.comm.compression.codecs import Codec
from oarlock.errors import BadInput

Step = Callable[[list[Tensor]], list[Tensor]]


@dataclass(frozen=True)
class CollectiveOp:
    """A collective and its adjoint. Each maps a list of tensors to a list of tensors."""

    forward: Step
    backward: Step
    for_dummy: Callable[[list[Tensor], list[Tensor]], list[Tensor]] = lambda own, results: results
    """Adapts the results for a dummy micro-batch. Its loss has no weight, but its code needs shapes that fit."""


def all_reduce(call: CollectiveCall, path: str, op: str, codec: Codec | None = None) -> CollectiveOp:
    group, shape = call.group, call.common_shape(path)

    def for_dummy(own: list[Tensor], results: list[Tensor]) -> list[Tensor]:
        return results if own[0].shape == results[0].shape else [own[0].clone()]

    if op in ("max", "min"):
        return CollectiveOp(*_max_or_min(call, path, shape, op), for_dummy)

    add_up = _adding(call, shape, op, lambda term: functional.all_reduce(group, term, codec))
    return CollectiveOp(add_up, add_up, for_dummy)


def _adding(
    call: CollectiveCall, shape: list[int], op: str, sum_over_ranks: Callable[[Tensor], Tensor]
) -> Step:
    """The function for "sum" or "mean" over the real ranks."""
    count, is_dummy = len(call.real_ranks), call.is_dummy

    def add_up(terms: list[Tensor]) -> list[Tensor]:
        term = terms[0].new_zeros(shape) if is_dummy else terms[0]
        if op == "sum":
            return [sum_over_ranks(term)]
        # The sum may overflow 16 bits where the mean does not.
        wide = term.to(torch.promote_types(term.dtype, torch.float32))
        return [sum_over_ranks(wide).div_(count).to(term.dtype)]

    return add_up


def _max_or_min(call: CollectiveCall, path: str, shape: list[int], op: str) -> tuple[Step, Step]:
    """Forward and backward of "max" or "min".

    Each rank compares one shard of all ranks' values itself, because the back ends' own maximum may lose a NaN.
    """
    group, real_ranks, is_dummy = call.group, call.real_ranks, call.is_dummy
    lengths = functional.even_shares(math.prod(shape), range(group.size), group.size)
    needs_grad = any(path in fingerprint.requires_grad for fingerprint in call.fingerprints)
    won: list[Tensor] = []

    def forward(terms: list[Tensor]) -> list[Tensor]:
        term = terms[0].new_zeros(shape) if is_dummy else terms[0]
        shares = functional.all_to_all(
            group, term.reshape(-1).split(lengths), [[lengths[group.rank]]] * group.size
        )
        rivals = torch.stack([shares[rank] for rank in real_ranks])
        best = functional.all_gather(group, rivals.amax(0) if op == "max" else rivals.amin(0), lengths).view(
            shape
        )
        if needs_grad:
            won.append((term == best) & (not is_dummy))
        return [best.clone()]

    def backward(gradients: list[Tensor]) -> list[Tensor]:
        # As in torch.amax, ties share the gradient.
        total, ties = functional.all_reduce(group, torch.stack([gradients[0], won[0].to(gradients[0].dtype)]))
        return [total * won[0] / ties]

    return forward, backward


def reduce_scatter(call: CollectiveCall, path: str, op: str) -> CollectiveOp:
    group, shape, count = call.group, call.common_shape(path), len(call.real_ranks)
    lengths = _shares(call, path, shape[0])
    dummy_rows = max(lengths) if call.local.detail is None else call.local.detail

    def for_dummy(own: list[Tensor], _results: list[Tensor]) -> list[Tensor]:
        return [own[0][:dummy_rows].clone()]

    if op in ("max", "min"):
        compare, to_winners = _max_or_min(call, path, shape, op)

        def to_full(gradients: list[Tensor]) -> list[Tensor]:
            full = gradients[0].new_zeros(shape)
            full.split(lengths)[group.rank].copy_(gradients[0])
            return to_winners([full])

        return CollectiveOp(
            lambda terms: [compare(terms)[0].split(lengths)[group.rank].clone()], to_full, for_dummy
        )

    forward = _adding(call, shape, op, lambda term: functional.reduce_scatter(group, term, lengths))

    def backward(gradients: list[Tensor]) -> list[Tensor]:
        return [functional.all_gather(group, gradients[0] / count if op == "mean" else gradients[0], lengths)]

    return CollectiveOp(forward, backward, for_dummy)


def _shares(call: CollectiveCall, path: str, rows: int) -> list[int]:
    """How many rows each rank gets from a reduce-scatter."""
    asked = [call.fingerprints[rank].detail for rank in call.real_ranks]
    if all(each is None for each in asked):
        return functional.even_shares(rows, call.real_ranks, call.group.size)
    if None in asked or sum(asked) != rows:
        raise BadInput(
            f"reduce_scatter got rows={asked} from the ranks, and {pytree.named(path)} has {rows}; give rows= "
            "on all ranks or none, and make them add up"
        )
    return [
        fingerprint.detail if rank in call.real_ranks else 0
        for rank, fingerprint in enumerate(call.fingerprints)
    ]


def _rows(call: CollectiveCall, path: str) -> tuple[list[int], Callable[[Tensor], Tensor]]:
    """How many rows each rank adds to a gather, and a function that takes this rank's from its input."""
    row, is_dummy = call.common_shape(path, first_may_differ=True)[1:], call.is_dummy
    lengths = [
        fingerprint.shapes[path][0][0] if rank in call.real_ranks else 0
        for rank, fingerprint in enumerate(call.fingerprints)
    ]
    return lengths, lambda own: own.new_empty((0, *row)) if is_dummy or not len(own) else own


def all_gather(call: CollectiveCall, path: str) -> CollectiveOp:
    group, real_ranks, own_shape = call.group, call.real_ranks, call.local.shapes[path][0]
    lengths, rows_of = _rows(call, path)

    def backward(gradients: list[Tensor]) -> list[Tensor]:
        share = functional.reduce_scatter(group, gradients[0], lengths)
        return [share if len(share) else share.new_zeros(own_shape)]

    def for_dummy(own: list[Tensor], results: list[Tensor]) -> list[Tensor]:
        if own[0].shape[1:] != results[0].shape[1:]:
            return [own[0].clone()]
        # Its own rows replace those of every dummy rank, so that indices computed from rank() are in range.
        parts = results[0].split(lengths)
        return [torch.cat([part if rank in real_ranks else own[0] for rank, part in enumerate(parts)])]

    return CollectiveOp(
        lambda own: [functional.all_gather(group, rows_of(own[0]), lengths)], backward, for_dummy
    )


def gather(call: CollectiveCall, path: str, destination: int) -> CollectiveOp:
    group, (lengths, rows_of) = call.group, _rows(call, path)

    def forward(own: list[Tensor]) -> list[Tensor]:
        rows = rows_of(own[0])
        sent = [rows if rank == destination else rows[:0] for rank in range(group.size)]
        shapes = [[length * (group.rank == destination), *rows.shape[1:]] for length in lengths]
        return [torch.cat(functional.all_to_all(group, sent, shapes))]

    return CollectiveOp(forward, _no_gradient)


def _no_gradient(_gradients: list[Tensor]) -> list[Tensor]:
    raise AssertionError("inputs that require a gradient were refused")


def _nothing(call: CollectiveCall, path: str) -> Tensor:
    """An empty tensor of the path's dtype, on this rank's device of the path's type."""
    if path in call.tensors:
        return call.tensors[path][0].new_empty(0)
    dtype, device = call.kinds[path]
    return torch.empty(0, dtype=getattr(torch, dtype.removeprefix("torch.")), device=device)


def broadcast(call: CollectiveCall, path: str, source: int) -> CollectiveOp:
    group, shape, nothing = call.group, call.fingerprints[source].shapes[path][0], _nothing(call, path)
    own_shapes = call.local.shapes.get(path, [])

    def forward(own: list[Tensor]) -> list[Tensor]:
        return [
            functional.broadcast(group, own[0] if group.rank == source else nothing.new_empty(shape), source)
        ]

    def backward(gradients: list[Tensor]) -> list[Tensor]:
        total = functional.all_reduce(group, gradients[0])
        return [total] if group.rank == source else [total.new_zeros(each) for each in own_shapes]

    return CollectiveOp(forward, backward)


def all_to_all(call: CollectiveCall, path: str, senders: list[int]) -> CollectiveOp:
    """An all-to-all in which only `senders` send; a scatter has one. What comes from any other rank has no rows."""
    group, nothing, own_shapes = call.group, _nothing(call, path), call.local.shapes.get(path, [])
    sends, row = group.rank in senders, call.fingerprints[senders[0]].shapes[path][group.rank][1:]
    shapes = [
        fingerprint.shapes[path][group.rank] if rank in senders else [0, *row]
        for rank, fingerprint in enumerate(call.fingerprints)
    ]

    def backward(gradients: list[Tensor]) -> list[Tensor]:
        returned = functional.all_to_all(group, gradients, own_shapes if sends else [[0]] * group.size)
        return returned if sends else [nothing.new_zeros(shape) for shape in own_shapes]

    def for_dummy(own: list[Tensor], results: list[Tensor]) -> list[Tensor]:
        if own:
            results[group.rank] = own[group.rank].clone()
        return results

    return CollectiveOp(
        lambda own: functional.all_to_all(group, own if sends else [nothing] * group.size, shapes),
        backward,
        for_dummy,
    )
