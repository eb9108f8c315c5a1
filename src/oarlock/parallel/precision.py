"""Which dtype each part of training has.

Half precision is autocast over float32 master weights. Two things go beyond autocast: FSDP gathers weight matrices
in half precision, and the experts of a mixture compute in it, although autocast leaves `grouped_mm` alone.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from oarlock import seeds, torch_private
from oarlock.config.training import Precision
from oarlock.parallel.spec import is_within
from oarlock.parallel.wrapping import Forward, wrap_forward

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
_MATRIX_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding)
_SMALL_SHARE = 1 / 64


@dataclass(frozen=True)
class PrecisionPolicy:
    name: Precision
    master: torch.dtype
    """Of the trainable weights, the optimizer's state and the batch."""
    half: torch.dtype | None
    """Of matrix products, under autocast. None computes in `master`."""
    reduce: torch.dtype
    """Of gradients while ranks sum them."""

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

    def autocast(self, device: torch.device, cache: bool = True) -> AbstractContextManager[Any]:
        return torch.autocast(device.type, self.half, cache_enabled=cache) if self.half else nullcontext()


def own_precision(model: nn.Module) -> Precision:
    return "fp64" if any(parameter.dtype == torch.float64 for parameter in model.parameters()) else "fp32"


def half_tensors(model: nn.Module) -> dict[str, torch.dtype]:
    tensors = itertools.chain(model.named_parameters(), model.named_buffers())
    return {name: tensor.dtype for name, tensor in tensors if tensor.dtype in _HALF.values()}


def gathered_in_half(model: nn.Module, unit: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of an FSDP unit's parameters that are worth gathering in half precision.

    The others (norms, biases, small tables) are a tiny share, and autocast would not round most of them. FSDP takes
    one dtype a unit, so they stay replicated in the master dtype. Empty if the unit should keep that dtype.
    """
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in unit}
    if any(
        isinstance(owners[name], nn.RNNBase) or not each.is_floating_point() for name, each in unit.items()
    ):
        return {}
    small = _SMALL_SHARE * sum(each.numel() for each in unit.values())
    return {
        name: each
        for name, each in unit.items()
        if each.ndim > 1 and (isinstance(owners[name], _MATRIX_LAYERS) or each.numel() > small)
    }


class WeightCasts:
    """Runs modules with some of their weights cast to another dtype. Gradients flow back through the casts.

    The casts lie outside a block's compiled graph and inside its recomputation.
    """

    def __init__(self, model: nn.Module, sites: Collection[str]) -> None:
        """`sites` are the modules around whose `forward` the casts are made."""
        self._model, self._sites = model, sites
        self._casts: dict[str, dict[str, torch.dtype]] = defaultdict(dict)
        for site in sites:
            wrap_forward(model.get_submodule(site), partial(self._wrap, site))

    def add(self, name: str, dtype: torch.dtype, whole_pass: bool = False) -> None:
        """With `whole_pass`, also for code outside the sites, which `applied(model, "")` covers."""
        for site in self._sites:
            if is_within(name, site):
                self._casts[site][name.removeprefix(f"{site}.")] = dtype
        if whole_pass:
            self._casts[""][name] = dtype

    def _wrap(self, site: str, forward: Forward) -> Forward:
        casts = self._casts[site]

        def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not casts:
                return forward(module, *args, **kwargs)
            with self.applied(module, site):
                return forward(module, *args, **kwargs)

        return run

    @contextmanager
    def applied(self, module: nn.Module, site: str) -> Iterator[None]:
        originals = []
        try:
            for name, dtype in self._casts[site].items():
                path, _, attribute = name.rpartition(".")
                weight = getattr(owner := module.get_submodule(path), attribute)
                if not isinstance(weight, DTensor):
                    originals.append(
                        (owner, attribute, torch_private.swap(owner, attribute, weight.to(dtype)))
                    )
            yield
        finally:
            for original in reversed(originals):
                torch_private.swap(*original)


class FindWideUses(TorchFunctionMode):
    """Finds the gathered half-precision weights that the model needs in the master dtype.

    A router that switches autocast off is the usual case. Its operation would fail on the mixed dtypes, and gets wide
    operands instead. `found` then names the weight, to be cast in all later passes.
    """

    def __init__(self, weights: Mapping[str, Tensor], policy: PrecisionPolicy, device: torch.device) -> None:
        super().__init__()
        self._names = {id(each): name for name, each in weights.items() if each.dtype == policy.half}
        self._policy, self._device = policy, device
        self.found: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = [
            each for each in torch_private.tree_flatten((args, kwargs))[0] if isinstance(each, Tensor)
        ]
        names = {name for each in operands if (name := self._names.get(id(torch_private.base_of(each))))}
        is_mixed = names and any(each.dtype == self._policy.master for each in operands)
        if not is_mixed or self._works(function, args, kwargs):
            return function(*args, **kwargs)
        # An operation in place must still write into its own first argument.
        kept = int(getattr(function, "__name__", "").endswith("_"))
        rest, kwargs = torch_private.tree_map_only(Tensor, self._widened, (args[kept:], kwargs))
        self.found |= names
        return function(*args[:kept], *rest, **kwargs)

    def _works(self, function: Any, args: Any, kwargs: Any) -> bool:
        """A trial on copies, outside autograd: recomputation would miss what a failed operation had saved."""
        if function in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            return True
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
