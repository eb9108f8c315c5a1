"""The coordinator's run on disk. One rename commits a round, so a crash leaves it open or closed, never in between.

run.json, frozen.safetensors, local.safetensors
rounds/N/   the global model and the server optimizer's state after round N
inbox/N/    what has arrived for round N
"""

import contextlib
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from oarlock.checkpoint.files import sync_folder, writing
from oarlock.errors import BadInput
from oarlock.federation import stored
from oarlock.federation.compression import COMPRESSED
from oarlock.federation.coordinator.aggregation import MODEL, STATE
from oarlock.federation.pki.roster import ROSTER
from oarlock.federation.plan import RunConfig
from oarlock.federation.protocol import (
    CompressedModel,
    FileManifest,
    ModelSchema,
    Refused,
    Score,
    UpdateHeader,
)
from oarlock.federation.transport.chunks import SPARE, manifest_of

RUN, FROZEN, LOCAL = "run.json", "frozen.safetensors", "local.safetensors"


def folder_of(home: Path, name: str | None) -> Path:
    """A run's folder, in its federation's."""
    return home / "runs" / name if name else home


def home_of(folder: Path) -> tuple[Path, str | None]:
    """The inverse of `folder_of`."""
    full = folder.absolute()
    is_named = (
        full.parent.name == "runs" and (full.parents[1] / ROSTER).exists() and not (full / ROSTER).exists()
    )
    return (full.parents[1], full.name) if is_named else (folder, None)


class Run(stored.MultiFormat):
    """The content of run.json."""

    newest_format = 2
    id: str
    task: str
    outline: ModelSchema
    frozen: FileManifest
    first_model: str
    settings: dict[str, Any] = Field(default_factory=dict)
    defaults: dict[str, Any] = Field(default_factory=dict)
    """The task's default settings, as they were when the run began."""
    preprocessing: dict[str, Any] | None = None
    """The task's `preprocessing_state()` when the run began."""
    first_local: FileManifest | None = None

    def format_needed(self) -> int:
        return 2 if self.first_local else 1


class ClosedRound(BaseModel):
    """The state after a round, in its round.json. Round 0 is the initial weights."""

    number: int
    model: FileManifest
    state: FileManifest
    selected: list[str]
    """The silos selected for the next round."""
    members: int
    last_counted: dict[str, int] = {}
    first_weights: dict[str, float] = {}
    line: dict[str, Any] | None = None
    """The round's line in metrics.jsonl.

    It and the audit `entry` are kept here, in case of a crash before they are logged.
    """
    entry: dict[str, Any] | None = None
    packed: CompressedModel | None = None
    planned: int | None = None
    """The run's --rounds at the time, which its schedule spans."""


class Accepted(BaseModel):
    """The record of an accepted update."""

    offer: UpdateHeader
    key: str | None
    """The fingerprint of the sender's key. Once that key is revoked or replaced, the update does not count."""
    seconds: dict[str, float]
    """When the silo had "offered" its update, and when it had "sent" it, in seconds since the round opened."""


class Store:
    """The files of one run, in its folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def run(self) -> Run | None:
        return stored.read_if_there(self.folder / RUN, Run, "a federation's run")

    def round_folder(self, number: int) -> Path:
        return self.folder / "rounds" / str(number)

    def inbox(self, number: int) -> Path:
        """The folder for this round's updates, and for the scores of the model that it begins from."""
        return self.folder / "inbox" / str(number)

    def rounds_closed(self) -> int:
        return max(
            (int(path.name) for path in self.folder.glob("rounds/*") if path.name.isdecimal()), default=0
        )

    def newest(self, run: Run) -> ClosedRound:
        """The last closed round, with its files verified against their checksums."""
        folder = self.round_folder(number := self.rounds_closed())
        closed = stored.read(folder / "round.json", ClosedRound, "a round's record")
        for path, manifest in [
            (folder / MODEL, closed.model),
            (folder / STATE, closed.state),
            *self._sent_once(run).items(),
        ]:
            if not path.is_file() or manifest_of(path) != manifest:
                back = (
                    f", or remove {folder} to resume from the round before"
                    if self.round_folder(number - 1).exists() and path.parent == folder
                    else ""
                )
                raise BadInput(f"{path} is missing or does not match its checksums; restore it{back}")
        if closed.packed and not (
            (path := folder / COMPRESSED).is_file() and manifest_of(path) == closed.packed.parcel
        ):
            closed.packed = None
        return closed

    def commit(self, number: int, make: Callable[[Path], ClosedRound]) -> ClosedRound:
        """Commit a round atomically.

        `make` writes the model and the server optimizer's state into the folder that it gets.
        """
        final = self.round_folder(number)
        partial = final.with_suffix(".partial")
        try:
            with writing(final):
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
                stored.write(partial / "round.json", closed := make(partial))
                shutil.rmtree(final, ignore_errors=True)
                partial.rename(final)
                sync_folder(final.parent)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return closed

    def _sent_once(self, run: Run | RunConfig) -> dict[Path, FileManifest]:
        return {self.folder / FROZEN: run.frozen} | (
            {self.folder / LOCAL: run.first_local} if run.first_local else {}
        )

    def files(self, model: Path, run: Run | RunConfig) -> dict[str, str]:
        """The files that make a whole model with a round's, by kind."""
        return {path.stem: str(path) for path in self._sent_once(run)} | {"model": str(model)}

    def chunk_of(
        self, run_config: RunConfig, models: Mapping[Path, FileManifest], digest: str, chunk: int
    ) -> tuple[Path, int, int]:
        """Locate a chunk of one of `models`, or of a file that is sent once: its file, offset and length."""
        for path, manifest in {**models, **self._sent_once(run_config)}.items():
            if manifest.digest == digest and 0 <= chunk < len(manifest.chunks):
                return path, *manifest.span(chunk)
        raise Refused("stale", "that model has been replaced by a newer one")

    def kept(self) -> dict[int, ClosedRound]:
        """The records of the rounds that are on disk. A running coordinator may remove one at any time."""
        found = {}
        for path in self.folder.glob("rounds/*/round.json"):
            with contextlib.suppress(BadInput):
                if path.parent.name.isdecimal() and path.with_name(MODEL).exists():
                    found[int(path.parent.name)] = stored.read(path, ClosedRound, "a round's record")
        return found

    def tidy(self, closed: int, rounds: Collection[int]) -> None:
        """Delete all but these rounds and the open round's inbox."""
        kept = {*map(self.round_folder, rounds), self.inbox(closed + 1)}
        for path in (*self.folder.glob("rounds/*"), *self.folder.glob("inbox/*")):
            if path not in kept:
                shutil.rmtree(path, ignore_errors=True)

    def keep_spares(self, closed: int, silos: Collection[str]) -> None:
        """Leave these silos' updates of a closed round for their next ones to be written over."""
        for silo in silos:
            # Without its spare, an update only takes longer.
            with contextlib.suppress(OSError):
                if (old := self.update_file(closed, silo)).exists():
                    self.inbox(closed + 1).mkdir(exist_ok=True)
                    old.replace(self.update_file(closed + 1, silo).with_suffix(SPARE))

    def drop_spares(self) -> None:
        for path in self.folder.glob(f"inbox/*/*{SPARE}"):
            path.unlink(missing_ok=True)

    def update_file(self, number: int, silo: str) -> Path:
        return self.inbox(number) / f"{silo}.safetensors"

    def note(self, number: int, silo: str, content: Accepted | Score) -> None:
        """Save a silo's record in the inbox.

        The file's suffix is the class's name, so those classes must keep their names.
        """
        stored.write(self.inbox(number) / f"{silo}.{type(content).__name__.lower()}", content)

    def noted(self, number: int, kind: type[stored.Model]) -> dict[str, stored.Model]:
        """The inbox's records of one kind, by silo."""
        found = {}
        for path in self.inbox(number).glob(f"*.{kind.__name__.lower()}"):
            # A damaged record is skipped: its silo will be asked again.
            with contextlib.suppress(BadInput):
                found[path.stem] = stored.read(path, kind, "a note")
        return found

    def accepted(self, number: int) -> dict[str, Accepted]:
        """The accepted updates that are still intact.

        Updates are not synced to disk, so they are verified after a restart.
        """
        return {
            silo: each
            for silo, each in self.noted(number, Accepted).items()
            if each.offer.advert
            or ((path := self.update_file(number, silo)).is_file() and manifest_of(path) == each.offer.parcel)
        }
