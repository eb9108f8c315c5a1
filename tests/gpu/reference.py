"""Train a task by Oarlock on any device, and by a plain PyTorch loop on the CPU in float64, and compare them."""

from dataclasses import dataclass

import pytest
import torch
from harness import final_weights, lines
from safetensors.torch import save_model
from torch import nn

import oarlock

SGD = {"lr": 0.1, "momentum": 0.9}
RECIPE = SGD | {"batch_size": 8, "micro_batch_size": 2, "precision": "fp64", "shuffle": False}
TOLERANCES = {"fp64": 1e-9, "fp32": 1e-3, "fp16": 1e-2, "bf16": 6e-2}
"""Of a tensor's error, as a share of how far the plain loop has moved that tensor; and of losses and norms."""


@dataclass(frozen=True)
class Expected:
    first: dict
    last: dict
    steps: list
    """Each step's loss and gradient norm."""


def first_model(task):
    torch.manual_seed(0)
    model = task.model()
    if any(parameter.is_meta for parameter in model.parameters()):
        for parameter in model.to_empty(device="cpu").parameters():
            nn.init.normal_(parameter, std=0.3)
    return model


def _widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def plain_loop(task, settings, model=None):
    """Whole batches in order. Of `settings` it reads only those that decide the result."""
    model = (model or first_model(task)).train()
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = _widened(tensor.data)
    first = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if settings.get("optimizer") == "adamw":
        optimizer = torch.optim.AdamW(
            model.parameters(), settings["lr"], weight_decay=settings["weight_decay"]
        )
    else:
        optimizer = torch.optim.SGD(model.parameters(), settings["lr"], settings["momentum"])
    loader = torch.utils.data.DataLoader(
        task.dataset("train"), settings["batch_size"], collate_fn=task.collate
    )
    steps = []
    for batch in list(loader) * settings.get("epochs", 1):
        batch = [_widened(each) for each in batch] if isinstance(batch, list) else batch
        loss = task.loss(task.forward(model, batch), batch)
        loss = loss.total / loss.count if isinstance(loss, oarlock.Mean) else loss
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), settings.get("clip_norm", float("inf")))
        optimizer.step()
        steps.append((loss.item(), norm.item()))
    return Expected(first, model.state_dict(), steps)


def settings_for(device, **changes):
    # Without shared memory, CPU ranks go through torch.distributed, as ranks on GPUs do.
    return RECIPE | {"device": device, "shared_memory": device != "cpu"} | changes


def train(task, settings):
    """The run's folder. It has a line of metrics for each step."""
    return oarlock.train(task, print_freq=1, **settings).output_dir


def assert_weights_agree(weights, expected, tolerance):
    """Returns the largest relative error."""
    assert weights.keys() == expected.last.keys()
    errors = {}
    for name, last in expected.last.items():
        if last.is_floating_point() or last.is_complex():
            error, moved = (weights[name] - last).norm(), (last - expected.first[name]).norm()
            errors[name] = float(error / (moved or last.norm() or 1))
    assert {name: error for name, error in errors.items() if not error < tolerance} == {}
    return max(errors.values())


def assert_run_agrees(run, expected, tolerance):
    for line, step in zip(lines(run, "train"), expected.steps, strict=True):
        assert (line["loss"], line["grad_norm"]) == pytest.approx(step, rel=tolerance), line
    return assert_weights_agree(final_weights(run), expected, tolerance)


def check(task, device, tolerance=None, **changes):
    """Each step's loss and gradient norm, and the final weights, are the plain loop's. Returns the weights' error."""
    settings = settings_for(device, **changes)
    # Oarlock fills a model on the meta device in its own way.
    if any(parameter.is_meta for parameter in task.model().parameters()):
        save_model(first_model(task), "first.safetensors")
        settings["init_from"] = "first.safetensors"
    run = train(task, settings)
    return assert_run_agrees(run, plain_loop(task, settings), tolerance or TOLERANCES[settings["precision"]])
