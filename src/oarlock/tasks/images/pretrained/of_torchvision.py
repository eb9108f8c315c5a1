"""A classifier of torchvision with one of its published weights, and the preprocessing of those."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torchvision
from torch import nn
from torchvision import transforms

import oarlock
from oarlock.tasks.images import downloads, layers, models
from oarlock.tasks.images.pretrained import TORCHVISION, files
from oarlock.tasks.images.samples import Preprocessing, Statistics, to_bytes


class Classifier:
    def __init__(self, name: str, configs: files.Configs, size: int | None) -> None:
        architecture, _, variant = name.removeprefix(TORCHVISION).partition(".")
        self._architecture = architecture.lower()
        models.check_in_torchvision(self._architecture)
        variants = torchvision.models.get_model_weights(self._architecture).__members__
        if (variant := variant.upper() or "DEFAULT") not in variants:
            raise oarlock.BadInput(
                f"torchvision has no weights {variant} for {architecture}; choose from {', '.join(variants)}"
            )
        self._weights = variants[variant]
        self._preset = self._weights.transforms()
        self._size: int = size or self._preset.crop_size[0]
        if self._architecture.startswith(("vit", "maxvit")) and [self._size] != self._preset.crop_size:
            raise oarlock.BadInput(
                f"the weights of model={name} fit only size={self._preset.crop_size[0]}; leave out size="
            )

    def preprocessing(self) -> Preprocessing:
        preset, size = self._preset, self._size
        side = round(preset.resize_size[0] * size / preset.crop_size[0])
        whole = transforms.Compose(
            [transforms.Resize(side, preset.interpolation), transforms.CenterCrop(size), to_bytes]
        )
        statistics = Statistics(tuple(preset.mean), tuple(preset.std))
        return Preprocessing(size, whole, to_bytes, statistics, preset.interpolation)

    def build(self, classes: Sequence[str], with_weights: bool) -> nn.Module:
        model = models.build(self._architecture, (3, self._size, self._size), len(classes))
        if hasattr(model, "transform_input"):
            # GoogLeNet's and Inception's weights were trained on other statistics, to which the model converts.
            vars(model)["transform_input"] = True
        if with_weights:
            head, stored = layers.head_parameters(model, len(classes)), self._published().state_dict()
            model.load_state_dict(
                {key: value if key in head else stored[key] for key, value in model.state_dict().items()}
            )
        return model

    def _published(self) -> nn.Module:
        folder, url = Path(torch.hub.get_dir(), "checkpoints"), self._weights.url
        path = folder / url.rpartition("/")[2]
        if not path.exists():
            with downloads.downloading(self._architecture, folder, f"{url} into it"):
                if not path.exists():  # another rank may have fetched it while this one waited
                    self._weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
        with files.refusing(f"cannot load {path}", "remove it, and it is downloaded again"):
            model: nn.Module = torchvision.models.get_model(self._architecture, weights=self._weights)
        return model

    def save_assets(self, folder: Path) -> None:
        """The exported file has torchvision's own keys, and needs nothing beside it."""
