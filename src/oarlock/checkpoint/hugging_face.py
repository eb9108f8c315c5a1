"""Read and write Hugging Face model folders: the config and tokenizer files that go beside the weights.

transformers and peft are used only if the model is one of theirs.
"""

import copy
import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from oarlock.errors import BadInput

WEIGHTS, ADAPTER_WEIGHTS = "model.safetensors", "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
CONFIGS = ("config.json", ADAPTER_CONFIG)


@dataclass(frozen=True)
class Assets:
    """A Hugging Face folder's files other than the weights, held in memory, and where its weights go."""

    files: dict[str, bytes]
    weights_file: str
    keys: dict[str, str] | None
    """For a peft adapter, each key of the adapter file mapped to the model's key. None saves the entire model."""

    @property
    def lora_alpha(self) -> float | None:
        """LoRA's alpha, which scales the adapters and is in no tensor."""
        alpha: float | None = json.loads(self.files.get(ADAPTER_CONFIG, "{}")).get("lora_alpha")
        return alpha


def assets_of(model: nn.Module, save_more: Callable[[Path], None]) -> Assets | None:
    """Collect the assets of a transformers or peft model, or return None for any other model.

    Call it before the model is parallelized. `save_more` adds the task's own files, such as a tokenizer, to a
    folder.
    """
    plain: Any = model
    peft, transformers = sys.modules.get("peft"), sys.modules.get("transformers.modeling_utils")
    is_adapted = peft is not None and isinstance(model, peft.PeftModel)
    if not (is_adapted or (transformers is not None and isinstance(model, transformers.PreTrainedModel))):
        return None
    keys = None
    with tempfile.TemporaryDirectory(prefix="oarlock-") as scratch:
        if peft and is_adapted:
            config = copy.deepcopy(plain.peft_config[plain.active_adapter])
            config.inference_mode = True
            config.save_pretrained(scratch)
            state = plain.state_dict()
            key_of = {id(tensor): key for key, tensor in state.items()}
            saved = peft.get_peft_model_state_dict(
                plain, state, plain.active_adapter, save_embedding_layers=False
            )
            keys = {key: key_of[id(tensor)] for key, tensor in saved.items()}
        else:
            _save_config(plain, scratch)
        save_more(Path(scratch))
        files = {
            str(path.relative_to(scratch)): path.read_bytes()
            for path in Path(scratch).rglob("*")
            if path.is_file()
        }
    return Assets(files, ADAPTER_WEIGHTS if is_adapted else WEIGHTS, keys)


def _save_config(model: Any, folder: str) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    if hasattr(config, "use_cache"):
        config.use_cache = True
    config.save_pretrained(folder)
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.to_json_file(Path(folder, "generation_config.json"))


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
    for name in (WEIGHTS, ADAPTER_WEIGHTS, "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
    raise BadInput(f"{folder} holds neither {WEIGHTS} nor {WEIGHTS}.index.json, nor a checkpoint")
