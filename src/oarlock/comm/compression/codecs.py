"""Codecs: how a flat tensor is encoded as bytes for sending. A value that is not finite decodes as not finite."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional


class Codec(Protocol):
    def size(self, like: Tensor) -> int:
        """The encoded size in bytes of values with the length and dtype of `like`."""

    def encode(self, values: Tensor) -> Tensor:
        """Encode a contiguous 1-D tensor as uint8. The result may share its memory."""

    def decode(self, payload: Tensor, like: Tensor) -> Tensor:
        """Decode to the length and dtype of `like`. Equal bytes give equal bits on any machine."""


@dataclass(frozen=True)
class Cast:
    """Send the values cast to `dtype`, or unchanged if that is None."""

    dtype: torch.dtype | None

    def size(self, like: Tensor) -> int:
        return len(like) * (self.dtype or like.dtype).itemsize

    def encode(self, values: Tensor) -> Tensor:
        return values.to(self.dtype or values.dtype).view(torch.uint8)

    def decode(self, payload: Tensor, like: Tensor) -> Tensor:
        return payload.view(self.dtype or like.dtype).to(like.dtype)


@dataclass(frozen=True)
class Scaled:
    """Block-wise quantisation: each block's float32 scale, then the values, scaled so that its largest is `top`."""

    dtype: torch.dtype
    top: float
    block: int

    def _scale_bytes(self, like: Tensor) -> int:
        return 4 * -(-len(like) // self.block)

    def _blocks(self, values: Tensor) -> Tensor:
        short = -len(values) % self.block
        return (functional.pad(values, (0, short)) if short else values).view(-1, self.block)

    def size(self, like: Tensor) -> int:
        return self._scale_bytes(like) + len(like) * self.dtype.itemsize

    def encode(self, values: Tensor) -> Tensor:
        blocks = self._blocks(values)
        scales = (blocks.abs().amax(1).float() / self.top).clamp_(min=torch.finfo(torch.float32).tiny)
        scaled = (blocks / scales[:, None]).view(-1)[: len(values)]
        narrow = (scaled if self.dtype.is_floating_point else scaled.round_()).to(self.dtype)
        return torch.cat([scales.view(torch.uint8), narrow.view(torch.uint8)])

    def decode(self, payload: Tensor, like: Tensor) -> Tensor:
        cut = self._scale_bytes(like)
        blocks = self._blocks(
            payload[cut:].view(self.dtype).to(torch.promote_types(like.dtype, torch.float32))
        )
        return blocks.mul_(payload[:cut].view(torch.float32)[:, None]).view(-1)[: len(like)].to(like.dtype)


EXACT = Cast(None)
BY_NAME: dict[str, Codec] = {
    # Unscaled, fp16 would lose small gradients and overflow on large ones.
    "fp16": Scaled(torch.float16, 2.0**15, 2**14),
    "bf16": Cast(torch.bfloat16),
    "int8": Scaled(torch.int8, 127, 256),
}
