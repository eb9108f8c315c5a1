"""Build image classifiers by name, and say which image sizes each can take."""

import difflib
import math
from typing import Any

from torch import nn

import oarlock

OWN = ("cnn", "logistic")

# By the start of the name: the smallest side that survives the pooling, and what the side must divide by.
_SIDES = {
    "alexnet": (63, 1),
    "cnn": (8, 1),
    "convnext": (32, 1),
    "densenet": (29, 1),
    "googlenet": (15, 1),
    "inception": (75, 1),
    "maxvit": (224, 224),
    "squeezenet": (21, 1),
    "swin": (4, 1),
    "vgg": (32, 1),
    "vit_b_16": (16, 16),
    "vit_b_32": (32, 32),
    "vit_h_14": (14, 14),
    "vit_l_16": (16, 16),
    "vit_l_32": (32, 32),
}


def fitting_size(name: str, size: int) -> int:
    """Return the smallest image side, from `size` up, that the model takes."""
    least, multiple = next((sides for start, sides in _SIDES.items() if name.startswith(start)), (1, 1))
    return math.ceil(max(size, least) / multiple) * multiple


def usual_size(name: str) -> int:
    """Return the side that photographs are cropped to, unless the user sets one."""
    if name in OWN:
        return 64
    return 299 if name.startswith("inception") else 224


def build(name: str, shape: tuple[int, int, int], classes: int) -> nn.Module:
    """Build a classifier with random weights, for images of `shape` (channels, height, width)."""
    if name == "cnn":
        return _small_cnn(*shape, classes)
    if name == "logistic":
        return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), classes))
    return _from_torchvision(name, shape[1], classes)


def _small_cnn(channels: int, height: int, width: int, classes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    stages = 0
    # Larger images get more stages, which keeps the first linear layer small.
    while stages < 2 or min(height, width) > 8:
        wider = min(32 * 2**stages, 128)
        # Pooling comes first, which leaves BatchNorm and ReLU a quarter of the work.
        layers += [
            nn.Conv2d(channels, wider, 3, padding=1, bias=False),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(wider),
            nn.ReLU(),
        ]
        channels, height, width, stages = wider, height // 2, width // 2, stages + 1
    return nn.Sequential(
        *layers,
        nn.Flatten(),
        nn.Linear(channels * height * width, 128),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(128, classes),
    )


def names() -> list[str]:
    from torchvision import models

    return [*OWN, *models.list_models(module=models)]


def check_in_torchvision(name: str) -> None:
    if name in OWN or name not in names():
        nearest = (
            ["timm/" + name] if "." in name else difflib.get_close_matches(name, set(names()) - {name}, n=1)
        )
        others = "use cnn, logistic, one such as resnet50, or a hub name such as timm/resnet18.a1_in1k"
        advice = f"did you mean {nearest[0]}?" if nearest else others
        raise oarlock.BadInput(f"model={name} is not a torchvision classifier; {advice}")


def _from_torchvision(name: str, size: int, classes: int) -> nn.Module:
    from torchvision import models

    check_in_torchvision(name)
    options: dict[str, Any] = {}
    if name.startswith(("googlenet", "inception")):
        # Without the auxiliary heads, the output is one tensor in training too.
        options = {"aux_logits": False, "init_weights": True}
    elif name.startswith("vit"):
        options = {"image_size": size}
    elif name.startswith("maxvit"):
        options = {"input_size": (size, size)}
    model: nn.Module = models.get_model(name, weights=None, num_classes=classes, **options)
    return model
