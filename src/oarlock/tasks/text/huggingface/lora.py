"""Freeze a model and add LoRA adapters. The adapters are real tensors, even if the model is on the meta device."""

import warnings
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS
from torch import nn
from transformers import PreTrainedModel

import oarlock
from oarlock.tasks.text.huggingface.files import refusing

ALL_LINEAR = "all-linear"


def adapt(model: PreTrainedModel, rank: int, alpha: float, targets: list[str] | None) -> nn.Module:
    """Wrap `model` with peft. Without `targets`, use peft's usual layers for the model, or else all linear ones."""
    # peft loses its own usual targets while it converts a mixture's config.
    chosen: Any = targets or USUAL_TARGETS.get(model.config.model_type)
    excluded = None
    if targets == [ALL_LINEAR] or not chosen:
        chosen, excluded = (
            ALL_LINEAR,
            [name for name, each in model.named_modules() if _is_more_than_linear(each)] or None,
        )
    elif targets:
        _check_targets(model, targets)
    with (
        refusing(
            f"cannot add LoRA to {model.name_or_path}", "name linear layers with --set lora_targets=A,B"
        ),
        warnings.catch_warnings(),
    ):
        # peft corrects this for each layer, which no single value could do for Conv1D and Linear together.
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        config = peft.LoraConfig(
            r=rank,
            lora_alpha=alpha,  # type: ignore[arg-type]
            target_modules=chosen,
            exclude_modules=excluded,
            task_type="CAUSAL_LM",
        )
        adapted = peft.get_peft_model(model, config)
    _draw_adapters(adapted)
    return adapted


def _check_targets(model: nn.Module, targets: list[str]) -> None:
    """Refuse a target that matches no layer. peft ignores it, as long as another one matches."""
    modules = dict(model.named_modules())
    for target in targets:
        matches = [module for name, module in modules.items() if f".{name}".endswith(f".{target}")]
        if any(map(_is_more_than_linear, matches)):
            raise oarlock.BadInput(
                f"lora_targets names {target}, which does more than a linear layer, so LoRA cannot adapt it; "
                "leave it out"
            )
        if not matches:
            layers = {
                name.rpartition(".")[2]
                for name, module in modules.items()
                if any(weight.ndim == 2 for weight in module.parameters(recurse=False))
            }
            raise oarlock.BadInput(
                f"lora_targets names {target}, which the model lacks; choose from {', '.join(sorted(layers))}"
            )


def _is_more_than_linear(module: nn.Module) -> bool:
    """Whether this subclass of Linear has other inputs or outputs, as Llama 4's router has. peft takes it for one."""
    if not isinstance(module, nn.Linear) or type(module).forward is nn.Linear.forward:
        return False
    meta = {name: weight.to("meta") for name, weight in module.named_parameters()}
    inputs = torch.empty(1, module.in_features, dtype=module.weight.dtype, device="meta")
    try:
        output = torch.func.functional_call(module, meta, inputs)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return True
    return not isinstance(output, torch.Tensor) or output.shape != (1, module.out_features)


def _draw_adapters(model: nn.Module) -> None:
    """Initialise the adapters again. peft moves them to the base layer's device, and meta loses their values."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.requires_grad and weight.is_meta:
                module.register_parameter(name, nn.Parameter(torch.empty_like(weight, device="cpu")))
    # Loaded models are drawn again too, so that the format of the files does not change the result.
    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.reset_lora_parameters("default", True)
