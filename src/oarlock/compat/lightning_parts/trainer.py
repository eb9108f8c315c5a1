"""`self.trainer`: what a LightningModule may read of its Trainer, answered from Oarlock's run."""

import math
from types import SimpleNamespace
from typing import Any

from oarlock.config.training import Settings
from oarlock.errors import BadInput


class PlainRun:
    """Stands for the run where no Oarlock trainer drives the task: in `verify`'s plain loop, and in the planner."""

    epochs_missed = 0
    world = SimpleNamespace(rank=0, hosts=[None], device=None)

    def __init__(self, total_steps: int | None, steps_per_epoch: int | None, settings: Settings) -> None:
        self.total_steps, self.settings, self._steps = total_steps, settings, 0
        self.loaders = SimpleNamespace(steps_per_epoch=steps_per_epoch)
        self.optimizers = SimpleNamespace(optimizers=[])

    def count_step(self) -> None:
        self._steps += 1

    @property
    def state(self) -> SimpleNamespace:
        done, within = divmod(self._steps, self.loaders.steps_per_epoch or self._steps + 1)
        return SimpleNamespace(
            steps=self._steps, epochs_done=done, steps_in_epoch=within, epoch=done + (within > 0)
        )


class TrainerView:
    """The module's `self.trainer`. Without a run, as in an evaluation, it reports step 0 on one process."""

    sanity_checking = fast_dev_run = barebones = False
    accumulate_grad_batches = 1
    logger = progress_bar_callback = None
    loggers = ()

    def __init__(self, datamodule: Any) -> None:
        self.datamodule, self.split = datamodule, "train"
        self._run: Any = None
        self.scored_batch = 0

    def follow(self, run: Any) -> None:
        self._run = run

    @property
    def run(self) -> Any:
        return self._run

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise BadInput(
            f"the module uses self.trainer.{name}, which Oarlock lacks, since no Lightning Trainer runs"
        )

    def _begun(self, name: str) -> Any:
        if self._run is None:
            raise BadInput(f"self.trainer.{name} is known only in training, from configure_optimizers() on")
        return self._run

    @property
    def training(self) -> bool:
        return self.split == "train"

    @property
    def validating(self) -> bool:
        return self.split == "val"

    @property
    def testing(self) -> bool:
        return self.split == "test"

    @property
    def predicting(self) -> bool:
        return self.split == "predict"

    @property
    def global_step(self) -> int:
        return self._run.state.steps if self._run else 0

    @property
    def current_epoch(self) -> int:
        """The epoch, from 0. A validation belongs to the epoch that it ends."""
        if self._run is None:
            return 0
        state = self._run.state
        return int(
            self._run.epochs_missed + (state.epochs_done if self.training else max(0, state.epoch - 1))
        )

    @property
    def batch_idx(self) -> int:
        return self._run.state.steps_in_epoch if self._run and self.training else self.scored_batch

    @property
    def steps_per_epoch(self) -> int | None:
        return self._run.loaders.steps_per_epoch if self._run else None

    @property
    def num_training_batches(self) -> float:
        return self._begun("num_training_batches").loaders.steps_per_epoch or math.inf

    @property
    def estimated_stepping_batches(self) -> float:
        return self._begun("estimated_stepping_batches").total_steps or math.inf

    @property
    def max_steps(self) -> int:
        return self._begun("max_steps").settings.steps or -1

    @property
    def max_epochs(self) -> int:
        settings = self._begun("max_epochs").settings
        return -1 if settings.steps else settings.epochs or 1

    @property
    def global_rank(self) -> int:
        return self._run.world.rank if self._run else 0

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    @property
    def local_rank(self) -> int:
        hosts = self._run.world.hosts if self._run else [None]
        return hosts[: self.global_rank].count(hosts[self.global_rank])

    @property
    def device(self) -> Any:
        return self._run.world.device if self._run else None

    @property
    def optimizers(self) -> Any:
        """The run's optimizers, to read only: Oarlock refuses a step that the module takes itself."""
        return self._begun("optimizers").optimizers.optimizers

    def optimizer(self, use_pl_optimizer: bool = True) -> Any:
        """The module's `optimizers()`."""
        return self.optimizers[0]

    def check_monitor(self, name: str, mode: str) -> None:
        """Refuse a `monitor` other than `--best-metric`, which is what ReduceLROnPlateau gets here."""
        rule, wanted = self._run.settings.best_metric if self._run else None, f"{name}:{mode}"
        if rule not in (None, wanted) and not (
            rule == "loss:min" and mode == "min" and "loss" in name.lower()
        ):
            raise BadInput(f"ReduceLROnPlateau monitors {name}; add --best-metric {wanted}")
