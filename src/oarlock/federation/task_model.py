"""Task."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from oarlock.checkpoint import export
from oarlock.checkpoint.tensor_files import DTYPES, TensorFiles
from oarlock.federation import flat_files
from oarlock.federation.protocol import Figures, Form, Outline
from oarlock.shards import ModelState, Part
from oarlock.training import evaluate
from oarlock.training.trainer import Job


def outline_of(job: Job) -> Outline:
    """Tensors travel in the dtype of the master weights, or in half precision if `model()` made them so."""
    plain, specs = job.laid_out.plain, export.Gatherer(job.laid_out.state(), job.world.everyone).specs
    specs = {
        key: (job.half_tensors.get(key, dtype), shape)
        for key, (dtype, shape) in specs.items()
        if key not in plain.aliases
    }
    roles: dict[str, Any] = dict.fromkeys(specs, "buffer") | dict.fromkeys(plain.frozen, "frozen")
    roles |= dict.fromkeys(plain.trainable, "parameter")
    return Outline(forms=flat_files.forms_of(specs), roles=roles, aliases=plain.aliases)


def write_tensors(
    job: Job, forms: Mapping[str, Form], path: Path, more: Mapping[str, Part] | None = None
) -> None:
    held = job.laid_out.state().parts | dict(more or {})
    parts = {
        key: replace(part, tensor=part.tensor.detach().to(DTYPES[forms[key].dtype]))
        for key, part in held.items()
        if key in forms
    }
    shapes = {key: tuple(form.shape) for key, form in forms.items()}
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
    return Figures(
        samples=report.samples, means={"loss": report.loss, **report.metrics}, counts=report.counts
    ).model_dump()
