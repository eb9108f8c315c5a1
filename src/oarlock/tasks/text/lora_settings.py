"""Check the LoRA arguments of `text` and `chat`."""

import math
from dataclasses import dataclass

import oarlock
from oarlock import extras
from oarlock.tasks.arguments import check_counts, refuse


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: list[str] | None
    quantize: bool


def lora_of(
    rank: int | None, alpha: float | None, targets: str | list[str] | None, quantize: str | None
) -> Lora | None:
    """Validate the task's LoRA arguments and fill in defaults. None if there is no rank."""
    check_counts(lora=rank)
    if alpha is not None and not 0 < alpha < math.inf:
        raise oarlock.BadInput(f"lora_alpha={alpha} is out of range; use more than 0")
    if quantize not in (None, "nf4"):
        raise oarlock.BadInput(f"quantize={quantize} is unknown; use nf4, or leave it out")
    if rank is None:
        refuse("without LoRA; add --set lora=RANK", lora_alpha=alpha, lora_targets=targets, quantize=quantize)
        return None
    names = targets.replace(",", " ").split() if isinstance(targets, str) else targets
    if names is not None and not names:
        raise oarlock.BadInput("lora_targets is empty; name layers, as in q_proj,v_proj, or leave it out")
    return Lora(rank, alpha or 2 * rank, names and list(names), quantize is not None)


def require_packages(lora: Lora | None) -> None:
    """Raise unless the packages for a Hugging Face model, and for these LoRA settings, are installed."""
    extras.require_module("transformers", "huggingface", "model")
    if lora:
        extras.require_module("peft", "huggingface", "lora")
        if lora.quantize:
            extras.require_module("bitsandbytes", "quantize", "quantize")
        extras.import_bitsandbytes()
