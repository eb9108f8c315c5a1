"""After training, put a sharded model's tensors back together on every rank."""

from collections.abc import Mapping, Sequence

import psutil
import torch
from torch import Tensor, nn

from oarlock import torch_private
from oarlock.comm.world import World
from oarlock.parallel.fsdp import local
from oarlock.parallel.spec import tensors_of
from oarlock.shards import Part


def all_have_room(needed: int, world: World) -> bool:
    """Return whether every rank has `needed` bytes free on its device."""
    device = world.device
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        room = torch.cuda.mem_get_info(device)[0] + cached
    else:
        room = psutil.virtual_memory().available // world.local_size
    return all(world.everyone.announce(needed < room)())


def gather(owned: Part | None, shape: Sequence[int], dtype: torch.dtype, world: World) -> Tensor:
    """Return the unsharded tensor of which this rank owns the part `owned`, if any.

    Each value has one owner, so a sum of bytes gives it exactly, whatever its dtype.
    """
    whole = torch.zeros(shape, dtype=dtype, device=world.device)
    if owned:
        for there, here in owned.region.boxes():
            whole[there] = owned.tensor.detach()[here]
    if whole.numel():
        world.everyone.all_reduce(whole.view(-1).view(torch.uint8))
    return whole


def assign(model: nn.Module, values: Mapping[str, Tensor], first_name: Mapping[str, str]) -> None:
    """Give the model unsharded `values`.

    FSDP's parameters are replaced. All others are filled in place, so that the task's references stay valid.
    """
    tensors = tensors_of(model)
    for first, whole in values.items():
        if local(tensors[first]) is tensors[first]:
            tensors[first].grad, tensors[first].data = None, whole
        else:
            tensors[first] = nn.Parameter(whole, tensors[first].requires_grad)
    for name, first in first_name.items():
        path, _, attribute = name.rpartition(".")
        if first in values:
            torch_private.swap(model.get_submodule(path), attribute, tensors[first])
