"""Split a tensor along its sequence, and gather it again only if anything but the next block needs it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock import torch_private
from oarlock.comm.group import Group
from oarlock.errors import BadInput
from oarlock.parallel.grad_sync import GradSync
from oarlock.parallel.torch_functions import METADATA, name_of

ADVICE = "leave out cp, and save memory by --recompute full"


class Parts(NamedTuple):
    """How one call of a block divides its sequences."""

    group: Group
    lengths: tuple[int, ...]

    @property
    def length(self) -> int:
        return self.lengths[self.group.rank]

    @property
    def start(self) -> int:
        return sum(self.lengths[: self.group.rank])

    def mine(self, whole: Tensor, dim: int) -> Tensor:
        """Return this rank's part of a tensor, as a copy, so that backward does not keep the whole tensor alive."""
        if isinstance(whole, Ungathered):
            if whole.whole is None and whole.parts == self and dim % whole.ndim == whole.ndim - 2:
                return whole.part
            whole = whole.gathered()
        return whole.narrow(dim, self.start, self.length).clone()

    def gather(self, part: Tensor, dim: int = -2) -> Tensor:
        whole: Tensor = Gather.apply(part, self, dim, False)
        return whole

    def gather_later(self, part: Tensor) -> Tensor:
        """Return a tensor that all-gathers `part` only when an operation needs its values."""
        ungathered: Ungathered = Gather.apply(part, self, -2, True)
        ungathered.part, ungathered.parts = part, self
        return ungathered


class Gather(torch.autograd.Function):
    """All-gather parts of unequal lengths. Each rank has a term of the gradient, so backward is a reduce-scatter.

    Unlike `traceable.all_gather`, it takes any lengths and can be deferred, and `check_escapes` finds it by its name.
    """

    @staticmethod
    def forward(context: Any, part: Tensor, parts: Parts, dim: int, later: bool) -> Tensor:
        context.parts, context.dim = parts, dim

        def shape(length: int) -> list[int]:
            sizes = list(part.shape)
            sizes[dim] = length
            return sizes

        if later:
            empty: Tensor = torch_private.tensor_without_values(
                Ungathered, shape(sum(parts.lengths)), part.dtype, part.device, False
            )
            return empty
        chunks = [part.new_empty(shape(length)) for length in parts.lengths]
        chunks[parts.group.rank].copy_(part)
        parts.group.all_gather(chunks)
        return torch.cat(chunks, dim)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        if not GradSync.passes_running:
            raise BadInput(
                f"the task takes a gradient through the model's blocks in its forward() or loss(), and under cp each "
                f"rank would get only a term of that; {ADVICE}"
            )
        group, lengths = context.parts
        terms = [
            each.clone(memory_format=torch.contiguous_format)
            for each in gradient.split(list(lengths), context.dim)
        ]
        group.reduce_scatter(terms)
        return terms[group.rank], None, None, None


class Ungathered(Tensor):
    """A block's output. It has the whole sequence's shape, and the first operation on it gathers the values.

    All ranks run the same code between blocks, so they gather together.
    """

    part: Tensor
    parts: Parts
    whole: Tensor | None = None

    def gathered(self) -> Tensor:
        if self.whole is None:
            with torch.enable_grad():
                self.whole = self.parts.gather(self.part)
        return self.whole

    @classmethod
    @torch_private.never_compiled  # type: ignore[untyped-decorator]
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(function) in METADATA:
            with torch_private.without_subclasses():
                return function(*args, **kwargs or {})
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = gathered((args, kwargs or {}))
        return operation(*args, **kwargs)


def gathered(value: Any) -> Any:
    """Return `value` with each `Ungathered` tensor in it gathered."""
    if not any(isinstance(each, Ungathered) for each in torch_private.tree_flatten(value)[0]):
        return value
    return torch_private.tree_map_only(Ungathered, Ungathered.gathered, value)
