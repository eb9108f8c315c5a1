"""Direct preference optimisation: raise the chosen answer's likelihood over the rejected one's, against a reference."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from oarlock.tasks.text.tokens import IGNORED


def log_likelihoods(logits: Tensor, batch: dict[str, Any]) -> Tensor:
    """Sum the log-probabilities of each sequence's trained tokens, as [pairs, 2]."""
    logits = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
    losses = functional.cross_entropy(
        logits, batch["labels"].flatten(), ignore_index=IGNORED, reduction="none"
    )
    return -torch.stack([each.sum() for each in losses.split(list(batch["lengths"]))]).view(-1, 2)


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    """Scale the LoRA adapters to zero. peft's own switch freezes them too, which breaks a sharded step."""
    from peft.tuners.lora import LoraLayer

    scalings = [(each.scaling, dict(each.scaling)) for each in model.modules() if isinstance(each, LoraLayer)]
    for scaling, _ in scalings:
        scaling.update(dict.fromkeys(scaling, 0.0))
    try:
        yield
    finally:
        for scaling, before in scalings:
            scaling.update(before)


def of_plain_model(model: Any, batch: dict[str, Any]) -> Tensor:
    """`log_likelihoods` by a model that Oarlock does not run. One sequence at a time keeps its logits small."""
    sums, lengths = [], list(batch["lengths"])
    for ids, labels in zip(
        *(batch[name].flatten().split(lengths) for name in ("input_ids", "labels")), strict=True
    ):
        logits = model(input_ids=ids[None]).logits[0]
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        sums.append(-functional.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="sum"))
    return torch.stack(sums).view(-1, 2)
