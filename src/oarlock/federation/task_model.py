"""Move a `Task`'s live model to and from a federation's files of full, named tensors, in any layout.

Silos and the coordinator's own copy of the model both use these. Every rank makes each call.
"""

from collections.abc import Container, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from oarlock.checkpoint import export
from oarlock.checkpoint.tensor_files import DTYPES, TensorFiles
from oarlock.federation import flat_files
from oarlock.federation.protocol import Metrics, ModelSchema, TensorSpec
from oarlock.parallel.spec import tensors_of
from oarlock.shards import ModelState, Part
from oarlock.training.evaluator import Evaluator


def schema_of(evaluator: Evaluator) -> ModelSchema:
    """Describe the model. Tensors are sent in the master weights' dtype, or in half precision if `model()` made
    them so.
    """
    plain, layouts = (
        evaluator.model.spec,
        export.Gatherer(evaluator.model.state(), evaluator.world.everyone).specs,
    )
    layouts = {
        key: (evaluator.half_tensors.get(key, dtype), shape)
        for key, (dtype, shape) in layouts.items()
        if key not in plain.aliases
    }
    roles: dict[str, Any] = dict.fromkeys(layouts, "buffer") | dict.fromkeys(plain.frozen, "frozen")
    roles |= dict.fromkeys(plain.trainable, "parameter")
    return ModelSchema(forms=flat_files.specs_of(layouts), roles=roles, aliases=plain.aliases)


def _unsharded(evaluator: Evaluator) -> dict[str, torch.Tensor] | None:
    """A one-process model's live tensors, or None. With thousands, `state()` spends long on their regions."""
    if evaluator.world.size > 1 or evaluator.model.fsdp or evaluator.model.tensor:
        return None
    evaluator.model.reshard()
    return tensors_of(evaluator.model.module)


def write_tensors(
    evaluator: Evaluator,
    specs: Mapping[str, TensorSpec],
    path: Path,
    more: Mapping[str, Part] | None = None,
    sync: bool = True,
    replaced: Container[str] = (),
) -> None:
    """Gather the tensors named in `specs`, from the model or from `more`, and write them unsharded to `path`.

    Without `sync`, the file need not survive a loss of power. Of the names that are `replaced`, `more` has all
    shards over the ranks, though perhaps none on this one.
    """
    if (whole := _unsharded(evaluator)) is not None:
        whole |= {key: part.tensor for key, part in (more or {}).items()}
        if all(key in whole and list(whole[key].shape) == spec.shape for key, spec in specs.items()):
            flat_files.write_whole(path, specs, whole, sync)
            return
    held = {key: part for key, part in evaluator.model.state().parts.items() if key not in replaced}
    held |= more or {}
    parts = {
        key: replace(part, tensor=part.tensor.detach().to(DTYPES[specs[key].dtype]))
        for key, part in held.items()
        if key in specs
    }
    shapes = {key: tuple(spec.shape) for key, spec in specs.items()}
    export.export_live(ModelState(shapes, {}, parts), evaluator.world.everyone, path, {})


def load_tensors(evaluator: Evaluator, path: str) -> TensorFiles:
    """Copy this rank's shard of each tensor in the file into the model, and return the open file."""
    tensors = TensorFiles([Path(path)])
    if not tensors.specs:
        return tensors
    file, whole = flat_files.FlatFile(Path(path)), _unsharded(evaluator) or {}
    small = {
        key: spec
        for key, spec in file.specs.items()
        if key in whole and whole[key].numel() < flat_files.BLOCK and list(whole[key].shape) == spec.shape
    }
    with torch.no_grad():
        for bucket in flat_files.buckets(small):
            for key, values in flat_files.split(bucket, file.read_bucket(bucket)).items():
                whole[key].copy_(values.view_as(whole[key]))
    if rest := tensors.specs.keys() - small.keys():
        for key, part in evaluator.model.state().parts.items():
            if key in rest:
                tensors.read_into(key, part.region, part.tensor)
    return tensors


def scored(evaluator: Evaluator) -> Metrics | None:
    """Evaluate on the validation data. None without such data."""
    if (report := evaluator.evaluate()) is None:
        return None
    tallies = report.tallies
    if evaluator.task.reports_perplexity and "perplexity" not in report.counts:
        tokens = report.counts.get("loss", 0)
        if evaluator.with_tallies and 0 <= report.loss * tokens < 1e18:
            tallies["perplexity"] = {
                "kind": "perplexity",
                "counts": {"loss": report.loss * tokens, "tokens": tokens},
            }
        else:
            del report.metrics["perplexity"]  # the silos' mean would not be the pooled loss's
    means = {"loss": report.loss, **report.metrics}
    return Metrics(samples=report.samples, means=means, counts=report.counts, tallies=tallies)
