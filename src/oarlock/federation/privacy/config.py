"""Which of secure aggregation, noise, robust rules and compression can be combined, and what each asks of the silos."""

import math
from collections.abc import Set
from typing import Any

from oarlock import privacy_ledger
from oarlock.config.federation import FederationSettings
from oarlock.config.resolve import flag
from oarlock.errors import BadInput
from oarlock.federation.plan import Clipping, CompressionConfig
from oarlock.federation.privacy.secure.messages import LEAST_SURVIVORS
from oarlock.federation.protocol import EXTENDED_PROTOCOL
from oarlock.federation.strategies import robust
from oarlock.federation.strategies.base import Aggregator, overrides
from oarlock.federation.strategies.scaffold import Scaffold


def check(settings: FederationSettings, explicit: Set[str], algorithm: Aggregator) -> None:
    """Refuse flags that lack their prerequisite, and combinations that cannot work.

    `settings` include the task's defaults.
    """
    secure, noise = settings.secure_aggregation, settings.update_noise
    for name, met, need in [
        ("secure_range", secure, "--secure-aggregation"),
        ("noise_at", noise, "--update-noise"),
        ("update_noise", settings.update_clip, "--update-clip, of which it is a multiple"),
        ("faulty_silos", settings.robust, "--robust"),
        (
            "topk_share",
            "topk" in (settings.compress_updates, settings.compress_models),
            "--compress-updates topk",
        ),
        ("privacy_budget", noise or settings.sample_noise, "--sample-noise or --update-noise"),
        ("privacy_delta", noise or settings.sample_noise, "--sample-noise or --update-noise"),
    ]:
        if name in explicit and not met:
            raise BadInput(f"{flag(name)} needs {need}; add that, or leave it out")
    combines = overrides(algorithm, "combine")
    own_rule = f"--robust {settings.robust}" if settings.robust else "your aggregator's combine()" * combines
    unweighted = "--update-noise" if noise else "--robust" if settings.robust else ""
    for clashes, reason in [
        (secure and own_rule, f"{own_rule} needs each silo's update, which --secure-aggregation hides"),
        (
            secure and settings.compress_updates != "none",
            f"masked updates can only be added, and --compress-updates {settings.compress_updates} gives each silo "
            "its own scales or positions; --compress-models still works",
        ),
        (
            secure and isinstance(algorithm, Scaffold) and settings.weighting == "counted",
            "under --secure-aggregation, scaffold needs weights that do not change, and --weighting counted does",
        ),
        (
            noise and settings.noise_at == "coordinator" and own_rule,
            f"noise at the coordinator is measured for a sum, and not for {own_rule}; --noise-at silos works",
        ),
        (
            settings.robust in ("median", "trimmed-mean") and settings.compress_updates == "topk",
            f"at most positions most topk updates are 0, and so would their {settings.robust} be",
        ),
        (
            settings.aggregator
            and (secure or own_rule or settings.compress_updates != "none" or algorithm._measures_steps),
            "--aggregator takes each silo's full model, with no secure aggregation, compression, scaffold, fednova "
            "or other rule",
        ),
        (
            settings.aggregator and settings.update_clip and settings.noise_at != "silos",
            "--aggregator takes the place of the coordinator's clipping and noise; --noise-at silos works",
        ),
        (
            settings.aggregator and settings.keep_local,
            "--aggregator takes each silo's full model, and --keep-local holds a part back",
        ),
        (settings.robust and combines, "--robust would replace your aggregator's combine()"),
        (
            (settings.robust or settings.update_clip) and algorithm._measures_steps,
            f"{algorithm._rule} trusts numbers from each silo that neither --robust nor --update-clip bounds",
        ),
        (
            unweighted and "weighting" in explicit and settings.weighting != "uniform",
            f"under {unweighted} all silos weigh the same, and --weighting is {settings.weighting}",
        ),
        (
            settings.sample_noise and settings.weighting == "counted",
            "--weighting counted would tell what each private batch held, which --sample-noise is to hide",
        ),
    ]:
        if clashes:
            raise BadInput(f"{reason}; leave one of them out")
    reach = (settings.update_clip or 0) * (1 + 8.3 * noise) if noise and settings.noise_at == "silos" else 0
    if secure and reach > settings.secure_range:
        raise BadInput(
            f"the silos' noise can change a value by {reach:.3g}, beyond --secure-range; "
            f"raise that to {math.ceil(reach)}"
        )
    if noise or settings.sample_noise:
        privacy_ledger.check_installed()


def least_updates(settings: FederationSettings) -> tuple[int, str]:
    """The fewest updates with which a round can close, and the flags that demand them."""
    if settings.robust:
        named = f"--robust {settings.robust} with --faulty-silos {settings.faulty_silos}"
        return robust.least_robust_silos(settings.robust, settings.faulty_silos), named
    return (LEAST_SURVIVORS, "--secure-aggregation") if settings.secure_aggregation else (1, "")


def silos_clip(settings: FederationSettings) -> bool:
    """Whether silos clip their own updates, as they must if they mask them or add the noise."""
    return settings.secure_aggregation or settings.noise_at == "silos"


def run_config_fields(settings: FederationSettings) -> dict[str, Any]:
    """The fields of the `RunConfig` that these settings decide."""
    fields: dict[str, Any] = {}
    if settings.secure_aggregation:
        fields["secure_range"] = settings.secure_range
    if settings.update_clip and silos_clip(settings):
        own_noise = settings.update_noise if settings.noise_at == "silos" else None
        fields["clipping"] = Clipping(
            norm=settings.update_clip, private=bool(settings.update_noise), noise=own_noise
        )
    for way, kind in [
        ("packed_updates", settings.compress_updates),
        ("packed_models", settings.compress_models or settings.compress_updates),
    ]:
        if kind != "none":
            fields[way] = CompressionConfig(kind=kind, share=settings.topk_share)
    if fields:
        fields["protocol"] = EXTENDED_PROTOCOL
    unweighted = settings.update_noise or settings.robust
    return fields | {"weighting": "uniform" if unweighted else settings.weighting}


def summary(settings: FederationSettings) -> list[str]:
    """A phrase for each measure that is switched on."""
    said = {
        "secure aggregation": settings.secure_aggregation,
        f"DP-SGD with noise {settings.sample_noise}": settings.sample_noise,
        f"updates clipped at {settings.update_clip}": settings.update_clip,
        f"noise {settings.update_noise} at the {settings.noise_at}": settings.update_noise,
        f"{settings.robust} against {settings.faulty_silos} faulty": settings.robust,
    }
    return [words for words, is_on in said.items() if is_on]
