"""Save a checkpoint atomically: each rank writes its own shards into a temporary folder, and rank 0 renames it."""

import json
import shutil
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from oarlock.checkpoint import folder, references, values
from oarlock.checkpoint.files import FileChecksum, sync_folder, write_durably, writing
from oarlock.checkpoint.hugging_face import Assets
from oarlock.checkpoint.tensor_files import SHARDING_KEY, serialised, widest_first
from oarlock.comm.group import Group
from oarlock.comm.world import together
from oarlock.errors import BadInput, LostRank, OarlockError
from oarlock.shards import ModelState, Part
from oarlock.version import __version__


@dataclass(frozen=True)
class Snapshot:
    """The state that this rank contributes to a checkpoint."""

    model: ModelState
    assets: Assets | None = None
    tensors: dict[str, dict[str, Part]] = field(default_factory=dict)
    """Other tensors, such as the optimizer's, by the folder that they go into."""
    optimizer_values: dict[str, Any] = field(default_factory=dict)
    """The optimizer's non-tensor state."""
    training: dict[str, Any] = field(default_factory=dict)
    """The trainer's state as JSON, the same on every rank."""
    references: list[Any] = field(default_factory=list)
    """To the frozen weights that `model` leaves out."""


def save(path: Path, snapshot: Snapshot, group: Group) -> None:
    """Write a checkpoint at `path`. All ranks call it together, and an error on one is raised on all."""
    partial = path.with_name(path.name + folder.PARTIAL)

    def prepare() -> None:
        if group.rank > 0:
            return
        if (
            path.exists()
            and not (path / folder.MANIFEST).exists()
            and (path.is_file() or any(path.iterdir()))
        ):
            raise BadInput(f"{path} exists and is not a checkpoint; save to a new folder")
        with writing(path):
            shutil.rmtree(partial, ignore_errors=True)
            for kind in ("model", "optimizer"):
                (partial / kind).mkdir(parents=True)

    def write() -> dict[str, Any]:
        with writing(path):
            files = _write_parts(partial, "model", snapshot.model.parts, group.rank)
            for kind, parts in snapshot.tensors.items():
                files |= _write_parts(partial, kind, parts, group.rank)
            if snapshot.assets and group.rank == 0:
                for name, content in snapshot.assets.files.items():
                    (partial / "assets" / name).parent.mkdir(parents=True, exist_ok=True)
                    files[f"assets/{name}"] = write_durably(partial / "assets" / name, [content])
        return {
            "files": files,
            "extra_state": {key: values.encode(item, key) for key, item in snapshot.model.extra.items()},
            "optimizer_values": {
                key: values.encode(item, f"the optimizer's state {key}")
                for key, item in snapshot.optimizer_values.items()
            },
        }

    def commit(written: list[dict[str, Any]]) -> None:
        if group.rank > 0:
            return
        manifest = {"format": folder.FORMAT, "oarlock": __version__, "training": snapshot.training}
        manifest["aliases"] = snapshot.model.aliases
        if snapshot.references:
            manifest |= {"format": folder.WITH_REFERENCES, references.KEY: snapshot.references}
        if snapshot.assets:
            manifest["hugging_face"] = {
                "weights_file": snapshot.assets.weights_file,
                "keys": snapshot.assets.keys,
            }
        for section in written[0]:
            manifest[section] = {
                key: item for each in reversed(written) for key, item in each[section].items()
            }
        manifest["crc32"] = folder.crc32_of(json.loads(json.dumps(manifest)))
        with writing(path):
            write_durably(partial / folder.MANIFEST, [json.dumps(manifest, indent=1).encode()])
            for each in (*filter(Path.is_dir, partial.iterdir()), partial):
                sync_folder(each)
            _swap_in(partial, path)

    together(group, prepare)
    try:
        written = together(group, write)
        together(group, lambda: commit(written))
    except OarlockError as error:
        # Give a full disk its space back. After a lost rank, the folder stays so that a resume can report it.
        if group.rank == 0 and not isinstance(error, LostRank):
            shutil.rmtree(partial, ignore_errors=True)
        raise


def _swap_in(partial: Path, path: Path) -> None:
    previous = path.with_name(path.name + ".previous")
    if path.exists():
        shutil.rmtree(previous, ignore_errors=True)
        path.rename(previous)
    partial.rename(path)
    sync_folder(path.parent)
    shutil.rmtree(previous, ignore_errors=True)


def _write_parts(root: Path, kind: str, parts: Mapping[str, Part], rank: int) -> dict[str, FileChecksum]:
    """Write the shards that this rank owns, and return each file's checksum.

    A file holds one chunk of each tensor, so a shard made of several chunks spreads over several files.
    """
    files: dict[int, dict[str, tuple[Tensor, list[int]]]] = defaultdict(dict)
    for key, part in parts.items():
        if not part.owned:
            continue
        for number, (in_full, in_local) in enumerate(part.region.boxes()):
            files[number][key] = (part.tensor.detach()[in_local], [span.start for span in in_full])
    checksums = {}
    for number, chunks in files.items():
        specs = widest_first({key: (tensor.dtype, tensor.shape) for key, (tensor, _) in chunks.items()})
        sharding = json.dumps({key: {"saved_offsets": offsets} for key, (_, offsets) in chunks.items()})
        name = f"{kind}/rank-{rank}{f'-{number}' if number else ''}.safetensors"
        content = serialised(specs, (chunks[key][0] for key in specs), {SHARDING_KEY: sharding})
        (root / kind).mkdir(exist_ok=True)
        checksums[name] = write_durably(root / name, content)
    return checksums
