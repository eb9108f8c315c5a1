"""Give code that reads a sharded weight outside its own module the whole tensor, and keep what a pass writes into it.

A penalty in the loss reads weights so, and a teacher's moving average writes them. Each is gathered at its first use
in a pass, and its gradient is summed at the end of the step. Under `tp`, only the loss and the metrics get whole
weights, since the model's own code expects slices.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from oarlock import torch_private
from oarlock.comm.group import Group
from oarlock.errors import BadInput, listing
from oarlock.parallel.drift import checksum
from oarlock.parallel.fsdp import FSDP, local
from oarlock.parallel.tensor import ops
from oarlock.parallel.tensor.layers import TensorParallel
from oarlock.parallel.weight_writes import WeightWrites
from oarlock.parallel.wrapping import Forward, wrap_forward

_OF_KIND = {
    "dtype",
    "device",
    "requires_grad",
    "requires_grad_",
    "grad",
    "grad_fn",
    "is_leaf",
    "layout",
    "ndim",
    "dim",
}
_OF_KIND |= {
    "is_floating_point",
    "is_complex",
    "element_size",
    "__hash__",
    "_version",
    "_base",
    "register_hook",
}
_OF_SIZE = {"shape", "size", "numel", "nelement", "__len__", "stride", "data_ptr", "untyped_storage"}
_TAKES_ONLY_KIND = {"to", "type_as"}
_DIFFERENTIATES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name in ("__get__", "__set__") else name


class WholeWeights(TorchFunctionMode):
    def __init__(
        self,
        model: nn.Module,
        tensor: TensorParallel | None,
        fsdp: FSDP | None,
        group: Group,
        used: Callable[[str], None],
    ) -> None:
        """`group` is the ranks that share the weights. `used` is told of each gradient that arrives."""
        super().__init__()
        self._tensor, self._fsdp, self._group, self._used = tensor, fsdp, group, used
        self._sharded: dict[int, str] = {}
        self._split: dict[int, str] = {}
        self._gathered: dict[str, Tensor] = {}
        self._joined: dict[str, Tensor] = {}
        self._in_loss, self._sums = False, list[tuple[str, int]]()
        self.is_needed = False
        """The model's forward pass needs this, and not only the loss."""
        self.was_needed = False
        """The model or the loss has needed this."""
        self.writes = WeightWrites(fsdp.gathered if fsdp else {})
        self._reads = WeightWrites({})
        self._reads.written = self.writes.written
        if tensor:
            seen = {**dict(model.named_parameters()), **(fsdp.gathered if fsdp else {})}
            self._split = {
                id(seen[name]): name for name in (*tensor.regions, *tensor.partial) if name in seen
            }
            wrap_forward(model, self._with_slices)
        if fsdp:
            self._sharded = {id(each): name for name, each in fsdp.parameters.items()}
            for name, original in fsdp.originals.items():
                # The task or a module has kept a reference, which FSDP would leave at its first values.
                self._sharded[id(original)] = name
                weakref.finalize(original, self._sharded.pop, id(original), None)
            for unit, names in fsdp.units.items():
                unit.register_forward_pre_hook(partial(self._before_unit, names), prepend=True)
                unit.register_forward_hook(partial(self._after_unit, names), prepend=True)

    def _with_slices(self, forward: Forward) -> Forward:
        """Wrap the model's `forward` so that it sees slices, even when the loss calls the model again."""

        def run(*args: Any, **kwargs: Any) -> Any:
            was_in_loss, self._in_loss = self._in_loss, False
            try:
                return forward(*args, **kwargs)
            finally:
                self._in_loss = was_in_loss

        return run

    @contextmanager
    def in_pass(self, first: bool) -> Iterator[None]:
        """Surround the task's forward pass and loss. After the `first`, only models that need it are intercepted."""
        with (
            self.writes.watching() if first and self._fsdp else nullcontext(),
            self._reads.watching() if first and self._fsdp else nullcontext(),
            self if self._fsdp and (first or self.is_needed) else nullcontext(),
        ):
            try:
                yield
            except RuntimeError as error:
                if type(error) is not RuntimeError or "DTensor" not in str(error):
                    raise
                raise BadInput(
                    "the model reads a sharded weight outside its own block, and did not in the first step, which "
                    "finds such reads; read it in every step, or return oarlock.Splits(blocks=[]), or use zero=1"
                ) from error
            self._release(list(self._gathered))
        self._joined.clear()

    def in_loss(self, function: Callable[..., Any], is_compiled: Callable[[], bool]) -> Callable[..., Any]:
        """Wrap the task's loss or metrics to see whole weights. They have few operations, so this is cheap."""

        def run(*args: Any) -> Any:
            if is_compiled():
                return function(*args)
            self._in_loss = True
            try:
                with self:
                    return function(*args)
            finally:
                self._in_loss = False

        return run

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if self._fsdp and function in _DIFFERENTIATES:
            self.is_needed, self.was_needed = self.is_needed or not self._in_loss, True
            with self._fsdp.holding():
                return function(*args, **kwargs)
        if (name := _name_of(function)) in _OF_KIND or name.startswith("is_"):
            return function(*args, **kwargs)
        sharded = {} if name in _OF_SIZE and not self._split else self._sharded
        known = (sharded, self._split) if self._in_loss else () if name in _OF_SIZE else (sharded,)
        leaves = args[:1] if name in _TAKES_ONLY_KIND else torch_private.tree_flatten((args, kwargs))[0]
        if any(id(leaf) in each for each in known for leaf in leaves):
            self.is_needed, self.was_needed = self.is_needed or not self._in_loss, True
            with torch_private.without_torch_function():
                args, kwargs = torch_private.tree_map_only(Tensor, self._whole, (args, kwargs))
        return function(*args, **kwargs)

    def _whole(self, tensor: Tensor) -> Tensor:
        if name := self._sharded.get(id(tensor)):
            tensor = self._gather(name)
        name = name or self._split.get(id(tensor))
        if not (name and self._in_loss and self._tensor):
            return tensor
        if name not in self._tensor.regions:
            # The ranks' gradients of a partial weight are summed, and each has all of the loss's own term.
            is_summed = name in self._tensor.partial and tensor.requires_grad
            return ops.Replicate.apply(tensor, self._tensor.group) if is_summed else tensor
        if name not in self._joined:
            region = self._tensor.regions[name]
            with torch.enable_grad():
                padded = tensor.new_zeros(region.shape)
                for there, here in region.boxes():
                    padded[there] = tensor[here]
                self._joined[name] = ops.Sum.apply(padded, self._tensor.group)
        return self._joined[name]

    def _gather(self, name: str) -> Tensor:
        fsdp = self._fsdp
        assert fsdp
        if fsdp.is_gathered(name):
            return fsdp.gathered[name]
        if name not in self._gathered:
            self._gathered[name] = whole = fsdp.gather(name)
            self._reads.add(name, whole)
            if fsdp.parameters[name].requires_grad:
                whole.requires_grad_().register_post_accumulate_grad_hook(partial(self._arrived, name))
        return self._gathered[name]

    def _arrived(self, name: str, whole: Tensor) -> None:
        assert self._fsdp and whole.grad is not None
        self._fsdp.add_gradient(name, whole.grad)
        whole.grad = None
        self._used(name)

    def _before_unit(self, names: list[str], *_: Any) -> None:
        if self._gathered:
            self._release([name for name in names if name in self._gathered])

    def _after_unit(self, names: list[str], *_: Any) -> None:
        """Save what the pass wrote into a unit's weights before they are freed. Recomputation only repeats a change."""
        assert self._fsdp
        if not torch_private.in_backward():
            self.writes.look(names)
            if self.writes.written:
                self._keep({name: self._fsdp.gathered[name] for name in names})
        self.writes.remember(names)

    def _release(self, names: list[str]) -> None:
        self._reads.look(names)
        self._keep({name: self._gathered.pop(name) for name in names})
        for name in names:
            self._reads.remove(name)

    def _keep(self, wholes: Mapping[str, Tensor]) -> None:
        """Copy this rank's rows of each written weight into its shard."""
        fsdp = self._fsdp
        written = {name: each for name, each in wholes.items() if name in self.writes.written}
        with torch_private.without_torch_function():
            for name, whole in written.items():
                assert fsdp
                if whole.dtype != (shard := local(fsdp.parameters[name])).dtype:
                    raise BadInput(
                        f"the forward pass changes {name} in place, where zero=2 and zero=3 have it in half "
                        "precision; leave its module out of the blocks in splits(), or use zero=1"
                    )
                shard.detach().copy_(whole.detach()[slice(*fsdp.rows(name))])
            self._sums += zip(written, checksum(written.values()), strict=True)

    def check_writes(self) -> None:
        """Check that all ranks wrote the same values, since each keeps only its own rows. All call it together."""
        mine, self._sums = self._sums, []
        if not self._group.agree(mine):
            everyones = [set(map(tuple, each)) for each in self._group.all_gather_json(mine)]
            raise BadInput(
                f"each rank sets {_names(set.union(*everyones) - set.intersection(*everyones))} from its own samples, "
                "and zero=2 and zero=3 would mix their values; compute it from oarlock.comm.all_gather of the samples, "
                "or set it in model(), or, if samples change different elements, use zero=1"
            )


def _names(sums: Iterable[tuple[Any, ...]]) -> str:
    return listing(sorted({name for name, _ in sums}))
