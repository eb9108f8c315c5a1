"""The public collectives for tensors, and for pytrees of them: nested lists, tuples and dicts.

They return new tensors, and a bad argument on one rank raises on every rank. Their gradients are those of the sum
of all ranks' losses.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from oarlock.comm.api import autograd, ops, pytree, scope
from oarlock.comm.api.consistency import CollectiveCall, no_compile
from oarlock.comm.compression import codecs
from oarlock.errors import BadInput, suggest

PyTree = TypeVar("PyTree")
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
    """This process's rank in the group; by default, among the data-parallel ranks."""
    return scope.current(group).group.rank


def size(group: ProcessGroup | None = None) -> int:
    """The number of ranks in the group; by default, of data-parallel ranks."""
    return scope.current(group).group.size


@no_compile
def barrier(*, group: ProcessGroup | None = None) -> None:
    """Wait until all ranks have called this."""
    with CollectiveCall("barrier", group):
        pass


@no_compile
def all_reduce(
    tensor: PyTree,
    op: Op = "sum",
    *,
    algorithm: Algorithm = "auto",
    compress: Compression | None = None,
    group: ProcessGroup | None = None,
) -> PyTree:
    """Reduce the ranks' tensors element by element. All ranks get the same bits, and gradients flow back.

    `compress` rounds the values that are sent, forward and backward, and implies `algorithm="ring"`.
    """
    with CollectiveCall("all_reduce", group, op=op, algorithm=algorithm, compress=compress) as call:
        call.add_inputs([tensor])
        _check_op(call, op)
        codec = _codec(call, op, algorithm, compress)
    return _like(
        tensor, autograd.run(call, lambda path: ops.all_reduce(call, path, op, codec), call.real_ranks)
    )


@no_compile
def reduce(
    tensor: PyTree, destination: int = 0, op: Op = "sum", *, group: ProcessGroup | None = None
) -> PyTree | None:
    """As `all_reduce`, but only `destination` gets the result. The other ranks get None."""
    with CollectiveCall("reduce", group, destination=destination, op=op) as call:
        call.check_rank("destination", destination)
        call.add_inputs([tensor])
        _check_op(call, op)
        _refuse_gradients(call)
    results = autograd.run(call, lambda path: ops.all_reduce(call, path, op), call.real_ranks)
    return _like(tensor, results) if call.group.rank == destination else None


@no_compile
def reduce_scatter(
    tensor: PyTree, op: Op = "sum", *, rows: int | None = None, group: ProcessGroup | None = None
) -> PyTree:
    """Reduce as `all_reduce` does, and return this rank's rows of the result. Gradients flow back.

    In rank order, each rank takes the next `rows` rows. By default they are divided as by `tensor_split`.
    """
    with CollectiveCall("reduce_scatter", group, op=op) as call:
        call.add_inputs([_with_rows(tensor)])
        _check_op(call, op)
        if rows is not None and not (isinstance(rows, int) and rows >= 0):
            raise BadInput(f"rows={rows!r} is not a number of rows; use an int from 0 up, or None")
        call.local.detail = rows
    return _like(tensor, autograd.run(call, lambda path: ops.reduce_scatter(call, path, op), call.real_ranks))


@no_compile
def all_gather(tensor: PyTree, *, group: ProcessGroup | None = None) -> PyTree:
    """Concatenate along dimension 0 in rank order. Lengths may differ, and gradients flow back."""
    with CollectiveCall("all_gather", group) as call:
        call.add_inputs([_with_rows(tensor)])
    return _like(tensor, autograd.run(call, lambda path: ops.all_gather(call, path), call.real_ranks))


@no_compile
def gather(tensor: PyTree, destination: int = 0, *, group: ProcessGroup | None = None) -> PyTree | None:
    """As `all_gather`, but only `destination` gets the result. The other ranks get None."""
    with CollectiveCall("gather", group, destination=destination) as call:
        call.check_rank("destination", destination)
        call.add_inputs([_with_rows(tensor)])
        _refuse_gradients(call)
    results = autograd.run(call, lambda path: ops.gather(call, path, destination), call.real_ranks)
    return _like(tensor, results) if call.group.rank == destination else None


@no_compile
def broadcast(tensor: PyTree | None = None, source: int = 0, *, group: ProcessGroup | None = None) -> PyTree:
    """Return the source's tensors on every rank. The others may pass None. Gradients flow back to the source."""
    with CollectiveCall("broadcast", group, source=source) as call:
        call.check_rank("source", source)
        if tensor is not None or call.group.rank == source:
            call.add_inputs([tensor])
            call.local.detail = pytree.treespec(tensor)
    call.require_real(source)
    results = autograd.run(call, lambda path: ops.broadcast(call, path, source), [source])
    tree: Any = pytree.from_treespec(call.fingerprints[source].detail) if tensor is None else tensor
    return _like(tree, results)  # type: ignore[no-any-return]


@no_compile
def scatter(
    tensors: Sequence[PyTree] | None = None, source: int = 0, *, group: ProcessGroup | None = None
) -> PyTree:
    """Return entry i of the source's list on rank i. The other ranks may pass None. Gradients flow back."""
    with CollectiveCall("scatter", group, source=source) as call:
        call.check_rank("source", source)
        if tensors is not None or call.group.rank == source:
            call.check_one_for_each_rank(tensors)
            call.add_inputs(tensors or ())
            call.local.detail = [pytree.treespec(entry) for entry in tensors or ()]
    call.require_real(source)
    results = autograd.run(call, lambda path: ops.all_to_all(call, path, [source]), [source])
    own_rank = call.group.rank
    tree: PyTree = (
        pytree.from_treespec(call.fingerprints[source].detail[own_rank])
        if tensors is None
        else tensors[own_rank]
    )
    return _like(tree, results, source)


@no_compile
def all_to_all(tensors: Sequence[PyTree], *, group: ProcessGroup | None = None) -> list[PyTree]:
    """Send entry i to rank i, and get a list of what each rank sent here. Gradients flow back."""
    with CollectiveCall("all_to_all", group) as call:
        call.check_one_for_each_rank(tensors)
        call.add_inputs(tensors)
    results = autograd.run(call, lambda path: ops.all_to_all(call, path, call.real_ranks), call.real_ranks)
    return [_like(entry, results, sender) for sender, entry in enumerate(tensors)]


def _like(tree: PyTree, results: dict[str, list[Tensor]], index: int = 0) -> PyTree:
    """Rebuild `tree` with the results as its leaves."""
    filled: PyTree = pytree.tree_map_with_path(tree, lambda path, _: results[path][index])
    return filled


def _with_rows(tree: Any) -> Any:
    """Give each scalar a dimension 0, so that it counts as one row."""
    return pytree.tree_map_with_path(
        tree, lambda _, leaf: leaf[None] if isinstance(leaf, Tensor) and not leaf.ndim else leaf
    )


def _check_op(call: CollectiveCall, op: str) -> None:
    if op not in get_args(Op):
        raise BadInput(f"there is no op {op!r}{suggest(str(op), get_args(Op))}")
    _check_dtypes(call, f"op={op!r}", _DTYPES[op])


def _check_dtypes(call: CollectiveCall, user: str, dtypes: Sequence[torch.dtype]) -> None:
    for path, (tensor,) in call.tensors.items():
        if tensor.dtype not in dtypes:
            choices = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            raise BadInput(
                f"{user} cannot take {tensor.dtype}; convert {pytree.named(path)} to one of {choices}"
            )


def _codec(call: CollectiveCall, op: str, algorithm: str, compress: str | None) -> codecs.Codec | None:
    """Check `algorithm` and `compress`. Returns the ring's codec, or None if the ring is not asked for."""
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


def _refuse_gradients(call: CollectiveCall) -> None:
    if call.local.requires_grad:
        raise BadInput(
            f"{pytree.named(call.local.requires_grad[0])} requires a gradient, which ranks that get None cannot "
            f"take part in; detach it, or use all_{call.name}"
        )
