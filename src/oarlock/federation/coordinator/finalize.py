"""From a round's updates to the next global model, and to the round's line in the records."""

import secrets
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from oarlock.config.federation import FederationSettings
from oarlock.federation import rounds, update_checks
from oarlock.federation.compression import PACKED, RESIDUAL, Unpacked
from oarlock.federation.coordinator import aggregation
from oarlock.federation.coordinator.aggregation import MODEL, STATE, Aggregation, Guards, Update
from oarlock.federation.coordinator.service import Desk
from oarlock.federation.coordinator.store import Closed, Store
from oarlock.federation.flat_files import FlatFile, Readable
from oarlock.federation.metrics import figures_line, pooled
from oarlock.federation.privacy import config
from oarlock.federation.privacy.budgets import SAMPLES, UPDATES, CentralBudget, Ledgers
from oarlock.federation.protocol import PackedModel, Work
from oarlock.federation.stored import Line
from oarlock.federation.strategies.server import Algorithm
from oarlock.federation.transport.chunks import parcel_of

_SUM = "all silos"


def selection_seed(settings: FederationSettings) -> int:
    return secrets.randbits(63) if settings.update_noise else settings.seed


class Closer:
    def __init__(
        self,
        store: Store,
        desk: Desk,
        settings: FederationSettings,
        algorithm: Algorithm,
        members: Callable[[], list[str]],
        say: Callable[[str], None],
    ) -> None:
        self._store, self._desk, self._settings, self._algorithm = store, desk, settings, algorithm
        self._plan, self._members, self._say = desk.plan, members, say
        self.combine: Callable[[Path, list[tuple[float, str]], int, Path], None] | None = None
        """The user's own way from the model and all weighted updates to one update."""
        noise = settings.update_noise if settings.noise_at == "coordinator" else None
        self.budget = CentralBudget(Ledgers(store.folder), noise, self._plan.privacy) if noise else None

    def close(self) -> Closed:
        """A round without accepted updates is void, and leaves the model as it was."""
        sitting, store = self._desk.sitting, self._store
        before, number = sitting.closed, sitting.round.number
        model = FlatFile(store.round_folder(before.number) / MODEL)
        works = {silo: sitting.accepted[silo].offer.work for silo in sorted(sitting.round.accepted)}
        unmasked = sitting.host.unmasked(model) if sitting.host and works else None
        if sitting.host and works and unmasked is None:
            self._say(f"round {number} is void: the silos' shares do not make the keys that they announced")
            works = {}
        weights = {silo: update_checks.weight_of(work, self._plan.weighting) for silo, work in works.items()}
        if self._plan.local_rule == "fednova" and works and not any(work.distance for work in works.values()):
            self._say(f"no silo took a step at a rate above 0 in round {number}, so it changes nothing")
        first_weights, members = weights | before.first_weights, len(self._members())
        guards = self._guards()
        spent = {UPDATES: self.budget.charge(works)} if self.budget else {}

        def make(folder: Path) -> Closed:
            line = self._line(works, weights)
            line |= spent
            if works:
                control = aggregation.control_shares(
                    before.first_weights, first_weights, (before.members, members)
                )
                control = replace(
                    control, shares={**control.shares, _SUM: sum(map(control.shares.__getitem__, works))}
                )
                updates = self._updates(model, works, weights, unmasked)
                made = Aggregation(
                    model.path.parent, folder, updates, self._plan.outline, self._algorithm, guards
                )
                made.run(control)
                # Under noise the factors would give each update's norm away.
                for update in made.used if guards.clip and not guards.private else ():
                    line["silos"][update.silo]["clipped_to"] = update.scale
                line["chosen"] = made.chosen
            else:
                for name in (
                    name for name in (MODEL, STATE, RESIDUAL) if model.path.with_name(name).exists()
                ):
                    shutil.copyfile(model.path.with_name(name), folder / name)
                    FlatFile(folder / name).sync()
            packed = self._pack(model, folder) if works else None
            parcel, offers = parcel_of(folder / MODEL), {silo: sitting.accepted[silo].offer for silo in works}
            sent = (
                sitting.host.uploads if sitting.host else {silo: each.parcel for silo, each in offers.items()}
            )
            sources = {silo: {"weight": weights[silo], "update": sent[silo].digest} for silo in works}
            settings = self._settings
            return Closed(
                number=number,
                model=parcel,
                state=parcel_of(folder / STATE),
                selected=rounds.select(
                    self._members(), settings.silos_per_round, selection_seed(settings), number + 1
                ),
                members=members,
                last_counted=before.last_counted | dict.fromkeys(works, number),
                first_weights=first_weights,
                line={key: value for key, value in line.items() if value is not None},
                entry={
                    "round": number,
                    "model": parcel.digest,
                    "from": before.model.digest,
                    "silos": sources,
                },
                packed=packed,
            )

        return store.commit(number, make)

    def _updates(
        self,
        model: FlatFile,
        works: Mapping[str, Work],
        weights: Mapping[str, float],
        unmasked: Readable | None,
    ) -> list[Update]:
        number, total = self._desk.sitting.round.number, sum(weights.values())
        files = {silo: self._store.update_file(number, silo) for silo in works}
        if self.combine:
            path = self._store.inbox(number) / "combined"
            self.combine(
                model.path, [(float(weights[silo]), str(files[silo])) for silo in works], number, path
            )
            return [Update(_SUM, total, 1.0, FlatFile(path))]
        if unmasked is None:
            return [
                Update(
                    silo, weights[silo], work.distance, update_checks.readable(files[silo], model, self._plan)
                )
                for silo, work in works.items()
            ]
        scale = 1.0
        if self._plan.local_rule == "fednova":
            pairs = [(weights[silo] / total, work.distance) for silo, work in works.items() if work.distance]
            scale = sum(share * far for share, far in pairs) * sum(share / far for share, far in pairs)
        return [Update(_SUM, total, 1.0, unmasked, scale)]

    def _guards(self) -> Guards:
        settings, central = self._settings, self.budget is not None
        return Guards(
            clip=None if config.silos_clip(settings) else settings.update_clip,
            private=bool(settings.update_noise),
            noise=(settings.update_noise or 0) * (settings.update_clip or 0) * central,
            divisor=len(self._desk.sitting.round.selected) if central else None,
            robust=settings.robust,
            faulty=settings.faulty_silos,
        )

    def _pack(self, before: FlatFile, folder: Path) -> PackedModel | None:
        """The global model becomes what the silos will unpack, so that all hold the same bits."""
        if (packer := update_checks.packer_of(self._plan, upward=False)) is None:
            return None
        packed = packer.pack(before, FlatFile(folder / MODEL), folder / PACKED, before.path.parent)
        Unpacked(packer, before, packed).write_to(folder / MODEL)
        return PackedModel(parcel=parcel_of(packed.path), before=self._desk.sitting.closed.model.digest)

    def _line(self, works: Mapping[str, Work], weights: Mapping[str, float]) -> Line:
        desk, sitting, silos = self._desk, self._desk.sitting, {}
        state, earlier = sitting.round, sitting.closed.line or {}
        seconds = time.monotonic() - state.opened_at
        with desk.changed:
            traffic = {
                silo: {"bytes_down": each.bytes_down, "bytes_up": each.bytes_up}
                for silo, each in desk.silos.items()
            }
            for presence in desk.silos.values():
                presence.bytes_down = presence.bytes_up = 0
        for silo, work in works.items():
            at = sitting.accepted[silo].seconds
            training = min(work.seconds, at["offered"])
            timeline = {
                "receive": at["offered"] - training,
                "train": training,
                "send": at["sent"] - at["offered"],
                "wait": max(0.0, seconds - at["sent"]),
            }
            silos[silo] = {
                "weight": weights[silo],
                **figures_line(work.figures),
                **traffic.get(silo, {}),
            }
            silos[silo].update(work.epsilons.items())
            silos[silo]["seconds"] = {phase: round(each, 3) for phase, each in timeline.items()}
        spent = {
            name: max(found)
            for name in (SAMPLES, UPDATES)
            if (found := [each[name] for each in (earlier, *silos.values()) if name in each])
        }
        return {
            "split": "train",
            "round": state.number,
            "step": state.number,
            **pooled({silo: work.figures for silo, work in works.items()}),
            **spent,
            "seconds": seconds,
            **{way: sum(each[way] for each in traffic.values()) for way in ("bytes_down", "bytes_up")},
            "absent": [silo for silo in state.selected if silo not in works],
            "silos": silos,
        }
