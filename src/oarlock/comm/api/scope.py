"""Which ranks the public collectives span at this moment, and whether this rank's rows are real."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch.distributed as dist

from oarlock.comm.api import external_groups
from oarlock.comm.group import Group
from oarlock.errors import BadInput


@dataclass
class Scope:
    group: Group
    dummy: bool = False
    """This rank is only keeping step with the others, so it adds no rows."""
    before_collective: Callable[[], None] | None = None


_active: list[Scope] = []


def current(process_group: dist.ProcessGroup | None = None) -> Scope:
    """This waits for no other rank."""
    return _on(process_group, external_groups.plain)


def for_collective(process_group: dist.ProcessGroup | None) -> Scope:
    """All ranks of the group call this together."""
    # First, because a rank without samples comes only once it has heard of the collective.
    if _active and (before_collective := _active[-1].before_collective):
        before_collective()
    return _on(process_group, external_groups.fastest)


def _on(process_group: dist.ProcessGroup | None, wrap: Callable[[dist.ProcessGroup], Group]) -> Scope:
    if process_group is None:
        if _active:
            return _active[-1]
        return Scope(wrap(dist.group.WORLD) if dist.group.WORLD else Group())
    if not isinstance(process_group, dist.ProcessGroup):
        raise BadInput(
            f"group={process_group!r} is not a process group that this rank belongs to; pass one from "
            "torch.distributed.new_group, on its members only"
        )
    # A filler is one in every group.
    return replace(_active[-1], group=wrap(process_group)) if _active else Scope(wrap(process_group))


@contextmanager
def entered(scope: Scope) -> Iterator[Scope]:
    _active.append(scope)
    try:
        yield scope
    finally:
        _active[:] = [other for other in _active if other is not scope]
