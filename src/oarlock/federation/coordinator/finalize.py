"""Finalize a round: aggregate its updates, and commit the next global model with the round's records."""

import secrets
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from oarlock.config.federation import FederationSettings
from oarlock.federation import rounds, update_checks
from oarlock.federation.compression import COMPRESSED, RESIDUAL, Decompressed
from oarlock.federation.coordinator import aggregation
from oarlock.federation.coordinator.aggregation import MODEL, STATE, Aggregation, Guards, Update
from oarlock.federation.coordinator.service import CoordinatorService
from oarlock.federation.coordinator.store import ClosedRound, Store
from oarlock.federation.flat_files import FlatFile, Readable
from oarlock.federation.metrics import metrics_line, pooled
from oarlock.federation.privacy import config as privacy_config
from oarlock.federation.privacy.budgets import SAMPLES, UPDATES, CentralBudget, Ledgers
from oarlock.federation.protocol import CompressedModel, TrainResult
from oarlock.federation.stored import JsonLine
from oarlock.federation.strategies.server import Algorithm
from oarlock.federation.transport.chunks import manifest_of

_SUM = "all silos"


def selection_seed(settings: FederationSettings) -> int:
    """The seed for sampling silos. Under noise it is secret and fresh, so that nobody can predict the selection."""
    return secrets.randbits(63) if settings.update_noise else settings.seed


class RoundFinalizer:
    def __init__(
        self,
        store: Store,
        service: CoordinatorService,
        settings: FederationSettings,
        algorithm: Algorithm,
        members: Callable[[], list[str]],
        say: Callable[[str], None],
    ) -> None:
        self._store, self._service, self._settings, self._algorithm = store, service, settings, algorithm
        self._run_config, self._members, self._say = service.run_config, members, say
        self.combine: Callable[[Path, list[tuple[float, str]], int, Path], None] | None = None
        """The user's FedML aggregator, if any. It turns the model and all weighted updates into one update."""
        noise = settings.update_noise if settings.noise_at == "coordinator" else None
        self.budget = CentralBudget(Ledgers(store.folder), noise, self._run_config.privacy) if noise else None

    def finalize(self) -> ClosedRound:
        """Aggregate and commit the open round. One without accepted updates is void, and leaves the model as it was."""
        state, store = self._service.state, self._store
        before, number = state.closed, state.round.number
        model = FlatFile(store.round_folder(before.number) / MODEL)
        results = {silo: state.accepted[silo].offer.work for silo in sorted(state.round.accepted)}
        unmasked = state.secagg.unmasked(model) if state.secagg and results else None
        if state.secagg and results and unmasked is None:
            self._say(f"round {number} is void: the silos' shares do not make the keys that they announced")
            results = {}
        weights = {
            silo: update_checks.weight_of(result, self._run_config.weighting)
            for silo, result in results.items()
        }
        if (
            self._run_config.local_rule == "fednova"
            and results
            and not any(result.distance for result in results.values())
        ):
            self._say(f"no silo took a step at a rate above 0 in round {number}, so it changes nothing")
        first_weights, members = weights | before.first_weights, len(self._members())
        guards = self._guards()
        spent = {UPDATES: self.budget.charge(results)} if self.budget else {}

        def make(folder: Path) -> ClosedRound:
            line = self._line(results, weights)
            line |= spent
            if results:
                control = aggregation.control_shares(
                    before.first_weights, first_weights, (before.members, members)
                )
                control = replace(
                    control, shares={**control.shares, _SUM: sum(map(control.shares.__getitem__, results))}
                )
                updates = self._updates(model, results, weights, unmasked)
                made = Aggregation(
                    model.path.parent, folder, updates, self._run_config.outline, self._algorithm, guards
                )
                made.run(control)
                # Under noise the factors would give each update's norm away.
                if guards.clip and not guards.private:
                    for update in made.used:
                        line["silos"][update.silo]["clipped_to"] = update.scale
                line["chosen"] = made.chosen
            else:
                for name in (
                    name for name in (MODEL, STATE, RESIDUAL) if model.path.with_name(name).exists()
                ):
                    shutil.copyfile(model.path.with_name(name), folder / name)
                    FlatFile(folder / name).sync()
            compressed = self._compress(model, folder) if results else None
            manifest, headers = (
                manifest_of(folder / MODEL),
                {silo: state.accepted[silo].offer for silo in results},
            )
            sent = (
                state.secagg.uploads
                if state.secagg
                else {silo: each.parcel for silo, each in headers.items()}
            )
            sources = {silo: {"weight": weights[silo], "update": sent[silo].digest} for silo in results}
            settings = self._settings
            return ClosedRound(
                number=number,
                model=manifest,
                state=manifest_of(folder / STATE),
                selected=rounds.select(
                    self._members(), settings.silos_per_round, selection_seed(settings), number + 1
                ),
                members=members,
                last_counted=before.last_counted | dict.fromkeys(results, number),
                first_weights=first_weights,
                line={key: value for key, value in line.items() if value is not None},
                entry={
                    "round": number,
                    "model": manifest.digest,
                    "from": before.model.digest,
                    "silos": sources,
                },
                packed=compressed,
            )

        return store.commit(number, make)

    def _updates(
        self,
        model: FlatFile,
        results: Mapping[str, TrainResult],
        weights: Mapping[str, float],
        unmasked: Readable | None,
    ) -> list[Update]:
        """One input for each silo, or a single one under secure aggregation or the user's own aggregator."""
        number, total = self._service.state.round.number, sum(weights.values())
        files = {silo: self._store.update_file(number, silo) for silo in results}
        if self.combine:
            path = self._store.inbox(number) / "combined"
            self.combine(
                model.path, [(float(weights[silo]), str(files[silo])) for silo in results], number, path
            )
            return [Update(_SUM, total, 1.0, FlatFile(path))]
        if unmasked is None:
            return [
                Update(
                    silo,
                    weights[silo],
                    result.distance,
                    update_checks.readable(files[silo], model, self._run_config),
                )
                for silo, result in results.items()
            ]
        scale = 1.0
        if self._run_config.local_rule == "fednova":
            pairs = [
                (weights[silo] / total, result.distance)
                for silo, result in results.items()
                if result.distance
            ]
            scale = sum(share * far for share, far in pairs) * sum(share / far for share, far in pairs)
        return [Update(_SUM, total, 1.0, unmasked, scale)]

    def _guards(self) -> Guards:
        settings, central = self._settings, self.budget is not None
        return Guards(
            clip=None if privacy_config.silos_clip(settings) else settings.update_clip,
            private=bool(settings.update_noise),
            noise=(settings.update_noise or 0) * (settings.update_clip or 0) * central,
            divisor=len(self._service.state.round.selected) if central else None,
            robust=settings.robust,
            faulty=settings.faulty_silos,
        )

    def _compress(self, before: FlatFile, folder: Path) -> CompressedModel | None:
        """Compress the new model, and replace it with its decompressed form, so that all hold the same bits."""
        if (compressor := update_checks.compressor_of(self._run_config, upward=False)) is None:
            return None
        compressed = compressor.compress(
            before, FlatFile(folder / MODEL), folder / COMPRESSED, before.path.parent
        )
        Decompressed(compressor, before, compressed).write_to(folder / MODEL)
        return CompressedModel(
            parcel=manifest_of(compressed.path), before=self._service.state.closed.model.digest
        )

    def _line(self, results: Mapping[str, TrainResult], weights: Mapping[str, float]) -> JsonLine:
        """The round's line in metrics.jsonl. This also resets the silos' byte counters."""
        service, state, silos = self._service, self._service.state, {}
        tracker, earlier = state.round, state.closed.line or {}
        seconds = time.monotonic() - tracker.opened_at
        with service.changed:
            traffic = {
                silo: {"bytes_down": each.bytes_down, "bytes_up": each.bytes_up}
                for silo, each in service.silos.items()
            }
            for session in service.silos.values():
                session.bytes_down = session.bytes_up = 0
        for silo, result in results.items():
            at = state.accepted[silo].seconds
            training = min(result.seconds, at["offered"])
            timeline = {
                "receive": at["offered"] - training,
                "train": training,
                "send": at["sent"] - at["offered"],
                "wait": max(0.0, seconds - at["sent"]),
            }
            silos[silo] = {
                "weight": weights[silo],
                **metrics_line(result.figures),
                **traffic.get(silo, {}),
            }
            silos[silo].update(result.epsilons.items())
            silos[silo]["seconds"] = {phase: round(each, 3) for phase, each in timeline.items()}
        spent = {
            name: max(found)
            for name in (SAMPLES, UPDATES)
            if (found := [each[name] for each in (earlier, *silos.values()) if name in each])
        }
        return {
            "split": "train",
            "round": tracker.number,
            "step": tracker.number,
            **pooled({silo: result.figures for silo, result in results.items()}),
            **spent,
            "seconds": seconds,
            **{way: sum(each[way] for each in traffic.values()) for way in ("bytes_down", "bytes_up")},
            "absent": [silo for silo in tracker.selected if silo not in results],
            "silos": silos,
        }
