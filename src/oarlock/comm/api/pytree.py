"""Pytrees: nested lists, tuples and dicts of tensors. A leaf's path, such as `['a'][0]`, pairs it across ranks."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, strided

from oarlock.errors import BadInput


def tree_map_with_path(tree: Any, function: Callable[[str, Any], Any], path: str = "") -> Any:
    """Rebuild the tree with `function(path, leaf)` in place of each leaf."""
    if isinstance(tree, Mapping):
        if odd := [key for key in tree if type(key) not in (str, int)]:
            raise BadInput(f"the key {odd[0]!r} cannot be paired across ranks; use strings or integers")
        return {key: tree_map_with_path(item, function, f"{path}[{key!r}]") for key, item in tree.items()}
    if not isinstance(tree, list | tuple):
        return function(path, tree)
    items = [tree_map_with_path(item, function, f"{path}[{index}]") for index, item in enumerate(tree)]
    return items if isinstance(tree, list) else getattr(tree, "_make", tuple)(items)


def flatten_with_paths(tree: Any) -> dict[str, Tensor]:
    """The leaves by path. Raises unless all are plain dense tensors."""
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

    tree_map_with_path(tree, note)
    return tensors


def named(path: str) -> str:
    """A path as error messages spell it."""
    return f"the input{path}"


def treespec(tree: Any) -> Any:
    """The tree's structure without its leaves, in a form that survives JSON."""
    if isinstance(tree, Mapping):
        return ["dict", [[key, treespec(item)] for key, item in tree.items()]]
    if isinstance(tree, list | tuple):
        return ["list" if isinstance(tree, list) else "tuple", [treespec(item) for item in tree]]
    return None


def from_treespec(spec: Any) -> Any:
    """A tree of that structure, with None for each leaf."""
    if spec is None:
        return None
    kind, items = spec
    if kind == "dict":
        return {key: from_treespec(item) for key, item in items}
    return (list if kind == "list" else tuple)(map(from_treespec, items))
