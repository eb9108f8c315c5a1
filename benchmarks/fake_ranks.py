"""Run one rank of a job of any size by itself: the real Engine, on torch's fake process group and fake tensors.

The rank has no peers, and its tensors have no values. So these are stood in for, and nothing else:

| What | Stand-in |
|---|---|
| The hosts | 8 ranks on each |
| `announce`, `all_gather_json`, `all_gather_bytes` | Every peer says what this rank says |
| The shapes that a pipeline stage receives | What the stage before sent in its run; for gradients, this one's own |
| The step's statistics, as summed over the ranks | The whole batch, a loss and a norm of 1, and all parameters used |
| A number read from a fake tensor | 1; no NaN; and compared tensors are equal |
| The values that `cp` samples to check a block | None; its trial passes still run |
| A bucket's copy by `memmove` | None |
| A router's choices, and the counts of tokens that peers send | Each expert gets as many tokens |
| The head's test for a plain tensor, and `swap_tensors`' for weak references | A fake tensor passes |

The watchdog is off. Interleaved stages and optimizers that need whole matrices would need real peers, and zero=1
real addresses.
"""

import ctypes
import json
import weakref
from collections import deque
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import oarlock
from oarlock.comm import watchdog
from oarlock.comm.group import Group
from oarlock.comm.world import World
from oarlock.parallel import fsdp, mesh
from oarlock.parallel.context import checks
from oarlock.parallel.logits import head
from oarlock.parallel.pipeline.p2p import Channel
from oarlock.planner.fakes import FakeWeights, is_fake, tensors_in
from oarlock.torch_private import TorchDispatchMode
from oarlock.training.metrics import ScalarReducer, Total

RANKS_PER_HOST = 8


def in_torchs_own_fake_mode():
    """DTensor finds the shapes of its results there."""
    return isinstance(torch._guards.active_fake_mode(), FakeTensorMode)


class PeakMemory(TorchDispatchMode):
    """The most bytes in live storages at once, of those that were made within it. It knows nothing of the planner."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0
        self._sizes = {}

    def _note(self, storage):
        if (key := id(storage)) not in self._sizes:
            weakref.finalize(storage, self._freed, key)
        self.now += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key], self.peak = storage.nbytes(), max(self.peak, self.now)

    def _freed(self, key):
        self.now -= self._sizes.pop(key)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        output = operation(*args, **kwargs or {})
        if not in_torchs_own_fake_mode():
            for each in tensors_in(output):
                if type(each) in (torch.Tensor, torch.nn.Parameter, FakeTensor) and not each.is_meta:
                    self._note(each.untyped_storage())
        return output

    @contextmanager
    def watching(self):
        """FSDP frees and refills gathered weights by resizing their storage, which no dispatch mode sees."""
        resize = torch.UntypedStorage.resize_

        def resized(storage, size):
            resize(storage, size)
            self._note(storage)
            return storage

        with patch.object(torch.UntypedStorage, "resize_", resized), self:
            yield self


def peak_of_a_step(task, settings, steps=2):
    """This rank's most bytes in tensors during the last of `steps`. The first makes the optimizer's state."""
    with PeakMemory().watching() as memory, oarlock.Engine(task, steps=steps, **settings) as engine:
        for batch in engine.batches():
            memory.peak = memory.now
            assert not engine.step(batch).skipped
        # Closing would gather the whole model.
        engine._trainer.step.is_open = True
        return memory.peak


class _WithoutValues(FakeWeights):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if DTensor not in types and in_torchs_own_fake_mode():
            return operation(*args, **kwargs or {})
        name = operation.overloadpacket.__name__
        if DTensor not in types and any(map(is_fake, tensors_in(args))):
            if name == "_local_scalar_dense":
                return {torch.bool: False}.get(args[0].dtype, 1.0 if args[0].is_floating_point() else 1)
            if name in ("equal", "allclose"):
                return True
        return super().__torch_dispatch__(operation, types, args, kwargs)


class _Pipes:
    """Gives each channel the headers, with shapes and dtypes, that its neighbour would send."""

    def __init__(self, from_upstream):
        self.sent, self._activations, self._gradients = [], deque(from_upstream), deque()

    def send(self, original, channel, tensors):
        if channel.step == 1:
            described = [[str(each.dtype)[6:], each.shape, each.requires_grad, True] for each in tensors]
            self.sent.append(described)
            self._gradients.append(
                [[dtype, shape, False, True] for dtype, shape, needs, _ in described if needs]
            )
        return original(channel, tensors)

    def start_receiving(self, original, channel):
        described = (self._activations if channel.step == 1 else self._gradients).popleft()

        text = json.dumps(described).encode()
        with patch.object(channel, "_receive_bytes", lambda _: len(text).to_bytes(4, "little") + text):
            return original(channel)


def _around(owner, name, function):
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *args, **kwargs: function(original, *args, **kwargs))


def _world(original, world, *args):
    original(world, *args)
    world.hosts = [str(rank // RANKS_PER_HOST) for rank in range(world.size)]


def _channel(original, channel, on, step, order):
    original(channel, on, step, order)
    channel.step = step


def _swap(original, *tensors):
    with patch.object(weakref, "getweakrefs", lambda _: []):
        original(*tensors)


def _statistics(original, reducer, *args):
    own = original(reducer, *args)
    return replace(
        own, samples=own.samples or 1, loss=Total(1, 1), used=set(reducer._parameters), needs_host=True
    )


def fake_rank(task, settings, rank, ranks, device_memory, from_upstream=(), steps=2):
    """Returns the rank's peak bytes, and what it sent downstream. Call it in a process of its own.

    With `device_memory`, it does what GPUs of that many bytes do; with None, what CPUs do.
    """
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    pipes = _Pipes(from_upstream)
    stand_ins = [
        patch.object(watchdog, "watch", lambda _: None),
        _around(World, "_process_group", lambda original, world, groups, _: original(world, groups, "fake")),
        _around(World, "__init__", _world),
        patch.object(Group, "announce", lambda group, number: lambda: [number] * group.size),
        patch.object(Group, "all_gather_bytes", lambda group, message: [message] * group.size),
        _around(Channel, "__init__", _channel),
        _around(Channel, "send", pipes.send),
        _around(Channel, "_start_receiving", pipes.start_receiving),
        _around(ScalarReducer, "_unpack", _statistics),
        _around(torch.utils, "swap_tensors", _swap),
        patch.object(FakeTensor, "tolist", lambda tensor: numpy.ones(tensor.shape).tolist()),
        patch.object(checks._Recorder, "_note", lambda *_: None),
        patch.object(ctypes, "memmove", lambda *_: None),
        patch.object(head, "Tensor", FakeTensor),
    ]
    if device_memory:
        policy = replace(mesh.GPU_POLICY, loader_workers=False, tune_convolutions=False)
        stand_ins += [
            patch.object(mesh, "policy_for", lambda _: policy),
            patch.object(fsdp, "_total_memory", lambda _: device_memory),
        ]
    with ExitStack() as stack:
        for each in (*stand_ins, _WithoutValues()):
            stack.enter_context(each)
        return peak_of_a_step(task, {"shared_memory": False, "device": "cpu", **settings}, steps), pipes.sent
