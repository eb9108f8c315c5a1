"""Which ranks a public collective spans when the caller names no group.

The trainer enters a `Scope` of the data-parallel ranks around the task's code. Outside any scope the default is
torch's default process group, or else this process alone.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch.distributed as dist

from oarlock import torch_private
from oarlock.comm.api import external_groups
from oarlock.comm.group import Group
from oarlock.errors import BadInput


@dataclass
class Scope:
    """The default group, and the state of the micro-batch that is running."""

    group: Group
    dummy: bool = False
    """This rank runs a dummy micro-batch, only to join the collectives, so it adds no rows to them."""
    before_collective: Callable[[], None] | None = None
    due_in_backward: int = 0
    """How many collectives the step's backward passes have yet to run. One that came unannounced stays counted."""


_active: list[Scope] = []


def current(process_group: dist.ProcessGroup | None = None) -> Scope:
    """The scope for `process_group`, or the default one. It does not communicate."""
    return _on(process_group, external_groups.plain)


def for_collective(process_group: dist.ProcessGroup | None) -> Scope:
    """As `current`, for a collective that is about to run. It may communicate, so all ranks call it together."""
    # This comes first: a rank without samples joins only once it is told that there is a collective.
    if _active and (before_collective := _active[-1].before_collective):
        before_collective()
    if torch_private.in_backward():
        current().due_in_backward += 1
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
    # Keep `dummy`: it holds in every group.
    return replace(_active[-1], group=wrap(process_group)) if _active else Scope(wrap(process_group))


@contextmanager
def entered(scope: Scope) -> Iterator[Scope]:
    _active.append(scope)
    try:
        yield scope
    finally:
        _active[:] = [other for other in _active if other is not scope]
