"""Find an algorithm: on the coordinator by its settings, and in a silo by the plan that it is sent."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from oarlock.config.resolve import flag
from oarlock.errors import BadInput, suggest
from oarlock.federation.plan import RunConfig
from oarlock.federation.strategies.base import Aggregator, Strategy, has_users_silo_side
from oarlock.federation.strategies.fednova import FedNova
from oarlock.federation.strategies.fedopt import Adaptive, Averaging, DiLoCo, Momentum
from oarlock.federation.strategies.fedprox import FedProx
from oarlock.federation.strategies.scaffold import Scaffold

_PLAIN = {"server_lr": 1.0}
_ADAPTIVE = {"server_lr": 0.01, "server_momentum": 0.9, "server_beta2": 0.99, "server_epsilon": 1e-3}
_BUILT_IN: dict[str, tuple[dict[str, float], Callable[..., Strategy]]] = {
    "fedavg": (_PLAIN, Averaging),
    "fedprox": (_PLAIN | {"prox_mu": 0.01}, FedProx),
    "fedavgm": (_PLAIN | {"server_momentum": 0.9}, Momentum),
    "fedadam": (_ADAPTIVE, Adaptive),
    "fedyogi": (_ADAPTIVE, partial(Adaptive, yogi=True)),
    "scaffold": (_PLAIN, Scaffold),
    "fednova": (_PLAIN, FedNova),
    "diloco": ({"server_lr": 0.7, "server_momentum": 0.9}, DiLoCo),
}
_OPTIONS = {*_ADAPTIVE, "prox_mu"}


def choose(name: str, explicit: Mapping[str, Any], own: Aggregator | None) -> Aggregator:
    """Build the named algorithm, or take the user's. Refuse options that it does not take."""
    if own is None and name not in _BUILT_IN:
        raise BadInput(
            f"--algorithm {name} is neither built in nor file.py:Class{suggest(name.lower(), _BUILT_IN)}"
        )
    defaults = {} if own else defaults_of(name)
    if unfit := _OPTIONS & explicit.keys() - defaults.keys():
        option = min(unfit)
        users = ", ".join(each for each, (options, _) in _BUILT_IN.items() if option in options)
        raise BadInput(f"{flag(option)} applies to {users}, not to {name}; leave it out")
    return own or _BUILT_IN[name][1](*(explicit.get(option, default) for option, default in defaults.items()))


def defaults_of(name: str) -> Mapping[str, float]:
    return _BUILT_IN[name][0] if name in _BUILT_IN else {}


def fields_for(aggregator: Aggregator) -> dict[str, Any]:
    """How a `RunConfig` names a built-in silo side."""
    return {
        "local_rule": aggregator._rule,
        "prox_mu": aggregator.mu if isinstance(aggregator, FedProx) else 0.0,
    }


def silo_side_of(aggregator: Aggregator) -> str:
    """The name of what it adds to a silo's steps, or "plain"."""
    return type(aggregator).__name__ if has_users_silo_side(aggregator) else aggregator._rule


def named_in(run_config: RunConfig) -> Strategy:
    """The inverse of `fields_for`."""
    defaults, make = _BUILT_IN.get(run_config.local_rule, _BUILT_IN["fedavg"])
    return make(*(run_config.prox_mu if option == "prox_mu" else value for option, value in defaults.items()))
