"""Random numbers in a split block: each rank draws its own for its positions, and all draw alike for a whole sample."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import seeds
from oarlock.comm.group import Group
from oarlock.parallel.wrapping import Forward

RANDOM_FUNCTIONS = (
    torch.rand,
    torch.randint,
    torch.randperm,
    torch.bernoulli,
    Tensor.bernoulli_,
    Tensor.uniform_,
)


class ContextRng:
    def __init__(self, group: Group, device: torch.device) -> None:
        self._group, self._device = group, device

    def fork(self) -> None:
        """Give this rank its own seed. With the block's, all parts of a sequence would get the same dropout mask."""
        self._reseed(torch.default_generator.initial_seed() ^ self._group.rank)

    def around_module(self, forward: Forward) -> Forward:
        """Wrap a stochastic-depth module, so that all ranks drop the same samples."""

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not module.training:
                return forward(module, *args, **kwargs)
            return self._shared(forward, (module, *args), kwargs)

        return run  # type: ignore[no-any-return]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def draw(self, samples: int, function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Any:
        """Call a random function. A result with one value, or one per sample, is made the same on all ranks.

        Such values may decide whether attention runs, and on which samples.
        """
        drawn = function(*args, **kwargs)
        is_by_sample = drawn.numel() == 1 or drawn.numel() == len(drawn) == samples
        if not is_by_sample or kwargs.get("generator") is not None:
            return drawn
        return self._shared(function, args, kwargs)

    def _shared(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        # The ranks' seeds differ only in their low bits. Recomputation restores them.
        bits, seed = self._group.size.bit_length(), torch.default_generator.initial_seed()
        self._reseed(shared := seeds.derive(seed >> bits))
        output = function(*args, **kwargs)
        self._reseed(seeds.derive(shared) >> bits << bits | seed % 2**bits)
        return output

    def _reseed(self, seed: int) -> None:
        for generator in seeds.torch_generators(self._device):
            generator.manual_seed(seed)
