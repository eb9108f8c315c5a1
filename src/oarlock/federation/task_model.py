"""Task."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from oarlock.checkpoint import export
from oarlock.checkpoint.tensor_files import DTYPES, TensorFiles
from oarlock.federation import flat_files
from oarlock.federation.protocol import Metrics, ModelSchema, TensorSpec
from oarlock.shards import ModelState, Part
from oarlock.training import evaluate
from oarlock.training.trainer import Job


def schema_of(job: Job) -> ModelSchema:
    """Tensors travel in the dtype of the master weights, or in half precision if `model()` made them so."""
    plain, layouts = job.laid_out.plain, export.Gatherer(job.laid_out.state(), job.world.everyone).specs
    layouts = {
        key: (job.half_tensors.get(key, dtype), shape)
        for key, (dtype, shape) in layouts.items()
        if key not in plain.aliases
    }
    roles: dict[str, Any] = dict.fromkeys(layouts, "buffer") | dict.fromkeys(plain.frozen, "frozen")
    roles |= dict.fromkeys(plain.trainable, "parameter")
    return ModelSchema(forms=flat_files.specs_of(layouts), roles=roles, aliases=plain.aliases)


def write_tensors(
    job: Job, specs: Mapping[str, TensorSpec], path: Path, more: Mapping[str, Part] | None = None
) -> None:
    held = job.laid_out.state().parts | dict(more or {})
    parts = {
        key: replace(part, tensor=part.tensor.detach().to(DTYPES[specs[key].dtype]))
        for key, part in held.items()
        if key in specs
    }
    shapes = {key: tuple(spec.shape) for key, spec in specs.items()}
    export.export_live(ModelState(shapes, {}, parts), job.world.everyone, path, {})


def load_tensors(job: Job, path: str) -> TensorFiles:
    tensors = TensorFiles([Path(path)])
    for key, part in job.laid_out.state().parts.items():
        if key in tensors.specs:
            tensors.read_into(key, part.region, part.tensor)
    return tensors


def scored(job: Job) -> dict[str, Any] | None:
    if (report := evaluate.evaluate(job)) is None:
        return None
    return Metrics(
        samples=report.samples, means={"loss": report.loss, **report.metrics}, counts=report.counts
    ).model_dump()
