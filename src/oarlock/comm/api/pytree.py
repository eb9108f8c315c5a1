"""Nested lists, tuples and dicts of tensors. A tensor's path, such as `['a'][0]`, pairs it across ranks."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, strided

from oarlock.errors import BadInput


def mapped(nest: Any, function: Callable[[str, Any], Any], path: str = "") -> Any:
    """The same nesting, with `function(path, leaf)` for each leaf."""
    if isinstance(nest, Mapping):
        if odd := [key for key in nest if type(key) not in (str, int)]:
            raise BadInput(f"the key {odd[0]!r} cannot be paired across ranks; use strings or integers")
        return {key: mapped(item, function, f"{path}[{key!r}]") for key, item in nest.items()}
    if not isinstance(nest, list | tuple):
        return function(path, nest)
    items = [mapped(item, function, f"{path}[{index}]") for index, item in enumerate(nest)]
    return items if isinstance(nest, list) else getattr(nest, "_make", tuple)(items)


def tensors_of(nest: Any) -> dict[str, Tensor]:
    tensors = {}

    def note(path: str, leaf: Any) -> None:
        if not isinstance(leaf, Tensor):
            raise BadInput(
                f"{named(path)} is of type {type(leaf).__name__}, not a tensor; wrap it in torch.tensor, or "
                "use an object collective such as all_gather_object"
            )
        if leaf.layout != strided or leaf.is_nested or leaf.is_quantized or hasattr(leaf, "device_mesh"):
            raise BadInput(
                f"{named(path)} is sparse, jagged, quantized or a DTensor; pass a plain dense tensor"
            )
        tensors[path] = leaf

    mapped(nest, note)
    return tensors


def named(path: str) -> str:
    return f"the input{path}"


def outline(nest: Any) -> Any:
    """The nesting alone, in a form that survives JSON."""
    if isinstance(nest, Mapping):
        return ["dict", [[key, outline(item)] for key, item in nest.items()]]
    if isinstance(nest, list | tuple):
        return ["list" if isinstance(nest, list) else "tuple", [outline(item) for item in nest]]
    return None


def from_outline(outlined: Any) -> Any:
    """The nesting, with None for each leaf."""
    if outlined is None:
        return None
    kind, items = outlined
    if kind == "dict":
        return {key: from_outline(item) for key, item in items}
    return (list if kind == "list" else tuple)(map(from_outline, items))
