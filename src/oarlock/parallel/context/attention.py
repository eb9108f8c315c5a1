"""Attention on a split sequence, as in DeepSpeed-Ulysses.

An all-to-all turns all heads of a part of the sequence into some heads of all of it, the model's own attention function
runs with its own whole mask, and a second all-to-all turns the result back. It works at transformers' attention
interface, and at `scaled_dot_product_attention` for any other model.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from oarlock import torch_private
from oarlock.comm import traceable
from oarlock.errors import BadInput
from oarlock.parallel.context.rng import RANDOM_FUNCTIONS
from oarlock.parallel.context.sequence import Parts
from oarlock.parallel.wrapping import Forward

CALL = "_oarlock_context"
Kind = Literal["self", "cross", "other"]
"""Whether its queries and its keys are parts of the sequence: both, only the queries, or neither."""
_MULTI_HEAD = inspect.signature(functional.multi_head_attention_forward)


@dataclass
class BlockAttention:
    """What the check of a block has learnt of its attention. Sizes alone could mislead one rank and not another."""

    block: str
    kinds: list[Kind] = field(default_factory=list)
    """The kind of each of the block's attention calls, in order."""
    calls_before: dict[nn.Module, int] = field(default_factory=dict)
    """How many attention calls come before each of the block's modules."""
    in_backward: "Call | None" = None
    """The call whose backward pass has begun last, unless that ran whole."""
    calls_torch: bool = True
    """The block does not go through transformers' interface, so torch's functions must be intercepted."""
    observer: Callable[[Tensor, Tensor, int], Kind] | None = None
    """During the check, it gets each call's query and key with their sequence's dimension, and finds its kind."""


class Call:
    """One call of a block. It goes with the block's arguments, so that recomputation finds it again.

    It is no dataclass, since FSDP would search that for tensors.
    """

    def __init__(
        self, parts: Parts, known: BlockAttention, positions: Tensor | None, draw: Callable[..., Any] | None
    ) -> None:
        """`positions` is the whole `position_ids`, from which FlashAttention finds where packed samples end."""
        self.parts, self.known, self.positions = parts, known, positions
        self.draw = draw
        """Runs torch's random functions, if the ranks have different seeds."""


def around_block(forward: Forward) -> Forward:
    """Wrap a block's `forward`, so that its attention is split whenever the call carries a `Call`."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if (call := kwargs.pop(CALL, None)) is None:
            return forward(*args, **kwargs)
        return SplitAttention(call, 0).run(forward, args, kwargs)

    return run


def around_inner_module(known: BlockAttention, forward: Forward) -> Forward:
    """Wrap the `forward` of a module inside a block.

    If the block checkpoints it, it reruns outside the block's call, and its attention must be split there too.
    """

    def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (running := _running.block) is not None:
            return running.enter(forward, module, args, kwargs)
        if torch.compiler.is_compiling() or known.in_backward is None or not torch_private.in_backward():
            return forward(module, *args, **kwargs)
        again = SplitAttention(known.in_backward, known.calls_before.get(module, 0))
        return again.run(forward, (module, *args), kwargs)

    return run


def _how_tensors_are_saved() -> Any:
    """Return a value that changes on entering either kind of `checkpoint`."""
    if torch.compiler.is_compiling():
        return None
    return torch.is_grad_enabled(), torch_private.saved_tensors_hooks()


class SplitAttention(TorchFunctionMode):
    """Intercepts attention and random functions during one call of a block."""

    def __init__(self, call: Call, calls_before: int) -> None:
        super().__init__()
        self._parts, self._known, self._positions = call.parts, call.known, call.positions
        self._call = call
        self._calls, self._is_inside, self._at_entry = calls_before, False, _how_tensors_are_saved()

    def run(self, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        outer, _running.block = _running.block, self
        try:
            with self if self._known.calls_torch else nullcontext():
                return forward(*args, **kwargs)
        finally:
            _running.block = outer

    def enter(self, forward: Forward, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return forward(module, *args, **kwargs)
        if self._known.observer:
            self._known.calls_before.setdefault(module, self._calls)
        outer, self._at_entry = self._at_entry, _how_tensors_are_saved()
        try:
            return forward(module, *args, **kwargs)
        finally:
            self._at_entry = outer

    def _kind(self, query: Tensor, key: Tensor, dim: int) -> Kind:
        self._calls += 1
        if self._known.observer:
            return self._known.observer(query, key, dim)
        if (now := _how_tensors_are_saved()) and self._at_entry and now != self._at_entry:
            raise BadInput(
                f"{self._known.block} calls attention inside a checkpoint() that has no module around that call, so "
                "cp could not split it again in the backward pass; use --recompute full in its place"
            )
        return self._known.kinds[self._calls - 1] if self._calls <= len(self._known.kinds) else "self"

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.scaled_dot_product_attention and not self._is_inside:
            return self._scaled_dot_product(*args, **kwargs or {})
        if function is functional.multi_head_attention_forward:
            return self._multi_head(*args, **kwargs or {})
        if any(function is each for each in RANDOM_FUNCTIONS) and self._call.draw is not None:
            return self._call.draw(function, *args, **kwargs or {})
        return function(*args, **kwargs or {})

    def _scaled_dot_product(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        attend: Callable[..., Tensor] = partial(
            functional.scaled_dot_product_attention, dropout_p=dropout_p, is_causal=is_causal, **options
        )
        if (kind := self._kind(query, key, -2)) != "self" or query.ndim != 4:
            return attend(query, key, value, self._rows(attn_mask) if kind == "cross" else attn_mask)
        heads = _Heads(self._parts, query.shape[1], key.shape[1])
        output = attend(*heads.scatter(query, key, value), heads.mine(attn_mask))
        return heads.collect(output.transpose(1, 2)).transpose(1, 2)

    def through_interface(
        self,
        attend: Callable[..., Any],
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        **options: Any,
    ) -> Any:
        """Run one of transformers' attention functions on this rank's heads.

        The states are [batch, heads, length, features], and the output is [batch, length, heads, features].
        """
        if self._is_inside:
            return attend(module, query, key, value, attention_mask, **options)
        if self._known.observer:
            self._known.calls_torch = False
        kind, self._is_inside = self._kind(query, key, -2), True
        try:
            if kind != "self":
                mask = self._rows(attention_mask) if kind == "cross" else attention_mask
                return attend(module, query, key, value, mask, **options)[0], None
            heads = _Heads(self._parts, query.shape[1], key.shape[1])
            if options.get("position_bias") is not None:
                options["position_bias"] = heads.mine(options["position_bias"])
            if options.get("position_ids") is not None and self._positions is not None:
                options["position_ids"] = self._positions
            with heads.shown_to(module, options):
                output = attend(
                    module, *heads.scatter(query, key, value), heads.mine(attention_mask), **options
                )[0]
            return heads.collect(output), None
        finally:
            self._is_inside = False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _multi_head(self, *args: Any, **kwargs: Any) -> Any:
        """Run `nn.MultiheadAttention` on gathered keys and values, since it projects and attends in one function."""
        given = _MULTI_HEAD.bind(*args, **kwargs).arguments
        kind = self._kind(given["query"], given["key"], 0)
        if kind == "self":
            key = self._parts.gather(given["key"], 0)
            given["value"] = key if given["value"] is given["key"] else self._parts.gather(given["value"], 0)
            given["key"] = key
        if kind != "other":
            given |= {"attn_mask": self._rows(given.get("attn_mask")), "is_causal": False}
        return functional.multi_head_attention_forward(**given)

    def _rows(self, mask: Any) -> Any:
        """Return the rows of a mask that belong to this rank's queries."""
        if not isinstance(mask, Tensor) or mask.ndim < 2 or mask.shape[-2] == 1:
            return mask
        return mask.narrow(-2, self._parts.start, self._parts.length)


class _Running:
    block: SplitAttention | None = None


_running = _Running()


def around_interface(attend: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an attention function that a Hugging Face model looks up, if a split block is running."""
    return attend if _running.block is None else partial(_running.block.through_interface, attend)


class _Heads:
    """Divides attention heads among the ranks. Grouped keys and values are repeated no more than necessary."""

    def __init__(self, parts: Parts, queries: int, keys: int) -> None:
        self._parts, self._queries, ranks = parts, queries, len(parts.lengths)
        if queries < ranks:
            raise BadInput(
                f"cp={ranks} needs {ranks} of attention's heads on a rank, which has {queries}; lower cp"
            )
        grouped = queries // keys
        repeats = [each for each in range(1, grouped + 1) if grouped % each == 0 and keys * each % ranks == 0]
        self._repeats = repeats[0] if repeats else grouped
        self._grouped = grouped // self._repeats
        self._key_shares = traceable.lengths_of(keys * self._repeats, parts.group)
        self._shares = [each * self._grouped for each in self._key_shares]
        self._first, self._count = sum(self._shares[: parts.group.rank]), self._shares[parts.group.rank]

    def mine(self, mask: Any) -> Any:
        """Return this rank's heads of a mask or bias, if it differs from head to head."""
        if not isinstance(mask, Tensor) or mask.ndim < 3 or mask.shape[-3] != self._queries:
            return mask
        return mask.narrow(-3, self._first, self._count)

    @contextmanager
    def shown_to(self, module: Any, options: dict[str, Any]) -> Iterator[None]:
        """Give the module this rank's key-value group size and attention sinks, which transformers reads."""
        grouped, sinks = getattr(module, "num_key_value_groups", None), options.get("s_aux")
        is_regrouped = self._repeats > 1 and grouped is not None
        has_sinks = sinks is not None and getattr(module, "sinks", None) is sinks
        if is_regrouped:
            module.num_key_value_groups = self._grouped
        if sinks is not None:
            options["s_aux"] = sinks.narrow(0, self._first, self._count)
        if has_sinks:
            torch_private.swap(module, "sinks", options["s_aux"])
        try:
            yield
        finally:
            if is_regrouped:
                module.num_key_value_groups = grouped
            if has_sinks and sinks is not None:
                torch_private.swap(module, "sinks", sinks)

    def scatter(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """From [batch, all heads, this rank's positions, features] to [batch, its heads, all positions, features]."""
        if self._repeats > 1:
            key, value = key.repeat_interleave(self._repeats, 1), value.repeat_interleave(self._repeats, 1)
        kind = query.device.type
        # Attention would round them itself, after twice the traffic.
        is_rounded = torch.is_autocast_enabled(kind) and query.dtype != torch.float64
        dtype = torch.get_autocast_dtype(kind) if is_rounded else query.dtype
        states = [(query, self._shares), (key, self._key_shares), (value, self._key_shares)]
        rank = self._parts.group.rank
        arrived = self._exchange(
            [each.to(dtype).transpose(1, 2).split(shares, 2) for each, shares in states],
            [
                [(len(each), length, shares[rank], each.shape[3]) for length in self._parts.lengths]
                for each, shares in states
            ],
        )
        return [torch.cat(chunks, 1).transpose(1, 2) for chunks in arrived]

    def collect(self, output: Tensor) -> Tensor:
        """From [batch, all positions, this rank's heads, features] to [batch, its positions, all heads, features]."""
        shapes = [(len(output), self._parts.length, share, output.shape[3]) for share in self._shares]
        return torch.cat(self._exchange([output.split(list(self._parts.lengths), 1)], [shapes])[0], 2)

    def _exchange(
        self, sent: Sequence[Sequence[Tensor]], shapes: Sequence[Sequence[tuple[int, ...]]]
    ) -> list[list[Tensor]]:
        """All-to-all several tensors in one collective, so that no compiler can reorder them.

        `sent` and the received `shapes` are indexed by tensor and then by rank.
        """
        by_rank, wanted = list(zip(*sent, strict=True)), list(zip(*shapes, strict=True))
        flat = traceable.all_to_all(
            torch.cat([chunk.reshape(-1) for chunks in by_rank for chunk in chunks]),
            self._parts.group,
            [sum([chunk.numel() for chunk in chunks]) for chunks in by_rank],
            [sum([math.prod(shape) for shape in each]) for each in wanted],
        )
        in_order = list(itertools.chain(*wanted))
        chunks = flat.split([math.prod(shape) for shape in in_order])
        views = [chunk.view(shape) for chunk, shape in zip(chunks, in_order, strict=True)]
        return [views[place :: len(sent)] for place in range(len(sent))]
