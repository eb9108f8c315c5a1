"""Who belongs to a run, and what the coordinator knows of each silo's process."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from oarlock.federation.pki.roster import Roster
from oarlock.federation.protocol import Heartbeat, Refused

DEAD_AFTER = 20.0
"""Seconds of silence after which a silo counts as dead."""


@dataclass(frozen=True)
class Members:
    """The silos of a roster, which may change at any time, or of a simulation."""

    expected: Callable[[], list[str]]
    """Those that rounds wait for."""
    authority: str
    """The CA certificate against which their signatures are checked."""
    key_of: Callable[[str], str | None] = lambda silo: None
    on_join: Callable[[str], None] = lambda silo: None
    invited: Callable[[], list[str]] = list
    """Those that are expected only once they have joined."""
    are_simulated: bool = False
    """They never count as dead, and nobody can fix one that fails."""
    attending: Callable[[list[str]], list[str]] | None = None
    """Gives those that score and train, for a round's selection. None means all."""

    @classmethod
    def of(cls, roster: Roster) -> "Members":
        def invited() -> list[str]:
            return [
                name for name, each in roster.current().silos.items() if not (each.expected or each.revoked)
            ]

        return cls(
            roster.expected,
            roster.current().authority,
            lambda silo: roster.current().silos[silo].key,
            roster.expect,
            invited,
        )


@dataclass(frozen=True)
class Absence:
    """Why a silo has said that it is gone."""

    state: Literal["finished", "left", "failed", "refuses", "turned away"]
    note: str | None = None
    setting: str | None = None


@dataclass
class SiloSession:
    """What the coordinator knows of a silo's process. `id` is None until the silo has joined."""

    last_seen: float
    id: str | None = None
    system: str = ""
    layout: str = ""
    heartbeat: Heartbeat = field(default_factory=lambda: Heartbeat(phase="waiting"))
    absence: Absence | None = None
    out_of_budget: str | None = None
    task_differences: list[str] = field(default_factory=list)
    can_train_alone: bool = False


class Sessions(defaultdict[str, SiloSession]):
    def __init__(self, are_simulated: bool) -> None:
        started = time.monotonic()
        super().__init__(lambda: SiloSession(started))
        self._dead_after = math.inf if are_simulated else DEAD_AFTER

    def is_alive(self, silo: str) -> bool:
        """Whether the silo was heard from lately. For a while after the start, every silo counts as alive."""
        session = self[silo]
        return session.absence is None and time.monotonic() - session.last_seen < self._dead_after

    def check(self, silo: str, session_id: str) -> None:
        """Refuse any process but the one that joined last, and note that this one is alive."""
        session = self[silo]
        if session.id is None:
            raise Refused("rejoin", "the coordinator has been started again")
        if session.id != session_id:
            raise Refused("denied", f"another process has joined as {silo}; run one at a time")
        session.last_seen = time.monotonic()
