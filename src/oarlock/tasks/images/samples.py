"""Data sets of (image, label) that resize, augment and normalise the images."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset, TensorDataset

from oarlock.tasks.images import decoding
from oarlock.tasks.images.folders import Index

# ImageNet's statistics. Constants, so that a sample does not depend on which others are present.
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
DEVIATION = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
_SHIFT = 4


def enough_detail(size: int) -> int:
    """Return the side to decode at. The smallest random crop is over a quarter of a side, so more is wasted."""
    return 4 * size


def side_before_crop(size: int) -> int:
    """Return the side to resize to before a centre crop, in ImageNet's ratio."""
    return round(size * 256 / 224)


class FolderImages(Dataset[tuple[Tensor, int]]):
    """Image files, with the usual ImageNet preprocessing."""

    def __init__(self, index: Index, size: int, augment: bool) -> None:
        from torchvision import transforms

        self.index = index
        self._enough = enough_detail(size)
        if augment:
            steps = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()]
        else:
            steps = [transforms.Resize(side_before_crop(size)), transforms.CenterCrop(size)]
        self._prepare = transforms.Compose([*steps, transforms.PILToTensor()])

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> tuple[Tensor, int]:
        path, label = self.index[position]
        return _scaled(self._prepare(decoding.load(path, self._enough))), label


class ArrayImages(Dataset[tuple[Tensor, int]]):
    """Images held in memory as uint8, and augmented and resized one at a time."""

    def __init__(self, pixels: Tensor, labels: Tensor, shape: tuple[int, int, int], augment: bool) -> None:
        self._pixels = pixels
        self._labels = labels
        self._shape = shape
        self._augment = augment

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, position: int) -> tuple[Tensor, int]:
        pixels = self._pixels[position]
        image = _scaled(_shift_and_flip(pixels) if self._augment else pixels)
        if image.shape[1:] != self._shape[1:]:
            image = functional.interpolate(image[None], self._shape[1:], mode="bilinear", antialias=True)[0]
        return image.expand(self._shape), int(self._labels[position])


def from_arrays(
    images: NDArray[np.uint8], labels: NDArray[np.int64], shape: tuple[int, int, int], augment: bool
) -> TensorDataset | ArrayImages:
    """Make a data set of `shape` from grey images, or from channels-last colour images."""
    pixels = torch.from_numpy(images)
    pixels = pixels[:, None] if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2).contiguous()
    if augment or pixels.shape[2:] != shape[1:]:
        return ArrayImages(pixels, torch.from_numpy(labels), shape, augment)
    return TensorDataset(_scaled(pixels).expand(-1, *shape), torch.from_numpy(labels))


def _scaled(pixels: Tensor) -> Tensor:
    image = pixels.to(torch.float32).div_(255)
    return image.sub_(MEAN).div_(DEVIATION) if image.shape[-3] == 3 else image


def _shift_and_flip(pixels: Tensor) -> Tensor:
    _, height, width = pixels.shape
    top, left = torch.randint(2 * _SHIFT + 1, (2,)).tolist()
    pixels = functional.pad(pixels, [_SHIFT] * 4)[:, top : top + height, left : left + width]
    return pixels.flip(2) if torch.rand(()) < 0.5 else pixels
