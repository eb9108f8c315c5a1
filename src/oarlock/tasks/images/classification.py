"""The image classification task."""

import math
import shlex
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset

import oarlock
from oarlock.tasks.contracts import compared
from oarlock.tasks.images import classes as class_names
from oarlock.tasks.images import dali, folders, layers, measuring, mixing, models, samples, sources
from oarlock.tasks.images import pretrained as libraries
from oarlock.tasks.images.preprocessing import Preprocessed, no_files_to_decode
from oarlock.tasks.images.pretrained import files

_USUAL_MAGNITUDE = 9


class Images(Preprocessed, oarlock.Task):
    """Classify images.

    Args:
        data_dir: A folder with train/ and val/ class folders or with IDX files, or the place for `dataset`.
        dataset: mnist, fashion-mnist or cifar10, downloaded if it is not there yet.
        model: cnn, logistic or a torchvision classifier, with random weights; or a pretrained one: a folder, or a
            name such as timm/resnet18.a1_in1k, microsoft/resnet-50 or torchvision/resnet50.
        size: The side, in pixels, of the square that the model sees. Unset, it suits the data and model.
        augment: Crop and flip training images at random. Unset, it is on for class folders and CIFAR-10.
        loader: What decodes and augments class folders: pillow, or dali for NVIDIA DALI.
        pretrained: Whether to start from the model's published weights. Unset, the form of its name decides.
        classes: The classes in the order of their labels, as in cat,dog,emu. The data may lack some.
        freeze_epochs: Train only the head for this many epochs.
        layer_decay: Each layer's learning rate is this times that of the next, as in 0.75.
        mixup: The alpha of mixup, as in 0.2.
        cutmix: The alpha of CutMix, as in 1. With mixup too, each pair of images gets one of them.
        randaugment: RandAugment's magnitude, from 1 to 30; true is 9.
        label_smoothing: The fraction of each label that goes to all classes, as in 0.1.
    """

    # Of the class too, for a subclass that does not call this constructor.
    _with_ids = _gave_ids = False
    _body: Set[str] = frozenset()
    _depths: Mapping[str, int] | None = None
    _mixing: str | None = None
    _freeze_epochs, _layer_decay, _label_smoothing = 0, 1.0, 0.0

    def __init__(
        self,
        data_dir: str | Path | None = None,
        dataset: str | None = None,
        model: str = "cnn",
        size: int | None = None,
        augment: bool | None = None,
        loader: Literal["pillow", "dali"] = "pillow",
        *,
        pretrained: bool | None = None,
        classes: list[str | int] | None = None,
        freeze_epochs: int = 0,
        layer_decay: float = 1.0,
        mixup: float = 0.0,
        cutmix: float = 0.0,
        randaugment: int | bool = False,
        label_smoothing: float = 0.0,
    ) -> None:
        names = ", ".join(sources.NAMES)
        if dataset is None and not data_dir and not classes:
            raise oarlock.BadInput(f"images needs data; give --data-dir, or --set dataset= one of {names}")
        if dataset is not None and dataset not in sources.NAMES:
            raise oarlock.BadInput(
                f"dataset={dataset} is unknown; choose from {names}, or give your own with --data-dir alone"
            )
        for name, value, is_right, wanted in [
            ("freeze_epochs", freeze_epochs, freeze_epochs >= 0, "a number of epochs, such as 1"),
            ("layer_decay", layer_decay, 0 < layer_decay <= 1, "a factor above 0 and up to 1, such as 0.75"),
            ("mixup", mixup, 0 <= mixup < math.inf, "an alpha of 0 or more, such as 0.2"),
            ("cutmix", cutmix, 0 <= cutmix < math.inf, "an alpha of 0 or more, such as 1"),
            ("randaugment", randaugment, 0 <= randaugment <= 30, "a magnitude up to 30, such as 9"),
            ("label_smoothing", label_smoothing, 0 <= label_smoothing < 1, "a fraction below 1, such as 0.1"),
        ]:
            if not is_right:
                raise oarlock.BadInput(f"{name}={value} is out of range; give {wanted}")
        self._root = Path(data_dir).expanduser() if data_dir else None
        self._dataset, self._size, self._augment, self._loader = dataset, size, augment, loader
        self._model, self._is_published = _model_name(str(model), pretrained)
        self._with_weights = pretrained is not False
        self._given_classes = None if classes is None else class_names.checked(classes)
        self._freeze_epochs, self._layer_decay = freeze_epochs, layer_decay
        self._alphas, self._label_smoothing = (mixup, cutmix), label_smoothing
        self._mixing = f"mixup={mixup:g}" if mixup else f"cutmix={cutmix:g}" if cutmix else None
        self._randaugment = _USUAL_MAGNITUDE if randaugment is True else randaugment or None
        self._check_loader()
        # The sizes of timm's and transformers' models are tried once those are built.
        is_ours = not self._is_published or self._model.startswith(libraries.TORCHVISION)
        name = self._model.removeprefix(libraries.TORCHVISION).lower() if is_ours else ""
        if size is not None and size != (fitting := models.fitting_size(name, size)):
            raise oarlock.BadInput(
                f"model={model} cannot take size={size}; the next that fits is size={fitting}"
            )

    def _check_loader(self) -> None:
        if self._loader not in ("pillow", "dali"):
            raise oarlock.BadInput(f"loader={self._loader} is unknown; choose pillow or dali")
        if self._loader == "dali":
            if self._dataset is not None:
                raise no_files_to_decode(f"dataset={self._dataset}")
            if self._is_published or self._randaugment:
                lacks = "RandAugment" if self._randaugment else "pretrained model's own preprocessing"
                raise oarlock.BadInput(f"loader=dali has no {lacks}; leave it out")
            dali.check_installed()

    def model(self) -> nn.Module:
        classes = self._classes
        if self._published is None:
            model = models.build(self._model, self._shape, len(classes))
        else:
            # With a state come all the weights.
            model = self._published.build(classes, self._with_weights and not self._is_stored_model)
            if self._size:
                self._try_size(model, self._size)
        # A layout hides the modules that other ranks hold, so look at the plain model.
        if self._freeze_epochs:
            self._body = layers.body_parameters(model, len(classes))
        if self._layer_decay < 1:
            self._depths = layers.depths(model, len(classes))
        return model

    def _try_size(self, model: nn.Module, size: int) -> None:
        with (
            files.refusing(f"model={self._model} cannot take size={size}", "leave out size="),
            torch.no_grad(),
        ):
            model.eval()(torch.zeros(1, 3, size, size))
        model.train()

    def begin_epoch(self, model: nn.Module, epoch: int) -> None:
        if not self._freeze_epochs:
            return
        self._body = self._body or layers.body_parameters(model, len(self._classes))
        for name, parameter in model.named_parameters():
            # Another pipeline stage's parameters are on the meta device.
            if name in self._body and not parameter.is_meta:
                parameter.requires_grad_(epoch >= self._freeze_epochs)

    def lr_factors(self, model: nn.Module) -> dict[str, float]:
        if self._layer_decay == 1:
            return {}
        depths = self._depths or layers.depths(model, len(self._classes))
        return {
            name: self._layer_decay ** depths[name] for name, _ in model.named_parameters() if name in depths
        }

    def dataset(self, split: str) -> Dataset[Any] | None:
        if (found := self._read(split)) is None:
            return None
        images = self._prepared(found, is_training=split == "train")
        if self._with_ids or split == "predict":
            self._gave_ids = True
            return samples.WithIds(images)
        if self._mixing and split == "train":
            return mixing.MixedImages(images, mixing.Mixer(len(self._classes), *self._alphas))
        return images

    def _read(self, split: str) -> folders.Index | sources.Arrays | None:
        has_data = bool(self._root or self._dataset)
        if (split == "predict" and not self._root) or (split == "train" and not has_data):
            raise oarlock.BadInput(f"images has no data to {split} on; give --data-dir")
        if split == "predict" and self._root:
            return folders.scan_unlabelled(self._root)
        if split not in ("train", "val", "test") or not has_data:
            return None
        source = self._source
        if isinstance(source, sources.ClassFolders) and (folder := source.folder(split)):
            # Labels go by name, so the data may lack classes, as a silo's does.
            if self._state and (train := source.folder("train")):
                folders.check_known(train, self._classes)
            if self._with_ids:
                return folders.scan_unlabelled(folder)
        if (found := source.read(split)) is None and split == "train" and not self._with_ids:
            raise oarlock.BadInput(
                f"{self._root} has no train/CLASS/ folders or IDX files to train on; check --data-dir"
            )
        return found

    def loss(self, output: Any, batch: Sequence[Any]) -> Tensor:
        return functional.cross_entropy(_logits(output), batch[1], label_smoothing=self._label_smoothing)

    def metrics(self, output: Any, batch: Sequence[Any]) -> dict[str, oarlock.Mean]:
        # A blend counts as the class that it has most of.
        logits, labels = _logits(output), batch[1] if batch[1].ndim == 1 else batch[1].argmax(1)
        likeliest = logits.topk(min(5, logits.shape[1])).indices
        return {
            "accuracy": oarlock.Mean((logits.argmax(1) == labels).sum(), len(labels)),
            "top5": oarlock.Mean((likeliest == labels[:, None]).sum(), len(labels)),
        }

    def predictions(self, output: Any, batch: Any) -> Any:
        """The logits. For samples with ids, a dict that has them as "output"."""
        if not self._gave_ids or len(batch) != 3:
            return _logits(output) if vars(self).get("_published") else output
        logits = _logits(output)
        return {
            "id": list(batch[2]),
            "class": [self._classes[label] for label in logits.argmax(1).tolist()],
            "probabilities": logits.softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32)),
            "output": logits,
        }

    def _predict_with_ids(self) -> None:
        """Add ids to the samples for `oarlock predict`, except in a subclass, which may expect (image, label)."""
        self._with_ids = type(self) is Images

    def save_assets(self, folder: Path) -> None:
        if published := vars(self).get("_published"):
            published.save_assets(folder)

    def load_preprocessing_state(self, state: Mapping[str, Any]) -> None:
        stored = self._restore(state)
        if type(self) is Images and self._model == "cnn" and not self._is_stored_model:
            argument = shlex.quote(f"model={stored.model}")
            raise oarlock.BadInput(f"the weights are not those of the default model; add --set {argument}")

    def contract(self) -> oarlock.Contract:
        names = ["freeze_epochs", "layer_decay", "mixup", "cutmix", "label_smoothing"]
        if self._state:
            # The state supplies these two, unless this silo has overridden them.
            names += ["model"] * (not self._is_stored_model) + ["size"] * (self._size != self._state.size)
        state = Preprocessed.preprocessing_state(self)
        return oarlock.Contract(state["classes"] if state else None, arguments=compared(self, Images, *names))

    def _measure_files(self, seed: int, splits: Sequence[str]) -> dict[str, Any] | None:
        if type(self).dataset is not Images.dataset:
            return None
        return measuring.statistics(self._dataset, self._root, self._given_classes, seed, splits)

    def defaults(self) -> dict[str, Any]:
        lr, published = 3e-3 if self._model in models.OWN else 1e-3, self._with_weights and self._description
        if published and libraries.is_like_a_transformer(self._model, published):
            lr = 5e-5  # at a ResNet's learning rate, one step can undo the pretraining
        return {
            "batch_size": 32 if published else 128,
            "epochs": 5,
            "optimizer": "adamw",
            "lr": lr,
            "schedule": "one-cycle",
            "best_metric": "accuracy:max",
        }


def _model_name(model: str, pretrained: bool | None) -> tuple[str, bool]:
    """Return the model's canonical name, and whether it is a published model."""
    model = model.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if libraries.is_named_by(model):
        return model, True
    if pretrained and model.lower() in models.OWN:
        raise oarlock.BadInput(
            f"model={model} has no pretrained weights; name one that has, such as model=timm/resnet18.a1_in1k"
        )
    return (libraries.TORCHVISION + model.lower(), True) if pretrained else (model.lower(), False)


def _logits(output: Any) -> Tensor:
    logits: Tensor = output["logits"] if isinstance(output, Mapping) else output
    return logits
