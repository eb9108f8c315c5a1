"""Make the optimizers: the task's own, with the user's flags applied to them, or one from the settings."""

import inspect
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oarlock.config.resolve import flag
from oarlock.config.training import Settings
from oarlock.errors import BadInput, listing
from oarlock.parallel.granularity import STACKED
from oarlock.task import Task
from oarlock.training import task_hooks
from oarlock.training.optim import hidden_matrices, no_decay
from oarlock.training.optim.muon import Muon

_OF_ADAM = {"beta2", "adam_epsilon", "amsgrad", "bias_correction"}


def make_optimizers(task: Task, model: nn.Module, settings: Settings, explicit: Set[str]) -> list[Optimizer]:
    """Make the run's optimizers. `explicit` names the user's settings, which must be honoured or refused."""
    made: Any = task.optimizer(model)
    factors = task_hooks.of(task, "lr_factors")(model)
    if made is None and settings.optimizer == "muon":
        heads = [head] if isinstance(head := task.logits_on_demand, str) else []
        optimizers = _muon(_by_factor(model, factors), hidden_matrices.find(model, heads), settings, explicit)
    elif made is None:
        optimizers = [_from_settings(_by_factor(model, factors), settings, explicit)]
    elif factors:
        raise BadInput(
            "the task makes its own optimizer, so lr_factors() would have no effect; set each group's lr there"
        )
    else:
        _override(optimizers := _checked(made, model), settings, explicit)
    if settings.no_decay:
        no_decay.exempt(optimizers, model, settings.no_decay, "no_decay" in explicit)
    return optimizers


def _checked(made: Any, model: nn.Module) -> list[Optimizer]:
    """Validate what the task's `optimizer()` returned."""
    optimizers = list(made) if isinstance(made, list | tuple) and made else [made]
    names, held = {each: name for name, each in model.named_parameters()}, set[Tensor]()
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise BadInput(
                f"optimizer() should return a torch optimizer or a list of them, not {type(optimizer).__name__}; "
                "a scheduler comes from schedule()"
            )
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise BadInput(
                f"{type(optimizer).__name__} needs a closure, to compute the loss again within a step, and Oarlock "
                "gives it one gradient; use another optimizer"
            )
        own = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if any(parameter not in names for parameter in own):
            raise BadInput(
                "the optimizer holds parameters that are not the parallelized model's, so they would never be trained; "
                "build it inside optimizer(model) from that model, and make every trainable tensor part of the model"
            )
        if twice := [names[each] for each in own if each in held]:
            raise BadInput(
                f"two of the task's optimizers hold {listing(twice)}; give each parameter to one of them"
            )
        held.update(own)
    return optimizers


def _by_factor(model: nn.Module, factors: Mapping[str, float]) -> dict[float, list[Tensor]]:
    """The trainable parameters by the factor on their rate. The largest is first, since reports show that rate."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if unknown := [name for name in factors if name not in parameters]:
        raise BadInput(f"lr_factors() names {listing(unknown)}, which the model has no parameter of")
    if wrong := [name for name, factor in factors.items() if not 0 <= factor < math.inf]:
        raise BadInput(
            f"lr_factors() gives {wrong[0]} the factor {factors[wrong[0]]}; it should be 0 or more"
        )
    given, found = {parameters[name]: float(factor) for name, factor in factors.items()}, defaultdict(list)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        found[given.get(parameter, 1.0)].append(parameter)
    return {factor: [*found[factor]] for factor in sorted(found, reverse=True)}


def _value(settings: Settings, name: str, default: float) -> float:
    return default if getattr(settings, name) is None else float(getattr(settings, name))


def _muon(
    by_factor: Mapping[float, list[Tensor]],
    hidden: hidden_matrices.Hidden,
    settings: Settings,
    explicit: Set[str],
) -> list[Optimizer]:
    """Muon for the hidden matrices, and AdamW for whatever else is trained."""
    value, groups, others = partial(_value, settings), [], {}
    rate, of_muon = value("lr", 1e-3), hidden.matrices | hidden.stacks
    for factor, parameters in by_factor.items():
        for kind in hidden:
            if chosen := [each for each in parameters if each in kind]:
                groups.append({"params": chosen, "lr": rate * factor, STACKED: kind is hidden.stacks})
        if rest := [each for each in parameters if each not in of_muon]:
            others[factor] = rest
    if not groups:
        raise BadInput(
            "--optimizer muon finds no hidden matrix to train: embeddings, the first and last layers and vectors go "
            "to AdamW; give --optimizer adamw, or return torch.optim.Muon from the task's optimizer()"
        )
    nesterov = settings.nesterov or "nesterov" not in settings.model_fields_set
    muon = Muon(groups, rate, value("weight_decay", 0.01), value("momentum", 0.95), nesterov)
    if others:
        return [muon, _from_settings(others, settings, explicit - {"nesterov"})]
    if of_adam := explicit & _OF_ADAM:
        raise BadInput(
            f"{flag(min(of_adam))} applies to AdamW, and Muon has all that is trained; leave it out"
        )
    return [muon]


def _from_settings(
    by_factor: Mapping[float, list[Tensor]], settings: Settings, explicit: Set[str]
) -> Optimizer:
    value = partial(_value, settings)
    fused = all(parameter.is_floating_point() for each in by_factor.values() for parameter in each)
    rate = value("lr", 0.01 if settings.optimizer == "sgd" else 1e-3)
    groups = [{"params": parameters, "lr": rate * factor} for factor, parameters in by_factor.items()]
    if settings.optimizer == "sgd":
        if of_adam := explicit & _OF_ADAM:
            raise BadInput(
                f"{flag(min(of_adam))} applies to Adam, not to SGD; add --optimizer adamw, or leave it out"
            )
        if settings.nesterov and not settings.momentum and "nesterov" in explicit:
            raise BadInput("--nesterov needs a momentum; add --momentum 0.9")
        return torch.optim.SGD(
            groups,
            lr=rate,
            momentum=value("momentum", 0),
            nesterov=settings.nesterov and bool(settings.momentum),
            weight_decay=value("weight_decay", 0),
            fused=fused,
        )
    if settings.nesterov and "nesterov" in explicit:
        raise BadInput(f"--nesterov applies to SGD, not to {settings.optimizer}; add --optimizer sgd")
    kind, decay = (torch.optim.Adam, 0) if settings.optimizer == "adam" else (torch.optim.AdamW, 0.01)
    betas, epsilon = (value("momentum", 0.9), value("beta2", 0.999)), value("adam_epsilon", 1e-8)
    adam = kind(groups, rate, betas, epsilon, value("weight_decay", decay), settings.amsgrad, fused=fused)
    if not settings.bias_correction:
        adam.register_step_pre_hook(start_late)
    return adam


def start_late(adam: Optimizer, *_: object) -> None:
    """Switch off Adam's bias correction, by starting at a step count so high that the corrections are 1."""
    for group in adam.param_groups:
        moments = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + group["amsgrad"]]
        for each in (each for each in group["params"] if each.grad is not None and not adam.state[each]):
            step = torch.tensor(2.0**40, device=each.device if group["fused"] else None)
            adam.state[each].update({name: torch.zeros_like(each) for name in moments}, step=step)


def _override(optimizers: Sequence[Optimizer], settings: Settings, explicit: Set[str]) -> None:
    """Apply flags to the task's own optimizers. Rates and decays keep the proportions between all their groups."""
    kinds = " and ".join(dict.fromkeys(type(each).__name__ for each in optimizers))
    if "optimizer" in explicit and settings.optimizer != kinds.lower():
        raise BadInput(f"the task makes its own optimizer, {kinds}; leave out --optimizer")
    if of_adam := explicit & _OF_ADAM:
        name = min(of_adam)
        raise BadInput(
            f"the task makes its own optimizer, {kinds}; set {name} there, and leave out {flag(name)}"
        )
    for name in {"lr", "weight_decay", "momentum", "nesterov"} & explicit:
        wanted, groups = getattr(settings, name), []
        for optimizer in optimizers:
            if name == "momentum" and "betas" in optimizer.param_groups[0]:
                for group in optimizer.param_groups:
                    group["betas"] = (wanted, *group["betas"][1:])
            elif name in optimizer.param_groups[0]:
                groups += optimizer.param_groups
            else:
                kind = type(optimizer).__name__
                raise BadInput(f"the task's own optimizer, {kind}, has no {name}; leave out {flag(name)}")
        largest = max((float(group[name]) for group in groups), default=0)
        for group in groups:
            in_proportion = largest and name in ("lr", "weight_decay")
            group[name] = wanted * (group[name] / largest) if in_proportion else wanted


def give_fused_sgd_its_buffers(optimizer: Optimizer) -> None:
    """Create zero momentum buffers, since fused SGD fails if only some exist. The steps are the same."""
    if not isinstance(optimizer, torch.optim.SGD):
        return
    for group in optimizer.param_groups:
        parameters: list[Tensor] = group["params"]
        if group["fused"] and group["momentum"] and not group["dampening"]:
            for parameter in parameters:
                if parameter.grad is not None and "momentum_buffer" not in optimizer.state[parameter]:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
