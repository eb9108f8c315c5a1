"""Find a model's files in a local folder or on the Hugging Face hub. timm and transformers both keep theirs there."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import oarlock
from oarlock import extras, fetching
from oarlock.tasks.library_errors import as_bad_input

CONFIG, PREPROCESSOR = "config.json", "preprocessor_config.json"
# In the order of preference.
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")
# The old head's labels are most of a config. A kernel's name could make transformers download code.
_LEFT_OUT = {"id2label", "label2id", "label_names", "label_descriptions", "attn_implementation"}

Configs = Mapping[Any, dict[str, Any]]
"""The content of JSON files, by their names."""


def configs(model: str) -> dict[str, dict[str, Any]]:
    """Read or download the model's JSON configs, by file name."""
    folder, found = _folder(model, [CONFIG, PREPROCESSOR]), {}
    if not (folder / CONFIG).is_file():
        raise oarlock.BadInput(
            f"model={model} has no {CONFIG}; give a folder that timm or save_pretrained wrote, "
            "or give a run's weights to --init-from"
        )
    for path in filter(Path.is_file, (folder / CONFIG, folder / PREPROCESSOR)):
        with refusing(f"cannot read {path}", "copy or download it again"):
            found[path.name] = _essentials(json.loads(path.read_bytes()))
    if not found[CONFIG].keys() & {"model_type", "architecture"}:
        raise oarlock.BadInput(
            f"the {CONFIG} of model={model} is neither timm's nor transformers'; give one that is"
        )
    return found


def _essentials(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _essentials(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _LEFT_OUT and not key.startswith("_")
    }


@contextmanager
def written(configs: Configs) -> Iterator[str]:
    """Write the configs into a temporary folder, since both libraries load from one."""
    with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
        for name, config in configs.items():
            Path(folder, name).write_text(json.dumps(_essentials(config)))
        yield folder


def with_weights(model: str) -> Path:
    """Return the model's folder, after downloading one format of its weights if needed."""
    for pattern in _WEIGHTS:
        if any((folder := _folder(model, [CONFIG, pattern])).glob(pattern)):
            return folder
    raise oarlock.BadInput(
        f"model={model} has neither model.safetensors nor pytorch_model.bin; "
        "add one, or train it from scratch with --set pretrained=false"
    )


def _folder(model: str, patterns: list[str]) -> Path:
    if (path := Path(model).expanduser()).is_dir():
        return path.absolute()
    if path.exists() or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise oarlock.BadInput(
            f"model={model} is not a folder; give the folder that holds {CONFIG}, or a name on the Hugging Face hub"
        )
    if find_spec("huggingface_hub") is None:
        extras.require("timm" if model.startswith("timm/") else "huggingface", f"model={model}")
    with (
        _quiet_hub(),
        refusing(
            f"model={model} is not a folder, and cannot be fetched from the Hugging Face hub",
            "check the name, which looks like timm/resnet18.a1_in1k or microsoft/resnet-50, and the connection",
        ),
    ):
        return fetching.from_hub(model, allow_patterns=patterns, ignore_patterns="*/*")


@contextmanager
def _quiet_hub() -> Iterator[None]:
    """Silence the hub's progress bars and warnings, which every rank would repeat."""
    from huggingface_hub import utils as hub

    with ExitStack() as undo:
        undo.callback(hub.logging.set_verbosity, hub.logging.get_verbosity())
        hub.logging.set_verbosity_error()
        if not (hub.are_progress_bars_disabled() or "HF_HUB_DISABLE_PROGRESS_BARS" in os.environ):
            undo.callback(hub.enable_progress_bars)
            hub.disable_progress_bars()
        yield


@contextmanager
def refusing(what: str, fix: str) -> Iterator[None]:
    """Turn a library's failure into one line. Within it, no library can unpickle without restriction."""
    with as_bad_input(what, fix), patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
        yield
