"""Read and write safetensors files one block at a time, so that memory use does not grow with the model.

Global models, updates and the server optimizer's state are all such files.
"""

import json
import math
import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from oarlock.checkpoint.tensor_files import DTYPES, Spec, code_of, header_of, widest_first
from oarlock.federation.protocol import TensorSpec
from oarlock.shards import raw_bytes

BLOCK = 1 << 17
"""Values per block. In float64, a few blocks fit in the processor's cache."""


def _layouts_of(specs: Mapping[str, TensorSpec]) -> dict[str, Spec]:
    return widest_first({name: (DTYPES[spec.dtype], spec.shape) for name, spec in specs.items()})


def specs_of(layouts: Mapping[str, Spec]) -> dict[str, TensorSpec]:
    """Convert torch's (dtype, shape) pairs to the protocol's `TensorSpec`."""
    return {
        name: TensorSpec(dtype=code_of(name, dtype), shape=list(shape))
        for name, (dtype, shape) in layouts.items()
    }


def size_of(specs: Mapping[str, TensorSpec]) -> int:
    """The tensors' total size in bytes."""
    return sum(math.prod(spec.shape) * DTYPES[spec.dtype].itemsize for spec in specs.values())


def blocks(spec: TensorSpec, size: int | None = BLOCK) -> Iterator[slice]:
    """Slices that cover the flattened tensor, of `size` values each. With None, one slice covers it all."""
    count = math.prod(spec.shape)
    return (
        slice(start, min(count, start + (size or count))) for start in range(0, count, size or count or 1)
    )


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Limit torch to one thread.

    Blocks are too small to gain from more, and on a busy machine waiting for the other threads triples a round's
    time.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def wide(values: Tensor) -> Tensor:
    """Convert to float64. A complex number becomes two real ones."""
    return (torch.view_as_real(values) if values.is_complex() else values).double()


def narrow(values: Tensor, spec: TensorSpec) -> Tensor:
    """Undo `wide`: flatten, and convert to the dtype of `spec`."""
    values = torch.view_as_complex(values.reshape(-1, 2)) if spec.dtype == "C64" else values.reshape(-1)
    return values.to(DTYPES[spec.dtype])


def apply_integer_change(before: Tensor, mean_change: Tensor) -> Tensor:
    """Add the silos' mean change to an integer tensor, rounding away from zero. Booleans follow the majority."""
    # The silos' shares are rounded, so an integer mean may be off in its last digits.
    size = mean_change.abs() * (1 - 1e-12)
    return (
        before.long()
        + (mean_change.sign() * (size > 0.5 if before.dtype == torch.bool else size.ceil())).long()
    )


class Readable(Protocol):
    """Anything that reads like an update's file: the file itself, or a decompressed or unmasked view."""

    def read(self, name: str, block: slice, /) -> Tensor:
        """Return a range of the flattened tensor, which the caller may modify."""


class FlatFile:
    """A safetensors file, with random access to ranges of its flattened tensors."""

    def __init__(self, path: Path) -> None:
        """Raises ValueError unless `path` is a well-formed safetensors file."""
        self.path = path
        try:
            with safe_open(path, "numpy"), path.open("rb") as file:
                (length,) = struct.unpack("<Q", file.read(8))
                header = json.loads(file.read(length))
        except SafetensorError as error:
            raise ValueError(str(error)) from None
        header.pop("__metadata__", None)
        self.specs = {
            name: TensorSpec(dtype=each["dtype"], shape=each["shape"]) for name, each in header.items()
        }
        self._starts = {name: 8 + length + each["data_offsets"][0] for name, each in header.items()}

    @classmethod
    def create(cls, path: Path, specs: Mapping[str, TensorSpec]) -> Self:
        """Create a file with these tensors, filled with zeros."""
        with path.open("wb") as file:
            file.truncate(file.write(header_of(_layouts_of(specs), {})) + size_of(specs))
        return cls(path)

    def read(self, name: str, block: slice) -> Tensor:
        values = torch.empty(block.stop - block.start, dtype=DTYPES[self.specs[name].dtype])
        with self.path.open("rb") as file:
            file.seek(self._starts[name] + block.start * values.itemsize)
            if file.readinto(raw_bytes(values)) != values.nbytes:
                raise OSError(f"{self.path} has been cut short")
        return values

    def read_full(self, name: str) -> Tensor:
        shape = self.specs[name].shape
        return self.read(name, slice(0, math.prod(shape))).view(shape)

    def write(self, name: str, block: slice, values: Tensor) -> None:
        values = values.to(DTYPES[self.specs[name].dtype])
        with self.path.open("r+b") as file:
            file.seek(self._starts[name] + block.start * values.itemsize)
            file.write(raw_bytes(values))

    def sync(self) -> None:
        with self.path.open("r+b") as file:
            os.fsync(file.fileno())


def opened(path: Path, specs: Mapping[str, TensorSpec]) -> FlatFile | None:
    """Open `path` if it exists and holds exactly these tensors, and otherwise return None."""
    try:
        file = FlatFile(path)
    except (OSError, ValueError):
        return None
    return file if file.specs == specs else None
