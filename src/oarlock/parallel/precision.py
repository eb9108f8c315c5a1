"""Which dtype each part of training has.

Half precision is autocast over float32 master weights. Two things go beyond autocast: FSDP gathers the blocks' weight
matrices in half precision, and the experts of a mixture compute in it, although autocast leaves `grouped_mm` alone.
"""

import itertools
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from oarlock import seeds, torch_private, transformers_private
from oarlock.config.training import Precision
from oarlock.parallel.expert.modules import find_experts
from oarlock.parallel.spec import is_within
from oarlock.parallel.wrapping import Forward, wrap_forward

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
_SMALL_SHARE = 1 / 64


@dataclass(frozen=True)
class PrecisionPolicy:
    name: Precision
    master: torch.dtype
    """The dtype of the trainable weights, the optimizer's state and the batch."""
    half: torch.dtype | None
    """The dtype of matrix products, under autocast. None computes in `master`."""
    reduce: torch.dtype
    """The dtype of gradients while ranks sum them."""

    @classmethod
    def of(cls, name: Precision) -> Self:
        master = torch.float64 if name == "fp64" else torch.float32
        return cls(name, master, _HALF.get(name), reduce=master)

    @property
    def scales_loss(self) -> bool:
        return self.half == torch.float16

    def stored_dtype(self, tensor: Tensor) -> torch.dtype:
        """Trainable weights are never half precision. Frozen ones stay so, if that is how they are computed."""
        is_widened = tensor.is_floating_point() and (tensor.requires_grad or tensor.dtype != self.half)
        return self.master if is_widened else tensor.dtype

    def cast(self, model: nn.Module) -> None:
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            if (dtype := self.stored_dtype(tensor)) != tensor.dtype:
                tensor.data = tensor.data.to(dtype)
        loop_over_float64_experts(model)

    def autocast(self, device: torch.device, cache: bool = True) -> AbstractContextManager[Any]:
        return torch.autocast(device.type, self.half, cache_enabled=cache) if self.half else nullcontext()


def own_precision(model: nn.Module) -> Precision:
    return "fp64" if any(parameter.dtype == torch.float64 for parameter in model.parameters()) else "fp32"


def half_tensors(model: nn.Module) -> dict[str, torch.dtype]:
    tensors = itertools.chain(model.named_parameters(), model.named_buffers())
    return {name: tensor.dtype for name, tensor in tensors if tensor.dtype in _HALF.values()}


def gathered_in_half(model: nn.Module, unit: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of an FSDP unit's parameters that are gathered in half precision. Empty if it keeps the master dtype.

    FSDP takes one dtype a unit, so the others stay replicated: vectors, which autocast would not round, and the
    smallest matrices, such as a router's, as long as they add up to a tiny share.
    """
    small, matrices = _SMALL_SHARE * sum(each.numel() for each in unit.values()), set()
    for name in sorted((name for name in unit if unit[name].ndim > 1), key=lambda name: unit[name].numel()):
        if (small := small - unit[name].numel()) < 0:
            matrices.add(name)
    owners = (model.get_submodule(name.rpartition(".")[0]) for name in matrices)
    # An embedding would sum its rows' gradients in half precision.
    if any(isinstance(owner, nn.RNNBase | nn.Embedding | nn.EmbeddingBag) for owner in owners):
        return {}
    if not all(each.is_floating_point() for each in unit.values()):
        return {}
    return {name: each for name, each in unit.items() if name in matrices}


class WeightCasts:
    """Runs modules with some of their weights cast to another dtype. Gradients flow back through the casts.

    The casts lie outside a block's compiled graph and inside its recomputation.
    """

    def __init__(
        self, model: nn.Module, sites: Collection[str], policy: PrecisionPolicy, device: torch.device
    ) -> None:
        """`sites` are the modules around whose `forward` the casts are made."""
        self._policy, self._device = policy, device
        self._casts: dict[str, dict[str, torch.dtype]] = {site: {} for site in sites}
        self._to_watch: Mapping[str, Mapping[str, Tensor]] = {}
        for site in sites:
            wrap_forward(model.get_submodule(site), partial(self._wrap, site))

    def add(self, name: str, dtype: torch.dtype) -> None:
        for site, casts in self._casts.items():
            if is_within(name, site):
                casts[name.removeprefix(f"{site}.")] = dtype

    @contextmanager
    def watching(self, gathered: Mapping[str, Mapping[str, Tensor]]) -> Iterator[None]:
        """Watch an eager pass for gathered weights that are needed in the master dtype, and cast those from then on."""
        self._to_watch = gathered
        try:
            yield
        finally:
            self._to_watch = {}

    def _wrap(self, site: str, forward: Forward) -> Forward:
        casts = self._casts[site]

        def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not (casts or site in self._to_watch):
                return forward(module, *args, **kwargs)
            with _cast(module, casts), self._finding_wide_uses(site):
                return forward(module, *args, **kwargs)

        return run

    @contextmanager
    def _finding_wide_uses(self, site: str) -> Iterator[None]:
        if site not in self._to_watch:
            yield
            return
        with _FindWideUses(self._to_watch[site], self._policy, self._device) as watch:
            yield
        for name in watch.found:
            self.add(name, self._policy.master)


@contextmanager
def _cast(module: nn.Module, dtypes: Mapping[str, torch.dtype]) -> Iterator[None]:
    with ExitStack() as undo:
        for name, dtype in dtypes.items():
            path, _, attribute = name.rpartition(".")
            weight = getattr(owner := module.get_submodule(path), attribute)
            if not isinstance(weight, DTensor):
                original = torch_private.swap(owner, attribute, weight.to(dtype))
                undo.callback(torch_private.swap, owner, attribute, original)
        yield


class _FindWideUses(TorchFunctionMode):
    """Gives an operation a gathered half-precision weight in the master dtype, if it needs that, and notes the weight.

    It does where the model has switched autocast off, as a router may, or where it would fail on mixed dtypes.
    """

    def __init__(self, weights: Mapping[str, Tensor], policy: PrecisionPolicy, device: torch.device) -> None:
        super().__init__()
        self._names = {id(each): name for name, each in weights.items()}
        self._policy, self._device = policy, device
        self.found: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, called = kwargs or {}, getattr(function, "__name__", "")
        operands = [
            each for each in torch_private.tree_flatten((args, kwargs))[0] if isinstance(each, Tensor)
        ]
        names = {name for each in operands if (name := self._names.get(id(torch_private.base_of(each))))}
        if not names or called in ("__set__", "grad", "backward"):
            return function(*args, **kwargs)
        is_mixed = any(each.dtype == self._policy.master for each in operands)
        if torch.is_autocast_enabled(self._device.type) and (
            not is_mixed or self._works(function, args, kwargs)
        ):
            return function(*args, **kwargs)
        # An operation in place must still write into its own first argument.
        kept = int(called == "__setitem__" or (called.endswith("_") and not called.endswith("__")))
        rest, kwargs = torch_private.tree_map_only(Tensor, self._widened, (args[kept:], kwargs))
        self.found |= names
        return function(*args[:kept], *rest, **kwargs)

    def _works(self, function: Any, args: Any, kwargs: Any) -> bool:
        """Try the operation on copies, outside autograd: recomputation would miss what a failed one had saved."""
        with torch.no_grad(), seeds.generators_preserved(self._device):
            args, kwargs = torch_private.tree_map_only(Tensor, torch.clone, (args, kwargs))
            try:
                function(*args, **kwargs)
            except RuntimeError:
                return False
        return True

    def _widened(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._policy.master) if tensor.dtype == self._policy.half else tensor


def expert_weights(model: nn.Module) -> list[str]:
    """The stacked matrices of Hugging Face's mixtures, which compute in whatever dtype those have."""
    return [
        f"{path}.{name}"
        for path, module in model.named_modules()
        if hasattr(module, "num_experts") and type(module).__module__.startswith("transformers.")
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3 and _is_aligned(weight.shape[1:])
    ]


def loop_over_float64_experts(model: nn.Module) -> None:
    """Make Hugging Face's float64 experts run as a loop, since their default `grouped_mm` has no float64."""
    for experts in map(model.get_submodule, find_experts(model)):
        if own_precision(experts) == "fp64":
            transformers_private.loop_over_experts(experts)


def _is_aligned(sizes: Collection[int]) -> bool:
    """`grouped_mm` needs rows of a multiple of 16 bytes."""
    return all(size % 8 == 0 for size in sizes)


_rules: "weakref.WeakValueDictionary[str, torch.library.Library]" = weakref.WeakValueDictionary()


def autocast_grouped_mm(device: torch.device) -> object:
    """Teach autocast to cast the operands of `grouped_mm`, for as long as anyone keeps the result."""
    key = "AutocastCUDA" if device.type == "cuda" else "AutocastCPU"
    if (rule := _rules.get(key)) is None and not torch_private.has_kernel("aten::_grouped_mm", key):
        _rules[key] = rule = torch.library.Library("aten", "IMPL")
        rule.impl("_grouped_mm", partial(_grouped_mm_in_half, device.type), key)
    return rule


def _grouped_mm_in_half(device: str, rows: Tensor, matrices: Tensor, *args: Any, **kwargs: Any) -> Any:
    half = torch.get_autocast_dtype(device)
    with torch.autocast(device, enabled=False):
        if matrices.ndim == 3 and _is_aligned(matrices.shape[1:]):
            rows, matrices = rows.to(half), matrices.to(half)
        return torch_private.grouped_mm(rows, matrices, *args, **kwargs)
