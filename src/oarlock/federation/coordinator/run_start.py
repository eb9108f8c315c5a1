"""Begin a run in a folder by committing its initial weights, or find where it was, and make the silos' plan."""

import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from oarlock.comm import host
from oarlock.config import federation, resolve
from oarlock.config.federation import FederationSettings
from oarlock.errors import BadInput
from oarlock.federation import array_silo, contract, flat_files, naming, remote, rounds, stored
from oarlock.federation.array_silo import ArraySilo
from oarlock.federation.coordinator import aggregation, run_settings
from oarlock.federation.coordinator.aggregation import MODEL, STATE
from oarlock.federation.coordinator.finalize import selection_seed
from oarlock.federation.coordinator.run_settings import RunSettings
from oarlock.federation.coordinator.server_model import Description, InWorker, Resumed, ServerTask
from oarlock.federation.coordinator.store import FROZEN, LOCAL, RUN, ClosedRound, Run, Store
from oarlock.federation.flat_files import FlatFile, on_one_thread
from oarlock.federation.plan import RunConfig, StrategyIdentity, Study
from oarlock.federation.privacy import config as privacy_config
from oarlock.federation.protocol import STUDY_PROTOCOL, ModelSchema
from oarlock.federation.statistics.messages import DataStatistics
from oarlock.federation.strategies import built_in
from oarlock.federation.strategies.base import has_users_silo_side
from oarlock.federation.transport.chunks import manifest_of
from oarlock.launch import remembered
from oarlock.launch.task_loading import TaskSource
from oarlock.launch.worker import Worker

Statistics = Callable[[bool], DataStatistics | None]
"""Gives the silos' pooled statistics, if there are any. It is told whether the task cannot do without."""


@dataclass(frozen=True)
class StartedRun:
    store: Store
    closed: ClosedRound
    config: RunConfig
    settings: FederationSettings
    """The settings in force, including the task's defaults."""
    description: Description
    task: ServerTask
    close_task: Callable[[], None]


@contextmanager
def started(
    folder: Path,
    source: TaskSource,
    choice: RunSettings,
    members: Callable[[], list[str]],
    statistics: Statistics,
    may_score: bool,
) -> Iterator[StartedRun]:
    """Start the server model's process, and yield the run. The caller holds the folder's lock."""
    run_settings.check_numbers(choice.settings, len(members()))
    if issubclass(source.task_class(), ArraySilo):
        array_silo.check_rule(built_in.silo_side_of(choice.algorithm), choice.settings.sample_noise)
    values = naming.filled(
        resolve.only(choice.values, federation.FOR_SERVE - federation.OF_BUDGETS), **choice.placeholders
    )
    worker = Worker(partial(InWorker, source, values), "the coordinator's copy of the task")
    task = remote.proxy(ServerTask, lambda name, arguments: worker("call", name=name, arguments=arguments))
    # By default malloc gives each block's memory back to the system, and faults it in again for the next.
    host.return_freed_memory(smallest=8 << 20)
    with closing(worker), on_one_thread():
        store = Store(folder)
        if (run := choice.continued) and store.rounds_closed():
            resumed = Resumed(preprocessing=run.preprocessing, local=list(run.outline.of("local")))
            found = task.describe(resumed, may_score, None)
            found.defaults = run.defaults
        else:
            run, found = None, task.describe(None, may_score, statistics(task.needs_statistics()))
        effective = FederationSettings(**resolve.layered(found.defaults, found.of_the_best, choice.values))
        privacy_config.check(effective, choice.explicit_names, choice.algorithm)
        if found.optimizer:
            choice.algorithm._check_optimizer(found.optimizer)
        if run:
            closed = _resume(store, run, found.outline, choice)
        else:
            run, closed = _begin(store, task, found, choice, members())
        run.settings = resolve.as_json(
            resolve.only(choice.values, run_settings.REMEMBERED), FederationSettings
        )
        run.defaults = found.defaults
        stored.write(folder / RUN, run)
        remembered.write_for_federation(folder, source, values)
        yield StartedRun(store, closed, _run_config(run, found, choice), effective, found, task, worker.close)


def _run_config(run: Run, found: Description, choice: RunSettings) -> RunConfig:
    settings, algorithm = choice.settings, choice.algorithm
    beside_training = resolve.layered(
        found.of_the_best, resolve.only(choice.values, federation.OF_THE_RUN - federation.SHARED)
    )
    fields = built_in.fields_for(algorithm) | privacy_config.run_config_fields(settings)
    if has_users_silo_side(algorithm):
        fields["strategy"] = StrategyIdentity(
            name=type(algorithm).__name__, file=contract.file_digest(type(algorithm))
        )
    if run.first_local or "strategy" in fields:
        fields["protocol"] = STUDY_PROTOCOL
    return RunConfig(
        run=run.id,
        outline=run.outline,
        frozen=run.frozen,
        first_local=run.first_local,
        defaults=run.defaults,
        preprocessing=run.preprocessing,
        given=resolve.as_json(resolve.only(choice.values, federation.SHARED)),
        rounds=settings.rounds,
        local_epochs=settings.local_epochs,
        local_steps=settings.local_steps,
        keep_optimizer=choice.values.get("keep_optimizer", algorithm._keeps_optimizer),
        study=Study(
            name=settings.run,
            start=secrets.token_hex(8),
            task=found.task,
            settings=resolve.as_json(beside_training, FederationSettings),
        ),
        **fields,
    )


def _resume(store: Store, run: Run, schema: ModelSchema, choice: RunSettings) -> ClosedRound:
    where = f"the run in {store.folder}"
    if complaint := run.outline.differences(schema):
        raise BadInput(f"the task's model is not that of {where}: {complaint}")
    if (closed := store.newest(run)).number > choice.settings.rounds:
        raise BadInput(f"{where} has done {closed.number} rounds; raise --rounds to continue")
    if FlatFile(store.round_folder(closed.number) / STATE).specs != aggregation.state_specs(
        schema, choice.algorithm
    ):
        raise BadInput(f"the aggregator's state_names are not those of {where}; keep them")
    return closed


def _begin(
    store: Store, task: ServerTask, found: Description, choice: RunSettings, members: list[str]
) -> tuple[Run, ClosedRound]:
    """Commit round 0.

    Until a round has closed, each start makes the initial weights again. If they come out the same, the run
    keeps its id, and the updates that it has received.
    """
    closed = store.commit(0, partial(_first_round, store, task, found.outline, choice, members))
    run = Run(
        id=secrets.token_hex(8),
        task=found.task.name,
        outline=found.outline,
        frozen=manifest_of(store.folder / FROZEN),
        first_local=manifest_of(store.folder / LOCAL) if found.outline.of("local") else None,
        first_model=closed.model.digest,
        preprocessing=found.preprocessing,
    )
    start = {"first_model", "frozen", "first_local", "preprocessing"}
    if (earlier := choice.continued) and earlier.model_dump(include=start) == run.model_dump(include=start):
        run.id = earlier.id
    else:
        shutil.rmtree(store.inbox(1), ignore_errors=True)
    return run, closed


def _first_round(
    store: Store, task: ServerTask, schema: ModelSchema, choice: RunSettings, members: list[str], folder: Path
) -> ClosedRound:
    """Write the initial weights, with zeros for any control variates and the server optimizer's state."""
    files = {"frozen": store.folder / FROZEN, "model": folder / MODEL}
    files |= {"local": store.folder / LOCAL} if schema.of("local") else {}
    task.write_first({kind: str(path) for kind, path in files.items()})
    if (specs := schema.round_tensors(choice.algorithm._rule)) != schema.of("parameter", "buffer"):
        first = FlatFile((folder / MODEL).rename(folder / "weights"))
        model = FlatFile.create(folder / MODEL, specs)
        for name, spec in first.specs.items():
            for block in flat_files.blocks(spec):
                model.write(name, block, first.read(name, block))
        model.sync()
        first.path.unlink()
    FlatFile.create(folder / STATE, aggregation.state_specs(schema, choice.algorithm)).sync()
    settings = choice.settings
    return ClosedRound(
        number=0,
        model=manifest_of(folder / MODEL),
        state=manifest_of(folder / STATE),
        selected=rounds.select(members, settings.silos_per_round, selection_seed(settings), 1),
        members=len(members),
    )
