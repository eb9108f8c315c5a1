"""The forward pass of each kind of split layer: its own, between collectives.

torch.compile traces all of this. Nothing here may read a layer's name, or equal blocks could not share a graph.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from oarlock import torch_private
from oarlock.comm import traceable
from oarlock.comm.group import Group
from oarlock.parallel.logits.lazy import Logits, computed
from oarlock.parallel.logits.vocabulary import Vocabulary
from oarlock.parallel.tensor import ops
from oarlock.parallel.wrapping import Forward


class CopiedInputs:
    """Lets the layers that read one tensor, such as query, key and value, share one collective for its gradient."""

    def __init__(self) -> None:
        # Weak references could die at different times on different ranks, which would then run different sums.
        self._known: tuple[tuple[Tensor, int | None, Tensor], ...] = ()
        self._are_changed = False
        """The model changes such a tensor in place. Compiled code has no versions, so the first pass finds out."""

    def find(self, replicated: Tensor) -> Tensor | None:
        for known, version, copied in self._known:
            if known is replicated:
                if version is None or torch.compiler.is_compiling():
                    return None if self._are_changed else copied
                if version == torch_private.version(replicated):
                    return copied
                self._are_changed = True
        return None

    def keep(self, replicated: Tensor, copied: Tensor) -> None:
        if replicated.requires_grad:
            version = None if torch.compiler.is_compiling() else torch_private.version(replicated)
            self._known = ((replicated, version, copied), *self._known)

    def forget(self) -> None:
        self._known = ()

    def forgetting(self, forward: Forward) -> Forward:
        """Wrap the module around such layers, to forget its inputs afterwards. Kept, they would be graph outputs."""

        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return forward(*args, **kwargs)
            finally:
                self.forget()

        return run


@dataclass
class SplitSequence:
    """The state of sequence parallelism."""

    is_async: bool
    """Graphs take the form in which Inductor overlaps each collective with its matrix product."""
    length: int = 0
    """The length of the sequence that was last split. A slice does not tell it, since slices may differ by one."""
    is_in_block: bool = False


@dataclass
class Layer:
    """Each public method is the `forward` of one kind of layer."""

    forward: Forward
    size: int
    """The number of output features, or of an embedding's rows, before the split."""
    group: Group
    inputs: CopiedInputs
    has_siblings: bool
    is_transposed: bool
    is_plain: bool
    """Its `forward` is a product and a bias, and no more."""
    sequence: SplitSequence | None = None

    def _copy(self, replicated: Tensor) -> Tensor:
        if not (replicated.requires_grad and torch.is_grad_enabled()):
            return replicated
        if (copied := self.inputs.find(replicated)) is None:
            copied = ops.Copy.apply(replicated, self.group)
            if self.has_siblings:
                self.inputs.keep(replicated, copied)
        return copied

    def _product(self, module: Any, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, module.weight.T if self.is_transposed else module.weight)

    def column(self, module: Any, replicated: Tensor) -> Any:
        copied = self._copy(replicated)
        is_async = self.sequence is not None and self.sequence.is_async and torch.compiler.is_compiling()
        if is_async and self.is_plain and module.bias is not None:
            # Inductor fuses an all-gather with `mm`, and not with `addmm`.
            product = self._product(module, copied)
            return product + module.bias.to(product.dtype)
        return self.forward(module, copied)

    def head(self, module: nn.Module, replicated: Tensor) -> Any:
        mine, vocabulary = self.forward(module, self._copy(replicated)), Vocabulary(self.group, self.size)
        if torch.compiler.is_compiling():
            return vocabulary.join(mine)
        if isinstance(mine, Logits) and mine.whole is None:
            return mine.slice_of(vocabulary)
        return vocabulary.join(computed(mine, "tp"))

    def row(self, module: Any, mine: Tensor) -> Any:
        term = self._term(module, mine)
        if self.sequence is None:
            return _with_bias(module, ops.Sum.apply(term, self.group))
        self.sequence.length = term.shape[1]
        return _with_bias(module, traceable.reduce_scatter(term, self.group, 1))

    def row_whole(self, module: Any, replicated: Tensor) -> Any:
        term = self._term(module, ops.Split.apply(replicated, self.group, -1))
        return _with_bias(module, ops.Sum.apply(term, self.group))

    def _term(self, module: Any, mine: Tensor) -> Any:
        return self.forward(module, mine) if module.bias is None else self._product(module, mine)

    def embedding(self, module: Any, ids: Tensor) -> Any:
        vocabulary = Vocabulary(self.group, self.size)
        (places, mine), (start, stop), padding = vocabulary.locate(ids), vocabulary.span, module.padding_idx
        module.padding_idx = padding - start if padding is not None and start <= padding < stop else None
        try:
            rows = self.forward(module, places)
        finally:
            module.padding_idx = padding
        return vocabulary.sum(rows * mine.unsqueeze(-1))


def _with_bias(module: Any, total: Tensor) -> Tensor:
    return total if module.bias is None else total + module.bias.to(total.dtype)
