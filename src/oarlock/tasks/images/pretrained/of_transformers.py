"""A classifier of transformers, with its own image processor."""

import logging
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import InterpolationMode

import oarlock
from oarlock.tasks.images import layers
from oarlock.tasks.images.pretrained import files
from oarlock.tasks.images.samples import Preprocessing
from oarlock.tasks.text.huggingface.files import quiet

_log = logging.getLogger("oarlock.tasks")


class Classifier:
    def __init__(self, name: str, configs: files.Configs, size: int | None) -> None:
        self._name, self._configs, self._size = name, configs, size
        with (
            quiet(),
            files.refusing(f"transformers cannot read the config of model={name}", "upgrade transformers"),
            files.written(configs) as folder,
        ):
            self._config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if type(self._config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            raise oarlock.BadInput(
                f"model={name} is a {self._config.model_type}, which cannot classify images; "
                "choose one such as microsoft/resnet-50"
            )

    @cached_property
    def _processor(self) -> Any:
        with (
            quiet(),
            files.refusing(
                f"cannot load the image processor of model={self._name}",
                f"save its {files.PREPROCESSOR} beside the weights",
            ),
            files.written(self._configs) as folder,
        ):
            load = partial(transformers.AutoImageProcessor.from_pretrained, folder, trust_remote_code=False)
            processor = load()
            if not self._size:
                return processor
            ratio, settings = self._size / _sides(processor)[0], processor.to_dict()
            scaled: dict[str, Any] = {
                key: {edge: round(length * ratio) for edge, length in dict(settings[key]).items() if length}
                for key in ("size", "crop_size")
                if settings.get(key)
            }
            return load(**scaled)

    def preprocessing(self) -> Preprocessing:
        processor = self._processor
        height, width = _sides(processor)
        if not height == width == (self._size or height):
            raise oarlock.BadInput(
                f"the image processor of model={self._name} gives {height} x {width} pixels, where images needs "
                + ("that size; leave out size=" if self._size else "a square; choose another model")
            )
        is_cubic = getattr(processor, "resample", None) in (
            Image.Resampling.BICUBIC,
            InterpolationMode.BICUBIC,
        )
        return Preprocessing(
            height,
            partial(_processed, processor),
            partial(_processed, processor, do_resize=False, do_center_crop=False),
            None,
            InterpolationMode.BICUBIC if is_cubic else InterpolationMode.BILINEAR,
        )

    def build(self, classes: Sequence[str], with_weights: bool) -> nn.Module:
        config, kind = self._config, transformers.AutoModelForImageClassification
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: label for label, name in enumerate(classes)}
        model: nn.Module
        with quiet(), files.refusing(f"transformers cannot load model={self._name}", "check its files"):
            if not with_weights:
                model = kind.from_config(config, dtype=torch.float32, trust_remote_code=False)
                return model
            model, report = kind.from_pretrained(
                files.with_weights(self._name),
                config=config,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                trust_remote_code=False,
            )
        self._check(model, report, len(classes))
        layers.reset_head(model, len(classes))
        return model

    def _check(self, model: nn.Module, report: dict[str, Any], classes: int) -> None:
        """Refuse weights that transformers filled with random values. A missing norm only gets a warning."""
        body = dict(model.named_parameters()).keys() - layers.head_parameters(model, classes)
        misshapen = body & {key for key, *_ in report["mismatched_keys"]}
        missing = sorted(misshapen | (body & set(report["missing_keys"])))
        if misshapen or any(model.get_parameter(name).ndim > 1 for name in missing):
            raise oarlock.BadInput(
                f"the weights of model={self._name} do not fit its config: {len(missing)} are missing or misshapen, "
                f"such as {missing[0]}; copy or download the model again"
            )
        if missing:
            _log.warning(f"model={self._name} has no {', '.join(missing)}, which start from new values")

    def save_assets(self, folder: Path) -> None:
        self._processor.save_pretrained(folder)


def _processed(processor: Any, image: Image.Image, **options: bool) -> Tensor:
    pixels: Tensor = processor(image, return_tensors="pt", **options)["pixel_values"][0]
    return pixels


def _sides(processor: Any) -> tuple[int, int]:
    height, width = _processed(processor, Image.new("RGB", (48, 32))).shape[-2:]
    return height, width
