"""Find a model's blocks, such as a transformer's layers: the units of sharding, recomputation and compilation."""

import fnmatch
from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from oarlock.errors import BadInput, suggest
from oarlock.torch_private import NormWithStatistics

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def is_chain(module: nn.Module) -> bool:
    """Return whether the module is an `nn.Sequential` that has not overridden `forward`."""
    return isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward


def matching(model: nn.Module, pattern: str) -> list[str]:
    """Return the names of the modules that match `pattern`, where * matches one part of a dotted name."""
    parts = pattern.split(".")
    return [
        name
        for name, _ in model.named_modules()
        if name and len(mine := name.split(".")) == len(parts) and all(map(fnmatch.fnmatchcase, mine, parts))
    ]


def find_blocks(model: nn.Module, explicit: Sequence[str] | None) -> list[str]:
    """Return the blocks that `explicit` names, or else the outermost composite modules that repeat in containers."""
    if explicit is not None:
        return _named(model, [explicit] if isinstance(explicit, str) else explicit)
    members = [
        child
        for module in model.modules()
        if isinstance(module, _CONTAINERS)
        for child in module.children()
        if _is_composite(child)
    ]
    repeats = Counter(map(_kind, members))
    repeated = {child for child in members if repeats[_kind(child)] > 1}
    # A model of one layer still has a block, so that it is treated like a deeper one.
    listed = {child for module in model.modules() if isinstance(module, nn.ModuleList) for child in module}
    return list(_outermost(model, "", repeated or listed.intersection(members)))


def _is_composite(module: nn.Module) -> bool:
    children = list(module.children())
    if isinstance(module, nn.ModuleList | nn.ModuleDict) or not children or not list(module.parameters()):
        return False
    # A stage of a ResNet is a chain of blocks, not a block.
    return not (
        is_chain(module) and len({type(child) for child in children}) == 1 and _is_composite(children[0])
    )


def _kind(module: nn.Module) -> tuple[type, ...]:
    return (type(module), *(map(type, module.children()) if is_chain(module) else ()))


def _outermost(module: nn.Module, prefix: str, wanted: set[nn.Module]) -> Iterator[str]:
    for name, child in module.named_children():
        if child in wanted:
            yield prefix + name
        else:
            yield from _outermost(child, f"{prefix}{name}.", wanted)


def _named(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    blocks = []
    for pattern in patterns:
        if not (names := matching(model, pattern)):
            hint = suggest(pattern, (name for name, _ in model.named_modules() if name))
            raise BadInput(f"splits() names the block {pattern}, but the model has no such module{hint}")
        for name in names:
            if isinstance(model.get_submodule(name), nn.ModuleList | nn.ModuleDict):
                raise BadInput(f"splits() names {name}, a container that is never called; write {name}.*")
        blocks += names
    return list(dict.fromkeys(blocks))


def callable_children(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """Yield the names of a module's children, descending into `ModuleList` and `ModuleDict`, which are never called."""
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from callable_children(child, f"{prefix}{name}.")
        else:
            yield prefix + name


def top_level_modules(model: nn.Module, blocks: Sequence[str], prefix: str = "") -> Iterator[str]:
    """Yield the blocks, and the largest stateful modules outside them, such as the embedding and the head.

    Each gets its own dropout seeds and its own compiled graph, and can begin a pipeline stage.
    """
    for child in callable_children(model):
        name, module = prefix + child, model.get_submodule(child)
        if name not in blocks and (is_chain(module) or any(block.startswith(f"{name}.") for block in blocks)):
            yield from top_level_modules(module, blocks, f"{name}.")
        elif name in blocks or _has_state(module):
            yield name


def _has_state(module: nn.Module) -> bool:
    if isinstance(module, nn.ParameterList | nn.ParameterDict):
        return False
    return bool(list(module.parameters())) or any(
        isinstance(each, NormWithStatistics) for each in module.modules()
    )
