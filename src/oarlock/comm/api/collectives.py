"""The public collectives for tensors, and nested lists, tuples and dicts of them.

They return new tensors, and a mistake on one rank raises on every rank. Gradients are those of the sum of
all ranks' losses.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from oarlock.comm.api import autograd, ops, pytree, scope
from oarlock.comm.api.consistency import Call, outside_graphs
from oarlock.comm.compression import codecs
from oarlock.errors import BadInput, suggest

Nest = TypeVar("Nest")
Op = Literal["sum", "mean", "max", "min"]
Algorithm = Literal["auto", "ring"]
Compression = Literal["fp16", "bf16", "int8"]

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int32, torch.int64)
_COMPLEX = (torch.complex64, torch.complex128)
_DTYPES = {
    "sum": (*_FLOATS, *_COMPLEX, *_INTEGERS),
    "mean": (*_FLOATS, *_COMPLEX),
    "max": (*_FLOATS, *_INTEGERS, torch.int16, torch.bool),
    "min": (*_FLOATS, *_INTEGERS, torch.int16, torch.bool),
}


def rank(group: ProcessGroup | None = None) -> int:
    """This process's place in the group; by default, among the data-parallel ranks."""
    return scope.current(group).group.rank


def size(group: ProcessGroup | None = None) -> int:
    """The number of ranks in the group; by default, of data-parallel ranks."""
    return scope.current(group).group.size


@outside_graphs
def barrier(*, group: ProcessGroup | None = None) -> None:
    """Wait until all ranks have come here."""
    with Call("barrier", group):
        pass


@outside_graphs
def all_reduce(
    tensor: Nest,
    op: Op = "sum",
    *,
    algorithm: Algorithm = "auto",
    compress: Compression | None = None,
    group: ProcessGroup | None = None,
) -> Nest:
    """Combine the ranks' tensors element by element. All ranks get the same bits, and gradients flow back.

    `compress` rounds what travels, forward and backward, and implies the ring.
    """
    with Call("all_reduce", group, op=op, algorithm=algorithm, compress=compress) as call:
        call.bring([tensor])
        _check_op(call, op)
        wire = _wire(call, op, algorithm, compress)
    return _like(tensor, autograd.run(call, lambda path: ops.all_reduce(call, path, op, wire), call.real))


@outside_graphs
def reduce(
    tensor: Nest, destination: int = 0, op: Op = "sum", *, group: ProcessGroup | None = None
) -> Nest | None:
    """As `all_reduce`, on `destination`. None on the other ranks."""
    with Call("reduce", group, destination=destination, op=op) as call:
        call.check_place("destination", destination)
        call.bring([tensor])
        _check_op(call, op)
        _refuse_gradients(call)
    results = autograd.run(call, lambda path: ops.all_reduce(call, path, op), call.real)
    return _like(tensor, results) if call.group.rank == destination else None


@outside_graphs
def reduce_scatter(
    tensor: Nest, op: Op = "sum", *, rows: int | None = None, group: ProcessGroup | None = None
) -> Nest:
    """This rank's rows of what `all_reduce` gives. Gradients flow back.

    Each rank takes the next `rows` rows. By default they are shared out as by `tensor_split`.
    """
    with Call("reduce_scatter", group, op=op) as call:
        call.bring([_with_rows(tensor)])
        _check_op(call, op)
        if rows is not None and not (isinstance(rows, int) and rows >= 0):
            raise BadInput(f"rows={rows!r} is not a number of rows; use an int from 0 up, or None")
        call.mine.detail = rows
    return _like(tensor, autograd.run(call, lambda path: ops.reduce_scatter(call, path, op), call.real))


@outside_graphs
def all_gather(tensor: Nest, *, group: ProcessGroup | None = None) -> Nest:
    """Concatenate along dimension 0 in rank order. Lengths may differ, and gradients flow back."""
    with Call("all_gather", group) as call:
        call.bring([_with_rows(tensor)])
    return _like(tensor, autograd.run(call, lambda path: ops.all_gather(call, path), call.real))


@outside_graphs
def gather(tensor: Nest, destination: int = 0, *, group: ProcessGroup | None = None) -> Nest | None:
    """As `all_gather`, on `destination`. None on the other ranks."""
    with Call("gather", group, destination=destination) as call:
        call.check_place("destination", destination)
        call.bring([_with_rows(tensor)])
        _refuse_gradients(call)
    results = autograd.run(call, lambda path: ops.gather(call, path, destination), call.real)
    return _like(tensor, results) if call.group.rank == destination else None


@outside_graphs
def broadcast(tensor: Nest | None = None, source: int = 0, *, group: ProcessGroup | None = None) -> Nest:
    """The source's tensors. The other ranks may pass None. Gradients flow back to the source."""
    with Call("broadcast", group, source=source) as call:
        call.check_place("source", source)
        if tensor is not None or call.group.rank == source:
            call.bring([tensor])
            call.mine.detail = pytree.outline(tensor)
    call.require_real(source)
    results = autograd.run(call, lambda path: ops.broadcast(call, path, source), [source])
    nest: Any = pytree.from_outline(call.offers[source].detail) if tensor is None else tensor
    return _like(nest, results)  # type: ignore[no-any-return]


@outside_graphs
def scatter(
    tensors: Sequence[Nest] | None = None, source: int = 0, *, group: ProcessGroup | None = None
) -> Nest:
    """This rank's entry of the source's list. The other ranks may pass None. Gradients flow back."""
    with Call("scatter", group, source=source) as call:
        call.check_place("source", source)
        if tensors is not None or call.group.rank == source:
            call.check_one_for_each_rank(tensors)
            call.bring(tensors or ())
            call.mine.detail = [pytree.outline(entry) for entry in tensors or ()]
    call.require_real(source)
    results = autograd.run(call, lambda path: ops.all_to_all(call, path, [source]), [source])
    place = call.group.rank
    nest: Nest = pytree.from_outline(call.offers[source].detail[place]) if tensors is None else tensors[place]
    return _like(nest, results, source)


@outside_graphs
def all_to_all(tensors: Sequence[Nest], *, group: ProcessGroup | None = None) -> list[Nest]:
    """Send entry i to rank i, and get a list of what each rank sent here. Gradients flow back."""
    with Call("all_to_all", group) as call:
        call.check_one_for_each_rank(tensors)
        call.bring(tensors)
    results = autograd.run(call, lambda path: ops.all_to_all(call, path, call.real), call.real)
    return [_like(entry, results, sender) for sender, entry in enumerate(tensors)]


def _like(nest: Nest, results: dict[str, list[Tensor]], index: int = 0) -> Nest:
    filled: Nest = pytree.mapped(nest, lambda path, _: results[path][index])
    return filled


def _with_rows(nest: Any) -> Any:
    """A scalar is one row."""
    return pytree.mapped(
        nest, lambda _, leaf: leaf[None] if isinstance(leaf, Tensor) and not leaf.ndim else leaf
    )


def _check_op(call: Call, op: str) -> None:
    if op not in get_args(Op):
        raise BadInput(f"there is no op {op!r}{suggest(str(op), get_args(Op))}")
    _check_dtypes(call, f"op={op!r}", _DTYPES[op])


def _check_dtypes(call: Call, user: str, dtypes: Sequence[torch.dtype]) -> None:
    for path, (tensor,) in call.tensors.items():
        if tensor.dtype not in dtypes:
            choices = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            raise BadInput(
                f"{user} cannot take {tensor.dtype}; convert {pytree.named(path)} to one of {choices}"
            )


def _wire(call: Call, op: str, algorithm: str, compress: str | None) -> codecs.Wire | None:
    """None, unless the ring is asked for."""
    if algorithm not in get_args(Algorithm):
        raise BadInput(f"there is no algorithm {algorithm!r}{suggest(str(algorithm), get_args(Algorithm))}")
    if compress not in (None, *get_args(Compression)):
        raise BadInput(f"there is no compression {compress!r}{suggest(str(compress), get_args(Compression))}")
    if algorithm != "ring" and compress is None:
        return None
    if op not in ("sum", "mean"):
        raise BadInput(f"the ring only adds; for op={op!r}, leave out algorithm= and compress=")
    _check_dtypes(call, "the ring", _FLOATS)
    return codecs.BY_NAME[compress] if compress else codecs.EXACT


def _refuse_gradients(call: Call) -> None:
    if call.mine.requires_grad:
        raise BadInput(
            f"{pytree.named(call.mine.requires_grad[0])} requires a gradient, which ranks that get None cannot "
            f"take part in; detach it, or use all_{call.name}"
        )
