"""`--no-decay`: move the parameters that it names into groups without weight decay."""

import re
from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from oarlock.errors import BadInput, listing
from oarlock.training import name_patterns

_AS_TRAINER = "transformers"
"""Stands for the rule of Hugging Face's Trainer, which fits any model."""
_OF_TRAINER = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


def _matches(word: str, name: str, owner: nn.Module) -> bool:
    if word == _AS_TRAINER:
        return isinstance(owner, nn.LayerNorm) or bool(_OF_TRAINER.search(name))
    return name_patterns.matches(word, name, type(owner))


def _named(model: nn.Module, patterns: str, is_explicit: bool) -> set[Tensor]:
    """A tied parameter goes by any of its names."""
    parameters, found = dict(model.named_parameters(remove_duplicate=False)), set[Tensor]()
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in parameters}
    for pattern in name_patterns.split(patterns):
        names = [name for name in parameters if _matches(pattern, name, owners[name])]
        if is_explicit and not names and pattern != _AS_TRAINER:
            raise BadInput(
                f"--no-decay has {pattern!r}, which matches no parameter; they are {listing(parameters, 8)}"
            )
        found.update(parameters[name] for name in names)
    return found


def exempt(optimizers: Sequence[Optimizer], model: nn.Module, patterns: str, is_explicit: bool) -> None:
    """New groups come after an optimizer's own, and keep all other values of the group that they left."""
    named = _named(model, patterns, is_explicit)
    for optimizer in optimizers:
        for group in list(optimizer.param_groups):
            is_exempt = [each in named for each in group["params"]]
            if not any(is_exempt):
                continue
            if "weight_decay" not in group:
                raise BadInput(
                    f"the task's own optimizer, {type(optimizer).__name__}, has no weight_decay; leave out --no-decay"
                )
            if all(is_exempt):
                group["weight_decay"] = 0.0
                continue
            new = group | {"weight_decay": 0.0}
            for key in {"params", "param_names"} & group.keys():
                pairs = list(zip(group[key], is_exempt, strict=True))
                group[key] = [each for each, moves in pairs if not moves]
                new[key] = [each for each, moves in pairs if moves]
            optimizer.add_param_group(new)
