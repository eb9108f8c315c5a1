"""What makes convolutions fast on a GPU: cuDNN's search for kernels, and in half precision channels-last inputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import torch_private

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# Their models take either layout. Other code may call view() on a feature map, which channels-last forbids.
_ANY_LAYOUT = ("torch.nn.", "torchvision.", "timm.", "oarlock.")
# Training, validation, and a short last batch of each, with some to spare.
_MOST_SHAPES = 8


def use_channels_last(model: nn.Module) -> None:
    """Give convolutions channels-last inputs, which cuDNN follows. Weights keep their layout, as FSDP needs."""
    layers = [each for each in model.modules() if isinstance(each, nn.Conv2d)]
    # One convolution is a transformer's patch embedding.
    if len(layers) > 1 and all(map(_takes_any_layout, model.modules())):
        for layer in layers:
            layer.register_forward_pre_hook(_channels_last)
        model.register_forward_hook(_contiguous)


def _takes_any_layout(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule) or torch_private.hook_ids(module):
        return False
    return str(getattr(type(module).forward, "__module__", "")).startswith(_ANY_LAYOUT)


def _channels_last(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(
        each.contiguous(memory_format=torch.channels_last) if each.ndim == 4 else each for each in args
    )


def _contiguous(_: nn.Module, _args: Any, output: Any) -> Any:
    """Make the model's output contiguous again, for the task's loss."""
    leaves = torch_private.tree_flatten(output)[0]
    if any(isinstance(each, Tensor) and each.ndim > 2 for each in leaves):
        return torch_private.tree_map_only(Tensor, Tensor.contiguous, output)
    return output


class KernelSearch:
    """Turns on `cudnn.benchmark`, and off again if shapes keep changing, since each new shape is timed."""

    def __init__(self, model: nn.Module) -> None:
        self._pays = any(isinstance(each, _CONVOLUTIONS) for each in model.modules())
        self._shapes: set[tuple[torch.Size, ...]] = set()
        self._is_on = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Search for kernels within this context. A search that the user has switched on is left alone."""
        wants_equal_bits = torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic
        if self._pays and not (torch.backends.cudnn.benchmark or wants_equal_bits):
            self._is_on = torch.backends.cudnn.benchmark = True
        try:
            yield
        finally:
            self._stop()

    def note(self, data: Any) -> None:
        """Record a micro-batch's shapes, and stop the search after too many different ones."""
        if self._is_on:
            leaves = torch_private.tree_flatten(data)[0]
            self._shapes.add(
                tuple(each.shape for each in leaves if isinstance(each, Tensor) and each.ndim > 2)
            )
            if len(self._shapes) > _MOST_SHAPES:
                self._stop()

    def _stop(self) -> None:
        if self._is_on:
            self._is_on = torch.backends.cudnn.benchmark = False
