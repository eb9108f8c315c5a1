"""`SharedMemoryGroup`: collectives for CPU ranks on one host, which read and write each other's memory directly.

The segments are unnamed files in /dev/shm, so the kernel frees them however the ranks end. Messages over Unix
sockets (`sockets.py`) order the accesses.
"""

import functools
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock.comm.group import Group, Wait
from oarlock.comm.host import copy_into
from oarlock.comm.shm.cow_weights import CopyOnWriteTensor
from oarlock.comm.shm.process_group import FunctionalBackend
from oarlock.comm.shm.sockets import PeerSockets
from oarlock.comm.stats import communicating

FOLDER = "/dev/shm"
# Data passes through slots, and is summed in blocks, small enough to stay in the processor's cache.
SLOT_BYTES = 2 << 20
BLOCK_BYTES = 512 << 10
# Each start is a message, and ranks whose sockets to each other are full would both wait for ever.
_MOST_STARTED = 32


class NoSharedMemory(Exception):
    """A segment could not be allocated. It is raised on all ranks of the group together."""


class SharedMemoryGroup(Group):
    """Buffers from `empty` are in shared memory, and are reduced in place.

    Other tensors are copied through staging slots.
    """

    shares_memory = True

    def __init__(
        self, process_group: dist.ProcessGroup, say: Callable[[str], None], timeout: float | None = None
    ) -> None:
        super().__init__(process_group)
        self._gloo, self._functional = Group(process_group), FunctionalBackend(self)
        self.name = self._functional.registered_as
        self._sockets = PeerSockets(self._gloo, timeout)
        self._collect_announced = communicating(self._sockets.collect, "a barrier")
        self._say = say
        # Double buffering: a rank that has passed a barrier knows that all have read the older set of slots.
        staging = self._segments(2 * SLOT_BYTES)
        self._slots = functools.cache(
            lambda turn, dtype: [segment.view(2, -1)[turn].view(dtype) for segment in staging]
        )
        self._turn = 0
        self._peers_of_buffer: dict[int, list[Tensor]] = {}
        self._started: deque[Callable[[], None]] = deque()
        self._unfinished = False

    def hold_weakly(self) -> None:
        super().hold_weakly()
        self._gloo.hold_weakly()

    @contextmanager
    def _files(self, size: int, ranks_with_one: int) -> Iterator[list[int]]:
        """Have the first `ranks_with_one` ranks each allocate a file of `size` bytes.

        Yields every rank's descriptor.
        """
        with ExitStack() as cleanup:
            try:
                mine = os.open(FOLDER, os.O_TMPFILE | os.O_RDWR, 0o600)
                cleanup.callback(os.close, mine)
                if self.rank < ranks_with_one:
                    # Reserve now: touching a page that does not fit would end the process with SIGBUS.
                    os.posix_fallocate(mine, 0, size)
                failure = 0
            except OSError as error:
                failure = error.errno or 1
            if failure := max(self.announce(failure)()):
                needed = size * ranks_with_one / 2**20
                raise NoSharedMemory(f"{FOLDER} cannot hold {needed:,.0f} MiB ({os.strerror(failure)})")
            yield cleanup.enter_context(self._sockets.exchange_fds(mine))

    def _segments(self, size: int) -> list[Tensor]:
        """Allocate one segment for each rank, and map them all into this process."""
        with self._files(size, self.size) as descriptors:
            return [torch.frombuffer(mmap.mmap(each, size), dtype=torch.uint8) for each in descriptors]

    def one_copy(self, numel: int, dtype: torch.dtype) -> CopyOnWriteTensor | None:
        """Allocate one copy-on-write tensor for all ranks.

        None, on every rank, if memory is short or writes go unnoticed.
        """
        try:
            with self._files(numel * dtype.itemsize, 1) as descriptors:
                copy = CopyOnWriteTensor(descriptors[0], numel, dtype)
        except NoSharedMemory:
            return None
        return copy if all(self.announce(copy.works())()) else None

    def empty(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        try:
            peers = [segment.view(dtype) for segment in self._segments(max(numel, 1) * dtype.itemsize)]
            buffer = peers.pop(self.rank)[:numel]
        except NoSharedMemory as shortage:
            self._say(f"{shortage}, so gradients are sent by gloo, which is slower")
            return super().empty(numel, dtype, device)
        storage = buffer.untyped_storage()
        self._peers_of_buffer[storage.data_ptr()] = peers
        weakref.finalize(storage, self._peers_of_buffer.pop, storage.data_ptr(), None)
        return buffer

    def is_shared(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a view of a shared buffer from `empty`."""
        return tensor.untyped_storage().data_ptr() in self._peers_of_buffer

    def _theirs(self, place: Tensor) -> list[Tensor]:
        """The same view of each other rank's buffer."""
        peers = self._peers_of_buffer[place.untyped_storage().data_ptr()]
        return [peer.as_strided(place.shape, place.stride(), place.storage_offset()) for peer in peers]

    def _start(self, work: Callable[[], None]) -> Wait:
        """Queue `work`, to be run once all ranks have got here, and return without waiting for them.

        A thread would only take cores from the backward pass, so each later start runs the work that has become
        ready. No other collective may come between a start and its wait.
        """
        self._sockets.post(b"buffer", 0)
        self._started.append(work)
        self._unfinished = True
        while self._started and (len(self._started) > _MOST_STARTED or self._sockets.all_posted()):
            communicating(self._do_next, "the gradients' sum")()
        return communicating(self._finish, "the gradients' sum")

    def _do_next(self) -> None:
        self._sockets.collect(b"buffer", 0)
        self._started.popleft()()

    def _finish(self) -> None:
        while self._started:
            self._do_next()
        if self._unfinished:
            self._unfinished = False
            self._sockets.barrier(b"finish", 0)

    def start_adding(self, pairs: Mapping[str, tuple[Tensor, Tensor]], squares: dict[str, float]) -> Wait:
        """For each (total, place), start adding to `total` what the other ranks' shared buffers hold at `place`.

        The sum of squares of each contiguous floating-point total goes into `squares`: that costs little while its
        blocks are still in the cache.
        """

        def add() -> None:
            for name, (total, place) in pairs.items():
                terms = [total, *self._theirs(place)]
                if not (total.is_contiguous() and place.is_contiguous() and total.is_floating_point()):
                    functools.reduce(Tensor.add_, terms)
                    continue
                blocks = zip(
                    *(term.view(-1).split(BLOCK_BYTES // total.itemsize) for term in terms), strict=True
                )
                sums = (functools.reduce(Tensor.add_, block) for block in blocks)
                squares[name] = sum(torch.dot(block, block).item() for block in sums)

        return self._start(add)

    def start_all_reduce(self, tensor: Tensor) -> Wait:
        if not self.is_shared(tensor):
            return self._gloo.start_all_reduce(tensor)

        def sum_and_share() -> None:
            mine = tensor.view(-1).tensor_split(self.size)[self.rank]
            for block in mine.split(BLOCK_BYTES // mine.itemsize):
                theirs = self._theirs(block)
                for other in theirs:
                    block.add_(other)
                for other in theirs:
                    other.copy_(block)

        return self._start(sum_and_share)

    def start_reduce_scatter(self, parts: Sequence[Tensor]) -> Wait:
        if not self.is_shared(mine := parts[self.rank]):
            return self._gloo.start_reduce_scatter(parts)
        return self.start_adding({"": (mine, mine)}, {})

    @communicating
    def all_reduce(self, tensor: Tensor) -> None:
        flat = tensor.view(-1)
        if self.is_shared(flat):
            self.start_all_reduce(flat)()
        else:
            self.all_reduce_into(flat, flat)

    @communicating
    def all_reduce_into(self, total: Tensor, term: Tensor) -> None:
        if self.size > 2 and term.nbytes > BLOCK_BYTES:
            parts = total.tensor_split(self.size)
            self.reduce_scatter_into(parts[self.rank], term.tensor_split(self.size))
            self.all_gather(parts)
            return
        step = SLOT_BYTES // term.itemsize
        for out, chunk in zip(total.split(step), term.split(step), strict=True):
            slots = [slot[: chunk.numel()] for slot in self._next_slots(term.dtype)]
            copy_into(slots[self.rank], chunk)
            self._sockets.barrier(b"all_reduce", term.nbytes)
            torch.add(slots[0], slots[1], out=out)
            for slot in slots[2:]:
                out.add_(slot)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        flat = tensor.view(-1)
        self.all_gather([flat if rank == source else flat[:0] for rank in range(self.size)])

    @communicating
    def all_gather(self, parts: Sequence[Tensor]) -> None:
        flats = [part.view(-1) for part in parts]
        step, size = SLOT_BYTES // flats[0].itemsize, sum(flat.nbytes for flat in flats)
        for chunks in _in_steps(flats, step):
            slots = self._next_slots(flats[0].dtype)
            copy_into(slots[self.rank][: chunks[self.rank].numel()], chunks[self.rank])
            self._sockets.barrier(b"all_gather", size)
            for rank, (chunk, slot) in enumerate(zip(chunks, slots, strict=True)):
                if rank != self.rank:
                    copy_into(chunk, slot[: chunk.numel()])

    def reduce_scatter(self, parts: Sequence[Tensor]) -> None:
        self.reduce_scatter_into(parts[self.rank], parts)

    @communicating
    def reduce_scatter_into(self, total: Tensor, parts: Sequence[Tensor]) -> None:
        flats = [part.view(-1) for part in parts]
        step, size = SLOT_BYTES // flats[0].itemsize // self.size, sum(flat.nbytes for flat in flats)
        for out, *chunks in _in_steps([total.view(-1), *flats], step):
            slots = self._next_slots(total.dtype)
            for rank, chunk in enumerate(chunks):
                if rank != self.rank:
                    copy_into(slots[self.rank][rank * step : rank * step + chunk.numel()], chunk)
            self._sockets.barrier(b"reduce_scatter", size)
            so_far, start = chunks[self.rank], self.rank * step
            for rank, slot in enumerate(slots):
                if rank != self.rank:
                    so_far = torch.add(so_far, slot[start : start + out.numel()], out=out)

    @communicating
    def all_to_all(self, sent: Sequence[Tensor], received: Sequence[Tensor]) -> None:
        step = SLOT_BYTES // sent[0].itemsize // self.size
        for start in range(0, max(self.announce(max(map(len, sent)))()), step):
            slots = self._next_slots(sent[0].dtype)
            for rank, part in enumerate(sent):
                chunk = part[start : start + step]
                copy_into(slots[self.rank][rank * step : rank * step + len(chunk)], chunk)
            self._sockets.barrier(b"all_to_all", start)
            for part, slot in zip(received, slots, strict=True):
                chunk = part[start : start + step]
                copy_into(chunk, slot[self.rank * step : self.rank * step + len(chunk)])

    def _next_slots(self, dtype: torch.dtype) -> list[Tensor]:
        self._turn ^= 1
        return self._slots(self._turn, dtype)

    def announce(self, number: int) -> Callable[[], list[int]]:
        self._sockets.post(b"barrier", number)
        return functools.partial(self._collect_announced, b"barrier", number)


def _in_steps(flats: list[Tensor], step: int) -> Iterable[list[Tensor]]:
    """Yield the next `step` values of each tensor until the longest is exhausted, and at least once."""
    if (longest := max(flat.numel() for flat in flats)) <= step:
        return [flats]
    return ([flat[start : start + step] for flat in flats] for start in range(0, longest, step))
