"""A callback sees this rank's shard of a weight. Refuse one that would then not do what it does in a plain loop."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from oarlock.errors import BadInput, listing
from oarlock.parallel.drift import checksum
from oarlock.parallel.fsdp import local
from oarlock.parallel.model import ParallelModel
from oarlock.parallel.weight_writes import WeightWrites
from oarlock.torch_private import tree_flatten, without_torch_function

_OF_SHARDS = re.compile(
    "DTensor|Sharding propagation|invalid python storage|size of tensor|expanded size|size mismatch"
    "|single memory location"
)
_REDUCE = "norm normalize renorm vector_norm matrix_norm sum mean max min amax amin std var median quantile"
_REDUCTIONS = frozenset(f"{_REDUCE} topk kthvalue sort argsort softmax matmul mm svd qr".split())


@contextmanager
def checked(model: ParallelModel, is_early: bool) -> Iterator[None]:
    """Check the callbacks that run inside, on all ranks. The ranks compare their writes only in `is_early` steps."""
    writes = WeightWrites(model.fsdp.parameters) if model.fsdp and is_early else None
    with ExitStack() as contexts:
        if writes:
            contexts.enter_context(writes.watching())
        if model.split:
            contexts.enter_context(_SliceCheck(model).watching())
        try:
            yield
        except RuntimeError as error:
            if not (model.is_sharded and type(error) is RuntimeError and _OF_SHARDS.search(str(error))):
                raise
            raise BadInput(
                f"a callback failed ({str(error).splitlines()[0][:200]}), and under {model.mesh.layout} it sees "
                "only this rank's shard of each weight; use dp or zero=1, or engine.export()"
            ) from error
    if writes:
        writes.look()
        everyones = list(map(set, model.mesh.copies.all_gather_json(sorted(writes.written))))
        if lone := set.union(*everyones) - set.intersection(*everyones):
            raise BadInput(
                f"a callback changes {listing(sorted(lone))} on some ranks only, and each has just a shard of that; "
                "make the change on every rank"
            )


class _SliceCheck(TorchFunctionMode):
    """Refuses a weight change after a reduction over a slice of `tp` or `ep`, which unlike a DTensor is local."""

    def __init__(self, model: ParallelModel) -> None:
        super().__init__()
        self._model = model
        self._slices: Any = WeakTensorKeyDictionary()
        self._reduced: str | None = None
        self._before: list[int] = []

    def _bits(self) -> list[int]:
        with without_torch_function():
            return checksum(map(local, self._model.module.parameters()))

    @contextmanager
    def watching(self) -> Iterator[None]:
        for name in self._model.split:
            self._slices[self._model.module.get_parameter(name)] = name
        with self:
            yield
        if self._reduced and self._bits() != self._before:
            axis = self._model.shardings[self._reduced].split_along[0]
            raise BadInput(
                f"a callback reduces {self._reduced} and then changes weights, but under {axis} each rank has only a "
                f"slice of that; {'drop its rule' if axis == 'tp' else 'leave ep out'}, or use zero=3"
            )

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._model.in_pass:
            return function(*args, **kwargs)
        tensors = (each for each in tree_flatten(args)[0] if isinstance(each, Tensor))
        if (source := next((each for each in tensors if each in self._slices), None)) is None:
            return function(*args, **kwargs)
        name, operation = (
            self._slices[source],
            getattr(function, "__name__", "").strip("_").removeprefix("linalg_"),
        )
        region, dim = self._model.shardings[name].region, kwargs.get("dim")
        assert region
        # renorm's `dim` is the one that it keeps.
        if isinstance(dim, int) and source.ndim == len(region.shape) and operation != "renorm":
            crosses_ranks = region.local_shape[dim] != region.shape[dim]
        else:
            crosses_ranks = True
        if operation in _REDUCTIONS and crosses_ranks and not self._reduced:
            self._reduced, self._before = name, self._bits()
        if isinstance(result := function(*args, **kwargs), Tensor) and result.numel() == source.numel():
            self._slices[result] = name
        return result
