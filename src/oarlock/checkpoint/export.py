"""Export unsharded weights from running ranks or from a checkpoint, holding one full tensor in memory at a time."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from oarlock.checkpoint import folder
from oarlock.checkpoint.files import replace_file, writing
from oarlock.checkpoint.hugging_face import Assets
from oarlock.checkpoint.rearrangement import Expression, evaluate, sources_of
from oarlock.checkpoint.tensor_files import (
    DTYPES,
    Spec,
    Tensors,
    code_of,
    read_whole,
    serialised,
    widest_first,
)
from oarlock.checkpoint.weights import Weights, metadata_for
from oarlock.comm.group import Group
from oarlock.comm.world import together
from oarlock.errors import BadInput, TrainingFailed
from oarlock.shards import ModelState, Region


class Gatherer:
    """Gathers full tensors on rank 0. All ranks construct it, and ask for the same keys, together."""

    def __init__(self, state: ModelState, group: Group) -> None:
        self._state, self._group = state, group
        owned = {
            key: [code_of(key, part.tensor.dtype), part.region.spans, part.region.is_whole, part.owned]
            for key, part in state.parts.items()
            if part.owned or group.rank == 0
        }
        held = group.all_gather_json(owned)
        self.specs: dict[str, Spec] = {}
        self._holders: dict[str, dict[int, Region]] = {}
        for key, shape in state.shapes.items():
            first = state.aliases.get(key, key)
            parts = {rank: each[first] for rank, each in enumerate(held) if first in each}
            full_on_rank_0 = 0 in parts and parts[0][2]
            self._holders[key] = holders = {
                rank: Region(shape, tuple(tuple(map(tuple, along)) for along in spans))
                for rank, (_, spans, _, is_owned) in parts.items()
                if (rank == 0 if full_on_rank_0 else is_owned)
            }
            count = sum(math.prod(region.local_shape) for region in holders.values())
            if not parts or count != math.prod(shape):
                raise TrainingFailed(f"the ranks hold {count} of the {math.prod(shape)} values of {key}")
            self.specs[key] = (DTYPES[next(iter(parts.values()))[0]], shape)

    def full_tensors(self, keys: Iterable[str]) -> Iterator[Tensor]:
        """Yield each full tensor on rank 0. The other ranks yield nothing, but must iterate to send their shards."""
        for key in keys:
            part, holders = self._state.parts.get(self._state.aliases.get(key, key)), self._holders[key]
            if self._group.rank == 0:
                yield part.tensor.detach() if part and part.region.is_whole else self._assemble(key)
            elif part and self._group.rank in holders and part.tensor.numel():
                self._group.send(part.tensor.detach().cpu().contiguous(), 0)

    def _assemble(self, key: str) -> Tensor:
        dtype, shape = self.specs[key]
        full = torch.empty(tuple(shape), dtype=dtype)
        for rank, region in self._holders[key].items():
            if rank == 0:
                local = self._state.parts[self._state.aliases.get(key, key)].tensor.detach().cpu()
            elif (local := torch.empty(region.local_shape, dtype=dtype)).numel():
                self._group.receive(local, rank)
            for in_full, in_local in region.boxes():
                full[in_full] = local[in_local]
        return full


def export_live(
    state: ModelState, group: Group, path: Path, metadata: Mapping[str, str], assets: Assets | None = None
) -> None:
    """Write the running model to a .safetensors file or, with `assets`, to a Hugging Face folder.

    All ranks call it together, and rank 0 writes.
    """
    gatherer = Gatherer(state, group)
    contents = _Contents(_keys(path, gatherer.specs, state.aliases, assets), gatherer.specs)
    full_tensors = gatherer.full_tensors(contents.sources)

    def write() -> None:
        try:
            if group.rank == 0:
                _write(path, contents, full_tensors, metadata, assets)
        finally:
            # The others are still sending, even if the disk is full.
            for _ in full_tensors:
                pass

    together(group, write)


def export_checkpoint(checkpoint: folder.Checkpoint, path: Path) -> None:
    stored = Weights.of(checkpoint)
    export_stored(stored.tensors, stored.aliases, checkpoint.assets(), path, stored.classes)


def export_stored(
    tensors: Tensors,
    aliases: Mapping[str, str],
    assets: Assets | None,
    path: Path,
    classes: list[str] | None = None,
) -> None:
    """Like `export_live`, for tensors on disk, in one process."""
    specs = tensors.specs | {alias: tensors.specs[key] for alias, key in aliases.items()}
    contents = _Contents(_keys(path, specs, aliases, assets), specs)
    full_tensors = (read_whole(tensors, aliases.get(source, source)) for source in contents.sources)
    _write(path, contents, full_tensors, metadata_for(classes), assets)


class _Contents:
    """The tensors of the file to write, in groups that are made from the same tensors of the model."""

    def __init__(self, keys: Mapping[str, Expression], specs: Mapping[str, Spec]) -> None:
        groups: dict[tuple[str, ...], dict[str, Expression]] = defaultdict(dict)
        for key, expression in keys.items():
            groups[sources_of(expression)][key] = expression
        made: dict[str, Spec] = {}
        for sources, group in groups.items():
            meta = {
                key: torch.empty(tuple(specs[key][1]), dtype=specs[key][0], device="meta") for key in sources
            }
            results = evaluate(list(group.values()), meta)
            made |= {key: (each.dtype, each.shape) for key, each in zip(group, results, strict=True)}
        self.specs = widest_first(made)
        in_order = itertools.groupby((keys[key] for key in self.specs), sources_of)
        self._groups = [(sources, list(expressions)) for sources, expressions in in_order]
        self.sources = [key for sources, _ in self._groups for key in sources]
        """The model's keys, in the order that `made_from` needs their tensors."""

    def made_from(self, full_tensors: Iterator[Tensor]) -> Iterator[Tensor]:
        for sources, expressions in self._groups:
            yield from evaluate(expressions, {key: next(full_tensors) for key in sources})


def _is_file(path: Path) -> bool:
    return path.suffix == ".safetensors" and not path.is_dir()


def _keys(
    path: Path, specs: Mapping[str, Spec], aliases: Mapping[str, str], assets: Assets | None
) -> Mapping[str, Expression]:
    """Map each key to write to the model's tensors that it comes from."""
    if _is_file(path):
        return {key: key for key in specs}
    if assets is None or path.is_file():
        raise BadInput(f"weights are exported to a file whose name ends in .safetensors, not to {path}")
    # from_pretrained ties weights again by itself.
    return assets.keys or {key: key for key in specs if key not in aliases}


def _write(
    path: Path,
    contents: _Contents,
    full_tensors: Iterator[Tensor],
    metadata: Mapping[str, str],
    assets: Assets | None,
) -> None:
    with writing(path):
        files = {path: serialised(contents.specs, contents.made_from(full_tensors), metadata)}
        if assets and not _is_file(path):
            files = {path / assets.weights_file: files[path]}
            files |= {path / name: iter([content]) for name, content in assets.files.items()}
        for file, content in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            replace_file(file, content)
