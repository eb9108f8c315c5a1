"""Read and write safetensors files one block at a time, so that memory use does not grow with the model.

Global models, updates and the server optimizer's state are all such files. Small tensors go in buckets, so that a
model of thousands costs few system calls and torch operations.
"""

import json
import math
import os
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Protocol, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from oarlock.checkpoint.files import sync_folder, writing
from oarlock.checkpoint.tensor_files import DTYPES, Spec, code_of, header_of, widest_first
from oarlock.federation.protocol import TensorSpec
from oarlock.federation.transport.chunks import SPARE
from oarlock.shards import raw_bytes

BLOCK = 1 << 17
"""Values per block. In float64, a few blocks fit in the processor's cache."""
Bucket = Mapping[str, slice]
"""Ranges of flattened tensors of one dtype, by name, which are read and written as one flat tensor."""


def _layouts_of(specs: Mapping[str, TensorSpec]) -> dict[str, Spec]:
    return widest_first({name: (DTYPES[spec.dtype], spec.shape) for name, spec in specs.items()})


def specs_of(layouts: Mapping[str, Spec]) -> dict[str, TensorSpec]:
    """Convert torch's (dtype, shape) pairs to the protocol's `TensorSpec`."""
    return {name: _spec(code_of(name, dtype), tuple(shape)) for name, (dtype, shape) in layouts.items()}


@lru_cache(1024)
def _spec(dtype: str, shape: tuple[int, ...]) -> TensorSpec:
    """Models repeat a few shapes, and validating a spec is slow."""
    return TensorSpec(dtype=dtype, shape=list(shape))


def size_of(specs: Mapping[str, TensorSpec]) -> int:
    """The tensors' total size in bytes."""
    return sum(math.prod(spec.shape) * DTYPES[spec.dtype].itemsize for spec in specs.values())


def blocks(spec: TensorSpec, size: int | None = BLOCK) -> Iterator[slice]:
    """Slices that cover the flattened tensor, of `size` values each. With None, one slice covers it all."""
    count = math.prod(spec.shape)
    return (
        slice(start, min(count, start + (size or count))) for start in range(0, count, size or count or 1)
    )


def buckets(
    specs: Mapping[str, TensorSpec], kind: Callable[[str], Hashable] = lambda _: None
) -> Iterator[Bucket]:
    """Cover the tensors with buckets of at most `BLOCK` values: a block of a large one, or small ones of one `kind`."""
    filling: dict[Hashable, tuple[dict[str, slice], int]] = {}
    for name, spec in specs.items():
        if not 0 < (count := math.prod(spec.shape)) < BLOCK:
            yield from ({name: block} for block in blocks(spec))
            continue
        bucket, held = filling.get(key := (spec.dtype, kind(name)), ({}, 0))
        if held + count > BLOCK:
            yield bucket
            bucket, held = {}, 0
        bucket[name] = slice(0, count)
        filling[key] = bucket, held + count
    yield from (bucket for bucket, _ in filling.values())


def split(bucket: Bucket, values: Tensor) -> dict[str, Tensor]:
    """Each tensor's part of a bucket's values."""
    return dict(
        zip(bucket, values.split([block.stop - block.start for block in bucket.values()]), strict=True)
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


def read_bucket(file: Readable, bucket: Bucket) -> Tensor:
    if isinstance(file, FlatFile):
        return file.read_bucket(bucket)
    parts = [file.read(name, block) for name, block in bucket.items()]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


@lru_cache(4)
def _parsed(header: bytes) -> tuple[dict[str, TensorSpec], dict[str, int]]:
    """The tensors' specs and offsets. All the models and updates of a run have the same few headers."""
    entries = json.loads(header)
    entries.pop("__metadata__", None)
    return (
        {name: _spec(each["dtype"], tuple(each["shape"])) for name, each in entries.items()},
        {name: 8 + len(header) + each["data_offsets"][0] for name, each in entries.items()},
    )


class FlatFile:
    """A safetensors file, with random access to ranges of its flattened tensors."""

    def __init__(self, path: Path) -> None:
        """Raises ValueError unless `path` is a well-formed safetensors file."""
        self.path = path
        try:
            with safe_open(path, "numpy"), path.open("rb") as file:
                (length,) = struct.unpack("<Q", file.read(8))
                specs, self._starts = _parsed(file.read(length))
        except SafetensorError as error:
            raise ValueError(str(error)) from None
        self.specs = dict(specs)

    @classmethod
    def create(cls, path: Path, specs: Mapping[str, TensorSpec]) -> Self:
        """Create a file with these tensors, filled with zeros."""
        with path.open("wb") as file:
            file.truncate(file.write(header_of(_layouts_of(specs), {})) + size_of(specs))
        return cls(path)

    def _dtype(self, bucket: Bucket) -> torch.dtype:
        return DTYPES[self.specs[next(iter(bucket))].dtype]

    def _transfer(self, bucket: Bucket, values: Tensor, mode: int, call: Callable[..., int]) -> None:
        """Read or write a bucket's values, with one `call` for each stretch that is contiguous in the file."""
        stretches: list[list[int]] = []
        size, memory = values.itemsize, raw_bytes(values)
        for name, block in bucket.items():
            start, stop = self._starts[name] + block.start * size, self._starts[name] + block.stop * size
            if stretches and stretches[-1][1] == start:
                stretches[-1][1] = stop
            else:
                stretches.append([start, stop])
        descriptor = os.open(self.path, mode)
        try:
            for start, stop in stretches:
                while start < stop:
                    if not (done := call(descriptor, [memory[: stop - start]], start)):
                        raise OSError(f"{self.path} has been cut short")
                    start, memory = start + done, memory[done:]
        finally:
            os.close(descriptor)

    def read_bucket(self, bucket: Bucket) -> Tensor:
        count = sum(block.stop - block.start for block in bucket.values())
        values = torch.empty(count, dtype=self._dtype(bucket))
        self._transfer(bucket, values, os.O_RDONLY, os.preadv)
        return values

    def write_bucket(self, bucket: Bucket, values: Tensor) -> None:
        self._transfer(bucket, values.to(self._dtype(bucket)), os.O_WRONLY, os.pwritev)

    def read(self, name: str, block: slice) -> Tensor:
        return self.read_bucket({name: block})

    def read_full(self, name: str) -> Tensor:
        shape = self.specs[name].shape
        return self.read(name, slice(0, math.prod(shape))).view(shape)

    def write(self, name: str, block: slice, values: Tensor) -> None:
        self.write_bucket({name: block}, values)

    def sync(self) -> None:
        with self.path.open("r+b") as file:
            os.fsync(file.fileno())


def read_all(paths: Iterable[str]) -> dict[str, Tensor]:
    """Read these files' tensors into memory. They are not mapped, since a later round overwrites the files."""
    return {name: file.read_full(name) for file in map(FlatFile, map(Path, paths)) for name in file.specs}


def write_whole(
    path: Path, specs: Mapping[str, TensorSpec], tensors: Mapping[str, Tensor], sync: bool = True
) -> None:
    """Replace `path` atomically with full tensors, converted to the dtypes of `specs`.

    They are written over the file that has the suffix `SPARE` in place of its own, if there is one.
    """
    partial = path.with_suffix(SPARE)
    with writing(path), torch.no_grad():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("r+b" if partial.exists() else "wb") as raw:
                raw.truncate(raw.write(header_of(_layouts_of(specs), {})) + size_of(specs))
            file = FlatFile(partial)
            large = {name for name, spec in specs.items() if math.prod(spec.shape) >= BLOCK}
            for name in filter(large.__contains__, specs):
                file.write(name, slice(0, tensors[name].numel()), tensors[name])
            small = {name: spec for name, spec in specs.items() if name not in large}
            for bucket in buckets(small, lambda name: (tensors[name].device, tensors[name].dtype)):
                file.write_bucket(bucket, torch.cat([tensors[name].reshape(-1) for name in bucket]))
            if sync:
                file.sync()
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        if sync:
            sync_folder(path.parent)


def opened(path: Path, specs: Mapping[str, TensorSpec]) -> FlatFile | None:
    """Open `path` if it exists and holds exactly these tensors, and otherwise return None."""
    try:
        file = FlatFile(path)
    except (OSError, ValueError):
        return None
    return file if file.specs == specs else None
