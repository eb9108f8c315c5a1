"""Pretrained classifiers of timm, transformers and torchvision. Each library's file here implements `Pretrained`."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

from pydantic import BaseModel
from torch import nn

from oarlock import extras
from oarlock.tasks.images import models
from oarlock.tasks.images.pretrained import files
from oarlock.tasks.images.samples import Preprocessing

TORCHVISION = "torchvision/"


class Description(BaseModel):
    """All that builds a model and its preprocessing again, but for the weights. A run stores it."""

    library: Literal["timm", "transformers", "torchvision"]
    configs: dict[Literal["config.json", "preprocessor_config.json"], dict[str, Any]] = {}


class Pretrained(Protocol):
    def preprocessing(self) -> Preprocessing: ...

    def build(self, classes: Sequence[str], with_weights: bool) -> nn.Module:
        """The classifier, with a new head for `classes`."""

    def save_assets(self, folder: Path) -> None: ...


def is_named_by(model: str) -> bool:
    """Whether `model` is a hub name or a folder. A folder that is called resnet18 needs ./ before its name."""
    return "/" in model or (Path(model).is_dir() and model.lower() not in models.names())


def describe(model: str) -> Description:
    """Read or download a model's configuration, but not its weights."""
    if model.startswith(TORCHVISION):
        return Description(library="torchvision")
    configs: Any = files.configs(model)
    return Description(
        library="transformers" if "model_type" in configs[files.CONFIG] else "timm", configs=configs
    )


def is_like_a_transformer(model: str, description: Description) -> bool:
    """Whether the model needs a transformer's low learning rate. ConvNeXt does too.

    In timm, a fixed input size is the sign of position embeddings.
    """
    if description.library == "torchvision":
        return model.removeprefix(TORCHVISION).lower().startswith(("vit", "swin", "maxvit", "convnext"))
    config = description.configs.get("config.json", {})
    if "convnext" in str(config.get("model_type") or config.get("architecture")):
        return True
    part = config.get("pretrained_cfg") or config.get("vision_config") or config
    return any(part.get(key) for key in ("fixed_input_size", "num_attention_heads", "num_heads"))


def from_description(model: str, description: Description, size: int | None) -> Pretrained:
    if description.library != "torchvision":
        extras.require("timm" if description.library == "timm" else "huggingface", f"model={model}")
    library = importlib.import_module(f"{__name__}.of_{description.library}")
    found: Pretrained = library.Classifier(model, description.configs, size)
    return found
