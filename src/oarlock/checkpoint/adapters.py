"""Choose the tensors of a peft adapter's folder, and check a stored adapter against a model."""

import json
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from oarlock.errors import BadInput
from oarlock.torch_private import NormWithStatistics

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE_CONFIG = "base_config.json"
"""The base's own config, for merging. Named config.json, it would make the folder pass for a whole model."""
# These change what an adapter computes, and show in no tensor's name or shape.
_UNSEEN_SETTINGS = ("lora_alpha", "alpha_pattern", "use_rslora")


def is_adapted(model: nn.Module) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(model, peft.PeftModel)


def stored_keys(model: Any) -> dict[str, str] | None:
    """Map each key of the adapter's file to the model's key. None if peft computes what it saves, as for P-tuning."""
    import peft

    state, adapter = model.state_dict(), model.active_adapter
    config = model.peft_config[adapter]
    embeddings: Any = _is_resized(model.get_base_model(), config.base_model_name_or_path) or "auto"
    # With the base's name, peft would ask the hub whether the embeddings were resized.
    with warnings.catch_warnings(action="ignore"), patch.object(config, "base_model_name_or_path", None):
        saved = peft.get_peft_model_state_dict(model, state, adapter, save_embedding_layers=embeddings)
    key_of = {id(tensor): key for key, tensor in state.items()}
    prompt = f"prompt_encoder.{adapter}.embedding.weight"
    keys = {}
    for key, tensor in saved.items():
        if id(tensor) in key_of:
            keys[key] = key_of[id(tensor)]
        elif prompt in state and not tensor.is_meta and torch.equal(tensor, state[prompt]):
            keys[key] = prompt
        else:
            return None
    # peft would leave these out, but it loads them.
    taken = set(keys.values())
    return keys | {key: key for key in _changed_by_training(model) if key in state and key not in taken}


def _is_resized(base: Any, name: str | None) -> bool:
    """Whether the base's vocabulary differs from that in its folder, or in the Hugging Face cache."""
    if not (name and hasattr(getattr(base, "config", None), "get_text_config")):
        return False
    try:
        stored, _ = base.config.get_config_dict(name, local_files_only=True)
        before = type(base.config).from_dict(stored) if stored else base.config
    except (OSError, ValueError):
        return False
    now, then = (getattr(each.get_text_config(), "vocab_size", None) for each in (base.config, before))
    return now != then


def _changed_by_training(model: nn.Module) -> list[str]:
    statistics = [
        key
        for name, module in model.named_modules()
        if isinstance(module, NormWithStatistics) and ".modules_to_save." not in name
        for key, _ in module.named_buffers(name)
    ]
    return [key for key, weight in model.named_parameters() if weight.requires_grad] + statistics


def check_settings(folder: Path, ours: Mapping[str, Any]) -> None:
    """Refuse a stored adapter that a model with the peft config `ours` would scale differently."""
    try:
        theirs = dict(json.loads((folder / CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise BadInput(f"{folder / CONFIG} is not a peft config; copy or save the adapter again") from None
    for name in ("r", *_UNSEEN_SETTINGS):
        if name in theirs and (theirs[name] or None) != (ours.get(name) or None):
            flag = {"r": "lora", "lora_alpha": "lora_alpha"}.get(name)
            raise BadInput(
                f"the adapter in {folder} has {name}={theirs[name]}, and the model's has {ours.get(name)}; "
                "give the model's peft config that value"
                + (f", which for the text task is --set {flag}={theirs[name]}" if flag else "")
            )
