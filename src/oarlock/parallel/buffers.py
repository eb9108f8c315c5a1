"""Keep buffers, such as BatchNorm's statistics, the same on every rank and in every layout.

Each micro-batch of a step starts from the same values, and their changes are averaged by sample count.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from oarlock import torch_private
from oarlock.comm.group import Group
from oarlock.errors import BadInput

_LITTLE_BYTES = 1 << 20


class _Bundle:
    """Buffers of one dtype, handled as one flat tensor."""

    def __init__(self, slots: list[tuple[str, nn.Module, str]]) -> None:
        self._slots = slots
        tensors = [torch_private.buffer_of(module, attribute) for _, module, attribute in slots]
        self._shapes = [tensor.shape for tensor in tensors]
        self.start = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
        pieces = self.start.split([tensor.numel() for tensor in tensors])
        self._starts = [piece.view(shape) for piece, shape in zip(pieces, self._shapes, strict=True)]
        self._exact = not (self.start.is_floating_point() or self.start.is_complex())
        wide = torch.float64 if self._exact else torch.promote_types(self.start.dtype, torch.float32)
        self.change = torch.zeros_like(self.start, dtype=wide)

    def _now(self) -> list[Tensor]:
        # Looked up each time, since a module may assign a new tensor. `.data` leaves autograd's checks alone.
        tensors = [torch_private.buffer_of(module, attribute).data for _, module, attribute in self._slots]
        for (name, _, _), tensor, shape in zip(self._slots, tensors, self._shapes, strict=True):
            if tensor.shape != shape:
                raise BadInput(
                    f"the buffer {name} changed its shape from {list(shape)} to {list(tensor.shape)}, so ranks "
                    "cannot agree on it; give it its final shape in model(), or register it with persistent=False"
                )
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
        """A running minimum starts at infinity, and its first value is no change from that."""
        return self.start if self._exact else self.start.nan_to_num(0, 0, 0)

    def advance(self, samples: float) -> None:
        mean = self.change.div_(samples)
        if self._exact:
            self.start.copy_(self.start + (mean.sign() * mean.abs().ceil()).long())
        else:
            self.start.copy_(torch.where(mean == 0, self.start, self._origin() + mean.to(self.start.dtype)))


class Buffers:
    def __init__(self, model: nn.Module, keys: Collection[str], group: Group) -> None:
        """Only the buffers among the state-dict `keys` are kept alike; the others are caches, or another stage's."""
        self._group = group
        kinds: dict[tuple[torch.dtype, bool], list[tuple[str, nn.Module, str]]] = {}
        for name, buffer in model.named_buffers():
            path, _, attribute = name.rpartition(".")
            module = model.get_submodule(path)
            # Constants stay apart from statistics, so that they are never sent.
            slots = kinds.setdefault((buffer.dtype, isinstance(module, torch_private.NormWithStatistics)), [])
            if name in keys:
                slots.append((name, module, attribute))
        self.kinds = len(kinds)
        """The length of `changes`, which is the same on every pipeline stage."""
        self._bundles = {kind: _Bundle(slots) for kind, slots in enumerate(kinds.values()) if slots}
        constants = (
            self._bundles[kind]
            for kind, (_, is_norms) in enumerate(kinds)
            if not is_norms and kind in self._bundles
        )
        self.are_cheap_to_send = (
            group.size == 1 or sum(each.change.nbytes for each in constants) <= _LITTLE_BYTES
        )
        """Even those that never change, as `commit_unless` must."""

    def begin_step(self) -> None:
        for bundle in self._bundles.values():
            bundle.remember()

    def restore(self) -> None:
        for bundle in self._bundles.values():
            bundle.restore()

    def count_forward(self, samples: int) -> None:
        if samples:
            for bundle in self._bundles.values():
                bundle.count(samples)

    def absorb(self, other: "Buffers") -> None:
        """Count the passes of another tower too."""
        for kind, bundle in self._bundles.items():
            bundle.change.add_(other._bundles[kind].change.to(bundle.change.device, non_blocking=True))

    def changes(self) -> list[Tensor | float]:
        """How much each kind of buffer has changed. Sum these over the ranks, and pass the sums to `commit`."""
        bundles = self._bundles
        return [bundles[kind].change.abs().sum() if kind in bundles else 0.0 for kind in range(self.kinds)]

    def commit(self, changes: Sequence[float], samples: float) -> None:
        for kind, bundle in self._bundles.items():
            if changes[kind]:
                self._group.all_reduce(bundle.change)
                bundle.advance(samples)
        self.restore()

    def commit_unless(self, skip: Tensor, samples: float) -> None:
        """`commit` for a host that has not read the changes. `skip` is a flag on the device."""
        for bundle in self._bundles.values():
            bundle.change.masked_fill_(skip, 0)
        self.commit([True] * self.kinds, samples)
