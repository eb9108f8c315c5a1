"""Privacy accounting for DP-SGD, and the settings that DP-SGD cannot be combined with."""

import json
from collections.abc import Set
from pathlib import Path

from pydantic import BaseModel, ValidationError

from oarlock import privacy_ledger
from oarlock.checkpoint.files import replace_file, writing
from oarlock.checkpoint.folder import Checkpoint
from oarlock.checkpoint.save import Snapshot
from oarlock.comm.world import World
from oarlock.config.layout import Layout
from oarlock.config.resolve import flag
from oarlock.config.training import Settings
from oarlock.errors import BadInput
from oarlock.privacy_ledger import Entries, Ledger, Mechanism
from oarlock.training.loaders import Loaders
from oarlock.training.state import Stateful

RECORD, _FORMAT = "privacy.json", 1


def check_settings(settings: Settings, explicit: Set[str], layout: Layout) -> None:
    """Refuse settings that DP-SGD cannot work with, and privacy settings without --sample-noise."""
    if not settings.sample_noise:
        if unused := explicit & {"sample_clip", "privacy_budget", "privacy_delta"}:
            raise BadInput(f"{flag(min(unused))} needs --sample-noise; add that, or leave it out")
        return
    per_sample = "needs each sample's whole gradient on one device"
    for used, what, why in [
        (
            not layout.keeps_whole_model,
            f"the layout {layout}",
            f"{per_sample}, as under dp or zero=1",
        ),
        (settings.towers, "--towers", "hooks into one copy of the weights"),
        (settings.compile, "--compile", "hooks into each layer"),
        (settings.cuda_graphs, "--cuda-graphs", "hooks into each layer"),
        (settings.activation_checkpointing, "--activation-checkpointing", "keeps each layer's inputs"),
        (settings.recomputation != "none", "--recompute", "keeps each layer's inputs"),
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


class NoAccount(Stateful):
    """Marks the checkpoints of a run without DP-SGD."""

    def save(self, snapshot: Snapshot) -> None:
        snapshot.training["privacy"] = None

    def check(self, checkpoint: Checkpoint) -> None:
        _check_same_kind(checkpoint, is_private=False)

    def load(self, checkpoint: Checkpoint) -> None:
        pass


def _check_same_kind(checkpoint: Checkpoint, is_private: bool) -> None:
    if is_private != (checkpoint.training.get("privacy") is not None):
        raise BadInput(
            f"{checkpoint.path} was trained {'without' if is_private else 'by'} DP-SGD, so epsilon would not cover "
            "the whole run; keep that, or start a new run from its weights with --init-from"
        )


class Account(Stateful):
    """The privacy that a run has spent. A resume never lowers it: the results of lost steps may have been seen."""

    def __init__(self, settings: Settings, loaders: Loaders, world: World) -> None:
        assert settings.sample_noise
        self._budget, self._delta = settings.privacy_budget, settings.privacy_delta
        self._loaders, self._world = loaders, world
        self._mechanism = Mechanism(settings.sample_noise, loaders.sampling_rate)
        self.ledger = Ledger()
        self._path: Path | None = None

    @property
    def epsilon(self) -> float:
        return self.ledger.epsilon(self._delta)

    def affords(self, steps: int = 1) -> bool:
        """Return whether that many more steps stay within the privacy budget."""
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
        """Add one step to the ledger, or raise if it would exceed the budget."""
        if not self.affords():
            raise BadInput(
                f"another step would take epsilon over the privacy budget, {self._budget:g}; stop here"
            )
        self.ledger = self.ledger.plus(self._mechanism)

    def save(self, snapshot: Snapshot) -> None:
        snapshot.training["privacy"] = self.ledger.entries

    def check(self, checkpoint: Checkpoint) -> None:
        _check_same_kind(checkpoint, is_private=True)

    def load(self, checkpoint: Checkpoint) -> None:
        # The checkpoint may have changed the batch size, and with it the sampling rate.
        self._mechanism = Mechanism(self._mechanism.noise, self._loaders.sampling_rate)
        self._take_in(checkpoint.training["privacy"])
        if checkpoint.path.parent.name == "checkpoints":
            self._take_in_record(checkpoint.path.parent.parent)

    def _take_in(self, entries: Entries) -> None:
        self.ledger = self.ledger.at_least(Ledger(entries))

    def _take_in_record(self, run: Path) -> None:
        """Merge in the run's privacy.json, which also counts the steps that a crash lost."""
        self._take_in(self._world.on_first_rank(lambda: _recorded_in(run)))

    def keep_in(self, run: Path) -> None:
        """Continue from this run's privacy.json, and make `record` write to it."""
        self._take_in_record(run)
        self._path = run / RECORD

    def record(self) -> None:
        """Write privacy.json. All ranks call it, before any result of the steps is written."""
        self._world.on_first_rank(self._write)

    def _write(self) -> None:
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


def _recorded_in(folder: Path) -> Entries:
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
