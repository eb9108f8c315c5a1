"""Read and write Hugging Face model folders: the config and tokenizer files that go beside the weights.

transformers and peft are used only if the model is one of theirs.
"""

import copy
import dataclasses
import json
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from oarlock import transformers_private
from oarlock.checkpoint import adapters, preprocessors, rearrangement
from oarlock.checkpoint.rearrangement import Expression
from oarlock.errors import BadInput

WEIGHTS = "model.safetensors"
CONFIGS = ("config.json", adapters.CONFIG)
NO_PREPROCESSOR = (
    "no tokenizer or processor was saved with it; keep the model's as an attribute of the task, "
    "or write it in save_assets()"
)


@dataclass(frozen=True)
class Assets:
    """A Hugging Face folder's files other than the weights, held in memory, and where its weights go."""

    files: dict[str, bytes]
    weights_file: str
    keys: Mapping[str, Expression] | None
    """How each tensor of the weights file is made from the model's. None saves the model's own, tied ones once."""

    @property
    def is_adapter(self) -> bool:
        return self.weights_file == adapters.WEIGHTS

    @property
    def has_preprocessor(self) -> bool:
        return preprocessors.are_among(self.files)

    @property
    def lora_alpha(self) -> float | None:
        """LoRA's alpha, which scales the adapters and is in no tensor."""
        alpha: float | None = json.loads(self.files.get(adapters.CONFIG, "{}")).get("lora_alpha")
        return alpha

    def with_preprocessors_of(self, task: object, model: nn.Module) -> "Assets":
        """Add the tokenizers and processors that the task holds, unless it has saved some itself."""
        name = getattr(model, "name_or_path", None)
        if self.has_preprocessor or not (found := preprocessors.held_by(task, name)):
            return self
        files = _written_by(*(each.save_pretrained for each in found))
        return dataclasses.replace(self, files=files | self.files)


def assets_of(
    model: nn.Module, save_more: Callable[[Path], None], say: Callable[[str], None]
) -> Assets | None:
    """Collect the assets of a transformers or peft model, or return None for any other model.

    Call it before the model is parallelized. `save_more` adds the task's own files, such as a tokenizer, to a
    folder.
    """
    transformers = sys.modules.get("transformers.modeling_utils")
    keys: Mapping[str, Expression] | None
    if adapters.is_adapted(model):
        save_config, weights_file, keys = _save_adapter_config, adapters.WEIGHTS, adapters.stored_keys(model)
        if keys is None:
            say(
                "peft computes what it saves of this adapter, so it is exported as a file only; load that "
                "with load_state_dict, and call save_pretrained"
            )
            return None
    elif transformers is not None and isinstance(model, transformers.PreTrainedModel):
        save_config, weights_file, keys = _save_config, WEIGHTS, stored_keys(model, say)
    else:
        return None
    files = _written_by(partial(save_config, model), save_more)
    return Assets(files, weights_file, keys)


def stored_keys(model: nn.Module, say: Callable[[str], None]) -> dict[str, Expression] | None:
    try:
        return rearrangement.record(
            partial(transformers_private.as_saved, model), transformers_private.meta_state(model)
        )
    except (rearrangement.NotRearranged, NotImplementedError):
        say("this model's folder will have the keys of its state_dict(), not those of save_pretrained")
        return None


def _written_by(*writers: Callable[[Path], object]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="oarlock-") as scratch:
        for write in writers:
            write(Path(scratch))
        files = filter(Path.is_file, Path(scratch).rglob("*"))
        return {str(path.relative_to(scratch)): path.read_bytes() for path in files}


def _save_adapter_config(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.peft_config[model.active_adapter])
    config.inference_mode = True
    config.save_pretrained(str(folder))
    transformers = sys.modules.get("transformers.modeling_utils")
    if transformers is not None and isinstance(base := model.get_base_model(), transformers.PreTrainedModel):
        _save_config(base, folder)
        (folder / "config.json").rename(folder / adapters.BASE_CONFIG)


def _save_config(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None and hasattr(part, "use_cache"):
            part.use_cache = True
    config.save_pretrained(folder)
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.to_json_file(folder / "generation_config.json")


def is_single_file(path: Path) -> bool:
    """Whether this file holds all the weights of a folder that transformers or peft wrote."""
    config, key = (
        (adapters.CONFIG, "peft_type") if path.name == adapters.WEIGHTS else (CONFIGS[0], "model_type")
    )
    try:
        is_theirs = path.name in (WEIGHTS, adapters.WEIGHTS) and key in json.loads(
            path.with_name(config).read_bytes()
        )
    except (OSError, ValueError, TypeError):
        return False
    return is_theirs and weight_files(path.parent) == [path]


def weight_files(folder: Path) -> list[Path] | None:
    """List the weight files of a Hugging Face folder, or return None if `folder` is not one."""
    if not any((folder / name).is_file() for name in CONFIGS) or (folder / "checkpoints").is_dir():
        return None
    # As in transformers, a single file wins over an index, which an earlier save may have left.
    if (index := folder / f"{WEIGHTS}.index.json").is_file() and not (folder / WEIGHTS).is_file():
        try:
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            return [folder / Path(name).name for name in names]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise BadInput(f"{index} is not an index of weight files") from None
    for name in (WEIGHTS, adapters.WEIGHTS, "pytorch_model.bin", "adapter_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
    raise BadInput(f"{folder} holds neither {WEIGHTS} nor {WEIGHTS}.index.json, nor a checkpoint")
