"""Ranks agree on a collective before any data moves, because gloo and NCCL abort or hang on a mismatch."""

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
class Offer:
    """What one rank brings to a collective."""

    call: str
    mistake: str = ""
    dummy: bool = False
    grad_enabled: bool = True
    kinds: dict[str, list[str]] | None = None
    """The dtype and device type at each path. None from a rank that only receives."""
    shapes: dict[str, list[list[int]]] = field(default_factory=dict)
    """At each path, one shape for each part that the rank brings."""
    requires_grad: list[str] = field(default_factory=list)
    detail: Any = None


def agree(group: Group, mine: Offer) -> list[Offer]:
    """Every rank's offer. If one has a mistake, or is for another call, all ranks raise."""
    offers = [mine] * group.size
    if group.size > 1:
        digest = hashlib.blake2b(repr(vars(mine)).encode(), digest_size=7).digest()
        if len(set(group.announce(int.from_bytes(digest))())) > 1:
            offers = [Offer(**fields) for fields in group.all_gather_json(vars(mine))]
    for rank, offer in enumerate(offers):
        if offer.mistake:
            raise BadInput(f"{offer.call} failed on rank {rank}: {offer.mistake}")
    for rank, offer in enumerate(offers):
        if offer.call != offers[0].call:
            raise BadInput(
                f"rank 0 entered {offers[0].call} while rank {rank} entered {offer.call}; all ranks must run "
                "the same collectives, and their backward passes, with the same arguments in the same order"
            )
    return offers


def outside_graphs(collective: Function) -> Function:
    """torch.compile cannot trace the ranks' talk."""
    return cast(Function, torch.compiler.disable(collective))


def as_mistake(error: BaseException) -> str:
    return str(error) if isinstance(error, BadInput) else f"{type(error).__name__}: {error}"


class Call:
    """One collective. Check this rank's arguments in its `with` block: what that raises, all ranks raise."""

    def __init__(self, name: str, process_group: dist.ProcessGroup | None, **arguments: object) -> None:
        current = scope.for_collective(process_group)
        self.name, self.group = name, current.group
        self.number = _calls_so_far[self.group] = _calls_so_far.get(self.group, 0) + 1
        shown = ", ".join(f"{key}={value!r}" for key, value in arguments.items() if value is not None)
        self.mine = Offer(f"{name}({shown})", dummy=current.dummy, grad_enabled=torch.is_grad_enabled())
        self.tensors: dict[str, list[Tensor]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None:
            if not isinstance(error, Exception):
                return
            self.mine = Offer(self.mine.call, as_mistake(error))
        try:
            self.offers = agree(self.group, self.mine)
        except BadInput as refusal:
            # Ranks that disagree may have made different numbers of calls.
            _calls_so_far[self.group] = 0
            raise refusal from None
        ranks = range(self.group.size)
        # Among fillers alone nothing counts, so they may as well serve each other.
        self.real = [rank for rank in ranks if not self.offers[rank].dummy] or list(ranks)
        self.is_filler = self.group.rank not in self.real
        self.kinds = self._common_kinds()

    def bring(self, parts: Sequence[Any]) -> None:
        """This rank's tensors: one nest, or one for each rank."""
        for index, tensors in enumerate(map(pytree.tensors_of, parts)):
            kinds = {path: [str(tensor.dtype), tensor.device.type] for path, tensor in tensors.items()}
            if self.mine.kinds is not None:
                _require_alike(self.name, self.mine.kinds, "in entry 0", kinds, f"in entry {index}")
            self.mine.kinds = kinds
            for path, tensor in tensors.items():
                if self.group.size > 1 and not (tensor.is_cpu or tensor.is_cuda):
                    raise BadInput(f"{pytree.named(path)} is on {tensor.device}; move it to the CPU or a GPU")
                self.tensors.setdefault(path, []).append(tensor)
        for path, each in sorted(self.tensors.items()):
            self.mine.shapes[path] = [list(tensor.shape) for tensor in each]
            if self.mine.grad_enabled and any(tensor.requires_grad for tensor in each):
                self.mine.requires_grad.append(path)

    def check_place(self, role: str, place: object) -> None:
        if not isinstance(place, int) or not 0 <= place < self.group.size:
            raise BadInput(f"{role} is a place within the group; use an int from 0 to {self.group.size - 1}")

    def check_one_for_each_rank(self, parts: object) -> None:
        if not isinstance(parts, list | tuple) or len(parts) != self.group.size:
            got = f"{len(parts)} entries" if isinstance(parts, list | tuple) else type(parts).__name__
            raise BadInput(
                f"it needs a list with one entry for each of the {self.group.size} ranks, and got {got}; "
                "to deal out a tensor's rows, pass tensor.tensor_split(oarlock.comm.size())"
            )

    def require_real(self, source: int) -> None:
        if source not in self.real:
            raise BadInput(
                f"the source of {self.name}, rank {source}, has no samples in this pass; use a source that "
                "has, or all_reduce, all_gather or all_gather_object, which leave such a rank out"
            )

    def common_shape(self, path: str, first_may_differ: bool = False) -> list[int]:
        """The real ranks' shape. A filler's is its own affair: what it gathered has more rows than theirs."""
        shapes = {rank: self.offers[rank].shapes[path][0] for rank in self.real}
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
        explicit = [(rank, offer.kinds) for rank, offer in enumerate(self.offers) if offer.kinds is not None]
        for rank, kinds in explicit[1:]:
            _require_alike(self.name, explicit[0][1], f"on rank {explicit[0][0]}", kinds, f"on rank {rank}")
        return dict(sorted(explicit[0][1].items())) if explicit else {}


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
