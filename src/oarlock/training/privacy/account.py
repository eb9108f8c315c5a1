"""DP-SGD in a job: what it cannot go with, and its account."""

import json
from collections.abc import Set
from pathlib import Path

from pydantic import BaseModel, ValidationError

from oarlock import privacy_ledger
from oarlock.checkpoint.files import replace_file, writing
from oarlock.config.layout import Layout
from oarlock.config.resolve import flag
from oarlock.config.training import Settings
from oarlock.errors import BadInput
from oarlock.privacy_ledger import Entries, Ledger, Mechanism

RECORD, _FORMAT = "privacy.json", 1


def check_settings(settings: Settings, explicit: Set[str], layout: Layout) -> None:
    if not settings.sample_noise:
        for name in sorted(explicit & {"sample_clip", "privacy_budget", "privacy_delta"}):
            raise BadInput(f"{flag(name)} needs --sample-noise; add that, or leave it out")
        return
    whole = "needs each sample's whole gradient on one device"
    for used, what, why in [
        (
            layout.tp > 1 or layout.pp > 1 or layout.zero > 1,
            f"the layout {layout}",
            f"{whole}, as under dp or zero=1",
        ),
        (settings.towers, "--towers", "hooks into one copy of the weights"),
        (settings.compile, "--compile", "hooks into each layer"),
        (settings.activation_checkpointing, "--activation-checkpointing", "keeps each layer's inputs"),
        (settings.compress, "--compress", "measures its noise for an exact sum"),
        (settings.precision == "fp16", "--precision fp16", "must not skip a step for what its samples are"),
        (settings.drop_last, "--drop-last", "has no short last batch"),
        (not settings.shuffle, "--no-shuffle", "draws each batch at random"),
    ]:
        if used:
            raise BadInput(f"DP-SGD {why}, so it cannot go with {what}; leave out that or --sample-noise")
    privacy_ledger.check_installed()


class _Record(BaseModel):
    format: int
    steps: Entries


class Account:
    """It never goes back, since what lost steps made may have been seen."""

    def __init__(self, settings: Settings, mechanism: Mechanism) -> None:
        self._budget, self._delta, self._mechanism = (
            settings.privacy_budget,
            settings.privacy_delta,
            mechanism,
        )
        self.ledger = Ledger()
        self._path: Path | None = None

    @property
    def epsilon(self) -> float:
        return self.ledger.epsilon(self._delta)

    def affords(self, steps: int = 1) -> bool:
        return (
            not self._budget or self.ledger.plus(self._mechanism, steps).epsilon(self._delta) <= self._budget
        )

    def forecast(self, steps: int) -> str:
        due = self.ledger.plus(self._mechanism, steps).epsilon(self._delta)
        ending = (
            "" if self.affords(steps) else f", so the run stops early, at --privacy-budget {self._budget:g}"
        )
        return f"DP-SGD: all steps would take epsilon to {due:.3g} at delta {self._delta:g}{ending}"

    def charge(self) -> None:
        if not self.affords():
            raise BadInput(
                f"another step would take epsilon over the privacy budget, {self._budget:g}; stop here"
            )
        self.ledger = self.ledger.plus(self._mechanism)

    def go_on(self, rate: float, entries: Entries) -> None:
        """From a checkpoint, which brings its own batch size."""
        self._mechanism = Mechanism(self._mechanism.noise, rate)
        self.take_in(entries)

    def take_in(self, entries: Entries) -> None:
        self.ledger = self.ledger.at_least(Ledger(entries))

    def keep_in(self, folder: Path) -> None:
        """The first rank's `record` writes there from now on."""
        self._path = folder / RECORD

    def record(self) -> None:
        if self._path:
            content = {
                "format": _FORMAT,
                "epsilon": self.epsilon,
                "delta": self._delta,
                "steps": self.ledger.entries,
            }
            with writing(self._path):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                replace_file(self._path, [json.dumps(content).encode(), b"\n"])


def recorded_in(folder: Path) -> Entries:
    if not (path := folder / RECORD).exists():
        return []
    try:
        found = _Record.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        raise BadInput(
            f"{path}, which says what privacy this run has spent, cannot be read; restore it"
        ) from None
    if found.format != _FORMAT:
        raise BadInput(f"{path} has format {found.format}, from a newer Oarlock than this; upgrade Oarlock")
    return found.steps
