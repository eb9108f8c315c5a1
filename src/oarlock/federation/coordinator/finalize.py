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
from oarlock.federation.coordinator.aggregation import MODEL, STATE, Aggregation, Guards, Update
from oarlock.federation.coordinator.records import Records
from oarlock.federation.coordinator.round_protocol import ALL_SILOS, RoundProtocol
from oarlock.federation.coordinator.store import ClosedRound, Store
from oarlock.federation.flat_files import FlatFile
from oarlock.federation.metrics import EPSILONS, metrics_line, pooled
from oarlock.federation.plan import RunConfig
from oarlock.federation.privacy import config as privacy_config
from oarlock.federation.privacy.budgets import CentralBudget
from oarlock.federation.protocol import CompressedModel, Spent, TrainResult
from oarlock.federation.stored import JsonLine
from oarlock.federation.strategies.base import Aggregator
from oarlock.federation.strategies.scaffold import control_shares
from oarlock.federation.transport.chunks import manifest_of

Combine = Callable[[Path, list[tuple[float, str]], int, Path], None]
"""The user's FedML aggregator. It turns the model and all weighted updates into one update."""
Traffic = Mapping[str, Mapping[str, int]]


def selection_seed(settings: FederationSettings) -> int:
    """The seed for sampling silos. Under noise it is secret and fresh, so that nobody can predict the selection."""
    return secrets.randbits(63) if settings.update_noise else settings.seed


class RoundFinalizer:
    """Turns an open round's accepted updates into the next closed round, and charges the privacy budget."""

    def __init__(
        self,
        store: Store,
        run_config: RunConfig,
        settings: FederationSettings,
        aggregator: Aggregator,
        budget: CentralBudget | None,
        combine: Combine | None,
        records: Records,
    ) -> None:
        self._store, self._run_config, self._settings = store, run_config, settings
        self._aggregator, self._budget, self._combine, self._records = aggregator, budget, combine, records

    def shortfall(self, trainers: Callable[[], list[str]]) -> str | None:
        """Why the privacy budget allows no further round, or None."""
        return self._budget.shortfall(trainers()) if self._budget else None

    def finalize(
        self, opened: RoundProtocol, trainers: list[str], traffic: Callable[[], Traffic]
    ) -> ClosedRound:
        """Aggregate and commit the open round. One without accepted updates is void, and leaves the model as it was."""
        before, number, settings = opened.closed, opened.number, self._settings
        model = FlatFile(self._store.round_folder(before.number) / MODEL)
        results = {silo: opened.accepted[silo].offer.work for silo in sorted(opened.tracker.accepted)}
        weights = {
            silo: update_checks.weight_of(each, self._run_config.weighting) for silo, each in results.items()
        }
        if not (updates := self._updates(opened, model, weights)):
            results, weights = {}, {}
        if self._run_config.is_normalised and results and not any(each.distance for each in results.values()):
            self._records.warn(
                f"no silo took a step with a learning rate above 0 in round {number}, so it changes nothing"
            )
        first_weights, guards = weights | before.first_weights, self._guards(len(opened.tracker.selected))
        spent = self._budget.charge(results) if self._budget else {}
        for silo, each in spent.items():
            self._records.spent(silo, [each])

        def make(folder: Path) -> ClosedRound:
            line = _line(opened, results, weights, spent, traffic())
            if updates:
                control = control_shares(before.first_weights, first_weights, (before.members, len(trainers)))
                shares = {**control.shares, ALL_SILOS: sum(map(control.shares.__getitem__, results))}
                schema = self._run_config.outline
                made = Aggregation(model.path.parent, folder, updates, schema, self._aggregator, guards)
                made.run(replace(control, shares=shares))
                # Under noise the factors would give each update's norm away.
                if guards.clip and not guards.private:
                    for update in made.used:
                        line["silos"][update.silo]["clipped_to"] = update.scale
                line["chosen"] = made.chosen
            else:
                for name in (MODEL, STATE, RESIDUAL):
                    if model.path.with_name(name).exists():
                        shutil.copyfile(model.path.with_name(name), folder / name)
                        FlatFile(folder / name).sync()
            compressed = self._compress(before, model, folder) if updates else None
            manifest, uploads = (
                manifest_of(folder / MODEL),
                {silo: opened.upload_of(silo) for silo in results},
            )
            sources = {
                silo: {"weight": weights[silo], "update": each.digest, "bytes": each.bytes}
                for silo, each in uploads.items()
            }
            return ClosedRound(
                number=number,
                model=manifest,
                state=manifest_of(folder / STATE),
                selected=rounds.select(
                    trainers, settings.silos_per_round, selection_seed(settings), number + 1
                ),
                members=len(trainers),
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
                planned=settings.rounds,
            )

        return self._store.commit(number, make)

    def _updates(self, opened: RoundProtocol, model: FlatFile, weights: Mapping[str, float]) -> list[Update]:
        if not weights:
            return []
        if self._combine is None:
            return opened.updates(model, weights, self._aggregator)
        files = [
            (float(each), str(self._store.update_file(opened.number, silo))) for silo, each in weights.items()
        ]
        self._combine(model.path, files, opened.number, path := self._store.inbox(opened.number) / "combined")
        return [Update(ALL_SILOS, sum(weights.values()), 1.0, FlatFile(path))]

    def _guards(self, selected: int) -> Guards:
        settings, central = self._settings, bool(self._budget and self._budget.adds_noise)
        return Guards(
            clip=None if privacy_config.silos_clip(settings) else settings.update_clip,
            private=bool(settings.update_noise),
            noise=(settings.update_noise or 0) * (settings.update_clip or 0) * central,
            divisor=selected if central else None,
            robust=settings.robust,
            faulty=settings.faulty_silos,
        )

    def _compress(self, closed: ClosedRound, before: FlatFile, folder: Path) -> CompressedModel | None:
        """Compress the new model, and replace it with its decompressed form, so that all hold the same bits."""
        if (compressor := update_checks.compressor_of(self._run_config, upward=False)) is None:
            return None
        compressed = compressor.compress(
            before, FlatFile(folder / MODEL), folder / COMPRESSED, before.path.parent
        )
        Decompressed(compressor, before, compressed).write_to(folder / MODEL)
        return CompressedModel(parcel=manifest_of(compressed.path), before=closed.model.digest)


def _line(
    opened: RoundProtocol,
    results: Mapping[str, TrainResult],
    weights: Mapping[str, float],
    central: Mapping[str, Spent],
    traffic: Traffic,
) -> JsonLine:
    """The round's line in metrics.jsonl. `central` is what the coordinator's noise has spent."""
    seconds, silos = time.monotonic() - opened.tracker.opened_at, {}
    for silo, result in results.items():
        at = opened.accepted[silo].seconds
        training = min(result.seconds, at["offered"])
        timeline = {
            "receive": at["offered"] - training,
            "train": training,
            "send": at["sent"] - at["offered"],
            "wait": max(0.0, seconds - at["sent"]),
        }
        spent = [*result.spent, *([central[silo]] if silo in central else [])]
        silos[silo] = {"weight": weights[silo], **metrics_line(result.figures), **traffic.get(silo, {})}
        silos[silo].update([*result.epsilons.items(), *((each.name, each.total) for each in spent)])
        silos[silo] |= {"privacy": [each.model_dump() for each in spent]} if spent else {}
        silos[silo]["seconds"] = {phase: round(each, 3) for phase, each in timeline.items()}
    highest = {
        name: max(found)
        for name in EPSILONS
        if (found := [each[name] for each in (opened.closed.line or {}, *silos.values()) if name in each])
    }
    return {
        "split": "train",
        "round": opened.number,
        "step": opened.number,
        **pooled({silo: result.figures for silo, result in results.items()}),
        **highest,
        "seconds": seconds,
        **{way: sum(each[way] for each in traffic.values()) for way in ("bytes_down", "bytes_up")},
        "absent": [silo for silo in opened.tracker.selected if silo not in results],
        "silos": silos,
    }
