"""Compress a model as its change from the previous global model: bf16, int8 or top-k.

Compression uses error feedback: each side keeps what the codec dropped in a residual file, and adds that to its
next change. Silos compress their updates, and the coordinator the global model.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from oarlock.checkpoint.tensor_files import DTYPES
from oarlock.comm.compression import codecs
from oarlock.federation import flat_files
from oarlock.federation.flat_files import BLOCK, FlatFile
from oarlock.federation.plan import CompressionConfig
from oarlock.federation.protocol import CONTROL, TensorSpec

COMPRESSED, RESIDUAL = "packed.safetensors", "residual.safetensors"


@dataclass(frozen=True)
class _TopK:
    """Encodes the values of greatest magnitude: their positions as int32, and then the values in bf16."""

    share: float

    def _count(self, like: Tensor) -> int:
        return math.ceil(len(like) * self.share)

    def size(self, like: Tensor) -> int:
        return 6 * self._count(like)

    def encode(self, values: Tensor) -> Tensor:
        places = values.abs().topk(self._count(values), sorted=False).indices
        return torch.cat([places.int().view(torch.uint8), values[places].bfloat16().view(torch.uint8)])

    def decode(self, payload: Tensor, like: Tensor) -> Tensor:
        cut = 4 * self._count(like)
        places, values = payload[:cut].view(torch.int32), payload[cut:].view(torch.bfloat16)
        if places.min() < 0 or places.max() >= len(like) or len(places.unique()) < len(places):
            raise ValueError("it names positions that are not there, or one twice")
        return torch.zeros(len(like), dtype=like.dtype).index_put_((places,), values.to(like.dtype))


def _like(length: int) -> Tensor:
    return torch.empty(length, dtype=torch.float64, device="meta")


class DeltaCompressor:
    """Compresses and decompresses a model's file block by block. `specs` describes the compressed file."""

    def __init__(
        self,
        compression: CompressionConfig,
        specs: Mapping[str, TensorSpec],
        buffers: Collection[str],
        upward: bool,
    ) -> None:
        """`upward` is from a silo to the coordinator.

        Buffers and tensors that are not floating-point are sent uncompressed. Going up, SCAFFOLD's control tensors
        are changes already, so nothing is subtracted from them.
        """
        self._codec: codecs.Codec = (
            _TopK(compression.share) if compression.kind == "topk" else codecs.BY_NAME[compression.kind]
        )
        self._plain = dict(specs)
        self._compressed = {
            name: spec
            for name, spec in specs.items()
            if name not in buffers and DTYPES[spec.dtype].is_floating_point
        }
        self._from_zero = {name for name in specs if upward and name.startswith(CONTROL)}
        self.specs = self._plain | {
            name: TensorSpec(dtype="U8", shape=[self._offset(math.prod(spec.shape))])
            for name, spec in self._compressed.items()
        }

    def _offset(self, position: int) -> int:
        """The offset in the compressed bytes of the block that begins at the value `position`."""
        full_blocks, rest = divmod(position, BLOCK)
        return full_blocks * self._codec.size(_like(BLOCK)) + self._codec.size(_like(rest))

    def _bytes(self, block: slice) -> slice:
        return slice(self._offset(block.start), self._offset(block.stop))

    def _base(self, before: FlatFile, name: str, block: slice) -> Tensor | float:
        return 0.0 if name in self._from_zero else before.read(name, block).double()

    def compress(self, before: FlatFile, after: FlatFile, path: Path, earlier: Path | None) -> FlatFile:
        """Write `after - before`, compressed, to `path`.

        The previous residual is read from the folder `earlier`, if it has one. The new one is written beside
        `path`.
        """
        specs = {name: TensorSpec(dtype="F32", shape=spec.shape) for name, spec in self._compressed.items()}
        previous_residual = flat_files.opened(earlier / RESIDUAL, specs) if earlier else None
        compressed, residual = (
            FlatFile.create(path, self.specs),
            FlatFile.create(path.with_name(RESIDUAL), specs),
        )
        for name, spec in self._plain.items():
            for block in flat_files.blocks(spec):
                if name not in self._compressed:
                    compressed.write(name, block, after.read(name, block))
                    continue
                change = after.read(name, block).double() - self._base(before, name, block)
                change += previous_residual.read(name, block) if previous_residual else 0
                compressed.write(name, self._bytes(block), payload := self._codec.encode(change))
                residual.write(name, block, change - self._codec.decode(payload, change))
        compressed.sync()
        residual.sync()
        return compressed

    def read(self, before: FlatFile, compressed: FlatFile, name: str, span: slice) -> Tensor:
        """Reconstruct a range of a tensor's values. `span` must be aligned to blocks."""
        if name not in self._compressed:
            return compressed.read(name, span)
        blocks = (
            slice(start, min(start + BLOCK, span.stop)) for start in range(span.start, span.stop, BLOCK)
        )
        change = torch.cat(
            [
                self._codec.decode(compressed.read(name, self._bytes(each)), _like(each.stop - each.start))
                for each in blocks
            ]
        )
        return change.add_(self._base(before, name, span))


@dataclass(frozen=True)
class Decompressed:
    """A view of a compressed file that reads like the original, but in float64."""

    compressor: DeltaCompressor
    before: FlatFile
    compressed: FlatFile

    def read(self, name: str, block: slice) -> Tensor:
        return self.compressor.read(self.before, self.compressed, name, block)

    def write_to(self, path: Path) -> None:
        """Write the reconstructed model. Its bytes are the same on any machine."""
        after = FlatFile.create(path, self.before.specs)
        for name, spec in self.before.specs.items():
            for block in flat_files.blocks(spec):
                after.write(name, block, self.read(name, block))
        after.sync()
