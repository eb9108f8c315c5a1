"""When a run ends, and which of its rounds is the best."""

from collections.abc import Container
from pathlib import Path

from pydantic import BaseModel

from oarlock.config.federation import FederationSettings
from oarlock.errors import BadInput, suggest
from oarlock.federation import stored
from oarlock.federation.best import Best, best_of, metric_of
from oarlock.federation.coordinator.records import Records
from oarlock.federation.coordinator.store import Store
from oarlock.federation.metrics import NOT_METRICS

STOP = "stop.json"


class StopRequest(BaseModel):
    rounds: int
    """The run's --rounds. The request stands until that is changed."""


class Ending:
    """Tracks the best round, and ends the run on --rounds, --patience, a privacy budget or `fed stop`."""

    def __init__(self, folder: Path, settings: FederationSettings, records: Records, is_chosen: bool) -> None:
        """`is_chosen` says that the user has asked for a best model, so that it must be possible."""
        self._stop, self._settings, self._records, self._is_chosen = (
            folder / STOP,
            settings,
            records,
            is_chosen,
        )
        self.reason: str | None = None
        """Set once the run is to have no further round."""
        self.best: Best | None = None
        self._has_warned = False
        request = stored.read_if_there(self._stop, StopRequest, "a request to stop")
        # Until a round has closed, this start may be that of another run.
        if request and (request.rounds != settings.rounds or not Store(folder).rounds_closed()):
            self._stop.unlink()

    @property
    def depends_on_next_scores(self) -> bool:
        """Whether one more validation without improvement would end the run."""
        patience = self._settings.patience
        return bool(patience and self.best and self.best.since + 1 >= patience)

    def note_scores(self, kept: Container[int]) -> None:
        """Update the best round after a validation. Only the `kept` rounds can still be delivered."""
        lines, metric = self._records.lines, metric_of(self._settings.best_metric)
        self.best = best_of(lines, self._settings.best_metric, kept)
        if self.best or not self._is_chosen:
            return
        reported = {name for line in lines if line.get("on") for name in line} - NOT_METRICS
        if metric not in reported and any(line.get("on") == "silos" for line in lines):
            raise BadInput(
                f"--best-metric names {metric}, which no silo reports; start again with another, and no round "
                f"is lost{suggest(metric, reported)}"
            )

    def check(self, number: int, kept: Container[int]) -> None:
        """Decide whether the round `number`, which has closed, is the last."""
        self.note_scores(kept)
        rounds, patience, best = self._settings.rounds, self._settings.patience, self.best
        if number >= rounds:
            self.reason = f"all {rounds} rounds are done" if rounds > 1 else "its one round is done"
        elif patience and best and best.since >= patience:
            self.reason = f"{best.metric} has not improved in {best.since} round{'s' * (best.since != 1)}"
        self.check_stop()
        if self._is_chosen and number > 1 and not (best or self._has_warned):
            self._has_warned = True
            self._records.warn(
                "no validation has given a finite --best-metric yet, so there is no best round"
            )

    def run_out(self, number: int, shortfall: str) -> None:
        """End on a privacy budget, after the round `number`."""
        if not number:
            raise BadInput(
                f"not even one round can be trained: {shortfall}; raise that budget, or leave it out"
            )
        self.reason = shortfall

    def check_stop(self) -> None:
        if not self.reason and self._stop.exists():
            self.reason = "it was stopped with fed stop"
