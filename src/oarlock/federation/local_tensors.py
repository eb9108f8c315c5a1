"""`--keep-local`: which of a model's tensors stay in each silo."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from oarlock.errors import BadInput, listing
from oarlock.federation import contract
from oarlock.federation.protocol import ModelSchema, TaskIdentity
from oarlock.training import name_patterns
from oarlock.training.evaluator import Evaluator


def named_by(patterns: str | None, schema: ModelSchema, owners: Mapping[str, type[nn.Module]]) -> list[str]:
    """The parameters and buffers that the patterns name, a tied one by any of its names."""
    sent, found = schema.of("parameter", "buffer", "local"), set[str]()
    names = {name: name for name in sent} | {
        alias: name for alias, name in schema.aliases.items() if name in sent
    }
    for pattern in name_patterns.split(patterns or ""):
        matched = [
            name for name in names if name_patterns.matches(pattern, name, owners.get(name, nn.Module))
        ]
        if not matched:
            raise BadInput(
                f"--keep-local has {pattern!r}, which matches no tensor that is sent; they are {listing(names, 12)}"
            )
        found.update(names[name] for name in matched)
    return sorted(found)


def of_task(evaluator: Evaluator, schema: ModelSchema, patterns: str | None) -> list[str]:
    """The tensors that stay local: those that the patterns name, and parameters that the state dict leaves out."""
    spec = evaluator.model.spec
    return sorted({*named_by(patterns, schema, spec.owner_of), *(set(spec.unsaved) & set(spec.trainable))})


def kept_local(schema: ModelSchema, names: Collection[str]) -> ModelSchema:
    roles: dict[str, Any] = schema.roles | dict.fromkeys(names, "local")
    if names and "parameter" not in roles.values():
        raise BadInput(
            "--keep-local leaves no parameter to share; name fewer, or use oarlock train in each silo"
        )
    return schema.model_copy(update={"roles": roles})


def identity_of(
    evaluator: Evaluator, arguments: contract.Arguments, split: str, local: Collection[str]
) -> TaskIdentity:
    """Describe a task for the contract. Under a local head, each silo may have classes of its own."""
    names = evaluator.class_names
    labels = names.listed(split)
    if labels and (head := names.head(len(labels))) and set(head) <= set(local):
        return contract.identity_of(evaluator.task, arguments)
    return contract.identity_of(evaluator.task, arguments, names.of(split), labels)
