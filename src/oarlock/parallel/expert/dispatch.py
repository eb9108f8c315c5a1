"""Send each token to the ranks that hold its experts, and bring their outputs back.

A layer costs three all-to-alls: the counts, the tokens and the outputs, of which backward repeats the last two. The
host reads the counts once, since they size the transfers. No expert has a capacity, so no token is dropped.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from oarlock.comm import traceable
from oarlock.comm.api import scope
from oarlock.comm.group import Group
from oarlock.errors import BadInput, listing
from oarlock.parallel.expert.adapters import ADAPTERS, adapted_weights
from oarlock.parallel.expert.modules import Kind, Routed, count_rows, find_experts
from oarlock.parallel.expert.products import Groups, compute_dtype, has_values, run_experts
from oarlock.parallel.wrapping import wrap_forward
from oarlock.shards import Span


def spans(count: int, ranks: int) -> list[Span]:
    """Return each rank's range of experts. Their counts differ by one at most."""
    return list(itertools.pairwise(count * rank // ranks for rank in range(ranks + 1)))


def check_in_step(place: str, group: Group) -> None:
    """Check that all ranks are at the same layer, or tokens would reach the wrong experts. Only the hosts wait."""
    if not group.agree(place):
        places = sorted(set(group.all_gather_json(place)))
        raise BadInput(
            f"under ep all ranks must run the same mixtures, and they reached {listing(places)} "
            "at once; switch off what skips layers, such as LayerDrop, or use dp or zero=1 without ep"
        )


def dispatch_in(path: str, experts: nn.Module, kind: Kind, group: Group) -> None:
    """Replace the `forward` of `experts`, which will hold this rank's span of them."""

    def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _dispatch(path, kind, group, module, *args, **kwargs)

    wrap_forward(experts, lambda _: run)


def assume_even_load(model: nn.Module) -> None:
    """Let a whole mixture run on meta or fake tensors, whose routing cannot be read."""
    for path, kind in find_experts(model).items():
        dispatch_in(path, model.get_submodule(path), kind, Group())


# Sizes change with every call, and each would cost a graph.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _dispatch(path: str, kind: Kind, group: Group, experts: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    routed, shares = kind.routed(*args, **kwargs), spans(kind.count, group.size)
    (tokens, top_k), local = routed.choices.shape, shares[group.rank][1] - shares[group.rank][0]
    choices = routed.choices.reshape(-1)
    if scope.current().dummy:
        choices = torch.full_like(choices, kind.count)
    outgoing = count_rows(choices, kind.count)
    if has_values(choices):
        check_in_step(path, group)
    # [ranks * local]: the rows from each rank for each of this rank's experts
    incoming = traceable.all_to_all(outgoing, group, [b - a for a, b in shares], [local] * group.size)
    if has_values(choices):
        counts = torch.cat([outgoing, incoming]).tolist()
    else:
        counts = _even_counts(kind, routed, shares[group.rank], group.size)
    sent = [sum(counts[start:stop]) for start, stop in shares]
    by_rank = [counts[start : start + local] for start in range(kind.count, len(counts), local)]
    received = list(map(sum, by_rank))

    order = choices.argsort(stable=True)
    rows = routed.rows.to(compute_dtype(experts)).index_select(0, order[: sum(sent)] // top_k)
    rows = traceable.all_to_all(rows, group, sent, received)
    adapted = adapted_weights(experts, kwargs.get(ADAPTERS, ()), shares[group.rank])
    rows = _run_by_expert(
        partial(run_experts, experts, adapted), rows, incoming.view(group.size, local), by_rank
    )
    rows = traceable.all_to_all(rows, group, received, sent)

    if unsent := len(order) - len(rows):
        rows = functional.pad(rows, (0, 0, 0, unsent))
    rows = _Permute.apply(rows, _inverse(order), order).unflatten(0, (tokens, top_k))
    output: Tensor = (rows if routed.weights is None else rows * routed.weights[..., None]).sum(1)
    return output.to(routed.rows.dtype)


def _even_counts(kind: Kind, routed: Routed, mine: Span, ranks: int) -> list[int]:
    """Return the counts that an even load would send to each expert and bring to this rank's, for fake tensors."""
    outgoing = [stop - start for start, stop in spans(kind.expected_rows(routed), kind.count)]
    return outgoing + outgoing[slice(*mine)] * ranks


def _run_by_expert(
    run: Callable[[Tensor, Groups], Tensor], rows: Tensor, incoming: Tensor, by_rank: Sequence[Sequence[int]]
) -> Tensor:
    """Sort the rows by expert, run them, and restore their order, which is by rank and then by expert."""
    ranks, local = incoming.shape
    owners = torch.arange(local, device=rows.device).repeat(ranks)
    owners, order = owners.repeat_interleave(incoming.flatten(), output_size=len(rows)).sort(stable=True)
    sizes = list(map(sum, zip(*by_rank, strict=True)))
    groups, back = Groups(sizes, incoming.sum(0).cumsum(0, dtype=torch.int32), owners), _inverse(order)
    output: Tensor = _Permute.apply(run(_Permute.apply(rows, order, back), groups), back, order)
    return output


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


class _Permute(torch.autograd.Function):
    """`rows[order]`. Its gradient is a gather too, where autograd's own would add rows into zeros."""

    @staticmethod
    def forward(context: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        context.save_for_backward(order, inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        order, inverse = context.saved_tensors
        return _Permute.apply(gradient, inverse, order), None, None
