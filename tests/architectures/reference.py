"""Plain PyTorch training and FedAvg, with none of Oarlock's code."""

import copy

import torch
from torch import nn

SGD = {"lr": 0.1, "momentum": 0.9}
BATCH, MICRO_BATCH, ROUNDS = 4, 2, 2


def first_model(task):
    torch.manual_seed(0)
    model = task.model().double().train()
    if hasattr(getattr(model, "config", None), "num_experts_per_tok"):
        model.set_experts_implementation("eager")  # grouped_mm has no float64
    return model


def _loss(task, model, batch):
    inputs = task.inputs(batch)
    return task.loss(model(**inputs) if isinstance(inputs, dict) else model(inputs), batch)


def _batches(task, architecture, model, samples):
    """Each with its share of the loss. They are whole, unless a sample's loss depends on those beside it."""
    has_batch_norm = any(isinstance(each, nn.BatchNorm2d) for each in model.modules())
    size = MICRO_BATCH if has_batch_norm or architecture.couples_samples else len(samples)
    batches = [task.collate(samples[at : at + size]) for at in range(0, len(samples), size)]
    counts = [architecture.count(batch) for batch in batches]
    return [(batch, count / sum(counts)) for batch, count in zip(batches, counts, strict=True)]


def _mean(start, states, shares):
    """Changes to integers, such as BatchNorm's count of batches, are rounded up."""
    mean = {}
    for key, first in start.items():
        change = sum(
            (state[key] - first).double() * share for state, share in zip(states, shares, strict=True)
        )
        mean[key] = first + (change if first.is_floating_point() else change.ceil().long())
    return mean


def _statistics(model):
    saved = model.state_dict()
    return {name: each.clone() for name, each in model.named_buffers() if name in saved}


def train(task, architecture, model):
    """One epoch. Each micro-batch starts from the same running statistics, and their results are averaged."""
    data, optimizer = task.dataset("train"), torch.optim.SGD(model.parameters(), **SGD)
    for at in range(0, len(data), BATCH):
        batches, start, results = (
            _batches(task, architecture, model, data[at : at + BATCH]),
            _statistics(model),
            [],
        )
        optimizer.zero_grad()
        for batch, share in batches:
            model.load_state_dict(start, strict=False)
            (_loss(task, model, batch) * share).backward()
            results.append(_statistics(model))
        model.load_state_dict(_mean(start, results, [share for _, share in batches]), strict=False)
        optimizer.step()
    return model


@torch.no_grad()
def validation_loss(task, architecture, model):
    if (data := task.dataset("val")) is None:
        return None
    batches = _batches(task, architecture, model.eval(), data)
    return float(sum(_loss(task, model, batch) * share for batch, share in batches))


def federated_average(tasks, architecture):
    model, sizes = first_model(tasks[0]), [len(task.dataset("train")) for task in tasks]
    for _ in range(ROUNDS):
        states = [train(task, architecture, copy.deepcopy(model)).state_dict() for task in tasks]
        model.load_state_dict(_mean(model.state_dict(), states, [size / sum(sizes) for size in sizes]))
    return model
