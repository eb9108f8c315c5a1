"""The coordinator's main loop: wait until a round can close, finalize it, and open the next.

The transport's threads answer the silos meanwhile, through the `CoordinatorService`. The loop sees named tensors
only.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Protocol

from oarlock.config.federation import FederationSettings
from oarlock.errors import BadInput, Interrupted, TrainingFailed, listing
from oarlock.federation.coordinator import status
from oarlock.federation.coordinator.admission import Admission
from oarlock.federation.coordinator.aggregation import MODEL
from oarlock.federation.coordinator.baselines import Baselines
from oarlock.federation.coordinator.ending import Ending
from oarlock.federation.coordinator.finalize import RoundFinalizer, selection_seed
from oarlock.federation.coordinator.records import Records
from oarlock.federation.coordinator.service import CoordinatorService, Outcome
from oarlock.federation.coordinator.sessions import Absence, Members
from oarlock.federation.coordinator.store import ClosedRound, Store
from oarlock.federation.protocol import Metrics

_TICK_SECONDS, _STATUS_SECONDS, _WARNING_SECONDS = 0.25, 1.0, 1.0


class ServerModel(Protocol):
    """What the loop needs of the coordinator's own copy of the task."""

    @property
    def scores(self) -> bool: ...
    def score(self, model: Path) -> Metrics | None: ...
    def publish(self, model: Path, number: int, is_best: bool) -> None: ...


class Coordinator:
    """Runs the rounds after the service's closed one, and keeps status.json up to date."""

    def __init__(
        self,
        store: Store,
        service: CoordinatorService,
        finalizer: RoundFinalizer,
        ending: Ending,
        settings: FederationSettings,
        members: Members,
        admission: Admission,
        records: Records,
    ) -> None:
        self._store, self._service, self._finalizer, self._ending = store, service, finalizer, ending
        self._settings, self._members, self._admission, self._records = settings, members, admission, records
        self.failures: list[Exception] = []
        """Other threads add to it to end the run."""
        self._stop_wanted: Callable[[], bool] = lambda: False
        self._page: str | None = None
        self._dead: set[str] = set()
        self._hindrance: str | None = None
        self._is_published = False
        self._told: tuple[str | None, float] = None, -math.inf
        self._own: Future[Metrics | None] | None = None
        closed = service.round.closed
        service.kept = store.kept() | {closed.number: closed}
        self._open(closed)
        self._was_over = bool(ending.reason)
        self.was_finished = self._was_over and self._recall_finished(closed)

    def _recall_finished(self, closed: ClosedRound) -> bool:
        """Note the silos that an earlier start has left nothing to do. Returns whether that is all of them."""
        baselines, only_scoring = self._baselines(closed), self._admission.evaluate_only
        finished = {
            silo: entry
            for silo, entry in status.finished_silos(
                self._store.folder, closed.number, self._ending.best
            ).items()
            if not baselines or silo in baselines or silo in only_scoring
        }
        for silo, entry in finished.items():
            session = self._service.sessions[silo]
            session.absence, session.task_differences = Absence("finished"), entry.get("task_differences", [])
            session.system, session.layout = entry.get("system", ""), entry.get("layout", "")
        return finished.keys() >= set(self._attending())

    def _baselines(self, closed: ClosedRound) -> Baselines | None:
        is_due = self._settings.baselines and closed.number
        return Baselines(self._store.folder, closed.model.digest, closed.number) if is_due else None

    def _trainers(self) -> list[str]:
        only_scoring = set(self._admission.evaluate_only)
        return [silo for silo in self._members.expected() if silo not in only_scoring]

    def _attending(self) -> list[str]:
        """The silos that score each model, and get the last."""
        members = self._members
        if members.attending:
            return members.attending(self._service.round.closed.selected)
        # A run that was over is served again for a reason, such as a validation site that was invited since.
        return members.expected() + (members.invited() if self._was_over else [])

    def _open(self, closed: ClosedRound) -> None:
        self._ending.check(closed.number, self._service.kept)
        if not self._ending.reason and (shortfall := self._finalizer.shortfall(self._trainers)):
            self._ending.run_out(closed.number, shortfall)
        selected = [] if self._ending.reason else closed.selected
        self._service.open(closed, selected, is_held=self._ending.depends_on_next_scores)

    def run(self, model: ServerModel, stop_wanted: Callable[[], bool], page: str | None) -> None:
        """Run until the last model is with the silos."""
        self._stop_wanted, self._page, outcome = stop_wanted, page, "stopped"
        service, scoring, is_over = self._service, ThreadPoolExecutor(1), threading.Event()
        # In a thread, so that a long aggregation or export does not look like a coordinator that has died.
        (reporter := threading.Thread(target=self._report_status, args=[is_over], daemon=True)).start()
        try:
            while True:
                closed = service.round.closed
                if closed.line and closed.entry:
                    self._records.closed(closed.line, closed.entry)
                self._tidy(closed)
                if model.scores and closed.number and not self._records.line("coordinator", closed.number):
                    self._own = scoring.submit(model.score, self._model_of(closed))
                if not self._ending.reason:
                    self._wait(self._round_can_close)
                if self._ending.reason:
                    self._finish(closed, model)
                    outcome = "finished"
                    return
                closed = self._finalizer.finalize(service.round, self._trainers(), service.take_traffic)
                self._store.keep_spares(closed.number, closed.selected)
                service.kept = service.kept | {closed.number: closed}
                self._open(closed)
        finally:
            scoring.shutdown(wait=False)
            is_over.set()
            reporter.join()
            self._write_status(outcome)

    def _report_status(self, is_over: threading.Event) -> None:
        while not is_over.is_set():
            # The main loop reports a roster that cannot be read.
            with contextlib.suppress(OSError, BadInput):
                self._write_status("running")
            is_over.wait(_STATUS_SECONDS)

    def _model_of(self, closed: ClosedRound) -> Path:
        return self._store.round_folder(closed.number) / MODEL

    def _tidy(self, closed: ClosedRound) -> None:
        """Keep the last rounds, the best, and the initial weights, from which silos may yet train alone."""
        best = self._ending.best
        wanted = {0, *range(closed.number, closed.number - self._settings.keep_rounds, -1)}
        wanted |= {best.round} if best else set()
        self._service.kept = {number: each for number, each in self._service.kept.items() if number in wanted}
        self._store.tidy(closed.number, wanted)

    def _finish(self, closed: ClosedRound, model: ServerModel) -> None:
        """Publish the last model, wait for its scores, publish the best, and hand both to the silos."""
        service, self._hindrance = self._service, None
        service.open(closed, [], is_held=False)
        self._store.drop_spares()
        if self._own:
            wait([self._own])
        model.publish(self._model_of(closed), closed.number, is_best=False)
        self._wait(lambda alive: self.was_finished or self._all_have_scored(alive))
        with service.changed:
            self._record_scores()
        best = service.kept[self._ending.best.round] if self._ending.best else None
        if best:
            model.publish(self._model_of(best), best.number, is_best=True)
        baselines, first = self._baselines(closed), service.kept.get(0)
        if baselines and not first:
            self._records.warn(
                "an older Oarlock did not keep this run's initial weights, so it has no baselines"
            )
        if not self.was_finished:
            best_round = best and best.number
            self._records.audit("ended", round=closed.number, reason=self._ending.reason, best=best_round)
        self._is_published = True
        service.finish(Outcome(best, first, baselines))
        self._wait(lambda alive: self.was_finished or all(map(self._is_given_up, alive)))
        self._record_scores()
        if not self.was_finished:
            self._name_those_left_out(baselines if first else None)

    def _wait(self, is_over: Callable[[list[str]], bool]) -> None:
        """Block until `is_over` for the silos that are alive, and until the coordinator has scored the model itself."""
        service, opened = self._service, self._service.round
        while True:
            if self.failures:
                raise self.failures[0]
            if self._stop_wanted():
                raise Interrupted(
                    f"interrupted after round {opened.closed.number}; the same command resumes from there"
                )
            if self._own and self._own.done():
                if metrics := self._own.result():
                    self._records.scored(opened.closed.number, "coordinator", {"": metrics})
                    self._ending.note_scores(service.kept)
                self._own = None
            with service.changed:
                began = time.thread_time()
                alive = self._note_deaths(self._attending())
                if opened.scores.keys() >= set(alive):
                    self._record_scores()
                if is_over(alive) and not self._own:
                    return
                # Each silo wakes this loop, and each pass looks at all silos, so it gets a twentieth of a core.
                next_pass = time.monotonic() + min(0.05, 20 * (time.thread_time() - began))
                service.changed.wait(0.02 if self._own else _TICK_SECONDS)
            time.sleep(max(0, next_pass - time.monotonic()))

    def _note_deaths(self, members: list[str]) -> list[str]:
        """Report silos that have just stopped answering, and return those that are alive."""
        alive = [silo for silo in members if self._service.sessions.is_alive(silo)]
        dead = set(members).difference(alive)
        for silo in sorted(dead - self._dead):
            if (session := self._service.sessions[silo]).id and session.absence is None:
                self._records.warn(f"{silo} has stopped answering; it can join again at any time")
        self._dead = dead
        return alive

    def _round_can_close(self, alive: list[str]) -> bool:
        """Whether the open round can be finalized, which then takes no more; or whether the run ends without it."""
        opened, ending = self._service.round, self._ending
        ending.check_stop()
        if not ending.reason and opened.is_held and not self._own and self._all_have_scored(alive):
            self._record_scores()
            ending.check(opened.closed.number, self._service.kept)
            opened.is_held, opened.tracker.begun_again_at = bool(ending.reason), time.monotonic()
            self._service.announce()
        if not ending.reason and opened.is_training:
            self._follow_the_roster(alive)
        if ending.reason or opened.is_held:
            return bool(ending.reason)
        sessions = self._service.sessions
        absences = {silo: gone.state for silo in self._dead if (gone := sessions[silo].absence)}
        self._warn_if_stuck(opened.hindrance(alive, absences))
        # A silo that trains has scored by now, unless it was not selected.
        awaited = alive if self._members.are_simulated else [*{*alive} & {*self._admission.evaluate_only}]
        is_unscored = not self._all_have_scored(awaited)
        if (is_unscored and not opened.tracker.is_overdue(time.monotonic())) or not opened.can_close(alive):
            return False
        if self._own is None:
            opened.is_open = False
            self._record_scores()
        return True

    def _follow_the_roster(self, alive: list[str]) -> None:
        """Apply revocations, new roles and spent budgets to the open round's selection."""
        opened, settings, sessions = self._service.round, self._settings, self._service.sessions
        tracker, disowned = opened.tracker, opened.disowned()
        tracker.accepted -= disowned
        spent = {silo: why for silo, each in list(sessions.items()) if (why := each.out_of_budget)}
        # A simulation's members do not change, and may be thousands.
        if spent or not self._members.are_simulated:
            able = {silo for silo in self._trainers() if silo not in spent}
            spent = {silo: spent[silo] for silo in self._trainers() if silo in spent}
            if spent and (not settings.quorum or len(able) < settings.quorum):
                self._ending.run_out(opened.closed.number, f"at {min(spent)}, {spent[min(spent)]}")
                return
            if tracker.reselect(able, settings.silos_per_round, selection_seed(settings)) or disowned:
                self._service.announce()
        if (
            self._members.are_simulated
            and not tracker.missing
            and not tracker.can_close(time.monotonic(), alive)
        ):
            raise TrainingFailed(
                f"round {tracker.number} has {len(tracker.accepted)} of the {tracker.needed} updates that it needs, "
                "and the others were refused; lower --lr, or --quorum"
            )

    def _warn_if_stuck(self, hindrance: str | None) -> None:
        """Print why the round cannot close, at most once a second, since that changes often while silos join."""
        told, at = self._told
        if hindrance != told and (not hindrance or time.monotonic() - at > _WARNING_SECONDS):
            self._told = hindrance, time.monotonic() if hindrance else at
            if hindrance:
                self._records.warn(hindrance)
        self._hindrance = hindrance

    def _is_given_up(self, silo: str) -> bool:
        """Whether a live silo is overdue, and still training for a round that has closed."""
        is_overdue = self._service.round.tracker.is_overdue(time.monotonic())
        return is_overdue and self._service.sessions[silo].heartbeat.phase == "training"

    def _all_have_scored(self, alive: list[str]) -> bool:
        opened = self._service.round
        return not opened.closed.number or all(
            silo in opened.scores or self._is_given_up(silo) for silo in alive
        )

    def _record_scores(self) -> None:
        opened = self._service.round
        if scores := {silo: each.figures for silo, each in opened.scores.items() if each.figures}:
            earlier = self._records.line("silos", opened.closed.number)
            if earlier is None or len(scores) > len(earlier["silos"]):
                absent = set(self._attending()).difference(scores, self._members.invited())
                self._records.scored(opened.closed.number, "silos", scores, absent)
                if not self._is_published:
                    self._ending.note_scores(self._service.kept)

    def _name_those_left_out(self, baselines: Baselines | None) -> None:
        sessions = self._service.sessions
        expected = self._attending() if self._members.attending else self._members.expected()
        done = {silo for silo in expected if (gone := sessions[silo].absence) and gone.state == "finished"}
        if missed := [silo for silo in expected if silo not in done]:
            self._records.warn(
                f"{listing(missed, 12)} did not fetch the final model; start fed join there, and then fed serve again"
            )
        if baselines and (
            older := [each for each in self._trainers() if each in done and each not in baselines]
        ):
            self._records.warn(
                f"{listing(older, 12)} did not train alone, for which a silo needs a newer Oarlock"
            )

    def _write_status(self, outcome: str) -> None:
        if self.was_finished:
            return
        service, only_scoring = self._service, self._admission.evaluate_only
        with service.changed:
            shown = self._attending() if self._members.attending else self._members.expected()
            silos = {
                silo: status.of_silo(silo, service.sessions, service.round)
                | {"evaluate_only": silo in only_scoring}
                for silo in shown
            }
        content = status.Status(
            state=outcome,
            time=time.time(),
            algorithm=self._settings.algorithm,
            rounds_done=service.round.closed.number,
            rounds=self._settings.rounds,
            hindrance=self._hindrance,
            page=self._page,
            silos=silos,
            ending=self._ending.reason if self._is_published else None,
            best=self._ending.best,
        )
        status.write(self._store.folder, content)
