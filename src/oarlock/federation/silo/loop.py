"""A silo's main loop: ask the coordinator for an instruction, carry it out, and repeat.

It works with any transport and any learner. Each update is saved before it is sent, so whatever a crash or a lost
connection cuts short is resumed.
"""

import contextlib
import math
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from oarlock.checkpoint.files import writing
from oarlock.config.federation import SiloPolicySettings
from oarlock.errors import BadInput, Interrupted, TrainingFailed
from oarlock.federation import stored, update_checks
from oarlock.federation.compression import COMPRESSED, Decompressed
from oarlock.federation.flat_files import FlatFile, on_one_thread
from oarlock.federation.metrics import format_metrics
from oarlock.federation.privacy import budgets, clipping
from oarlock.federation.privacy.secure.client import MASKED, SECRETS, Declined, SecAggClient
from oarlock.federation.privacy.secure.masks import FixedPoint
from oarlock.federation.protocol import (
    EXTENDED_PROTOCOL,
    PROTOCOL,
    FileManifest,
    Instruction,
    JoinRequest,
    Metrics,
    Phase,
    Refused,
    RunConfig,
    TrainResult,
    Unreachable,
    UpdateHeader,
    UploadAck,
    differences,
    parsed,
)
from oarlock.federation.transport.chunks import manifest_of
from oarlock.federation.transport.client import ClientTransport

UPDATE, _FINISHED = "update.safetensors", "finished"
_LONGEST_PAUSE, _QUIET_SECONDS = 2.0, 3.0

Learner = Callable[..., Any]
"""`learner(method, **arguments)` calls a `TaskLearner` or an `ArrayLearner`, wherever it runs, through JSON."""


class Silo:
    """The silo's side of the protocol: joining, fetching models, training, evaluating and uploading."""

    _run_config: RunConfig

    def __init__(
        self,
        transport: ClientTransport,
        learner: Learner,
        folder: Path,
        timeout: float,
        say: Callable[[str], None],
        ended: threading.Event,
        policy: SiloPolicySettings,
    ) -> None:
        """The silo gives up after `timeout` seconds without the coordinator, or once `ended` is set."""
        self._ended, self._policy = ended, policy
        self._transport = transport
        self._learner = learner
        self._home = folder
        self._timeout = timeout
        self._say = say
        self._prepared: tuple[str, dict[str, Any]] | None = None
        self._held: dict[Path, FileManifest] = {}
        self._last_update: tuple[Path, FileManifest | None, UpdateHeader] | None = None
        self.phase: Phase = "waiting"
        self.has_joined = False

    def run(self, keeps_model: bool) -> None:
        """Follow instructions until the run is over, retrying with backoff.

        With `keeps_model`, write the final model.
        """
        failures, since, told = 0, 0.0, False
        while not self._ended.is_set():
            moved, had_joined = self._transport.chunks_moved, self.has_joined
            try:
                is_over, trouble = self._next(keeps_model), None
                if is_over:
                    return
            except Unreachable as error:
                trouble = str(error)
            except Refused as refusal:
                trouble = self._handle_refusal(refusal)
            if trouble is None or self._transport.chunks_moved > moved:
                if told and had_joined:
                    self._say(f"in touch with {self._transport.address} again")
                failures, told = 0, False
                continue
            since, failures = since if failures else time.monotonic(), failures + 1
            if (waited := time.monotonic() - since) > self._timeout:
                raise TrainingFailed(
                    f"no answer from {self._transport.address} for {waited:.0f} s ({trouble}); nothing is lost: "
                    "run this again once the coordinator is up, or raise --timeout"
                )
            if waited > _QUIET_SECONDS and (self._home / _FINISHED).exists():
                self._say(f"this silo has finished, and {self._transport.address} is not serving more rounds")
                return
            if waited > _QUIET_SECONDS and not told:
                told = True
                self._say(f"waiting for the coordinator at {self._transport.address} ({trouble})")
            time.sleep(min(_LONGEST_PAUSE, 0.02 * 1.5 ** min(failures, 20)))
        raise Interrupted("the silo was stopped")

    def _handle_refusal(self, refusal: Refused) -> str | None:
        """Raise if the refusal is final. Return its text if the request should be retried after a pause."""
        if refusal.reason in ("denied", "invalid"):
            raise BadInput(f"the coordinator refuses this silo: {refusal}")
        if refusal.reason == "rejoin":
            self.has_joined = False
        elif refusal.reason != "again":
            self._say(str(refusal))
        return str(refusal) if refusal.reason == "again" else None

    def _next(self, keeps_model: bool) -> bool:
        """Fetch one instruction and carry it out. Return whether the run is over."""
        self._transport.authenticate()
        if not self.has_joined:
            self._join()
        self.phase = "waiting"
        instruction = parsed(Instruction, self._transport.ask("order", {"phase": self.phase}))
        if instruction.do == "score":
            self._score(instruction)
        elif instruction.do == "train":
            self._train(instruction)
        elif instruction.do in ("share", "mask", "unmask"):
            self._secagg_phase(instruction)
        elif instruction.do == "finish":
            if keeps_model:
                self._learner("publish", files=self._files(instruction), folder=str(self._home))
                (self._home / _FINISHED).touch()
            self._leave()
        return instruction.do == "finish"

    def _leave(self) -> None:
        """Say goodbye.

        Try twice at most: the connection may have idled out, or the coordinator have heard and exited.
        """
        for _ in range(2):
            with contextlib.suppress(Unreachable):
                self._transport.ask("leave", {})
                return

    def _join(self) -> None:
        """Fetch the `RunConfig`, check it against the silo's policy, prepare the learner, and join."""
        content = self._transport.ask("plan", {})
        if content.get("protocol") not in (PROTOCOL, EXTENDED_PROTOCOL):
            raise Refused("invalid", "it speaks another protocol than this silo; use its version of Oarlock")
        budgets.check_policy(run_config := parsed(RunConfig, content), self._policy)
        self._run_config = run_config
        (self._home / _FINISHED).unlink(missing_ok=True)
        if self._prepared is None or self._prepared[0] != run_config.digest:
            self._last_update = None
            self._prepared = run_config.digest, self._learner("prepare", run_config=run_config.model_dump())
        self._transport.ask("join", JoinRequest(**self._prepared[1]).model_dump())
        if complaint := run_config.outline.differences(JoinRequest(**self._prepared[1]).outline):
            raise BadInput(f"this silo's model is not the federation's: {complaint}")
        self.has_joined = True
        self._say(f"joined {self._transport.address}")

    @property
    def _folder(self) -> Path:
        return self._home / f"run-{self._run_config.run}"

    def _files(self, instruction: Instruction) -> dict[str, str]:
        """Download the frozen tensors and the global model, unless they are here already, and return their paths."""
        if instruction.parcel is None:
            raise Refused("invalid", "its instruction names no model")
        self.phase, files = "receiving", {}
        for name, manifest in (("frozen", self._run_config.frozen), ("model", instruction.parcel)):
            held = self._held.pop(path := self._folder / f"{name}.safetensors", None)
            if name == "frozen" and held != manifest and not path.exists():
                held = self._own_frozen(path)
            if held != manifest and not (name == "model" and self._apply_compressed(instruction, path, held)):
                self._transport.fetch(manifest, path)
            self._held[path], files[name] = manifest, str(path)
        return files

    def _own_frozen(self, path: Path) -> FileManifest | None:
        """A silo that has the same base model can write that file itself."""
        if not (self._run_config.outline.of("frozen") and self._learner("write_frozen", path=str(path))):
            return None
        if (manifest := manifest_of(path)) == self._run_config.frozen:
            self._say("this silo holds the frozen weights, so it does not download them")
            return manifest
        path.unlink()
        return None

    def _apply_compressed(self, instruction: Instruction, path: Path, held: FileManifest | None) -> bool:
        """Try to build the new global model from the previous one and a compressed change.

        Return whether that worked.
        """
        compressor, compressed = (
            update_checks.compressor_of(self._run_config, upward=False),
            instruction.packed,
        )
        if not (
            compressor
            and compressed
            and path.exists()
            and (held or manifest_of(path)).digest == compressed.before
        ):
            return False
        self._transport.fetch(compressed.parcel, source := path.with_name(COMPRESSED))
        with writing(path), on_one_thread(), contextlib.suppress(ValueError):
            if not update_checks.check_specs(source, compressor.specs):
                Decompressed(compressor, FlatFile(path), FlatFile(source)).write_to(
                    made := path.with_suffix(".next")
                )
                return manifest_of(made.replace(path)) == instruction.parcel
        return False

    def _score(self, instruction: Instruction) -> None:
        metrics = None
        if self._prepared and self._prepared[1]["scores"]:
            files, self.phase = self._files(instruction), "scoring"
            if metrics := self._learner("score", files=files, model=instruction.model):
                self._report(instruction.model, "validation", Metrics(**metrics))
        self._transport.ask(
            "score", {"model": instruction.model, "figures": metrics if self._policy.share_metrics else None}
        )

    def _report(self, number: int, what: str, metrics: Metrics) -> None:
        self._say(f"round {number}/{self._run_config.rounds}  {what}  {format_metrics(metrics.means)}")

    def _round_folder(self, instruction: Instruction) -> Path:
        return self._folder / "rounds" / str(instruction.model + 1)

    def _existing_update(self, instruction: Instruction) -> UpdateHeader | None:
        folder = self._round_folder(instruction)
        if self._last_update and self._last_update[:2] == (folder, instruction.parcel):
            return self._last_update[2]
        return self._saved_update(folder, instruction)

    def _train(self, instruction: Instruction) -> None:
        """Train the round, unless its update exists already, and send it.

        A secure round sends only its keys for now.
        """
        folder = self._round_folder(instruction)
        header = self._existing_update(instruction) or self._run_local_round(folder, instruction)
        self._last_update, self.phase = (folder, instruction.parcel, header), "sending"
        if not self._policy.share_metrics:
            bare = header.work.model_copy(update={"figures": TrainResult().figures, "counted": 0})
            header = header.model_copy(update={"work": bare})
        if self._run_config.secure_range:
            advert = None if header.work.failure else self._secagg(instruction, header).advertise()
            # Not even the unmasked update's checksums leave the silo.
            header = UpdateHeader(
                round=header.round, model=header.model, recipe=header.recipe, work=header.work, advert=advert
            )
        try:
            self._send("offer", header.model_dump(), header.parcel, folder / UPDATE)
        except Refused as refusal:
            if refusal.reason == "update":
                self._last_update = None
                shutil.rmtree(folder, ignore_errors=True)
            raise

    def _send(self, request: str, content: Any, manifest: FileManifest, path: Path) -> None:
        """Announce a file, and upload the chunks that the coordinator asks for until it wants no more."""
        while (chunk := parsed(UploadAck, self._transport.ask(request, content)).next_chunk) is not None:
            if not manifest.chunks:
                raise Refused("invalid", "it asks for an update that was not announced")
            self._transport.send(manifest, path, chunk)

    def _secagg(self, instruction: Instruction, header: UpdateHeader) -> SecAggClient:
        if instruction.briefing is None or not self._run_config.secure_range:
            raise Refused("invalid", "its instruction does not fit its run's settings")
        return SecAggClient(
            self._run_config,
            self._transport.credentials(),
            self._round_folder(instruction),
            header,
            instruction.briefing.attempt,
        )

    def _secagg_phase(self, instruction: Instruction) -> None:
        """Answer the share, mask or unmask phase of a secure round, or drop out of the round."""
        if (briefing := instruction.briefing) is None:
            raise Refused("invalid", "its instruction lacks the round's keys")
        about, folder = (
            {"round": instruction.model + 1, "attempt": briefing.attempt},
            self._round_folder(instruction),
        )
        try:
            if (header := self._existing_update(instruction)) is None:
                raise Declined("it has lost its update for this round")
            self._last_update, secagg = (
                (folder, instruction.parcel, header),
                self._secagg(instruction, header),
            )
            if instruction.do == "share":
                self._transport.ask("shares", about | {"sealed": secagg.share(briefing)})
            elif instruction.do == "unmask":
                record = self._folder / "survivors" / f"{header.round}.json"
                self._transport.ask("reveal", about | {"shares": secagg.reveal(briefing, record)})
            else:
                model, self.phase = FlatFile(Path(self._files(instruction)["model"])), "sending"
                with writing(folder), on_one_thread():
                    manifest = manifest_of(path := secagg.mask(briefing, FlatFile(folder / UPDATE), model))
                self._send("masked", about | {"parcel": manifest.model_dump()}, manifest, path)
        except Declined as declined:
            self._say(f"this silo drops out of round {instruction.model + 1}: {declined}")
            self._transport.ask("decline", about | {"reason": str(declined)})

    def _saved_update(self, folder: Path, instruction: Instruction) -> UpdateHeader | None:
        """The header of an intact update on disk, if that was trained from this model under these settings."""
        with contextlib.suppress(BadInput, OSError):
            header = stored.read(folder / "offer.json", UpdateHeader, "an update's header")
            if (
                instruction.parcel
                and (header.model, header.recipe) == (instruction.parcel.digest, self._run_config.recipe)
                and manifest_of(folder / UPDATE) == header.parcel
            ):
                return header
        return None

    def _run_local_round(self, folder: Path, instruction: Instruction) -> UpdateHeader:
        """Check the privacy budget, delete old local state, train, filter the update, and save its header."""
        files, before, run_config = (
            self._files(instruction),
            folder.with_name(str(instruction.last_counted)),
            self._run_config,
        )
        assert instruction.parcel and self._prepared
        header = UpdateHeader(
            round=instruction.model + 1,
            model=instruction.parcel.digest,
            recipe=run_config.recipe,
            work=TrainResult(),
        )
        budget = budgets.SiloBudget(self._home, run_config, self._policy, self._prepared[1].get("sampling"))
        if shortfall := budget.shortfall():
            self._say(f"this silo trains no more: {shortfall}")
            return header.model_copy(update={"work": TrainResult(failure=shortfall, out_of_budget=True)})
        with writing(folder):
            numbers = [int(each.name) for each in folder.parent.glob("*") if each.name.isdecimal()]
            # Keep two earlier states, since the coordinator can go back by a round.
            kept = sorted(number for number in numbers if number <= instruction.last_counted)[-2:]
            begun = folder / f"from-{instruction.parcel.digest[:16]}-{self._run_config.recipe[:16]}"
            kept += [instruction.model + 1] * begun.exists()
            for number in set(numbers).difference(kept):
                shutil.rmtree(folder.with_name(str(number)))
            for name in (UPDATE, MASKED, SECRETS):
                (before / name).unlink(missing_ok=True)
            folder.mkdir(parents=True, exist_ok=True)
            begun.touch()
        self.phase, started = "training", time.monotonic()
        earlier = str(before) if instruction.last_counted else None
        done = self._learner(
            "train", files=files, number=instruction.model + 1, before=earlier, folder=str(folder)
        )
        # Charged even if it failed, since that too says something of the data.
        result = TrainResult(**done | {"epsilons": budget.charge()})
        if not result.failure:
            with writing(folder), on_one_thread():
                model, update = FlatFile(Path(files["model"])), FlatFile(folder / UPDATE)
                result.failure = filter_update(run_config, model, update, before if earlier else None)
        if not result.failure:
            header.forms, header.parcel = FlatFile(folder / UPDATE).specs, manifest_of(folder / UPDATE)
            shown = result.figures.model_copy(update={"means": {**result.figures.means, **result.epsilons}})
            self._report(header.round, f"trained on {result.figures.samples:,} samples", shown)
        result.seconds = time.monotonic() - started
        header.work = result
        stored.write(folder / "offer.json", header)
        return header


def filter_update(
    run_config: RunConfig, model: FlatFile, update: FlatFile, earlier: Path | None
) -> str | None:
    """Check, clip, noise and compress an update's file in place, as the run demands, before it leaves the silo.

    Returns why it cannot be sent, or None.
    """
    if not (run_config.clipping or run_config.packed_updates or run_config.secure_range):
        return None
    # Masks would hide such faults from the coordinator, and the norm and the residual would spread them.
    if complaint := differences(model.specs, update.specs) or update_checks.check_values(
        update, model, run_config.outline.of("buffer"), math.inf
    ):
        return complaint
    if run_config.clipping:
        clipping.clip_in_place(update, model, run_config.outline, run_config.clipping)
    if compressor := update_checks.compressor_of(run_config):
        compressor.compress(model, update, update.path.with_suffix(".packed"), earlier).path.replace(
            update.path
        )
    return FixedPoint(run_config).out_of_range(update, model) if run_config.secure_range else None
