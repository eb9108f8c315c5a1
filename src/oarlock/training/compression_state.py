"""A compressor's state in a checkpoint, under the plain model's names, so that any layout can take it over."""

import itertools

import torch

from oarlock.checkpoint.folder import Checkpoint
from oarlock.comm.compression.compressor import Compressor
from oarlock.shards import Part, Region
from oarlock.training.trainer import Job

KIND = "compression"


def _debtors(job: Job, compressor: Compressor, name: str) -> tuple[int, int]:
    """This rank's place among those that have a residual of the same values, and their number."""
    (stage, stages), group = job.laid_out.place_among_holders(name), compressor.group
    return stage * group.size + group.rank, stages * group.size


def _residual_key(compressor: Compressor, name: str, debtor: int) -> str:
    return f"{name}/{compressor.method.name}-residual-{debtor}"


def _basis_key(job: Job, name: str) -> str:
    spans = job.laid_out.compressed[name].spans
    region = "x".join("+".join(f"{start}:{stop}" for start, stop in each) for each in spans)
    return f"{name}/basis-{job.laid_out.place_among_holders(name)[0]}-{region}"


def parts_of(job: Job) -> dict[str, Part]:
    if (compressor := job.laid_out.compressor) is None:
        return {}
    parts = {}
    for name, residual in compressor.residuals.items():
        key = _residual_key(compressor, name, _debtors(job, compressor, name)[0])
        parts[key] = Part(residual, job.laid_out.compressed[name], True)
    for name, basis in compressor.bases.items():
        parts[_basis_key(job, name)] = Part(basis, Region.whole(basis.shape), compressor.group.rank == 0)
    return parts


def load(job: Job, checkpoint: Checkpoint | None) -> None:
    """Only the sum of the residuals matters, so another number of ranks can share them out."""
    if compressor := job.laid_out.compressor:
        compressor.start_afresh()
    if checkpoint is None:
        return
    before = checkpoint.training.get("compress")
    if before and before != job.settings.compress:
        job.world.say(
            f"the checkpoint was trained with --compress {before}, and this run is not; "
            "what it had left to send is dropped"
        )
    if compressor is None:
        return
    stored = checkpoint.tensors(KIND)
    for name, residual in compressor.residuals.items():
        region = job.laid_out.compressed[name]
        for debtor in itertools.count(*_debtors(job, compressor, name)):
            # Another layout may have factored only some shards of this parameter.
            if not stored.holds(key := _residual_key(compressor, name, debtor), region.shape):
                break
            stored.read_into(key, region, owed := torch.empty_like(residual))
            residual.add_(owed)
    for name, basis in compressor.bases.items():
        if stored.holds(key := _basis_key(job, name), basis.shape):
            stored.read_into(key, Region.whole(basis.shape), basis)
