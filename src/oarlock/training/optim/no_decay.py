"""`--no-decay`: move the parameters that it names into groups without weight decay."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn
from torch.optim import Optimizer

from oarlock.errors import BadInput, listing

_AS_TRAINER = "transformers"
"""Stands for the rule of Hugging Face's Trainer, which fits any model."""
_OF_TRAINER = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


def _matches(word: str, name: str, owner: nn.Module) -> bool:
    """With a wildcard, `word` spans the whole name. Otherwise it is any part of it, or the class of its module."""
    if word == _AS_TRAINER:
        return isinstance(owner, nn.LayerNorm) or bool(_OF_TRAINER.search(name))
    if set(word) & set("*?["):
        return fnmatchcase(name.lower(), word.lower())
    # layers.1 is not layers.10.
    part = r"(?<!\d)" * word[:1].isdigit() + re.escape(word) + r"(?!\d)" * word[-1:].isdigit()
    return bool(re.search(part, name, re.IGNORECASE)) or any(
        word == each.__name__ for each in type(owner).__mro__
    )


def _named(model: nn.Module, patterns: str, is_explicit: bool) -> set[Tensor]:
    """A tied parameter goes by any of its names."""
    parameters, found = dict(model.named_parameters(remove_duplicate=False)), set[Tensor]()
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in parameters}
    for pattern in filter(None, map(str.strip, patterns.split(","))):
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
