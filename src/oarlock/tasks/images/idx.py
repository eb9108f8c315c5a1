"""Find and read IDX files, the format of MNIST and its relatives."""

import gzip
import math
import re
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import oarlock
from oarlock.tasks.file_tree import entries, is_folder

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NAME = re.compile(
    r"(?P<prefix>.*[-_.])?(?P<split>train|t10k|test|val)[-_.](?P<part>images|labels)"
    r"([-_.]idx\d?([-_.][a-z]+?)?|[-_.]ubyte)(\.gz)?"
)
_MOST_CLASSES = 100_000
_AGAIN = "download or copy it again"


@dataclass(frozen=True)
class Pair:
    """The image file and the label file of one split."""

    images: Path
    labels: Path

    def read_labels(self) -> NDArray[np.int64]:
        labels = read(self.labels)
        if labels.ndim != 1 or labels.dtype.kind == "f":
            raise oarlock.BadInput(f"{self.labels} holds {_describe(labels)}, not a list of integer labels")
        low, high = int(labels.min()), int(labels.max())
        if low < 0 or high >= _MOST_CLASSES:
            raise oarlock.BadInput(
                f"{self.labels} has labels from {low} to {high}; number the classes from 0"
            )
        return labels.astype(np.int64)

    def read(self) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        images, labels = read(self.images), self.read_labels()
        if images.ndim != 3 or images.dtype != np.uint8:
            raise oarlock.BadInput(
                f"{self.images} holds {_describe(images)}, not grey images (count x height x width, uint8)"
            )
        if len(images) != len(labels):
            raise oarlock.BadInput(
                f"{self.images} has {len(images)} images but {self.labels} has {len(labels)} labels; "
                "use files from one dataset"
            )
        return images, labels


def find(root: Path, needs_train: bool = True) -> dict[str, Pair]:
    """Find each split's files in `root`, or in torchvision's `NAME/raw` below it. Empty if there are none."""
    if pairs := find_in(root, needs_train):
        return pairs
    folders = [root / "raw", *(Path(entry.path, "raw") for entry in entries(root) if is_folder(entry))]
    found = {
        folder: pairs for folder in folders if folder.is_dir() and (pairs := find_in(folder, needs_train))
    }
    if len(found) > 1:
        raise oarlock.BadInput(
            f"{root} holds several IDX datasets; point --data-dir at one of {', '.join(map(str, found))}"
        )
    return next(iter(found.values()), {})


def find_in(folder: Path, needs_train: bool = True) -> dict[str, Pair]:
    """Find each split's files directly in `folder`."""
    files: dict[tuple[str, str], Path] = {}
    prefixes = set()
    # A packed file wins over its unpacked copy, since gzip has a checksum.
    for entry in sorted(entries(folder), key=lambda entry: entry.name.lower().endswith(".gz")):
        if not is_folder(entry) and (match := _NAME.fullmatch(entry.name.lower())):
            files[match["split"], match["part"]] = Path(entry.path)
            prefixes.add(match["prefix"] or "")
    if not files:
        return {}
    if len(prefixes) > 1:
        names = ", ".join(f"{prefix}train-*" for prefix in sorted(prefixes))
        raise oarlock.BadInput(f"{folder} holds several IDX datasets ({names}); give each its own folder")

    def pair(name: str) -> Pair:
        for part in ("images", "labels"):
            if (name, part) not in files:
                raise oarlock.BadInput(f"{folder} has IDX files but no {name}-{part} file; copy it there")
        return Pair(files[name, "images"], files[name, "labels"])

    present = {name for name, _ in files}
    pairs = {"train": pair("train")} if needs_train or "train" in present else {}
    if held_out := next((name for name in ("val", "t10k", "test") if name in present), None):
        pairs["val"] = pair(held_out)
    for name in ("t10k", "test"):
        if (name, "images") in files and (name, "labels") in files:
            pairs["test"] = pair(name)
    return pairs


def read(path: Path) -> NDArray[Any]:
    try:
        return parse(path.read_bytes(), str(path))
    except OSError as error:
        raise oarlock.BadInput(f"cannot read {path}: {error.strerror}") from error


def parse(data: bytes, name: str) -> NDArray[Any]:
    """Parse an IDX file's bytes, gzipped or not. `name` names it in errors."""
    # By content, since browsers unpack a download and keep its name.
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise oarlock.BadInput(f"{name} is truncated or damaged ({error}); {_AGAIN}") from error
    if len(data) < 4 or data[:2] != b"\0\0" or data[2] not in _TYPES or not 1 <= data[3] <= 4:
        raise oarlock.BadInput(f"{name} is {'not an IDX file' if data else 'empty'}; {_AGAIN}")
    dtype, start = np.dtype(_TYPES[data[2]]), 4 + 4 * data[3]
    if len(data) < start:
        raise oarlock.BadInput(f"{name} is truncated inside its header; {_AGAIN}")
    shape = struct.unpack(f">{data[3]}I", data[4:start])
    if 0 in shape:
        raise oarlock.BadInput(f"{name} holds no values (its shape is {shape}); {_AGAIN}")
    expected = start + math.prod(shape) * dtype.itemsize
    if len(data) != expected:
        raise oarlock.BadInput(
            f"{name} is {'truncated' if len(data) < expected else 'damaged'}: "
            f"its header promises {expected} bytes and it has {len(data)}; {_AGAIN}"
        )
    return np.frombuffer(data, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("="))


def _describe(array: NDArray[Any]) -> str:
    return f"{' x '.join(map(str, array.shape))} values of type {array.dtype}"
