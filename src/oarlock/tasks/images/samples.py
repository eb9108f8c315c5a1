"""Datasets of (image, label) that resize, augment and normalise the images.

Each has a `_compact_twin` (see `oarlock.data.compact`), by which images reach a GPU as bytes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset, TensorDataset

from oarlock.tasks.images import decoding
from oarlock.tasks.images.folders import Index


class Statistics(NamedTuple):
    """The mean and standard deviation of each channel, for values from 0 to 1."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]


# Constants, so that a sample does not depend on which others are present.
IMAGENET = Statistics((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
MEAN, DEVIATION = (torch.tensor(each).view(3, 1, 1) for each in IMAGENET)
# A tensor, because CUDA would multiply by a Python number's reciprocal, and round differently from the CPU.
_WHITE = torch.tensor(255, dtype=torch.float32)
_SHIFT = 4

Shape = tuple[int, int, int]
Twin = tuple[Dataset[Any], Callable[[list[Any]], Any] | None, Callable[[Any], list[Tensor]]]
"""A dataset of compact samples, what collates them, and what finishes a micro-batch on the device."""


def enough_detail(size: int) -> int:
    """Return the side to decode at. The smallest random crop is over a quarter of a side, so more is wasted."""
    return 4 * size


def side_before_crop(size: int) -> int:
    """Return the side to resize to before a centre crop, in ImageNet's ratio."""
    return round(size * 256 / 224)


@dataclass(frozen=True)
class Preprocessing:
    """How a picture becomes a model's input."""

    size: int
    whole: Callable[[Image.Image], Tensor]
    """For a picture of any size, as in validation."""
    cropped: Callable[[Image.Image], Tensor]
    """For one that a random crop has already brought to `size`."""
    statistics: Statistics | None
    """What normalises the bytes that those two give. None if they give finished floats."""
    interpolation: Any = None
    """torchvision's mode for the random crop. None is bilinear."""

    def steps(self, augment: bool, randaugment: int | None) -> Callable[[Image.Image], Tensor]:
        from torchvision import transforms

        steps, mode = [], self.interpolation or transforms.InterpolationMode.BILINEAR
        if augment:
            steps += [
                transforms.RandomResizedCrop(self.size, interpolation=mode),
                transforms.RandomHorizontalFlip(),
            ]
        if randaugment is not None:
            steps.append(transforms.RandAugment(magnitude=randaugment, interpolation=mode))
        composed: Callable[[Image.Image], Tensor] = transforms.Compose(
            [*steps, self.cropped if augment else self.whole]
        )
        return composed


def to_bytes(image: Image.Image) -> Tensor:
    from torchvision.transforms.functional import pil_to_tensor

    pixels: Tensor = pil_to_tensor(image)
    return pixels


def as_for_imagenet(size: int) -> Preprocessing:
    from torchvision import transforms

    whole = transforms.Compose(
        [transforms.Resize(side_before_crop(size)), transforms.CenterCrop(size), to_bytes]
    )
    return Preprocessing(size, whole, to_bytes, IMAGENET)


def as_for_arrays(stored: Shape, shape: Shape) -> Preprocessing:
    """Preprocess image files for a model that was trained on arrays of the shape `stored`."""
    prepare = partial(_as_if_stored, stored, shape)
    return Preprocessing(max(shape[1:]), prepare, prepare, None)


def _as_if_stored(stored: Shape, shape: Shape, image: Image.Image) -> Tensor:
    channels, height, width = stored
    image = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
    return _fitted(to_bytes(image)[None], shape)[0]


class CompactSamples(Dataset[tuple[Any, int]]):
    """The samples that `read` gives for each position."""

    def __init__(self, read: Callable[[int], tuple[Any, int]], length: int) -> None:
        self._read, self._length = read, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, position: int) -> tuple[Any, int]:
        return self._read(position)


class FolderImages(Dataset[tuple[Tensor, int]]):
    """Image files, with a model's own preprocessing, or with ImageNet's usual one to a size."""

    def __init__(
        self, index: Index, size: int | Preprocessing, augment: bool, randaugment: int | None = None
    ) -> None:
        preprocessing = as_for_imagenet(size) if isinstance(size, int) else size
        self.index = index
        self._enough = enough_detail(preprocessing.size)
        self._prepare, self._statistics = preprocessing.steps(augment, randaugment), preprocessing.statistics

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> tuple[Tensor, int]:
        pixels, label = self._as_bytes(position)
        return _scaled(pixels, self._statistics) if self._statistics else pixels, label

    def describe(self, position: int) -> str:
        return str(self.index[position][0])

    def _as_bytes(self, position: int) -> tuple[Tensor, int]:
        path, label = self.index[position]
        return self._prepare(decoding.load(path, self._enough)), label

    def _compact_twin(self, experimental: bool) -> Twin | None:
        if self._statistics is None:
            return None
        return CompactSamples(self._as_bytes, len(self)), None, partial(_finish_folders, self._statistics)


class ArrayPictures(Dataset[tuple[Tensor, int]]):
    """Grey or channels-last images in memory, prepared as their files would be for a pretrained model."""

    def __init__(
        self,
        images: NDArray[np.uint8],
        labels: NDArray[np.int64],
        preprocessing: Preprocessing,
        augment: bool,
        randaugment: int | None,
    ) -> None:
        self._images, self._labels = images, labels
        self._prepare, self._statistics = preprocessing.steps(augment, randaugment), preprocessing.statistics

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, position: int) -> tuple[Tensor, int]:
        pixels = self._prepare(Image.fromarray(self._images[position]).convert("RGB"))
        return _scaled(pixels, self._statistics) if self._statistics else pixels, int(self._labels[position])


class WithIds(Dataset[tuple[Tensor, int, str]]):
    """Samples to predict: each also has its path from its folder, or else its position."""

    def __init__(self, images: Any) -> None:
        self._images = images

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, position: int) -> tuple[Tensor, int, str]:
        index = getattr(self._images, "index", None)
        image, label = self._images[position]
        return image, int(label), index.name(position) if index else str(position)


class ArrayImages(Dataset[tuple[Tensor, int]]):
    """Images held in memory as uint8, and augmented and resized one at a time."""

    def __init__(
        self, pixels: Tensor, labels: Tensor, shape: Shape, augment: bool, randaugment: int | None = None
    ) -> None:
        self._distort = None
        if randaugment is not None:
            from torchvision import transforms

            self._distort = transforms.RandAugment(
                magnitude=randaugment, interpolation=transforms.InterpolationMode.BILINEAR
            )
        self._pixels = pixels
        self._labels = labels
        self._shape = shape
        self._augment = augment

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, position: int) -> tuple[Tensor, int]:
        pixels, label = self._as_bytes(position)
        return _fitted(pixels[None], self._shape)[0], label

    def _as_bytes(self, position: int) -> tuple[Tensor, int]:
        pixels = self._pixels[position]
        pixels = _shift_and_flip(pixels) if self._augment else pixels
        return self._distort(pixels) if self._distort else pixels, int(self._labels[position])

    def _compact_twin(self, experimental: bool) -> Twin | None:
        # An image that shrinks to under half its side is smaller as floats.
        if self._pixels[0].numel() > 4 * math.prod(self._shape):
            return None
        return CompactSamples(self._as_bytes, len(self)), None, partial(_finish_arrays, self._shape)


def from_arrays(
    images: NDArray[np.uint8],
    labels: NDArray[np.int64],
    shape: Shape,
    augment: bool,
    randaugment: int | None = None,
) -> TensorDataset | ArrayImages:
    """Make a dataset of `shape` from grey images, or from channels-last colour images."""
    pixels = torch.from_numpy(images)
    pixels = pixels[:, None] if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2).contiguous()
    if augment or randaugment is not None or pixels.shape[2:] != shape[1:]:
        return ArrayImages(pixels, torch.from_numpy(labels), shape, augment, randaugment)
    # Not a subclass: loaders and partitions read many rows at once only from a TensorDataset itself.
    dataset = TensorDataset(_fitted(pixels, shape), torch.from_numpy(labels))
    vars(dataset)["_compact_twin"] = partial(_twin_of_tensors, pixels, shape)
    return dataset


def _twin_of_tensors(pixels: Tensor, shape: Shape, dataset: Any, experimental: bool) -> Twin | None:
    """Offer the stored bytes in place of a TensorDataset's floats, unless a task has changed those."""
    if type(dataset) is not TensorDataset or len(dataset.tensors) != 2:
        return None
    images, labels = dataset.tensors
    if not images.is_cpu or images.dtype != torch.float32 or len(images) != len(pixels):
        return None
    pieces = zip(images.split(256), pixels.split(256), strict=True)
    if not all(torch.equal(floats, _fitted(stored, shape)) for floats, stored in pieces):
        return None
    return TensorDataset(pixels, labels), None, partial(_finish_arrays, shape)


def _finish_folders(statistics: Statistics, batch: list[Tensor]) -> list[Tensor]:
    pixels, labels = batch
    return [_scaled(pixels, statistics), labels]


def _finish_arrays(shape: Shape, batch: list[Tensor]) -> list[Tensor]:
    pixels, labels = batch
    return [_fitted(pixels, shape).contiguous(), labels]


def _fitted(pixels: Tensor, shape: Shape) -> Tensor:
    """Scale and resize a batch of stored images, and repeat grey for each channel of `shape`."""
    images = _scaled(pixels)
    if images.shape[2:] != shape[1:]:
        images = functional.interpolate(images, shape[1:], mode="bilinear", antialias=True)
    return images.expand(-1, *shape)


def _scaled(pixels: Tensor, statistics: Statistics = IMAGENET) -> Tensor:
    white, mean, deviation = _constants(pixels.device, statistics)
    image = pixels.to(torch.float32).div_(white)
    return image.sub_(mean).div_(deviation) if image.shape[-3] == 3 else image


@cache
def _constants(device: torch.device, statistics: Statistics) -> tuple[Tensor, ...]:
    """Return the scaling constants on a device. The copy blocks, so any stream may read them."""
    channels = (torch.tensor(each, dtype=torch.float32, device="cpu").view(3, 1, 1) for each in statistics)
    return tuple(each.to(device) for each in (_WHITE, *channels))


def _shift_and_flip(pixels: Tensor) -> Tensor:
    _, height, width = pixels.shape
    top, left = torch.randint(2 * _SHIFT + 1, (2,)).tolist()
    pixels = functional.pad(pixels, [_SHIFT] * 4)[:, top : top + height, left : left + width]
    return pixels.flip(2) if torch.rand(()) < 0.5 else pixels
