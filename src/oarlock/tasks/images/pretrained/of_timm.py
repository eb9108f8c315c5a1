"""A classifier of timm, with the preprocessing that its config names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
from timm.data import create_transform, resolve_data_config, str_to_interp_mode
from torch import nn

import oarlock
from oarlock.tasks.images import layers
from oarlock.tasks.images.pretrained import files
from oarlock.tasks.images.samples import Preprocessing, Statistics, to_bytes


class Classifier:
    def __init__(self, name: str, configs: files.Configs, size: int | None) -> None:
        self._name, self._configs, self._size = name, configs, size
        config = configs[files.CONFIG]
        # Early uploads have one flat config.
        self._card: dict[str, Any] = config.get("pretrained_cfg", config)

    def preprocessing(self) -> Preprocessing:
        with files.refusing(
            f"cannot read the preprocessing of model={self._name}", f"repair its {files.CONFIG}"
        ):
            config = resolve_data_config(pretrained_cfg=self._card)
            channels, height, width = config["input_size"]
            if channels != 3 or (height != width and not self._size):
                raise oarlock.BadInput(
                    f"model={self._name} takes {channels} x {height} x {width} values, and images gives square "
                    "RGB pictures; " + ("add --set size=" if channels == 3 else "choose another model")
                )
            size = self._size or height
            whole = create_transform(**config | {"input_size": size}, normalize=False)
            statistics = Statistics(tuple(config["mean"]), tuple(config["std"]))
            return Preprocessing(
                size, whole, to_bytes, statistics, str_to_interp_mode(config["interpolation"])
            )

    def build(self, classes: Sequence[str], with_weights: bool) -> nn.Module:
        options: dict[str, Any] = {"num_classes": len(classes)}
        if self._size and self._card.get("fixed_input_size"):
            options["img_size"] = self._size  # timm then resamples the position embeddings
        fix = "check its files, or " + ("leave out size=" if "img_size" in options else "upgrade timm")
        with (
            files.refusing(f"timm cannot load model={self._name}", fix),
            files.written(self._configs) as bare,
        ):
            folder = files.with_weights(self._name) if with_weights else bare
            model: nn.Module = timm.create_model(f"local-dir:{folder}", pretrained=with_weights, **options)
        layers.reset_head(model, len(classes))
        return model

    def save_assets(self, folder: Path) -> None:
        """The exported file has timm's own keys, and needs nothing beside it."""
