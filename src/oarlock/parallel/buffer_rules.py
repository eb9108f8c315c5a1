"""Learn from one forward pass how a model updates its buffers, and so how micro-batches' updates must be combined.

Averaging is right for a moving average of a batch's mean, and for what does not depend on the batch. It is wrong for
a count, a maximum or a queue. To tell them apart, each tensor is traced back to the buffers and the batch.
"""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from oarlock import torch_private
from oarlock.comm import stats
from oarlock.parallel.spec import tensors_of


class Rule(StrEnum):
    """How the changes that ranks make to one tensor are combined."""

    MEAN = "mean"
    SUM = "sum"
    MAX = "max"
    MIN = "min"
    ORDERED = "ordered"
    """The order of the samples matters, so ranks must change different elements, or agree."""
    UNKNOWN = "unknown"
    """No pass that changed it was watched. It is averaged if all of it changes, and is else `ORDERED`."""


_EXTREMES = dict.fromkeys(
    ["maximum", "fmax", "clamp_min", "max", "amax", "logical_or", "bitwise_or"], Rule.MAX
)
_EXTREMES |= dict.fromkeys(
    ["minimum", "fmin", "clamp_max", "min", "amin", "logical_and", "bitwise_and"], Rule.MIN
)
_ADDS_AT = {"index_add", "scatter_add"}
_MOVES = {"cat", "roll", "index_put", "index_copy", "index_fill", "scatter", "masked_scatter", "put"}
_SUMS = {"sum", "mm", "bincount", "histc", *_ADDS_AT}


@dataclass(frozen=True)
class _Origin:
    """What a tensor's values come from."""

    factors: Mapping[str, float | Rule] = field(default_factory=dict)
    """The buffers that it comes from, each with its factor if that is linear, or else the rule that would follow."""
    of_batch: bool = False
    is_total: bool = False
    """It is a sum over the samples, so grows with their number."""
    extreme: Rule | None = None
    """It is the samples' maximum, or their minimum."""
    is_reduced: bool = False
    """All that it has of the batch came through a collective, so it spans the ranks already."""


class BufferWatch(torch_private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, names: Iterable[str], samples: int) -> None:
        super().__init__()
        self._model, self._samples, tensors = model, max(1, samples), tensors_of(model)
        self._origins: Any = WeakIdKeyDictionary()
        self._buffers = {name: tensors[name] for name in names}
        self._names: Any = WeakIdKeyDictionary()
        for tensor in filter(_has_storage, tensors.values()):
            self._origins[tensor.untyped_storage()] = _Origin()
        for name, buffer in self._buffers.items():
            self._names[buffer.untyped_storage()] = name
            self._origins[buffer.untyped_storage()] = _Origin({name: 1.0})
        self._read_by_host: set[float] = set()

    def _origin(self, value: Any) -> _Origin:
        """Return a value's origin. A tensor that the pass has not made, and the model does not hold, is the batch."""
        if isinstance(value, Tensor):
            known = self._origins.get(value.untyped_storage()) if _has_storage(value) else _Origin()
            return known or _Origin(of_batch=True)
        return _Origin(of_batch=isinstance(value, int | float) and value in self._read_by_host)

    def _counts_samples(self, number: Any) -> bool:
        return isinstance(number, int | float) and abs(number) > 1 and number % self._samples == 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs := kwargs or {}))
        if not hasattr(operation, "overloadpacket") or operation.is_view:
            return result
        name = operation.overloadpacket.__name__.strip("_").removesuffix("_impl")
        if name == "local_scalar_dense" and self._origin(args[0]).of_batch and result not in (0, 1):
            self._read_by_host.add(result)
        if name == "resize":
            return result
        written = torch_private.changed_in_place(operation, args, kwargs)
        made = [each for each in torch_private.tree_flatten(result)[0] if _has_storage(each)]
        operands = torch_private.tree_flatten((args, {key: kwargs[key] for key in kwargs if key != "out"}))[0]
        origin = self._combined(
            name, args, kwargs, operands, max(map(Tensor.numel, made + written), default=0)
        )
        if torch_private.draws(operation, args, kwargs):
            origin = replace(origin, of_batch=True)
        if stats.current().inside or operation.namespace == "c10d":
            origin = replace(origin, is_reduced=True)
            written = operands if operation.namespace == "c10d" else written
        if name == "split_with_sizes_copy":  # FSDP fills in the weights
            origin = _Origin()
        for tensor in filter(_has_storage, written):
            self._note_write(tensor, origin, replaces=name in ("copy", "fill"))
        for tensor in made:
            if not any(tensor is each for each in written):
                self._origins[tensor.untyped_storage()] = origin
        return result

    def _combined(self, name: str, args: Any, kwargs: Any, operands: list[Any], size: int) -> _Origin:
        if name in ("copy", "fill", "clone", "to_copy"):
            return self._origin(args[name in ("copy", "fill")])
        origins = [self._origin(each) for each in operands]
        is_element_wise = all(each.numel() <= size for each in operands if isinstance(each, Tensor))
        adds_count = name in ("add", "sub") and self._counts_samples(args[1])
        of_batch = adds_count or any(each.of_batch for each in origins)
        # Division makes a mean of it.
        stays_total = is_element_wise and name != "div" and any(each.is_total for each in origins)
        return _Origin(
            {
                buffer: self._factor(name, buffer, args, kwargs, origins)
                for each in origins
                for buffer in each.factors
            },
            of_batch,
            of_batch and (name in _SUMS or stays_total),
            None if is_element_wise else _EXTREMES.get(name),
            any(each.of_batch for each in origins)
            and all(each.is_reduced for each in origins if each.of_batch),
        )

    def _factor(self, name: str, buffer: str, args: Any, kwargs: Any, origins: list[_Origin]) -> float | Rule:
        first, second, *_ = *(each.factors.get(buffer, 0.0) for each in origins), 0.0
        if name in _ADDS_AT or (name == "index_put" and args[3:4] == (True,)):
            return first or Rule.MEAN
        if name in _MOVES or Rule.ORDERED in (first, second):
            return Rule.ORDERED
        if name in _EXTREMES and len(args) == 2 and isinstance(args[1], Tensor):
            return _EXTREMES[name] if {first, second} <= {0.0, 1.0, _EXTREMES[name]} else Rule.MEAN
        if isinstance(first, float) and isinstance(second, float):
            if name in ("add", "sub"):
                return first + second * float(kwargs.get("alpha", 1)) * (1 if name == "add" else -1)
            if name in ("mul", "div") and isinstance(args[1], int | float) and args[1]:
                return first * args[1] if name == "mul" else first / args[1]
        return Rule.MEAN

    def _note_write(self, target: Tensor, origin: _Origin, replaces: bool) -> None:
        if buffer := self._names.get(storage := target.untyped_storage()):
            is_part = target.numel() < self._buffers[buffer].numel()
            has_row_per_sample = any(size % self._samples == 0 for size in target.shape)
            if replaces and is_part and has_row_per_sample:
                origin = replace(origin, factors={**origin.factors, buffer: Rule.ORDERED})
            elif is_part and self._origins[storage].factors.get(buffer) is Rule.ORDERED:
                origin = self._origins[storage]
        self._origins[storage] = origin

    def rules(self) -> dict[str, Rule]:
        """After the pass: the rule of each buffer whose new value depends on the batch."""
        origins = {name: self._origin(self._model.get_buffer(name)) for name in self._buffers}
        of_batch = {name: origin for name, origin in origins.items() if origin.of_batch}
        sums = {name for name, origin in of_batch.items() if origin.factors.get(name) == 1}
        return {name: _rule(name, origin, sums) for name, origin in of_batch.items()}


def _rule(name: str, origin: _Origin, sums: Set[str]) -> Rule:
    factor, module = origin.factors.get(name, 0.0), name.rpartition(".")[0]
    if name in sums:
        return Rule.ORDERED if origin.is_reduced else Rule.SUM
    if isinstance(factor, Rule) and factor is not Rule.MEAN:
        return factor
    if origin.extreme and not factor:
        return origin.extreme
    # A function of a total or a count, such as a codebook or Welford's mean, is not the mean of its ranks' values.
    uses_count = any(other.rpartition(".")[0] == module for other in sums & origin.factors.keys())
    return Rule.ORDERED if origin.is_total or uses_count else Rule.MEAN


def _has_storage(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
