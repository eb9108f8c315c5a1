"""For `oarlock verify`: record a few steps of a run, and compare two such records."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional

from oarlock import torch_private
from oarlock.checkpoint import export
from oarlock.checkpoint.tensor_files import TensorFiles, read_whole
from oarlock.shards import ModelState
from oarlock.training.optim import muon
from oarlock.training.trainer import Trainer

TOLERANCES = {"fp64": 1e-6, "fp32": 2e-3, "bf16": 0.1, "fp16": 0.03}
# A gradient this far below the model's typical one is rounding noise, which Adam blows up to a full step.
_NOISE = 1e-3


@contextmanager
def without_dropout() -> Iterator[None]:
    """Disable dropout by patching `torch.nn.functional`, which also covers models that call it directly."""
    attention = functional.scaled_dot_product_attention

    def attend(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: Any = 0, *args: Any, **kwargs: Any
    ) -> Any:
        return attention(query, key, value, attn_mask, 0.0, *args, **kwargs)

    unchanged: dict[str, Any] = dict.fromkeys(
        ("dropout", "dropout1d", "dropout2d", "dropout3d"), lambda input, *_, **__: input
    )
    with patch.multiple(functional, scaled_dot_product_attention=attend, **unchanged):
        yield


def freeze_batch_norm(model: nn.Module, synchronised_too: bool = False) -> None:
    for module in model.modules():
        if isinstance(module, torch_private.BatchNorm) and (
            synchronised_too or not isinstance(module, nn.SyncBatchNorm)
        ):
            module.eval()


def record(trainer: Trainer, folder: Path, steps: int) -> dict[str, Any]:
    """Write each step's gradients and weights, and the weights before the first. Returns what else it has seen.

    One batch is validated after the first step, so that the others show what validation has left behind.
    """
    model, shards, everyone = trainer.model, trainer.optimizers.shards, trainer.world.everyone
    reports: list[dict[str, Any]] = []
    validation = None
    has_muon = muon.stop_rounding(trainer.optimizers.optimizers)

    def write(state: ModelState, name: str) -> None:
        export.export_live(state, everyone, folder / f"{name}-{len(reports)}.safetensors", {})

    write(model.state(), "weights")
    for batch in trainer.batches(lambda: trainer.state.steps >= steps):
        report = trainer.step.train_step(batch, trainer.settings.seed)()
        reports.append({"loss": report.loss, "grad_norm": report.grad_norm, "skipped": report.skipped})
        write(shards.gradient_state(), "gradients")
        if report.step == 1:
            validation = trainer.evaluate(most_batches=1)
        if report.step == steps:
            trainer.settle()
        model.share_shapes()
        write(model.state(), "weights")
    if trainer.average.decay:
        trainer.average.put_in_model()
        write(model.state(), "averages")
        trainer.average.take_out()
    kinds = {key: "buffer" for key in model.spec.shapes if key not in model.spec.aliases}
    kinds |= dict.fromkeys(model.spec.trainable, "weight") | dict.fromkeys(model.spec.frozen, "frozen weight")
    findings = {
        "has_batch_norm": any(isinstance(each, torch_private.BatchNorm) for each in model.module.modules()),
        "has_collective": trainer.executor.saw_collective,
        "is_in_order": bool(model.written_weights or model.buffers.in_place.ordered)
        or trainer.module_state.has_changed,
    }
    findings = {name: any(everyone.announce(found)()) for name, found in findings.items()}
    seen = {
        "steps": reports,
        "validation": validation and validation.loss,
        "kinds": kinds,
        "has_muon": has_muon,
        "has_average": bool(trainer.average.decay),
    }
    return dict(json.loads(json.dumps(seen | findings)))


@dataclass(frozen=True)
class Difference:
    step: int
    what: str
    """"loss", "validation loss", "gradient norm", "gradient", "weight", "frozen weight", "average" or "buffer"."""
    tensor: str | None
    relative: float


def compare(
    ours: Path, theirs: Path, our_record: dict[str, Any], their_record: dict[str, Any]
) -> list[Difference]:
    """Return the differences between two records, in the order of computation, so that causes come before effects."""
    order, noisy = their_record["kinds"], dict[str, Tensor]()
    differences = _of_tensors(0, "weight", ours, theirs, order, noisy)
    for step, (mine, other) in enumerate(zip(our_record["steps"], their_record["steps"], strict=True), 1):
        differences.append(Difference(step, "loss", None, _relative(mine["loss"], other["loss"])))
        if not (mine["skipped"] and other["skipped"]):
            differences += _of_tensors(step, "gradient", ours, theirs, order, noisy)
            differences.append(
                Difference(step, "gradient norm", None, _relative(mine["grad_norm"], other["grad_norm"]))
            )
        differences += _of_tensors(step, "weight", ours, theirs, order, noisy)
        if step == 1 and (loss := their_record["validation"]) is not None:
            differences.append(
                Difference(step, "validation loss", None, _relative(our_record["validation"], loss))
            )
    if their_record["has_average"]:
        differences += _of_tensors(len(their_record["steps"]), "average", ours, theirs, order, noisy)
    return differences


def _relative(ours: float, theirs: float) -> float:
    is_same = ours == theirs or (math.isnan(ours) and math.isnan(theirs))
    difference = 0.0 if is_same else abs(ours - theirs) / max(abs(theirs), 1e-30)
    return math.inf if math.isnan(difference) else difference


def _of_tensors(
    step: int, what: str, ours: Path, theirs: Path, order: dict[str, str], noisy: dict[str, Tensor]
) -> list[Difference]:
    """Compare one step's weights or gradients, each relative to its own RMS, with a floor for tiny tensors."""
    mine, other = (TensorFiles([folder / f"{what}s-{step}.safetensors"]) for folder in (ours, theirs))
    keys = [key for key in order if key in other.specs and 0 not in other.specs[key][1]]
    sizes = sorted(_size(_numbers(read_whole(other, key))) for key in keys)
    typical = sizes[len(sizes) * 3 // 4] if sizes else 0.0
    differences = []
    for key in keys:
        expected, found = _numbers(read_whole(other, key)), _numbers(read_whole(mine, key))
        kind = order[key] if what == "weight" else what
        if found.shape != expected.shape:
            differences.append(Difference(step, kind, key, math.inf))
            continue
        error = torch.where(found == expected, 0, found - expected)
        if what == "gradient":
            faint = (expected.abs() < _NOISE * typical) & (error != 0)
            noisy[key] = faint | noisy.get(key, faint)
        elif key in noisy:
            error = error.masked_fill(noisy[key], 0)
        scale = max(_size(expected), 0.01 * typical, 1e-30)
        differences.append(
            Difference(step, kind, key, _size(error) / scale if error.isfinite().all() else math.inf)
        )
    return differences


def _numbers(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def _size(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).square().mean().sqrt())
