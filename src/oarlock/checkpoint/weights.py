"""Open weights from a checkpoint, a Hugging Face folder, or a safetensors or .pt file, and load each rank's shards."""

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
    """Stored weights, opened for reading. `aliases` and `extra` are as in `ModelState`."""

    path: Path
    tensors: Tensors
    aliases: dict[str, str] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)
    pretrained: bool = False
    """Whether they are from a Hugging Face folder, whose keys may be spelled differently or be unused."""

    @classmethod
    def of(cls, checkpoint: folder.Checkpoint) -> "Weights":
        extra = {key: values.decode(item) for key, item in checkpoint.manifest["extra_state"].items()}
        return cls(checkpoint.path, checkpoint.tensors("model"), checkpoint.manifest["aliases"], extra)


class _InMemory:
    """The `Tensors` of a loaded state dict."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.specs: dict[str, Spec] = {
            key: (value.dtype, tuple(value.shape)) for key, value in tensors.items()
        }

    def read_into(self, key: str, region: Region, local: Tensor) -> None:
        for in_full, in_local in region.boxes():
            local.detach()[in_local].copy_(self._tensors[key].detach()[in_full])


def locate(path: Path, say: Callable[[str], None]) -> Path:
    """Resolve a user's path to a file, a Hugging Face folder or a verified checkpoint: a run's newest, for a run."""
    if not path.exists():
        raise BadInput(
            f"{path} does not exist; name a safetensors or .pt file, a checkpoint or a run's folder"
        )
    return folder.find(path, say).path if path.is_dir() and not hugging_face.weight_files(path) else path


def open_weights(path: Path) -> Weights:
    """Open a path that `locate` returned."""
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
    """`torch.load` with `weights_only`, so that the file cannot run code."""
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


def _unwrapped(key: str) -> str:
    """Strip the wrapper names that DDP and torch.compile add to a key."""
    *modules, name = key.split(".")
    return ".".join([*(module for module in modules if module not in _WRAPPER_NAMES), name])


def _hugging_face_spellings(key: str) -> list[str]:
    """List how a Hugging Face folder may spell a key: without peft's wrappers, or the model's prefix."""
    bare = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
    return [key.replace(".default.", "."), bare, bare.partition(".")[2]]


def left_over(state: ModelState, weights: Weights) -> list[str]:
    """List the stored keys that the model does not use, apart from buffers that models no longer store."""
    taken = {spelling for key in state.shapes for spelling in (key, *_hugging_face_spellings(key))}
    return [key for key in weights.tensors.specs if key not in taken and not key.endswith(_NO_LONGER_STORED)]


def load_into(state: ModelState, weights: Weights, partial: bool = False, advice: str = "") -> list[str]:
    """Check all keys and shapes, and only then load this rank's shards.

    With `partial`, missing and misshapen keys are skipped and returned; otherwise they are an error, which ends
    in `advice`.
    """
    stored = {key: key for key in weights.tensors.specs} | weights.aliases
    unwrapped = {_unwrapped(key): source for key, source in stored.items()}
    sources: dict[str, str] = {}
    for key in state.shapes:
        spellings = [key, *(_hugging_face_spellings(key) if weights.pretrained else ())]
        if source := next(filter(None, map(stored.get, spellings)), None) or unwrapped.get(_unwrapped(key)):
            sources.setdefault(state.aliases.get(key, key), source)
    misshapen = {
        key: f"{key} is {list(shape)} there and {list(state.shapes[key])} in the model"
        for key, source in sources.items()
        if tuple(shape := weights.tensors.specs[source][1]) != state.shapes[key]
    }
    missing = [key for key in state.shapes if key not in sources and key not in state.aliases]
    known = {_unwrapped(key) for key in (*state.shapes, *state.extra)}
    unknown = [key for key in stored if _unwrapped(key) not in known]
    if weights.pretrained:
        # New adapters keep their initial values, and a model may leave out a pretrained head.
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
