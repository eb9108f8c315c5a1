"""A silo's standing policy: what it requires of every run, and the privacy that it first joined under.

policy.json remembers both, so that neither a restart of the silo nor one of the coordinator can weaken them unseen.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from oarlock import privacy_ledger
from oarlock.config import resolve
from oarlock.config.federation import (
    OF_POLICY,
    OF_THE_RUN,
    Disclosure,
    FederationSettings,
    SiloPolicySettings,
)
from oarlock.config.resuming import spelled
from oarlock.config.training import Values
from oarlock.errors import BadInput, listing
from oarlock.federation import stored
from oarlock.federation.plan import RunConfig
from oarlock.federation.privacy import budgets
from oarlock.federation.protocol import Refusal, UpdateHeader
from oarlock.federation.strategies import built_in

_FILE = "policy.json"
_ACCEPTABLE = {
    *("require_secure_aggregation", "least_sample_noise", "least_update_noise", "own_privacy_budget"),
    *("most_rounds", "pin", "require_same_task"),
}
"""What `--accept-plan` sets aside, if it is only remembered and a plan fails it."""


def terms_of(plan: RunConfig) -> dict[str, Any]:
    """The run's settings. For those that a silo carries out, it is what it would do, whatever the coordinator says."""
    terms = {**(plan.study.settings if plan.study else {}), **plan.defaults, **plan.given}
    terms |= plan.model_dump(include={"rounds", "local_epochs", "local_steps", "weighting", "keep_optimizer"})
    terms["local_epochs"] = None if plan.local_steps else plan.local_epochs or 1
    terms["secure_aggregation"], terms["sample_noise"] = bool(plan.secure_range), plan.privacy.sample_noise
    terms["compress_updates"] = plan.packed_updates.kind if plan.packed_updates else "none"
    if plan.silo_side != "plain" or "algorithm" in terms:
        terms["algorithm"] = (
            plan.silo_side if plan.silo_side != "plain" else str(terms["algorithm"]).removeprefix("own:")
        )
    if plan.clipping and plan.clipping.noise:
        terms |= {"update_clip": plan.clipping.norm, "update_noise": plan.clipping.noise, "noise_at": "silos"}
    elif terms.get("noise_at") == "silos" or not isinstance(terms.get("update_noise"), int | float):
        terms.pop("update_noise", None)
    return terms


def _in_force(name: str, terms: dict[str, Any], plan: RunConfig) -> Any:
    """A setting's value, also where the coordinator has left it to a default."""
    # What the silo carries out is read from the fields that it acts on, not from what the coordinator declares.
    carried_out: dict[str, Any] = {
        "compress_models": plan.packed_models.kind if plan.packed_models else "none"
    }
    if plan.local_rule == "fedprox":
        carried_out["prox_mu"] = plan.prox_mu
    if plan.secure_range:
        carried_out["secure_range"] = plan.secure_range
    if plan.clipping:
        carried_out["update_clip"] = plan.clipping.norm
    if compression := plan.packed_updates or plan.packed_models:
        carried_out["topk_share"] = compression.share
    if name in carried_out:
        return carried_out[name]
    defaults = built_in.defaults_of(terms.get("algorithm", "fedavg"))
    return terms.get(name, defaults.get(name, FederationSettings.model_fields[name].default))


def pinned(text: str | None) -> Values:
    """Parse `--pin`. A comma begins the next pair only before a name and "=", since values may have commas."""
    if not text or text == "none":
        return {}
    pairs = [pair.partition("=") for pair in re.split(r",(?=\s*[\w-]+\s*=)", text)]
    if not all(value.strip() for _, _, value in pairs):
        raise BadInput(
            f"--pin takes NAME=VALUE with commas between, such as algorithm=fedavg,lr=0.1, not {text!r}"
        )
    raw = {name.strip().lstrip("-").replace("-", "_"): value.strip() for name, _, value in pairs}
    values = resolve.checked(raw, "--pin", FederationSettings)
    if others := values.keys() - OF_THE_RUN:
        raise BadInput(f"--pin names {min(others)}, which the coordinator does not decide; leave it out")
    return resolve.as_json(values, FederationSettings)


class Protection(BaseModel):
    """How well a plan protects a silo's updates."""

    secure_aggregation: bool
    sample_noise: float
    update_noise: float
    noise_at_silo: bool
    privacy_budget: float | None
    privacy_delta: float
    local: list[str] = []
    """Another run may share these, since it trains its own."""

    @classmethod
    def of(cls, plan: RunConfig) -> "Protection":
        terms = terms_of(plan)
        return cls(
            secure_aggregation=terms["secure_aggregation"],
            sample_noise=terms["sample_noise"] or 0,
            update_noise=terms.get("update_noise", 0),
            noise_at_silo=bool(plan.clipping and plan.clipping.noise),
            privacy_budget=plan.privacy.privacy_budget,
            privacy_delta=plan.privacy.privacy_delta,
            local=list(plan.outline.of("local")),
        )

    def weakenings(self, old: "Protection") -> Iterator[tuple[str, str]]:
        """Each setting by which it protects less than `old`, with what it has instead."""
        if old.secure_aggregation and not self.secure_aggregation:
            yield "secure_aggregation", "has no --secure-aggregation"
        for name in ("sample_noise", "update_noise"):
            if (now := getattr(self, name)) < (before := getattr(old, name)):
                yield name, f"has {resolve.flag(name)} {now:g}, down from {before:g}"
        if old.noise_at_silo and not self.noise_at_silo:
            yield "noise_at", "has no --noise-at silos"
        if old.privacy_budget and not 0 < (self.privacy_budget or 0) <= old.privacy_budget:
            yield (
                "privacy_budget",
                f"has --privacy-budget {self.privacy_budget or 'none'}, up from {old.privacy_budget:g}",
            )
        elif old.privacy_budget and self.privacy_delta > old.privacy_delta:
            yield (
                "privacy_delta",
                f"has --privacy-delta {self.privacy_delta:g}, up from {old.privacy_delta:g}",
            )


def _keys_of(plan: RunConfig) -> tuple[str, str]:
    """A run's id and name. One that is begun again before its first round closes keeps only the name."""
    return plan.run, f"named {plan.study.name or '' if plan.study else ''}"


class _Remembered(BaseModel):
    settings: dict[str, Any] = {}
    first: Protection | None = None
    runs: dict[str, Protection] = {}
    """What each run had when the silo first joined it."""


class Policy:
    """Checks plans against a silo's policy, and saves that in policy.json."""

    def __init__(self, home: Path, explicit: Values, remembers: bool = True) -> None:
        """`explicit` settings replace remembered ones. The caller holds the lock of `home`, the silo's folder."""
        self._home, self._path = home, home / _FILE if remembers else None
        self._explicit = resolve.only(explicit, OF_POLICY)
        if account := self._explicit.get("privacy_account"):
            self._explicit["privacy_account"] = account.absolute()
        self._accepts: bool | dict[str, Any] = explicit.get("accept_plan", False)
        """The terms that the user has accepted, once the first plan has shown them."""
        self.has_strategy = bool(explicit.get("algorithm"))
        """Whether the user has given code for a strategy's silo side."""
        self._remembered = _Remembered()
        if self._path and self._path.exists():
            self._remembered = stored.read(self._path, _Remembered, "a silo's policy")
        earlier = resolve.checked(self._remembered.settings, str(self._path), FederationSettings)
        self.kept = resolve.only(earlier, OF_POLICY - self._explicit.keys())
        """The settings that come from earlier starts."""
        self.settings = SiloPolicySettings(**self.kept | self._explicit)
        if "own_privacy_delta" in self._explicit and not self.settings.own_privacy_budget:
            raise BadInput("--own-privacy-delta needs --own-privacy-budget; add that, or leave it out")
        self.account = self.settings.privacy_account or home / budgets.ACCOUNT
        if self._path:
            self._check_account(earlier.get("privacy_account"))
            self._carry_over_spending(is_new=not self._path.exists())
            self._save()

    def _check_account(self, earlier: Path | None) -> None:
        """Refuse a missing or different privacy account, which would begin at an epsilon of 0."""
        if earlier and earlier.resolve() != self.account.resolve() and earlier.exists():
            raise BadInput(
                f"this silo's privacy account is {earlier}; keep that, or move it to {self.account} first"
            )
        if earlier and not self.account.exists():
            raise BadInput(
                f"this silo's privacy account, {earlier}, is missing; "
                "restore it, or say with --privacy-account where it is"
            )
        if self.settings.privacy_account:
            budgets.Account(self.account, "").create()

    def _carry_over_spending(self, is_new: bool) -> None:
        account = budgets.Account(self.account, "earlier")
        account.take_over(self._home / budgets.ACCOUNT)
        if not is_new:
            return
        # Older releases did not record rounds without noise.
        for path in self._home.glob("run-*/rounds/*/offer.json"):
            if (
                not (work := stored.read(path, UpdateHeader, "an update's header").work).epsilons
                and not work.failure
            ):
                account.charge({budgets.SAMPLES: None, budgets.UPDATES: None})

    def _save(self) -> None:
        self._remembered.settings = resolve.as_json(self.kept | self._explicit, FederationSettings)
        if self._path:
            stored.write(self._path, self._remembered)

    @property
    def disclosure(self) -> Disclosure:
        """Which statistics may be sent. No noise covers them, so a strict policy defaults to names only."""
        own = self.settings
        is_strict = (
            own.least_sample_noise
            or own.least_update_noise
            or own.own_privacy_budget
            or not own.share_metrics
        )
        return own.share_statistics or ("names" if is_strict else "all")

    def least_in_a_bin(self, plan: RunConfig) -> int | None:
        """The fewest samples in a bin of a histogram of scores. None if no histogram is to be sent.

        A bin of one is a sample's label and score, which would undo much of what secure aggregation and noise are for.
        """
        if self.disclosure != "all":
            return None
        is_protected = plan.secure_range or plan.privacy.sample_noise or "update_noise" in terms_of(plan)
        return (
            self.settings.least_count
            if is_protected or "least_count" in self.settings.model_fields_set
            else 1
        )

    def _faults(self, plan: RunConfig, differences: list[str]) -> Iterator[tuple[str, str, str]]:
        """Yield each violation: the policy's setting, the coordinator's, and what the coordinator does."""
        own, terms = self.settings, terms_of(plan)
        if own.require_same_task and differences:
            yield "require_same_task", "task", f"has a task that differs in {', '.join(differences)}"
        if plan.rounds > (own.most_rounds or plan.rounds):
            yield (
                "most_rounds",
                "rounds",
                f"has --rounds {plan.rounds}, above --most-rounds {own.most_rounds}",
            )
        for name, value in pinned(own.pin).items():
            if not (plan.study or name in terms):
                yield "pin", name, f"is too old to tell its {resolve.flag(name)}, which --pin names"
            elif (found := _in_force(name, terms, plan)) != value:
                yield "pin", name, f"has {spelled(name, found)}, where --pin has {value}"
        if not own.evaluate_only:
            yield from self._faults_of_privacy(plan, Protection.of(plan))

    def _faults_of_privacy(self, plan: RunConfig, now: Protection) -> Iterator[tuple[str, str, str]]:
        own, own_noise = self.settings, now.update_noise * now.noise_at_silo
        if own.require_secure_aggregation and not now.secure_aggregation:
            yield "require_secure_aggregation", "secure_aggregation", "does not use --secure-aggregation"
        if (own.least_sample_noise or 0) > now.sample_noise:
            fault = f"has --sample-noise {now.sample_noise:g}, below --least-sample-noise {own.least_sample_noise}"
            yield "least_sample_noise", "sample_noise", fault
        if (own.least_update_noise or 0) > own_noise:
            fault = f"has --update-noise {own_noise:g} with --noise-at silos, below --least-update-noise"
            yield "least_update_noise", "update_noise", f"{fault} {own.least_update_noise}"
        if own.own_privacy_budget and not budgets.noised(plan):
            fault = "asks for no noise at this silo, so no --own-privacy-budget can be kept"
            yield "own_privacy_budget", "sample_noise", fault
        elif own.own_privacy_budget and budgets.Account(self.account, plan.run).is_unbounded(
            budgets.noised(plan)
        ):
            fault = "asks for data that has been in a run without noise, so its epsilon is unbounded"
            yield (
                "own_privacy_budget",
                "own_privacy_budget",
                f"{fault}, and no --own-privacy-budget can be kept",
            )
        if not own.share_metrics and plan.weighting == "counted":
            fault = "weighs silos by what their loss counted, which --no-share-metrics keeps back"
            yield "share_metrics", "weighting", fault
        of_the_run = [self._remembered.runs[key] for key in _keys_of(plan) if key in self._remembered.runs]
        for old in of_the_run:
            if shared := sorted({*old.local} - {*now.local}):
                yield "", "keep_local", f"would have {listing(shared)} sent, which this run has kept local"
        for old in filter(None, (*of_the_run, self._remembered.first)):
            for setting, fault in now.weakenings(old):
                yield "", setting, f"{fault}, which is weaker than what this silo joined under"

    def _can_be_accepted(self, own_setting: str) -> bool:
        return not own_setting or (own_setting in _ACCEPTABLE and own_setting in self.kept)

    def see(self, plan: RunConfig) -> None:
        """Bind `--accept-plan` to the first plan that is seen, so that a running silo never follows a later change."""
        if self._accepts is True:
            self._accepts = terms_of(plan)

    def objection(self, plan: RunConfig, differences: list[str]) -> tuple[Refusal, str] | None:
        """Why the silo cannot follow a plan, and advice for its user. `differences` are those of the two tasks."""
        is_accepted = self._accepts in (True, terms_of(plan))
        faults = [
            each
            for each in self._faults(plan, differences)
            if not (is_accepted and self._can_be_accepted(each[0]))
        ]
        if not faults:
            return None
        own_setting, setting, fault = min(faults, key=lambda each: self._can_be_accepted(each[0]))
        advice = "ask its owner to change that" + ", or join with --accept-plan" * self._can_be_accepted(
            own_setting
        )
        return Refusal(setting=setting, reason=f"the coordinator {fault}"), advice

    def note_joined(self, plan: RunConfig, differences: list[str]) -> list[str]:
        """Remember the plan's privacy. Returns the remembered settings that `--accept-plan` has ended."""
        remembered, now = self._remembered, Protection.of(plan)
        failed = {own_setting for own_setting, _, _ in self._faults(plan, differences)}
        self.kept = resolve.only(self.kept, self.kept.keys() - failed)
        self.settings = SiloPolicySettings(**self.kept | self._explicit)
        if not self.settings.evaluate_only:
            # Accepting one run's change does not lower what the silo first joined under, unless it must.
            if remembered.first is None or any(now.weakenings(remembered.first)):
                remembered.first = now
            joined = dict.fromkeys(_keys_of(plan), now)
            remembered.runs = remembered.runs | joined if "" in failed else joined | remembered.runs
        self._save()
        if budgets.noised(plan):
            privacy_ledger.check_installed()
        return sorted(failed - {""})
