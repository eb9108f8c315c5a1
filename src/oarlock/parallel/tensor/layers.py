"""Tensor parallelism: each rank keeps a slice of a layer, as a plain tensor, and collectives join the results.

DTensor's styles are not used. They untie weights, reject GPT-2's layers, cannot split a fused layer part by
part, and abort on a sequence that does not divide.
"""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from oarlock import seeds, torch_private
from oarlock.comm.group import Group
from oarlock.errors import BadInput
from oarlock.parallel.gradient_hooks import OwnHook
from oarlock.parallel.logits.lazy import Logits, computed
from oarlock.parallel.spec import first_names, is_within
from oarlock.parallel.tensor import ops
from oarlock.parallel.tensor.rules import Rule, divide_head_counts, features, is_transposed, through_adapters
from oarlock.parallel.wrapping import Forward, wrap_forward
from oarlock.shards import Region, Span


class ShardRandomness:
    """Gives each rank its own RNG stream for dropout on its slice, and a shared one for replicated tensors."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank, self._generators = rank, seeds.torch_generators(device)
        # Keyed by the seed that replaced them, so the right ones are found even after recomputation rewinds the RNG.
        self._shared_states: dict[int, list[Tensor]] = {}

    def fork(self, place: str) -> None:
        """Switch to this rank's own stream, unless it is in use already. `place` goes into its seed."""
        if self._generators[0].initial_seed() not in self._shared_states:
            states = [generator.get_state() for generator in self._generators]
            seed = seeds.derive(int(torch.randint(2**62, (), device="cpu")), place, self._rank)
            self._shared_states[seed] = states
            for generator in self._generators:
                generator.manual_seed(seed)

    def rejoin(self) -> None:
        """Switch back to the stream that all ranks share."""
        states = self._shared_states.get(self._generators[0].initial_seed(), ())
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(state)

    def end_step(self) -> None:
        self._shared_states.clear()


class TensorParallel:
    """Splits a model's linear and embedding layers over a group of ranks, by their rules."""

    def __init__(
        self, model: nn.Module, rules: Mapping[str, Rule], group: Group, device: torch.device
    ) -> None:
        """Work out this rank's region of each split parameter. The model does not change until `apply`."""
        self._model, self.rules, self.group = model, rules, group
        self.layers = through_adapters(model, rules)
        self.randomness = ShardRandomness(group.rank, device)
        self._first_name = first_names(model)
        self.regions = self._find_regions()
        self.partial: set[str] = set()
        """Replicated parameters that act on slices, so that each rank has a part of their gradient."""
        for name, rule in self.layers.items():
            if rule.kind == "partial":
                self.add_partial(name)
        self.sequence_blocks: Sequence[str] = ()
        self._spread: tuple[Tensor, int, Tensor] | None = None

    def add_partial(self, path: str) -> None:
        """Mark the parameters under `path` as needing an all-reduce of their gradients."""
        self.partial |= {first for name, first in self._first_name.items() if is_within(name, path)}

    def _find_regions(self) -> dict[str, Region]:
        wanted: dict[str, Region] = {}
        for name, rule in self.layers.items():
            wanted |= self._slices(name, rule) if rule.kind != "partial" else {}
        tied: dict[str, list[str]] = {}
        for name, first in self._first_name.items():
            tied.setdefault(first, []).append(name)
        for names in tied.values():
            if len({wanted.get(name) for name in names}) > 1:
                self._mend_tie(names, wanted)
        return {self._first_name[name]: region for name, region in wanted.items()}

    def _mend_tie(self, names: list[str], wanted: dict[str, Region]) -> None:
        """Split a tied embedding and head alike, even if the rules name only one of them."""
        region = next(wanted[name] for name in names if name in wanted)
        for name in names:
            path = name.rpartition(".")[0]
            module = self._model.get_submodule(path)
            if name not in wanted and isinstance(module, nn.Embedding | nn.Linear):
                self.layers[path] = Rule("embedding" if isinstance(module, nn.Embedding) else "head")
                wanted |= self._slices(path, self.layers[path])
            if wanted.get(name) != region:
                raise BadInput(
                    f"{' and '.join(names)} are one tensor, which the rules would split in different ways; "
                    "give them the same rule, or use --layout zero=3"
                )

    def _slices(self, name: str, rule: Rule) -> dict[str, Region]:
        module = self._model.get_submodule(name)
        weight = Region.whole(module.get_parameter("weight").shape)
        dim = int(rule.kind.startswith("row") != is_transposed(module))
        sizes = [weight.shape[dim] // sum(rule.shares) * share for share in rule.shares]
        if min(sizes) < self.group.size:
            raise BadInput(
                f"{name} is too small to give each of {self.group.size} ranks a part; drop its rule"
            )
        spans = [
            self._span(size, start)
            for size, start in zip(sizes, itertools.accumulate([0, *sizes]), strict=False)
        ]
        slices = {f"{name}.weight": weight.take(dim, spans)}
        if not rule.kind.startswith("row") and getattr(module, "bias", None) is not None:
            slices[f"{name}.bias"] = Region.whole([weight.shape[dim]]).take(0, spans)
        return slices

    def _span(self, size: int, start: int = 0) -> Span:
        lengths = ops.lengths_of(size, self.group)
        start += sum(lengths[: self.group.rank])
        return start, start + lengths[self.group.rank]

    def apply(self) -> None:
        """Wrap the layers' forwards in their collectives. The caller cuts their tensors to `regions`."""
        divide_head_counts(self._model, self.rules, self.group.size)
        for name, rule in self.rules.items():
            self._separate_draws(name, rule.kind)
        kinds = {"column": self._column, "head": self._head, "embedding": self._embedding}
        for name, rule in self.layers.items():
            if rule.kind != "partial":
                module = self._model.get_submodule(name)
                size = features(module)[0]
                layer = partial(kinds.get(rule.kind, self._row), name, size)
                wrap_forward(module, partial(_eager, layer))
                if is_transposed(module) and not rule.kind.startswith("row"):
                    module.nf = self.regions[self._first_name[f"{name}.weight"]].local_shape[1]  # type: ignore[assignment]

    def _separate_draws(self, name: str, kind: str) -> None:
        """Use each rank's own RNG stream from the end of a column layer to the end of its row layer."""
        randomness, module = self.randomness, self._model.get_submodule(name)
        if kind == "column":
            module.register_forward_pre_hook(torch.compiler.disable(lambda *_: randomness.rejoin()))
            module.register_forward_hook(torch.compiler.disable(lambda *_: randomness.fork(name)))
        elif kind == "row":
            module.register_forward_hook(torch.compiler.disable(lambda *_: randomness.rejoin()))

    def sum_partial_gradients(self, parameters: Mapping[str, Tensor]) -> list[RemovableHandle]:
        """All-reduce, during backward, the gradients of which each rank computes only a part."""
        return [
            parameters[name].register_hook(OwnHook(ops.summed, group=self.group))
            for name in self.partial & parameters.keys()
            if parameters[name].requires_grad
        ]

    def end_step(self) -> None:
        self.randomness.end_step()
        self.forget_spread()

    def spread(self, replicated: Tensor) -> Tensor:
        """Apply `ops.Spread`, reusing the last result, so that query, key and value layers share one all-reduce."""
        if not (replicated.requires_grad and torch.is_grad_enabled()):
            return replicated
        if (
            self._spread
            and self._spread[0] is replicated
            and self._spread[1] == torch_private.version(replicated)
        ):
            return self._spread[2]
        spread: Tensor = ops.Spread.apply(replicated, self.group)
        self.spread_is(replicated, spread)
        return spread

    def spread_is(self, replicated: Tensor, spread: Tensor) -> None:
        """Cache `spread` as the result of `self.spread(replicated)`."""
        # Weak references could die at different times on different ranks, which would then run different sums.
        self._spread = (replicated, torch_private.version(replicated), spread)

    def forget_spread(self) -> None:
        self._spread = None

    def _splits_sequence(self, name: str) -> bool:
        return any(is_within(name, block) for block in self.sequence_blocks)

    def _column(self, name: str, size: int, forward: Forward, module: nn.Module, replicated: Tensor) -> Any:
        return forward(module, self.spread(replicated))

    def _head(self, name: str, size: int, forward: Forward, module: nn.Module, replicated: Tensor) -> Any:
        mine = forward(module, self.spread(replicated))

        def join(mine: Tensor) -> Any:
            return ops.Join.apply(mine, mine.ndim - 1, ops.lengths_of(size, self.group), self.group)[0]

        is_lazy = isinstance(mine, Logits) and mine.whole is None
        return mine.transformed(join, size, mine.dtype) if is_lazy else join(computed(mine, "tp"))

    def _row(self, name: str, size: int, forward: Forward, module: Any, inputs: Tensor) -> Any:
        takes_replicated = self.layers[name].kind == "row-whole"
        if takes_replicated:
            inputs = ops.Split.apply(inputs, inputs.ndim - 1, self.group, False)
        bias = module.bias
        if bias is None:
            term = forward(module, inputs)
        else:
            term = functional.linear(inputs, module.weight.T if is_transposed(module) else module.weight)
        if self._splits_sequence(name) and not takes_replicated:
            total = ops.Split.apply(term, 1, self.group, True)
        else:
            total = ops.Sum.apply(term, self.group)
        return total if bias is None else total + bias.to(total.dtype)

    def _embedding(self, name: str, size: int, forward: Forward, module: Any, ids: Tensor) -> Any:
        start, stop = self._span(size)
        # An id beyond the table stays out of range on the last rank, so that it fails as it would in one process.
        mine = (ids >= start if start else torch.ones_like(ids, dtype=torch.bool)) & (
            (ids < stop) | (stop == size)
        )
        padding = module.padding_idx
        module.padding_idx = padding - start if padding is not None and start <= padding < stop else None
        try:
            rows = forward(module, (ids - start) * mine)
        finally:
            module.padding_idx = padding
        return ops.Sum.apply(rows * mine.unsqueeze(-1), self.group)


def _eager(layer: Forward, forward: Forward) -> Forward:
    return torch.compiler.disable(lambda module, tensor: layer(forward, module, tensor))  # type: ignore[no-any-return]
