"""`oarlock fed serve`: run a coordinator over HTTPS or MQTT, with its status page."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from oarlock.config.federation import FOR_SERVE, FederationSettings
from oarlock.federation import naming
from oarlock.federation.coordinator import check, check_results, listening, page, run_settings, run_setup
from oarlock.federation.coordinator.auth import Authenticator
from oarlock.federation.coordinator.sessions import Members
from oarlock.federation.coordinator.store import folder_of
from oarlock.federation.pki.roster import Roster, StrPath
from oarlock.federation.statistics.messages import DataStatistics
from oarlock.launch import api
from oarlock.training.reports import Result


def _statistics(
    roster: Roster, task: str, settings: FederationSettings, is_needed: bool
) -> DataStatistics | None:
    """The silos' pooled statistics, from the last `fed check` of this task.

    If that missed a silo or found a fault, which may be fixed by now, ask the silos again if `is_needed`.
    """
    found = check_results.read(roster.folder)
    is_sound = found and found.task == task and found.surveys.keys() == set(roster.expected())
    if not (found and is_sound and not any(each["is_fault"] for each in found.view()["findings"])):
        found = check.survey(roster, task, settings) if is_needed else None
    elif is_needed:
        print(f"Scaling by the statistics that {', '.join(found.surveys)} gave at {found.time}", flush=True)
    return found.pooled() if found else None


def serve(folder: StrPath, task: naming.Named | None = None, /, **settings: Any) -> Result:
    """Coordinate until the last round is over. Called again, it resumes the run."""
    roster = Roster(folder)
    flags, own = naming.split_off_aggregator(settings)
    source, explicit = naming.resolve(task, flags, FOR_SERVE, "serve")
    path = folder_of(roster.folder, name := explicit.get("run"))
    choice = run_settings.choose(path, source, explicit, own, another="--run NAME")
    listening.check_can_listen(roster, choice.settings.listen)
    statistics = partial(_statistics, roster, source.task_class().__name__, choice.settings)
    with ExitStack() as cleanup:
        run = cleanup.enter_context(
            run_setup.open_run(roster.folder, source, choice, Members.of(roster), statistics)
        )
        auth = Authenticator(run.service, roster, api.say)
        address = cleanup.enter_context(listening.accepting_silos(auth, choice.settings.listen))
        url = cleanup.enter_context(page.served(roster.folder, choice.settings.page, name or ""))
        print(
            f"Coordinating {', '.join(roster.expected())} at {address}{f', in the run {name}' * bool(name)}\n"
            f"{run.summary()}\n"
            f"Status page: {url}",
            flush=True,
        )
        return run.coordinate(url)
