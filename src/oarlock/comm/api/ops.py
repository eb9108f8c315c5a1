"""What each collective does with the tensors at one path, and the adjoint of that for the backward pass.

Making a move checks the shapes, alike on all ranks, so that every refusal comes before any transfer.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from oarlock.comm.api import functional, pytree
from oarlock.comm.api.consistency import Call
from oarlock.comm.compression.codecs import Wire
from oarlock.errors import BadInput

Step = Callable[[list[Tensor]], list[Tensor]]


@dataclass(frozen=True)
class Move:
    forward: Step
    backward: Step
    for_filler: Callable[[list[Tensor], list[Tensor]], list[Tensor]] = lambda own, results: results
    """A filler's loss counts for nothing, but the code that computes it expects results that fit its inputs."""


def all_reduce(call: Call, path: str, op: str, wire: Wire | None = None) -> Move:
    group, shape = call.group, call.common_shape(path)

    def for_filler(own: list[Tensor], results: list[Tensor]) -> list[Tensor]:
        return results if own[0].shape == results[0].shape else [own[0].clone()]

    if op in ("max", "min"):
        return Move(*_extreme(call, path, shape, op), for_filler)

    add_up = _adding(call, shape, op, lambda term: functional.summed(group, term, wire))
    return Move(add_up, add_up, for_filler)


def _adding(call: Call, shape: list[int], op: str, sum_over_ranks: Callable[[Tensor], Tensor]) -> Step:
    count, is_filler = len(call.real), call.is_filler

    def add_up(terms: list[Tensor]) -> list[Tensor]:
        term = terms[0].new_zeros(shape) if is_filler else terms[0]
        if op == "sum":
            return [sum_over_ranks(term)]
        # The sum may overflow 16 bits where the mean does not.
        wide = term.to(torch.promote_types(term.dtype, torch.float32))
        return [sum_over_ranks(wide).div_(count).to(term.dtype)]

    return add_up


def _extreme(call: Call, path: str, shape: list[int], op: str) -> tuple[Step, Step]:
    """Each rank compares one share. The backends' own maximum may lose a NaN."""
    group, real, is_filler = call.group, call.real, call.is_filler
    lengths = functional.even_shares(math.prod(shape), range(group.size), group.size)
    learns = any(path in offer.requires_grad for offer in call.offers)
    won: list[Tensor] = []

    def forward(terms: list[Tensor]) -> list[Tensor]:
        term = terms[0].new_zeros(shape) if is_filler else terms[0]
        shares = functional.exchanged(
            group, term.reshape(-1).split(lengths), [[lengths[group.rank]]] * group.size
        )
        rivals = torch.stack([shares[rank] for rank in real])
        best = functional.joined(group, rivals.amax(0) if op == "max" else rivals.amin(0), lengths).view(
            shape
        )
        if learns:
            won.append((term == best) & (not is_filler))
        return [best.clone()]

    def backward(gradients: list[Tensor]) -> list[Tensor]:
        # As in torch.amax, ties share the gradient.
        total, ties = functional.summed(group, torch.stack([gradients[0], won[0].to(gradients[0].dtype)]))
        return [total * won[0] / ties]

    return forward, backward


def reduce_scatter(call: Call, path: str, op: str) -> Move:
    group, shape, count = call.group, call.common_shape(path), len(call.real)
    lengths = _shares(call, path, shape[0])
    stand_in = max(lengths) if call.mine.detail is None else call.mine.detail

    def for_filler(own: list[Tensor], _results: list[Tensor]) -> list[Tensor]:
        return [own[0][:stand_in].clone()]

    if op in ("max", "min"):
        compare, to_winners = _extreme(call, path, shape, op)

        def spread(gradients: list[Tensor]) -> list[Tensor]:
            whole = gradients[0].new_zeros(shape)
            whole.split(lengths)[group.rank].copy_(gradients[0])
            return to_winners([whole])

        return Move(lambda terms: [compare(terms)[0].split(lengths)[group.rank].clone()], spread, for_filler)

    forward = _adding(call, shape, op, lambda term: functional.share_of_sum(group, term, lengths))

    def backward(gradients: list[Tensor]) -> list[Tensor]:
        return [functional.joined(group, gradients[0] / count if op == "mean" else gradients[0], lengths)]

    return Move(forward, backward, for_filler)


def _shares(call: Call, path: str, rows: int) -> list[int]:
    asked = [call.offers[rank].detail for rank in call.real]
    if all(each is None for each in asked):
        return functional.even_shares(rows, call.real, call.group.size)
    if None in asked or sum(asked) != rows:
        raise BadInput(
            f"reduce_scatter got rows={asked} from the ranks, and {pytree.named(path)} has {rows}; give rows= "
            "on all ranks or none, and make them add up"
        )
    return [offer.detail if rank in call.real else 0 for rank, offer in enumerate(call.offers)]


def _rows(call: Call, path: str) -> tuple[list[int], Callable[[Tensor], Tensor]]:
    """How many rows each rank adds, and a function that takes this rank's from its input."""
    row, is_filler = call.common_shape(path, first_may_differ=True)[1:], call.is_filler
    lengths = [offer.shapes[path][0][0] if rank in call.real else 0 for rank, offer in enumerate(call.offers)]
    return lengths, lambda own: own.new_empty((0, *row)) if is_filler or not len(own) else own


def all_gather(call: Call, path: str) -> Move:
    group, real, own_shape = call.group, call.real, call.mine.shapes[path][0]
    lengths, rows_of = _rows(call, path)

    def backward(gradients: list[Tensor]) -> list[Tensor]:
        share = functional.share_of_sum(group, gradients[0], lengths)
        return [share if len(share) else share.new_zeros(own_shape)]

    def for_filler(own: list[Tensor], results: list[Tensor]) -> list[Tensor]:
        if own[0].shape[1:] != results[0].shape[1:]:
            return [own[0].clone()]
        # Its own rows stand in for every filler's, so that places worked out from rank() are in range.
        parts = results[0].split(lengths)
        return [torch.cat([part if rank in real else own[0] for rank, part in enumerate(parts)])]

    return Move(lambda own: [functional.joined(group, rows_of(own[0]), lengths)], backward, for_filler)


def gather(call: Call, path: str, destination: int) -> Move:
    group, (lengths, rows_of) = call.group, _rows(call, path)

    def forward(own: list[Tensor]) -> list[Tensor]:
        rows = rows_of(own[0])
        sent = [rows if rank == destination else rows[:0] for rank in range(group.size)]
        shapes = [[length * (group.rank == destination), *rows.shape[1:]] for length in lengths]
        return [torch.cat(functional.exchanged(group, sent, shapes))]

    return Move(forward, _no_gradient)


def _no_gradient(_gradients: list[Tensor]) -> list[Tensor]:
    raise AssertionError("inputs that require a gradient were refused")


def _nothing(call: Call, path: str) -> Tensor:
    """An empty tensor of the path's dtype, on this rank's device of the path's type."""
    if path in call.tensors:
        return call.tensors[path][0].new_empty(0)
    dtype, device = call.kinds[path]
    return torch.empty(0, dtype=getattr(torch, dtype.removeprefix("torch.")), device=device)


def broadcast(call: Call, path: str, source: int) -> Move:
    group, shape, nothing = call.group, call.offers[source].shapes[path][0], _nothing(call, path)
    own_shapes = call.mine.shapes.get(path, [])

    def forward(own: list[Tensor]) -> list[Tensor]:
        return [
            functional.copied(group, own[0] if group.rank == source else nothing.new_empty(shape), source)
        ]

    def backward(gradients: list[Tensor]) -> list[Tensor]:
        total = functional.summed(group, gradients[0])
        return [total] if group.rank == source else [total.new_zeros(each) for each in own_shapes]

    return Move(forward, backward)


def all_to_all(call: Call, path: str, senders: list[int]) -> Move:
    """A scatter has one sender. What comes from a rank that does not send has no rows."""
    group, nothing, own_shapes = call.group, _nothing(call, path), call.mine.shapes.get(path, [])
    sends, row = group.rank in senders, call.offers[senders[0]].shapes[path][group.rank][1:]
    shapes = [
        offer.shapes[path][group.rank] if rank in senders else [0, *row]
        for rank, offer in enumerate(call.offers)
    ]

    def backward(gradients: list[Tensor]) -> list[Tensor]:
        returned = functional.exchanged(group, gradients, own_shapes if sends else [[0]] * group.size)
        return returned if sends else [nothing.new_zeros(shape) for shape in own_shapes]

    def for_filler(own: list[Tensor], results: list[Tensor]) -> list[Tensor]:
        if own:
            results[group.rank] = own[group.rank].clone()
        return results

    return Move(
        lambda own: functional.exchanged(group, own if sends else [nothing] * group.size, shapes),
        backward,
        for_filler,
    )
