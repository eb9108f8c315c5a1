"""`Group`: a set of ranks and their in-place collectives, as a thin layer over a torch.distributed process group.

The trainer communicates only through this interface, so that `shm/` can put faster back ends behind it. A `start_*`
method is asynchronous, and returns the function that waits for it.
"""

import json
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock import torch_private
from oarlock.comm.host import copy_into
from oarlock.comm.stats import communicating

Wait = Callable[[], object]


def done() -> None:
    """The `Wait` of an operation that is already complete."""


class OneCopy(Protocol):
    """A tensor that all ranks write through `shared`. What a rank writes into `private` stays its own."""

    shared: Tensor
    private: Tensor

    def was_written(self) -> bool: ...

    def forget_writes(self) -> None: ...


class Group:
    """Collectives over `process_group`, on contiguous tensors. Without a process group, it is a group of one rank."""

    shares_memory = False
    """Whether its ranks read each other's memory, so that a collective costs no more than a copy."""

    def __init__(self, process_group: dist.ProcessGroup | None = None, device: torch.device | None = None):
        self._process_group: Callable[[], dist.ProcessGroup | None] = lambda: process_group
        self.ranks = dist.get_process_group_ranks(process_group) if process_group else [0]
        self.rank = dist.get_rank(process_group) if process_group else 0
        self.size = len(self.ranks)
        self.name: str = process_group.group_name if process_group else ""
        """The name by which torch's functional collectives find this group."""
        # Small control messages are sent from this device: the CPU, unless a user's process group has only NCCL.
        self.message_device = device or torch.device("cpu")

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        return self._process_group()

    def hold_weakly(self) -> None:
        """Keep only a weak reference to the process group, so that it is freed when its owner destroys it."""
        if process_group := self.process_group:
            self._process_group = weakref.ref(process_group)

    def empty(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Allocate a zeroed buffer whose slices this group reduces fastest. All ranks must call it together."""
        return torch.zeros(numel, dtype=dtype, device=device)

    def is_shared(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a view of a buffer from `empty` that the other ranks can read."""
        return False

    def one_copy(self, numel: int, dtype: torch.dtype) -> OneCopy | None:
        """Allocate one tensor for all ranks, if they can share it. All ranks must call it together."""
        return None

    def start_adding(self, pairs: Mapping[str, tuple[Tensor, Tensor]], squares: dict[str, float]) -> Wait:
        """For each (total, place), start adding to `total` what the other ranks hold at `place`, which `is_shared`."""
        raise NotImplementedError

    @communicating
    def all_reduce(self, tensor: Tensor) -> None:
        """Sum `tensor` over the ranks, in place. Every rank gets the same bits."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.process_group)

    def all_reduce_into(self, total: Tensor, term: Tensor) -> None:
        """Sum the flat `term` over the ranks into `total`, leaving `term` unchanged."""
        self.all_reduce(copy_into(total, term))

    @communicating
    def start_all_reduce(self, tensor: Tensor) -> Wait:
        if self.size == 1:
            return done
        wait: Wait = dist.all_reduce(tensor, group=self.process_group, async_op=True).wait
        return communicating(wait, "all_reduce")

    @communicating
    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        if self.size > 1:
            dist.broadcast(tensor, group=self.process_group, group_src=source)

    @communicating
    def all_gather(self, parts: Sequence[Tensor]) -> None:
        """Fill `parts[i]` from rank i, which has filled that entry itself. The sizes may differ."""
        if self.size == 1:
            return
        if parts[0].is_cuda or all(part.shape == parts[0].shape for part in parts):
            dist.all_gather(list(parts), parts[self.rank], group=self.process_group)
            return
        # gloo aborts on unequal sizes
        for source, part in enumerate(parts):
            if part.numel():
                self.broadcast(part, source)

    @communicating
    def start_all_gather(self, parts: Sequence[Tensor]) -> Wait:
        """Start `all_gather` of flat parts. Other ranks' parts must not be used until the wait."""
        mine, sizes = parts[self.rank], [len(part) for part in parts]
        work: Any
        if mine.is_cuda:
            work = dist.all_gather(list(parts), mine, group=self.process_group, async_op=True)
            return communicating(work.wait, "all_gather")
        # gloo's own all-gather aborts on unequal sizes
        received, sent = mine.new_empty(sum(sizes)), mine.repeat(self.size)
        work = dist.all_to_all_single(
            received, sent, sizes, [len(mine)] * self.size, group=self.process_group, async_op=True
        )

        def wait() -> None:
            work.wait()
            torch_private.copy_all(list(parts), received.split(sizes))

        return communicating(wait, "all_gather")

    @communicating
    def reduce_scatter(self, parts: Sequence[Tensor]) -> None:
        """Replace `parts[rank]` with its sum over the ranks. The parts' sizes may differ."""
        self.start_reduce_scatter(parts)()

    def reduce_scatter_into(self, total: Tensor, parts: Sequence[Tensor]) -> None:
        """As `reduce_scatter`, but write the sum into `total` and leave `parts` unchanged."""
        copy_into(total, parts[self.rank])
        self.reduce_scatter([*parts[: self.rank], total, *parts[self.rank + 1 :]])

    @communicating
    def start_reduce_scatter(self, parts: Sequence[Tensor]) -> Wait:
        if self.size == 1:
            return done
        mine = parts[self.rank]
        work: Any
        if mine.is_cuda:
            # NCCL has no complex numbers, and for this collective torch does not convert them.
            real = [torch.view_as_real(part) if part.is_complex() else part for part in parts]
            work = dist.reduce_scatter(real[self.rank], real, group=self.process_group, async_op=True)
            return communicating(work.wait, "reduce_scatter")
        # gloo's own reduce-scatter moves twice these bytes
        received = mine.new_empty(self.size * mine.numel())
        sent, sizes = torch.cat([part.view(-1) for part in parts]), [part.numel() for part in parts]
        work = dist.all_to_all_single(
            received, sent, [mine.numel()] * self.size, sizes, group=self.process_group, async_op=True
        )

        def wait() -> None:
            nonlocal received, work
            work.wait()
            mine.copy_(received.view(self.size, *mine.shape).sum(0))
            del received, work

        return communicating(wait, "reduce_scatter")

    @communicating
    def all_to_all(self, sent: Sequence[Tensor], received: Sequence[Tensor]) -> None:
        """Send `sent[i]` to rank i, and fill `received[i]` from rank i. All are flat, and their sizes may differ."""
        if self.size == 1:
            received[0].copy_(sent[0])
            return
        sizes = [len(part) for part in received]
        arrived = received[0].new_empty(sum(sizes))
        dist.all_to_all_single(
            arrived, torch.cat(list(sent)), sizes, [len(part) for part in sent], group=self.process_group
        )
        for part, content in zip(received, arrived.split(sizes), strict=True):
            part.copy_(content)

    @communicating
    def send(self, tensor: Tensor, to: int) -> None:
        dist.send(tensor, group=self.process_group, group_dst=to)

    @communicating
    def receive(self, tensor: Tensor, source: int) -> None:
        dist.recv(tensor, group=self.process_group, group_src=source)

    def announce(self, number: int) -> Callable[[], list[int]]:
        """Start an all-gather of one integer from each rank.

        The returned function waits for the list. Call it before this group's next collective.
        """
        if self.size == 1:
            return lambda: [number]
        numbers = torch.zeros(self.size, dtype=torch.int64, device=self.message_device)
        numbers[self.rank] = number
        wait = self.start_all_reduce(numbers)

        def collect() -> list[int]:
            wait()
            return numbers.tolist()

        return communicating(collect, "a barrier")

    def agree(self, value: object) -> bool:
        """Return whether all ranks pass an equal `value`. Only a checksum of its `repr` is sent."""
        return len(set(self.announce(zlib.crc32(repr(value).encode()))())) == 1

    def barrier(self) -> None:
        self.announce(0)()

    def all_gather_bytes(self, message: bytes) -> list[bytes]:
        if self.size == 1:
            return [message]
        lengths = self.announce(len(message))()
        parts = [torch.empty(length, dtype=torch.uint8, device=self.message_device) for length in lengths]
        if message:
            parts[self.rank].copy_(torch.frombuffer(bytearray(message), dtype=torch.uint8))
        if any(lengths):
            self.all_gather(parts)
        return [part.cpu().numpy().tobytes() for part in parts]

    def all_gather_json(self, value: Any) -> list[Any]:
        return [json.loads(message) for message in self.all_gather_bytes(json.dumps(value).encode())]


def all_reduce_coalesced(tensors: Sequence[Tensor], all_reduce: Callable[[Tensor], object]) -> None:
    """Reduce `tensors` in place with one call of `all_reduce`, on a flat copy of them all."""
    if tensors:
        all_reduce(flat := torch_private.flatten_all(tensors).contiguous())
        for tensor, part in zip(tensors, flat.split([each.numel() for each in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))
