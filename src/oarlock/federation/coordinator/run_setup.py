"""Begin or resume a run in a folder, and put its coordinator together.

`fed serve`, `simulate` and `mpi` all start here.
"""

import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from oarlock.checkpoint import preprocessing
from oarlock.config import federation, resolve
from oarlock.config.federation import FederationSettings
from oarlock.errors import BadInput, OarlockError
from oarlock.federation import flat_files, rounds, stored
from oarlock.federation.coordinator import aggregation, run_settings
from oarlock.federation.coordinator.aggregation import MODEL, STATE
from oarlock.federation.coordinator.finalize import selection_seed
from oarlock.federation.coordinator.loop import Coordinator
from oarlock.federation.coordinator.records import Records
from oarlock.federation.coordinator.run_settings import RunSettings
from oarlock.federation.coordinator.server_model import make_server_model
from oarlock.federation.coordinator.store import FROZEN, RUN, ClosedRound, Run, Store
from oarlock.federation.flat_files import FlatFile, on_one_thread, publish
from oarlock.federation.metrics import NOT_METRICS, format_metrics
from oarlock.federation.privacy import config as privacy_config
from oarlock.federation.protocol import Metrics, ModelSchema, RunConfig
from oarlock.federation.transport.chunks import manifest_of
from oarlock.federation.update_checks import compressor_of
from oarlock.launch import api, remembered
from oarlock.launch.task_loading import TaskSource
from oarlock.launch.worker import Worker
from oarlock.training import run_folder, signals
from oarlock.training.logging import loggers
from oarlock.training.reports import Report, Result


def _run_config(run: Run, choice: RunSettings) -> RunConfig:
    settings, algorithm = choice.settings, choice.algorithm
    return RunConfig(
        run=run.id,
        outline=run.outline,
        frozen=run.frozen,
        defaults=run.defaults,
        preprocessing=run.preprocessing,
        given=resolve.as_json(resolve.only(choice.values, federation.SHARED)),
        rounds=settings.rounds,
        local_epochs=settings.local_epochs,
        local_steps=settings.local_steps,
        local_rule=algorithm.local_rule,
        prox_mu=algorithm.prox_mu,
        keep_optimizer=choice.values.get("keep_optimizer", algorithm.keeps_optimizer),
        **privacy_config.run_config_fields(settings),
    )


class CoordinatorRun:
    """A run that is ready to coordinate: its store, server model, records and `Coordinator`.

    Get one from `open_run`.
    """

    def __init__(
        self,
        store: Store,
        source: TaskSource,
        choice: RunSettings,
        members: Callable[[], list[str]],
        simulated: bool,
        server_model: Worker,
    ) -> None:
        self._store, self._choice, self._server_model = store, choice, server_model
        resumes = choice.continued is not None and store.rounds_closed() > 0
        earlier = choice.continued.preprocessing if choice.continued and resumes else None
        found = server_model(
            "describe",
            rule=choice.algorithm.local_rule,
            fresh=not resumes,
            may_score=choice.settings.own_scores and not simulated,
            state=earlier,
        )
        self._schema, self._scores = ModelSchema(**found["outline"]), found["scores"]
        defaults = choice.continued.defaults if choice.continued and resumes else found["defaults"]
        self._effective = FederationSettings(**resolve.layered(defaults, choice.values))
        privacy_config.check(self._effective, choice.explicit_names, choice.algorithm)
        if choice.continued and resumes:
            run, closed = self._resume(choice.continued)
        else:
            run, closed = self._begin(source, members(), found.get("preprocessing"))
        run.settings = resolve.as_json(
            resolve.only(choice.values, run_settings.REMEMBERED), FederationSettings
        )
        run.defaults = defaults
        stored.write(store.folder / RUN, run)
        remembered.write_for_federation(store.folder, source, choice.values)
        self._assets, self.resumed_after = found["assets"], closed.number
        if not (self._scores or self._assets or choice.settings.aggregator):
            server_model.close()
        drawn = loggers.opened(store.folder, choice.settings.wandb, run.settings)
        self.records = Records(store.folder, closed.number, choice.settings.rounds, simulated, drawn)
        run_config = _run_config(run, choice)
        self.coordinator = Coordinator(
            store, closed, run_config, choice.settings, choice.algorithm, members, self.records, simulated
        )
        self.coordinator.service.lora_alpha = found.get("lora_alpha")
        if choice.settings.aggregator:
            self.coordinator.finalizer.combine = self._combine

    def _combine(self, model: Path, updates: list[tuple[float, str]], number: int, path: Path) -> None:
        self._server_model(
            "combine", files=self._files(model), updates=updates, number=number, path=str(path)
        )

    def _resume(self, run: Run) -> tuple[Run, ClosedRound]:
        store, where = self._store, f"the run in {self._store.folder}"
        if complaint := run.outline.differences(self._schema):
            raise BadInput(f"the task's model is not that of {where}: {complaint}")
        if (closed := store.newest(run)).number > self._choice.settings.rounds:
            raise BadInput(f"{where} has done {closed.number} rounds; raise --rounds to go on")
        due = aggregation.state_specs(self._schema, self._choice.algorithm.aggregator)
        if FlatFile(store.round_folder(closed.number) / STATE).specs != due:
            raise BadInput(f"the aggregator's state_names are not those of {where}; keep them")
        return run, closed

    def _begin(
        self, source: TaskSource, members: list[str], state: preprocessing.State | None
    ) -> tuple[Run, ClosedRound]:
        """Commit round 0.

        Until a round has closed, each start makes the initial weights again. If they come out the same, the run
        keeps its id, and the updates that it has received.
        """
        store, earlier = self._store, self._choice.continued
        closed = store.commit(0, partial(self._first_round, members))
        frozen = manifest_of(store.folder / FROZEN)
        start = closed.model.digest, frozen, state
        if earlier and (earlier.first_model, earlier.frozen, earlier.preprocessing) == start:
            return earlier.model_copy(update={"outline": self._schema}), closed
        shutil.rmtree(store.inbox(1), ignore_errors=True)
        run = Run(
            id=secrets.token_hex(8),
            task=source.task_class().__name__,
            outline=self._schema,
            frozen=frozen,
            first_model=closed.model.digest,
            preprocessing=state,
        )
        return run, closed

    def _files(self, model: Path) -> dict[str, str]:
        return {"frozen": str(self._store.folder / FROZEN), "model": str(model)}

    def _first_round(self, members: list[str], folder: Path) -> ClosedRound:
        """Write the initial weights, with zeros for any control variates and the server optimizer's state."""
        settings, algorithm = self._choice.settings, self._choice.algorithm
        self._server_model("write_first", files=self._files(folder / MODEL))
        if algorithm.local_rule == "scaffold":
            first = FlatFile((folder / MODEL).rename(folder / "weights"))
            model = FlatFile.create(folder / MODEL, self._schema.round_tensors("scaffold"))
            for name, spec in first.specs.items():
                for block in flat_files.blocks(spec):
                    model.write(name, block, first.read(name, block))
            model.sync()
            first.path.unlink()
        FlatFile.create(folder / STATE, aggregation.state_specs(self._schema, algorithm.aggregator)).sync()
        return ClosedRound(
            number=0,
            model=manifest_of(folder / MODEL),
            state=manifest_of(folder / STATE),
            selected=rounds.select(members, settings.silos_per_round, selection_seed(settings), 1),
            members=len(members),
        )

    def summary(self) -> str:
        """Describe the algorithm, the traffic and the privacy measures, for the start of the run's output."""
        settings = self._choice.settings
        sent = self._schema.round_tensors(self._choice.algorithm.local_rule)
        local = (
            f"{settings.local_steps} local step"
            if settings.local_steps
            else f"{settings.local_epochs or 1} local epoch"
        )
        run_config = self.coordinator.service.run_config
        up, down = (
            decimal(
                flat_files.size_of(
                    compressor.specs if (compressor := compressor_of(run_config, upward)) else sent
                )
            )
            for upward in (True, False)
        )
        return (
            f"{self._choice.name}, {settings.rounds} rounds of "
            f"{local}{'' if local.startswith('1 ') else 's'}; "
            + (f"{up} a silo each way" if up == down else f"{up} from each silo, and {down} to it")
            + "".join(f"; {each}" for each in privacy_config.summary(self._effective))
            + (f"\nGoing on after round {self.resumed_after}" if self.resumed_after else "")
        )

    def coordinate(self) -> Result:
        """Run the rounds, and print where the results are."""
        request, folder = signals.Request(), self._store.folder
        self.coordinator.stop_wanted = lambda: bool(request.received)
        with signals.handled(request):
            self.coordinator.run(self._score if self._scores else None, self._publish)
        rounds_done = self.coordinator.service.last_round
        line = self.records.last_validation
        ending = self.coordinator.ending
        lines = [
            f"Finished after {rounds_done} rounds{f': {ending}' if ending else ''}.",
            *([f"Validation: {format_metrics(line)}"] if line else []),
        ]
        lines += [
            f"Model:      {folder / MODEL}",
            *([f"            {folder / 'model'}, for from_pretrained"] * self._assets),
        ]
        print(
            "\n".join(
                [*lines, f"Metrics:    {folder / 'metrics.jsonl'}, and for TensorBoard {folder / 'logs'}"]
            ),
            flush=True,
        )
        validation, history = _report_of(line) if line else None, stored.read_lines(folder / "metrics.jsonl")
        return Result(folder, rounds_done, validation, stopped=bool(ending), history=history)

    def _score(self, model: Path) -> Metrics | None:
        try:
            metrics = self._server_model("score", files=self._files(model)) if self._scores else None
        except OarlockError as error:
            cause = str(error).splitlines()[-2:][0]
            self.records.remark(
                f"the coordinator cannot score the model itself, and goes on without ({cause})"
            )
            self._scores = metrics = None
        return Metrics(**metrics) if metrics else None

    def _publish(self, model: Path) -> None:
        if self._assets:
            self._server_model("publish", files=self._files(model), folder=str(self._store.folder))
        else:
            notes = preprocessing.metadata_for(self.coordinator.service.run_config.preprocessing)
            publish(self._files(model), self._schema, self._store.folder, None, notes=notes)


def _report_of(line: dict[str, Any]) -> Report:
    metrics = {
        name: float("nan" if value is None else value)
        for name, value in line.items()
        if name not in NOT_METRICS
    }
    return Report("val", line["round"], line["round"], metrics.pop("loss"), line["samples"], metrics)


@contextmanager
def open_run(
    folder: Path,
    source: TaskSource,
    choice: RunSettings,
    members: Callable[[], list[str]],
    simulated: bool = False,
) -> Iterator[CoordinatorRun]:
    """Lock `folder`, start the server model's process, and yield the run.

    `members` lists the silos that rounds wait for.
    """
    loggers.check(choice.settings.wandb)
    run_settings.check_numbers(choice.settings, len(members()))
    of_the_task = resolve.only(
        choice.values,
        federation.FOR_SERVE - federation.OF_BUDGETS,
    )
    with ExitStack() as cleanup:
        cleanup.enter_context(run_folder.lock(folder, api.say, "stop that one first"))
        server_model = Worker(
            partial(make_server_model, source, of_the_task), "the coordinator's copy of the task"
        )
        cleanup.callback(server_model.close)
        cleanup.enter_context(on_one_thread())
        run = CoordinatorRun(Store(folder), source, choice, members, simulated, server_model)
        cleanup.callback(run.records.close)
        yield run
