"""Keep frozen weights out of checkpoints: name those that came from a file, and store the others once for a run.

One that training has changed, as a teacher's moving average does, is saved like any other weight.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from oarlock.checkpoint import export, references
from oarlock.checkpoint.files import sync_folder, writing
from oarlock.checkpoint.rearrangement import Expression
from oarlock.checkpoint.tensor_files import Spec
from oarlock.comm.world import World
from oarlock.parallel.drift import checksum
from oarlock.parallel.model import ParallelModel
from oarlock.shards import ModelState

# Fewer values than this stay in each checkpoint, which then needs no other file.
_WORTH_A_FILE = 1 << 16


@dataclass(frozen=True)
class _Source:
    path: Path
    stamp: references.Stamp
    """When it was read."""
    origins: Mapping[str, Expression]


def _belongs_to_a_run(path: Path) -> bool:
    """A run replaces its models and deletes its checkpoints, so only that run can rely on them."""
    return any(
        (each / "checkpoints").is_dir() and (each / "metrics.jsonl").exists() for each in path.parents[:3]
    ) or (path.parent.name == "checkpoints")


class FrozenWeights:
    def __init__(self, model: ParallelModel, world: World, quantized: Mapping[str, Spec]) -> None:
        """`quantized` has the stored weights that the model holds in a form of its own."""
        self._model, self._world, self._quantized = model, world, quantized
        self.quantized_count = sum(math.prod(shape) for _, shape in quantized.values())
        self._sources: list[_Source] = []
        self._bits: dict[str, int] = {}

    def _bits_now(self, state: ModelState) -> dict[str, int]:
        keys = [key for key in self._model.spec.frozen if key in state.parts]
        return dict(zip(keys, checksum(state.parts[key].tensor for key in keys), strict=True))

    def loaded(self, read: Mapping[Path, Mapping[str, Expression]]) -> None:
        """The weights are now the first ones. `read` says which file gave which keys, and how."""
        self._sources = [
            _Source(path.absolute(), references.stamp_of(path.absolute()), origins)
            for path, origins in read.items()
        ]
        self._bits = self._bits_now(self._model.state())

    def left_out(self, state: ModelState, holder: Path, is_checkpoint: bool) -> tuple[ModelState, list[Any]]:
        """The state to write to `holder`, and the references to the rest. All ranks call it together."""
        if not (self._model.spec.frozen or self._quantized):
            return state, []
        specs, found = self._unchanged(state) | dict(self._quantized), []
        store = holder.parent.absolute() if is_checkpoint and holder.parent.name == "checkpoints" else None
        for source in self._sources:
            is_lasting = source.path.parent == store or not _belongs_to_a_run(source.path)
            # No rank has a quantised weight's stored values, so there is nothing else to write for one.
            keys = [key for key in source.origins if key in specs and (is_lasting or key in self._quantized)]
            found += self._reference(source, keys, specs, holder)
        if (
            store
            and sum(math.prod(shape) for key, (_, shape) in specs.items() if key in state.shapes)
            >= _WORTH_A_FILE
        ):
            keys = [key for key in specs if key in state.shapes]
            self._sources.append(source := self._stored_once(_only(state, keys), store))
            found += self._reference(source, keys, specs, holder)
        named = {key for each in found for key in each["tensors"]}
        return _only(state, state.shapes.keys() - named), found

    def of_quantized(self, holder: Path) -> list[Any]:
        """The references to the quantised weights alone. One rank can call it."""
        found = []
        for source in self._sources:
            tensors = {
                key: (source.origins[key], spec)
                for key, spec in self._quantized.items()
                if key in source.origins
            }
            if tensors and source.stamp == references.stamp_of(source.path):
                found.append(
                    references.described(source.path, references.digests_of(source.stamp), tensors, holder)
                )
        return found

    def _unchanged(self, state: ModelState) -> dict[str, Spec]:
        mine = {
            key: str(state.parts[key].tensor.dtype).removeprefix("torch.")
            if bits == self._bits.get(key)
            else None
            for key, bits in self._bits_now(state).items()
        }
        everyones = self._world.everyone.all_gather_json(mine)
        changed = {key for each in everyones for key, dtype in each.items() if dtype is None}
        dtypes = {key: dtype for each in everyones for key, dtype in each.items() if key not in changed}
        return {key: (getattr(torch, dtype), state.shapes[key]) for key, dtype in dtypes.items()}

    def _reference(self, source: _Source, keys: list[str], specs: dict[str, Spec], holder: Path) -> list[Any]:
        """Takes `keys` out of `specs`, unless the files have changed since they were read."""

        def digests() -> list[str] | None:
            is_same = source.stamp and source.stamp == references.stamp_of(source.path)
            return references.digests_of(source.stamp) if is_same else None

        if not (keys and (found := self._world.on_first_rank(digests))):
            return []
        tensors = {key: (source.origins[key], specs.pop(key)) for key in keys}
        return [references.described(source.path, found, tensors, holder)]

    def _stored_once(self, state: ModelState, store: Path) -> _Source:
        """Under its digest, so that a later one never replaces what an earlier checkpoint needs."""
        new = store / "frozen.safetensors"
        export.export_live(state, self._world.everyone, new, {})

        def rename() -> str:
            with writing(new):
                name = f"frozen-{references.digests_of(references.stamp_of(new))[0][:16]}.safetensors"
                new.replace(store / name)
                sync_folder(store)
            return name

        path = store / self._world.on_first_rank(rename)
        return _Source(
            path, references.stamp_of(path), {key: key for key in state.shapes if key not in state.aliases}
        )


def _only(state: ModelState, keys: Collection[str]) -> ModelState:
    keys = set(keys)
    shapes = {key: shape for key, shape in state.shapes.items() if state.aliases.get(key, key) in keys}
    return replace(
        state, shapes=shapes, parts={key: part for key, part in state.parts.items() if key in keys}
    )
