"""Find the modules that hold a mixture's experts, and tell which expert each of their input's rows is for.

transformers stacks a layer's experts along dimension 0 of each weight, and calls them with the router's choice.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oarlock import transformers_private

_LLAMA4 = ("transformers.models.llama4.modeling_llama4", "Llama4TextExperts.forward")
_ARGUMENTS = ("hidden_states", "top_k_index", "router_indices", "top_k_weights", "routing_weights")


class Routed(NamedTuple):
    rows: Tensor
    """[rows, width]"""
    choices: Tensor
    """[rows, k]: each row's experts. The count of experts stands for none."""
    weights: Tensor | None
    """[rows, k]: what each expert's output is multiplied by."""


@dataclass(frozen=True)
class Kind:
    """What is the same for a model's layers of experts, whichever of their weights a rank holds."""

    count: int
    scaled_top_k: int | None = None
    """Llama 4's k. It gives every expert a copy of all tokens, scaled by the router's scores, which are mostly 0."""

    def routed(self, *args: Any, **kwargs: Any) -> Routed:
        """Read the routing from the arguments of the experts' `forward`."""
        if self.scaled_top_k is None:
            rows, choices, weights = (*args, *(kwargs[name] for name in _ARGUMENTS if name in kwargs))
            return Routed(rows, choices, weights)
        rows = args[0] if args else kwargs["hidden_states"]
        # These experts have no biases, so a row of zeros gives zeros, and no gradient.
        owners = torch.arange(self.count, device=rows.device).repeat_interleave(len(rows) // self.count)
        return Routed(rows, torch.where((rows != 0).any(1), owners, self.count)[:, None], None)

    def expected_rows(self, routed: Routed) -> int:
        """How many rows the experts get in all, as far as shapes tell."""
        if self.scaled_top_k is None:
            return routed.choices.numel()
        return len(routed.rows) // self.count * self.scaled_top_k


def find_experts(model: nn.Module) -> dict[str, Kind]:
    """The modules of experts that compute as transformers' own do, by name."""
    found = {}
    for name, module in model.named_modules():
        forward, count = type(module).forward, vars(module).get("num_experts")
        if not isinstance(count, int):
            continue
        if transformers_private.is_experts_forward(forward):
            found[name] = Kind(count)
        elif (forward.__module__, forward.__qualname__) == _LLAMA4:
            found[name] = Kind(count, getattr(model.get_submodule(name.rpartition(".")[0]), "top_k", count))
    return found


def count_rows(choices: Tensor, experts: int) -> Tensor:
    """How many rows each expert gets. `bincount` would wait for a GPU."""
    flat = choices.reshape(-1).long()
    return flat.new_zeros(experts + 1).scatter_add_(0, flat, torch.ones_like(flat))[:experts]
