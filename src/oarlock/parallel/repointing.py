"""Make an optimizer's groups and state follow its parameters to the tensors that this rank updates."""

from collections import defaultdict
from collections.abc import Mapping, Set
from types import MappingProxyType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from oarlock.errors import BadInput
from oarlock.parallel.fsdp import local
from oarlock.parallel.owners import Owners
from oarlock.shards import Span


def collect_states(
    optimizer: Optimizer,
    held: Mapping[str, Tensor],
    owners: Owners,
    rows: Mapping[str, Span | None],
    split: Set[str],
) -> dict[str, dict[str, Any]]:
    """Move the state that a constructor has made to the owners. Returns that of this rank's tensors."""
    states = {
        name: optimizer.state.pop(each)
        for name, each in held.items()
        if name in owners.owner and each in optimizer.state
    }
    found = {name: dict(state) for name, state in states.items() if name in owners.parts}
    shares: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, state in states.items():
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == held[name].shape:
                shares[key][name] = _rows_of(value, rows.get(name))
            elif isinstance(value, Tensor) and value.ndim and name in split:
                raise BadInput(
                    f"{type(optimizer).__name__} has made its {key} for this rank's slice of {name}; have it make "
                    "its state in step(), or use zero=3 in place of tp and ep"
                )
    for key, mine in shares.items():
        for name, whole in owners.collect(mine, mine.keys()).items():
            found[name][key] = whole.to(mine[name].dtype)
    return found


def _rows_of(value: Tensor, rows: Span | None) -> Tensor:
    return local(value)[slice(*rows)] if rows else local(value)


def repoint(
    optimizer: Optimizer, group: dict[str, Any], shares: Mapping[Tensor, tuple[Tensor, Span | None]]
) -> None:
    """Replace each parameter by this rank's share, which is some of its rows or all. Drop those without one."""
    # Some optimizers, such as Adagrad, make their state at once.
    states = {each: optimizer.state.pop(each) for each in group["params"] if each in optimizer.state}
    kept = [place for place, parameter in enumerate(group["params"]) if parameter in shares]
    for key in {"params", "param_names"} & group.keys():
        group[key] = [group[key][place] for place in kept]
    for parameter in group["params"]:
        share, rows = shares[parameter]
        # Some optimizers read a parameter's own attributes, such as a factor on its learning rate.
        vars(share).update({key: each for key, each in vars(parameter).items() if not key.startswith("_")})
        for key, value in states.get(parameter, {}).items():
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                value = _rows_of(value, rows).to(share.device, copy=True)
            optimizer.state[share][key] = value
    group["params"] = [shares[parameter][0] for parameter in group["params"]]


class StateByParameter(defaultdict[Any, Any]):
    """An optimizer's state, where a callback finds that of this rank's share under the model's own parameter."""

    shares: Mapping[Any, tuple[Tensor, Span | None]] = MappingProxyType({})

    def _key(self, key: Any) -> Any:
        return self.shares[key][0] if key in self.shares else key

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self._key(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(self._key(key), value)

    def __delitem__(self, key: Any) -> None:
        super().__delitem__(self._key(key))

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(self._key(key))

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(self._key(key), default)

    def pop(self, key: Any, *default: Any) -> Any:
        return super().pop(self._key(key), *default)
