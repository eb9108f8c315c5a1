"""Sequence parallelism: within each block, what tensor parallelism would repeat on every rank (norms, dropout,
residuals) runs on a slice of the sequence instead. Hidden states are batch x sequence x width."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.errors import BadInput
from oarlock.parallel.blocks import callable_children
from oarlock.parallel.spec import is_within
from oarlock.parallel.tensor import ops
from oarlock.parallel.tensor.layers import TensorParallel
from oarlock.parallel.tensor.rules import base_of

_ADVICE = "leave out --sequence-parallel"


def split_sequence(model: nn.Module, runs: Sequence[Sequence[str]], split: TensorParallel) -> None:
    """Add the hooks of sequence parallelism. The sequence stays split along each run of consecutive local blocks."""
    split.sequence_blocks = [block for run in runs for block in run]
    for run in runs:
        first, last = model.get_submodule(run[0]), model.get_submodule(run[-1])
        _on_input(first, partial(_slice, split, run[0]))
        _on_output(last, lambda hidden: _join(split, hidden)[0])
        for block in run:
            _prepare_block(model, block, split)


def _prepare_block(model: nn.Module, path: str, split: TensorParallel) -> None:
    block = model.get_submodule(path)
    for name, _ in block.named_parameters(prefix=path, recurse=False):
        split.add_partial(name)
    # Dropout uses each rank's own RNG stream on sequence slices, and the shared one on replicated tensors.
    _on_input(block, partial(_fork_draws, split, path))
    _on_output(block, partial(_rejoin_draws, split))
    for name in (f"{path}.{child}" for child in callable_children(block)):
        child = model.get_submodule(name)
        kinds = {rule.kind for layer, rule in split.rules.items() if is_within(layer, name)}
        if list(child.buffers()) and not any(parameter.ndim > 1 for parameter in child.parameters()):
            raise BadInput(f"{name} keeps statistics, which a slice of the sequence would change; {_ADVICE}")
        if all(parameter.ndim <= 1 for parameter in child.parameters()):
            split.add_partial(name)
            continue
        if not kinds & {"column", "row"} and not list(base_of(child).children()):
            raise BadInput(
                f"{name} has no column or row rule, so it may mix positions; add one, or {_ADVICE}"
            )
        if kinds & {"column", "row"} != {"row"}:
            _on_input(child, partial(_enter_section, split))
            child.register_forward_hook(torch.compiler.disable(lambda *_: split.forget_spread()))
        if not kinds & {"column", "row"}:
            _on_output(child, partial(_slice, split, name))
        if "row" in kinds:
            _prepare_rows(model, name, split)
        if "row" in kinds or "column" not in kinds:
            _on_output(child, partial(_fork_draws, split, f"after {name}"))


def _prepare_rows(model: nn.Module, section: str, split: TensorParallel) -> None:
    """Mark row layers' biases and LoRA B matrices as partial, since they act on a slice of the sequence."""
    rules = {name: rule for name, rule in split.rules.items() if is_within(name, section)}
    for name, _ in model.get_submodule(section).named_parameters(prefix=section):
        layer = next((layer for layer in rules if is_within(name, layer)), None)
        if layer is None:
            raise BadInput(
                f"{name} has no rule, so what it sees of the sequence is unknown; add one, or {_ADVICE}"
            )
        if rules[layer].kind == "row" and name not in split.regions:
            split.add_partial(name)
    for name, rule in rules.items():
        if rule.kind == "row":
            _on_output(model.get_submodule(name), partial(_fork_draws, split, name))


def _fork_draws(split: TensorParallel, place: str, hidden: Tensor) -> Tensor:
    split.randomness.fork(place)
    return hidden


def _rejoin_draws(split: TensorParallel, hidden: Tensor) -> Tensor:
    split.randomness.rejoin()
    return hidden


def _slice(split: TensorParallel, name: str, hidden: Tensor) -> Tensor:
    if hidden.ndim != 3:
        raise BadInput(
            f"{name} works on a tensor of shape {list(hidden.shape)}, not batch x sequence x width; {_ADVICE}"
        )
    mine: Tensor = ops.Split.apply(hidden, 1, split.group, False)
    return mine


def _join(split: TensorParallel, mine: Tensor) -> tuple[Tensor, Tensor]:
    if mine.ndim != 3:
        raise BadInput(
            f"a block reshapes its hidden state to {list(mine.shape)}, which hides the sequence; {_ADVICE}"
        )
    joined: tuple[Tensor, Tensor] = ops.Join.apply(
        mine, 1, split.group.announce(mine.shape[1])(), split.group
    )
    return joined


def _enter_section(split: TensorParallel, mine: Tensor) -> Tensor:
    """All-gather the sequence on entering a tensor-parallel module, such as attention or an MLP."""
    split.randomness.rejoin()
    replicated, spread = _join(split, mine)
    split.spread_is(replicated, spread)
    return replicated


def _on_input(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if args:
            return (change(args[0]), *args[1:]), kwargs
        key = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
        return args, kwargs | {key: change(kwargs[key])}

    module.register_forward_pre_hook(torch.compiler.disable(hook), with_kwargs=True)


def _on_output(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    def hook(_: nn.Module, _args: Any, output: Any) -> Any:
        return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])

    module.register_forward_hook(torch.compiler.disable(hook))
