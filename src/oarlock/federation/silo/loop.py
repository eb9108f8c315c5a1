"""A silo's part in the rounds, on any link and with any learner. Whatever is cut short is taken up again."""

import contextlib
import math
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from oarlock.checkpoint.files import writing
from oarlock.config.federation import FloorSettings
from oarlock.errors import BadInput, Interrupted, TrainingFailed
from oarlock.federation import stored, update_checks
from oarlock.federation.compression import PACKED, Unpacked
from oarlock.federation.flat_files import FlatFile, on_one_thread
from oarlock.federation.metrics import spelled
from oarlock.federation.privacy import budgets, clipping
from oarlock.federation.privacy.secure.client import MASKED, SECRETS, Declined, Member
from oarlock.federation.privacy.secure.masks import FixedPoint
from oarlock.federation.protocol import (
    PROTECTED_PROTOCOL,
    PROTOCOL,
    Figures,
    Introduction,
    Offer,
    Order,
    Parcel,
    Phase,
    Plan,
    Receipt,
    Refused,
    Unreachable,
    Work,
    differences,
    parsed,
)
from oarlock.federation.transport.chunks import parcel_of
from oarlock.federation.transport.client import Link

UPDATE, _FINISHED = "update.safetensors", "finished"
_LONGEST_PAUSE, _QUIET_SECONDS = 2.0, 3.0

Learner = Callable[..., Any]
"""`learner(method, **arguments)` calls a `TaskLearner` or an `ArrayLearner`, wherever it runs, through JSON."""


class Silo:
    _plan: Plan

    def __init__(
        self,
        link: Link,
        learner: Learner,
        folder: Path,
        patience: float,
        say: Callable[[str], None],
        ended: threading.Event,
        floor: FloorSettings,
    ) -> None:
        """It gives up after `patience` seconds without the coordinator, or once `ended` is set."""
        self._ended, self._floor = ended, floor
        self._link = link
        self._learner = learner
        self._home = folder
        self._patience = patience
        self._say = say
        self._prepared: tuple[str, dict[str, Any]] | None = None
        self._held: dict[Path, Parcel] = {}
        self._offered: tuple[Path, Parcel | None, Offer] | None = None
        self.phase: Phase = "waiting"
        self.has_joined = False

    def run(self, keeps_model: bool) -> None:
        """Until the run is over."""
        failures, since, told = 0, 0.0, False
        while not self._ended.is_set():
            moved, had_joined = self._link.chunks_moved, self.has_joined
            try:
                is_over, trouble = self._next(keeps_model), None
                if is_over:
                    return
            except Unreachable as error:
                trouble = str(error)
            except Refused as refusal:
                trouble = self._take(refusal)
            if trouble is None or self._link.chunks_moved > moved:
                if told and had_joined:
                    self._say(f"in touch with {self._link.address} again")
                failures, told = 0, False
                continue
            since, failures = since if failures else time.monotonic(), failures + 1
            if (waited := time.monotonic() - since) > self._patience:
                raise TrainingFailed(
                    f"no answer from {self._link.address} for {waited:.0f} s ({trouble}); nothing is lost: "
                    "run this again once the coordinator is up, or raise --timeout"
                )
            if waited > _QUIET_SECONDS and (self._home / _FINISHED).exists():
                self._say(f"this silo has finished, and {self._link.address} is not serving more rounds")
                return
            if waited > _QUIET_SECONDS and not told:
                told = True
                self._say(f"waiting for the coordinator at {self._link.address} ({trouble})")
            time.sleep(min(_LONGEST_PAUSE, 0.02 * 1.5 ** min(failures, 20)))
        raise Interrupted("the silo was stopped")

    def _take(self, refusal: Refused) -> str | None:
        if refusal.reason in ("denied", "invalid"):
            raise BadInput(f"the coordinator refuses this silo: {refusal}")
        if refusal.reason == "rejoin":
            self.has_joined = False
        elif refusal.reason != "again":
            self._say(str(refusal))
        return str(refusal) if refusal.reason == "again" else None

    def _next(self, keeps_model: bool) -> bool:
        self._link.authenticate()
        if not self.has_joined:
            self._join()
        self.phase = "waiting"
        order = parsed(Order, self._link.ask("order", {"phase": self.phase}))
        if order.do == "score":
            self._score(order)
        elif order.do == "train":
            self._train(order)
        elif order.do in ("share", "mask", "unmask"):
            self._take_phase(order)
        elif order.do == "finish":
            if keeps_model:
                self._learner("publish", files=self._files(order), folder=str(self._home))
                (self._home / _FINISHED).touch()
            self._take_leave()
        return order.do == "finish"

    def _take_leave(self) -> None:
        """The link may have idled out meanwhile, and the coordinator may go as soon as it has heard this."""
        for _ in range(2):
            with contextlib.suppress(Unreachable):
                self._link.ask("leave", {})
                return

    def _join(self) -> None:
        content = self._link.ask("plan", {})
        if content.get("protocol") not in (PROTOCOL, PROTECTED_PROTOCOL):
            raise Refused("invalid", "it speaks another protocol than this silo; use its version of Oarlock")
        budgets.check_floor(plan := parsed(Plan, content), self._floor)
        self._plan = plan
        (self._home / _FINISHED).unlink(missing_ok=True)
        if self._prepared is None or self._prepared[0] != plan.digest:
            self._offered = None
            self._prepared = plan.digest, self._learner("prepare", plan=plan.model_dump())
        self._link.ask("join", Introduction(**self._prepared[1]).model_dump())
        if complaint := plan.outline.differences(Introduction(**self._prepared[1]).outline):
            raise BadInput(f"this silo's model is not the federation's: {complaint}")
        self.has_joined = True
        self._say(f"joined {self._link.address}")

    @property
    def _folder(self) -> Path:
        return self._home / f"run-{self._plan.run}"

    def _files(self, order: Order) -> dict[str, str]:
        if order.parcel is None:
            raise Refused("invalid", "its order names no model")
        self.phase, files = "receiving", {}
        for name, parcel in (("frozen", self._plan.frozen), ("model", order.parcel)):
            held = self._held.pop(path := self._folder / f"{name}.safetensors", None)
            if held != parcel and not (name == "model" and self._unpack(order, path, held)):
                self._link.fetch(parcel, path)
            self._held[path], files[name] = parcel, str(path)
        return files

    def _unpack(self, order: Order, path: Path, held: Parcel | None) -> bool:
        """Make the model from the one before, if this silo has that."""
        packer, packed = update_checks.packer_of(self._plan, upward=False), order.packed
        if not (packer and packed and path.exists() and (held or parcel_of(path)).digest == packed.before):
            return False
        self._link.fetch(packed.parcel, source := path.with_name(PACKED))
        with writing(path), on_one_thread(), contextlib.suppress(ValueError):
            if not update_checks.of_forms(source, packer.forms):
                Unpacked(packer, FlatFile(path), FlatFile(source)).write_to(made := path.with_suffix(".next"))
                return parcel_of(made.replace(path)) == order.parcel
        return False

    def _score(self, order: Order) -> None:
        figures = None
        if self._prepared and self._prepared[1]["scores"]:
            files, self.phase = self._files(order), "scoring"
            if figures := self._learner("score", files=files, model=order.model):
                self._report(order.model, "validation", Figures(**figures))
        self._link.ask(
            "score", {"model": order.model, "figures": figures if self._floor.share_metrics else None}
        )

    def _report(self, number: int, what: str, figures: Figures) -> None:
        self._say(f"round {number}/{self._plan.rounds}  {what}  {spelled(figures.means)}")

    def _round_folder(self, order: Order) -> Path:
        return self._folder / "rounds" / str(order.model + 1)

    def _done(self, order: Order) -> Offer | None:
        folder = self._round_folder(order)
        if self._offered and self._offered[:2] == (folder, order.parcel):
            return self._offered[2]
        return self._finished_work(folder, order)

    def _train(self, order: Order) -> None:
        folder = self._round_folder(order)
        offer = self._done(order) or self._work(folder, order)
        self._offered, self.phase = (folder, order.parcel, offer), "sending"
        if not self._floor.share_metrics:
            bare = offer.work.model_copy(update={"figures": Work().figures, "counted": 0})
            offer = offer.model_copy(update={"work": bare})
        if self._plan.secure_range:
            advert = None if offer.work.failure else self._member(order, offer).advertise()
            # Not even the plain update's checksums leave.
            offer = Offer(
                round=offer.round, model=offer.model, recipe=offer.recipe, work=offer.work, advert=advert
            )
        try:
            self._send("offer", offer.model_dump(), offer.parcel, folder / UPDATE)
        except Refused as refusal:
            if refusal.reason == "update":
                self._offered = None
                shutil.rmtree(folder, ignore_errors=True)
            raise

    def _send(self, request: str, content: Any, parcel: Parcel, path: Path) -> None:
        while (chunk := parsed(Receipt, self._link.ask(request, content)).next_chunk) is not None:
            if not parcel.chunks:
                raise Refused("invalid", "it asks for an update that is not on offer")
            self._link.send(parcel, path, chunk)

    def _member(self, order: Order, offer: Offer) -> Member:
        if order.briefing is None or not self._plan.secure_range:
            raise Refused("invalid", "its order does not fit its plan")
        return Member(
            self._plan, self._link.credentials(), self._round_folder(order), offer, order.briefing.attempt
        )

    def _take_phase(self, order: Order) -> None:
        """Of a secure round."""
        if (briefing := order.briefing) is None:
            raise Refused("invalid", "its order lacks the round's keys")
        about, folder = {"round": order.model + 1, "attempt": briefing.attempt}, self._round_folder(order)
        try:
            if (offer := self._done(order)) is None:
                raise Declined("it has lost its update for this round")
            self._offered, member = (folder, order.parcel, offer), self._member(order, offer)
            if order.do == "share":
                self._link.ask("shares", about | {"sealed": member.share(briefing)})
            elif order.do == "unmask":
                record = self._folder / "survivors" / f"{offer.round}.json"
                self._link.ask("reveal", about | {"shares": member.reveal(briefing, record)})
            else:
                model, self.phase = FlatFile(Path(self._files(order)["model"])), "sending"
                with writing(folder), on_one_thread():
                    parcel = parcel_of(path := member.mask(briefing, FlatFile(folder / UPDATE), model))
                self._send("masked", about | {"parcel": parcel.model_dump()}, parcel, path)
        except Declined as declined:
            self._say(f"this silo drops out of round {order.model + 1}: {declined}")
            self._link.ask("decline", about | {"reason": str(declined)})

    def _finished_work(self, folder: Path, order: Order) -> Offer | None:
        with contextlib.suppress(BadInput, OSError):
            offer = stored.read(folder / "offer.json", Offer, "an offer")
            if (
                order.parcel
                and (offer.model, offer.recipe) == (order.parcel.digest, self._plan.recipe)
                and parcel_of(folder / UPDATE) == offer.parcel
            ):
                return offer
        return None

    def _work(self, folder: Path, order: Order) -> Offer:
        files, before, plan = self._files(order), folder.with_name(str(order.last_counted)), self._plan
        assert order.parcel and self._prepared
        offer = Offer(round=order.model + 1, model=order.parcel.digest, recipe=plan.recipe, work=Work())
        budget = budgets.SiloBudget(self._home, plan, self._floor, self._prepared[1].get("sampling"))
        if shortfall := budget.shortfall():
            self._say(f"this silo trains no more: {shortfall}")
            return offer.model_copy(update={"work": Work(failure=shortfall, out_of_budget=True)})
        with writing(folder):
            numbers = [int(each.name) for each in folder.parent.glob("*") if each.name.isdecimal()]
            # Two earlier states, since the coordinator can go back by a round.
            kept = sorted(number for number in numbers if number <= order.last_counted)[-2:]
            begun = folder / f"from-{order.parcel.digest[:16]}-{self._plan.recipe[:16]}"
            kept += [order.model + 1] * begun.exists()
            for number in set(numbers).difference(kept):
                shutil.rmtree(folder.with_name(str(number)))
            for name in (UPDATE, MASKED, SECRETS):
                (before / name).unlink(missing_ok=True)
            folder.mkdir(parents=True, exist_ok=True)
            begun.touch()
        self.phase, started = "training", time.monotonic()
        earlier = str(before) if order.last_counted else None
        done = self._learner("train", files=files, number=order.model + 1, before=earlier, folder=str(folder))
        # Charged even if it failed, since that too says something of the data.
        work = Work(**done | {"epsilons": budget.charge()})
        if not work.failure:
            with writing(folder), on_one_thread():
                model, update = FlatFile(Path(files["model"])), FlatFile(folder / UPDATE)
                work.failure = filter_update(plan, model, update, before if earlier else None)
        if not work.failure:
            offer.forms, offer.parcel = FlatFile(folder / UPDATE).forms, parcel_of(folder / UPDATE)
            shown = work.figures.model_copy(update={"means": {**work.figures.means, **work.epsilons}})
            self._report(offer.round, f"trained on {work.figures.samples:,} samples", shown)
        work.seconds = time.monotonic() - started
        offer.work = work
        stored.write(folder / "offer.json", offer)
        return offer


def filter_update(plan: Plan, model: FlatFile, update: FlatFile, earlier: Path | None) -> str | None:
    """Changes the update's file. Returns why it cannot be sent, if it cannot."""
    if not (plan.clipping or plan.packed_updates or plan.secure_range):
        return None
    # Masks would hide such faults from the coordinator, and the norm and the residual would spread them.
    if complaint := differences(model.forms, update.forms) or update_checks.of_values(
        update, model, plan.outline.of("buffer"), math.inf
    ):
        return complaint
    if plan.clipping:
        clipping.clip_in_place(update, model, plan.outline, plan.clipping)
    if packer := update_checks.packer_of(plan):
        packer.pack(model, update, update.path.with_suffix(".packed"), earlier).path.replace(update.path)
    return FixedPoint(plan).out_of_range(update, model) if plan.secure_range else None
