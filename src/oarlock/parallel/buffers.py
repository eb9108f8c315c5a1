"""Keep buffers, such as BatchNorm's statistics, the same on every rank and in every layout.

Each micro-batch of a step starts from the same values, and their changes are averaged by sample count. Buffers for
which that is wrong (see `buffer_rules.py`) are left to `InPlace`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from oarlock import torch_private
from oarlock.comm.group import Group
from oarlock.errors import listing
from oarlock.parallel.buffer_rules import BufferWatch, Rule
from oarlock.parallel.in_place import InPlace

_LITTLE_BYTES = 1 << 20
Slot = tuple[str, nn.Module, str]
"""A buffer's name, module and attribute."""


class _Bundle:
    """Buffers of one dtype, handled as one flat tensor."""

    def __init__(self, slots: list[Slot], in_place: InPlace) -> None:
        self._slots, self._in_place = slots, in_place
        tensors = [torch_private.buffer_of(module, attribute) for _, module, attribute in slots]
        self.start = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
        chunks = self.start.split([tensor.numel() for tensor in tensors])
        self._starts = [chunk.view_as(tensor) for chunk, tensor in zip(chunks, tensors, strict=True)]
        self.starts = {name: start for (name, _, _), start in zip(slots, self._starts, strict=True)}
        self._exact = not (self.start.is_floating_point() or self.start.is_complex())
        wide = torch.float64 if self._exact else torch.promote_types(self.start.dtype, torch.float32)
        self.change = torch.zeros_like(self.start, dtype=wide)

    def _now(self) -> list[Tensor]:
        # Looked up each time, since a module may assign a new tensor. `.data` leaves autograd's checks alone.
        tensors = [torch_private.buffer_of(module, attribute).data for _, module, attribute in self._slots]
        for place, ((name, _, _), start) in enumerate(zip(self._slots, self._starts, strict=True)):
            if tensors[place].shape != start.shape and name not in self._in_place:
                self._in_place.add(name, Rule.MEAN, start)
            if name in self._in_place:
                tensors[place] = start
        return tensors

    def remember(self) -> None:
        torch_private.copy_all(self._starts, self._now())
        self.change.zero_()

    def restore(self) -> None:
        torch_private.copy_all(self._now(), self._starts)

    def count(self, samples: int) -> None:
        now = torch_private.flatten_all(self._now())
        difference = now.to(self.change.dtype) - self._origin().to(self.change.dtype)
        # Masks hold infinities, and their difference is not 0.
        self.change.add_(difference.masked_fill_(now == self.start, 0), alpha=samples)

    def _origin(self) -> Tensor:
        """Return the values that changes are measured from. Infinities, as in a new running minimum, count as 0."""
        return self.start if self._exact else self.start.nan_to_num(0, 0, 0)

    def advance(self, samples: float) -> None:
        mean = self.change.div_(samples)
        if self._exact:
            self.start.copy_(self.start + (mean.sign() * mean.abs().ceil()).long())
        else:
            self.start.copy_(torch.where(mean == 0, self.start, self._origin() + mean.to(self.start.dtype)))


class Buffers:
    def __init__(
        self,
        model: nn.Module,
        keys: Collection[str],
        group: Group,
        say: Callable[[str], None] = lambda _: None,
    ) -> None:
        """Only the buffers among the state-dict `keys` are kept alike; the others are caches, or another stage's."""
        self._model, self._group, self._say = model, group, say
        self.in_place = InPlace(model, group)
        kinds: dict[tuple[torch.dtype, bool], list[Slot]] = {}
        for name, buffer in model.named_buffers():
            path, _, attribute = name.rpartition(".")
            module = model.get_submodule(path)
            # Constants stay apart from statistics, so that they are never sent.
            slots = kinds.setdefault((buffer.dtype, isinstance(module, torch_private.NormWithStatistics)), [])
            if name in keys:
                slots.append((name, module, attribute))
        self.kinds = len(kinds) + 1
        """The length of `changes`, which is the same on every pipeline stage."""
        self._bundles = {
            kind: _Bundle(slots, self.in_place) for kind, slots in enumerate(kinds.values()) if slots
        }
        self.others = [slot for (_, is_norms), slots in kinds.items() if not is_norms for slot in slots]
        """The buffers that are not a norm's statistics. Most are constants."""
        self._starts = {
            name: each for bundle in self._bundles.values() for name, each in bundle.starts.items()
        }
        self._is_small = sum(self._starts[name].nbytes for name, _, _ in self.others) <= _LITTLE_BYTES
        self._wants_watch, self._known_to_change = bool(self.others), set[str]()
        self._watches_again, self._flags = False, set[str]()
        self._marks: dict[str, tuple[int, int]] = {}
        self.averaged: list[str] = []
        """Those of `others` that are averages of what the batch gives."""

    @property
    def needs_host(self) -> bool:
        """Whether `commit` is needed. `commit_unless` sends even constant buffers, and nothing of `in_place`."""
        return bool(self.in_place) or not (self._group.size == 1 or self._is_small)

    @contextmanager
    def watching(self, samples: int) -> Iterator[None]:
        """Trace an eager forward pass of training, if buffers may have begun to change."""
        if not (self._wants_watch and samples):
            yield
            return
        watch = BufferWatch(self._model, [name for name, _, _ in self.others], samples)
        # Otherwise a model that compiles itself would be traced with the watch, or never again.
        with torch.compiler.set_stance("force_eager"), watch:
            yield
        self._wants_watch, changed = False, self._newly_changed()
        # A first update often differs from later ones.
        self._watches_again = not self._known_to_change and bool(changed or watch.rules())
        self._classify(watch.rules(), changed)

    def _classify(self, rules: Mapping[str, Rule], changed: Collection[str]) -> None:
        self._known_to_change.update(changed, rules)
        # A module's flags and positions go with the tensors that they describe.
        modules = {name.rpartition(".")[0] for name, rule in rules.items() if rule is not Rule.MEAN}
        for name in (name for name, _, _ in self.others if name in rules or name in changed):
            if name.rpartition(".")[0] in modules:
                self.in_place.add(name, rules.get(name, Rule.ORDERED), self._starts[name])
            elif name in self.in_place and name not in self._flags:
                self.in_place.average_from_next_step(name)
        self.averaged = [name for name in rules if name not in self.in_place]

    def add_weights(self, weights: Collection[str]) -> None:
        """Track weights that a pass has changed, with their modules' buffers, such as an `initialized` flag."""
        for name in weights:
            self.in_place.add(name, Rule.ORDERED, None)
        modules = {name.rpartition(".")[0] for name in weights}
        for name, _, _ in self.others:
            if name.rpartition(".")[0] in modules:
                self._flags.add(name)
                self.in_place.add(name, Rule.ORDERED, self._starts[name])

    def _newly_changed(self) -> list[str]:
        """Return the buffers changed since the last call.

        It reads version counters, so it does not wait for the device.
        """
        buffers = {
            name: torch_private.buffer_of(module, attribute) for name, module, attribute in self.others
        }
        marks = {name: (id(each), torch_private.version(each)) for name, each in buffers.items()}
        before, self._marks = self._marks, marks
        return [name for name, mark in before.items() if marks[name] != mark]

    def begin_step(self) -> None:
        self.in_place.end_step()
        for bundle in self._bundles.values():
            bundle.remember()
        self.in_place.begin_step()
        self._newly_changed()

    def restore(self) -> None:
        """Put back the values that the next micro-batch starts from, also after recomputation has changed them."""
        for bundle in self._bundles.values():
            bundle.restore()
        self.in_place.restore()

    def discard(self, merge_weights: bool = False) -> None:
        """Go back to the values at the start of the step. Weights stay changed, so all ranks then merge them."""
        self.in_place.discard()
        self.restore()
        if merge_weights:
            self.in_place.commit()

    def count_forward(self, samples: int) -> None:
        for name in self._newly_changed():
            if name not in self._known_to_change and name not in self.in_place:
                self._wants_watch = True
                self.in_place.add(name, Rule.UNKNOWN, self._starts[name])
            self._known_to_change.add(name)
        if samples:
            for bundle in self._bundles.values():
                bundle.count(samples)
            self.in_place.count_pass(samples)

    def count_backward(self, samples: int) -> None:
        """Track buffers that only backward changes, such as a hook's statistics of gradients."""
        for name in self._newly_changed():
            if name not in self._known_to_change:
                if name not in self.in_place:
                    self.in_place.add(name, Rule.UNKNOWN, self._starts[name])
                if samples:
                    self.in_place.keep(name)

    def remark_on_averages(self) -> None:
        """Say once which buffers are averaged. Call it in a step of several micro-batches."""
        if self.averaged:
            self._say(
                f"each micro-batch updates {listing(self.averaged)} from the same values, and the results are "
                "averaged; oarlock verify shows whether that is what the whole batch would give"
            )
            self.averaged = []

    def absorb(self, other: "Buffers") -> None:
        """Count the passes of another tower too, while the model holds its tensors."""
        if other.in_place:
            self.in_place.absorb(other.in_place.changes())
        for kind, bundle in self._bundles.items():
            bundle.change.add_(other._bundles[kind].change.to(bundle.change.device, non_blocking=True))

    def changes(self) -> list[Tensor | float]:
        """How much each kind of buffer has changed. Sum these over the ranks, and pass the sums to `commit`."""
        bundles, kinds = self._bundles, range(self.kinds - 1)
        averaged = [bundles[kind].change.abs().sum() if kind in bundles else 0.0 for kind in kinds]
        return [*averaged, self.in_place.change()]

    def commit(self, changes: Sequence[float], samples: float) -> None:
        self._wants_watch, self._watches_again = self._wants_watch or self._watches_again, False
        for kind, bundle in self._bundles.items():
            if changes[kind]:
                self._group.all_reduce(bundle.change)
                bundle.advance(samples)
        self.restore()
        if changes[-1]:
            self.in_place.commit()

    def commit_unless(self, skip: Tensor, samples: float) -> None:
        """`commit` for a host that has not read the changes. `skip` is a flag on the device."""
        for bundle in self._bundles.values():
            bundle.change.masked_fill_(skip, 0)
        self.commit([True] * (self.kinds - 1) + [False], samples)
