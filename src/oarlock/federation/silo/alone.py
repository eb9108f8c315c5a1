"""`--baselines`: train without the federation, for as long as it did and from the same initial weights.

It is one continuous training with the run's settings, without noise or a strategy's silo side. It is scored after each
round's steps, so that its best is chosen as the federation's is. Only scores leave the silo.
"""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path

from oarlock.checkpoint.files import writing
from oarlock.config.training import PrivacySettings
from oarlock.federation import stored
from oarlock.federation.best import best_of
from oarlock.federation.flat_files import FlatFile
from oarlock.federation.metrics import metrics_line
from oarlock.federation.plan import RunConfig
from oarlock.federation.protocol import Baseline, Metrics, Score
from oarlock.federation.silo.learner import LOCAL, UPDATE, Files, Learner


@dataclass(frozen=True)
class TrainedAlone:
    scores: Baseline
    last: Files
    best: Files


def plan_for(run_config: RunConfig) -> RunConfig:
    without_noise = {
        layer: {name: value for name, value in values.items() if name not in PrivacySettings.model_fields}
        for layer, values in (("given", run_config.given), ("defaults", run_config.defaults))
    }
    unused = dict.fromkeys(("strategy", "secure_range", "clipping", "packed_updates", "packed_models"))
    plain = {"local_rule": "plain", "prox_mu": 0.0, "keep_optimizer": True, "weighting": "uniform"}
    return run_config.model_copy(update=without_noise | unused | plain)


def train_alone(
    learner: Learner, run_config: RunConfig, first: Files, rounds: int, parent: Path
) -> TrainedAlone:
    """Work in a folder in `parent`, and resume from what is there. The learner must be prepared anew afterwards."""
    plan, lines, scores = plan_for(run_config), list[stored.JsonLine](), dict[int, Metrics]()
    rule = str((plan.study.settings if plan.study else {}).get("best_metric", "loss:min"))
    key = hashlib.sha256(f"{plan.digest} {rule}".encode(errors="replace")).hexdigest()
    folder, done, best = parent / f"alone-{key[:16]}", 0, 0

    def files(number: int) -> Files:
        own = {"model": str(folder / str(number) / UPDATE), "local": str(folder / str(number) / LOCAL)}
        return {kind: own.get(kind, path) for kind, path in first.items()} if number else first

    # After a rewind, the models that are wanted may be gone.
    is_too_far = (folder / f"{rounds + 1}.json").exists()
    for other in parent.glob("alone-*"):
        if other != folder or is_too_far:
            shutil.rmtree(other, ignore_errors=True)
    learner.prepare(plan, "train alone")
    for number in range(1, rounds + 1):
        if not (record := folder / f"{number}.json").exists():
            with writing(folder):
                (folder / str(number)).mkdir(parents=True, exist_ok=True)
            for earlier in {*range(1, number - 1)} - {best}:
                shutil.rmtree(folder / str(earlier), ignore_errors=True)
            before = str(folder / str(done)) if done else None
            if learner.train(files(done), number, before, str(folder / str(number))).failure:
                break
            with writing(folder):
                FlatFile(folder / str(number) / UPDATE).sync()  # the next round starts from it
            stored.write(record, Score(model=number, figures=learner.score(files(number))))
        if figures := stored.read(record, Score, "a score of training alone").figures:
            scores[number] = figures.model_copy(update={"tallies": {}})
            lines.append({"on": "silos", "round": number, **metrics_line(figures)})
        done, best = number, found.round if (found := best_of(lines, rule)) else number
    baseline = Baseline(rounds=rounds, last=scores.get(done), best=scores.get(best), best_round=best)
    return TrainedAlone(baseline, files(done), files(best))
