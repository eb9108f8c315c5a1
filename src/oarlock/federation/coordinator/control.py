"""`oarlock fed stop` and `rewind`: end a run early, or take it back to a round that was kept."""

import os
import time
from pathlib import Path

from oarlock.checkpoint.files import writing
from oarlock.errors import BadInput, TrainingFailed, listing
from oarlock.federation import stored
from oarlock.federation.audit import Audit
from oarlock.federation.coordinator import baselines, status
from oarlock.federation.coordinator.ending import STOP, StopRequest
from oarlock.federation.coordinator.records import METRICS, write_lines
from oarlock.federation.coordinator.store import Store, folder_of
from oarlock.federation.final_model import BEST_MODEL, FINAL_MODEL
from oarlock.launch import api
from oarlock.training import run_folder


def stop(folder: str | os.PathLike[str], /, run: str | None = None) -> Path:
    """End a run that is being served after its last closed round. Waits for the final model, and returns its path."""
    found = status.read(path := folder_of(*status.find(folder, run)))
    if found.state == "running" and not found.ending:
        stored.write(path / STOP, StopRequest(rounds=found.rounds))
        while (found := status.read(path)).state == "running" and not found.ending:
            time.sleep(0.1)
        if not found.ending:
            raise TrainingFailed(
                "the coordinator does not answer; the request stands, so when it does, or is started again, "
                "it writes the final model and trains no more"
            )
    if not (found.ending or found.state == "finished"):
        advice = f"; fed serve with --rounds {found.rounds_done} ends it where it is" * bool(
            found.rounds_done
        )
        raise BadInput(f"no coordinator is serving the run in {path}{advice}")
    return path / FINAL_MODEL


def rewind(folder: str | os.PathLike[str], /, round: int | str, run: str | None = None) -> Path:
    """Make a kept round, or the "best", the run's last. Returns the folder into which the later ones have moved."""
    home, name = status.find(folder, run)
    store = Store(path := folder_of(home, name))
    with run_folder.lock(home, api.say, "stop its coordinator first"):
        found, kept, recorded = status.read(path), store.kept(), store.run()
        number = int(round) if str(round).isdecimal() else -1
        if round == "best" and found.best:
            number = found.best.round
        if not recorded or number not in kept or number == max(kept):
            earlier = listing(sorted(kept)[:-1], 20)
            raise BadInput(
                f"the run in {path} cannot go back to round {round}; "
                + (
                    f"the rounds that it has kept are {earlier} (see --keep-rounds)"
                    if earlier
                    else "it has no earlier round"
                )
            )
        undone = path / "undone" / str(1 + sum(1 for _ in path.glob("undone/*")))
        with writing(undone):
            (undone / "rounds").mkdir(parents=True)
            write_lines(undone / METRICS, lines := stored.read_lines(path / METRICS))
            for name in (FINAL_MODEL, BEST_MODEL, "model", baselines.FILE, "inbox", STOP):
                if (path / name).exists():
                    (path / name).rename(undone / name)
            # From the newest down, so that a crash leaves a run that can resume.
            for later in sorted((each for each in kept if each > number), reverse=True):
                store.round_folder(later).rename(undone / "rounds" / str(later))
            write_lines(path / METRICS, [line for line in lines if line["round"] <= number])
        best = found.best if found.best and found.best.round <= number else None
        changes = {"state": "stopped", "rounds_done": number, "ending": None, "best": best, "silos": {}}
        status.write(path, found.model_copy(update=changes))
        Audit(home).write("rewound", run=recorded.id, round=number, undone=max(kept) - number)
    return undone
