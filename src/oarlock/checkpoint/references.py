"""Name frozen tensors by the digest of the files that hold them, so that checkpoints need no copy.

A reference is JSON: the files' place and SHA-256, and for each key of the model its dtype, its shape, and how it is
made from the stored tensors.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from torch import Tensor

from oarlock.checkpoint.hugging_face import weight_files
from oarlock.checkpoint.rearrangement import Expression, evaluate, sources_of
from oarlock.checkpoint.tensor_files import DTYPES, Spec, Tensors, code_of, read_whole
from oarlock.errors import BadInput, listing
from oarlock.shards import Region

KEY = "frozen"
"""Of the references, in a checkpoint's manifest and in a file's metadata."""
Stamp = tuple[tuple[Path, int, int], ...]


def stamp_of(path: Path) -> Stamp:
    """Each weight file at `path`, with its size and its time of change. Empty if one is missing."""
    with suppress(OSError, BadInput):
        files = (weight_files(path) or []) if path.is_dir() else [path]
        if all(map(Path.is_file, files)):
            return tuple((file, file.stat().st_size, file.stat().st_ctime_ns) for file in files)
    return ()


@lru_cache(maxsize=8)
def digests_of(stamp: Stamp) -> list[str]:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return [digest(path) for path, _, _ in stamp]


def kept_copy(path: Path, digests: list[str]) -> Path:
    """Where the weights at `path` go when an export replaces them."""
    return path.with_name(f"{digests[0][:16]}-{path.name}")


def described(
    path: Path, digests: list[str], tensors: Mapping[str, tuple[Expression, Spec]], holder: Path
) -> dict[str, Any]:
    """A reference for the checkpoint or file `holder`. The relative path lets both be moved together."""
    return {
        "path": str(path.absolute()),
        "relative": os.path.relpath(path, holder),
        "sha256": digests,
        "tensors": {
            key: [origin, code_of(key, dtype), list(shape)]
            for key, (origin, (dtype, shape)) in tensors.items()
        },
    }


class Reference:
    """Its `Tensors`. The files are looked for, and checked, only when one is read."""

    def __init__(self, content: Any, holder: Path, open_files: Callable[[Path], Tensors]) -> None:
        self._holder, self._open = holder, open_files
        try:
            self.places = [Path(os.path.normpath(holder / content["relative"])), Path(content["path"])]
            self._digests, tensors = content["sha256"], content["tensors"].items()
            self.origins: dict[str, Expression] = {key: origin for key, (origin, _, _) in tensors}
            self.specs: dict[str, Spec] = {
                key: (DTYPES[code], tuple(shape)) for key, (_, code, shape) in tensors
            }
        except (KeyError, TypeError, ValueError, AttributeError):
            raise BadInput(
                f"{holder} names its frozen weights in a way that this Oarlock cannot read"
            ) from None
        self.path: Path | None = None
        self._stored: Tensors | None = None

    def find(self, elsewhere: Iterable[Path] = (), flag: str = "--base") -> Path:
        """The first place that has the right files. `flag` is how the user can name another."""
        places = list(
            dict.fromkeys(
                [
                    *self.places,
                    *elsewhere,
                    *(kept_copy(each, self._digests) for each in self.places if each.name),
                ]
            )
        )
        stamps = {place: stamp for place in places if (stamp := stamp_of(place))}
        for place, stamp in stamps.items():
            with suppress(OSError):
                if digests_of(stamp) == self._digests:
                    return place
        found = f"{listing(map(str, stamps))} has another digest" if stamps else "that is gone"
        raise BadInput(
            f"{self._holder} has no copy of its frozen weights, which came from {self.places[1]} (SHA-256 "
            f"{self._digests[0][:12]}), and {found}; put the same weights back, or name a copy of them with {flag}"
        )

    def read_into(self, key: str, region: Region, local: Tensor) -> None:
        if self._stored is None:
            self.path = self.path or self.find()
            self._stored = self._open(self.path)
        if isinstance(origin := self.origins[key], str):
            self._stored.read_into(origin, region, local)
            return
        (whole,) = evaluate([origin], {each: read_whole(self._stored, each) for each in sources_of(origin)})
        local.detach().copy_(region.cut(whole))


class Joined:
    """Several `Tensors` as one."""

    def __init__(self, parts: Sequence[Tensors]) -> None:
        self._holders = {key: part for part in parts for key in part.specs}
        self.specs = {key: part.specs[key] for key, part in self._holders.items()}

    def read_into(self, key: str, region: Region, local: Tensor) -> None:
        self._holders[key].read_into(key, region, local)
