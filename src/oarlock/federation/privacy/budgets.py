"""Privacy accounting over all the runs on the same data.

A cost is written to disk before the update or model that it pays for leaves its owner. A round without noise makes
an account unbounded for good, since no later noise takes back what that has told.
"""

import fcntl
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from pydantic import Field

from oarlock.checkpoint.files import writing
from oarlock.config.federation import FederationSettings, SiloPolicySettings
from oarlock.federation import stored
from oarlock.federation.plan import RunConfig
from oarlock.federation.protocol import Spent
from oarlock.privacy_ledger import Entries, Ledger, Mechanism
from oarlock.strict_json import with_nulls

SAMPLES: Final = "sample_epsilon"
UPDATES: Final = "update_epsilon"
ACCOUNT = "privacy.json"
Costs = Mapping[str, tuple[Mechanism, int] | None]
"""By ledger: a mechanism and its steps, or None for a round without noise."""


class _AccountFile(stored.MultiFormat):
    newest_format = 2
    ledgers: dict[str, Entries] = Field(default_factory=dict)
    runs: dict[str, dict[str, Entries]] = Field(default_factory=dict)
    """Each run's part of `ledgers`."""
    unbounded: list[str] = Field(default_factory=list)

    def format_needed(self) -> int:
        return 2 if self.unbounded else 1

    def add(self, run: str, costs: Costs) -> None:
        self.unbounded = sorted({*self.unbounded, *(name for name, cost in costs.items() if not cost)})
        for name, cost in costs.items():
            if cost:
                for ledgers in (self.ledgers, self.runs.setdefault(run, {})):
                    ledgers[name] = Ledger(ledgers.get(name, ())).plus(*cost).entries

    def epsilon(self, name: str, delta: float) -> float:
        return math.inf if name in self.unbounded else Ledger(self.ledgers.get(name, ())).epsilon(delta)

    def spent(self, name: str, run: str, delta: float, budget: float | None) -> dict[str, float | None]:
        total = self.epsilon(name, delta)
        this_run = Ledger(self.runs.get(run, {}).get(name, ())).epsilon(delta)
        return {"epsilon": with_nulls(total), "this_run": this_run, "delta": delta, "budget": budget}


@dataclass(frozen=True)
class Account:
    """A file of privacy ledgers, as one run uses it. Several processes may share it."""

    path: Path
    run: str

    def after(self, costs: Costs) -> _AccountFile:
        """What it would be after these costs. Nothing is written."""
        found = stored.read_if_there(self.path, _AccountFile, "a record of privacy spent") or _AccountFile()
        if found.ledgers and not found.runs:  # from a release that had one run to a folder
            found.runs = {self.run: dict(found.ledgers)}
        found.add(self.run, costs)
        return found

    def is_unbounded(self, names: Collection[str]) -> bool:
        return not set(names).isdisjoint(self.after({}).unbounded)

    @contextmanager
    def _changing(self) -> Iterator[_AccountFile]:
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.with_name(f".{self.path.name}-lock").open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                before = (found := self.after({})).model_copy(deep=True)
                yield found
                if found != before:
                    stored.write(self.path, found)

    def create(self) -> None:
        with self._changing() as found:
            if not self.path.exists():
                stored.write(self.path, found)

    def charge(self, costs: Costs, check: Callable[[], None] = lambda: None) -> _AccountFile:
        """Add the costs, and save. `check` runs first, under the file's lock, and may raise to prevent that."""
        with self._changing() as found:
            check()
            found.add(self.run, costs)
        return found

    def take_over(self, path: Path) -> None:
        """Add what another account has spent, which is then set aside."""
        if path.exists() and path.resolve() != self.path.resolve():
            with self._changing() as found:
                other = Account(path, self.run).after({})
                found.add(self.run, dict.fromkeys(other.unbounded))
                for run, ledgers in other.runs.items():
                    for name, entries in ledgers.items():
                        for noise, rate, steps in entries:
                            found.add(run, {name: (Mechanism(noise, rate), steps)})
            path.replace(path.with_suffix(".moved"))


def _over(name: str, due: float, limit: str, budget: float | None) -> str | None:
    if not budget or due <= budget:
        return None
    if due == math.inf:
        return (
            f"the data has been in a run without noise, so {name} is unbounded, and over {limit} {budget:g}"
        )
    return f"another round would take {name} to {due:.3g}, over {limit} {budget:g}"


@dataclass(frozen=True)
class CentralBudget:
    """The coordinator's account, with a ledger for each silo, which is charged for the rounds in which it counted."""

    account: Account
    settings: FederationSettings

    @property
    def adds_noise(self) -> bool:
        return bool(self.settings.update_noise) and self.settings.noise_at == "coordinator"

    def _costs(self, silos: Collection[str]) -> Costs:
        noise = self.settings.update_noise
        return dict.fromkeys(silos, (Mechanism(noise), 1) if noise else None)

    def shortfall(self, silos: Collection[str]) -> str | None:
        """Why another round would exceed the budget, or None."""
        if not (self.adds_noise and (budget := self.settings.privacy_budget)):
            return None
        after = self.account.after(self._costs(silos))
        due = max((after.epsilon(silo, self.settings.privacy_delta) for silo in silos), default=0.0)
        return _over(UPDATES, due, "--privacy-budget", budget)

    def charge(self, silos: Collection[str]) -> dict[str, Spent]:
        """Charge these silos for a round. Returns what each has spent, if the coordinator adds the noise."""
        charged, limits = self.account.charge(self._costs(silos)), self.settings
        return {
            silo: Spent.model_validate(
                charged.spent(silo, self.account.run, limits.privacy_delta, limits.privacy_budget)
                | {"name": UPDATES, "noise_at": "coordinator"}
            )
            for silo in silos
            if self.adds_noise
        }


class OverBudget(Exception):
    """Another round would exceed the budget that its text names."""


class SiloBudget:
    """A silo's account, which counts only the noise that the silo adds itself."""

    def __init__(
        self,
        path: Path,
        run_config: RunConfig,
        policy: SiloPolicySettings,
        sampling: tuple[float, int] | None,
    ) -> None:
        """`sampling` is DP-SGD's sampling rate, and its steps in a round."""
        self._account, self._privacy, self._policy = Account(path, run_config.run), run_config.privacy, policy
        self._names = noised(run_config)
        self._costs: dict[str, tuple[Mechanism, int] | None] = {SAMPLES: None, UPDATES: None}
        if run_config.clipping and (noise := run_config.clipping.noise):
            # One sample can move a clipped update by twice its norm.
            self._costs = {SAMPLES: (Mechanism(noise / 2), 1), UPDATES: (Mechanism(noise), 1)}
        if noise := self._privacy.sample_noise:
            assert sampling
            self._costs[SAMPLES] = Mechanism(noise, sampling[0]), sampling[1]

    def check(self) -> None:
        """Raise `OverBudget` if another round would exceed the coordinator's budget or the silo's own."""
        privacy, policy, after = self._privacy, self._policy, self._account.after(self._costs)
        complaints = (
            _over(name, after.epsilon(name, delta), limit, budget)
            for name in self._names
            for limit, budget, delta in [
                ("--privacy-budget", privacy.privacy_budget, privacy.privacy_delta),
                ("--own-privacy-budget", policy.own_privacy_budget, policy.own_privacy_delta),
            ]
        )
        if complaint := next(filter(None, complaints), None):
            raise OverBudget(complaint)

    def charge(self) -> list[Spent]:
        """Charge one round, and return what has been spent so far. Others may have spent since the last `check`."""
        charged, privacy, policy = self._account.charge(self._costs, self.check), self._privacy, self._policy
        budget = privacy.privacy_budget
        if (own := policy.own_privacy_budget) and policy.own_privacy_delta == privacy.privacy_delta:
            budget = min(own, budget or own)
        return [
            Spent.model_validate(
                charged.spent(name, self._account.run, privacy.privacy_delta, budget) | {"name": name}
            )
            for name in self._names
        ]


def noised(run_config: RunConfig) -> list[str]:
    """The ledgers for which a silo adds noise in this run."""
    own_noise = run_config.clipping and run_config.clipping.noise
    return [SAMPLES] * bool(run_config.privacy.sample_noise) + [UPDATES] * bool(own_noise)
