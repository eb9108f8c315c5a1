"""Tell a model's hidden matrices, which `--optimizer muon` gives to Muon, from the parameters that AdamW keeps.

It goes by names, kinds of modules and numbers of dimensions. Those are the same on every rank of every layout, as
shapes and a model's blocks are not.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from oarlock.parallel.spec import is_within
from oarlock.parallel.tensor.rules import is_linear

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_TABLES = (nn.Embedding, nn.EmbeddingBag)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
# What peft and torch's parametrizations put between a layer and its weights.
_WRAPPING = re.compile(
    r"\.(base_layer|original_module|(lora_[AB]|modules_to_save)\.[^.]+|parametrizations\.weight)(?=\.|$)"
)
_WEIGHT = re.compile(r"(\w+_proj_)?weight(_orig|_v|_(ih|hh|hr)\w*)?|original1?")
_AT_AN_END = re.compile(r"(^|[._])(head|classifier|router|embed|embeddings?)(\.\d+)*$")


class Hidden(NamedTuple):
    matrices: set[Tensor]
    """Each is one matrix: its first dimension by all the others."""
    stacks: set[Tensor]
    """Each has a matrix for every expert."""


def find(model: nn.Module, heads: Collection[str] = ()) -> Hidden:
    """`heads` names modules that are known to give the model's output."""
    modules = dict(model.named_modules(remove_duplicate=False))
    uses: list[tuple[str, nn.Module, nn.Parameter]] = []
    others = set[Tensor]()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        path, _, attribute = name.rpartition(".")
        module = modules[path.removesuffix(".parametrizations.weight")]
        if _is_stack(path, module, parameter) or _is_weight(module, attribute, parameter):
            uses.append((_WRAPPING.sub("", path), module, parameter))
        else:
            others.add(parameter)
    tables = {layer for layer, module, _ in uses if isinstance(module, _TABLES)}
    layers = _between_the_ends(list(dict.fromkeys(layer for layer, _, _ in uses)), modules, bool(tables))
    found = Hidden(set(), set())
    for layer, module, parameter in uses:
        is_an_end = (
            layer in tables or _AT_AN_END.search(layer) or any(is_within(layer, each) for each in heads)
        )
        if layer not in layers or is_an_end or _is_router(layer, modules) or _is_grouped(module):
            others.add(parameter)
        else:
            (found.stacks if _is_stack(layer, module, parameter) else found.matrices).add(parameter)
    # A weight that is tied to an embedding or a head goes with that.
    return Hidden(found.matrices - others, found.stacks - others)


def _is_weight(module: nn.Module, attribute: str, parameter: Tensor) -> bool:
    kinds = (*_CONVOLUTIONS, *_TABLES, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)
    is_layer = is_linear(module) or isinstance(module, kinds)
    return is_layer and parameter.ndim > 1 and bool(_WEIGHT.fullmatch(attribute))


def _is_stack(path: str, module: nn.Module, parameter: Tensor) -> bool:
    has_experts = hasattr(module, "num_experts") or path.rpartition(".")[2] == "experts"
    return has_experts and parameter.ndim == 3 and not isinstance(module, _CONVOLUTIONS)


def _is_grouped(module: nn.Module) -> bool:
    """The rows of a grouped convolution, such as a depthwise one, have different inputs, and so form no matrix."""
    return isinstance(module, _CONVOLUTIONS) and module.groups > 1


def _is_router(layer: str, modules: Mapping[str, nn.Module]) -> bool:
    found = re.search(r"(^|\.)((\w+_)?gate|router)(\.|$)", layer)
    return bool(found and hasattr(modules.get(layer[: found.start()]), "experts"))


def _between_the_ends(layers: list[str], modules: Mapping[str, nn.Module], has_tables: bool) -> set[str]:
    """Where most layers are in blocks, the others take the input or give the output. Else the first and last do."""

    def is_in_a_block(layer: str) -> bool:
        parts = layer.split(".")
        return any(
            isinstance(modules.get(".".join(parts[:end])), _CONTAINERS) for end in range(len(parts) - 1)
        )

    inside = set(filter(is_in_a_block, layers))
    if 2 * len(inside) < len(layers):
        return set(layers[1:-1])
    has_both_ends = has_tables or len(layers) - len(inside) >= 2
    return inside if has_both_ends else inside & set(layers[1:-1])
