"""Send tensors of any shape between neighbouring pipeline ranks, without blocking the sender."""

import json
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock.comm.group import Group, Wait
from oarlock.comm.stats import communicating
from oarlock.errors import BadInput
from oarlock.parallel.mesh import Mesh

_HEADER_BYTES = 2048


class Channel:
    """One direction of the ring: each rank sends to the rank `step` ahead, and receives from the one `step` behind."""

    def __init__(self, mesh: Mesh, step: int) -> None:
        self._device = mesh.world.device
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
        header = json.dumps(described, separators=(",", ":")).encode().ljust(_HEADER_BYTES)
        if len(header) > _HEADER_BYTES:
            raise BadInput(
                f"{len(tensors)} tensors would pass between two stages, too many; begin the stage elsewhere"
            )
        payload = [torch.frombuffer(bytearray(header), dtype=torch.uint8)]
        payload += [each.detach().contiguous() for each in tensors if each.numel()]
        works = [
            (dist.isend(each, group=self._out.process_group, group_dst=self._to), each) for each in payload
        ]
        return communicating(lambda: [work.wait() for work, _ in works if work], "send")

    def receive(self) -> list[Tensor]:
        """Block until the tensors of one `send` have arrived."""
        self._in.receive(header := torch.empty(_HEADER_BYTES, dtype=torch.uint8), self._source)
        tensors = []
        for dtype, shape, requires_grad, is_cpu in json.loads(header.numpy().tobytes()):
            # The device picks the backend, and a model on a GPU may still pass lengths or a constant on the CPU.
            device = "cpu" if is_cpu else self._device
            if (tensor := torch.empty(shape, dtype=getattr(torch, dtype), device=device)).numel():
                self._in.receive(tensor, self._source)
            tensors.append(tensor.requires_grad_(requires_grad))
        return tensors
