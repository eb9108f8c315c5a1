"""Sort a traced model's parameters by module, and by how the layouts treat them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, nn

from oarlock.parallel.precision import gathered_in_half
from oarlock.parallel.spec import first_names
from oarlock.parallel.tensor.rules import Rule, through_adapters
from oarlock.planner.workload import Amount, Cut, ModuleCost, Role, Weights


class OptimizerState(NamedTuple):
    """What the optimizer keeps and computes for one parameter."""

    values: float
    needs_whole: bool = False
    flops: float = 0


class _Kind(NamedTuple):
    role: Role
    of_experts: bool
    is_tied: bool
    needs_whole: bool


def split_parameters(model: nn.Module, rules: Mapping[str, Rule]) -> dict[str, str]:
    """The kind of rule that splits each parameter that `tp` splits, by its first name."""
    layers, first, kinds = through_adapters(model, rules), first_names(model), {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        rule = layers.get(name.rpartition(".")[0])
        if rule and rule.kind != "partial" and (parameter.ndim > 1 or not rule.kind.startswith("row")):
            kinds[first[name]] = rule.kind
    return kinds


def with_weights(
    modules: Sequence[ModuleCost],
    model: nn.Module,
    split: Collection[str],
    cast: Collection[str],
    states: Mapping[str, OptimizerState],
    experts: Collection[str],
    experts_are_units: bool,
) -> list[ModuleCost]:
    """Add each module's weights to its costs.

    `split`, `cast` and `states` name a tied parameter by its first name. `experts` names modules.
    """
    first, has_blocks = first_names(model), any(each.is_block for each in modules)
    names = {each.name: each for each in modules}
    held: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owner = next((path for path in _paths(name) if path in names), modules[0].name)
        held[owner].setdefault(first[name], parameter)
    found, seen = [], set[str]()
    for module in modules:
        own, groups = held[module.name], defaultdict[_Kind, dict[str, Tensor]](dict)
        of_experts = {name for name in own if any(path in experts for path in _paths(name))}
        for unit in (own.keys() - of_experts, of_experts) if experts_are_units else (own.keys(),):
            is_unit = module.is_block or not has_blocks
            matrices = (
                gathered_in_half(model, {name: own[name] for name in own if name in unit}) if is_unit else {}
            )
            for name in unit:
                role: Role = "matrices" if name in matrices else "small" if matrices else "other"
                needs_whole = name in states and states[name].needs_whole
                groups[_Kind(role, name in of_experts, name in seen, needs_whole)][name] = own[name]
        seen |= own.keys()
        weights = tuple(_weights(kind, groups[kind], split, cast, states) for kind in sorted(groups))
        found.append(replace(module, weights=weights))
    return found


def _paths(name: str) -> list[str]:
    """The modules that a parameter lies in, innermost first."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in reversed(range(len(parts)))]


def _weights(
    kind: _Kind,
    parameters: Mapping[str, Tensor],
    split: Collection[str],
    cast: Collection[str],
    states: Mapping[str, OptimizerState],
) -> Weights:
    def total(amounts: Mapping[str, float]) -> Amount:
        return Amount.of(*((Cut.TP if name in split else Cut.NONE, each) for name, each in amounts.items()))

    trainable = {name: each.numel() for name, each in parameters.items() if each.requires_grad}
    return Weights(
        kind.role,
        total(trainable),
        total({name: states[name].values for name in trainable if name in states}),
        total({name: each.nbytes for name, each in parameters.items() if name not in trainable}),
        total({name: 2 * each.numel() for name, each in parameters.items()}),
        total({name: 2 * each.numel() for name, each in parameters.items() if name in cast}),
        total(dict(sorted(trainable.items(), key=lambda each: each[::-1])[-1:])),
        kind.of_experts,
        kind.is_tied,
        kind.needs_whole,
        total({name: states[name].flops for name in trainable if name in states}),
    )
