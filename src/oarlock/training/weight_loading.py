"""Fill a parallelized model from stored weights, and from its base where those hold only an adapter or a part."""

import dataclasses
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from oarlock.checkpoint import adapters, preprocessing, weights
from oarlock.checkpoint.converted import ConvertedTensors
from oarlock.checkpoint.hugging_face import Assets
from oarlock.checkpoint.rearrangement import Expression
from oarlock.checkpoint.references import Reference
from oarlock.checkpoint.tensor_files import Spec, read_whole
from oarlock.checkpoint.weights import Weights
from oarlock.comm.world import World
from oarlock.config.training import Values
from oarlock.errors import BadInput, listing
from oarlock.parallel.spec import is_within, tensors_of
from oarlock.shards import ModelState
from oarlock.task import Task
from oarlock.training.class_names import ClassNames, difference
from oarlock.transformers_private import LoadRules

_NAME_A_BASE = "load it in model(), or name its folder as init_from in the task's defaults()"


def first_preprocessing(task: Task, explicit: Values, world: World) -> preprocessing.State | None:
    """The state that comes with all the weights of `--init-from`: they mean nothing under a newly fitted one."""
    path, is_partial = explicit.get("init_from"), explicit.get("init_partial")
    takes_it = type(task).load_preprocessing_state is not Task.load_preprocessing_state
    # A task with `_class_names` has its data's classes compared with the stored ones instead.
    if not (path and takes_it) or is_partial or hasattr(type(task), "_class_names"):
        return None
    located = world.on_first_rank(lambda: str(weights.locate(path, lambda _: None)))
    return weights.open_weights(Path(located)).preprocessing_state


class WeightLoader:
    def __init__(
        self, model: nn.Module, assets: Assets | None, world: World, base: Callable[[], Path | None]
    ) -> None:
        """`model` is still the plain one. `base` gives the weights that the task itself starts from."""
        self._assets, self._world, self._base = assets, world, base
        self._on_meta = {key for key, tensor in tensors_of(model).items() if tensor.is_meta}
        self._trainable = {key for key, weight in model.named_parameters() if weight.requires_grad}
        self._frozen = [key for key, weight in model.named_parameters() if not weight.requires_grad]
        self._quantized: dict[str, Any] = {
            f"{name}.weight": module
            for name, module in model.named_modules()
            if hasattr(type(module), "quantize_weight")
        }
        self._on_meta |= self._quantized.keys()
        self._frozen += self._quantized
        self.read: dict[Path, dict[str, Expression]] = {}
        """For the last load: each file or folder, with how it gave the frozen keys."""
        self._is_adapted = adapters.is_adapted(model)
        pretrained = _pretrained_part(model)
        self._rules = None if pretrained is None else LoadRules(pretrained)

    @property
    def quantized(self) -> dict[str, Spec]:
        """The weights that modules take whole, to keep in a form of their own. The state dict lacks them."""
        return {key: (torch.float32, tuple(each.weight_shape)) for key, each in self._quantized.items()}

    @property
    def has_empty_frozen(self) -> bool:
        return not self._on_meta.isdisjoint(self._frozen)

    def open(self, path: Path) -> Weights:
        """All ranks call it together."""
        world = self._world
        return weights.open_weights(Path(world.on_first_rank(lambda: str(weights.locate(path, world.say)))))

    def load(
        self,
        state: ModelState,
        stored: Weights,
        classes: ClassNames,
        partial: bool,
        advice: str,
        elsewhere: Path | None,
    ) -> list[str]:
        """Check everything, and only then load. Returns the keys that no file filled, which `partial` allows.

        `elsewhere` may be a copy of the frozen weights that `stored` refers to.
        """
        state = dataclasses.replace(
            state, shapes=state.shapes | {key: tuple(shape) for key, (_, shape) in self.quantized.items()}
        )
        for reference in stored.references:
            self._find(reference, elsewhere)
        if not partial:
            classes.check_against(stored.classes, stored.path, "train", advice.replace("; ", ", or ", 1))
        match = weights.match(state, stored := self._in_models_keys(stored))
        expected = self._expected_of(stored, state)
        match.check(expected, partial, advice)
        names = classes.of("train")
        head = classes.head(len(names)) if names and stored.classes not in (None, names) else []
        sources = {key: source for key, source in match.fitting.items() if key not in head}
        unfilled = [key for key in state.shapes if key not in state.aliases and key not in sources]
        base, from_base = self._from_base(state, stored, unfilled, expected)
        unfilled = [key for key in unfilled if key not in from_base]
        # Unless the load is partial, a meta tensor has no initial values at all.
        frozen = set(self._frozen)
        empty = [key for key in unfilled if key in self._on_meta and (key in frozen or not partial)]
        if empty := [key for key in empty if ".lora_" not in key]:
            raise BadInput(
                f"no file fills {listing(empty)}: {stored.path} does not, and model() leaves them on the meta "
                f"device, where frozen weights would stay random; give the model a base: {_NAME_A_BASE}"
            )
        self.read = {}
        if base:
            self._read(state, base, from_base)
        self._read(state, stored, sources)
        if head and names and stored.classes:
            matched = _read_rows(state, match, head, stored.classes, names)
            self._world.say(
                f"{stored.path} has other classes: {difference(stored.classes, names)}; {listing(head)} "
                f"take the rows of {matched} of the {len(names)} classes from it, by name"
            )
        if stored.pretrained and match.unknown:
            self._world.say(
                f"{stored.path} also holds {listing(match.unknown, 8)}, which the model does not have"
            )
        kept = [key for key in unfilled if key in expected and key not in head]
        if never_trained := [key for key in kept if key in frozen]:
            self._world.say(
                f"warning: no file fills {listing(never_trained)}, which are frozen as model() made them"
            )
        return kept

    def _find(self, reference: Reference, elsewhere: Path | None) -> None:
        places = [each for each in (elsewhere, self._base()) if each]
        flag = "--set model=FOLDER, if it was the task's model, or else with --init-from on a resume"
        reference.path = Path(self._world.on_first_rank(lambda: str(reference.find(places, flag))))

    def _read(self, state: ModelState, stored: Weights, sources: Mapping[str, str]) -> None:
        weights.read(state, stored, sources)
        for key in self._quantized.keys() & sources.keys():
            self._quantized[key].quantize_weight(read_whole(stored.tensors, sources[key]))
        for key in filter(sources.__contains__, self._frozen):
            path, origin = stored.path, cast(Expression | None, sources[key])
            if reference := next((each for each in stored.references if sources[key] in each.origins), None):
                path, origin = reference.path or reference.find(), reference.origins[sources[key]]
            elif isinstance(stored.tensors, ConvertedTensors):
                origin = stored.tensors.origin(sources[key])
            elif path.is_dir() and not stored.pretrained:
                continue  # a checkpoint's own
            if origin is not None:
                self.read.setdefault(path, {})[key] = origin

    def check_without_file(self) -> None:
        """For a run that starts from no file."""
        if not (empty := [key for key in self._frozen if key in self._on_meta]):
            return
        fault = f"{listing(empty)} are frozen and on the meta device, and no file fills them"
        if self._is_adapted:
            raise BadInput(
                f"{fault}; name the base with --init-from, or build it on the CPU for a random one"
            )
        self._world.say_once(f"warning: {fault}; if they are meant to be pretrained, add --init-from")

    def _in_models_keys(self, stored: Weights) -> Weights:
        if stored.is_adapter and self._assets and self._assets.is_adapter:
            adapters.check_settings(stored.path, json.loads(self._assets.files[adapters.CONFIG]))
            keys = self._assets.keys or {}
            aliases = {str(keys[key]): key for key in stored.tensors.specs if key in keys}
            return dataclasses.replace(stored, aliases=aliases)
        if stored.pretrained and self._rules and not stored.is_adapter:
            return dataclasses.replace(stored, tensors=ConvertedTensors(stored.tensors, self._rules))
        return stored

    def _expected_of(self, stored: Weights, state: ModelState) -> set[str]:
        """An adapter's folder holds no base, and a base's folder no adapters."""
        if stored.is_adapter:
            return self._trainable
        return {key for key in state.shapes if not (stored.pretrained and ".lora_" in key)}

    def _from_base(
        self, state: ModelState, stored: Weights, unfilled: list[str], expected: set[str]
    ) -> tuple[Weights | None, dict[str, str]]:
        """The task's own starting weights, and the keys to take from them, each with its source."""
        wanted = [
            key
            for key in unfilled
            if ".lora_" not in key and (key in self._on_meta or (stored.is_adapter and key not in expected))
        ]
        if not wanted or (path := self._base()) is None:
            return None, {}
        base = self._in_models_keys(self.open(path))
        fitting = weights.match(state, base).fitting
        return base, {key: fitting[key] for key in wanted if key in fitting}


def _pretrained_part(model: nn.Module) -> Any:
    """The transformers model that `model` is or wraps, if there is exactly one."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    found = {name: module for name, module in model.named_modules() if isinstance(module, kind)}
    first = next(iter(found), "")
    return found.get(first) if all(is_within(name, first) for name in found) else None


def _read_rows(
    state: ModelState, match: weights.Match, head: list[str], stored: list[str], ours: list[str]
) -> int:
    """Fill the head's row of each class that the stored head has too. Returns how many classes those are."""
    tensors, row_of = match.weights.tensors, {name: row for row, name in enumerate(stored)}
    keys = [
        key
        for key in head
        if key in match.sources
        and state.shapes[key][0] == len(ours)
        and tuple(tensors.specs[match.sources[key]][1]) == (len(stored), *state.shapes[key][1:])
    ]
    for key in state.parts.keys() & keys:
        part, whole = state.parts[key], read_whole(tensors, match.sources[key])
        for in_full, in_local in part.region.boxes():
            for row, name in zip(part.tensor.detach()[in_local], ours[in_full[0]], strict=True):
                if name in row_of:
                    row.copy_(whole[row_of[name]][in_full[1:]])
    return len(row_of.keys() & ours) if keys else 0
