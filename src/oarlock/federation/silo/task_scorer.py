"""Set a `Task` up for a run in a silo, score models with it, and export them. task_learner.py adds the training.

Every rank of the silo makes each call.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock import seeds
from oarlock.checkpoint import preprocessing
from oarlock.checkpoint.tensor_files import TensorFiles
from oarlock.comm.world import World
from oarlock.config import federation, resolve
from oarlock.config.training import Values
from oarlock.errors import BadInput, listing
from oarlock.federation import contract, local_tensors
from oarlock.federation.final_model import Export
from oarlock.federation.plan import RunConfig
from oarlock.federation.protocol import JoinRequest, Metrics, TrainResult
from oarlock.federation.silo import machine
from oarlock.federation.silo.learner import Files, Prepared
from oarlock.federation.task_model import load_tensors, schema_of, scored, write_tensors
from oarlock.task import Task
from oarlock.training import resolved_config
from oarlock.training.evaluator import Evaluator, Scoring
from oarlock.training.loaders import Narrowing
from oarlock.training.resolved_config import ResolvedConfig

_NOT_THE_SILOS = {
    *(federation.SHARED - {"micro_batch_size", "skip_bad_samples"}),
    *federation.BY_RANKS,
    *federation.NOT_FEDERATED,
    *federation.OF_THE_BEST,
    *("epochs", "steps", "init_from"),
}
"""For these, the `defaults()` of the silo's task do not count."""


@dataclass(frozen=True)
class Placement:
    """Where, and as which silo, a task runs."""

    settings: Values
    world: World
    silo: str
    narrow: Narrowing | None
    after_step: Callable[[], None]


def _shared(sent: Mapping[str, Any]) -> Values:
    """Validate the training settings that the coordinator sent, and drop the budgets, which the silo's loop keeps."""
    if unknown := sent.keys() - federation.SHARED:
        raise BadInput(
            f"the coordinator sets {min(unknown)!r}, which is not a setting that it decides; "
            "use its version of Oarlock"
        )
    values = resolve.checked(sent, "the coordinator")
    return {name: value for name, value in values.items() if name not in federation.OF_BUDGETS}


class TaskScorer:
    """The `RunLearner` of a silo that only evaluates."""

    _split = "val"
    """The split that it needs."""

    def __init__(
        self, task: Task, arguments: contract.Arguments, run_config: RunConfig, placement: Placement
    ) -> None:
        self._task, self._arguments, self._run_config, self._placement = (
            task,
            arguments,
            run_config,
            placement,
        )
        self._frozen: TensorFiles | None = None
        preprocessing.restore(task, run_config.preprocessing)
        self._evaluator = evaluator = self._build(self._config())
        try:
            evaluator.with_tallies = run_config.study is not None
            self._schema = schema_of(evaluator)
            # Quantised weights are never sent.
            if evaluator.frozen.quantized_count:
                evaluator.load_base()
            self.become(placement.silo, placement.narrow)
            self._set_up()
        except BaseException:
            self.close()
            raise

    def _config(self) -> ResolvedConfig:
        """The coordinator's training settings, with this silo's own for its hardware."""
        sent, own = self._run_config, resolved_config.defaults_of(self._task)
        length = (
            {"steps": sent.rounds * sent.local_steps}
            if sent.local_steps
            else {"epochs": sent.rounds * (sent.local_epochs or 1)}
        )
        explicit = resolve.layered(_shared(sent.given), self._placement.settings, length)
        defaults = resolve.layered(_shared(sent.defaults), resolve.only(own, own.keys() - _NOT_THE_SILOS))
        return ResolvedConfig(self._task, explicit, defaults=defaults)

    def _build(self, config: ResolvedConfig) -> Evaluator:
        return Evaluator(self._task, config, self._placement.world, weights_follow=True, scoring=Scoring())

    def _set_up(self) -> None:
        if self._evaluator.loaders.of("val") is None:
            raise BadInput('--evaluate-only needs validation data, and dataset("val") returned None')

    def _check_local(self) -> None:
        """The plan must keep local all that its own --keep-local names in this model."""
        sent, evaluator = self._run_config.outline.of("parameter", "buffer"), self._evaluator
        patterns = self._run_config.study and self._run_config.study.settings.get("keep_local")
        named = local_tensors.named_by(str(patterns or ""), self._schema, evaluator.model.spec.owner_of)
        if strays := [name for name in named if name in sent]:
            raise BadInput(
                f"--keep-local names {listing(strays)} here, which the coordinator would have sent; use its task"
            )
        if strays := [name for name in evaluator.model.spec.unsaved if name in sent]:
            evaluator.world.say_once(
                f"warning: the model's state_dict() leaves out {listing(strays)}, and yet this run sends that; "
                "a new run with --keep-local keeps it here"
            )

    def become(self, silo: str, narrow: Narrowing | None) -> None:
        self._silo = silo
        self._evaluator.loaders.reopen(seeds.derive(self._evaluator.settings.seed, "silo", silo), narrow)

    def describe(self) -> Prepared:
        evaluator, world = self._evaluator, self._evaluator.world
        scores, local = evaluator.loaders.of("val") is not None, self._run_config.outline.of("local")
        join_request = JoinRequest(
            outline=self._schema,
            system=machine.description(world.device),
            layout=f"{world.size} ranks, {evaluator.mesh.layout}" if world.size > 1 else "one process",
            lora_alpha=evaluator.assets.lora_alpha if evaluator.assets else None,
            task=local_tensors.identity_of(evaluator, self._arguments, self._split, local),
        )
        return Prepared(join=join_request, scores=scores)

    def write_frozen(self, path: str) -> bool:
        try:
            if self._frozen or not (self._evaluator.frozen.quantized_count or self._evaluator.load_base()):
                return False
        except BadInput:
            return False  # the task's init_from may lie only at the coordinator
        write_tensors(self._evaluator, self._schema.of("frozen"), Path(path))
        return True

    def _load(self, files: Files) -> TensorFiles:
        """Load the files into the model, and return the global model's tensors."""
        self._frozen = self._frozen or load_tensors(self._evaluator, files["frozen"])
        if "local" in files:
            load_tensors(self._evaluator, files["local"])
        return load_tensors(self._evaluator, files["model"])

    def score(self, files: Files) -> Metrics | None:
        self._load(files)
        with self._evaluator.interruptible(self._placement.after_step):
            return scored(self._evaluator)

    def train(
        self, files: Files, number: int, before: str | None, folder: str, is_dry: bool = False
    ) -> TrainResult:
        raise BadInput("this silo only evaluates")

    def publish(self, files: Files, path: str, notes: dict[str, str]) -> None:
        export = Export(files, self._run_config.outline, Path(path), notes)
        self._evaluator.world.on_first_rank(lambda: export.write_for(self._evaluator))

    def close(self) -> None:
        self._evaluator.close()
