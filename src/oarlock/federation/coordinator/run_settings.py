"""Resolve a coordinator's settings: explicit ones over those saved with its run, refusing conflicts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from oarlock.config import federation, resolve, resuming
from oarlock.config.federation import FederationSettings, SimulationSettings
from oarlock.config.resolve import flag
from oarlock.config.training import TaskSettings, Values
from oarlock.errors import BadInput
from oarlock.federation import naming
from oarlock.federation.coordinator.store import RUN, Run, Store
from oarlock.federation.privacy import config as privacy_config
from oarlock.federation.strategies import built_in
from oarlock.federation.strategies.base import Aggregator
from oarlock.launch import api
from oarlock.launch.task_loading import TaskSource

REMEMBERED = (
    federation.OF_THE_RUN
    | resolve.names(TaskSettings, SimulationSettings)
    | {"init_from", "init_partial", "aggregator"}
)
# These cannot change on resuming, since the saved state on both sides depends on them.
_FIXED = sorted(
    resolve.names(SimulationSettings)
    | {"algorithm", "weighting", "seed", "init_from", "init_partial", "keep_local"}
    | {"shuffle", "drop_last", "optimizer", "batch_size"}
)
_OWN = "own:"


@dataclass(frozen=True)
class RunSettings:
    """A run's resolved settings and algorithm. `continued` is the saved run that it resumes, if any."""

    values: Values
    settings: FederationSettings
    algorithm: Aggregator
    continued: Run | None
    explicit_names: frozenset[str]
    changes: list[str]
    """A phrase for each setting that differs from the saved run's."""
    placeholders: Mapping[str, str] = field(default_factory=dict)
    """What to fill in for the coordinator's own copy of the task."""

    @property
    def name(self) -> str:
        return self.settings.algorithm.removeprefix(_OWN)


def _conflict(run: Run, saved: Values, source: TaskSource, explicit: Values) -> str | None:
    """Why the saved run cannot resume with this task and these settings, or None."""
    if run.task != (task := source.task_class().__name__):
        return f"is of {run.task}, and cannot resume with {task}"
    before = FederationSettings(**run.defaults | saved)
    # Noise cannot be switched on later, since epsilon would leave out the rounds so far.
    accounts = [name for name in ("sample_noise", "update_noise") if not getattr(before, name)]
    for name in (*_FIXED, *accounts, *["noise_at"] * bool(before.update_noise)):
        if name in explicit and explicit[name] != (old := getattr(before, name)):
            began = (
                f"with {flag(name)} {old}"
                if name in saved or name in run.defaults
                else f"without {flag(name)}"
            )
            return f"began {began}, and cannot resume with {explicit[name]}"
    return None


def choose(
    folder: Path,
    source: TaskSource,
    explicit: Values,
    own: Aggregator | None,
    another: str = "a new --output-dir",
) -> RunSettings:
    """Resolve the settings for a run in `folder`.

    A conflicting saved run is replaced only if it has closed no round.
    """
    if own := own or naming.own_aggregator(explicit.get("algorithm", "")):
        # Only its name is stored, since opening a folder must never import code.
        explicit = explicit | {"algorithm": _OWN + type(own).__name__}
    store, saved = Store(folder), {}
    if run := store.run():
        saved = resolve.checked(run.settings, str(folder / RUN), FederationSettings)
        if not isinstance(source.named, str | type):
            saved = {key: value for key, value in saved.items() if key not in ("set", "data_dir")}
        if conflict := _conflict(run, saved, source, explicit):
            if store.rounds_closed():
                raise BadInput(
                    f"the run in {folder} {conflict}; "
                    f"keep that, or begin another run with {another}, where --init-from can start from its weights"
                )
            api.say(f"the run in {folder} {conflict}; it has closed no round, so this one replaces it")
            run, saved = None, {}
    settings = FederationSettings(**(values := resolve.layered(saved, explicit)))
    name = settings.algorithm.removeprefix(_OWN)
    if settings.algorithm.startswith(_OWN) and own is None:
        raise BadInput(f"the run in {folder} uses your {name}; name it again with --algorithm")
    if "aggregator" in saved and "aggregator" not in explicit:
        raise BadInput(
            f"the run in {folder} uses your {saved['aggregator']}; name it again with --aggregator"
        )
    algorithm = built_in.choose(name, values, own)
    if settings.keep_optimizer and algorithm._measures_steps:
        raise BadInput(f"{name} needs a fresh optimizer in each round; leave out --keep-optimizer")
    first = settings.silos.split(",")[0] if isinstance(settings.silos, str) else None
    source.arguments(naming.filled(values, silo=first) if first else values)
    changes = []
    if run and store.rounds_closed():
        changes = _check_changes(
            resolve.layered(run.defaults, saved), resolve.layered(run.defaults, values), algorithm
        )
    return RunSettings(values, settings, algorithm, run, frozenset(explicit), changes)


def _check_changes(before: Values, now: Values, algorithm: Aggregator) -> list[str]:
    """Say which settings have changed, and refuse those that the silos' optimizers cannot follow."""
    kept = all(each.get("keep_optimizer", algorithm._keeps_optimizer) for each in (before, now))
    if kept and (names := resuming.conflicts(FederationSettings(**before), FederationSettings(**now))):
        (change,) = resuming.changes(before, now, {names[0]}, FederationSettings)
        raise BadInput(
            f"the silos keep their optimizers' state, which cannot resume with {change}; "
            "keep that value, or add --no-keep-optimizer"
        )
    if changes := resuming.changes(before, now, REMEMBERED, FederationSettings):
        api.say(f"the run resumes with {', '.join(changes)}")
    return changes


def check_numbers(settings: FederationSettings, members: int) -> None:
    """Check that the quorum, the silos per round and the aggregation rule fit the number of silos."""
    if (settings.silos_per_round or 1) > members:
        raise BadInput(
            f"each round needs {settings.silos_per_round or 1} silos, and there are {members}; "
            "invite more, or lower --silos-per-round"
        )
    if (settings.quorum or 0) > (selected := settings.silos_per_round or members):
        raise BadInput(f"--quorum {settings.quorum} is more than the {selected} silos of a round; lower it")
    least, because = privacy_config.least_updates(settings)
    if (fewest := settings.quorum or selected) < least:
        what = "raise --quorum" if settings.quorum else "add silos, or raise --silos-per-round"
        raise BadInput(
            f"{because} needs {least} updates in each round, and a round may have {fewest}; {what}"
        )
