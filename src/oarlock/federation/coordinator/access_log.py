"""Who called the coordinator from where, and who was denied: in its audit log, and on its screen.

Anyone can call, so a day's entries are bounded. All strangers share one allowance. Each token and key of the federation
has its own, so strangers cannot crowd out an alarm.
"""

import shlex
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path

from oarlock.errors import OarlockError
from oarlock.federation.audit import Audit
from oarlock.federation.pki.roster import Denied, InviteReused

MOST_A_DAY, DAY_SECONDS = 20, 86_400.0


class AccessLog:
    """Logs silos' addresses and denied callers, within each day's allowances."""

    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        self._audit, self._say, self._folder = Audit(folder), say, shlex.quote(str(folder))
        self._lock, self._day_began = threading.Lock(), time.monotonic()
        self._logged: dict[Hashable, set[Hashable]] = defaultdict(set)
        self._addresses = {
            entry.get("silo"): entry.get("address")
            for entry in self._audit.entries()
            if entry.get("event") == "address"
        }

    def seen(self, silo: str, address: str | None) -> None:
        """Log a silo's first address, and each change of it."""
        if address is None or self._addresses.get(silo) == address:
            return
        with self._lock:
            before, self._addresses[silo] = self._addresses.get(silo), address
            if before == address or not (left := self._left(("address", silo), object())):
                return
        text = f"{silo} now connects from {address}, and did from {before}" if before else None
        self._log("address", text, left, silo=silo, address=address)

    def denied(self, denial: Denied, address: str | None) -> None:
        """Log a denial, unless it is a repeat."""
        silo, event = denial.silo, "alarm" if isinstance(denial, InviteReused) else "denied"
        with self._lock:
            if not (left := self._left((event, denial.proof), (silo, denial.cause, address))):
                return
        place = f" from {address}" if address else ""
        renew = f"oarlock fed renew {self._folder} {silo}"
        if event == "alarm":
            text = (
                f"ALARM: the invite of {silo} was used a second time{place}, with another key. Either use may be an "
                f"impostor's. Unless {silo} confirms both, run oarlock fed revoke {self._folder} {silo}, then {renew}, "
                "and send the new invite by a safer way"
            )
        elif denial.proof:
            advice = f"; to let it in, run {renew}" if denial.cause.endswith("expired") else ""
            text = f"denied {silo}{place}: {denial.cause}{advice}"
        else:
            claim = f" that claims to be {silo}" if silo else ""
            text = f"denied a caller{place}{claim}: {denial.cause}"
        self._log(event, text, left, silo=silo, reason=denial.cause, address=address)

    def _left(self, allowance: Hashable, what: Hashable) -> int:
        """How many entries the allowance has left today, this one included. 0 for a repeat."""
        if time.monotonic() - self._day_began > DAY_SECONDS:
            self._day_began = time.monotonic()
            self._logged.clear()
        logged = self._logged[allowance]
        left = 0 if what in logged else MOST_A_DAY - len(logged)
        if left:
            logged.add(what)
        return left

    def _log(self, event: str, text: str | None, left: int, **details: object) -> None:
        if left == 1:
            details["last_today"] = True
        if text:
            self._say(text + ("; no more of this kind are logged today" if left == 1 else ""))
        try:
            self._audit.write(event, **details)
        except OarlockError as error:
            # A full disk must not change the caller's answer.
            self._say(str(error))
