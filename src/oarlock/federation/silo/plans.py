"""Read the coordinator's plan for a silo's user, and answer it with a request to join."""

from oarlock.config.resuming import spelled
from oarlock.errors import listing
from oarlock.federation import contract
from oarlock.federation.plan import RunConfig
from oarlock.federation.protocol import JoinRequest, Refusal, printable
from oarlock.federation.silo.learner import Prepared
from oarlock.federation.silo.policy import Policy, Protection, terms_of

_IN_THE_HEADLINE = {"algorithm", "rounds", "local_epochs", "local_steps"}
_UNREMARKABLE = (None, False, "none", "size")


def name_of(plan: RunConfig) -> str | None:
    return plan.study.name if plan.study else None


def key_of(plan: RunConfig) -> str:
    """An id of the plan, which changes when the coordinator is started again."""
    return plan.study.start if plan.study else plan.digest


def summary(plan: RunConfig, policy: Policy) -> str:
    """What the silo is asked to do, and what protects it."""
    terms, protection, name = terms_of(plan), Protection.of(plan), name_of(plan)
    algorithm = terms.get("algorithm", "fedavg" if plan.study else "an algorithm that it does not name")
    settings = [
        spelled(key, value)
        for key, value in sorted(terms.items())
        if key not in _IN_THE_HEADLINE and (key in plan.given or value not in _UNREMARKABLE)
    ]
    measures = {
        "under secure aggregation, so the coordinator sees only their sum": protection.secure_aggregation,
        f"trained with DP-SGD, noise {protection.sample_noise:g}": protection.sample_noise,
        f"noised here, {protection.update_noise:g} times their clip": protection.noise_at_silo,
    }
    lines = [
        f"the plan{f' of the run {name}' * bool(name)}: {algorithm}, {plan.length}",
        f"  settings: {' '.join(settings) or 'the defaults'}",
        f"  updates:  {'; '.join(words for words, is_on in measures.items() if is_on) or 'sent as they are'}",
    ]
    least = policy.least_in_a_bin(plan)
    histograms = (
        "" if least is None else f"; for a pooled AUC, scores by label in bins of {least} or more samples"
    )
    lines.append(
        f"  metrics:  {'counts, losses and metrics' + histograms if policy.settings.share_metrics else 'only its size'}"
    )
    lines += [f"  kept here: {listing(local, 8)}"] if (local := plan.outline.of("local")) else []
    return "\n".join(map(printable, lines))


def unfit(plan: RunConfig, policy: Policy) -> tuple[Refusal, str] | None:
    """Why the silo cannot play its part in this run."""
    if plan.strategy and not (policy.has_strategy or policy.settings.evaluate_only):
        reason = f"the coordinator's algorithm, {plan.strategy.name}, has silo-side methods, and code is never sent"
        return Refusal(
            setting="algorithm", reason=reason
        ), f"get its file, and add --algorithm FILE.py:{plan.strategy.name}"
    if policy.settings.evaluate_only and plan.first_local:
        reason = (
            "the coordinator has --keep-local, and a silo that only evaluates has no trained local tensors"
        )
        return Refusal(
            setting="keep_local", reason=reason
        ), "join with --no-evaluate-only, or wait for another run"
    if policy.settings.evaluate_only and not plan.study:
        reason = "the coordinator's Oarlock is too old for --evaluate-only"
        return Refusal(setting="evaluate_only", reason=reason), "ask its owner to upgrade"
    return None


def join_request(prepared: Prepared, policy: Policy) -> JoinRequest:
    withheld = {} if policy.settings.share_hardware else {"system": "", "layout": ""}
    return prepared.join.model_copy(update={**withheld, "evaluate_only": policy.settings.evaluate_only})


def task_differences(plan: RunConfig, request: JoinRequest, policy: Policy) -> list[str]:
    """How the coordinator's task differs. An older one cannot say, which counts only if a match is required."""
    assert request.task
    is_known = plan.study or policy.settings.require_same_task
    return contract.differences(request.task, plan.study.task if plan.study else None) if is_known else []
