"""Put a simulation together: the silos' data and workers, the coordinator, and the baselines."""

import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from oarlock.config import federation, resolve
from oarlock.config.training import Values
from oarlock.errors import BadInput
from oarlock.federation import naming
from oarlock.federation.best import OTHERS
from oarlock.federation.coordinator import check, page, run_settings, run_setup
from oarlock.federation.coordinator.check_results import CheckResults
from oarlock.federation.coordinator.run_settings import RunSettings
from oarlock.federation.coordinator.run_setup import CoordinatorRun
from oarlock.federation.coordinator.sessions import Members
from oarlock.federation.coordinator.store import RUN
from oarlock.federation.partitions import Partition
from oarlock.federation.pki import certificates
from oarlock.federation.pki.roster import AUTHORITY_KEY, ROSTER, numbered_silos
from oarlock.federation.silo import checking
from oarlock.federation.silo.learner import Learner
from oarlock.federation.silo.loop import Silo
from oarlock.federation.silo.policy import Policy
from oarlock.federation.simulation import baselines, silos
from oarlock.federation.simulation.workers import POOLED, Workers, hardware_of
from oarlock.federation.statistics.messages import DataStatistics
from oarlock.launch.task_loading import TaskSource
from oarlock.task import Task
from oarlock.training import run_folder
from oarlock.training.reports import Result

_BEFORE_A_RUN = {".lock", AUTHORITY_KEY, "check.json"}


def _folder(source: TaskSource, explicit: Values) -> Path:
    folder = run_folder.choose(f"fed-{source.task_class().__name__}", explicit.get("output_dir"), False)
    ours = (folder / RUN).exists() or (folder / "rounds").is_dir()
    if (folder / ROSTER).exists() or (
        not ours and any(each.name not in _BEFORE_A_RUN for each in folder.glob("*"))
    ):
        raise BadInput(f"{folder} holds other files than a simulation's; choose another --output-dir")
    return folder


def _names(choice: RunSettings, have_own_data: bool) -> list[str]:
    settings = choice.settings
    if have_own_data and (dividing := sorted(choice.values.keys() & {"partition", "partitions"})):
        raise BadInput(f"{{silo}} gives each silo its own data, so leave out {resolve.flag(dividing[0])}")
    if settings.partitions and (isinstance(settings.silos, str) or settings.baselines):
        what = "--baselines" if settings.baselines else "names in --silos"
        raise BadInput(f"with --partitions each round has other silos, so leave out {what}, or that")
    if settings.partitions and (settings.partitions < settings.silo_count or settings.silos_per_round):
        raise BadInput(
            "each round samples --silos of the --partitions; make those no fewer, and leave out --silos-per-round"
        )
    if isinstance(settings.silos, str):
        return sorted(settings.silos.split(","))
    return numbered_silos(settings.partitions or settings.silos)


class _Simulation:
    def __init__(self, folder: Path, source: TaskSource, choice: RunSettings, cleanup: ExitStack) -> None:
        self._folder, self._source, settings = folder, source, choice.settings
        local = resolve.only(choice.values, federation.FOR_JOIN | {"seed"})
        self._have_own_data = naming.filled(local, silo="") != local
        self._names = names = _names(choice, self._have_own_data)
        self._places = {name: place for place, name in enumerate(names)}
        self._samples = len(names) > settings.silo_count
        # Under --keep-local a partition is scored only with its own tensors.
        self._scores_the_rest = not settings.keep_local
        sampled = settings.model_copy(
            update={"silos_per_round": settings.silos_per_round or settings.silo_count}
        )
        self._choice = replace(choice, settings=sampled, placeholders={"silo": names[0]})
        data = (
            {name: naming.filled(local, silo=name) for name in names}
            if self._have_own_data
            else (local, Partition(settings.partition, len(names), settings.seed))
        )
        self._hardware = hardware_of(choice.values, settings.silo_count)
        self._workers = Workers(source, choice.algorithm, self._hardware, data, settings.baselines, cleanup)

    def _learner(self, name: str) -> Learner:
        return self._workers.learner(lambda: (name, self._places.get(name)))

    def _policy(self, name: str) -> Policy:
        """Silos with their own data tell what real ones would. Parts of one dataset have nothing to hide."""
        settings = {"evaluate_only": name == OTHERS, "algorithm": self._choice.algorithm} | (
            {} if self._have_own_data else {"least_count": 1}
        )
        return Policy(self._folder / "silos" / name, settings, remembers=False)

    def _statistics(self, _is_needed: bool) -> DataStatistics | None:
        if not self._have_own_data:
            return None
        seed = self._choice.settings.seed
        with ThreadPoolExecutor() as pool:
            found = pool.map(
                lambda name: checking.survey(self._learner(name), self._policy(name), seed), self._names
            )
        surveys = dict(zip(self._names, found, strict=True))
        (results := CheckResults(task=self._source.task_class().__name__, surveys=surveys)).write(
            self._folder
        )
        check.show_statistics(results)
        return results.pooled()

    def _attending(self, selected: list[str]) -> list[str]:
        """What a round has not sampled is scored in one pass, so that its cost does not grow with the partitions."""
        return [*selected, *[OTHERS] * self._scores_the_rest] if self._samples else self._names

    def _silo(
        self, run: CoordinatorRun, authority: certificates.Authority, news: silos.News, name: str
    ) -> Silo:
        def the_rest() -> tuple[str, list[int]]:
            closed = run.service.round.closed
            return f"{OTHERS} {closed.number}", [self._places[each] for each in closed.selected]

        learner = self._workers.learner(the_rest) if name == OTHERS else self._learner(name)
        transport, home = (
            silos.InProcessTransport(run.service, name, authority, news),
            self._folder / "silos" / name,
        )
        return Silo(
            transport, learner, home, self._policy(name), lambda _: None, lambda *_, **__: None, silos.finish
        )

    def run(self, cleanup: ExitStack) -> Result:
        folder, settings = self._folder, self._choice.settings
        run_folder.lock(folder, lambda _: None, "stop that one first").close()
        # The key is kept, since a resumed secure round has old signatures.
        path = folder / AUTHORITY_KEY
        key = certificates.read_key(path) if path.exists() else certificates.new_key(path)
        authority = certificates.Authority(key, "simulated")
        members = Members(
            lambda: self._names, authority.own_certificate(), are_simulated=True, attending=self._attending
        )
        run = cleanup.enter_context(
            run_setup.open_run(folder, self._source, self._choice, members, self._statistics)
        )
        self._scores_the_rest = not run.started.config.first_local
        if url := settings.page and cleanup.enter_context(page.served(folder, settings.page)):
            print(f"Status page: {url}")
        data = "each with its own data" if self._have_own_data else settings.partition
        print(
            f"Simulating {len(self._names)} silos ({data}) in {len(self._hardware)} processes, into {folder}\n"
            f"{run.summary()}",
            flush=True,
        )
        news = silos.News()
        threads = silos.SiloThreads(
            partial(self._silo, run, authority, news),
            lambda: self._attending(run.service.round.closed.selected),
            run.coordinator.failures,
        )
        cleanup.callback(threads.ended.set)
        if not run.coordinator.was_finished:
            run.service.listeners += [threads.start_wanted, news.tell]
            threads.start_wanted()
        result = run.coordinate(url)
        if settings.baselines:
            last = run.service.round.closed
            plan = run.started.config.model_copy(update={"rounds": last.planned or settings.rounds})
            each = {
                name: (self._learner(name), folder / "silos" / name / f"run-{plan.run}")
                for name in self._names
            }
            baselines.add_pooled_and_cross_site(run.started.store, plan, last, each, self._learner(POOLED))
            print(f"Compare:    oarlock fed report {shlex.quote(str(folder))}", flush=True)
        return result


def simulate(task: naming.Named | None = None, /, **settings: Any) -> Result:
    """Train silos on this machine, on their own folders or on parts of one dataset.

    With the same `output_dir`, it resumes.
    """
    flags, own = naming.split_off_aggregator(settings)
    source, explicit = naming.resolve(task, flags, federation.FOR_SIMULATE, "simulate")
    if not issubclass(source.task_class(), Task):
        raise BadInput("a simulation divides a Task's dataset; run an ArraySilo with fed serve and fed join")
    choice = run_settings.choose(folder := _folder(source, explicit), source, explicit, own)
    with ExitStack() as cleanup:
        return _Simulation(folder, source, choice, cleanup).run(cleanup)
