"""A federation's status.

It is read from the folder, so `fed status` works whether or not the coordinator is running.
"""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from oarlock.errors import BadInput
from oarlock.federation import stored
from oarlock.federation.coordinator.records import METRICS
from oarlock.federation.pki.roster import ROSTER, Roster
from oarlock.federation.stored import read_lines

_FILE = "status.json"
_STALE_SECONDS = 30


class Status(BaseModel):
    """The content of status.json."""

    state: str = "not started"
    time: float = 0
    algorithm: str = ""
    rounds_done: int = 0
    rounds: int = 0
    hindrance: str | None = None
    page: str | None = None
    silos: dict[str, dict[str, Any]] = {}


def write(folder: Path, content: Status) -> None:
    # Nothing depends on this file, so it is not synced, and a full disk is left for a round to report.
    with contextlib.suppress(OSError):
        partial = folder / f"{_FILE}.partial"
        partial.write_text(json.dumps({"format": stored.FORMAT, **content.model_dump()}))
        partial.replace(folder / _FILE)


def had_finished(folder: Path, rounds: int) -> bool:
    """Whether an earlier start completed these rounds, and every silo fetched the final model."""
    try:
        found = stored.read(folder / _FILE, Status, "a federation's status")
    except BadInput:
        return False
    all_told = all(silo["state"] == "finished" for silo in found.silos.values())
    return (found.state, found.rounds_done) == ("finished", rounds) and all_told


def status(folder: str | os.PathLike[str], /) -> dict[str, Any]:
    """Return the run's state, each silo's state, and the lines of metrics.jsonl."""
    path = Path(folder).expanduser()
    begun = (path / _FILE).is_file()
    found = stored.read(path / _FILE, Status, "a federation's status") if begun else Status()
    if found.state == "running" and time.time() - found.time > _STALE_SECONDS:
        found.state = "not answering"
    if found.state != "running":
        found.page = found.hindrance = None
        for silo in found.silos.values():
            silo["state"] = silo["state"] if silo["state"] in ("finished", "left") else "not connected"
    members = Roster(path).current().silos if (path / ROSTER).exists() or not begun else {}
    for name, member in members.items():
        silo = found.silos.setdefault(name, {"state": "not connected"})
        if member.revoked or not member.key:
            expired = time.time() > member.expires
            silo["state"] = "revoked" if member.revoked else "invite expired" if expired else "invited"
    return found.model_dump() | {"lines": read_lines(path / METRICS)}
