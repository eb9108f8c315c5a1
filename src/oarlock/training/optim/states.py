"""The optimizers' state of each parameter in a checkpoint, under PARAMETER/NAME, whichever optimizer has it.

A tensor within a list or dict, such as one of Shampoo's preconditioners, is PARAMETER/NAME[N]. The JSON then has the
list, with None in its place.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from oarlock import torch_private
from oarlock.checkpoint import values
from oarlock.checkpoint.folder import Checkpoint
from oarlock.checkpoint.save import Snapshot
from oarlock.checkpoint.tensor_files import read_whole
from oarlock.parallel.owners import saves_unsplit
from oarlock.shards import Part, Region


def save(optimizers: Sequence[Optimizer], parts: Mapping[str, Part], snapshot: Snapshot) -> None:
    states = {tensor: state for optimizer in optimizers for tensor, state in _of(optimizer)}
    tensors = snapshot.tensors["optimizer"] = {}
    for name, part in parts.items():
        for key, value in states.get(part.tensor, {}).items():
            if isinstance(value, Tensor):
                tensors[f"{name}/{key}"] = _as_part(value, part)
                continue
            leaves, structure = torch_private.tree_flatten(value)
            for place, leaf in enumerate(leaves):
                if isinstance(leaf, Tensor):
                    tensors[f"{name}/{key}[{place}]"], leaves[place] = _as_part(leaf, part), None
            if saves_unsplit(part):
                snapshot.optimizer_values[f"{name}/{key}"] = torch_private.tree_unflatten(leaves, structure)


def _as_part(value: Tensor, weight: Part) -> Part:
    if value.shape == weight.tensor.shape:
        return Part(value, weight.region, weight.owned)
    return Part(value, Region.whole(value.shape), saves_unsplit(weight))


def _of(optimizer: Optimizer) -> Iterable[tuple[Tensor, Any]]:
    """Each parameter with its state. A wrapper such as Lookahead keeps them in its inner optimizer."""
    if optimizer.state or type(optimizer).state_dict is Optimizer.state_dict:
        return optimizer.state.items()
    weights = [each for group in optimizer.param_groups for each in group["params"]]
    return [(weights[place], state) for place, state in optimizer.state_dict().get("state", {}).items()]


def read(checkpoint: Checkpoint, parts: Mapping[str, Part]) -> dict[str, dict[str, Any]]:
    """The state of each of `parts` that has one, for this rank's region of it."""
    files = checkpoint.tensors("optimizer")
    states: dict[str, dict[str, Any]] = defaultdict(dict)
    for stored, value in checkpoint.manifest["optimizer_values"].items():
        name, _, key = stored.rpartition("/")
        if name in parts:
            states[name][key] = values.decode(value)
    for stored, (dtype, shape) in files.specs.items():
        name, _, key = stored.rpartition("/")
        if (part := parts.get(name)) is None:
            continue
        # A scalar parameter's `step` must not follow it to the GPU, where each update would wait to read it.
        if shape and tuple(shape) == part.region.shape:
            tensor = torch.empty_like(part.tensor, dtype=dtype, requires_grad=False)
            files.read_into(stored, part.region, tensor)
        else:
            tensor = read_whole(files, stored)
        if (within := re.fullmatch(r"(.*)\[(\d+)\]", key)) and within[1] in states[name]:
            leaves, structure = torch_private.tree_flatten(states[name][within[1]])
            leaves[int(within[2])] = tensor
            states[name][within[1]] = torch_private.tree_unflatten(leaves, structure)
        else:
            states[name][key] = tensor
    return states


def counters(group: Mapping[str, Any]) -> dict[str, Tensor]:
    """Copies of the scalar tensors that an optimizer keeps in a group, as timm's LAMB does its count of steps."""
    scalars = {key: each for key, each in group.items() if isinstance(each, Tensor) and not each.ndim}
    return {key: each.clone() for key, each in scalars.items() if not key.endswith("lr")}


def set_counters(group: dict[str, Any], wanted: Mapping[str, Tensor]) -> None:
    devices = {key: group.pop(key).device for key in counters(group)}
    group.update({key: each.to(devices.get(key, each.device), copy=True) for key, each in wanted.items()})
