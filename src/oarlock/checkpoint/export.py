"""Export unsharded weights from running ranks or from a checkpoint, holding one full tensor in memory at a time."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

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
from oarlock.comm.group import Group
from oarlock.comm.world import together
from oarlock.errors import BadInput, TrainingFailed
from oarlock.shards import ModelState, Region

SHARD_BYTES = 5 * 10**9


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


class Cast:
    """`Tensors` whose floating-point ones have another dtype."""

    def __init__(self, tensors: Tensors, dtype: torch.dtype) -> None:
        self._tensors, self._dtype = tensors, dtype
        self.specs: dict[str, Spec] = {
            key: (dtype if own.is_floating_point else own, shape)
            for key, (own, shape) in tensors.specs.items()
        }

    def read_into(self, key: str, region: Region, local: Tensor) -> None:
        self._tensors.read_into(key, region, local)
        if (
            local.dtype == torch.float16
            and (local.isinf() & region.cut(read_whole(self._tensors, key)).isfinite()).any()
        ):
            raise BadInput(f"{key} has values that are too large for fp16; use --dtype bf16")


def export_stored(
    tensors: Tensors,
    aliases: Mapping[str, str],
    assets: Assets | None,
    path: Path,
    metadata: Mapping[str, str] | None = None,
    in_shards: bool = False,
) -> None:
    """Like `export_live`, for tensors on disk, in one process. `in_shards` divides a large model's folder."""
    contents, full_tensors = _reading(tensors, aliases, assets, path)
    _write(path, contents, full_tensors, metadata or {}, assets, in_shards)


def as_in_folder(tensors: Tensors, aliases: Mapping[str, str], assets: Assets) -> dict[str, Tensor]:
    """What the weights file of an exported folder would hold."""
    contents, full_tensors = _reading(tensors, aliases, assets, Path())
    return dict(zip(contents.specs, contents.made_from(full_tensors), strict=True))


def _reading(
    tensors: Tensors, aliases: Mapping[str, str], assets: Assets | None, path: Path
) -> tuple["_Contents", Iterator[Tensor]]:
    specs = tensors.specs | {alias: tensors.specs[key] for alias, key in aliases.items()}
    contents = _Contents(_keys(path, specs, aliases, assets), specs)
    return contents, (read_whole(tensors, aliases.get(source, source)) for source in contents.sources)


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


def _bytes(spec: Spec) -> int:
    return spec[0].itemsize * math.prod(spec[1])


def _shards(specs: Mapping[str, Spec]) -> dict[str, dict[str, Spec]]:
    """By the names that the hub gives them."""
    shards: list[dict[str, Spec]] = []
    room = 0
    for key, spec in specs.items():
        if _bytes(spec) > room or not shards:
            shards, room = [*shards, {}], SHARD_BYTES
        shards[-1][key], room = spec, room - _bytes(spec)
    return {
        f"model-{number:05}-of-{len(shards):05}.safetensors": each for number, each in enumerate(shards, 1)
    }


def _index(shards: Mapping[str, Mapping[str, Spec]]) -> bytes:
    size = sum(_bytes(spec) for specs in shards.values() for spec in specs.values())
    files = {key: name for name, specs in shards.items() for key in specs}
    return json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=2).encode()


def _write(
    path: Path,
    contents: _Contents,
    full_tensors: Iterator[Tensor],
    metadata: Mapping[str, str],
    assets: Assets | None,
    in_shards: bool = False,
) -> None:
    with writing(path):
        made = contents.made_from(full_tensors)
        files = {path: serialised(contents.specs, made, metadata)}
        if assets and not _is_file(path):
            files = {path / assets.weights_file: files[path]}
            if in_shards and not assets.is_adapter and len(shards := _shards(contents.specs)) > 1:
                files = {
                    path / name: serialised(specs, itertools.islice(made, len(specs)), metadata)
                    for name, specs in shards.items()
                }
                files[path / f"{assets.weights_file}.index.json"] = iter([_index(shards)])
            files |= {path / name: iter([content]) for name, content in assets.files.items()}
        for file, content in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            replace_file(file, content)
