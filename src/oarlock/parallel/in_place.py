"""Weights and buffers that the passes change in place, where an average of the micro-batches would be wrong.

Within a rank they change from one micro-batch to the next, as in a plain loop. At the end of the step the ranks send
each other the elements that they changed, and combine them by the tensor's `Rule`, or refuse.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oarlock.comm import serialization
from oarlock.comm.group import Group
from oarlock.errors import BadInput
from oarlock.parallel.buffer_rules import Rule
from oarlock.parallel.drift import checksum, is_close


@dataclass
class _Entry:
    rule: Rule
    start: Tensor | None
    """Its value at the start of the step, unless that was overwritten before anything knew."""
    kept: Tensor | None
    """A buffer's value after the last real micro-batch. Weights are never put back."""


class Change(NamedTuple):
    """What the passes of one rank or tower have done to one tensor."""

    rule: str
    passes: int
    samples: int
    shape: tuple[int, ...]
    places: Tensor | None
    """In the flattened tensor. None for all."""
    values: Tensor


class InPlace:
    def __init__(self, model: nn.Module, group: Group) -> None:
        self._model, self._group = model, group
        self._entries: dict[str, _Entry] = {}
        self._leaving: set[str] = set()
        self._passes = self._samples = 0
        self._of_towers: list[dict[str, Change]] = []

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def weights(self) -> list[str]:
        return [name for name, entry in self._entries.items() if entry.kept is None]

    @property
    def ordered(self) -> list[str]:
        """The tensors whose values depend on how a batch is split."""
        return [name for name, entry in self._entries.items() if entry.rule is Rule.ORDERED]

    @property
    def unknown(self) -> list[str]:
        """The tensors whose changes no traced pass has shown, such as a backward hook's."""
        return [name for name, entry in self._entries.items() if entry.rule is Rule.UNKNOWN]

    @property
    def not_averages(self) -> list[str]:
        """The buffers that are not combined by averaging."""
        entries = self._entries.items()
        return [name for name, entry in entries if entry.kept is not None and entry.rule is not Rule.MEAN]

    def _tensor(self, name: str) -> Tensor:
        path, _, attribute = name.rpartition(".")
        tensor: Tensor = getattr(self._model.get_submodule(path), attribute)
        return tensor

    def add(self, name: str, rule: Rule, start: Tensor | None) -> None:
        if name in self:
            self._entries[name].rule = rule
            return
        start = None if start is None else start.clone()
        is_weight = isinstance(self._tensor(name), nn.Parameter)
        self._entries[name] = _Entry(rule, start, None if is_weight else start)

    def average_from_next_step(self, name: str) -> None:
        self._entries[name].rule = Rule.MEAN
        self._leaving.add(name)

    def end_step(self) -> None:
        while self._leaving:
            del self._entries[self._leaving.pop()]

    def begin_step(self) -> None:
        self._passes, self._samples, self._of_towers = 0, 0, []
        for name, entry in self._entries.items():
            if entry.kept is not None:
                entry.start = entry.kept = self._tensor(name).detach().clone()
            else:
                entry.start = self._tensor(name).detach().clone()

    def count_pass(self, samples: int) -> None:
        self._passes, self._samples = self._passes + 1, self._samples + samples
        for name in self._entries:
            self.keep(name)

    def keep(self, name: str) -> None:
        if (entry := self._entries[name]).kept is not None:
            entry.kept = self._tensor(name).detach().clone()

    def restore(self) -> None:
        for name, entry in self._entries.items():
            if entry.kept is not None:
                self._put(name, entry.kept)

    def discard(self) -> None:
        for entry in self._entries.values():
            if entry.kept is not None:
                entry.kept = entry.start

    def _put(self, name: str, value: Tensor) -> None:
        if (tensor := self._tensor(name)).shape == value.shape:
            tensor.data.copy_(value)
        else:
            tensor.data = value.to(tensor.device, copy=True)

    def change(self) -> float:
        """0 if there is nothing to commit, and NaN if a buffer that was finite no longer is."""
        for entry in self._entries.values():
            start, kept = entry.start, entry.kept
            if kept is None or start is None or kept.shape != start.shape:
                continue
            if (start.isfinite() & ~kept.isfinite()).any():
                return math.nan
        return float(bool(self._entries or self._of_towers))

    def changes(self, names: Sequence[str] | None = None) -> dict[str, Change]:
        found = {}
        for name, entry in self._entries.items():
            if (self._passes or entry.kept is None) and (names is None or name in names):
                now = self._tensor(name).detach() if entry.kept is None else entry.kept
                values, places = now.flatten(), None
                if entry.start is not None and entry.start.shape == now.shape:
                    places = _differing(values, entry.start.flatten()).nonzero().flatten()
                    values, places = values[places], places.cpu()
                rest = self._passes, self._samples, tuple(now.shape), places, values.to("cpu", copy=True)
                found[name] = Change(entry.rule.value, *rest)
        return found

    def absorb(self, changes: dict[str, Change]) -> None:
        """Add another tower's changes."""
        self._of_towers.append(changes)

    def commit(self) -> None:
        """Give all ranks the same values. They call it together."""
        if self._group.size > 1 or self._of_towers:
            everyones = self._gathered() if self._group.size > 1 else [self.changes(), *self._of_towers]
            for name in sorted({name for changes in everyones for name in changes}):
                start = self._entries[name].start if name in self else self._tensor(name).detach().clone()
                changes = [changes[name] for changes in everyones if name in changes]
                self._put(name, _combined(name, start, changes))
                if name in self:
                    self.keep(name)

    def _gathered(self) -> list[dict[str, Change]]:
        """All-gather the ranks' changes, except for weights that all changed alike, such as a teacher's average."""
        weights = self.weights
        sums = self._group.all_gather_json(
            dict(zip(weights, checksum(map(self._tensor, weights)), strict=True))
        )
        for name in (name for each in sums for name in each if name not in self):
            self.add(name, Rule.ORDERED, None)
        alike = {name for name in weights if all(each.get(name) == sums[0].get(name) for each in sums)}
        mine = self.changes([name for name in self._entries if name not in alike])
        message = serialization.encode({name: tuple(change) for name, change in mine.items()})
        decoded: list[dict[str, Any]] = [
            serialization.decode(each, torch.device("cpu")) for each in self._group.all_gather_bytes(message)
        ]
        return [{name: Change(*change) for name, change in each.items()} for each in decoded]


def _differing(ours: Tensor, theirs: Tensor) -> Tensor:
    return (ours != theirs) & ~(ours.isnan() & theirs.isnan())


def _combined(name: str, start: Tensor | None, changes: list[Change]) -> Tensor:
    shape = changes[0].shape
    if any(each.shape != shape for each in changes):
        raise _conflict(name)
    has_start = start is not None and start.shape == shape
    base = start.flatten().cpu() if start is not None and has_start else torch.zeros(math.prod(shape))
    base = base.to(changes[0].values.dtype)
    results = [
        each.values if each.places is None else base.index_put((each.places,), each.values)
        for each in changes
    ]
    rules = {each.rule for each in changes} - {Rule.UNKNOWN}
    if not rules and has_start and all(_differing(each, base).all() for each in results):
        rules = {Rule.MEAN}
    if rules == {Rule.SUM} and has_start:
        result = sum((each - base for each in results[1:]), results[0])
    elif rules in ({Rule.MAX}, {Rule.MIN}):
        result = (torch.amax if Rule.MAX in rules else torch.amin)(torch.stack(results), 0)
    elif rules == {Rule.MEAN}:
        result = _mean(results, [each.samples for each in changes])
    else:
        result = _merged(name, base if has_start else None, results, [each.passes for each in changes])
    return result.view(shape)


def _mean(results: list[Tensor], samples: list[int]) -> Tensor:
    wide = torch.promote_types(results[0].dtype, torch.float64)
    mean = torch.stack([each.to(wide) * count for each, count in zip(results, samples, strict=True)]).sum(0)
    mean = mean / sum(samples) if results[0].dtype.is_floating_point else (mean / sum(samples)).round()
    return torch.where((torch.stack(results) == results[0]).all(0), results[0], mean.to(results[0].dtype))


def _merged(name: str, start: Tensor | None, results: list[Tensor], passes: list[int]) -> Tensor:
    """Merge changes to different elements. In a short batch, ranks that ran more passes win over those behind."""
    merged, is_taken = results[0].clone(), torch.zeros_like(results[0], dtype=torch.bool)
    for count, result in sorted(zip(passes, results, strict=True), key=lambda each: -each[0]):
        is_changed = torch.ones_like(is_taken) if start is None else _differing(result, start)
        both = is_changed & is_taken
        if count == max(passes) and not is_close(result[both], merged[both]):
            raise _conflict(name)
        merged = torch.where(is_changed & ~is_taken, result, merged)
        is_taken |= is_changed
    return merged


def _conflict(name: str) -> BadInput:
    return BadInput(
        f"each data-parallel rank or tower sets {name} from its own samples, and their values cannot be combined; "
        "compute it from oarlock.comm.all_gather of the samples, or set it in model(), or use one rank, "
        "or tp or pp alone"
    )
