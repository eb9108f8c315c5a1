"""A silo's main loop: hold the coordinator's plan against the policy, join, and ask for instructions until the end.

It works with any transport and any learner. run.py carries the instructions out.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from oarlock.config import resolve
from oarlock.errors import BadInput, Interrupted, TrainingFailed
from oarlock.federation import contract
from oarlock.federation.check_messages import CheckPlan
from oarlock.federation.plan import RunConfig
from oarlock.federation.protocol import (
    EXTENDED_PROTOCOL,
    PROTOCOL,
    STUDY_PROTOCOL,
    Instruction,
    Leave,
    Phase,
    Refusal,
    Refused,
    Unreachable,
    parsed,
)
from oarlock.federation.silo import checking, plans
from oarlock.federation.silo.learner import Learner
from oarlock.federation.silo.policy import Policy, terms_of
from oarlock.federation.silo.run import SiloRun
from oarlock.federation.transport.client import ClientTransport

_FINISHED = "finished"
_LONGEST_PAUSE, _QUIET_SECONDS, IDLE_SECONDS = 2.0, 3.0, 1.0


class Silo:
    """One silo's state across runs, and its loop."""

    def __init__(
        self,
        transport: ClientTransport,
        learner: Learner,
        home: Path,
        policy: Policy,
        say: Callable[[str], None],
        audit: Callable[..., None],
        finish: Callable[[SiloRun, Instruction], Path | None] | None = None,
        stays: bool = False,
    ) -> None:
        """`finish` replaces what it does at a run's end. With `stays`, it then waits for the next run."""
        self._transport, self._learner, self._home, self._policy = transport, learner, home, policy
        self._say, self._audit, self._finish, self._stays = say, audit, finish or _keep_and_compare, stays
        self._run: SiloRun | None = None
        """The run that it is in, also while it has to join again."""
        self._has_rounds = False
        self._task: str | None = None
        """The class of the coordinator's task, in the last run that it joined."""
        self._settled: str | None = None
        """The plan that it has finished or refused."""
        self._shown: dict[str, Any] | None = None
        self._is_known_to_be_out = self.has_joined = False
        self.model: Path | None = None
        """The final model of the last run that it has finished."""

    @property
    def phase(self) -> Phase:
        return self._run.phase if self._run else "waiting"

    def run(
        self, timeout: float, ended: threading.Event, is_wanted: Callable[[], bool] = lambda: True
    ) -> None:
        """Work until the run is over, retrying with backoff. It gives up after `timeout` seconds without an answer."""
        failures, since, told = 0, 0.0, False
        while not ended.is_set():
            moved, had_joined = self._transport.chunks_moved, self.has_joined
            try:
                if not is_wanted() or (self._next() and not self._stays):
                    return
                trouble = None
            except Unreachable as error:
                trouble = str(error)
            except Refused as refusal:
                trouble = self._handle_refusal(refusal)
            if trouble is None or self._transport.chunks_moved > moved:
                if told and had_joined:
                    self._say(f"in touch with {self._transport.address} again")
                failures, told = 0, False
                continue
            since, failures = since if failures else time.monotonic(), failures + 1
            waited = time.monotonic() - since
            if waited > timeout and not self._stays:
                raise TrainingFailed(
                    f"no answer from {self._transport.address} for {waited:.0f} s ({trouble}); nothing is lost: "
                    "run this again once the coordinator is up, or raise --timeout"
                )
            if waited > _QUIET_SECONDS and not self._stays and (self._home / _FINISHED).exists():
                self._say(
                    f"this silo has finished, and {self._transport.address} is not serving more rounds; "
                    "--stay would wait for another run"
                )
                return
            if waited > _QUIET_SECONDS and not told and (self._run or not self._settled):
                told = True
                self._say(f"waiting for the coordinator at {self._transport.address} ({trouble})")
            ended.wait(min(_LONGEST_PAUSE, 0.02 * 1.5 ** min(failures, 20)))
        raise Interrupted("the silo was stopped")

    def _handle_refusal(self, refusal: Refused) -> str | None:
        """Raise if the refusal is final. Return its text if the request should be retried after a pause."""
        if refusal.reason in ("denied", "invalid"):
            self._audit("refused", by="coordinator", reason=str(refusal))
            self._is_known_to_be_out = True
            raise BadInput(f"the coordinator refuses this silo: {refusal}")
        if refusal.reason == "rejoin":
            self.has_joined = False
        elif refusal.reason != "again":
            self._say(str(refusal))
        return str(refusal) if refusal.reason == "again" else None

    def _next(self) -> bool:
        """Fetch one plan or instruction, and act on it. Return whether a run or a check is over."""
        self._transport.authenticate()
        if not (self._run and self.has_joined):
            return self._take_plan()
        run, self._run.phase = self._run, "waiting"
        instruction = parsed(Instruction, self._transport.ask("order", {"phase": run.phase}))
        self._has_rounds |= instruction.model > 0
        if instruction.do == "finish":
            self._end(run, instruction)
        elif instruction.do != "wait":
            run.follow(instruction)
        return instruction.do == "finish"

    def _end(self, run: SiloRun, instruction: Instruction) -> None:
        self.model = self._finish(run, instruction)
        # A named run is one of several, so a silo that is started again waits for the next.
        if self.model and not plans.name_of(run.config):
            (self._home / _FINISHED).touch()
        # Twice at most: the connection may have idled out, or the coordinator have heard and exited.
        for _ in range(2):
            with contextlib.suppress(Unreachable):
                self._transport.ask("leave", {})
                break
        self._settled, self._run, self.has_joined, self._has_rounds = (
            plans.key_of(run.config),
            None,
            False,
            False,
        )
        if self._stays:
            self._say("waiting for the next run")

    def _take_plan(self) -> bool:
        content = self._transport.ask("plan", {})
        if content.get("protocol") not in (PROTOCOL, EXTENDED_PROTOCOL, STUDY_PROTOCOL):
            raise Refused("invalid", "it speaks another protocol than this silo; use its version of Oarlock")
        plan = parsed(CheckPlan, content) if "check" in content else parsed(RunConfig, content)
        if (key := plan.check if isinstance(plan, CheckPlan) else plans.key_of(plan)) == self._settled:
            time.sleep(IDLE_SECONDS)
            return False
        (self._home / _FINISHED).unlink(missing_ok=True)
        if isinstance(plan, RunConfig):
            self._join(plan)
            return False
        self._audit("plan", check=plan.check, settings=plan.run_config and terms_of(plan.run_config))
        checking.answer(plan, self._transport, self._learner, self._policy, self._home, self._say)
        self._settled = key
        return plan.run_config is not None and self._run is None

    def _join(self, plan: RunConfig) -> None:
        """Check the plan against the policy, prepare the learner, and join."""
        self._show(plan)
        (policy := self._policy).see(plan)
        if self._refuses(
            plan, policy.objection(plan, []) or plans.unfit(plan, policy) or self._unasked(plan)
        ):
            return
        prepared = self._learner.prepare(plan, "evaluate" if policy.settings.evaluate_only else "train")
        request = plans.join_request(prepared, policy)
        differences = plans.task_differences(plan, request, policy)
        if self._refuses(plan, policy.objection(plan, differences)):
            return
        try:
            self._transport.ask("join", request.model_dump())
        except Refused as refusal:
            if not (self._stays and self.model and refusal.reason == "invalid"):
                raise
            self._audit("refused", by="coordinator", run=plan.run, reason=str(refusal))
            self._sit_out(plan, f"the coordinator refuses this silo: {refusal}")
            return
        if complaint := plan.outline.differences(request.outline):
            raise BadInput(f"this silo's model is not the federation's: {complaint}")
        ended = policy.note_joined(plan, differences)
        self._audit(
            "joined",
            run=plan.run,
            task=contract.hashes_of(request.task),
            differences=differences,
            accepted=ended,
        )
        self._has_rounds &= bool(self._run and self._run.config.run == plan.run)
        self._task = plan.study.task.name if plan.study else None
        self._run = SiloRun(self._transport, self._learner, plan, prepared, policy, self._home, self._say)
        self.has_joined = True
        self._say(f"joined {self._transport.address}")
        if differences:
            self._say(f"this silo's task differs from the coordinator's in {', '.join(differences)}")
        if ended:
            self._say(f"--accept-plan ends this silo's {', '.join(map(resolve.flag, ended))}")

    def _show(self, plan: RunConfig) -> None:
        shown = {"run": plan.run, "name": plans.name_of(plan), "settings": terms_of(plan)}
        if shown != self._shown:
            task = contract.hashes_of(plan.study.task if plan.study else None)
            self._audit("plan", **shown, digest=plan.digest, task=task)
            self._say(plans.summary(plan, self._policy))
            self._shown = shown

    def _unasked(self, plan: RunConfig) -> tuple[Refusal, str] | None:
        """An objection to a run that this process was not started for."""
        if self._stays:
            if plan.study and self._task not in (None, plan.study.task.name):
                reason = f"the coordinator has another task now, {plan.study.task.name}"
                return Refusal(setting="task", reason=reason), "join again, with that task, to take part"
        elif self._run and (earlier := self._run.config).run != plan.run:
            # Until its first round has closed, a run may be begun again under another id.
            is_replaced = not self._has_rounds and plans.name_of(earlier) == plans.name_of(plan)
            reason = "the coordinator has left the run that this silo was in, and serves another"
            return (
                None
                if is_replaced
                else (Refusal(setting="run", reason=reason), "join again, or with --stay, to take part")
            )
        return None

    def _sit_out(self, plan: RunConfig, why: str) -> None:
        self._settled, self._run = plans.key_of(plan), None
        self._say(f"{why}\nwaiting for a run that its policy allows")

    def _refuses(self, plan: RunConfig, objection: tuple[Refusal, str] | None) -> bool:
        """Tell the coordinator and the user of an objection. That ends a silo that does not stay."""
        if objection is None:
            return False
        refusal, advice = objection
        self._audit("refused", by="silo", run=plan.run, setting=refusal.setting, reason=refusal.reason)
        if plan.study:
            with contextlib.suppress(Unreachable):
                self._transport.ask("refuse", refusal.model_dump())
        message = f"this silo sends nothing, as {refusal.reason}; {advice}"
        if not self._stays:
            self._is_known_to_be_out = True
            raise BadInput(message)
        self._sit_out(plan, message)
        return True

    def tell_of(self, error: BaseException) -> None:
        """Tell the coordinator that the silo is gone. An error's own text may quote its data, and stays here."""
        has_failed = not isinstance(error, Interrupted)
        reason = "it failed, and its own output says why" if has_failed else "it was interrupted"
        with contextlib.suppress(Unreachable, Refused, BadInput, OSError):
            if self.has_joined:
                self._transport.ask("leave", Leave(reason=reason, has_failed=has_failed).model_dump())
            elif has_failed and not self._is_known_to_be_out:
                self._transport.authenticate()
                self._transport.ask("refuse", Refusal(reason=reason).model_dump())


def _keep_and_compare(run: SiloRun, instruction: Instruction) -> Path:
    model = run.keep_models(instruction)
    run.train_alone(instruction)
    return model
