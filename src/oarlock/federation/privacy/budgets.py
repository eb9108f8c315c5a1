"""Privacy accounting over rounds, and the policy by which a silo refuses a run that protects it too little.

A cost is written to disk before the update or model that it pays for leaves its owner.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from pydantic import BaseModel

from oarlock import privacy_ledger
from oarlock.config.federation import SiloPolicySettings
from oarlock.config.training import PrivacySettings
from oarlock.errors import BadInput
from oarlock.federation import stored
from oarlock.federation.protocol import RunConfig
from oarlock.privacy_ledger import Entries, Ledger, Mechanism

SAMPLES: Final = "sample_epsilon"
UPDATES: Final = "update_epsilon"


class _LedgerFile(BaseModel):
    ledgers: dict[str, Entries] = {}


class Ledgers:
    """The privacy ledgers in a folder's privacy.json, by name."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "privacy.json"

    def read(self) -> dict[str, Ledger]:
        found = (
            stored.read(self._path, _LedgerFile, "a record of privacy spent")
            if self._path.exists()
            else _LedgerFile()
        )
        return {name: Ledger(entries) for name, entries in found.ledgers.items()}

    def after(self, costs: Mapping[str, tuple[Mechanism, int]]) -> dict[str, Ledger]:
        """What the ledgers would be after these costs. Nothing is written."""
        ledgers = self.read()
        return ledgers | {name: ledgers.get(name, Ledger()).plus(*cost) for name, cost in costs.items()}

    def charge(self, costs: Mapping[str, tuple[Mechanism, int]]) -> dict[str, Ledger]:
        """Add these costs, and save the ledgers."""
        ledgers = self.after(costs)
        stored.write(self._path, _LedgerFile(ledgers={name: each.entries for name, each in ledgers.items()}))
        return ledgers


@dataclass(frozen=True)
class CentralBudget:
    """Accounts for the noise that the coordinator adds.

    A silo is charged for the rounds in which its update counted.
    """

    ledgers: Ledgers
    noise: float
    settings: PrivacySettings

    def _costs(self, silos: Collection[str]) -> dict[str, tuple[Mechanism, int]]:
        return dict.fromkeys(silos, (Mechanism(self.noise), 1))

    def _highest(self, ledgers: Mapping[str, Ledger]) -> float:
        return max((each.epsilon(self.settings.privacy_delta) for each in ledgers.values()), default=0.0)

    def shortfall(self, silos: Collection[str]) -> str | None:
        """Why another round would exceed the budget, or None."""
        budget, due = self.settings.privacy_budget, self._highest(self.ledgers.after(self._costs(silos)))
        return _over(UPDATES, due, "--privacy-budget", budget)

    def charge(self, silos: Collection[str]) -> float:
        """Charge these silos for a round, and return the highest epsilon of any silo."""
        return self._highest(self.ledgers.charge(self._costs(silos)))


def _over(name: str, due: float, limit: str, budget: float | None) -> str | None:
    return (
        f"another round would take {name} to {due:.3g}, over {limit} {budget:g}"
        if budget and due > budget
        else None
    )


def check_policy(run_config: RunConfig, policy: SiloPolicySettings) -> None:
    """Refuse a run that does not meet this silo's policy."""
    sample_noise, own_noise = (
        run_config.privacy.sample_noise,
        run_config.clipping.noise if run_config.clipping else None,
    )
    for unmet, fault in [
        (
            policy.require_secure_aggregation and not run_config.secure_range,
            "does not use --secure-aggregation",
        ),
        (
            (policy.least_sample_noise or 0) > (sample_noise or 0),
            f"has --sample-noise {sample_noise or 0:g}, below --least-sample-noise {policy.least_sample_noise}",
        ),
        (
            (policy.least_update_noise or 0) > (own_noise or 0),
            f"has --update-noise {own_noise or 0:g} with --noise-at silos, "
            f"below --least-update-noise {policy.least_update_noise}",
        ),
        (
            policy.own_privacy_budget and not (sample_noise or own_noise),
            "asks for no noise at this silo, so no --own-privacy-budget can be kept",
        ),
        (
            not policy.share_metrics and run_config.weighting == "counted",
            "weighs silos by what their loss counted, which --no-share-metrics keeps back",
        ),
    ]:
        if unmet:
            raise BadInput(
                f"this silo sends nothing, as the coordinator {fault}; ask its owner to change that"
            )
    if "own_privacy_delta" in policy.model_fields_set and not policy.own_privacy_budget:
        raise BadInput("--own-privacy-delta needs --own-privacy-budget; add that, or leave it out")
    if sample_noise or own_noise:
        privacy_ledger.check_installed()


class SiloBudget:
    """Accounts for the noise that a silo adds itself, over all the runs in its folder."""

    def __init__(
        self,
        folder: Path,
        run_config: RunConfig,
        policy: SiloPolicySettings,
        sampling: tuple[float, int] | None,
    ) -> None:
        """`sampling` is DP-SGD's sampling rate, and its steps in a round."""
        self._ledgers, self._privacy, self._policy = Ledgers(folder), run_config.privacy, policy
        self._costs: dict[str, tuple[Mechanism, int]] = {}
        if noise := self._privacy.sample_noise:
            assert sampling
            self._costs[SAMPLES] = Mechanism(noise, sampling[0]), sampling[1]
        if run_config.clipping and run_config.clipping.noise:
            self._costs[UPDATES] = Mechanism(run_config.clipping.noise), 1

    def shortfall(self) -> str | None:
        """Why another round would exceed the coordinator's budget or the silo's own, or None."""
        privacy, policy, ledgers = self._privacy, self._policy, self._ledgers.after(self._costs)
        complaints = (
            _over(name, ledgers[name].epsilon(delta), limit, budget)
            for name in self._costs
            for limit, budget, delta in [
                ("--privacy-budget", privacy.privacy_budget, privacy.privacy_delta),
                ("--own-privacy-budget", policy.own_privacy_budget, policy.own_privacy_delta),
            ]
        )
        return next(filter(None, complaints), None)

    def charge(self) -> dict[str, float]:
        """Charge one round, and return the epsilons so far."""
        ledgers = self._ledgers.charge(self._costs) if self._costs else {}
        return {name: ledgers[name].epsilon(self._privacy.privacy_delta) for name in self._costs}
