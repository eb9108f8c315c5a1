"""Tell a request from a copy of it, in bounded memory."""

from collections import defaultdict

_WINDOW = 4096


class Replays:
    """A silo numbers its requests. They can overtake each other, since several threads make them."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], set[int]] = defaultdict(set)
        self._floor: dict[tuple[str, str], int] = defaultdict(int)

    def is_new(self, silo: str, session: str, number: int) -> bool:
        seen = self._seen[sender := (silo, session)]
        if number < self._floor[sender] or number in seen:
            return False
        seen.add(number)
        if len(seen) > _WINDOW:
            seen.remove(oldest := min(seen))
            self._floor[sender] = oldest + 1
        return True
