"""mixup and CutMix, by torchvision, on pairs of neighbours in a micro-batch.

Blending a whole micro-batch would make the result depend on its size, and so on the ranks. Each pair has a seed of its
own instead, and is the same under any even size. A partner from elsewhere in the dataset would be decoded twice, and
could come from another silo's partition.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset

from oarlock import torch_private


class Mixer:
    def __init__(self, classes: int, mixup: float, cutmix: float) -> None:
        from torchvision.transforms import v2

        kinds = ((v2.MixUp, mixup), (v2.CutMix, cutmix))
        self._classes = classes
        self._blend = v2.RandomChoice(
            [kind(alpha=float(alpha), num_classes=classes) for kind, alpha in kinds if alpha]
        )

    def __call__(self, samples: Sequence["Unmixed"]) -> list[Tensor]:
        """Return the blended images and their soft labels. An odd sample at the end stays as it is."""
        images = torch.stack([each.image for each in samples])
        labels = torch.tensor([each.label for each in samples])
        targets = functional.one_hot(labels, self._classes).float()
        with torch.random.fork_rng(devices=[]):
            for first in range(0, len(samples) - 1, 2):
                pair = slice(first, first + 2)
                torch.default_generator.manual_seed(samples[first].seed)
                images[pair], targets[pair] = self._blend(images[pair], labels[pair])
        return [images, targets]


@dataclass(frozen=True)
class Unmixed:
    """A training sample that `default_collate` blends with its neighbour. It unpacks as (image, label)."""

    image: Tensor
    label: int
    seed: int
    mixer: Mixer

    def __getitem__(self, place: int) -> Any:
        return (self.image, self.label)[place]


# Not the task's collate(), since a task that has one loses the loaders' fast paths, mixing or not.
torch_private.collate_with(Unmixed, lambda samples: samples[0].mixer(samples))


class MixedImages(Dataset[Unmixed]):
    def __init__(self, images: Any, mixer: Mixer) -> None:
        self._images, self._mixer = images, mixer
        if hasattr(images, "describe"):
            self.describe: Callable[[int], str] = images.describe

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, position: int) -> Unmixed:
        image, label = self._images[position]
        return Unmixed(image, int(label), int(torch.randint(2**62, ())), self._mixer)
