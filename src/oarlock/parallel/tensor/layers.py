"""Tensor parallelism: each rank keeps a slice of a layer, as a plain tensor, and collectives join the results.

DTensor's styles are not used. They untie weights, reject GPT-2's layers, cannot split a fused layer part by
part, and abort on a sequence that does not divide.
"""

import itertools
from collections import Counter
from collections.abc import Mapping
from functools import partial

import torch
from torch import nn

from oarlock.comm import traceable
from oarlock.comm.group import Group
from oarlock.errors import BadInput
from oarlock.parallel.spec import first_names, is_within
from oarlock.parallel.tensor.forwards import CopiedInputs, Layer
from oarlock.parallel.tensor.rng import ShardRng
from oarlock.parallel.tensor.rules import Rule, divide_head_counts, features, is_transposed, through_adapters
from oarlock.parallel.wrapping import Forward, wrap_forward
from oarlock.shards import Region, Span


class TensorParallel:
    """Splits a model's linear and embedding layers over a group of ranks, by their rules."""

    def __init__(
        self, model: nn.Module, rules: Mapping[str, Rule], group: Group, device: torch.device
    ) -> None:
        """Work out this rank's region of each split parameter. The model does not change until `apply`."""
        self._model, self.rules, self.group, self.device = model, rules, group, device
        self.layers = through_adapters(model, rules)
        self.rng = ShardRng(group.rank, device)
        self._first_name = first_names(model)
        self.regions = self._find_regions()
        self.partial: set[str] = set()
        """Replicated parameters that act on slices, so that each rank has a part of their gradient."""
        for name, rule in self.layers.items():
            if rule.kind == "partial":
                self.add_partial(name)
        self.inputs = CopiedInputs()
        self.forwards: dict[str, Layer] = {}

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
                self._split_tied_alike(names, wanted)
        return {self._first_name[name]: region for name, region in wanted.items()}

    def _split_tied_alike(self, names: list[str], wanted: dict[str, Region]) -> None:
        """Split a tied embedding and head alike, even if the rules name only one of them."""
        region = next(wanted[name] for name in names if name in wanted)
        for name in names:
            path = name.rpartition(".")[0]
            module = self._model.get_submodule(path)
            if name not in wanted and isinstance(module, nn.Embedding | nn.Linear):
                self.layers[path] = Rule("embedding" if isinstance(module, nn.Embedding) else "head")
                wanted |= self._slices(path, self.layers[path])
            if name not in wanted and any(other.rsplit(".", 2)[::2] == [path, "bias"] for other in names):
                # BERT's head keeps its layer's bias under a second name.
                wanted[name] = region
            if wanted.get(name) != region:
                raise BadInput(
                    f"{' and '.join(names)} are one tensor, which the rules would split in different ways; "
                    "give them the same rule, or use --layout zero=3"
                )

    def _slices(self, name: str, rule: Rule) -> dict[str, Region]:
        module = self._model.get_submodule(name)
        weight = Region.whole(module.get_parameter("weight").shape)
        is_lookup = rule.kind == "column" and isinstance(module, nn.Embedding)
        dim = int(rule.kind.startswith("row") != (is_transposed(module) or is_lookup))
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
        first, last = traceable.span_of(size, self.group)
        return start + first, start + last

    def apply(self) -> None:
        """Wrap the layers' forwards in their collectives. The caller cuts their tensors to `regions`."""
        divide_head_counts(self._model, self.rules, self.group.size)
        for name, rule in self.rules.items():
            self._add_rng_hooks(name, rule.kind)
        callers = {
            name: self._caller(name) for name, rule in self.rules.items() if rule.kind in ("column", "head")
        }
        shared = [caller for caller, count in Counter(callers.values()).items() if count > 1]
        for caller in shared:
            wrap_forward(caller, self.inputs.forgetting)
        for name, rule in self.layers.items():
            module = self._model.get_submodule(name)
            # A lookup of some features needs no collective, since ids have no gradient.
            if rule.kind == "partial" or (rule.kind == "column" and isinstance(module, nn.Embedding)):
                continue
            has_siblings = callers.get(name.removesuffix(".base_layer")) in shared
            wrap_forward(module, partial(self._wrap, name, has_siblings))
            if is_transposed(module) and not rule.kind.startswith("row"):
                module.nf = self.regions[self._first_name[f"{name}.weight"]].local_shape[1]  # type: ignore[assignment]

    def _caller(self, name: str) -> nn.Module:
        """Return the nearest module around this one that has a `forward`."""
        parent = self._model.get_submodule(path := name.rpartition(".")[0])
        return self._caller(path) if path and isinstance(parent, nn.ModuleList | nn.ModuleDict) else parent

    def _wrap(self, name: str, has_siblings: bool, forward: Forward) -> Forward:
        module = self._model.get_submodule(name)
        is_plain = "forward" not in vars(module) and (type(module) is nn.Linear or is_transposed(module))
        self.forwards[name] = layer = Layer(
            forward,
            features(module)[0],
            self.group,
            self.inputs,
            has_siblings,
            is_transposed(module),
            is_plain,
        )
        method = getattr(Layer, self.layers[name].kind.replace("-", "_"))
        return lambda module, tensor: method(layer, module, tensor)

    def _add_rng_hooks(self, name: str, kind: str) -> None:
        """Use each rank's own RNG stream from the end of a column layer to the end of its row layer."""
        rng, module = self.rng, self._model.get_submodule(name)
        if kind == "column":
            module.register_forward_pre_hook(rng.rejoin_hook())
            module.register_forward_hook(rng.fork_hook(name))
        elif kind == "row":
            module.register_forward_hook(rng.rejoin_hook())

    def end_step(self) -> None:
        self.rng.end_step()
        self.inputs.forget()
