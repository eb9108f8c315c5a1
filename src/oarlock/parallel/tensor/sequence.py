"""Sequence parallelism: within each block, what tensor parallelism would repeat on every rank (norms, dropout,
residuals) runs on a slice of the sequence instead. Hidden states are batch x sequence x width.

A section, such as attention or an MLP, gathers the sequence, and its row layer scatters it again. The whole length goes
with each block's arguments, so ranks need not exchange their slices' lengths, even when the block is recomputed.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import torch_private, transformers_private
from oarlock.comm import traceable
from oarlock.errors import BadInput
from oarlock.parallel.blocks import callable_children
from oarlock.parallel.rng import is_stochastic_depth
from oarlock.parallel.spec import is_within
from oarlock.parallel.tensor import ops, plans
from oarlock.parallel.tensor.forwards import SplitSequence
from oarlock.parallel.tensor.layers import TensorParallel
from oarlock.parallel.tensor.rules import base_of
from oarlock.parallel.wrapping import Forward, wrap_forward

_ADVICE = "leave out --sequence-parallel"
_LENGTH = "_oarlock_length"


def split_sequence(
    model: nn.Module, runs: Sequence[Sequence[str]], split: TensorParallel, is_async: bool = False
) -> None:
    """Add the hooks of sequence parallelism. The sequence stays split along each run of consecutive local blocks."""
    if is_async and split.device.type == "cuda":
        torch_private.enable_symmetric_memory(split.group.name)
    sequence = _SequenceParallel(model, split, SplitSequence(is_async))
    for run in runs:
        for block in run:
            sequence.prepare_block(block, is_first=block == run[0], is_last=block == run[-1])


class _SequenceParallel:
    def __init__(self, model: nn.Module, split: TensorParallel, state: SplitSequence) -> None:
        self._model, self._split, self._state = model, split, state
        self._group, self._rng, self._inputs = split.group, split.rng, split.inputs
        self._lengths: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """Whole lengths, by the storage of a slice, which a model's own `checkpoint` keeps."""
        self._recall_outside_graphs: Callable[[Tensor, bool], int] = torch.compiler.disable(self._recall)

    def prepare_block(self, path: str, is_first: bool, is_last: bool) -> None:
        block = self._model.get_submodule(path)
        if vars(block).get("chunk_size_feed_forward"):
            raise BadInput(
                f"{path} cuts its sequence into chunks; set chunk_size_feed_forward=0, or {_ADVICE}"
            )
        for name, layer in self._split.forwards.items():
            if is_within(name, path):
                layer.sequence = self._state
        wrap_forward(block, partial(self._on_slices, path))
        enter = torch.compiler.disable(lambda *call: self._enter_block(path, is_first, is_last, *call))
        block.register_forward_pre_hook(enter, with_kwargs=True)
        _on_output(block, torch.compiler.disable(lambda hidden: self._leave_block(is_last, hidden)))
        self._prepare_children(path)

    def _prepare_children(self, path: str) -> None:
        """Prepare the children of a module whose own code treats each position separately."""
        parent = self._model.get_submodule(path)
        for name, _ in parent.named_parameters(prefix=path, recurse=False):
            self._split.add_partial(name)
        for name in (f"{path}.{child}" for child in callable_children(parent)):
            child = self._model.get_submodule(name)
            if plans.is_residual(child):
                self._prepare_children(name)
            elif any(parameter.ndim > 1 for parameter in child.parameters()):
                self._prepare_section(name)
            elif list(child.buffers()):
                raise BadInput(
                    f"{name} keeps statistics, which a slice of the sequence would change; {_ADVICE}"
                )
            else:
                self._split.add_partial(name)
                if is_stochastic_depth(child):
                    # All slices of a sample must be dropped together.
                    child.register_forward_pre_hook(self._rng.rejoin_hook())
                    child.register_forward_hook(self._rng.fork_hook(f"after {name}"))

    def _prepare_section(self, name: str) -> None:
        section = self._model.get_submodule(name)
        kinds = {rule.kind for layer, rule in self._split.rules.items() if is_within(layer, name)}
        kinds &= {"column", "row"}
        if not kinds and not list(base_of(section).children()):
            raise BadInput(
                f"{name} has no column or row rule, so it may mix positions; add one, or {_ADVICE}"
            )
        if kinds != {"row"}:
            section.register_forward_pre_hook(self._rng.rejoin_hook())
            gather = self._gather_for_columns if kinds else self._join
            section.register_forward_pre_hook(lambda _, *call: _with_hidden(gather, *call), with_kwargs=True)
            wrap_forward(section, self._inputs.forgetting)
        if not kinds:
            _on_output(section, lambda hidden: self._slice(name, hidden))
        if "row" in kinds:
            self._prepare_rows(name)
        if kinds != {"column"}:
            section.register_forward_hook(self._rng.fork_hook(f"after {name}"))

    def _prepare_rows(self, section: str) -> None:
        """Mark row layers' biases and LoRA B matrices as partial, since they act on a slice of the sequence."""
        rules = {name: rule for name, rule in self._split.rules.items() if is_within(name, section)}
        for name, _ in self._model.get_submodule(section).named_parameters(prefix=section):
            layer = next((layer for layer in rules if is_within(name, layer)), None)
            if layer is None:
                raise BadInput(
                    f"{name} has no rule, so what it sees of the sequence is unknown; add one, or {_ADVICE}"
                )
            if rules[layer].kind == "row" and name not in self._split.regions:
                self._split.add_partial(name)
        for name, rule in rules.items():
            if rule.kind == "row":
                self._model.get_submodule(name).register_forward_hook(self._rng.fork_hook(name))

    def _enter_block(
        self, name: str, is_first: bool, is_last: bool, block: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        def enter(hidden: Tensor) -> Tensor:
            if is_first:
                return self._slice(name, hidden)
            self._state.length = self._recall(hidden, is_current=not torch_private.in_backward())
            return hidden

        args, kwargs = _with_hidden(enter, args, kwargs)
        if (recorded := transformers_private.recorded_outputs().get("hidden_states")) is not None:
            self._join_recorded(block, recorded, is_last)
        return args, kwargs | {_LENGTH: self._state.length}

    def _leave_block(self, is_last: bool, mine: Tensor) -> Tensor:
        self._recall(mine, is_current=True)
        return self._join(mine, self._state.length) if is_last else mine

    def _join_recorded(self, block: nn.Module, recorded: list[Any], is_last: bool) -> None:
        """Gather what `output_hidden_states` records. The hook is added now, to run after transformers' late one."""

        def join(*_: Any) -> None:
            handle.remove()
            for place in range(start, len(recorded) - is_last):
                if recorded[place] is not None:
                    recorded[place] = self._join(recorded[place], self._state.length)

        start, handle = len(recorded), block.register_forward_hook(join, always_call=True)

    def _on_slices(self, path: str, forward: Forward) -> Forward:
        """Dropout uses each rank's own RNG stream on sequence slices, and the shared one on replicated tensors."""
        state, fork, rejoin = self._state, self._rng.fork_hook(path), self._rng.rejoin_hook()

        def run(*args: Any, **kwargs: Any) -> Any:
            if _LENGTH not in kwargs:
                raise BadInput(f"the model calls a block's forward(), not the block; call that, or {_ADVICE}")
            state.length, state.is_in_block = kwargs.pop(_LENGTH), True
            fork()
            try:
                return forward(*args, **kwargs)
            finally:
                state.is_in_block = False
                rejoin()

        return run

    def _recall(self, mine: Tensor, is_current: bool) -> int:
        """Return the length of a slice's whole sequence.

        Unless the slice `is_current`, other micro-batches may have run since it was made.
        """
        storage = mine.untyped_storage()
        if is_current:
            self._lengths[storage] = self._state.length
        elif storage not in self._lengths:
            # The model recomputes a function that begins with neither a block nor a section.
            return sum(self._group.announce(mine.shape[1])())
        return self._lengths[storage]

    def _length_of(self, mine: Tensor, length: int | None = None) -> int:
        if mine.ndim != 3:
            raise BadInput(
                f"a block reshapes its hidden state to {list(mine.shape)}, which hides the sequence; {_ADVICE}"
            )
        if length is None and torch.compiler.is_compiling() and self._state.is_in_block:
            length = self._state.length
        elif length is None:
            length = self._recall_outside_graphs(mine, self._state.is_in_block)
        if mine.shape[1] != traceable.lengths_of(length, self._group)[self._group.rank]:
            raise BadInput(f"a block adds or drops positions outside its attention and MLP; {_ADVICE}")
        return length

    def _slice(self, name: str, hidden: Tensor) -> Tensor:
        if hidden.ndim != 3:
            raise BadInput(
                f"{name} works on a tensor of shape {list(hidden.shape)}, not batch x sequence x width; {_ADVICE}"
            )
        self._state.length = hidden.shape[1]
        mine: Tensor = ops.Split.apply(hidden, self._group, 1)
        return mine

    def _join(self, mine: Tensor, length: int | None = None) -> Tensor:
        whole: Tensor = ops.Join.apply(mine, self._group, 1, self._length_of(mine, length))
        return whole

    def _gather_for_columns(self, mine: Tensor) -> Tensor:
        """All-gather the sequence for column layers. Backward is a reduce-scatter: half an all-reduce's traffic."""
        sent, device = mine, mine.device.type
        is_async = self._state.is_async and torch.compiler.is_compiling()
        if is_async and torch.is_autocast_enabled(device) and mine.dtype == torch.float32:
            # A cast between the all-gather and the products would keep Inductor from fusing them.
            sent = mine.to(torch.get_autocast_dtype(device))
        copied = traceable.all_gather(sent, self._group, 1, self._length_of(mine))
        replicated: Tensor = ops.Replicate.apply(copied, self._group).to(mine.dtype)
        self._inputs.keep(replicated, copied)
        return replicated


def _with_hidden(change: Callable[[Tensor], Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
    """Change a call's hidden state wherever it is passed, as it is three times to `nn.MultiheadAttention`."""
    hidden = args[0] if args else kwargs["hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))]
    changed = change(hidden)
    return tuple(changed if each is hidden else each for each in args), {
        key: changed if each is hidden else each for key, each in kwargs.items()
    }


def _on_output(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    def hook(_: nn.Module, _args: Any, output: Any) -> Any:
        return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])

    module.register_forward_hook(hook)
