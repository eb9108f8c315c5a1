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


def freeze_batch_norm(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, torch_private.BatchNorm) and not isinstance(module, nn.SyncBatchNorm):
            module.eval()


def record(trainer: Trainer, folder: Path, steps: int) -> dict[str, Any]:
    """Write each step's gradients and weights, and the weights before the first. Returns each step's metrics."""
    model, shards, everyone, reports = trainer.model, trainer.optimizers.shards, trainer.world.everyone, []
    export.export_live(model.state(), everyone, folder / "weights-0.safetensors", {})
    for batch in trainer.batches(lambda: trainer.state.steps >= steps):
        report = trainer.step.train_step(batch, trainer.settings.seed)()
        export.export_live(
            shards.gradient_state(), everyone, folder / f"gradients-{report.step}.safetensors", {}
        )
        export.export_live(model.state(), everyone, folder / f"weights-{report.step}.safetensors", {})
        reports.append({"loss": report.loss, "grad_norm": report.grad_norm, "skipped": report.skipped})
    order = [key for key in model.spec.shapes if key not in model.spec.aliases]
    return dict(json.loads(json.dumps({"steps": reports, "order": order})))


@dataclass(frozen=True)
class Difference:
    step: int
    what: str
    """"loss", "gradient norm", "gradient" or "weight"."""
    tensor: str | None
    relative: float


def compare(
    ours: Path, theirs: Path, our_record: dict[str, Any], their_record: dict[str, Any]
) -> list[Difference]:
    """Return the differences between two records, in the order of computation, so that causes come before effects."""
    order, noisy = their_record["order"], dict[str, Tensor]()
    differences = _of_tensors(0, "weight", ours, theirs, order, noisy)
    for step, (mine, other) in enumerate(zip(our_record["steps"], their_record["steps"], strict=True), 1):
        differences.append(Difference(step, "loss", None, _relative(mine["loss"], other["loss"])))
        if not (mine["skipped"] and other["skipped"]):
            differences += _of_tensors(step, "gradient", ours, theirs, order, noisy)
            differences.append(
                Difference(step, "gradient norm", None, _relative(mine["grad_norm"], other["grad_norm"]))
            )
        differences += _of_tensors(step, "weight", ours, theirs, order, noisy)
    return differences


def _relative(ours: float, theirs: float) -> float:
    difference = 0.0 if ours == theirs else abs(ours - theirs) / max(abs(theirs), 1e-30)
    return math.inf if math.isnan(difference) else difference


def _of_tensors(
    step: int, what: str, ours: Path, theirs: Path, order: list[str], noisy: dict[str, Tensor]
) -> list[Difference]:
    """Compare one step's weights or gradients, each relative to its own RMS, with a floor for tiny tensors."""
    mine, other = (TensorFiles([folder / f"{what}s-{step}.safetensors"]) for folder in (ours, theirs))
    keys = [key for key in order if key in other.specs and 0 not in other.specs[key][1]]
    sizes = sorted(_size(_numbers(read_whole(other, key))) for key in keys)
    typical = sizes[len(sizes) * 3 // 4] if sizes else 0.0
    differences = []
    for key in keys:
        expected, found = _numbers(read_whole(other, key)), _numbers(read_whole(mine, key))
        error = torch.where(found == expected, 0, found - expected)
        if what == "gradient":
            faint = (expected.abs() < _NOISE * typical) & (error != 0)
            noisy[key] = faint | noisy.get(key, faint)
        elif key in noisy:
            error = error.masked_fill(noisy[key], 0)
        scale = max(_size(expected), 0.01 * typical, 1e-30)
        differences.append(
            Difference(step, what, key, _size(error) / scale if error.isfinite().all() else math.inf)
        )
    return differences


def _numbers(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def _size(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).square().mean().sqrt())
