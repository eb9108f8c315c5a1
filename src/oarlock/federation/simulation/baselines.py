"""What only a simulation can compare with: training on all the data together, and each silo's model on the others'."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from oarlock.errors import OarlockError
from oarlock.federation.coordinator.aggregation import MODEL
from oarlock.federation.coordinator.baselines import Baselines
from oarlock.federation.coordinator.store import ClosedRound, Store
from oarlock.federation.metrics import format_metrics, metrics_line
from oarlock.federation.plan import RunConfig
from oarlock.federation.silo import alone
from oarlock.federation.silo.learner import Files, Learner
from oarlock.launch import api


def add_pooled_and_cross_site(
    store: Store,
    plan: RunConfig,
    last: ClosedRound,
    silos: Mapping[str, tuple[Learner, Path]],
    pooled: Learner,
) -> None:
    """Compute and save both baselines. `silos` has each one's learner, and the folder where it trained alone."""
    baselines, model = Baselines(store.folder, last.model.digest, last.number), store.round_folder(0) / MODEL
    if baselines.has_pooled or not (last.number and model.exists()):
        return
    first = store.files(model, plan)
    scorers = {
        silo: each
        for silo, each in silos.items()
        if each[0].prepare(alone.plan_for(plan), "train alone").scores
    }

    def at_each_silo(files: Files) -> dict[str, Any]:
        with ThreadPoolExecutor() as pool:
            found = pool.map(lambda each: each[0].score(files), scorers.values())
        return {silo: metrics_line(metrics) for silo, metrics in zip(scorers, found, strict=True) if metrics}

    cross = {
        silo: at_each_silo(alone.train_alone(learner, plan, first, last.number, folder).best)
        for silo, (learner, folder) in scorers.items()
    }
    baselines.add_pooled(
        _pooled(store, plan, last.number, len(silos), pooled, at_each_silo) if scorers else None, cross
    )


def _pooled(
    store: Store,
    plan: RunConfig,
    rounds: int,
    silos: int,
    learner: Learner,
    at_each_silo: Callable[[Files], dict[str, Any]],
) -> dict[str, Any] | None:
    print("Training on all the data together, to compare", flush=True)
    # As many steps as all the silos took.
    together = plan.model_copy(update={"local_steps": plan.local_steps and plan.local_steps * silos})
    first = store.files(store.round_folder(0) / MODEL, plan)
    try:
        trained = alone.train_alone(learner, together, first, rounds, store.folder / "pooled")
    except OarlockError as error:
        api.say(
            f"the task cannot train on the silos' data together, so the report has no such model: {error}"
        )
        return None
    if not ((last := trained.scores.last) and (best := trained.scores.best)):
        return None
    print(
        f"Pooled, at its best in round {trained.scores.best_round}: {format_metrics(metrics_line(best))}",
        flush=True,
    )
    return {
        "last": at_each_silo(trained.last),
        "best": at_each_silo(trained.best),
        "best_round": trained.scores.best_round,
        "overall": {"last": metrics_line(last), "best": metrics_line(best)},
    }
