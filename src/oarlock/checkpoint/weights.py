"""Open weights from a checkpoint, a Hugging Face folder, or a safetensors or .pt file, and load each rank's shards."""

import json
import math
import pickle
import warnings
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from oarlock.checkpoint import adapters, folder, hugging_face, preprocessing, references, values
from oarlock.checkpoint.references import Reference
from oarlock.checkpoint.tensor_files import Spec, TensorFiles, Tensors
from oarlock.errors import BadInput, listing
from oarlock.shards import ModelState, Region, raw_bytes
from oarlock.transformers_private import without_peft

CLASSES = "classes"
"""The key of a classifier's class names, in a checkpoint's training state and in a file's metadata."""
UNTRAINED = "untrained"
"""In a file's metadata: the tensors that a federation's silos kept to themselves, still at their initial values."""
_COMPARED_AT_ONCE = 2**22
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
    is_adapter: bool = False
    classes: list[str] | None = None
    references: Sequence[Reference] = ()
    """To those of `tensors` that lie in other files."""
    preprocessing_state: preprocessing.State | None = None
    untrained: list[str] | None = None

    @classmethod
    def of(cls, checkpoint: folder.Checkpoint) -> "Weights":
        extra = {key: values.decode(item) for key, item in checkpoint.manifest["extra_state"].items()}
        aliases, classes = checkpoint.manifest["aliases"], checkpoint.training.get(CLASSES)
        tensors, state = checkpoint.tensors("model"), preprocessing.in_checkpoint(checkpoint)
        own = cls(checkpoint.path, tensors, aliases, extra, classes=classes, preprocessing_state=state)
        return own.joined_with(checkpoint.manifest.get(references.KEY, []))

    def joined_with(self, described: list[Any]) -> "Weights":
        found = [Reference(each, self.path, lambda path: _open_alone(path).tensors) for each in described]
        return (
            replace(self, tensors=references.Joined([*found, self.tensors]), references=found)
            if found
            else self
        )


def metadata_for(classes: list[str] | None, state: preprocessing.State | None) -> dict[str, str]:
    """What an exported file says about its classes and its task's preprocessing."""
    return ({CLASSES: json.dumps(classes)} if classes else {}) | preprocessing.metadata_for(state)


def metadata_of(described: list[Any], aliases: Mapping[str, str]) -> dict[str, str]:
    """What a file that leaves its frozen weights out says about them."""
    content = {"format": folder.WITH_REFERENCES, "references": described, "aliases": aliases}
    return {references.KEY: json.dumps(content)} if described else {}


def _note_in(file: Path, key: str) -> Any:
    with safe_open(file, "pt") as content:
        text = (content.metadata() or {}).get(key, "null")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None  # another program's


def _with_notes(stored: Weights, file: Path) -> Weights:
    """Add what `metadata_for` wrote into `file`."""
    state = preprocessing.read(_note_in(file, preprocessing.KEY), file)
    classes, untrained = (class_names_in(_note_in(file, key)) for key in (CLASSES, UNTRAINED))
    return replace(stored, classes=classes, preprocessing_state=state, untrained=untrained)


def class_names_in(value: Any) -> list[str] | None:
    return value if isinstance(value, list) and all(isinstance(name, str) for name in value) else None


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
    stored = _open_alone(path)
    note = (
        _note_in(path, references.KEY) if isinstance(stored.tensors, TensorFiles) and path.is_file() else None
    )
    if not (isinstance(note, dict) and "references" in note):
        return stored
    if note.get("format") != folder.WITH_REFERENCES:
        raise folder.NewerFormat(f"{path} is from a newer Oarlock than this; upgrade Oarlock")
    return replace(stored, aliases=note["aliases"]).joined_with(note["references"])


def _open_alone(path: Path) -> Weights:
    if hugging_face.is_single_file(path):
        path = path.parent
    if path.is_dir() and (files := hugging_face.weight_files(path)):
        is_adapter = files[0].stem == Path(adapters.WEIGHTS).stem
        if files[0].suffix != ".safetensors":
            return Weights(path, open_weights(files[0]).tensors, pretrained=True, is_adapter=is_adapter)
        tensors = TensorFiles(files)
        return _with_notes(Weights(path, tensors, pretrained=True, is_adapter=is_adapter), files[0])
    if path.is_dir():
        return Weights.of(folder.Checkpoint.open(path))
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if start[8:] == b"{" or path.suffix == ".safetensors":
        return _with_notes(Weights(path, TensorFiles([path])), path)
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
        raise BadInput(f"{path} is neither safetensors nor a complete .pt file ({reason})") from None


def _unwrapped(key: str) -> str:
    """Strip the wrapper names that DDP and torch.compile add to a key."""
    *modules, name = key.split(".")
    return ".".join([*(module for module in modules if module not in _WRAPPER_NAMES), name])


def _spellings(key: str, weights: Weights) -> list[str]:
    """List how the weights may spell a key: in a Hugging Face folder, also without peft's wrappers or a prefix."""
    if not weights.pretrained:
        return [key]
    bare = without_peft(key)
    return [
        key,
        key.replace(".default.", "."),
        *(() if weights.is_adapter else (bare, bare.partition(".")[2])),
    ]


@dataclass(frozen=True)
class Match:
    """How stored weights fit a model. Tied tensors go by their first key."""

    weights: Weights
    sources: dict[str, str]
    """The stored key for each of the model's that has one."""
    missing: list[str]
    unfit: dict[str, str]
    """Keys whose stored tensors cannot be used, each with the reason."""
    unknown: list[str]
    """The stored keys that the model has no use for."""

    @property
    def fitting(self) -> dict[str, str]:
        return {key: source for key, source in self.sources.items() if key not in self.unfit}

    def check(self, expected: Collection[str], partial: bool, advice: str) -> None:
        """Raise if nothing fits or, without `partial`, if anything is amiss. The error then ends in `advice`."""
        missing = [key for key in self.missing if key in expected]
        # A model may leave out a pretrained head.
        may_hold_more = self.weights.pretrained and not self.weights.is_adapter
        faults = [
            *([f"it lacks {listing(missing)}"] if missing else []),
            *([f"the model has no {listing(self.unknown)}"] if self.unknown and not may_hold_more else []),
            *([listing(self.unfit.values(), 2)] if self.unfit else []),
        ]
        if not self.fitting:
            advice = ""
        if self.weights.is_adapter:
            advice = (
                f"; it holds only an adapter, so give the model one like its {adapters.CONFIG}, which for the "
                f"text task is --set lora=RANK and lora_targets=LAYERS{advice}"
            )
        if faults and not (partial and self.fitting):
            raise BadInput(f"{self.weights.path} does not fit the model: {'; '.join(faults)}{advice}")


def match(state: ModelState, weights: Weights) -> Match:
    specs = weights.tensors.specs
    stored = {key: key for key in specs} | weights.aliases
    unwrapped = {_unwrapped(key): source for key, source in stored.items()}
    sources: dict[str, str] = {}
    unfit: dict[str, str] = {}
    used: set[str] = set()
    for key, shape in state.shapes.items():
        source = next(filter(None, map(stored.get, _spellings(key, weights))), unwrapped.get(_unwrapped(key)))
        if source is None:
            continue
        used.add(source)
        first = state.aliases.get(key, key)
        if tuple(specs[source][1]) != shape:
            unfit[first] = f"{key} is {list(specs[source][1])} there and {list(shape)} in the model"
        other = sources.setdefault(first, source)
        if other != source and first not in unfit and not _are_equal(weights.tensors, other, source):
            unfit[first] = (
                f"{first} and {key} differ there, and are one tensor in the model (untie them in model(), "
                "for transformers with tie_word_embeddings=False)"
            )
    if weights.pretrained and not weights.is_adapter:
        # peft's trainable copy of a tied head starts from the embeddings.
        tied = {without_peft(key): sources[first] for key, first in state.aliases.items() if first in sources}
        copies = (key for key in state.shapes if key not in state.aliases and without_peft(key) in tied)
        sources = {key: tied[without_peft(key)] for key in copies} | sources
    missing = [key for key in state.shapes if key not in sources and key not in state.aliases]
    known = {_unwrapped(key) for key in (*state.shapes, *state.extra)}
    unknown = [
        key
        for key, source in stored.items()
        if _unwrapped(key) not in known
        and not (weights.pretrained and (source in used or key.endswith(_NO_LONGER_STORED)))
    ]
    return Match(weights, sources, missing, unfit, unknown)


def _are_equal(tensors: Tensors, first: str, second: str) -> bool:
    """Compare two stored tensors of one shape, some rows at a time."""
    (dtype, shape), whole = tensors.specs[first], Region.whole(tensors.specs[first][1])
    rows = max(1, _COMPARED_AT_ONCE // max(1, math.prod(shape[1:])))
    blocks = [whole.take(0, [(row, row + rows)]) for row in range(0, shape[0], rows)] if shape else [whole]
    for block in blocks:
        ours, theirs = torch.empty((2, *block.local_shape), dtype=dtype)
        tensors.read_into(first, block, ours)
        tensors.read_into(second, block, theirs)
        if not (torch.equal(ours, theirs) or raw_bytes(ours) == raw_bytes(theirs)):
            return False
    return True


def read(state: ModelState, weights: Weights, sources: Mapping[str, str]) -> None:
    """Load this rank's shards of the keys in `sources`."""
    for key, part in state.parts.items():
        if key in sources:
            weights.tensors.read_into(sources[key], part.region, part.tensor)
