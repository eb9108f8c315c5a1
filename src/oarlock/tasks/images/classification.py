"""The image classification task."""

from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset

import oarlock
from oarlock.tasks.images import dali, models, sources


class Images(oarlock.Task):
    """Classify images.

    Args:
        data_dir: A folder with train/ and val/ class folders or with IDX files, or the place for `dataset`.
        dataset: mnist, fashion-mnist or cifar10, downloaded if it is not there yet.
        model: cnn, logistic, or the name of a torchvision classifier.
        size: The side, in pixels, of the square that the model sees. Unset, it suits the data and model.
        augment: Crop and flip training images at random. Unset, it is on for class folders and CIFAR-10.
        loader: What decodes and augments class folders: pillow, or dali for NVIDIA DALI.
    """

    def __init__(
        self,
        data_dir: str | Path | None = None,
        dataset: str | None = None,
        model: str = "cnn",
        size: int | None = None,
        augment: bool | None = None,
        loader: Literal["pillow", "dali"] = "pillow",
    ) -> None:
        names = ", ".join(sources.NAMES)
        if dataset is None and not data_dir:
            raise oarlock.BadInput(f"images needs data; give --data-dir, or --set dataset= one of {names}")
        if dataset is not None and dataset not in sources.NAMES:
            raise oarlock.BadInput(
                f"dataset={dataset} is unknown; choose from {names}, or give your own with --data-dir alone"
            )
        if loader not in ("pillow", "dali"):
            raise oarlock.BadInput(f"loader={loader} is unknown; choose pillow or dali")
        if loader == "dali":
            if dataset is not None:
                raise _no_files_to_decode(f"dataset={dataset}")
            dali.check_installed()
        self._loader = loader
        self._root = Path(data_dir).expanduser() if data_dir else None
        self._dataset = dataset
        self._model = model.lower()
        self._size = size
        self._augment = augment
        if size is not None and size != (fitting := models.fitting_size(self._model, size)):
            raise oarlock.BadInput(
                f"model={model} cannot take size={size}; the next that fits is size={fitting}"
            )

    def model(self) -> nn.Module:
        return models.build(self._model, self._shape, self._source.classes)

    def dataset(self, split: str) -> Dataset[Any] | None:
        if split not in ("train", "val"):
            return None
        source, augment = self._source, split == "train" and self._augment is not False
        if self._loader == "dali" and isinstance(source, sources.ClassFolders):
            index = source.index(split)
            return None if index is None else dali.DaliImages(index, self._shape[1], augment)
        return source.dataset(split, self._shape, augment)

    def loss(self, output: Tensor, batch: tuple[Tensor, Tensor]) -> Tensor:
        return functional.cross_entropy(output, batch[1])

    def metrics(self, output: Tensor, batch: tuple[Tensor, Tensor]) -> dict[str, oarlock.Mean]:
        labels = batch[1]
        likeliest = output.topk(min(5, output.shape[1])).indices
        return {
            "accuracy": oarlock.Mean((output.argmax(1) == labels).sum(), len(labels)),
            "top5": oarlock.Mean((likeliest == labels[:, None]).sum(), len(labels)),
        }

    def defaults(self) -> dict[str, Any]:
        return {
            "batch_size": 128,
            "epochs": 5,
            "optimizer": "adamw",
            "lr": 3e-3 if self._model in models.OWN else 1e-3,
            "schedule": "one-cycle",
            "best_metric": "accuracy:max",
        }

    @cached_property
    def _source(self) -> sources.Source:
        if self._dataset:
            source = sources.by_name(self._dataset, self._root)
        else:
            assert self._root is not None
            source = sources.in_folder(self._root)
        if self._augment and isinstance(source, sources.IdxFiles | sources.NamedIdx):
            raise oarlock.BadInput(
                "augment=true is for class folders and CIFAR-10, not IDX files; leave it out"
            )
        if self._loader == "dali" and not isinstance(source, sources.ClassFolders):
            raise _no_files_to_decode("IDX files")
        return source

    @property
    def _class_names(self) -> list[str] | None:
        """What Oarlock stores with the weights. A subclass with its own model and data never opens the source."""
        source = vars(self).get("_source")
        return source.names if isinstance(source, sources.ClassFolders) else None

    @property
    def _shape(self) -> sources.Shape:
        """The (channels, height, width) of the model's input."""
        usual = models.usual_size(self._model)
        channels, height, width = self._source.stored_shape or (3, usual, usual)
        own = self._model in models.OWN
        side = self._size or models.fitting_size(self._model, max(height, width))
        if own and self._size is None and min(height, width) >= models.fitting_size(self._model, 1):
            return channels, height, width
        # Grey is repeated three times for torchvision, so that the weights load into its stock models.
        return channels if own else 3, side, side


def _no_files_to_decode(data: str) -> oarlock.BadInput:
    return oarlock.BadInput(f"loader=dali decodes the images in class folders, not {data}; leave it out")
