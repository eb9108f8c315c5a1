"""Load a dataset's samples in a compact form, such as images as bytes, and finish them on the device.

A built-in dataset offers this by `_compact_twin(dataset, experimental)`, which returns the fields of a `Twin`, or
None. The tasks cannot import this module, hence the duck typing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import Subset


class Twin(NamedTuple):
    """A dataset with the same indices and random draws as another, and smaller samples."""

    dataset: Any
    collate: Callable[[list[Any]], Any] | None
    """None for `default_collate`."""
    finish: Callable[[Any], Any]
    """Turns a collated micro-batch, on its device, into the other dataset's. It leaves its argument unchanged."""


def twin_of(dataset: Any, experimental: bool) -> Twin | None:
    """Return the twin that a dataset offers. With `experimental`, it may use code that no GPU has run yet."""
    if type(dataset) is Subset:
        whole = twin_of(dataset.dataset, experimental)
        return whole and whole._replace(dataset=Subset(whole.dataset, dataset.indices))
    # Not getattr: a subclass, or a wrapper that forwards attributes, may give other samples than the twin.
    for holder in (type(dataset), dataset):
        if offer := getattr(holder, "__dict__", {}).get("_compact_twin"):
            fields = offer(dataset, experimental)
            return None if fields is None else Twin(*fields)
    return None
