"""baselines.json: the scores of models that were trained without the federation, for `fed report`."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from oarlock.federation import stored
from oarlock.federation.metrics import metrics_line
from oarlock.federation.protocol import Baseline
from oarlock.strict_json import with_nulls

FILE = "baselines.json"


class _Content(BaseModel):
    model: str
    """The digest of the federation's last model. Once the run continues, these no longer compare with it."""
    alone: dict[str, dict[str, Any] | None] = {}
    """None for a silo that shares no metrics."""
    pooled: dict[str, Any] | None = None
    cross: dict[str, dict[str, Any]] | None = None


def _read(folder: Path, model: str) -> _Content:
    found = stored.read_if_there(folder / FILE, _Content, "a run's baselines")
    return found if found and found.model == model else _Content(model=model)


def view(folder: Path, model: str) -> dict[str, Any] | None:
    """The baselines as `fed status` returns them, or None if there are none for this model."""
    found = _read(folder, model)
    alone = {silo: each for silo, each in found.alone.items() if each}
    return {"alone": alone, "pooled": found.pooled, "cross": found.cross} if alone or found.pooled else None


class Baselines:
    """Collects the baselines for the model with this digest, and saves each as it comes."""

    def __init__(self, folder: Path, model: str, rounds: int) -> None:
        self._path, self._rounds, self._content = folder / FILE, rounds, _read(folder, model)

    def __contains__(self, silo: str) -> bool:
        return silo in self._content.alone

    @property
    def has_pooled(self) -> bool:
        return self._content.cross is not None

    def add_alone(self, silo: str, baseline: Baseline) -> bool:
        """Record a silo's scores from training alone. False for a repeat, or for another number of rounds."""
        if baseline.rounds != self._rounds or silo in self:
            return False
        last, best = baseline.last, baseline.best or baseline.last
        self._content.alone[silo] = (
            {"last": metrics_line(last), "best": metrics_line(best), "best_round": baseline.best_round}
            if last and best
            else None
        )
        self._save()
        return True

    def add_pooled(self, pooled: dict[str, Any] | None, cross: dict[str, dict[str, Any]]) -> None:
        self._content.pooled, self._content.cross = pooled, cross
        self._save()

    def _save(self) -> None:
        self._content = _Content(**with_nulls(self._content.model_dump()))
        stored.write(self._path, self._content)
