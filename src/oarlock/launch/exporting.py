"""Open what a run has trained, with none of its task's code, for `oarlock export` and `oarlock generate`."""

import dataclasses
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from oarlock.checkpoint import adapters, export, folder, hugging_face, merging, model_card, weights
from oarlock.checkpoint.hugging_face import NO_PREPROCESSOR, Assets
from oarlock.checkpoint.tensor_files import Tensors
from oarlock.checkpoint.weights import Weights
from oarlock.errors import BadInput
from oarlock.launch import remembered
from oarlock.training.reports import logged_lines

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Say = Callable[[str], None]


@dataclass(frozen=True)
class Trained:
    weights: Weights
    assets: Assets | None
    training: dict[str, Any]
    """A checkpoint's. Empty for a federation."""
    run: Path
    step: int | None

    @classmethod
    def open(cls, path: Path, best: bool, base: Path | None, say: Say) -> "Trained":
        """`path` is a checkpoint, or the folder of a run or a federation. `base` is a copy of its frozen weights."""
        if path.is_file():
            raise BadInput(f"{path} is a file; name its run's folder, with --best for the best weights")
        if (path / "model.safetensors").is_file() and remembered.is_federation(path):
            trained = cls(
                weights.open_weights(path / "model.safetensors"), _assets_in(path / "model"), {}, path, None
            )
        else:
            found = folder.find(path, say)
            run, step = found.path.parent.parent, found.training["progress"]["steps"]
            trained = cls(Weights.of(found), found.assets(), found.training, run, step)
        if best:
            stored = weights.open_weights(file := best_file(path))
            trained = dataclasses.replace(trained, weights=stored, step=step_of(file))
            # A resume may have changed the recipe since, or the adapter's scale.
            with suppress(BadInput):
                then = folder.Checkpoint.open(folder.step_folder(path, trained.step or 0))
                trained = dataclasses.replace(trained, assets=then.assets(), training=then.training)
        if base and not trained.weights.references:
            raise BadInput(f"--base has no use, as {path} holds all its weights; leave it out")
        for reference in trained.weights.references:
            reference.places += [base] if base else []
        return trained

    def merged(self) -> tuple[Tensors, dict[str, str], Assets | None]:
        """The tensors, tied keys and files of a model that needs no peft."""
        if not (self.assets and self.assets.is_adapter):
            return self.weights.tensors, self.weights.aliases, self.assets
        tensors, assets = merging.merged(self.weights, self.assets)
        return tensors, {}, assets


def best_file(run: Path) -> Path:
    if not (file := run / "best.safetensors").is_file():
        raise BadInput(f"--best needs the folder of a run that has validated, and {run} has no {file.name}")
    return file


def step_of(best: Path) -> int | None:
    weights.open_weights(best)  # says what is wrong with a damaged file
    with safe_open(best, "pt") as content:
        step = (content.metadata() or {}).get("step", "")
    return int(step) if step.isdecimal() else None


def scores_at(run: Path, step: int | None) -> dict[str, Any]:
    """The validation of that step, if the run has logged one."""
    with suppress(OSError):
        for line in reversed(logged_lines(run)):
            if line["split"] == "val" and line["step"] == step:
                return line
    return {}


def _assets_in(path: Path) -> Assets | None:
    """Those of a federation's exported folder."""
    if not (path.is_dir() and (stored := hugging_face.weight_files(path))):
        return None
    files = {
        str(each.relative_to(path)): each.read_bytes()
        for each in path.rglob("*")
        if each.is_file() and each not in stored
    }
    return Assets(files, stored[0].name, None)


def export_trained(
    path: Path, output: Path | None, say: Say, best: bool, merge: bool, dtype: str | None, base: Path | None
) -> Path:
    """Write the weights to `output`, by default step-N in the current folder, and return that path."""
    trained = Trained.open(path, best, base, say)
    tensors, aliases, assets = trained.weights.tensors, trained.weights.aliases, trained.assets
    if merge and not (assets and assets.is_adapter):
        raise BadInput(f"--merge has no use, as {path} has no peft adapter; leave it out")
    suffix = "" if assets else ".safetensors"
    output = output or Path(f"step-{trained.step}{suffix}" if trained.training else f"final{suffix}")
    if output.is_file() or (not suffix and output.is_dir() and any(output.iterdir())):
        raise BadInput(f"{output} exists; remove it, or name another with --output")
    origin = (
        json.loads(assets.files.get(adapters.CONFIG, "{}")).get("base_model_name_or_path") if assets else None
    )
    if merge:
        tensors, aliases, assets = trained.merged()
    elif assets and not trained.training and output.suffix != ".safetensors":
        # A federation has written that folder already, under the right keys.
        tensors, aliases = weights.open_weights(path / "model").tensors, {}
    if dtype:
        tensors = export.Cast(tensors, DTYPES[dtype])
    if assets:
        files = {
            "README.md": model_card.card(
                trained.training, scores_at(trained.run, trained.step), origin, assets.is_adapter
            )
        }
        files |= assets.files
        if "config.json" in files and (dtype or merge):
            files["config.json"] = _with_dtype(files["config.json"], tensors)
        assets = dataclasses.replace(assets, files=files)
    metadata = weights.metadata_for(trained.weights.classes, trained.weights.preprocessing_state)
    export.export_stored(tensors, aliases, assets, output, metadata, in_shards=True)
    if output.is_dir() and assets and not assets.has_preprocessor:
        say(f"{output}: {NO_PREPROCESSOR}")
    return output


def _with_dtype(config: bytes, tensors: Tensors) -> bytes:
    """Put the tensors' dtype into a config, since `from_pretrained` loads in the one named there."""
    dtype = next(dtype for dtype, _ in tensors.specs.values() if dtype.is_floating_point)
    name, content = str(dtype).removeprefix("torch."), json.loads(config)
    for part in (content, *(each for each in content.values() if isinstance(each, dict) and "dtype" in each)):
        part["dtype"] = name
    return json.dumps(content, indent=2).encode()
