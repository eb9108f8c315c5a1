"""Keep frozen weights out of checkpoints: name those that came from a file, and store the others once for a run.

One that training has changed, as a teacher's moving average does, is saved like any other weight.
"""

import math
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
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
_OF_A_RUN = ("checkpoints", "model", "model.safetensors", "best.safetensors")


@dataclass
class _Source:
    path: Path
    stamp: references.Stamp
    """When it was read."""
    origins: Mapping[str, Expression]
    digests: list[str] | None = None
    """Of what was read, once a reference has needed them."""

    def is_intact(self) -> bool:
        """Whether the files are still those that were read. It also fills in `digests`."""
        stamp = references.stamp_of(self.path)
        if self.digests is None and stamp and stamp == self.stamp:
            self.digests = references.digests_of(stamp)
        return bool(self.digests and stamp) and references.digests_of(stamp) == self.digests


def _belongs_to_a_run(path: Path) -> bool:
    """Whether `path` is a run's model or checkpoint, which that run may replace or delete."""
    return any(
        (run / "metrics.jsonl").exists() and path.relative_to(run).parts[0] in _OF_A_RUN
        for run in path.parents[:3]
    ) or (path.parent.name == "checkpoints" and path.name.startswith("frozen-"))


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
        # Nothing else holds the stored values of these, so their digests must not wait for a save.
        for source in (each for each in self._sources if not self._quantized.keys().isdisjoint(each.origins)):
            self._is_intact(source)

    def _is_intact(self, source: _Source) -> bool:
        is_intact, source.digests = self._world.on_first_rank(lambda: [source.is_intact(), source.digests])
        return bool(is_intact)

    def left_out(self, state: ModelState, holder: Path, is_checkpoint: bool) -> tuple[ModelState, list[Any]]:
        """The state to write to `holder`, and the references to the rest. All ranks call it together."""
        if not (self._model.spec.frozen or self._quantized):
            return state, []
        specs, found = self._unchanged(state) | dict(self._quantized), []
        store = self._store_for(holder.absolute(), is_checkpoint)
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

    def _store_for(self, holder: Path, is_checkpoint: bool) -> Path | None:
        """The folder in which the run that `holder` belongs to keeps its frozen weights."""
        if is_checkpoint:
            return holder.parent if holder.parent.name == "checkpoints" else None
        return holder.parent / "checkpoints" if _belongs_to_a_run(holder) else None

    def of_quantized(self, holder: Path) -> list[Any]:
        """The references to the quantised weights alone. One rank can call it."""
        found = []
        for source in self._sources:
            tensors = {
                key: (source.origins[key], spec)
                for key, spec in self._quantized.items()
                if key in source.origins
            }
            if tensors and source.digests:
                found.append(references.described(source.path, source.digests, tensors, holder))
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

        is_intact = bool(keys) and self._is_intact(source)
        if not (source.digests and (keys := [key for key in keys if is_intact or key in self._quantized])):
            return []
        tensors = {key: (source.origins[key], specs.pop(key)) for key in keys}
        return [references.described(source.path, source.digests, tensors, holder)]

    def keep_source(self, path: Path) -> None:
        """Before an export replaces `path`: copy it, if a checkpoint needs it. All ranks call it together."""
        for source in self._sources:
            if source.digests and source.path == path.absolute():
                source.path = references.kept_copy(source.path, source.digests)
                self._world.on_first_rank(partial(_copy, path, source.path))
                self._world.say(
                    f"checkpoints need the frozen weights that {path} held, so those are now in {source.path.name}"
                )

    def _stored_once(self, state: ModelState, store: Path) -> _Source:
        """Write the weights under their digest, so that they never replace what an earlier checkpoint needs."""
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


def _copy(source: Path, target: Path) -> None:
    with writing(target):
        if not target.exists():
            (shutil.copytree if source.is_dir() else shutil.copy2)(
                source, copy := target.with_name(f"{target.name}.partial")
            )
            copy.rename(target)


def _only(state: ModelState, keys: Collection[str]) -> ModelState:
    keys = set(keys)
    shapes = {key: shape for key, shape in state.shapes.items() if state.aliases.get(key, key) in keys}
    return replace(
        state, shapes=shapes, parts={key: part for key, part in state.parts.items() if key in keys}
    )
