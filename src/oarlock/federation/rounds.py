"""Which silos a round selects, whom it waits for, and when it can close. Pure logic: no sockets, files or clocks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from oarlock import seeds
from oarlock.errors import listing


def select(
    members: Collection[str], count: int | None, seed: int, number: int, first: Collection[str] = ()
) -> list[str]:
    """Sample `count` silos for round `number`, or all with None. Those in `first` are taken before any others."""
    ranked = sorted(members, key=lambda silo: (silo not in first, seeds.derive(seed, "select", number, silo)))
    return sorted(ranked[:count])


@dataclass
class RoundTracker:
    """Tracks who has answered in a round, or in one phase of a secure round, against its quorum and timeout."""

    number: int
    selected: Sequence[str]
    opened_at: float
    quorum: int | None = None
    timeout: float | None = None
    accepted: set[str] = field(default_factory=set)
    refused: dict[str, str] = field(default_factory=dict)
    least: int = 1
    """The fewest updates that the aggregation rule can work with."""
    begun_again_at: float | None = None

    @property
    def missing(self) -> list[str]:
        return [silo for silo in self.selected if silo not in self.accepted and silo not in self.refused]

    @property
    def needed(self) -> int:
        """How many updates the round needs. Without a stated quorum, a refused update does not hold up the others."""
        return max(self.least, self.quorum or len(self.selected) - len(self.refused))

    def reselect(self, members: Collection[str], count: int | None, seed: int) -> bool:
        """Adapt the selection to a changed roster, and return whether it changed.

        A newcomer waits for the next round, unless this one is short of silos.
        """
        staying = [silo for silo in self.selected if silo in members]
        wanted = count or max(len(staying), self.quorum or 1, self.least)
        changed = len(staying) != len(self.selected) or len(staying) != min(wanted, len(members))
        if changed:
            self.selected = select(members, wanted, seed, self.number, staying)
        self.accepted &= set(self.selected)
        self.refused = {silo: why for silo, why in self.refused.items() if silo in self.selected}
        return changed

    def is_overdue(self, now: float) -> bool:
        return self.timeout is not None and now - (self.begun_again_at or self.opened_at) >= self.timeout

    def can_close(self, now: float, alive: Collection[str]) -> bool:
        """True once there are enough updates, and either no live silo is still awaited or the timeout has passed."""
        awaited = [silo for silo in self.missing if silo in alive]
        return len(self.accepted) >= self.needed and (not awaited or self.is_overdue(now))

    def hindrance(
        self, now: float, alive: Collection[str], absences: Mapping[str, str] | None = None
    ) -> str | None:
        """Explain to the user why the round is stuck, or return None if it is on course to close.

        `absences` has a word for each silo that has said why it is gone.
        """
        coming = [] if self.is_overdue(now) else [silo for silo in self.missing if silo in alive]
        if len(self.accepted) + len(coming) >= self.needed:
            return None
        awaited = [
            f"{silo} ({'late' if silo in alive else (absences or {}).get(silo, 'not connected')})"
            for silo in self.missing
            if silo not in coming
        ]
        awaited += [f"{silo} (refused; fix it and join again)" for silo in self.refused]
        whom = (
            f"waits for {listing(awaited, 12)}"
            if awaited
            else f"has too few silos; {'invite more' if self.needed == self.least else 'lower --quorum'}"
        )
        return f"round {self.number} has {len(self.accepted)} of the {self.needed} updates that it needs, and {whom}"
