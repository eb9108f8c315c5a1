"""Build the task's plain model, and give it its precision."""

import itertools

import torch
from torch import nn

from oarlock import seeds
from oarlock.config.training import Precision
from oarlock.errors import BadInput
from oarlock.task import Task

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


def master_dtype(precision: Precision) -> torch.dtype:
    return torch.float64 if precision == "fp64" else torch.float32


def build_model(task: Task, seed: int, device: torch.device) -> nn.Module:
    with seeds.seeded(seed, device):
        model = task.model()
    if not isinstance(model, nn.Module):
        raise BadInput(f"model() should return an nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise BadInput(f"model() returned a {type(model).__name__}; return the plain model, and use --nproc")
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise BadInput(
                f"{name} belongs to a lazy module; call the model once in model() to give it a shape"
            )
    return model


def own_precision(model: nn.Module) -> Precision:
    return "fp64" if any(parameter.dtype == torch.float64 for parameter in model.parameters()) else "fp32"


def half_tensors(model: nn.Module) -> dict[str, torch.dtype]:
    tensors = itertools.chain(model.named_parameters(), model.named_buffers())
    return {name: tensor.dtype for name, tensor in tensors if tensor.dtype in HALF.values()}


def set_precision(model: nn.Module, precision: Precision) -> None:
    """Trainable weights are never half precision. Frozen ones stay so, if that is how they are computed."""
    master, half = master_dtype(precision), HALF.get(precision)
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if tensor.is_floating_point() and (tensor.requires_grad or tensor.dtype != half):
            tensor.data = tensor.data.to(master)


def switch_off_caches(model: nn.Module) -> None:
    """Hugging Face models keep keys and values for generation, which recomputation would add to twice."""
    for module in model.modules():
        if getattr(config := vars(module).get("config"), "use_cache", False):
            setattr(config, "use_cache", False)  # noqa: B010


def switch_off_nested_tensors(model: nn.Module) -> None:
    """In evaluation, torch's encoder would pass its layers a kind of tensor that cannot be split or sent."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
