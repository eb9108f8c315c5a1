"""What training changes in a model outside its state dict, so that a resume continues as the unbroken run would.

That is a counter in an attribute of a module or of the task, a rate or a mode that a callback has set, a small buffer
that is not persistent, and which parameters a callback has frozen or thawed.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oarlock import torch_private
from oarlock.checkpoint import values
from oarlock.checkpoint.folder import Checkpoint
from oarlock.checkpoint.save import Snapshot
from oarlock.comm.group import Group
from oarlock.errors import listing
from oarlock.parallel.drift import checksum
from oarlock.parallel.model import ParallelModel
from oarlock.training.state import Stateful

_MOST_ELEMENTS = 1 << 14


def _with_own_state(model: nn.Module) -> dict[str, nn.Module]:
    """All modules but quantised layers, whose buffers are their loaded weight."""
    return {path: each for path, each in model.named_modules() if not hasattr(type(each), "quantize_weight")}


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """What a module holds outside the state dict: its attributes, and its buffers that are not persistent."""
    unsaved = {
        name: each
        for name, each in module.named_buffers(recurse=False)
        if not torch_private.is_persistent(module, name)
    }
    return {name: each for name, each in (vars(module) | unsaved).items() if "_hooks" not in name}


def _is_number(value: Any) -> bool:
    return type(value) in (bool, int, float) or isinstance(value, np.integer | np.floating)


def _is_small(value: Any) -> bool:
    is_plain = (
        type(value) is Tensor and value.layout == torch.strided and not (value.requires_grad or value.is_meta)
    )
    return _is_number(value) or (is_plain and value.numel() <= _MOST_ELEMENTS)


def _outline(value: Any) -> Any:
    """If this has changed, the module has built a cache, which its numbers may describe."""
    if isinstance(value, Tensor):
        return value.shape
    return len(value) if isinstance(value, list | dict | tuple) else value is None


def _differ(first: Any, now: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(now, Tensor):
        return first.shape != now.shape or not torch.equal(first, now.to(first))
    return isinstance(first, Tensor) or isinstance(now, Tensor) or bool(first != now)


class ModuleState(Stateful):
    def __init__(self, model: ParallelModel, task: object, group: Group, is_private: bool) -> None:
        """Under DP-SGD no value is saved, since it may come from a sample."""
        self._task, self._is_private = task, is_private
        of_task = [each for owner in (*reversed(type(task).__mro__), task) for each in vars(owner).items()]
        self._of_task = {name: each for name, each in dict(of_task).items() if _is_number(each)}
        self._model, self._group, self._modules = model, group, _with_own_state(model.module)
        self._first_frozen = {name for name, each in model.trainable.items() if not each.requires_grad}
        attributes = {path: attributes_of(module) for path, module in self._modules.items()}
        self._outlines = {
            path: {name: _outline(each[name]) for name in each} for path, each in attributes.items()
        }
        self._first = {
            path: {name: _copied(value) for name, value in each.items() if value is None or _is_small(value)}
            for path, each in attributes.items()
        }

    def _changed(self) -> dict[str, dict[str, Any]]:
        changed = {}
        for path, module in self._modules.items():
            now, first = attributes_of(module), self._first[path]
            mine = {
                name: now[name]
                for name in first
                if _is_small(now.get(name)) and _differ(first[name], now[name])
            }
            outlines = self._outlines[path]
            others = ((name, each) for name, each in now.items() if name not in mine)
            if mine and any(_outline(each) != outlines.get(name, False) for name, each in others):
                mine = {name: each for name, each in mine.items() if name == "training"}
            # A caller that has put the whole model in evaluation mode will put it back.
            if self._model.module.training != self._first[""]["training"]:
                mine.pop("training", None)
            if mine:
                changed[path] = mine
        return changed

    @property
    def has_changed(self) -> bool:
        return any(name != "training" for each in self._changed().values() for name in each)

    def compare_ranks(self) -> bool:
        """Warn of what differs between the data-parallel ranks. Returns whether any has changed an attribute."""
        mesh = self._model.mesh
        if mesh.data.size == 1:
            return False
        changed = {
            f"{path}.{name}".lstrip("."): checksum([value]) if isinstance(value, Tensor) else repr(value)
            for path, each in self._changed().items()
            for name, value in each.items()
        }
        first, *others = mesh.data.all_gather_json(changed)
        if apart := sorted(
            {name for each in others for name in first | each if first.get(name) != each.get(name)}
        ):
            mesh.say_for_stage(
                f"each rank keeps its own {listing(apart)}, which is not in the state dict; if the model's output "
                "depends on it, register it as a persistent buffer"
            )
        return any(self._group.announce(bool(changed))())

    def _to_save(self) -> dict[str, dict[str, Any]]:
        return {
            path: {name: value for name, value in each.items() if name == "training" or not self._is_private}
            for path, each in self._changed().items()
        }

    def save(self, snapshot: Snapshot) -> None:
        """Save each module's changes, from the first rank that has any."""
        frozen = [name for name, each in self._model.trainable.items() if not each.requires_grad]
        mine = {path: values.encode(each, path) for path, each in self._to_save().items() if each}
        now = {name: (first, getattr(self._task, name, None)) for name, first in self._of_task.items()}
        counters = {name: pair for name, pair in now.items() if _is_number(pair[1]) and _differ(*pair)}
        if counters and not self._is_private:
            snapshot.training["task_attributes"] = values.encode(counters, "the task")
        everyones = self._group.all_gather_json([mine, frozen, sorted(self._first_frozen.difference(frozen))])
        if hooked := list(self._model.hooks):
            snapshot.training["hooked"] = hooked
        if attributes := {
            path: each for theirs, _, _ in reversed(everyones) for path, each in theirs.items()
        }:
            snapshot.training["attributes"] = attributes
        if frozen := sorted({name for _, theirs, _ in everyones for name in theirs}):
            snapshot.training["frozen"] = frozen
        if thawed := sorted({name for _, _, theirs in everyones for name in theirs}):
            snapshot.training["thawed"] = thawed

    def load(self, checkpoint: Checkpoint) -> None:
        for path, stored in checkpoint.training.get("attributes", {}).items():
            for name, value in values.decode(stored).items():
                self._set(path, name, value)
        for name, (first, value) in values.decode(
            checkpoint.training.get("task_attributes", {"dict": []})
        ).items():
            # Another first value was given on purpose.
            if self._of_task.get(name) == first:
                vars(self._task)[name] = value
        for name in self._model.trainable.keys() & checkpoint.training.get("frozen", []):
            self._model.trainable[name].requires_grad_(False)
        for name in self._model.trainable.keys() & checkpoint.training.get("thawed", []):
            self._model.trainable[name].requires_grad_(True)
        self._model.hooks.find()
        hooked = self._model.trainable.keys() & checkpoint.training.get("hooked", [])
        if lost := sorted(hooked.difference(self._model.hooks)):
            self._model.mesh.world.say_once(
                f"warning: {listing(lost)} had a hook, which no checkpoint can hold; register it in model()"
            )

    def reset(self) -> None:
        for name, each in self._model.trainable.items():
            each.requires_grad_(name not in self._first_frozen)
        for path, changed in self._changed().items():
            for name in changed:
                self._set(path, name, self._first[path][name])

    def _set(self, path: str, name: str, value: Any) -> None:
        """Set an attribute, if the module still has it: the task's code may have changed."""
        if name in self._first.get(path, ()):
            now = getattr(module := self._modules[path], name)
            device = now.device if isinstance(now, Tensor) else self._model.mesh.world.device
            setattr(module, name, value.to(device, copy=True) if isinstance(value, Tensor) else value)


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
