"""Put a run's coordinator together. `fed serve`, `simulate` and `mpi` all start here."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from oarlock.checkpoint import weights
from oarlock.errors import OarlockError, listing
from oarlock.federation import contract, final_model, flat_files, stored
from oarlock.federation.audit import Audit
from oarlock.federation.coordinator import run_start
from oarlock.federation.coordinator.admission import Admission
from oarlock.federation.coordinator.ending import Ending
from oarlock.federation.coordinator.finalize import RoundFinalizer
from oarlock.federation.coordinator.loop import Coordinator
from oarlock.federation.coordinator.records import METRICS, Records, coverage
from oarlock.federation.coordinator.run_settings import RunSettings
from oarlock.federation.coordinator.run_start import StartedRun, Statistics
from oarlock.federation.coordinator.service import CoordinatorService
from oarlock.federation.coordinator.sessions import Members
from oarlock.federation.coordinator.store import folder_of
from oarlock.federation.final_model import BEST_MODEL, FINAL_MODEL, Export
from oarlock.federation.metrics import NOT_METRICS, format_metrics
from oarlock.federation.privacy import config as privacy_config
from oarlock.federation.privacy.budgets import ACCOUNT, Account, CentralBudget
from oarlock.federation.protocol import Metrics
from oarlock.federation.update_checks import compressor_of
from oarlock.launch import api
from oarlock.launch.task_loading import TaskSource
from oarlock.training import run_folder, signals
from oarlock.training.logging import loggers
from oarlock.training.reports import Report, Result


class _ServerModel:
    """The coordinator's copy of the task, as the main loop uses it."""

    def __init__(self, run: StartedRun, admission: Admission, records: Records) -> None:
        self._run, self._admission, self._records = run, admission, records
        self.scores = run.description.scores

    def _files(self, model: Path) -> dict[str, str]:
        return self._run.store.files(model, self._run.config)

    def score(self, model: Path) -> Metrics | None:
        try:
            return self._run.task.score(self._files(model))
        except OarlockError as error:
            cause = str(error).splitlines()[-2:][0]
            self._records.warn(
                f"the coordinator cannot score the model itself, and continues without ({cause})"
            )
            self.scores = False
            return None

    def combine(self, model: Path, updates: list[tuple[float, str]], number: int, path: Path) -> None:
        self._run.task.combine(self._files(model), updates, number, str(path))

    def publish(self, model: Path, number: int, is_best: bool) -> None:
        run = self._run
        path = run.store.folder / (BEST_MODEL if is_best else FINAL_MODEL)
        notes = final_model.notes_for(number, self._admission.agreed, run.config.preprocessing)
        if local := run.config.outline.of("local"):
            notes[weights.UNTRAINED] = json.dumps(list(local))
        if run.description.assets:
            run.task.publish(self._files(model), str(path), notes)
        else:
            Export(self._files(model), run.config.outline, path, notes).write()


class CoordinatorRun:
    """A run that is ready to coordinate. Get one from `open_run`, and give its `service` to a transport."""

    def __init__(self, home: Path, run: StartedRun, choice: RunSettings, members: Members) -> None:
        self.started, self._name = run, choice.name
        store, config, found = run.store, run.config, run.description
        # A simulation derives some of its settings from others.
        self._settings = settings = run.settings.model_copy(
            update={"silos_per_round": choice.settings.silos_per_round}
        )
        if not (found.scores or found.assets or settings.aggregator):
            run.close_task()
        recorded = store.run()
        assert config.study and recorded
        drawn = loggers.opened(store.folder, settings.wandb, recorded.settings)
        progress = run.closed.number, settings.rounds
        self.records = records = Records(
            store.folder, Audit(home), config.run, progress, members.are_simulated, drawn
        )
        task = contract.hashes_of(found.task)
        in_force = config.defaults | config.given | config.study.settings
        records.audit("plan", name=settings.run, digest=config.digest, settings=in_force, task=task)
        if choice.changes:
            records.audit("settings", changes=choice.changes)
        admission = Admission(store.folder, config, found.lora_alpha, settings.require_same_task)
        self._model = _ServerModel(run, admission, records)
        self.service = CoordinatorService(run.closed, config, settings, store, records, members, admission)
        is_accounted = settings.update_noise or not members.are_simulated
        budget = CentralBudget(Account(home / ACCOUNT, config.run), settings) if is_accounted else None
        combine = self._model.combine if settings.aggregator else None
        finalizer = RoundFinalizer(store, config, settings, choice.algorithm, budget, combine, records)
        self._ending = Ending(
            store.folder, settings, records, bool(choice.values.keys() & {"best_metric", "patience"})
        )
        self.coordinator = Coordinator(
            store, self.service, finalizer, self._ending, settings, members, admission, records
        )

    def summary(self) -> str:
        """Describe the algorithm, the traffic and the privacy measures, for the start of the run's output."""
        settings, config = self._settings, self.started.config
        sent = config.outline.round_tensors(config.local_rule)
        up, down = (
            decimal(flat_files.size_of(each.specs if (each := compressor_of(config, upward)) else sent))
            for upward in (True, False)
        )
        parts = [
            f"{self._name}, {config.length}",
            f"{up} a silo each way" if up == down else f"{up} from each silo, and {down} to it",
        ]
        if frozen := config.outline.of("frozen"):
            parts.append(
                f"{decimal(flat_files.size_of(frozen))} once to a silo that lacks the frozen weights"
            )
        lines = ["; ".join([*parts, *privacy_config.summary(settings)])]
        if local := config.outline.of("local"):
            lines.append(f"Each silo keeps its own {listing(local, 6)}")
        if number := self.started.closed.number:
            lines.append(f"Resuming after round {number}")
        return "\n".join(lines)

    def coordinate(self, page: str | None = None) -> Result:
        """Run the rounds, and print where the results are. `page` is the status page's address."""
        request, folder = signals.Request(), self.started.store.folder
        with signals.handled(request):
            self.coordinator.run(self._model, lambda: bool(request.received), page)
        done, best = self.service.round.closed.number, self._ending.best
        line = self.records.line("silos", done) or self.records.line("coordinator", done)
        is_early = done < self._settings.rounds
        lines = [f"Finished after {done} round{'s' * (done != 1)}{f': {self._ending.reason}' * is_early}."]
        lines += ["No round has closed, so the model is untrained."] * (not done)
        lines += [f"Validation: {format_metrics(line)}  ({coverage(line)})"] if line else []
        lines.append(f"Model:      {folder / FINAL_MODEL}")
        lines += [f"            {folder / 'model'}, for from_pretrained"] * self.started.description.assets
        if self.started.config.first_local:
            lines.append("            with the local tensors untrained; each silo's model has its own")
        lines += [f"Best:       {folder / BEST_MODEL} ({best})"] if best else []
        lines.append(f"Metrics:    {folder / METRICS}, and for TensorBoard {folder / 'logs'}")
        print("\n".join(lines), flush=True)
        validation, history = _report_of(line) if line else None, stored.read_lines(folder / METRICS)
        return Result(folder, done, validation, is_early, history, best.round if best else None)


def _report_of(line: dict[str, Any]) -> Report:
    metrics = {
        name: float("nan" if value is None else value)
        for name, value in line.items()
        if name not in NOT_METRICS
    }
    return Report("val", line["round"], line["round"], metrics.pop("loss"), line["samples"], metrics)


@contextmanager
def open_run(
    home: Path,
    source: TaskSource,
    choice: RunSettings,
    members: Members,
    statistics: Statistics = lambda _: None,
) -> Iterator[CoordinatorRun]:
    """Lock the federation's folder, start the run in it, and yield that."""
    loggers.check(choice.settings.wandb)
    if choice.settings.round_timeout and not choice.settings.quorum:
        api.say("without --quorum a round needs all its silos, so --round-timeout only reports the late ones")
    folder, may_score = (
        folder_of(home, choice.settings.run),
        choice.settings.own_scores and not members.are_simulated,
    )
    with ExitStack() as cleanup:
        cleanup.enter_context(run_folder.lock(home, api.say, "stop that one first"))
        started = run_start.started(folder, source, choice, members.expected, statistics, may_score)
        run = CoordinatorRun(home, cleanup.enter_context(started), choice, members)
        cleanup.callback(run.records.close)
        yield run
