"""Set a task up on this rank: resolve its settings, open its data, and build and parallelize its model.

That is all that scoring, predicting and exporting need. `Trainer` adds what training needs.
"""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from oarlock import torch_private
from oarlock.checkpoint import export, hugging_face, preprocessing, weights
from oarlock.comm import host
from oarlock.comm import world as worlds
from oarlock.comm.api import scope
from oarlock.comm.group import Group
from oarlock.comm.world import World
from oarlock.compat import lightning
from oarlock.config.layout import AUTO, Layout
from oarlock.data.batch import Batch, to_device
from oarlock.data.order import Batching
from oarlock.errors import BadInput, listing, must_fit
from oarlock.parallel import precision
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.parallelize import Options, parallelize
from oarlock.parallel.pipeline.runtime import Example
from oarlock.parallel.precision import PrecisionPolicy
from oarlock.parallel.spec import build_model, in_evaluation_mode
from oarlock.task import Mean, Splits, Task
from oarlock.training import backends, consistency, layout_options
from oarlock.training.class_names import ClassNames
from oarlock.training.evaluate import WholeSets, evaluate
from oarlock.training.executors.pipeline import PipelineExecutor
from oarlock.training.executors.sequential import Executor
from oarlock.training.executors.towers import TowerExecutor
from oarlock.training.forward import forward_loss_of
from oarlock.training.frozen_weights import FrozenWeights
from oarlock.training.loaders import Loader, Loaders
from oarlock.training.logging.profiler import Profiler
from oarlock.training.metrics import ScalarReducer, perplexity
from oarlock.training.predict import Rows, predictions
from oarlock.training.privacy import account, gradients
from oarlock.training.reports import Report
from oarlock.training.resolved_config import ResolvedConfig, defaults_of
from oarlock.training.state import TrainState
from oarlock.training.weight_loading import WeightLoader

_SMALLER_MODEL = (
    'make it smaller, or build it under torch.device("meta") and shard it over several ranks (--nproc) with '
    "--layout zero=3"
)


@dataclass(frozen=True)
class Scoring:
    """What an evaluator is for, if no run will train its model."""

    splits: Sequence[str] = ("val",)
    """It reads the first of these that the task has."""
    predicts: bool = False
    untrained: bool = False
    """No trained weights will be loaded."""


class Evaluator:
    def __init__(
        self,
        task: Task,
        config: ResolvedConfig,
        world: World,
        weights_follow: bool = False,
        scoring: Scoring | None = None,
    ) -> None:
        """With `weights_follow`, the caller will load all weights."""
        self.task, self.config, self.settings, self.world = task, config, config.settings, world
        self.state = TrainState(loss_scale=self.settings.loss_scale)
        if self.settings.layout == AUTO:
            raise BadInput(
                "--layout auto is for oarlock train; here, give the layout that oarlock plan prints"
            )
        self.mesh = Mesh(world, Layout.parse(self.settings.layout))
        weights_follow |= bool(scoring and not scoring.untrained)
        weights_follow |= bool(self.settings.init_from and not self.settings.init_partial)
        self._options = layout_options.of(self.settings, config.explicit, self.mesh, weights_follow, task)
        self._scoring, self._scores_only = scoring, scoring is not None
        self.with_tallies = False
        """Whether `evaluate` fills `Report.tallies`."""
        self._between_batches: Callable[[], None] = lambda: None
        self._check_settings()
        backends.check(self.settings, world.device)
        with ExitStack() as self._cleanup:
            self._cleanup.enter_context(worlds.in_use())
            self._tune_process()
            self.profiler = Profiler(self.mesh)
            self._cleanup.callback(self.profiler.close)
            self.scope = self._cleanup.enter_context(scope.entered(scope.Scope(self.mesh.data)))
            with must_fit("the model", _SMALLER_MODEL):
                self._parallelize(self._build(), self._options)
            self.class_names = ClassNames(task, self.loaders, self.model.spec.shapes, world.say_once)
            self.frozen = FrozenWeights(self.model, world, self._weights.quantized)
            self._cleanup = self._cleanup.pop_all()

    def _check_settings(self) -> None:
        explicit, layout = self.config.explicit, self.mesh.layout
        if not self._scores_only:
            account.check_settings(self.settings, explicit, layout)
        if "bucket_mb" in explicit and layout.zero >= 2:
            self.world.say_once(
                "zero=2 and zero=3 reduce block by block; --bucket-mb applies only to what they replicate"
            )
        if layout.pp > 1 and type(self.task).forward is not Task.forward:
            raise BadInput("a pipeline cannot run the task's own forward(); use inputs(), or --layout zero=3")

    def _tune_process(self) -> None:
        self._cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        self._cleanup.enter_context(backends.configured(self.settings, self.config.explicit))
        host.share_cores(self.world.local_size, self.settings.threads, self.world.cores)
        if self.mesh.policy.tune_allocator:
            host.return_freed_memory(smallest=1 << 20)
            self._cleanup.callback(host.return_freed_memory)
        if self.world.device.type == "cuda":
            # The current device is each thread's own, and the world may be from an earlier job.
            torch.cuda.set_device(self.world.device)
        elif self.settings.offload:
            self.world.say_once("--offload saves nothing on a CPU, whose memory is the host's")

    def _build(self) -> nn.Module:
        """Build the plain model, and then what depends on it: the precision, the batch sizes and the loaders."""
        settings, world = self.settings, self.world
        model = build_model(self.task, settings.seed, world.device)
        if world.size > 1:
            _unshare(model)
        if any(
            kind.__module__.startswith("keras.") for each in model.modules() for kind in type(each).__mro__
        ):
            world.say_once(
                "warning: Keras layers ignore train(), and ranks do not share their statistics; "
                "wrap them in oarlock.compat.keras.KerasModule"
            )
        batch_norm = any(isinstance(module, torch_private.BatchNorm) for module in model.modules())
        if settings.sync_batch_norm and not batch_norm:
            world.say_once("the model has no BatchNorm for --sync-batch-norm to act on")
        resolved = self.config.resolve(
            self.mesh, precision.own_precision(model), least_micro_batch=1 + batch_norm
        )
        backends.check_precision(settings, resolved.precision)
        batching = Batching(resolved.batch_size, resolved.micro_batch_size, settings.drop_last, batch_norm)
        self.loaders = Loaders(self.task, settings, self.mesh, batching)
        self._cleanup.callback(self.loaders.close)
        has_state = type(self.task).preprocessing_state is not Task.preprocessing_state
        if self._scoring and self._scoring.untrained and has_state:
            self.loaders.dataset("train")  # as in training, where the task may fit that state
        self.half_tensors = {} if settings.precision in ("fp32", "fp64") else precision.half_tensors(model)
        """Those that `model()` made in half precision, with their dtypes."""
        self.precision = PrecisionPolicy.of(resolved.precision)
        self.precision.cast(model)
        self._assets = hugging_face.assets_of(
            model, self.task.save_assets if world.rank == 0 else lambda _: None, world.say_once
        )
        self._weights = WeightLoader(
            model, self._assets, world, lambda: defaults_of(self.task).get("init_from")
        )
        if not self._scores_only and (parts := in_evaluation_mode(model)):
            world.say_once(
                f"{listing(parts)} will stay in evaluation mode while training, without dropout or batch statistics; "
                "if that is not meant, call .train() on the model in model()"
            )
        if settings.sample_noise and not self._scores_only:
            gradients.check_model(model)
            if self.precision.scales_loss:
                raise BadInput("--amp is fp16 on this GPU, which DP-SGD cannot go with; leave it out")
        return model

    def _parallelize(self, module: nn.Module, options: Options) -> None:
        collectives: list[bool] = []
        splits = self.task.splits(module) or Splits()
        if not isinstance(splits, Splits):
            raise BadInput(f"splits() should return oarlock.Splits, not {type(splits).__name__}")
        self.model = model = parallelize(
            module, splits, self.mesh, self.precision, options, lambda: self._example(module, collectives)
        )
        self._cleanup.callback(model.close)
        if self.mesh.policy.tune_convolutions:
            self._cleanup.enter_context(model.kernel_search.running())
        self.forward_loss = forward_loss_of(self.task, model, is_private=bool(self.settings.sample_noise))
        self.executor = self._executor(lockstep=any(self.world.everyone.announce(bool(collectives))()))
        self._reducer = ScalarReducer(self.mesh)

    def _example(self, model: nn.Module, collectives: list[bool]) -> Example | None:
        """For a pipeline's trace. It runs on this rank alone, and notes in `collectives` if the task has any."""
        split = self.scored_split() if self._scoring else "train"
        if self._scoring and not self.loaders.of(split):
            raise BadInput(
                f'there is nothing to read: dataset("{split}") returned None; choose another with --split'
            )
        may_lack_labels = self._scoring and self._scoring.predicts and split not in ("train", "val")
        if (data := self.loaders.example(split)) is None:
            return None
        data = to_device(data, torch.device("cpu"), self.precision.master)
        alone = scope.Scope(Group(), before_collective=lambda: collectives.append(True))

        def forward() -> Any:
            with scope.entered(alone):
                return self.task.forward(model, data)

        def score(output: Any) -> Any:
            if may_lack_labels:
                return output
            with scope.entered(alone):
                loss = self.task.loss(output, data)
            return loss.total if isinstance(loss, Mean) else loss

        return Example(forward, score)

    def _executor(self, lockstep: bool) -> Executor:
        common = (self.model, self.mesh, self.scope, self.profiler, lockstep)
        if self.model.pipeline:
            return PipelineExecutor(*common, self.task, self._options.gpipe)
        return TowerExecutor(*common) if self.model.towers else Executor(*common)

    def scored_split(self) -> str:
        assert self._scoring
        *preferred, last = self._scoring.splits
        return next((split for split in preferred if self.loaders.dataset(split) is not None), last)

    def evaluate(self, most_batches: int | None = None, split: str = "val") -> Report | None:
        """Evaluate a split. None if the task has none of that name."""
        consistency.take(self.world.everyone, "evaluate()")
        if (loader := self.loaders.for_scoring(split)) is None:
            return None
        self.class_names.check_scored(split)
        self._before_scoring()
        if most_batches is None and isinstance(self.task, lightning.LightningTask) and split != "train":
            report = self._score_as_lightning(self.task, split, loader)
        else:
            report = self._score(itertools.islice(self._batches_of(loader), most_batches))
        if self.task.reports_perplexity:
            report.metrics.setdefault("perplexity", perplexity(report.loss))
        return replace(report, split=split)

    def _score(self, batches: Iterable[Batch], is_repeat: bool = False) -> Report:
        scoring = self.executor, self.forward_loss, self._reducer, self.mesh, self.state
        return evaluate(batches, *scoring, self.settings.seed, is_repeat, self.with_tallies)

    def _score_as_lightning(self, task: lightning.LightningTask, split: str, loader: Loader) -> Report:
        if found := lightning.scoring_hooks(task, split):
            hooks, batch_size = found
            batches = self._batches_of(self.loaders.undivided(split, batch_size))
            with closing(hooks.around(split, batches)) as hooked:
                report = self._score(hooked, is_repeat=self.mesh.data.rank > 0)
            hooks.check(split, everyones := self.world.everyone.all_gather_json(hooks.figures))
            report.metrics.update(everyones[0])
        else:
            report = self._score(self._batches_of(loader))
        if name := lightning.name_of_loss(task, split, report.metrics, bool(report.counts.get("loss"))):
            counts = report.counts | {"loss": report.counts.get(name, report.samples)}
            return replace(report, loss=report.metrics[name], counts=counts)
        return report

    def _batches_of(self, loader: Loader) -> Iterator[Batch]:
        for batch in loader.epoch(0):
            yield batch
            if not batch.ends_epoch:
                self._between_batches()

    @contextmanager
    def interruptible(self, check: Callable[[], None]) -> Iterator[None]:
        """Within it, all ranks call `check` between the batches of `evaluate`. It raises to give the rest up."""
        earlier, self._between_batches = self._between_batches, check
        try:
            yield
        finally:
            self._between_batches = earlier

    def metric_names(self, wanted: str) -> set[str]:
        """The names of the validation metrics, up to the first batch with `wanted`. All ranks call it together."""
        names = {"loss", "perplexity"} if self.task.reports_perplexity else {"loss"}
        if lightning.scoring_hooks(self.task, "val"):
            return names | {wanted}  # a look ahead would leave its traces in the module
        whole_sets = WholeSets()
        with self.loaders.look_ahead("val") as loader, self.executor.evaluating():
            for batch in self._batches_of(loader):
                key = (self.settings.seed, "val", batch.number)
                losses = list(self.executor.forward_only(batch, self.forward_loss, key))
                mine = [name for _, loss in losses for name in loss.metrics]
                names.update(*self.world.everyone.all_gather_json(mine))
                if wanted in names:
                    return names
                for micro, loss in losses:
                    if self.mesh.reports and micro.samples:
                        whole_sets.add((batch.number, micro.index), loss.metrics)
        # A WholeSet that returns several values names them only once it has all samples.
        return names | whole_sets.results(self.world.everyone).keys()

    def predict(self, data: Any) -> Generator[Rows, None, None]:
        """The predictions of each micro-batch, on every rank. `data` is a split's name, or a dataset."""
        consistency.take(self.world.everyone, "predict()")
        self._before_scoring()
        return predictions(
            self.loaders.for_prediction(data), self.executor, self.task, self.mesh, self.settings.seed
        )

    def load_weights(self, stored: weights.Weights, in_part: bool = False, advice: str = "") -> list[str]:
        """Load stored weights. Returns the keys that kept their values, which only `in_part` allows."""
        if not in_part:
            shapes = {key: shape for key, (_, shape) in stored.tensors.specs.items()}
            self.model.reshape_buffers(shapes, any_module=stored.path.is_dir() and not stored.pretrained)
        kept = self._weights.load(
            self.model.state(), stored, self.class_names, in_part, advice, self.settings.init_from
        )
        if not self._scores_only:
            self.frozen.loaded(self._weights.read)
        if self._scores_only:
            self.class_names.loaded = stored
        self.model.load_extra_state(stored.extra)
        return kept

    def load_first_weights(self) -> None:
        """Load the weights that `init_from` names, if any."""
        path, in_part, world = self.settings.init_from, self.settings.init_partial, self.world
        if path is None:
            if in_part:
                raise BadInput("--init-partial applies to --init-from; add that, or leave it out")
            if not self._options.weights_follow:
                self._weights.check_without_file()
                self.frozen.loaded({})
            return
        if kept := self.load_weights(self._weights.open(path), in_part, "; --init-partial loads what fits"):
            world.say(f"{listing(kept, 8)} did not come from {path}, and keep their initial values")

    def load_base(self) -> bool:
        """For a silo: load the weights that the task itself starts from. False if it has none."""
        if path := defaults_of(self.task).get("init_from"):
            self.load_weights(self._weights.open(path), in_part=True)
        return bool(path) or not self._weights.has_empty_frozen

    @property
    def assets(self) -> hugging_face.Assets | None:
        """A Hugging Face model's other files. The task is searched late, as it may load its tokenizer with its data."""
        if self._assets and self.world.rank == 0:
            self._assets = self._assets.with_preprocessors_of(self.task, self.model.module)
        return self._assets

    def export(self, path: Path, metadata: Mapping[str, str] | None = None) -> None:
        """Write the plain model's weights."""
        consistency.take(self.world.everyone, "export()")
        self._before_writing()
        notes = weights.metadata_for(self.class_names.to_store(), preprocessing.of_task(self.task))
        metadata = {**(metadata or {}), **notes}
        state = self.model.state()
        self.frozen.keep_source(path)
        if not self.task.exports_frozen and path.suffix == ".safetensors":
            state, references = self.frozen.left_out(state, path, is_checkpoint=False)
            metadata |= weights.metadata_of(references, state.aliases)
        export.export_live(state, self.world.everyone, path, metadata, self.assets)

    def _before_scoring(self) -> None:
        """Runs before evaluation and prediction."""

    def _before_writing(self) -> None:
        """Runs before anything that training has made is written."""

    def close(self) -> None:
        self._cleanup.close()


def _unshare(model: nn.Module) -> None:
    """Copy weights out of shared memory, in which a ready-made model reaches spawned ranks."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_cpu and tensor.layout == torch.strided and tensor.is_shared():
            tensor.data = tensor.data.clone()
