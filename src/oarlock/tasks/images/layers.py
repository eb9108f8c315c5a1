"""Find a classifier's head and each parameter's depth, for freezing and for layer-wise learning rate decay."""

from collections.abc import Iterator
from typing import Any

from torch import nn

import oarlock


def head(model: nn.Module, classes: int) -> list[nn.Module]:
    """The layers that give the logits: one, or two in a distilled model."""
    named: Any = getattr(model, "get_classifier", lambda: model)()
    named = [each for name, each in model.named_children() if "classifier" in name] or named
    found = []
    for part in named if isinstance(named, tuple | list) else [named]:
        found += [each for each in part.modules() if _outputs(each) == classes][-1:]
    if not found:
        raise oarlock.BadInput(
            f"the model has no linear or convolutional layer with {classes} outputs to take for its head; "
            "choose another model"
        )
    return found


def _outputs(module: nn.Module) -> int | None:
    """Return a layer's output size, from its attributes, since its weight may be a shard."""
    return getattr(module, "out_features", None) or getattr(module, "out_channels", None)


def head_parameters(model: nn.Module, classes: int) -> set[str]:
    own = {parameter for each in head(model, classes) for parameter in each.parameters()}
    return {name for name, parameter in model.named_parameters() if parameter in own}


def body_parameters(model: nn.Module, classes: int) -> set[str]:
    """Return the names of the trainable parameters outside the head."""
    return {name for name, each in model.named_parameters() if each.requires_grad} - head_parameters(
        model, classes
    )


def reset_head(model: nn.Module, classes: int) -> None:
    """Initialise the head again, since the libraries keep a stored one that has as many classes."""
    for each in (each for part in head(model, classes) for each in part.modules()):
        if isinstance(each, nn.Linear | nn.Conv2d):
            each.reset_parameters()


def depths(model: nn.Module, classes: int) -> dict[str, int]:
    """How many layers lie between each parameter and the output: 0 for the head, 1 for the last block, and so on."""
    if hasattr(model, "group_matcher"):
        from timm.models import group_parameters

        timms: Any = model
        layer_of = dict(group_parameters(model, timms.group_matcher(coarse=False), reverse=True))
    else:
        layer_of = _layers_by_blocks(model, head_parameters(model, classes))
    last = max(layer_of.values())
    return {name: last - layer for name, layer in layer_of.items()}


def _layers_by_blocks(model: nn.Module, of_head: set[str]) -> dict[str, int]:
    """Each block starts a layer. What lies outside the blocks counts with the one before it."""
    block_of = {
        parameter: block
        for block in _blocks(model)
        if any(each.ndim > 1 for each in block.parameters())
        for parameter in block.parameters()
    }
    layer, current, layer_of = 0, None, {}
    for name, parameter in model.named_parameters():
        if name not in of_head:
            if (block := block_of.get(parameter, current)) is not current:
                layer, current = layer + 1, block
            layer_of[name] = layer
    return layer_of | dict.fromkeys(of_head, layer + 1)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules, where a list or a stage within one counts as its members."""
    for child in module.children():
        if _is_list(module) and not (_is_list(child) or type(child).__name__.endswith("Stage")):
            yield child
        else:
            yield from _blocks(child)


def _is_list(module: nn.Module) -> bool:
    return type(module) in (nn.Sequential, nn.ModuleList)
