"""Data parallelism inside one process: each device has a tower, its own copy of the model's tensors.

There is one set of modules, whose tensors are swapped for each micro-batch, so modes, hooks and attributes cannot
drift apart. Micro-batches start one after another in the caller's thread, where debuggers work, and GPUs run them
concurrently.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from oarlock import seeds, torch_private
from oarlock.comm.group import Group
from oarlock.errors import BadInput
from oarlock.parallel.buffers import Buffers
from oarlock.parallel.spec import first_names, tensors_of


def devices_of(listed: str) -> list[torch.device]:
    """Parse the value of --towers, and check that its GPUs exist."""
    devices = [torch.device(name) for name in listed.split(",")]
    for device in devices:
        if device.type == "cuda" and device.index >= (gpus := torch.cuda.device_count()):
            raise BadInput(
                f"--towers names {device}, and PyTorch finds {gpus} GPUs here; use those, or cpu,cpu"
            )
    return devices


@dataclass
class Tower:
    device: torch.device
    tensors: dict[str, Tensor]
    """By name; a tied tensor is under its first name only."""
    buffers: Buffers


class Towers:
    """The towers of one model. The model's own tensors are the first."""

    def __init__(
        self, model: nn.Module, devices: Sequence[torch.device], keys: Collection[str], buffers: Buffers
    ) -> None:
        self._model, self._first_buffers = model, buffers
        self.devices, self._first_name = devices, first_names(model)
        # A module that is used twice has two names, and must be swapped once.
        self._slots = {
            (model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]): first
            for name, first in self._first_name.items()
        }
        self._others: list[Tower] = []
        self._unsaved = [name for name, _ in model.named_buffers() if name not in keys]
        self._handed_on: set[str] = set()
        """Those of `_unsaved` that passes change in place. Like plain attributes, they go from one to the next."""
        for device in devices[1:]:
            tensors = {name: _copy(each, device) for name, each in self._own().items()}
            with self._holding(tensors):
                self._others.append(Tower(device, tensors, Buffers(model, keys, Group())))

    def _own(self) -> dict[str, Tensor]:
        return {
            name: each for name, each in tensors_of(self._model).items() if self._first_name.get(name) == name
        }

    @contextmanager
    def _holding(self, tensors: dict[str, Tensor]) -> Iterator[None]:
        """Swap `tensors` into the model's modules for the length of the context."""
        own = {
            slot: torch_private.swap(*slot, tensors[first])
            for slot, first in self._slots.items()
            if first in tensors
        }
        try:
            yield
        finally:
            for slot, tensor in own.items():
                # A module may have assigned a new tensor to a buffer.
                tensors[self._slots[slot]] = torch_private.swap(*slot, tensor)

    @torch.no_grad()
    def begin(self) -> None:
        """Copy the weights to every tower, before any pass: a copy between GPUs waits for the work on both."""
        own = self._own()
        for tower in self._others:
            for name, tensor in own.items():
                if (copy := tower.tensors.get(name)) is None or copy.shape != tensor.shape:
                    copy = tower.tensors[name] = _copy(tensor, tower.device)
                copy.copy_(tensor, non_blocking=True)
                if isinstance(copy, nn.Parameter):
                    copy.requires_grad_(tensor.requires_grad).grad = None
            with self._holding(tower.tensors):
                tower.buffers.begin_step()

    @property
    def other_buffers(self) -> list[Buffers]:
        return [tower.buffers for tower in self._others]

    def device_of(self, micro_batch: int) -> torch.device:
        return self.devices[micro_batch % len(self.devices)]

    @contextmanager
    def running(self, micro_batch: int) -> Iterator[tuple[torch.device, Buffers]]:
        """Swap in the tower that runs this micro-batch. Towers take micro-batches round-robin, as ranks do."""
        if (place := micro_batch % len(self.devices)) == 0:
            versions = {name: torch_private.version(self._model.get_buffer(name)) for name in self._unsaved}
            yield self.devices[0], self._first_buffers
            self._handed_on.update(
                name
                for name in versions
                if torch_private.version(self._model.get_buffer(name)) > versions[name]
            )
            return
        tower = self._others[place - 1]
        for name in self._handed_on:
            tower.tensors[name] = _copy(self._model.get_buffer(name), tower.device)
        with ExitStack() as contexts:
            if tower.device.type == "cuda":
                contexts.enter_context(torch.cuda.device(tower.device))
                contexts.enter_context(seeds.generators_preserved(tower.device))
            contexts.enter_context(self._holding(tower.tensors))
            yield tower.device, tower.buffers
        for name in self._handed_on:
            self._model.get_buffer(name).data = tower.tensors[name].to(self.devices[0], copy=True)

    def merge_buffers(self) -> None:
        for tower in self._others:
            with self._holding(tower.tensors):
                self._first_buffers.absorb(tower.buffers)

    def merge(self) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """Merge each other tower's buffers into the first's, and yield (the first's parameters, its gradients)."""
        self.merge_buffers()
        own = self._own()
        for tower in self._others:
            found = {name: each.grad for name, each in tower.tensors.items() if each.grad is not None}
            if found:
                gradients = [each.to(self.devices[0], non_blocking=True) for each in found.values()]
                yield [own[name] for name in found], gradients
            for name in found:
                tower.tensors[name].grad = None


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    values = tensor.detach().to(device, copy=True)
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
