"""Find tensors whose copies on different ranks have drifted apart, as when a hook or callback changes only one."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from oarlock.comm.group import Group

_COLUMNS = 1021
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def checksum(tensors: Iterable[Tensor]) -> list[int]:
    """Return a checksum of each tensor's bits, computed on its device from position-weighted row and column sums."""
    sums = []
    for tensor in tensors:
        real = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
        kind = _INTEGERS.get(real.element_size(), torch.int64)
        bits = real.view(kind).flatten()
        if whole := len(bits) // _COLUMNS * _COLUMNS:
            table = bits[:whole].view(-1, _COLUMNS)
            # In their own width, where they wrap around: a wider sum would first copy the tensor.
            bits = torch.cat([table.sum(0, dtype=kind), table.sum(1, dtype=kind), bits[whole:]])
        sums.append((bits * torch.arange(1, 2 * len(bits) + 1, 2, device=bits.device).square()).sum())
    return torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []


def is_close(ours: Tensor, theirs: Tensor) -> bool:
    """Return whether two tensors differ by no more than rounding on different hardware can explain."""
    if not (ours.is_floating_point() or ours.is_complex()):
        return torch.equal(ours, theirs)
    size = float(theirs.abs().nan_to_num(0, 0).max()) if theirs.numel() else 0.0
    return torch.allclose(ours, theirs, 0, size * torch.finfo(ours.dtype).eps ** 0.5, equal_nan=True)


def drifted(tensors: Mapping[str, Tensor], group: Group) -> list[str]:
    """Return the tensors that differ within the group by more than rounding. The others get rank 0's values."""
    if group.size == 1:
        return []
    mine = [
        [list(each.shape), bits]
        for each, bits in zip(tensors.values(), checksum(tensors.values()), strict=True)
    ]
    if group.agree(mine):
        return []
    found = []
    for (name, tensor), *copies in zip(tensors.items(), *group.all_gather_json(mine), strict=True):
        if any(shape != copies[0][0] for shape, _ in copies):
            found.append(name)
        elif any(bits != copies[0][1] for _, bits in copies):
            group.broadcast(first := tensor.detach().clone(memory_format=torch.contiguous_format))
            if all(group.announce(is_close(tensor.detach(), first))()):
                tensor.data.copy_(first)
            else:
                found.append(name)
    return found
