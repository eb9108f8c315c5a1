"""Check the arguments that `text` and `chat` share."""

import math
from dataclasses import dataclass
from importlib.util import find_spec

import oarlock
from oarlock import extras


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: list[str] | None
    quantize: bool


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise oarlock.BadInput(f"{name}={count} is too small; use 1 or more")


def check_shares(**shares: float | None) -> None:
    for name, share in shares.items():
        if share is not None and not 0 <= share < 1:
            raise oarlock.BadInput(f"{name}={share} is out of range; use at least 0 and less than 1")


def check_encoding(encoding: str | None) -> None:
    try:
        "text".encode("utf-8" if encoding is None else encoding)
    except (LookupError, ValueError):
        raise oarlock.BadInput(f"encoding={encoding} is unknown; use a name such as cp1252") from None


def refuse(reason: str, **settings: object) -> None:
    """Raise for the first of `settings` that is set, since it would have no effect."""
    for name, value in settings.items():
        if value is not None:
            raise oarlock.BadInput(f"{name}={value} has no use {reason}")


def lora_of(
    rank: int | None, alpha: float | None, targets: str | list[str] | None, quantize: str | None
) -> Lora | None:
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
    needed = [("model", "transformers", "huggingface")]
    needed += [("lora", "peft", "huggingface")] if lora else []
    needed += [("quantize", "bitsandbytes", "quantize")] if lora and lora.quantize else []
    for argument, package, extra in needed:
        if find_spec(package) is None:
            raise oarlock.BadInput(
                f"{argument} needs {package}, which is not installed; run pip install '.[{extra}]' in Oarlock's folder"
            )
    if lora:
        extras.import_bitsandbytes()
