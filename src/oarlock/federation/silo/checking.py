"""A silo's part in `fed check`: the statistics that its policy allows, and one step whose result is thrown away."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

from oarlock.checkpoint.files import writing
from oarlock.federation.check_messages import CheckPlan, DryStep, Survey
from oarlock.federation.plan import RunConfig
from oarlock.federation.protocol import FileManifest
from oarlock.federation.silo import plans
from oarlock.federation.silo.downloads import Downloads
from oarlock.federation.silo.learner import Learner, Role
from oarlock.federation.silo.policy import Policy
from oarlock.federation.statistics.disclosure import disclosed
from oarlock.federation.transport.client import ClientTransport

_SHARED = {
    "all": "the names of its columns, counts, means and standard deviations",
    "counts": "the names of its columns, and counts",
    "names": "only the names of its columns",
}


def _role(policy: Policy) -> Role:
    return "evaluate" if policy.settings.evaluate_only else "train"


def survey(learner: Learner, policy: Policy, seed: int) -> Survey:
    found = learner.survey(seed, _role(policy))
    told = found and disclosed(found, policy.disclosure, policy.settings.least_count)
    return Survey(statistics=told, evaluate_only=policy.settings.evaluate_only)


def answer(
    plan: CheckPlan,
    transport: ClientTransport,
    learner: Learner,
    policy: Policy,
    home: Path,
    say: Callable[[str], None],
) -> None:
    if not (plan.run_config and plan.model):
        transport.ask("statistics", (told := survey(learner, policy, plan.seed)).model_dump())
        if told.statistics:
            least = f", but no count under {policy.settings.least_count}" * (policy.disclosure != "names")
            say(f"sent the coordinator {_SHARED[policy.disclosure]}{least} (see --share-statistics)")
        return
    folder = home / ".check"
    try:
        with writing(folder):
            (folder / "step").mkdir(parents=True, exist_ok=True)
        downloads = Downloads(transport, learner, plan.run_config, folder, say)
        step = _dry_step(plan.run_config, plan.model, downloads, learner, policy, folder / "step")
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    transport.ask("dry_step", step.model_dump())
    say(f"a dry step failed: {step.failure}" if step.failure else "made a dry step, and sent no weights")


def _dry_step(
    plan: RunConfig, model: FileManifest, downloads: Downloads, learner: Learner, policy: Policy, folder: Path
) -> DryStep:
    step = DryStep(join=plans.join_request(learner.prepare(plan, _role(policy)), policy))
    objection = policy.objection(plan, plans.task_differences(plan, step.join, policy)) or plans.unfit(
        plan, policy
    )
    step.objection = objection[0] if objection else None
    # The coordinator names what is wrong with the model.
    if plan.outline.differences(step.join.outline):
        return step
    files, started = downloads.files(model), time.monotonic()
    if policy.settings.evaluate_only:
        metrics = learner.score(files)
    else:
        result = learner.train(files, 1, None, str(folder), is_dry=True)
        metrics, step.failure = result.figures, result.failure
    step.seconds = time.monotonic() - started
    if metrics and policy.settings.share_metrics and policy.disclosure == "all":
        step.loss = metrics.means.get("loss")
    return step
