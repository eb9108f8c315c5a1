"""The model before it is parallelised: build it, list its tensors, and give all ranks the same initial weights."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch
from weakref import WeakSet

import torch
from torch import Tensor, nn

from oarlock import seeds
from oarlock.comm.group import Group
from oarlock.errors import BadInput, listing
from oarlock.shards import raw_bytes
from oarlock.task import Task


def build_model(task: Task, seed: int, device: torch.device) -> nn.Module:
    """Call the task's `model()` under the seed, put it in training mode, and refuse what cannot be parallelised."""
    with seeds.seeded(seed, device), _noting_train_calls() as asked_to_train:
        model = task.model()
    if not isinstance(model, nn.Module):
        raise BadInput(f"model() should return an nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise BadInput(f"model() returned a {type(model).__name__}; return the plain model, and use --nproc")
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise BadInput(
                f"{name} belongs to a lazy module; call the model once in model() to give it a shape"
            )
    # Pretrained models arrive in evaluation mode, perhaps with a new head. Modes that the task has mixed stay so.
    if not (model.training or any(each.training and each in asked_to_train for each in model.modules())):
        model.train()
    return model


@contextmanager
def _noting_train_calls() -> Iterator[WeakSet[nn.Module]]:
    """Collect the modules whose `train()` is called. `training` alone cannot tell those from new layers."""
    modules, train = WeakSet[nn.Module](), nn.Module.train

    def noting(module: nn.Module, mode: bool = True) -> nn.Module:
        if mode:
            modules.add(module)
        return train(module, mode)

    with patch.object(nn.Module, "train", noting):
        yield modules


def in_evaluation_mode(model: nn.Module) -> list[str]:
    """The outermost modules that are wholly in evaluation mode."""
    parts: list[str] = []
    for name, module in model.named_modules():
        if not (
            any(is_within(name, part) for part in parts[-1:])
            or any(each.training for each in module.modules())
        ):
            parts.append(name)
    return parts


def has_cache(arguments: Mapping[str, Any]) -> bool:
    """Return whether a call's named arguments include a key-value cache."""
    names = ("cache", "cache_params", "past_key_values", "past_key_value", "layer_past")
    return any(arguments.get(name) is not None for name in names)


def switch_off_caches(modules: Iterable[nn.Module]) -> list[Any]:
    """Stop Hugging Face models from keeping keys and values for generation. Returns the configs that it changed."""
    changed = []
    for module in modules:
        if getattr(config := vars(module).get("config"), "use_cache", False):
            setattr(config, "use_cache", False)  # noqa: B010
            changed.append(config)
    return changed


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers by name. A tied tensor appears under each of its names."""
    parameters = model.named_parameters(remove_duplicate=False)
    return dict(itertools.chain(parameters, model.named_buffers(remove_duplicate=False)))


def first_names(model: nn.Module) -> dict[str, str]:
    """Map each tensor name to the first name of the same tensor, which differs only for tied ones."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in tensors_of(model).items()}


def is_within(name: str, module: str) -> bool:
    """Return whether the dotted `name` is `module` or inside it. The empty string is the root module."""
    return not module or name == module or name.startswith(f"{module}.")


class ModelSpec:
    """The names and unsharded shapes of the plain model's tensors, which every rank knows whatever it holds."""

    def __init__(self, model: nn.Module) -> None:
        tensors, keys = tensors_of(model), model.state_dict(keep_vars=True)
        self.extra_keys = [key for key in keys if key.rpartition(".")[2] == "_extra_state"]
        if strange := [key for key in keys if key not in tensors and key not in self.extra_keys]:
            raise BadInput(
                f"the model's state_dict() has {listing(strange)}, which are not its parameters or buffers; "
                "remove the hook or wrapper that renames them"
            )
        self.first_name = first_names(model)
        self.all_shapes = {name: tuple(tensors[name].shape) for name in self.first_name.values()}
        """By first name, including non-persistent buffers."""
        saved = [*(key for key in keys if key in tensors), *(name for name, _ in model.named_parameters())]
        self.shapes = {key: tuple(tensors[key].shape) for key in saved}
        """By state-dict keys."""
        self.unsaved = [name for name, _ in model.named_parameters() if name not in keys]
        """Parameters that the model leaves out of its state dict."""
        kinds = {name: type(module) for name, module in model.named_modules(remove_duplicate=False)}
        self.owner_of = {key: kinds.get(key.rpartition(".")[0], nn.Module) for key in self.shapes}
        """The class of each tensor's module."""
        self.aliases = {key: first for key in self.shapes if (first := self.first_name[key]) != key}
        self.trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        self.frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
        self.parameter_count = sum(parameter.numel() for parameter in model.parameters())

    def reshape(self, buffers: Mapping[str, Sequence[int]]) -> None:
        for name, shape in buffers.items():
            self.all_shapes[name] = tuple(shape)
            self.shapes |= {key: tuple(shape) for key in self.shapes if self.first_name[key] == name}


def _check_same_shapes(model: nn.Module, group: Group) -> None:
    mine = [
        f"{name} as {list(each.shape)}{'' if each.requires_grad else ', not trained'}{', on meta' * each.is_meta}"
        for name, each in tensors_of(model).items()
    ]
    if group.agree(mine):
        return
    first, *others = group.all_gather_json(mine)
    for rank, theirs in enumerate(others, 1):
        for ours, other in itertools.zip_longest(first, theirs, fillvalue="no more tensors"):
            if ours != other:
                raise BadInput(
                    f"model() gave the ranks models of different shapes: rank 0 has {ours}, and rank {rank} has "
                    f"{other}; all need the same task and --set values"
                )


def agree_on_first_weights(model: nn.Module, group: Group) -> None:
    """Broadcast from rank 0 the tensors that differ by rank. None do unless the model has a generator of its own."""
    if group.size == 1:
        return
    _check_same_shapes(model, group)
    tensors = [each.detach() for each in (*model.parameters(), *model.buffers()) if not each.is_meta]
    # Small ones are copied, since a view for NumPy would forbid an observer to resize its buffers.
    views = (raw_bytes(each.clone() if each.numel() <= 1 else each) for each in tensors)
    checksums = group.all_gather_json(list(map(zlib.crc32, views)))
    for place, tensor in enumerate(tensors):
        if any(theirs[place] != checksums[0][place] for theirs in checksums):
            group.broadcast(values := tensor.cpu().contiguous())
            tensor.copy_(values)
