"""Close rounds until the run is over. The coordinator sees named tensors only."""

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
from oarlock.federation.coordinator.finalize import Closer, selection_seed
from oarlock.federation.coordinator.records import Records
from oarlock.federation.coordinator.service import Desk, Sitting
from oarlock.federation.coordinator.store import Closed, Store
from oarlock.federation.privacy.secure.server import Host
from oarlock.federation.protocol import Figures, Plan
from oarlock.federation.strategies.server import Algorithm

Scorer = Callable[[Path], Figures | None]
DEAD_AFTER = 20.0
_TICK_SECONDS, _STATUS_SECONDS = 0.25, 1.0


class Coordinator:
    def __init__(
        self,
        store: Store,
        closed: Closed,
        plan: Plan,
        settings: FederationSettings,
        algorithm: Algorithm,
        members: Callable[[], list[str]],
        written: Records,
        simulated: bool,
    ) -> None:
        """Simulated silos never die, and nobody is there to mend one."""
        self._simulated = simulated
        self._store, self._settings = store, settings
        self._members, self._records = members, written
        self.desk = Desk(plan, settings, store, written, math.inf if simulated else DEAD_AFTER)
        self.closer = Closer(store, self.desk, settings, algorithm, members, written.remark)
        self.ending: str | None = None
        """Why the run ends before its last round, if it does."""
        self._open(closed)
        self.stop_wanted: Callable[[], bool] = lambda: False
        self.failures: list[Exception] = []
        self.page: str | None = None
        self._dead: set[str] = set()
        self._hindrance: str | None = None
        self._status_at = 0.0
        self._was_finished = closed.number >= self.desk.last_round and status.had_finished(
            store.folder, closed.number
        )

    def _open(self, closed: Closed) -> None:
        if self.closer.budget and closed.number < self.desk.last_round:
            self.ending = self.ending or self.closer.budget.shortfall(self._members())
        if self.ending:
            self.desk.last_round = closed.number
        self.desk.open(closed)

    def run(self, score: Scorer | None, publish: Callable[[Path], None]) -> None:
        """`score` tries a model on the coordinator's own data, and `publish` writes the last one out."""
        state = "stopped"
        scoring = ThreadPoolExecutor(1)
        try:
            while True:
                closed = self.desk.sitting.closed
                model = self._store.round_folder(closed.number) / MODEL
                if closed.line and closed.entry:
                    self._records.closed(closed.line, closed.entry)
                self._store.tidy(closed.number)
                due = score and closed.number and not self._records.has("coordinator", closed.number)
                own = scoring.submit(score, model) if score and due else None
                if closed.number >= self.desk.last_round:
                    if own:
                        wait([own])
                    publish(model)
                    self._wait(own, self._all_have_finished)
                    self._name_those_without_the_model()
                    state = "finished"
                    return
                self._wait(own, self._round_can_close)
                self._open(closed if self.ending else self.closer.close())
        finally:
            scoring.shutdown(wait=False)
            self._write_status(state)

    def _wait(
        self, own: "Future[Figures | None] | None", is_over: Callable[[Sitting, list[str]], bool]
    ) -> None:
        desk, sitting = self.desk, self.desk.sitting
        while sitting.is_open:
            if self.failures:
                raise self.failures[0]
            if self.stop_wanted():
                raise Interrupted(
                    f"interrupted after round {sitting.closed.number}; the same command goes on from there"
                )
            if own and own.done():
                if figures := own.result():
                    self._records.scored(sitting.closed.number, "coordinator", {"": figures})
                own = None
            with desk.changed:
                alive = self._note_deaths(self._members())
                sitting.is_open = not is_over(sitting, alive) or own is not None
                if not sitting.is_open or (sitting.scores and sitting.scores.keys() >= set(alive)):
                    self._record_scores(sitting)
                if time.monotonic() - self._status_at > _STATUS_SECONDS:
                    self._write_status("running")
                if sitting.is_open:
                    desk.changed.wait(0.02 if own else _TICK_SECONDS)

    def _note_deaths(self, members: list[str]) -> list[str]:
        alive = [silo for silo in members if self.desk.is_alive(silo)]
        dead = set(members).difference(alive)
        for silo in sorted(dead - self._dead):
            if (presence := self.desk.silos[silo]).session and presence.left is None:
                self._records.remark(f"{silo} has stopped answering; it can join again at any time")
        self._dead = dead
        return alive

    def _round_can_close(self, sitting: Sitting, alive: list[str]) -> bool:
        state, now, settings = sitting.round, time.monotonic(), self._settings
        disowned = {silo for silo in state.accepted if sitting.accepted[silo].key != self.desk.key_of(silo)}
        if sitting.host and sitting.host.step:
            return self._is_unmasked(sitting, sitting.host, alive, set(self._members()) - disowned)
        state.accepted -= disowned
        spent = {silo: why for silo in self._members() if (why := self.desk.silos[silo].out_of_budget)}
        able = [silo for silo in self._members() if silo not in spent]
        if spent and (not settings.quorum or len(able) < settings.quorum):
            self.ending = f"at {min(spent)}, {spent[min(spent)]}"
            return True
        if state.reselect(able, settings.silos_per_round, selection_seed(settings)) or disowned:
            self.desk.announce_orders()
        if self._simulated and not state.missing and not state.can_close(now, alive):
            raise TrainingFailed(
                f"round {state.number} has {len(state.accepted)} of the {state.needed} updates that it needs, "
                "and the others were refused; lower --lr, or --quorum"
            )
        self._tell_of(state.hindrance(now, alive))
        unscored = self._simulated and sitting.wants_scores and len(sitting.scores) < len(alive)
        if not state.can_close(now, alive) or (unscored and not state.is_overdue(now)):
            return False
        if sitting.host:
            offers = {silo: sitting.accepted[silo].offer for silo in state.accepted}
            sitting.host.begin({silo: each.advert for silo, each in offers.items() if each.advert}, now)
            self.desk.announce_orders()
        return sitting.host is None

    def _is_unmasked(self, sitting: Sitting, host: Host, alive: list[str], counting: set[str]) -> bool:
        state, now, phase = sitting.round, time.monotonic(), host.phase
        if shortfall := host.shortfall(alive, counting):
            outcome = (
                "is void, and leaves the model as it was" if host.survivors else "begins again with new keys"
            )
            self._records.abandoned(state.number, f"in its {phase} phase, {shortfall}", outcome)
            state.accepted = set()
            if host.survivors:
                return True
            host.start_over(now)
            state.begun_again_at = now
        elif not host.advance(now, alive):
            hindrance = host.step.hindrance(now, alive) if host.step else None
            self._tell_of(hindrance and f"in its {phase} phase, {hindrance}")
            return False
        elif phase == "unmask":
            state.accepted = set(host.survivors)
            return True
        self.desk.announce_orders()
        return False

    def _tell_of(self, hindrance: str | None) -> None:
        if hindrance and hindrance != self._hindrance:
            self._records.remark(hindrance)
        self._hindrance = hindrance

    def _all_have_finished(self, sitting: Sitting, alive: list[str]) -> bool:
        if self._was_finished:
            return True
        # Only a silo that is still in a round which has closed is given up on.
        is_overdue = sitting.round.is_overdue(time.monotonic())
        return all(is_overdue and self.desk.silos[silo].heartbeat.phase == "training" for silo in alive)

    def _name_those_without_the_model(self) -> None:
        missed = [silo for silo in self._members() if self.desk.silos[silo].left != "finished"]
        if missed and not self._was_finished:
            self._records.remark(
                f"{listing(missed, 12)} did not fetch the final model; start fed join there, and then fed serve again"
            )

    def _record_scores(self, sitting: Sitting) -> None:
        scores = {silo: each.figures for silo, each in sitting.scores.items() if each.figures}
        if sitting.wants_scores and scores:
            self._records.scored(sitting.closed.number, "silos", scores)
            sitting.wants_scores = False

    def _write_status(self, state: str) -> None:
        if self._was_finished:
            return
        with self.desk.changed:
            silos = {silo: self._status_of(silo) for silo in self._members()}
        content = status.Status(
            state=state,
            time=time.time(),
            algorithm=self._settings.algorithm,
            rounds_done=self.desk.sitting.closed.number,
            rounds=self.desk.plan.rounds,
            hindrance=self._hindrance,
            page=self.page,
            silos=silos,
        )
        status.write(self._store.folder, content)
        self._status_at = time.monotonic()

    def _status_of(self, silo: str) -> dict[str, Any]:
        presence, state = self.desk.silos[silo], self.desk.sitting.round
        if presence.left:
            word = "finished" if presence.left == "finished" else "left"
        elif not (presence.session or presence.heartbeat.usage):
            word = "not connected"
        elif not self.desk.is_alive(silo):
            word = "not answering"
        else:
            word = "refused" if silo in state.refused else presence.heartbeat.phase
        return {
            "state": word,
            "note": state.refused.get(silo) or (presence.left if word == "left" else None),
            "system": presence.system,
            "layout": presence.layout,
            "last_counted": self.desk.sitting.closed.last_counted.get(silo, 0),
            "usage": presence.heartbeat.usage and presence.heartbeat.usage.model_dump(),
        }
