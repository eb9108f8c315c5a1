"""Copy-on-write weights: the ranks of a host hold one copy in shared memory, yet each can write to its own view.

A task or callback may change weights in place. Such a write must stay in its rank, and must be noticed.
"""

import mmap
from pathlib import Path

import numpy as np
import torch

_PAGEMAP = Path("/proc/self/pagemap")
# The top three bits of a page's entry: present, swapped out, still the file's.
_PRESENT, _SWAPPED = 0b100, 0b010


class CopyOnWriteTensor:
    """Two mappings of one shared file: `shared`, and the copy-on-write `private`."""

    def __init__(self, descriptor: int, numel: int, dtype: torch.dtype) -> None:
        size = numel * dtype.itemsize
        self.shared = torch.frombuffer(mmap.mmap(descriptor, size), dtype=dtype)
        """All ranks see what is written here."""
        self._mapping = mmap.mmap(descriptor, size, flags=mmap.MAP_PRIVATE)
        self.private = torch.frombuffer(self._mapping, dtype=dtype)
        """Shows `shared`, but a write copies the page first, so no other rank sees it."""

    def was_written(self) -> bool:
        """Whether any page of `private` has been copied.

        The kernel's page map shows even writes that torch does not see.
        """
        with _PAGEMAP.open("rb", buffering=0) as pagemap:
            pagemap.seek(self.private.data_ptr() // mmap.PAGESIZE * 8)
            entries = np.fromfile(pagemap, np.uint64, -(-len(self._mapping) // mmap.PAGESIZE))
        flags = entries >> np.uint64(61)
        return bool(((flags == _PRESENT) | (flags == _SWAPPED)).any())

    def forget_writes(self) -> None:
        """Drop the copied pages, so that `private` shows `shared` again."""
        self._mapping.madvise(mmap.MADV_DONTNEED)

    def works(self) -> bool:
        """Test that a write is noticed and can be dropped. Some sandboxes hide the page map."""
        try:
            self.private[0].item()
            clean = not self.was_written()
            self.private[0] = 1
            noticed = self.was_written()
            self.forget_writes()
            return clean and noticed and not self.private[0].item()
        except OSError:
            return False
