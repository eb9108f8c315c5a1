"""A federation's status.

It is read from the folder, so `fed status` works whether or not the coordinator is running.
"""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from oarlock.config import federation, resolve
from oarlock.config.federation import FederationSettings
from oarlock.errors import BadInput, listing
from oarlock.federation import audit, stored
from oarlock.federation.best import Best
from oarlock.federation.coordinator import baselines, check_results
from oarlock.federation.coordinator.records import METRICS
from oarlock.federation.coordinator.store import RUN, Store, folder_of, home_of
from oarlock.federation.pki.roster import ROSTER, Roster
from oarlock.federation.privacy import config as privacy_config
from oarlock.federation.protocol import Spent
from oarlock.federation.stored import JsonLine, read_lines

if TYPE_CHECKING:
    from oarlock.federation.coordinator.round_protocol import RoundProtocol
    from oarlock.federation.coordinator.sessions import Sessions

FILE = "status.json"
_STALE_SECONDS = 30
_LASTING = ("finished", "left", "failed", "refuses", "turned away")
"""The states that a silo is still in when the coordinator is not running."""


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
    ending: str | None = None
    """Why the run has ended. It is set once the final model is written."""
    best: Best | None = None


def write(folder: Path, content: Status) -> None:
    # Nothing depends on this file, so it is not synced, and a full disk is left for a round to report.
    with contextlib.suppress(OSError):
        partial = folder / f"{FILE}.partial"
        partial.write_text(json.dumps({"format": stored.FORMAT, **content.model_dump()}))
        partial.replace(folder / FILE)


def read(folder: Path) -> Status:
    found = (
        stored.read(folder / FILE, Status, "a federation's status") if (folder / FILE).is_file() else Status()
    )
    if found.state == "running" and time.time() - found.time > _STALE_SECONDS:
        found.state = "not answering"
    if found.state != "running":
        found.page = found.hindrance = None
        for silo in found.silos.values():
            silo["state"] = silo["state"] if silo["state"] in _LASTING else "not connected"
    return found


def of_silo(silo: str, sessions: "Sessions", opened: "RoundProtocol") -> dict[str, Any]:
    session, refusal = sessions[silo], opened.tracker.refused.get(silo)
    if absence := session.absence:
        word: str = absence.state
    elif not (session.id or session.heartbeat.usage):
        word = "not connected"
    elif not sessions.is_alive(silo):
        word = "not answering"
    else:
        word = "refused" if refusal else session.heartbeat.phase
    return {
        "state": word,
        "note": (absence and absence.note) or refusal or session.out_of_budget,
        "setting": absence and absence.setting,
        "system": session.system,
        "layout": session.layout,
        "last_counted": opened.closed.last_counted.get(silo, 0),
        "usage": session.heartbeat.usage and session.heartbeat.usage.model_dump(),
        "task_differences": session.task_differences,
    }


def finished_silos(folder: Path, rounds: int, best: Best | None) -> dict[str, dict[str, Any]]:
    """The silos that have fetched the last and the best model, if an earlier start ended with the same ones."""
    try:
        found = read(folder)
    except BadInput:
        return {}
    has_ended = (found.state == "finished" or found.ending) and found.rounds_done == rounds
    is_same = has_ended and not (found.best and best and found.best.round != best.round)
    return {name: silo for name, silo in found.silos.items() if is_same and silo["state"] == "finished"}


def _runs(home: Path) -> dict[str | None, Status]:
    """Each run's status by name, with the one that was served last at the end."""
    folders: dict[str | None, Path] = {None: home} | {each.name: each for each in home.glob("runs/*")}
    found = {
        name: read(path) for name, path in folders.items() if (path / FILE).exists() or (path / RUN).exists()
    }
    return dict(sorted(found.items(), key=lambda item: item[1].time))


def find(folder: str | os.PathLike[str], run: str | None) -> tuple[Path, str | None]:
    """The federation's folder, and the name of the run that is meant. "" is the one without a name."""
    home, inside = home_of(Path(folder).expanduser())
    runs = _runs(home)
    if (home / "silo.json").exists():
        raise BadInput(
            f"{home} is a silo's folder, and only the coordinator's has a run's state; fed audit reads either"
        )
    if not runs:
        Roster(home)  # says what is wrong with the folder
    if run is None:
        return home, inside or next(reversed(runs), None)
    if (run or None) not in runs:
        others = listing((repr(name or "") for name in runs), 12)
        raise BadInput(f"{home} has no run {run!r}{f'; give --run one of {others}' * bool(others)}")
    return home, run or None


def status(folder: str | os.PathLike[str], /, run: str | None = None) -> dict[str, Any]:
    """Return the state of a run and of each silo, the lines of its metrics.jsonl, and all else for a report.

    Without `run`, it is the one that was served last.
    """
    home, name = find(folder, run)
    found, lines = read(path := folder_of(home, name)), read_lines(path / METRICS)
    for silo, member in (Roster(home).current().silos if (home / ROSTER).exists() else {}).items():
        entry = found.silos.setdefault(silo, {"state": "not connected"})
        entry["certificate_expires"] = member.certificate_expires if member.key else None
        if member.revoked or not member.key:
            expired = time.time() > member.expires
            entry["state"] = "revoked" if member.revoked else "invite expired" if expired else "invited"
    brief = {"state", "algorithm", "rounds_done", "rounds", "best", "ending"}
    store = Store(path)
    recorded, kept = store.run(), store.kept()
    own, log = recorded.id if recorded else None, audit.Audit(home)
    entries = [each for each in log.entries() if each.get("run", own) == own]
    verdict = audit.verify(home) if log.path.exists() else audit.Verdict(0, "", None)
    return found.model_dump() | {
        "run": name,
        "folder": str(path),
        "simulated": not (home / ROSTER).exists(),
        "runs": [{"name": key, **each.model_dump(include=brief)} for key, each in _runs(home).items()],
        "lines": lines,
        "kept": sorted(filter(None, kept)),
        "privacy": {silo: [] for silo in found.silos} | _privacy(entries),
        "baselines": baselines.view(path, kept[max(kept)].model.digest) if kept else None,
        "check": check_results.view(home),
        "task": recorded.task if recorded else "",
        "local_tensors": list(recorded.outline.of("local")) if recorded else [],
        **(_settings(recorded.defaults, recorded.settings) if recorded else _NO_SETTINGS),
        **_incidents(entries, verdict),
    }


_NO_SETTINGS: dict[str, Any] = {"settings": {}, "given": [], "measures": []}


def _settings(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    settings = FederationSettings(
        **resolve.layered(defaults, resolve.checked(given, RUN, FederationSettings))
    )
    shown = settings.model_dump(mode="json", include={*federation.OF_THE_RUN, *given} - {"data_dir"})
    return {
        "settings": shown,
        "given": sorted(given.keys() & shown),
        "measures": privacy_config.summary(settings),
    }


def _privacy(entries: list[JsonLine]) -> dict[str, list[JsonLine]]:
    """What each silo had spent when it last sent an update."""
    last = {(each["silo"], each["name"]): each for each in entries if each.get("event") == "spent"}
    found: dict[str, list[JsonLine]] = {}
    for (silo, _), each in last.items():
        found.setdefault(silo, []).append({key: each.get(key) for key in Spent.model_fields})
    return found


def _incidents(entries: list[JsonLine], verdict: audit.Verdict) -> dict[str, Any]:
    keys = ("time", "silo", "event", "reason", "setting", "address")

    def those(*events: str) -> list[JsonLine]:
        found = (each for each in entries if each.get("event") in events)
        return [{key: each.get(key) for key in keys} for each in found]

    return {
        "alarms": those("alarm"),
        "refusals": those("declined", "refused", "denied"),
        "audit": {"entries": verdict.entries, "head": verdict.head, "fault": verdict.fault},
    }
