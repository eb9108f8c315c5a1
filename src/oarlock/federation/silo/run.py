"""Carry out the coordinator's instructions in one run: score, train, send, and keep the final models.

Each update is saved before it is sent, so whatever a crash or a lost connection cuts short is resumed.
"""

import contextlib
import math
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from oarlock import tallies
from oarlock.checkpoint.files import writing
from oarlock.errors import BadInput
from oarlock.federation import final_model, stored, update_checks
from oarlock.federation.final_model import BEST_MODEL, FINAL_MODEL
from oarlock.federation.flat_files import FlatFile, on_one_thread
from oarlock.federation.metrics import format_metrics, metrics_line
from oarlock.federation.plan import RunConfig
from oarlock.federation.privacy import budgets, clipping
from oarlock.federation.privacy.secure.client import MASKED, SECRETS
from oarlock.federation.privacy.secure.masks import FixedPoint
from oarlock.federation.protocol import (
    Baseline,
    Instruction,
    Metrics,
    Phase,
    Refused,
    Score,
    Tally,
    TrainResult,
    UpdateHeader,
    differences,
)
from oarlock.federation.silo import alone, results
from oarlock.federation.silo.downloads import Downloads
from oarlock.federation.silo.learner import UPDATE, Files, Learner, Prepared
from oarlock.federation.silo.policy import Policy
from oarlock.federation.silo.uploads import PlainUpload, SecureUpload
from oarlock.federation.transport.chunks import SPARE, manifest_of
from oarlock.federation.transport.client import ClientTransport


class SiloRun:
    def __init__(
        self,
        transport: ClientTransport,
        learner: Learner,
        run_config: RunConfig,
        prepared: Prepared,
        policy: Policy,
        home: Path,
        say: Callable[[str], None],
    ) -> None:
        self._transport, self._learner, self.config, self._prepared = transport, learner, run_config, prepared
        self._policy, self._home, self._say, self._recipe = policy, home, say, run_config.recipe
        self.folder = home / f"run-{run_config.run}"
        self._downloads = Downloads(transport, learner, run_config, self.folder, say)
        self._upload = (SecureUpload if run_config.secure_range else PlainUpload)(transport, run_config, say)
        self._last_update: tuple[Path, UpdateHeader] | None = None
        self.phase: Phase = "waiting"

    def follow(self, instruction: Instruction) -> None:
        """Carry out any instruction but "wait" and "finish"."""
        if instruction.do == "score":
            self._score(instruction)
        elif self._policy.settings.evaluate_only or instruction.model >= self.config.rounds:
            raise Refused("invalid", "it asks for a round that this silo has not agreed to")
        elif instruction.do == "train":
            self._train(instruction)
        else:
            folder, header, self.phase = (
                self._round_folder(instruction),
                self._existing_update(instruction),
                "sending",
            )
            self._upload.answer_phase(
                instruction, header, folder, lambda: self._files(instruction, "sending")["model"]
            )

    def _files(self, instruction: Instruction, then: Phase) -> Files:
        if instruction.parcel is None:
            raise Refused("invalid", "its instruction names no model")
        self.phase = "receiving"
        files = self._downloads.files(instruction.parcel, instruction.last_counted, instruction.packed)
        self.phase = then
        return files

    def _report(self, number: int, what: str, metrics: Metrics, more: dict[str, float] | None = None) -> None:
        self._say(
            f"round {number}/{self.config.rounds}  {what}  {format_metrics(metrics_line(metrics) | (more or {}))}"
        )

    def _score(self, instruction: Instruction) -> None:
        metrics, policy = None, self._policy
        # Local tensors that were never trained would say nothing of the model.
        is_trained = instruction.last_counted or not self.config.first_local
        if self._prepared.scores and is_trained:
            metrics = self._learner.score(self._files(instruction, "scoring"))
        if metrics:
            self._report(instruction.model, "validation", metrics)
            metrics.tallies = _disclosed(metrics.tallies, policy.least_in_a_bin(self.config))
        score = Score(model=instruction.model, figures=metrics if policy.settings.share_metrics else None)
        self._transport.ask("score", score.model_dump())

    def _round_folder(self, instruction: Instruction) -> Path:
        return self.folder / "rounds" / str(instruction.model + 1)

    def _existing_update(self, instruction: Instruction) -> UpdateHeader | None:
        """The header of an intact update, if that was trained from this model under these settings."""
        folder, due = (
            self._round_folder(instruction),
            (instruction.parcel and instruction.parcel.digest, self._recipe),
        )
        if self._last_update and self._last_update[0] == folder and self._last_update[1].model == due[0]:
            return self._last_update[1]
        with contextlib.suppress(BadInput, OSError):
            header = stored.read(folder / "offer.json", UpdateHeader, "an update's header")
            if (header.model, header.recipe) == due and manifest_of(folder / UPDATE) == header.parcel:
                self._last_update = folder, header
                return header
        return None

    def _train(self, instruction: Instruction) -> None:
        """Train the round, unless its update exists already, and send it."""
        folder = self._round_folder(instruction)
        header = self._existing_update(instruction) or self._run_local_round(folder, instruction)
        self._last_update, self.phase = (folder, header), "sending"
        if not self._policy.settings.share_metrics:
            bare = header.work.model_copy(update={"figures": TrainResult().figures, "counted": 0})
            header = header.model_copy(update={"work": bare})
        try:
            self._upload.offer(instruction, header, folder)
        except Refused as refusal:
            if refusal.reason == "update":
                self._last_update = None
                shutil.rmtree(folder, ignore_errors=True)
            raise

    def _make_room(self, folder: Path, instruction: Instruction, digest: str) -> None:
        """Delete local state that no round can start from any more."""
        numbers = [int(each.name) for each in folder.parent.glob("*") if each.name.isdecimal()]
        # An older coordinator names none to keep, and can go back by a round.
        kept = [
            *sorted(number for number in numbers if number <= instruction.last_counted)[-2:],
            *instruction.kept,
        ]
        begun = folder / f"from-{digest[:16]}-{self._recipe[:16]}"
        kept += [instruction.model + 1] * begun.exists()
        for number in set(numbers).difference(kept):
            shutil.rmtree(folder.with_name(str(number)))
        folder.mkdir(parents=True, exist_ok=True)
        before = folder.with_name(str(instruction.last_counted))
        if (before / UPDATE).exists():
            (before / UPDATE).replace((folder / UPDATE).with_suffix(SPARE))
        for name in (MASKED, SECRETS):
            (before / name).unlink(missing_ok=True)
        begun.touch()

    def _run_local_round(self, folder: Path, instruction: Instruction) -> UpdateHeader:
        """Check the privacy budget, train, filter the update, and save its header."""
        files, number = self._files(instruction, "training"), instruction.model + 1
        assert instruction.parcel
        header = UpdateHeader(
            round=number, model=instruction.parcel.digest, recipe=self._recipe, work=TrainResult()
        )
        budget = budgets.SiloBudget(
            self._policy.account, self.config, self._policy.settings, self._prepared.sampling
        )
        started = time.monotonic()
        before = folder.with_name(str(instruction.last_counted)) if instruction.last_counted else None
        try:
            budget.check()
            with writing(folder):
                self._make_room(folder, instruction, header.model)
            result = self._learner.train(files, number, str(before) if before else None, str(folder))
            # Charged even if it failed, since that too says something of the data.
            header.work, result.spent = result, budget.charge()
        except budgets.OverBudget as shortfall:
            self._say(f"this silo trains no more: {shortfall}")
            return header.model_copy(update={"work": TrainResult(failure=str(shortfall), out_of_budget=True)})
        result.epsilons = {each.name: each.epsilon for each in result.spent if each.epsilon is not None}
        (folder / UPDATE).with_suffix(SPARE).unlink(missing_ok=True)
        if not result.failure:
            with writing(folder), on_one_thread():
                model, update = FlatFile(Path(files["model"])), FlatFile(folder / UPDATE)
                result.failure = filter_update(self.config, model, update, before)
        if not result.failure:
            header.forms, header.parcel = FlatFile(folder / UPDATE).specs, manifest_of(folder / UPDATE)
            spent: dict[str, float] = {each.name: each.total for each in result.spent}
            self._report(number, f"trained on {result.figures.samples:,} samples", result.figures, spent)
        result.seconds = time.monotonic() - started
        # The update is not synced. After a loss of power its checksums fail, and the round is trained again.
        stored.write(folder / "offer.json", header)
        return header

    def keep_models(self, instruction: Instruction) -> Path:
        """Write the last and the best model, and return the last one's path."""
        folder, files = results.claim(self._home, self.config), self._files(instruction, "receiving")
        self._publish(files, folder / FINAL_MODEL, instruction.model)
        self._say(
            f"Finished. Model: {folder / FINAL_MODEL}{' (untrained: no round closed)' * (not instruction.model)}"
        )
        if best := instruction.best:
            if best.number != instruction.model:
                files = self._downloads.files(best.parcel, best.last_counted, name="best")
            self._publish(files, folder / BEST_MODEL, best.number)
            self._say(f"Best, of round {best.number}: {folder / BEST_MODEL}")
        return folder / FINAL_MODEL

    def _publish(self, files: Files, path: Path, number: int) -> None:
        notes = final_model.notes_for(number, self._prepared.join.task, self.config.preprocessing)
        self._learner.publish(files, str(path), notes)

    def train_alone(self, instruction: Instruction) -> alone.TrainedAlone | None:
        """Train the baseline if asked, and send its scores. The learner is then no longer set up for this run."""
        if not instruction.baseline or self._policy.settings.evaluate_only:
            return None
        rounds, trained = min(instruction.model, self.config.rounds), None
        if self._prepared.scores:
            first, self.phase = self._downloads.files(instruction.baseline, name="first"), "training alone"
            self._say("training alone for as long, to compare")
            plan = self.config.model_copy(
                update={"rounds": max(rounds, instruction.planned or self.config.rounds)}
            )
            trained = alone.train_alone(self._learner, plan, first, rounds, self.folder)
            if best := trained.scores.best:
                self._say(
                    f"alone, at its best in round {trained.scores.best_round}  {format_metrics(metrics_line(best))}"
                )
        told = trained.scores if trained and self._policy.settings.share_metrics else Baseline(rounds=rounds)
        self._transport.ask("baseline", told.model_dump())
        return trained


def _disclosed(found: dict[str, Tally], least: int | None) -> dict[str, Tally]:
    """Coarsen the counts behind whole-set metrics as the policy demands. A perplexity's say no more than the loss."""
    if least is None:
        return {name: each for name, each in found.items() if each.kind == "perplexity"}
    counts = {name: tallies.coarsened(each.kind, each.counts, least) for name, each in found.items()}
    return {
        name: Tally(kind=found[name].kind, counts=each) for name, each in counts.items() if each is not None
    }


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
