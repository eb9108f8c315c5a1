"""Compare the ranks' arguments before any data moves, because gloo and NCCL abort or hang on a mismatch.

Each rank describes its call in a `Fingerprint`. The ranks all-gather a hash of it, and the fingerprints themselves
only if the hashes differ.
"""

import hashlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock.comm.api import pytree, scope
from oarlock.comm.group import Group
from oarlock.errors import BadInput, listing

Function = TypeVar("Function", bound=Callable[..., Any])
_calls_so_far: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()


@dataclass
class Fingerprint:
    """One rank's description of a collective call: its arguments and tensors, or the error that they caused."""

    call: str
    error_message: str = ""
    dummy: bool = False
    grad_enabled: bool = True
    kinds: dict[str, list[str]] | None = None
    """The dtype and device type at each path of the pytree. None on a rank that only receives."""
    shapes: dict[str, list[list[int]]] = field(default_factory=dict)
    """At each path, one shape for each pytree that the rank passed."""
    requires_grad: list[str] = field(default_factory=list)
    detail: Any = None
    """What else this collective must tell the other ranks, such as row counts or a treespec."""


def check_consistent(group: Group, local: Fingerprint) -> list[Fingerprint]:
    """Return every rank's fingerprint. All ranks raise if one reports an error, or is in a different call."""
    fingerprints = [local] * group.size
    if group.size > 1:
        digest = hashlib.blake2b(repr(vars(local)).encode(), digest_size=7).digest()
        if len(set(group.announce(int.from_bytes(digest))())) > 1:
            fingerprints = [Fingerprint(**fields) for fields in group.all_gather_json(vars(local))]
    for rank, fingerprint in enumerate(fingerprints):
        if fingerprint.error_message:
            raise BadInput(f"{fingerprint.call} failed on rank {rank}: {fingerprint.error_message}")
    for rank, fingerprint in enumerate(fingerprints):
        if fingerprint.call != fingerprints[0].call:
            raise BadInput(
                f"rank 0 entered {fingerprints[0].call} while rank {rank} entered {fingerprint.call}; "
                "all ranks must run the same collectives, and their backward passes, with the same arguments "
                "in the same order"
            )
    return fingerprints


def no_compile(collective: Function) -> Function:
    """Keep a collective out of torch.compile's graphs, which cannot trace the exchange of fingerprints."""
    return cast(Function, torch.compiler.disable(collective))


def message_of(error: BaseException) -> str:
    return str(error) if isinstance(error, BadInput) else f"{type(error).__name__}: {error}"


class CollectiveCall:
    """One call of a public collective, as a context manager.

    Check this rank's arguments inside the `with` block. On exit the ranks exchange fingerprints, so an error on one
    is raised on all. After that, `fingerprints` has every rank's, and `real_ranks` lists those that are not running
    a dummy micro-batch.
    """

    def __init__(self, name: str, process_group: dist.ProcessGroup | None, **arguments: object) -> None:
        current = scope.for_collective(process_group)
        self.name, self.group = name, current.group
        self.number = _calls_so_far[self.group] = _calls_so_far.get(self.group, 0) + 1
        shown = ", ".join(f"{key}={value!r}" for key, value in arguments.items() if value is not None)
        self.local = Fingerprint(
            f"{name}({shown})", dummy=current.dummy, grad_enabled=torch.is_grad_enabled()
        )
        self.tensors: dict[str, list[Tensor]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None:
            if not isinstance(error, Exception):
                return
            self.local = Fingerprint(self.local.call, message_of(error))
        try:
            self.fingerprints = check_consistent(self.group, self.local)
        except BadInput as refusal:
            # Ranks that disagree may have made different numbers of calls.
            _calls_so_far[self.group] = 0
            raise refusal from None
        ranks = range(self.group.size)
        # If every rank has a dummy micro-batch, no result counts, so treat them all as real.
        self.real_ranks = [rank for rank in ranks if not self.fingerprints[rank].dummy] or list(ranks)
        self.is_dummy = self.group.rank not in self.real_ranks
        self.kinds = self._common_kinds()

    def add_inputs(self, parts: Sequence[Any]) -> None:
        """Record this rank's tensors: one pytree, or one for each rank."""
        for index, tensors in enumerate(map(pytree.flatten_with_paths, parts)):
            kinds = {path: [str(tensor.dtype), tensor.device.type] for path, tensor in tensors.items()}
            if self.local.kinds is not None:
                _require_alike(self.name, self.local.kinds, "in entry 0", kinds, f"in entry {index}")
            self.local.kinds = kinds
            for path, tensor in tensors.items():
                if self.group.size > 1 and not (tensor.is_cpu or tensor.is_cuda):
                    raise BadInput(f"{pytree.named(path)} is on {tensor.device}; move it to the CPU or a GPU")
                self.tensors.setdefault(path, []).append(tensor)
        for path, each in sorted(self.tensors.items()):
            self.local.shapes[path] = [list(tensor.shape) for tensor in each]
            if self.local.grad_enabled and any(tensor.requires_grad for tensor in each):
                self.local.requires_grad.append(path)

    def check_rank(self, role: str, rank: object) -> None:
        if not isinstance(rank, int) or not 0 <= rank < self.group.size:
            raise BadInput(f"{role} is a place within the group; use an int from 0 to {self.group.size - 1}")

    def check_one_for_each_rank(self, parts: object) -> None:
        if not isinstance(parts, list | tuple) or len(parts) != self.group.size:
            got = f"{len(parts)} entries" if isinstance(parts, list | tuple) else type(parts).__name__
            raise BadInput(
                f"it needs a list with one entry for each of the {self.group.size} ranks, and got {got}; "
                "to divide a tensor's rows, pass tensor.tensor_split(oarlock.comm.size())"
            )

    def require_real(self, source: int) -> None:
        if source not in self.real_ranks:
            raise BadInput(
                f"the source of {self.name}, rank {source}, has no samples in this pass; use a source that "
                "has, or all_reduce, all_gather or all_gather_object, which leave such a rank out"
            )

    def common_shape(self, path: str, first_may_differ: bool = False) -> list[int]:
        """The real ranks' shape at `path`. Raises if they disagree.

        A rank with a dummy micro-batch is not compared, because what it gathered earlier has more rows than theirs.
        """
        shapes = {rank: self.fingerprints[rank].shapes[path][0] for rank in self.real_ranks}
        if first_may_differ:
            # As in torch.cat, a bare empty tensor goes with any rows.
            shapes = {rank: shape for rank, shape in shapes.items() if shape != [0]} or shapes
        (first, expected), *others = shapes.items()
        for rank, shape in others:
            if shape[first_may_differ:] != expected[first_may_differ:]:
                rule = "only dimension 0 may differ" if first_may_differ else "the shapes must be equal"
                raise BadInput(
                    f"{self.name} got {pytree.named(path)} with shape {expected} on rank {first}, but {shape} "
                    f"on rank {rank}; {rule}"
                )
        return expected

    def _common_kinds(self) -> dict[str, list[str]]:
        senders = [
            (rank, fingerprint.kinds)
            for rank, fingerprint in enumerate(self.fingerprints)
            if fingerprint.kinds is not None
        ]
        for rank, kinds in senders[1:]:
            _require_alike(self.name, senders[0][1], f"on rank {senders[0][0]}", kinds, f"on rank {rank}")
        return dict(sorted(senders[0][1].items())) if senders else {}


def _require_alike(
    name: str, these: dict[str, list[str]], here: str, those: dict[str, list[str]], there: str
) -> None:
    if these == those:
        return
    if unpaired := sorted(these.keys() ^ those.keys()):
        raise BadInput(
            f"{name} got one nesting {here} and another {there}: only one has a tensor at "
            f"{listing(map(pytree.named, unpaired))}; use the same keys and lengths, with empty tensors if need be"
        )
    path = min(path for path in these if these[path] != those[path])
    raise BadInput(
        f"{name} got {pytree.named(path)} as {these[path][0]} ({these[path][1]}) {here}, but as "
        f"{those[path][0]} ({those[path][1]}) {there}; convert them to one dtype and type of device"
    )
