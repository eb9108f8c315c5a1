"""Read and write named tensors, full or sharded, in safetensors files.

Each chunk's offsets are stored as torch.distributed.checkpoint stores them, so its Hugging Face reader opens
these files. Its own save and load expect shards as DTensors, and ours are plain tensors, some of several slices.
"""

import json
import math
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from oarlock.errors import BadInput
from oarlock.shards import Region, raw_bytes

SHARDING_KEY = "DCP_SHARDING_INFO"
# Opening a file parses its whole header, and pages that were read stay in this process until it is closed. So a file
# is closed after this many bytes for each of its tensors, which keeps both costs in proportion.
_BYTES_A_TENSOR = 1 << 14
_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
DTYPES = {code: dtype for dtype, code in _CODES.items()}

Spec = tuple[torch.dtype, Sequence[int]]


def code_of(key: str, dtype: torch.dtype) -> str:
    """Return safetensors' name for a dtype. `key` names the tensor in the error if there is none."""
    if dtype not in _CODES:
        raise BadInput(f"{key} has the dtype {dtype}, which safetensors cannot store; use another")
    return _CODES[dtype]


def serialised(
    specs: Mapping[str, Spec], tensors: Iterable[Tensor], metadata: Mapping[str, str]
) -> Iterator[bytes | memoryview]:
    """Yield a safetensors file's bytes, one tensor at a time. The library's own writer needs all in memory."""
    yield header_of(specs, metadata)
    for (dtype, shape), tensor in zip(specs.values(), tensors, strict=True):
        assert (tensor.dtype, tuple(tensor.shape)) == (dtype, tuple(shape))
        # A view for NumPy forbids resizing for good, and an observer's buffers grow from one element or none.
        yield raw_bytes(tensor.clone() if tensor.numel() <= 1 else tensor)


def header_of(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for key, (dtype, shape) in specs.items():
        end = offset + math.prod(shape) * dtype.itemsize
        header[key] = {"dtype": code_of(key, dtype), "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def widest_first(specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """Sort by element size, largest first, so that every tensor in the file is aligned."""
    return dict(sorted(specs.items(), key=lambda item: -item[1][0].itemsize))


class Tensors(Protocol):
    """A source of named tensors, from which a rank can read just its own shard."""

    specs: dict[str, Spec]

    def read_into(self, key: str, region: Region, local: Tensor) -> None: ...


def read_whole(tensors: Tensors, key: str) -> Tensor:
    """Read one full tensor."""
    dtype, shape = tensors.specs[key]
    full = torch.empty(tuple(shape), dtype=dtype)
    tensors.read_into(key, Region.whole(shape), full)
    return full


class _Chunk(NamedTuple):
    """A rectangular part of a tensor, stored in one file."""

    file: Path
    offsets: Sequence[int]
    shape: Sequence[int]


_Entry = tuple[str, Sequence[int], Sequence[int], Spec]


@lru_cache(2)
def _entries_of(header: bytes) -> list[_Entry]:
    """Each tensor's key, offsets and shape, and the least spec of a full tensor that has such a chunk.

    It is cached, since a federation's silo reads the same header in every round.
    """
    stored = json.loads(header)
    entries: list[_Entry] = []
    sharding = json.loads((stored.pop("__metadata__", None) or {}).get(SHARDING_KEY, "{}"))
    for key, each in sorted(stored.items()):
        shape = tuple(each["shape"])
        offsets = tuple(sharding[key]["saved_offsets"]) if sharding else (0,) * len(shape)
        ends = tuple(offset + size for offset, size in zip(offsets, shape, strict=True))
        entries.append((key, offsets, shape, (DTYPES[each["dtype"]], ends)))
    return entries


class TensorFiles:
    """The `Tensors` in a set of safetensors files. Only their headers are read up front."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.specs: dict[str, Spec] = {}
        self._open: dict[Path, tuple[Any, int]] = {}
        """Each open file, and how many more bytes may be read before it is closed."""
        self._entries: list[tuple[Path, list[_Entry]]] = []
        self._tensor_counts: dict[Path, int] = {}
        for file in files:
            try:
                self._index(file)
            except (SafetensorError, OSError, ValueError, KeyError) as error:
                raise BadInput(f"{file} is not a complete safetensors file ({error})") from None

    def _index(self, file: Path) -> None:
        # The library checks the header against the file.
        with safe_open(file, "numpy"), file.open("rb") as content:
            entries = _entries_of(content.read(*struct.unpack("<Q", content.read(8))))
        self._tensor_counts[file] = len(entries)
        self._entries.append((file, entries))
        for key, _, _, spec in entries:
            if known := self.specs.get(key):
                spec = spec[0], tuple(map(max, zip(known[1], spec[1], strict=True)))
            self.specs[key] = spec

    @cached_property
    def _chunks(self) -> dict[str, list[_Chunk]]:
        chunks = defaultdict(list)
        for file, entries in self._entries:
            for key, offsets, shape, _ in entries:
                chunks[key].append(_Chunk(file, offsets, shape))
        return chunks

    def holds(self, key: str, shape: Sequence[int]) -> bool:
        """Return whether the files hold a complete tensor of this key and shape."""
        values = sum(math.prod(chunk.shape) for chunk in self._chunks.get(key, ()))
        return key in self.specs and tuple(self.specs[key][1]) == tuple(shape) and values == math.prod(shape)

    def read_into(self, key: str, region: Region, local: Tensor) -> None:
        """Fill `local` with `region` of the full tensor, from every stored chunk that overlaps it."""
        filled = 0
        for chunk in self._chunks[key]:
            for in_full, in_local in region.boxes():
                source, target = [], []
                for wanted, place, start, size in zip(
                    in_full, in_local, chunk.offsets, chunk.shape, strict=True
                ):
                    low, high = max(wanted.start, start), min(wanted.stop, start + size)
                    source.append(slice(low - start, high - start))
                    target.append(slice(low - wanted.start + place.start, high - wanted.start + place.start))
                if all(span.start < span.stop for span in source):
                    values = self._read(chunk.file, key, source)
                    local.detach()[tuple(target)].copy_(values)
                    filled += values.numel()
        if filled != local.numel():
            folder = self._chunks[key][0].file.parent
            raise BadInput(f"the files in {folder} do not hold each value of {key} exactly once")

    def _read(self, file: Path, key: str, box: Sequence[slice]) -> Tensor:
        opened = self._open.pop(file, None)
        content, left = opened or (safe_open(file, "pt"), _BYTES_A_TENSOR * self._tensor_counts[file])
        values: Tensor = content.get_slice(key)[tuple(box)] if box else content.get_tensor(key)
        if left > values.nbytes:
            self._open[file] = content, left - values.nbytes
        return values
