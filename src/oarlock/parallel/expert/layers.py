"""Expert parallelism: each of `ep` data-parallel ranks holds some of every layer's experts.

The router, shared experts and the balancing loss stay the model's own code, on the rank's own tokens. Only the call
of the stacked experts is replaced, by `dispatch`.
"""

import re

from torch import nn

from oarlock.errors import BadInput
from oarlock.parallel.expert import adapters
from oarlock.parallel.expert.dispatch import dispatch_in, spans
from oarlock.parallel.expert.modules import Kind, find_experts
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.spec import first_names
from oarlock.shards import Region

_ANY_MODEL = "use --layout zero=3, which takes any model"
_WEIGHTS = re.compile(r"(gate_up|up|down)_proj(_bias)?|post_expert_norm\.weight")


class ExpertParallel:
    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._model, self._group, self._kinds = model, mesh.experts, find_experts(model)
        if not self._kinds:
            raise _no_experts(model, self._group.size)
        self.modules = list(self._kinds)
        """The names of the modules that hold experts."""
        self.regions: dict[str, Region] = {}
        """This rank's experts, for the first name of each of their parameters."""
        self._adapters = [each for path in self._kinds for each in adapters.wrappers_of(model, path)]
        first = first_names(model)
        for path, kind in self._kinds.items():
            _check(model, path, kind, self._group.size)
            mine = spans(kind.count, self._group.size)[self._group.rank]
            for name, weight in model.get_submodule(path).named_parameters(prefix=path):
                self.regions[first[name]] = Region.whole(weight.shape).take(0, [mine])

    def apply(self) -> None:
        for path, kind in self._kinds.items():
            dispatch_in(path, self._model.get_submodule(path), kind, self._group)
        for wrapper in self._adapters:
            adapters.pass_on(wrapper)


def _no_experts(model: nn.Module, ranks: int) -> BadInput:
    for name, module in model.named_modules():
        if name and "expert" in f"{type(module).__name__} {name.rpartition('.')[2]}".lower():
            return BadInput(
                f"ep={ranks} cannot split {name}, a {type(module).__name__}: it takes the stacked experts of "
                f"transformers' Mixtral, Qwen3-MoE and their kind, with their own forward; {_ANY_MODEL}"
            )
    return BadInput(
        f"ep={ranks} needs a mixture of experts, such as transformers' Mixtral or Qwen3-MoE, and finds no experts "
        f"in this {type(model).__name__}; leave ep out"
    )


def _check(model: nn.Module, path: str, kind: Kind, ranks: int) -> None:
    module = model.get_submodule(path)
    if kind.count < ranks:
        fix = f"use ep={kind.count} or less" if kind.count > 1 else "leave ep out"
        raise BadInput(f"ep={ranks} is more than the number of experts in {path}, {kind.count}; {fix}")
    if "forward" in vars(module):
        raise BadInput(f"{path} has a forward of its own, which ep would not run; {_ANY_MODEL}")
    for name, weight in module.named_parameters():
        if not (_WEIGHTS.fullmatch(name) and weight.ndim > 1 and len(weight) == kind.count):
            raise BadInput(
                f"ep cannot split {path}.{name}, which is not a plain weight for each of the {kind.count} experts; "
                f"{_ANY_MODEL}"
            )
