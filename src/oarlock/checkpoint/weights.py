"""Open weights wherever they lie, and load them into a laid-out model."""

import pickle
import warnings
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oarlock.checkpoint import folder, hugging_face, values
from oarlock.checkpoint.tensor_files import Spec, TensorFiles, Tensors
from oarlock.errors import BadInput, listing
from oarlock.shards import ModelState, Region

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model")
_WRAPPER_NAMES = ("module", "_orig_mod")
_NO_LONGER_STORED = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq", ".position_ids")


@dataclass(frozen=True)
class Weights:
    path: Path
    tensors: Tensors
    aliases: dict[str, str] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)
    pretrained: bool = False
    """From a Hugging Face folder, which may spell keys its own way, and hold more than the model has."""

    @classmethod
    def of(cls, checkpoint: folder.Checkpoint) -> "Weights":
        extra = {key: values.decode(item) for key, item in checkpoint.manifest["extra_state"].items()}
        return cls(checkpoint.path, checkpoint.tensors("model"), checkpoint.manifest["aliases"], extra)


class _InMemory:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.specs: dict[str, Spec] = {
            key: (value.dtype, tuple(value.shape)) for key, value in tensors.items()
        }

    def read_into(self, key: str, region: Region, local: Tensor) -> None:
        for there, here in region.boxes():
            local.detach()[here].copy_(self._tensors[key].detach()[there])


def locate(path: Path, say: Callable[[str], None]) -> Path:
    """The file, or the checked checkpoint folder, that `path` stands for."""
    if not path.exists():
        raise BadInput(
            f"{path} does not exist; name a safetensors or .pt file, a checkpoint or a run's folder"
        )
    return folder.find(path, say).path if path.is_dir() and not hugging_face.weight_files(path) else path


def open_weights(path: Path) -> Weights:
    """`path` comes from `locate`."""
    if path.is_dir() and (files := hugging_face.weight_files(path)):
        tensors = TensorFiles(files) if files[0].suffix == ".safetensors" else open_weights(files[0]).tensors
        return Weights(path, tensors, pretrained=True)
    if path.is_dir():
        return Weights.of(folder.Checkpoint.open(path))
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if start[8:] == b"{" or path.suffix == ".safetensors":
        return Weights(path, TensorFiles([path]))
    content = _load_restricted(path)
    while isinstance(content, Mapping) and (
        inner := [content[key] for key in _WRAPPER_KEYS if isinstance(content.get(key), Mapping)]
    ):
        content = inner[0]
    items = content.items() if isinstance(content, Mapping) else ()
    found = {str(key): value for key, value in items if isinstance(value, Tensor)}
    if not found:
        raise BadInput(f"{path} holds no state dict, at its top or under {' or '.join(_WRAPPER_KEYS)}")
    return Weights(path, _InMemory(found))


def _load_restricted(path: Path) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise BadInput(
            f"{path} is not a file of plain tensors, and pickled objects are never loaded because they can "
            "run code; save model.state_dict() alone, from the program that made it"
        ) from None
    except Exception as error:  # torch raises many kinds for a damaged file
        reason = str(error).partition("\n")[0][:100] or type(error).__name__
        raise BadInput(f"{path} is neither safetensors nor a whole .pt file ({reason})") from None


def _plain(key: str) -> str:
    """A key without what DDP and torch.compile add to it."""
    *modules, name = key.split(".")
    return ".".join([*(module for module in modules if module not in _WRAPPER_NAMES), name])


def _published(key: str) -> list[str]:
    """How a Hugging Face folder may spell a key: without peft's wrappers, and without the model's prefix."""
    bare = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
    return [key.replace(".default.", "."), bare, bare.partition(".")[2]]


def left_over(state: ModelState, weights: Weights) -> list[str]:
    """What a Hugging Face folder holds and the model does not take, but for masks that models no longer store."""
    taken = {spelling for key in state.shapes for spelling in (key, *_published(key))}
    return [key for key in weights.tensors.specs if key not in taken and not key.endswith(_NO_LONGER_STORED)]


def load_into(state: ModelState, weights: Weights, partial: bool = False, advice: str = "") -> list[str]:
    """Check everything first, then fill this rank's parts. Returns the keys that `partial` left alone."""
    stored = {key: key for key in weights.tensors.specs} | weights.aliases
    unwrapped = {_plain(key): source for key, source in stored.items()}
    sources: dict[str, str] = {}
    for key in state.shapes:
        spellings = [key, *(_published(key) if weights.pretrained else ())]
        if source := next(filter(None, map(stored.get, spellings)), None) or unwrapped.get(_plain(key)):
            sources.setdefault(state.aliases.get(key, key), source)
    misshapen = {
        key: f"{key} is {list(shape)} there and {list(state.shapes[key])} in the model"
        for key, source in sources.items()
        if tuple(shape := weights.tensors.specs[source][1]) != state.shapes[key]
    }
    missing = [key for key in state.shapes if key not in sources and key not in state.aliases]
    known = {_plain(key) for key in (*state.shapes, *state.extra)}
    unknown = [key for key in stored if _plain(key) not in known]
    if weights.pretrained:
        # New adapters keep their first values, and a model may leave out a pretrained head.
        missing, unknown = [key for key in missing if ".lora_" not in key], []
    faults = [
        *([f"it lacks {listing(missing)}"] if missing else []),
        *([f"the model has no {listing(unknown)}"] if unknown else []),
        *([listing(misshapen.values(), 2)] if misshapen else []),
    ]
    if weights.pretrained and missing and left_over(state, weights):
        advice = "; if transformers renames these keys on loading, call from_pretrained in model()"
    if missing and (weights.path / hugging_face.ADAPTER_CONFIG).is_file():
        advice = (
            f"; it holds only adapters, so name the run's model.safetensors{advice.replace('; ', ', or ', 1)}"
        )
    nothing_fits = len(sources) == len(misshapen)
    if faults and (nothing_fits or not partial):
        raise BadInput(
            f"{weights.path} does not fit the model: {'; '.join(faults)}{'' if nothing_fits else advice}"
        )
    for key, part in state.parts.items():
        if key in sources and key not in misshapen:
            weights.tensors.read_into(sources[key], part.region, part.tensor)
    return [*missing, *misshapen]
