"""The reference of `oarlock verify`: a plain PyTorch loop over whole batches.

It takes the task, its batches, and the optimizers that the settings ask for. It uses nothing of the step, the executors
or the layouts, so that it cannot share their mistakes.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from oarlock.task import Mean, Task
from oarlock.training import task_hooks


def train(
    task: Task,
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    schedulers: Sequence[LRScheduler],
    clip_norm: float | None,
    ema: float,
    steps_per_epoch: int | None,
    batches: Sequence[Any],
    validation: Any,
    folder: Path,
) -> dict[str, Any]:
    """Write the files, and return the record, that `verification.record` does. It validates after the first step."""
    held = [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]
    names = {each: name for name, each in model.named_parameters()}
    steps, validation_loss = [], None
    averaged = {name: each for name, each in model.named_parameters() if ema and each.requires_grad}
    averages: dict[str, Tensor] = {}
    _write(model.state_dict(), folder / "weights-0.safetensors")
    for step, batch in enumerate(batches, 1):
        epoch, place = divmod(step - 1, steps_per_epoch or len(batches))
        if place == 0:
            task_hooks.of(task, "begin_epoch")(model, epoch)
        _switch(optimizers, "train")
        model.zero_grad()
        loss = _loss(task, model, batch)
        if loss.requires_grad:
            loss.backward()
        gradients = {names[each]: each.grad for each in held if each.grad is not None}
        norm = math.hypot(*(float(each.to_dense().norm()) for each in gradients.values()))
        if is_finite := bool(gradients) and math.isfinite(norm + loss.item()):
            for gradient in gradients.values():
                gradient.mul_(min(1.0, clip_norm / (norm + 1e-6)) if clip_norm else 1.0)
            _update(optimizers, schedulers)
            for name, each in averaged.items():
                averages[name] = ema * averages.get(name, each.detach()) + (1 - ema) * each.detach()
        _write(gradients, folder / f"gradients-{step}.safetensors")
        steps.append({"loss": loss.item(), "grad_norm": norm, "skipped": None if is_finite else "not finite"})
        if step == 1 and validation is not None:
            _switch(optimizers, "eval")
            validation_loss = _validate(task, model, validation)
        if step == len(batches):
            _switch(optimizers, "eval")
        _write(model.state_dict(), folder / f"weights-{step}.safetensors")
    if ema:
        _write(averages, folder / f"averages-{len(batches)}.safetensors")
    return {"has_average": bool(ema), "steps": steps, "validation": validation_loss}


def _loss(task: Task, model: nn.Module, batch: Any) -> Tensor:
    loss = task.loss(task.forward(model, batch), batch)
    return torch.as_tensor(loss.total) / loss.count if isinstance(loss, Mean) else torch.as_tensor(loss)


def _update(optimizers: Sequence[Optimizer], schedulers: Sequence[LRScheduler]) -> None:
    for optimizer in optimizers:
        for group in (group for group in optimizer.param_groups if group.get("fused")):
            # Fused kernels take neither sparse gradients nor parameters that sit some steps out.
            for each in (each for each in group["params"] if each.grad is not None):
                each.grad = each.grad.to_dense()
            group["fused"] = False
        optimizer.step()
    for scheduler in schedulers:
        scheduler.step()


def _switch(optimizers: Sequence[Optimizer], mode: str) -> None:
    for optimizer in optimizers:
        if hasattr(optimizer, "train") and hasattr(optimizer, "eval"):
            getattr(optimizer, mode)()


@torch.no_grad()
def _validate(task: Task, model: nn.Module, batch: Any) -> float:
    """Validation data must not reach the model, so what it does to the state dict's buffers is undone."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    saved = model.state_dict().keys()
    buffers = {name: each.clone() for name, each in model.named_buffers() if name in saved}
    loss = float(_loss(task, model, batch))
    for name, before in buffers.items():
        model.get_buffer(name).data = before
    for module, was_training in modes.items():
        if module.training != was_training:
            module.train(was_training)
    return loss


def _write(tensors: Mapping[str, Any], path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    dense = {key: each.detach().to_dense() for key, each in tensors.items() if isinstance(each, Tensor)}
    save_file({key: each.to("cpu", copy=True).contiguous() for key, each in dense.items()}, path)
