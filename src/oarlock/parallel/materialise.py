"""Give each rank its part of the first weights, on its device. It never holds more of a meta model than one unit."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from oarlock.parallel.fsdp import FSDP
from oarlock.parallel.meta_init import MetaInit
from oarlock.parallel.sharding import Sharding
from oarlock.parallel.spec import ModelSpec, tensors_of


@dataclass(frozen=True)
class Initialiser:
    """Gives a tensor this rank's part of its first values, on its device."""

    spec: ModelSpec
    meta_init: MetaInit | None
    shardings: Mapping[str, Sharding]
    device: torch.device
    weights_follow: bool

    def __call__(self, name: str, tensor: Tensor) -> None:
        values, region = tensor.detach(), self.shardings[name].region
        # A pretrained folder has no adapters, and at zero they would never learn.
        is_loaded = self.weights_follow and name in self.spec.shapes and ".lora_" not in name
        if tensor.is_meta and is_loaded:
            values = torch.zeros(region.local_shape if region else tensor.shape, dtype=tensor.dtype)
        else:
            if tensor.is_meta and self.meta_init:
                values = self.meta_init.unsharded(name)
            values = region.cut(values) if region else values
        _replace(tensor, values.to(self.device))


def materialise(
    model: nn.Module,
    spec: ModelSpec,
    held: Collection[str],
    fill: Initialiser,
    fsdp: FSDP | None,
    units: list[str],
) -> None:
    """Fill and shard one unit at a time, so that only one is ever unsharded."""
    tensors = {name: each for name, each in tensors_of(model).items() if spec.first_name[name] == name}
    for name in [name for name in tensors if name not in held]:
        # Other stages' tensors stay, empty, so that the model keeps its names and its attributes.
        tensor = tensors.pop(name)
        _replace(tensor, torch.empty([0] * max(1, tensor.ndim), dtype=tensor.dtype, device=fill.device))
    if fsdp:
        for unit in units:
            names = [name for name in FSDP.own_tensors(unit, spec.first_name) if name in tensors]
            for name in names:
                fill(name, tensors.pop(name))
            fsdp.add_unit(unit, names)
    names = list(tensors)
    for name in names:
        fill(name, tensors.pop(name))
    if fsdp:
        fsdp.add_root(names)


def _replace(tensor: Tensor, values: Tensor) -> None:
    """In place, so that ties and the task's own references hold."""
    if tensor.is_meta:
        is_parameter = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(
            tensor, nn.Parameter(values, tensor.requires_grad) if is_parameter else values.detach()
        )
    else:
        tensor.data = values
