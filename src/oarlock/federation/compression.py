"""A model as its change from the one before, in few bytes. What the rounding leaves out is added to the next change."""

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
from oarlock.federation.protocol import CONTROL, Form, Packing

PACKED, RESIDUAL = "packed.safetensors", "residual.safetensors"


@dataclass(frozen=True)
class _Largest:
    """The positions of the values of greatest magnitude, as int32, and then those values in bf16."""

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


class Packer:
    def __init__(
        self, packing: Packing, forms: Mapping[str, Form], buffers: Collection[str], upward: bool
    ) -> None:
        """Buffers travel whole. On the way up, scaffold's tensors are changes already."""
        self._wire: codecs.Codec = (
            _Largest(packing.share) if packing.kind == "topk" else codecs.BY_NAME[packing.kind]
        )
        self._plain = dict(forms)
        self._packed = {
            name: form
            for name, form in forms.items()
            if name not in buffers and DTYPES[form.dtype].is_floating_point
        }
        self._from_zero = {name for name in forms if upward and name.startswith(CONTROL)}
        self.forms = self._plain | {
            name: Form(dtype="U8", shape=[self._offset(math.prod(form.shape))])
            for name, form in self._packed.items()
        }

    def _offset(self, position: int) -> int:
        """Of the bytes of the block that begins there."""
        whole, rest = divmod(position, BLOCK)
        return whole * self._wire.size(_like(BLOCK)) + self._wire.size(_like(rest))

    def _bytes(self, block: slice) -> slice:
        return slice(self._offset(block.start), self._offset(block.stop))

    def _base(self, before: FlatFile, name: str, block: slice) -> Tensor | float:
        return 0.0 if name in self._from_zero else before.read(name, block).double()

    def pack(self, before: FlatFile, after: FlatFile, path: Path, earlier: Path | None) -> FlatFile:
        """The residual is read from the `earlier` folder, if that has one, and written beside `path`."""
        forms = {name: Form(dtype="F32", shape=form.shape) for name, form in self._packed.items()}
        owed = flat_files.opened(earlier / RESIDUAL, forms) if earlier else None
        packed, residual = FlatFile.create(path, self.forms), FlatFile.create(path.with_name(RESIDUAL), forms)
        for name, form in self._plain.items():
            for block in flat_files.blocks(form):
                if name not in self._packed:
                    packed.write(name, block, after.read(name, block))
                    continue
                change = after.read(name, block).double() - self._base(before, name, block)
                change += owed.read(name, block) if owed else 0
                packed.write(name, self._bytes(block), payload := self._wire.encode(change))
                residual.write(name, block, change - self._wire.decode(payload, change))
        packed.sync()
        residual.sync()
        return packed

    def read(self, before: FlatFile, packed: FlatFile, name: str, span: slice) -> Tensor:
        """`span` is whole blocks."""
        if name not in self._packed:
            return packed.read(name, span)
        blocks = (
            slice(start, min(start + BLOCK, span.stop)) for start in range(span.start, span.stop, BLOCK)
        )
        change = torch.cat(
            [
                self._wire.decode(packed.read(name, self._bytes(each)), _like(each.stop - each.start))
                for each in blocks
            ]
        )
        return change.add_(self._base(before, name, span))


@dataclass(frozen=True)
class Unpacked:
    """Reads like the file that was packed, but in float64."""

    packer: Packer
    before: FlatFile
    packed: FlatFile

    def read(self, name: str, block: slice) -> Tensor:
        return self.packer.read(self.before, self.packed, name, block)

    def write_to(self, path: Path) -> None:
        """The same bytes on any machine."""
        after = FlatFile.create(path, self.before.forms)
        for name, form in self.before.forms.items():
            for block in flat_files.blocks(form):
                after.write(name, block, self.read(name, block))
        after.sync()
