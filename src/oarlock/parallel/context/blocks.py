"""Give each block this rank's part of its inputs, and let the rest of the model see whole outputs.

Hidden states have their positions in the last dimension but one, as in [batch, length, width]. A call that cannot be
split, with a very short sequence or a key-value cache, runs whole on every rank, which gives the same result.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from oarlock import torch_private, transformers_private
from oarlock.comm import traceable
from oarlock.errors import BadInput
from oarlock.parallel.context import attention, checks
from oarlock.parallel.context.arguments import Arguments
from oarlock.parallel.context.attention import CALL, BlockAttention, Call
from oarlock.parallel.context.rng import ContextRng
from oarlock.parallel.context.sequence import ADVICE, Parts, gathered
from oarlock.parallel.expert.modules import find_experts
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.rng import is_stochastic_depth
from oarlock.parallel.spec import has_cache, is_within
from oarlock.parallel.wrapping import wrap_forward

_NOT_THE_USERS = ("oarlock.parallel", "oarlock.training", "transformers.")


@dataclass
class _Block:
    name: str
    module: nn.Module
    positional: list[str]
    """The names of the arguments that can be passed by position."""
    is_last: bool
    """It ends a run of consecutive blocks on this rank."""
    attention: BlockAttention
    arguments: Arguments
    users_hooks: set[int]
    seen_hooks: set[int] = field(default_factory=set)
    has_collectives: bool = False
    """It has collectives of FSDP or ep, which pair up with those of ranks that have other samples."""
    whole_lengths: set[int] = field(default_factory=set)
    """The sequence lengths that ran whole in this step, before its check. They must also be recomputed whole."""
    checked: set[bool] = field(default_factory=set)
    """The values of `module.training` for which it has been checked."""
    recorded: dict[str, int] = field(default_factory=dict)
    first_node: int = 0


class ContextParallel:
    """Splits sequences over the `cp` ranks inside each block.

    Create it before the blocks are compiled, and call `add_hooks` once FSDP has added its own.
    """

    def __init__(
        self, model: nn.Module, runs: Sequence[Sequence[str]], mesh: Mesh, dtype: torch.dtype
    ) -> None:
        """`runs` has the blocks that this rank runs one after another. They compute in `dtype`."""
        self._model, self._mesh, self._group, self._dtype = model, mesh, mesh.context, dtype
        # Convolutions beside a transformer, such as wav2vec 2.0's feature extractor, run whole, as embeddings do.
        runs = [
            run for run in runs if not all(checks.is_convolutional(model.get_submodule(name)) for name in run)
        ] or runs
        self._blocks = [
            _Block(
                name,
                module := model.get_submodule(name),
                _positional(module),
                name == run[-1],
                BlockAttention(name),
                Arguments(name),
                _users_hooks(module),
            )
            for run in runs
            for name in run
        ]
        self._rng = ContextRng(mesh.context, mesh.world.device)
        self._records_gradients: bool | None = None
        """Whether the running pass began with gradients on. None between passes."""
        self._were_split: set[str] = set()
        self._trial: Parts | None = None
        self._spans: list[tuple[str, range]] = []
        self._without_escapes: set[str] = set()
        transformers_private.prepare_for_context_parallelism(model, attention.around_interface)
        for block in self._blocks:
            wrap_forward(block.module, attention.around_block)
            for module in list(block.module.modules())[1:]:
                if next(module.children(), None) is not None and not isinstance(
                    module, nn.ModuleList | nn.ModuleDict
                ):
                    wrap_forward(module, partial(attention.around_inner_module, block.attention))
                if is_stochastic_depth(module):
                    wrap_forward(module, self._rng.around_module)

    def add_hooks(self) -> None:
        """Add the hooks that split each block's input and gather its output.

        They surround FSDP's hooks, which would gather the sequence. The user's hooks stay outside, and see all of it.
        """
        for block in self._blocks:
            module = block.module
            module.register_forward_pre_hook(partial(self._split, block), prepend=True, with_kwargs=True)
            module.register_forward_pre_hook(self._fork_rng, with_kwargs=True)
            module.register_forward_hook(partial(self._join, block), with_kwargs=True)
            torch_private.move_hooks_outermost(module, block.users_hooks)
            block.seen_hooks = set(torch_private.forward_hooks(module))
            block.has_collectives = any(isinstance(each, FSDPModule) for each in module.modules()) or (
                self._mesh.layout.ep > 1 and bool(find_experts(module))
            )
        self._model.register_forward_hook(lambda _, _args, output: gathered(output), prepend=True)

    def run_pass(self, is_checked: bool, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` with the blocks split. Outside this call and backward, blocks run on whole sequences.

        If `is_checked`, or a block is split for the first time, the result must depend only on gathered tensors.
        """
        for block in self._blocks:
            _follow_hooks(block)
        self._records_gradients, self._were_split, self._spans = torch.is_grad_enabled(), set(), []
        try:
            result = gathered(function(*args))
        finally:
            self._records_gradients = None
        if torch.is_grad_enabled() and (is_checked or self._were_split - self._without_escapes):
            checks.check_escapes(result, self._spans)
            self._without_escapes |= self._were_split
        return result

    def end_step(self) -> None:
        for block in self._blocks:
            block.whole_lengths.clear()

    def repeats(self, module: str) -> int:
        """How many ranks have run this module on the same tokens in this pass. Short sequences are not split."""
        return 1 if any(is_within(module, block) for block in self._were_split) else self._group.size

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _split(self, block: _Block, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        names = [
            *block.positional,
            *(f"argument {place}" for place in range(len(block.positional), len(args))),
        ]
        named = dict(zip(names, args, strict=False)) | kwargs
        first = "hidden_states" if "hidden_states" in named else next(iter(named), "")
        if (parts := self._trial or self._parts_for(block, named, first, args, kwargs)) is None:
            block.attention.in_backward = None
            return gathered((args, kwargs))
        block.recorded = {key: len(each) for key, each in transformers_private.recorded_outputs().items()}
        self._were_split.add(block.name)
        block.first_node = torch_private.next_node_number()
        mine = {
            name: block.arguments.part_of(name, value, named[first], parts) for name, value in named.items()
        }
        positions = named.get("position_ids")
        draw = partial(self._rng.draw, len(named[first])) if block.module.training else None
        call = Call(parts, block.attention, positions if isinstance(positions, Tensor) else None, draw)
        return tuple(mine[name] for name in names[: len(args)]), {name: mine[name] for name in kwargs} | {
            CALL: call
        }

    def _parts_for(
        self, block: _Block, named: dict[str, Any], first: str, args: Any, kwargs: dict[str, Any]
    ) -> Parts | None:
        """Return how this call divides its sequences, or None if it runs whole. Checks a block at its first split."""
        is_recomputed, hidden, ranks = torch_private.in_backward(), named.get(first), self._group.size
        if self._records_gradients is None and not is_recomputed:
            return None
        if not isinstance(hidden, Tensor) or hidden.ndim < 2:
            raise BadInput(
                f"cp finds no [batch, length, width] tensor in the first argument of {block.name}; {ADVICE}"
            )
        uses_cache = has_cache(named)
        if uses_cache and torch.is_grad_enabled():
            self._mesh.say_for_stage(
                "cp saves nothing while the model keeps a cache; pass it use_cache=False"
            )
        is_long = hidden.shape[-2] >= 2 * ranks and not uses_cache
        parts = Parts(self._group, tuple(traceable.lengths_of(hidden.shape[-2], self._group)))
        if block.module.training not in block.checked:
            if is_recomputed:
                return None
            if not (self._on_all_ranks(is_long) if block.has_collectives else is_long):
                block.whole_lengths.add(hidden.shape[-2])
                return None
            self._check(block, parts, args, kwargs)
        return parts if is_long and hidden.shape[-2] not in block.whole_lengths else None

    def _on_all_ranks(self, holds: bool) -> bool:
        """Return whether `holds` is true on all ranks with this block.

        It uses FSDP's own group, so that ranks which run different blocks get an error there, and do not hang.
        """
        for group in (self._mesh.gradients, self._mesh.replicas):
            holds = all(group.announce(holds)())
        return holds

    def _check(self, block: _Block, parts: Parts, args: Any, kwargs: dict[str, Any]) -> None:
        def run(trial: Parts) -> None:
            self._trial = trial
            try:
                # The check's hooks must see each layer, also if an earlier pass was too short for it.
                with transformers_private.recording_apart(), torch.compiler.set_stance("force_eager"):
                    # Not the class's own `__call__`, which a pipeline intercepts.
                    nn.Module.__call__(block.module, *gathered(args), **gathered(kwargs))
            finally:
                self._trial = None

        checks.check_layers(block.name, block.module)
        states = []
        # These hooks come between FSDP's, so they see the gathered weights.
        with block.module.register_forward_pre_hook(
            lambda *_: states.append(checks.state_of(block.name, block.module))
        ):
            checks.check_values(block.name, block.module, parts, block.attention, run, self._dtype)
        # Older releases of torch would train with the weights that autocast has just cast without gradients.
        torch.clear_autocast_cache()
        block.checked.add(block.module.training)

        def after_first_call(*_: Any) -> None:
            handle.remove()
            checks.check_state(block.name, block.module, states[0], parts)

        handle = block.module.register_forward_hook(after_first_call, prepend=True)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _join(self, block: _Block, _: nn.Module, _args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        call, (leaves, structure) = kwargs.get(CALL), torch_private.tree_flatten(output)
        for tensor in (each for each in leaves if isinstance(each, Tensor) and each.grad_fn):
            tensor.register_hook(lambda _: setattr(block.attention, "in_backward", call))
        if call is None:
            return None
        parts = call.parts
        hidden = next((each for each in leaves if isinstance(each, Tensor)), None)
        if hidden is None or hidden.ndim < 2 or hidden.shape[-2] != parts.length:
            raise BadInput(
                f"{block.name} changes the length of its sequences, which cp cannot follow; {ADVICE}"
            )
        # Inside an autograd.Function, such as reentrant checkpointing, the output gets another history.
        is_direct = self._records_gradients == torch.is_grad_enabled() and not torch_private.in_backward()
        # A hook may keep the output for a callback, which only one rank may read.
        can_wait = is_direct and not block.is_last and not block.users_hooks
        gather = parts.gather_later if self._trial or can_wait else parts.gather
        leaves = [
            gather(each) if isinstance(each, Tensor) and each.shape[:-1] == hidden.shape[:-1] else each
            for each in leaves
        ]
        if not self._trial:
            recorded = _recorded_by(block, parts, hidden.shape[:-2])
            self._spans.append((block.name, range(block.first_node, torch_private.next_node_number())))
            for tensors, place, part in recorded:
                whole = parts.gather(part)
                tensors[place] = whole if part is tensors[place] else whole.flatten(0, 1)
        return torch_private.tree_unflatten(leaves, structure)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _fork_rng(self, module: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
        if CALL in kwargs and module.training:
            self._rng.fork()


def _users_hooks(module: nn.Module) -> set[int]:
    return {
        number
        for number, hook in torch_private.forward_hooks(module).items()
        if not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_NOT_THE_USERS)
    }


def _follow_hooks(block: _Block) -> None:
    """Keep the user's hooks outermost, after a callback has added or removed some."""
    if (now := set(torch_private.forward_hooks(block.module))) != block.seen_hooks:
        block.users_hooks = (block.users_hooks & now) | (_users_hooks(block.module) - block.seen_hooks)
        block.seen_hooks = now
        torch_private.move_hooks_outermost(block.module, block.users_hooks)


def _positional(module: nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [
        each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]


def _recorded_by(block: _Block, parts: Parts, batch: Sequence[int]) -> list[tuple[list[Any], int, Tensor]]:
    """Find the outputs that transformers' hooks collected inside the block.

    Returns each one's list, its index there, and a view of it as [batch, length, features].
    """
    found = []
    for key, tensors in transformers_private.recorded_outputs().items():
        for place in range(block.recorded.get(key, 0), len(tensors)):
            if (tensor := tensors[place]) is None:
                continue
            if tensor.shape[:-1] == (*batch, parts.length):
                found.append((tensors, place, tensor))
            elif tensor.shape[:-1] == (torch.Size(batch).numel() * parts.length,):
                found.append((tensors, place, tensor.view(-1, parts.length, tensor.shape[-1])))
            else:
                raise BadInput(f"cp cannot gather the model's {key}; leave out output_{key}, or {ADVICE}")
        if "attentions" in key:
            raise BadInput(
                f"under cp no rank has all of the model's {key}; leave out output_attentions, or {ADVICE}"
            )
    return found
