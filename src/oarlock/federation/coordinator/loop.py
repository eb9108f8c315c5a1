"""The coordinator's main loop: wait until a round can close, finalize it, and open the next.

The transport's threads answer the silos meanwhile, through the `CoordinatorService`. The loop sees named tensors
only.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from oarlock.config.federation import FederationSettings
from oarlock.errors import Interrupted, TrainingFailed, listing
from oarlock.federation.coordinator import status
from oarlock.federation.coordinator.aggregation import MODEL
from oarlock.federation.coordinator.finalize import RoundFinalizer, selection_seed
from oarlock.federation.coordinator.records import Records
from oarlock.federation.coordinator.service import CoordinatorService, RoundState
from oarlock.federation.coordinator.store import ClosedRound, Store
from oarlock.federation.privacy.secure.server import SecAggServer
from oarlock.federation.protocol import Metrics, RunConfig
from oarlock.federation.strategies.server import Algorithm

Scorer = Callable[[Path], Metrics | None]
DEAD_AFTER = 20.0
"""Seconds of silence after which a silo counts as dead."""
_TICK_SECONDS, _STATUS_SECONDS = 0.25, 1.0


class Coordinator:
    """Runs the rounds after `closed`, and keeps status.json up to date."""

    def __init__(
        self,
        store: Store,
        closed: ClosedRound,
        run_config: RunConfig,
        settings: FederationSettings,
        algorithm: Algorithm,
        members: Callable[[], list[str]],
        written: Records,
        simulated: bool,
    ) -> None:
        """`simulated` silos never count as dead. Nobody can mend one, so a round that is stuck is an error."""
        self._simulated = simulated
        self._store, self._settings = store, settings
        self._members, self._records = members, written
        self.service = CoordinatorService(
            run_config, settings, store, written, math.inf if simulated else DEAD_AFTER
        )
        self.finalizer = RoundFinalizer(store, self.service, settings, algorithm, members, written.remark)
        self.ending: str | None = None
        """Why the run ends before its last round, if it does."""
        self._open(closed)
        self.stop_wanted: Callable[[], bool] = lambda: False
        self.failures: list[Exception] = []
        self.page: str | None = None
        self._dead: set[str] = set()
        self._hindrance: str | None = None
        self._status_at = 0.0
        self._was_finished = closed.number >= self.service.last_round and status.had_finished(
            store.folder, closed.number
        )

    def _open(self, closed: ClosedRound) -> None:
        if self.finalizer.budget and closed.number < self.service.last_round:
            self.ending = self.ending or self.finalizer.budget.shortfall(self._members())
        if self.ending:
            self.service.last_round = closed.number
        self.service.open(closed)

    def run(self, score: Scorer | None, publish: Callable[[Path], None]) -> None:
        """Run to the last round.

        `score` evaluates a model on the coordinator's own data, and `publish` exports the final one.
        """
        outcome = "stopped"
        scoring = ThreadPoolExecutor(1)
        try:
            while True:
                closed = self.service.state.closed
                model = self._store.round_folder(closed.number) / MODEL
                if closed.line and closed.entry:
                    self._records.closed(closed.line, closed.entry)
                self._store.tidy(closed.number)
                due = score and closed.number and not self._records.has("coordinator", closed.number)
                own = scoring.submit(score, model) if score and due else None
                if closed.number >= self.service.last_round:
                    if own:
                        wait([own])
                    publish(model)
                    self._wait(own, self._all_have_finished)
                    self._name_those_without_the_model()
                    outcome = "finished"
                    return
                self._wait(own, self._round_can_close)
                self._open(closed if self.ending else self.finalizer.finalize())
        finally:
            scoring.shutdown(wait=False)
            self._write_status(outcome)

    def _wait(
        self, own: "Future[Metrics | None] | None", is_over: Callable[[RoundState, list[str]], bool]
    ) -> None:
        """Block until `is_over`, and until `own`, the coordinator's evaluation of the current model, is done."""
        service, state = self.service, self.service.state
        while state.is_open:
            if self.failures:
                raise self.failures[0]
            if self.stop_wanted():
                raise Interrupted(
                    f"interrupted after round {state.closed.number}; the same command goes on from there"
                )
            if own and own.done():
                if metrics := own.result():
                    self._records.scored(state.closed.number, "coordinator", {"": metrics})
                own = None
            with service.changed:
                alive = self._note_deaths(self._members())
                state.is_open = not is_over(state, alive) or own is not None
                if not state.is_open or (state.scores and state.scores.keys() >= set(alive)):
                    self._record_scores(state)
                if time.monotonic() - self._status_at > _STATUS_SECONDS:
                    self._write_status("running")
                if state.is_open:
                    service.changed.wait(0.02 if own else _TICK_SECONDS)

    def _note_deaths(self, members: list[str]) -> list[str]:
        """Report silos that have just stopped answering, and return those that are alive."""
        alive = [silo for silo in members if self.service.is_alive(silo)]
        dead = set(members).difference(alive)
        for silo in sorted(dead - self._dead):
            if (session := self.service.silos[silo]).id and session.left is None:
                self._records.remark(f"{silo} has stopped answering; it can join again at any time")
        self._dead = dead
        return alive

    def _round_can_close(self, state: RoundState, alive: list[str]) -> bool:
        """Apply changes of the roster and of budgets to the open round, and say whether it can be finalized.

        In a secure round, enough headers only begin the secure phases.
        """
        tracker, now, settings = state.round, time.monotonic(), self._settings
        disowned = {
            silo for silo in tracker.accepted if state.accepted[silo].key != self.service.key_of(silo)
        }
        if state.secagg and state.secagg.step:
            return self._is_unmasked(state, state.secagg, alive, set(self._members()) - disowned)
        tracker.accepted -= disowned
        spent = {silo: why for silo in self._members() if (why := self.service.silos[silo].out_of_budget)}
        able = [silo for silo in self._members() if silo not in spent]
        if spent and (not settings.quorum or len(able) < settings.quorum):
            self.ending = f"at {min(spent)}, {spent[min(spent)]}"
            return True
        if tracker.reselect(able, settings.silos_per_round, selection_seed(settings)) or disowned:
            self.service.announce_instructions()
        if self._simulated and not tracker.missing and not tracker.can_close(now, alive):
            raise TrainingFailed(
                f"round {tracker.number} has {len(tracker.accepted)} of the {tracker.needed} updates that it needs, "
                "and the others were refused; lower --lr, or --quorum"
            )
        self._tell_of(tracker.hindrance(now, alive))
        unscored = self._simulated and state.wants_scores and len(state.scores) < len(alive)
        if not tracker.can_close(now, alive) or (unscored and not tracker.is_overdue(now)):
            return False
        if state.secagg:
            headers = {silo: state.accepted[silo].offer for silo in tracker.accepted}
            state.secagg.begin({silo: each.advert for silo, each in headers.items() if each.advert}, now)
            self.service.announce_instructions()
        return state.secagg is None

    def _is_unmasked(
        self, state: RoundState, secagg: SecAggServer, alive: list[str], counting: set[str]
    ) -> bool:
        """Advance a secure round's phases, or restart it. True once the sum can be unmasked, or the round is void."""
        tracker, now, phase = state.round, time.monotonic(), secagg.phase
        if shortfall := secagg.shortfall(alive, counting):
            outcome = (
                "is void, and leaves the model as it was"
                if secagg.survivors
                else "begins again with new keys"
            )
            self._records.abandoned(tracker.number, f"in its {phase} phase, {shortfall}", outcome)
            tracker.accepted = set()
            if secagg.survivors:
                return True
            secagg.start_over(now)
            tracker.begun_again_at = now
        elif not secagg.advance(now, alive):
            hindrance = secagg.step.hindrance(now, alive) if secagg.step else None
            self._tell_of(hindrance and f"in its {phase} phase, {hindrance}")
            return False
        elif phase == "unmask":
            tracker.accepted = set(secagg.survivors)
            return True
        self.service.announce_instructions()
        return False

    def _tell_of(self, hindrance: str | None) -> None:
        if hindrance and hindrance != self._hindrance:
            self._records.remark(hindrance)
        self._hindrance = hindrance

    def _all_have_finished(self, state: RoundState, alive: list[str]) -> bool:
        """Whether the coordinator may exit: no live silo is still to fetch the final model."""
        if self._was_finished:
            return True
        # Give up only on a silo that is overdue and still training for a round that has closed.
        is_overdue = state.round.is_overdue(time.monotonic())
        return all(is_overdue and self.service.silos[silo].heartbeat.phase == "training" for silo in alive)

    def _name_those_without_the_model(self) -> None:
        missed = [silo for silo in self._members() if self.service.silos[silo].left != "finished"]
        if missed and not self._was_finished:
            self._records.remark(
                f"{listing(missed, 12)} did not fetch the final model; start fed join there, and then fed serve again"
            )

    def _record_scores(self, state: RoundState) -> None:
        scores = {silo: each.figures for silo, each in state.scores.items() if each.figures}
        if state.wants_scores and scores:
            self._records.scored(state.closed.number, "silos", scores)
            state.wants_scores = False

    def _write_status(self, outcome: str) -> None:
        if self._was_finished:
            return
        with self.service.changed:
            silos = {silo: self._status_of(silo) for silo in self._members()}
        content = status.Status(
            state=outcome,
            time=time.time(),
            algorithm=self._settings.algorithm,
            rounds_done=self.service.state.closed.number,
            rounds=self.service.run_config.rounds,
            hindrance=self._hindrance,
            page=self.page,
            silos=silos,
        )
        status.write(self._store.folder, content)
        self._status_at = time.monotonic()

    def _status_of(self, silo: str) -> dict[str, Any]:
        session, tracker = self.service.silos[silo], self.service.state.round
        if session.left:
            word = "finished" if session.left == "finished" else "left"
        elif not (session.id or session.heartbeat.usage):
            word = "not connected"
        elif not self.service.is_alive(silo):
            word = "not answering"
        else:
            word = "refused" if silo in tracker.refused else session.heartbeat.phase
        return {
            "state": word,
            "note": tracker.refused.get(silo) or (session.left if word == "left" else None),
            "system": session.system,
            "layout": session.layout,
            "last_counted": self.service.state.closed.last_counted.get(silo, 0),
            "usage": session.heartbeat.usage and session.heartbeat.usage.model_dump(),
        }
