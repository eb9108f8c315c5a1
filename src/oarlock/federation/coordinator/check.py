"""`oarlock fed check`: compare the silos' data, and have each make one dry step, before any training."""

import shutil
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

from oarlock.config.federation import FOR_CHECK, FederationSettings
from oarlock.errors import TrainingFailed
from oarlock.federation import naming
from oarlock.federation.audit import Audit
from oarlock.federation.check_messages import DryStep, Survey
from oarlock.federation.coordinator import listening, run_settings, run_start
from oarlock.federation.coordinator.admission import Admission
from oarlock.federation.coordinator.auth import Authenticator
from oarlock.federation.coordinator.check_results import CheckResults, DryStepResult
from oarlock.federation.coordinator.check_service import CheckService
from oarlock.federation.pki.roster import Roster, StrPath
from oarlock.federation.statistics.messages import DataStatistics
from oarlock.launch import api
from oarlock.strict_json import with_nulls
from oarlock.training import run_folder


def _ask(
    service: CheckService[Any],
    roster: Roster,
    settings: FederationSettings,
    silos: Callable[[], Collection[str]],
    what: str,
) -> None:
    with listening.accepting_silos(Authenticator(service, roster, api.say), settings.listen) as address:
        print(f"Asking {', '.join(silos())} for {what}, at {address}", flush=True)
        service.wait_for(silos, settings.round_timeout, api.say)


def survey(roster: Roster, task: str, settings: FederationSettings) -> CheckResults:
    """Gather the silos' statistics, save them, and show them side by side."""
    service = CheckService("statistics", Survey, Audit(roster.folder), seed=settings.seed)
    _ask(service, roster, settings, roster.expected, "their statistics")
    failed = {silo: DryStepResult(failure=reason) for silo, reason in sorted(service.failures.items())}
    if not service.answers:
        reasons = "; ".join(f"{silo}: {each.failure}" for silo, each in failed.items())
        raise TrainingFailed(f"no silo has described its data ({reasons})")
    results = CheckResults(task=task, surveys=service.answers, dry_steps=failed)
    results.write(roster.folder)
    show_statistics(results)
    return results


def show_statistics(results: CheckResults) -> None:
    view = results.view()
    widths = [max(map(len, column)) for column in zip(*view["table"], strict=True)]
    rows = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in view["table"]]
    failures = [
        {"silo": silo, "text": each.failure, "is_fault": True}
        for silo, each in results.dry_steps.items()
        if each.failure
    ]
    findings = [
        f"{'FAULT' if each['is_fault'] else 'note '}  {each['silo'] or 'all silos'}: {each['text']}"
        for each in (*view["findings"], *failures)
    ]
    if rows or findings:
        print("\n".join(["", *rows, "", *(findings or ["No silo stands out."]), ""]), flush=True)


def _dry_step_result(silo: str, step: DryStep, admission: Admission) -> DryStepResult:
    remarks = [
        f"its task differs from the coordinator's in {each}" for each in admission.differences(step.join)
    ]
    remarks += (
        [f"it would refuse a run with these settings: {step.objection.reason}"] if step.objection else []
    )
    failure = admission.admit(silo, step.join) or step.failure
    return DryStepResult(seconds=step.seconds, loss=with_nulls(step.loss), failure=failure, remarks=remarks)


def check(folder: StrPath, task: naming.Named | None = None, /, **settings: Any) -> dict[str, Any]:
    """Wait for each silo's `fed join`, and return the `table` of statistics, the `findings` and the `dry_steps`."""
    roster = Roster(folder)
    flags, own = naming.split_off_aggregator(settings)
    source, explicit = naming.resolve(task, flags, FOR_CHECK, "check")
    with ExitStack() as cleanup:
        cleanup.enter_context(run_folder.lock(roster.folder, api.say, "stop that one first"))
        shutil.rmtree(scratch := roster.folder / ".check", ignore_errors=True)
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        choice, surveyed = run_settings.choose(scratch, source, explicit, own), list[CheckResults]()
        listening.check_can_listen(roster, choice.settings.listen)

        def statistics(_is_needed: bool) -> DataStatistics | None:
            surveyed.append(survey(roster, source.task_class().__name__, choice.settings))
            return surveyed[0].pooled()

        run = cleanup.enter_context(
            run_start.started(scratch, source, choice, roster.expected, statistics, False)
        )
        (results,), plan = surveyed, {"run_config": run.config, "model": run.closed.model}
        service = CheckService("dry_step", DryStep, Audit(roster.folder), run.store, **plan)
        _ask(service, roster, choice.settings, lambda: sorted(results.surveys), "one dry step")
        admission = Admission(
            scratch, run.config, run.description.lora_alpha, choice.settings.require_same_task
        )
        results.dry_steps |= {
            silo: DryStepResult(failure=reason) for silo, reason in service.failures.items()
        }
        results.dry_steps |= {
            silo: _dry_step_result(silo, step, admission) for silo, step in sorted(service.answers.items())
        }
        results.write(roster.folder)
    view = results.view()
    flagged = {each["silo"] for each in view["findings"] if each["is_fault"]}
    for silo, result in sorted(results.dry_steps.items()):
        print(f"{silo}: {_outcome(result, bool(flagged & {silo, None}))}", *result.remarks, sep="\n  ")
    return view


def _outcome(result: DryStepResult, is_flagged: bool) -> str:
    if result.failure:
        return f"FAILED: {result.failure}"
    step = f"{result.seconds:.2f} s" + ("" if result.loss is None else f", loss {result.loss:.4g}")
    return f"can train ({step}), but see the FAULT above" if is_flagged else f"ready ({step})"
