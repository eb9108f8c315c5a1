"""Shared parts of the tensor subclasses and modes that implement `__torch_function__`."""

from typing import Any

from torch import Tensor

from oarlock.torch_private import tree_flatten

METADATA = frozenset(
    "shape size dim ndim ndimension numel nelement __len__ dtype device layout is_cuda is_cpu is_meta "  # noqa: SIM905
    "is_sparse is_nested is_floating_point is_complex element_size get_device requires_grad __hash__".split()
)
"""The methods and properties that a tensor without values can answer."""


def name_of(function: Any) -> str:
    """Return a torch function's name or, if it reads a property such as `shape`, the property's."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in nested lists, tuples and dicts."""
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, Tensor)]
