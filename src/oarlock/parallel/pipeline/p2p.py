"""Send tensors of any shape between neighbouring pipeline ranks, without blocking the sender."""

import json
from collections import deque
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock.comm.group import Group, Wait
from oarlock.comm.stats import communicating
from oarlock.parallel.mesh import Mesh

_HEADER_BYTES, _LENGTH_BYTES = 2048, 4
Order = deque[tuple["Channel", bool]]
"""The transfers that a rank has yet to start, each as its channel and whether it is a send. Empty for any order."""


class Channel:
    """One direction of the ring: each rank sends to the rank `step` ahead, and receives from the one `step` behind."""

    def __init__(self, mesh: Mesh, step: int, order: Order) -> None:
        """Create the process groups. Both directions of a rank share one `order`."""
        self._device, self._order = mesh.world.device, order
        self._started: deque[Callable[[], list[Tensor]]] = deque()
        me, ranks = mesh.place["pp"], mesh.layout.pp
        self._to, self._source = (me + step) % ranks, (me - step) % ranks
        # NCCL may run a group's transfers in order, so no rank sends in the group that it receives in.
        lanes = [0, 1] * (ranks // 2) + [2] * (ranks % 2)
        groups = [
            mesh.world.plain_group(f"pipeline {step} {lane}", mesh.layout.rank_groups("pp"))
            for lane in range(max(lanes) + 1)
        ]
        self._out: Group = groups[lanes[me]]
        self._in: Group = groups[lanes[self._source]]
        # NCCL connects a pair at its first transfer, and blocks until both are there.
        if mesh.policy.connect_early:
            for sender in range(ranks):
                if sender == me:
                    self._out.send(torch.zeros(1, device=self._device), self._to)
                elif sender == self._source:
                    self._in.receive(torch.zeros(1, device=self._device), self._source)

    def send(self, tensors: Sequence[Tensor]) -> Wait:
        """Start sending a header of shapes and dtypes, then the tensors. Returns a function that waits for them.

        The header is sent on the CPU, so that reading it never waits for a GPU.
        """
        described = [
            [str(each.dtype).removeprefix("torch."), each.shape, each.requires_grad, each.is_cpu]
            for each in tensors
        ]
        text = json.dumps(described, separators=(",", ":")).encode()
        header = (len(text).to_bytes(_LENGTH_BYTES, "little") + text).ljust(_HEADER_BYTES)
        self._catch_up(sends=True)
        # A long header, as for the router logits of many layers, continues in a second message.
        parts = filter(None, (header[:_HEADER_BYTES], header[_HEADER_BYTES:]))
        payload = [torch.frombuffer(bytearray(part), dtype=torch.uint8) for part in parts]
        payload += [each.detach().contiguous() for each in tensors if each.numel()]
        works = [
            (dist.isend(each, group=self._out.process_group, group_dst=self._to), each) for each in payload
        ]
        return communicating(lambda: [work.wait() for work, _ in works if work], "send")

    def receive(self) -> list[Tensor]:
        """Block until the tensors of one `send` have arrived."""
        if self._started:
            return self._started.popleft()()
        self._catch_up(sends=False)
        return self._start_receiving()()

    def _catch_up(self, sends: bool) -> None:
        """Start the receives that come before this transfer in the order, though nothing needs their tensors yet."""
        while self._order and (entry := self._order.popleft()) != (self, sends):
            channel, is_send = entry
            assert not is_send
            channel._started.append(channel._start_receiving())

    def _receive_bytes(self, count: int) -> bytes:
        self._in.receive(message := torch.empty(count, dtype=torch.uint8), self._source)
        return message.numpy().tobytes()

    def _start_receiving(self) -> Callable[[], list[Tensor]]:
        header = self._receive_bytes(_HEADER_BYTES)
        length, text = int.from_bytes(header[:_LENGTH_BYTES], "little"), header[_LENGTH_BYTES:]
        described = json.loads(text + self._receive_bytes(length - len(text)) if length > len(text) else text)
        # The device picks the backend, and a model on a GPU may still pass lengths or a constant on the CPU.
        tensors = [
            torch.empty(shape, dtype=getattr(torch, dtype), device="cpu" if is_cpu else self._device)
            for dtype, shape, _, is_cpu in described
        ]
        group = self._in.process_group
        works = [dist.irecv(each, group=group, group_src=self._source) for each in tensors if each.numel()]

        def wait() -> list[Tensor]:
            for work in filter(None, works):
                work.wait()
            return [each.requires_grad_(entry[2]) for each, entry in zip(tensors, described, strict=True)]

        return communicating(wait, "receive")
