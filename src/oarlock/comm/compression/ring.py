"""Ring all-reduce from point-to-point sends, with compressed messages and sums in full precision.

Each segment goes round the ring once to collect the ranks' terms, and once more as its final bytes. Every rank
decodes those same bytes, so all end with the same bits.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock.comm.compression.codecs import EXACT, Codec
from oarlock.comm.group import Group
from oarlock.comm.stats import communicating

SEGMENT = 1 << 18
"""The number of values in one message."""
# Some chunks are being sent while another is summed. More would only take memory.
_CHUNKS_IN_FLIGHT = 4


@dataclass
class _RingChunk:
    """A slice of the tensor, cut into one segment for each rank."""

    segments: tuple[Tensor, ...]
    residuals: tuple[Tensor, ...] | None
    hops: int = 0


@communicating
def all_reduce(group: Group, flat: Tensor, codec: Codec = EXACT, residual: Tensor | None = None) -> int:
    """Sum `flat` over the ranks in place, and return the bytes that this rank sent.

    A rank rounds each element once. `residual` is added before that, and then holds the rounding error.
    """
    if group.size == 1 or not len(flat):
        return 0
    wide = flat.float() if flat.dtype in (torch.float16, torch.bfloat16) else flat
    step = SEGMENT * group.size
    waiting = deque(
        _RingChunk(
            wide[start : start + step].tensor_split(group.size),
            None if residual is None else residual[start : start + step].tensor_split(group.size),
        )
        for start in range(0, len(wide), step)
    )
    ring = _Ring(group, codec)
    while waiting or ring.in_flight:
        if waiting and len(ring.in_flight) < _CHUNKS_IN_FLIGHT:
            ring.enter(waiting.popleft())
        else:
            ring.advance()
    if wide is not flat:
        flat.copy_(wide)
    return ring.sent


class _Ring:
    """The chunks in flight. All ranks start their messages in the same order, which is how gloo and NCCL pair them."""

    def __init__(self, group: Group, codec: Codec) -> None:
        self._group, self._codec = group, codec
        self.in_flight: deque[tuple[_RingChunk, Tensor, Tensor, list[Any]]] = deque()
        self.sent = 0

    def _segment_index(self, hops: int) -> int:
        """The segment that this rank holds after so many hops."""
        return (self._group.rank - hops) % self._group.size

    def enter(self, chunk: _RingChunk) -> None:
        self._pass_on(chunk, self._encoded(chunk))

    def advance(self) -> None:
        """Wait for the oldest chunk's segment, add this rank's term or store the final sum, and pass it on."""
        chunk, _, payload, transfers = self.in_flight.popleft()
        for transfer in transfers:
            transfer.wait()
        chunk.hops += 1
        segment, last_term = chunk.segments[self._segment_index(chunk.hops)], self._group.size - 1
        if chunk.hops <= last_term and len(segment):
            segment.add_(self._codec.decode(payload, segment))
            payload = self._encoded(chunk)
        if chunk.hops >= last_term and len(segment):
            segment.copy_(self._codec.decode(payload, segment))
        if chunk.hops < 2 * last_term:
            self._pass_on(chunk, payload)

    def _encoded(self, chunk: _RingChunk) -> Tensor:
        segment = chunk.segments[index := self._segment_index(chunk.hops)]
        if not len(segment):
            return segment.new_empty(0, dtype=torch.uint8)
        if chunk.residuals is None:
            return self._codec.encode(segment)
        payload = self._codec.encode(segment.add_(chunk.residuals[index]))
        torch.sub(segment, self._codec.decode(payload, segment), out=chunk.residuals[index])
        return payload

    def _pass_on(self, chunk: _RingChunk, payload: Tensor) -> None:
        group, coming = self._group, chunk.segments[self._segment_index(chunk.hops + 1)]
        received = payload.new_empty(self._codec.size(coming))
        # As one batch, or NCCL would block each rank in its send.
        transfers = dist.batch_isend_irecv(
            [
                dist.P2POp(
                    dist.irecv, received, group=group.process_group, group_peer=self._segment_index(1)
                ),
                dist.P2POp(
                    dist.isend, payload, group=group.process_group, group_peer=self._segment_index(-1)
                ),
            ]
        )
        self.in_flight.append((chunk, payload, received, transfers))
        self.sent += len(payload)
