"""Detect requests that an MQTT broker replays, or delivers late."""

from collections import defaultdict

_WINDOW = 4096


class ReplayFilter:
    """Detects replayed requests, and a join that was held back until its sender had been replaced.

    A silo numbers its requests. Several threads make them, so they can arrive out of order, within a window.
    """

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], set[int]] = defaultdict(set)
        self._lowest: dict[tuple[str, str], int] = defaultdict(int)
        self._arrival: dict[tuple[str, str], int] = {}
        self._last_joined: dict[str, int] = defaultdict(int)

    def is_superseded(self, silo: str, session: str, request: str) -> bool:
        """Whether this is a join from an older session than one that has joined.

        A silo asks for the run's configuration before it joins, so its sessions are first seen in their true order.
        """
        arrival = self._arrival.setdefault((silo, session), len(self._arrival))
        if request != "join":
            return False
        self._last_joined[silo] = max(arrival, self._last_joined[silo])
        return arrival < self._last_joined[silo]

    def is_new(self, silo: str, session: str, number: int) -> bool:
        seen = self._seen[sender := (silo, session)]
        if number < self._lowest[sender] or number in seen:
            return False
        seen.add(number)
        if len(seen) > _WINDOW:
            seen.remove(oldest := min(seen))
            self._lowest[sender] = oldest + 1
        return True
