"""Silos that behave like FedML's clients: on another partition each round, or training through a `ClientTrainer`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.distributed import ProcessGroup
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from oarlock import seeds
from oarlock.compat.fedml import config
from oarlock.config import resolve
from oarlock.config.federation import SimulationSettings
from oarlock.config.training import Values
from oarlock.errors import BadInput
from oarlock.federation import contract, rounds
from oarlock.federation.fedml import classes
from oarlock.federation.partitions import Partition
from oarlock.federation.pki.roster import numbered_silos
from oarlock.federation.plan import RunConfig
from oarlock.federation.protocol import Metrics, TrainResult
from oarlock.federation.silo.learner import UPDATE, Files, Prepared
from oarlock.federation.silo.task_learner import TaskLearner
from oarlock.federation.silo.task_scorer import Placement
from oarlock.task import Task


def learner_for(
    extra: Values,
    task: Task,
    arguments: contract.Arguments,
    run_config: RunConfig,
    placement: Placement,
    *more: Any,
) -> TaskLearner:
    """A `TaskLearner` that follows FedML's settings, or the partitions, in `extra`."""
    if "cf" in extra and "rank" in extra:
        own = resolve.layered(placement.settings, config.own_recipe(extra["cf"], extra["rank"]))
        placement = replace(placement, settings=own)
    kind = _TrainerLearner if "trainer" in extra else _RotatingLearner
    return kind(extra, task, arguments, run_config, placement, *more)


class _RotatingLearner(TaskLearner):
    """With `--rank` and partitions, trains on whichever partition is sampled for that rank in each round."""

    def __init__(self, extra: Values, *of_a_learner: Any) -> None:
        self._extra = extra
        self._partition: Partition | None = None
        self._parts = SimulationSettings(**resolve.only(extra, resolve.names(SimulationSettings)))
        self._rotates = "rank" in extra and bool(self._parts.model_fields_set)
        if "rank" in extra and not (self._rotates or extra.keys() & {"cf", "trainer"}):
            raise BadInput("--rank applies to --cf, --trainer or --partitions; add one, or leave it out")
        if self._rotates and not 1 <= extra["rank"] <= self._parts.silo_count:
            raise BadInput(
                f"--rank should be from 1 to {self._parts.silo_count}, the silos of a round; 0 is the coordinator"
            )
        super().__init__(*of_a_learner)

    def _rotate(self, number: int) -> None:
        """Switch to the partition that a simulation would give the silo of this rank in round `number`."""
        prepared, parts = self._trainer, self._parts
        names = numbered_silos(parts.partitions or parts.silo_count)
        self._partition = self._partition or Partition(parts.partition, len(names), prepared.settings.seed)
        chosen = rounds.select(names, parts.silo_count, prepared.settings.seed, number)[
            self._extra["rank"] - 1
        ]
        part = partial(self._partition.part, names.index(chosen))
        prepared.loaders.close()
        self.become(self._silo, lambda split, dataset: part(split, dataset) if split == "train" else None)

    def describe(self) -> Prepared:
        prepared = super().describe()
        if self._rotates and prepared.sampling:
            raise BadInput(
                "DP-SGD counts on a silo's data staying the same; leave out --rank, or the partitions"
            )
        if self._rotates:
            self._rotate(1)
        return prepared.model_copy(update={"scores": prepared.scores and not self._rotates})

    def train(
        self, files: Files, number: int, before: str | None, folder: str, is_dry: bool = False
    ) -> TrainResult:
        if self._rotates:
            self._rotate(number)
        return self._train(files, number, before, folder, is_dry)

    def _train(self, files: Files, number: int, before: str | None, folder: str, is_dry: bool) -> TrainResult:
        return super().train(files, number, before, folder, is_dry)


class _TrainerLearner(_RotatingLearner):
    """Trains through the user's `ClientTrainer`, on a plain copy of the model.

    The task still supplies the model and the data, and does the evaluation.
    """

    def _set_up(self) -> None:
        super()._set_up()
        prepared, sent = self._trainer, self._run_config
        for unmet, what in [
            (sent.silo_side != "plain", sent.silo_side),
            (sent.first_local, "--keep-local"),
            (sent.privacy.sample_noise, "--sample-noise"),
            (sent.local_steps, "--local-steps"),
            (
                prepared.settings.layout or prepared.settings.compress or prepared.settings.towers,
                "--layout, --compress or --towers",
            ),
            (prepared.config.resolved.precision in ("bf16", "fp16"), "half precision"),
        ]:
            if unmet:
                raise BadInput(
                    f"a --trainer takes its own steps, under plain DDP, so it cannot follow {what}"
                )
        model = classes.plain_model(prepared).to(next(prepared.model.module.parameters()).dtype)
        # DDP crashes on the default group, which is wrapped in checks.
        group = prepared.world.plain_group("trainer", [range(prepared.world.size)]).process_group
        self._model = MovableDDP(model, group) if group else model
        self._trainers: dict[str, tuple[Any, SimpleNamespace]] = {}

    def _loader(self, split: str, number: int) -> "DataLoader[Any] | None":
        prepared = self._trainer
        if (dataset := prepared.loaders.dataset(split)) is None:
            return None
        if isinstance(dataset, IterableDataset):
            raise BadInput("a --trainer needs a dataset with a length, to divide and to weigh")
        shuffles, ranks = split == "train" and prepared.settings.shuffle, prepared.world.size
        seed = seeds.derive(prepared.settings.seed, "silo", self._silo, number) % 2**32
        sampler: Any = _Reshuffled(dataset, ranks, prepared.world.rank, shuffles, seed)
        size = prepared.settings.batch_size_per_rank or -(-prepared.settings.batch_size // ranks)
        return DataLoader(
            dataset,
            size,
            sampler=sampler,
            collate_fn=prepared.task.collate,
            num_workers=prepared.settings.workers or 0,
        )

    def _client_trainer(self) -> tuple[Any, SimpleNamespace]:
        """The current silo's trainer and `args`. A simulation's worker keeps a pair for each silo that it has been."""
        if self._silo not in self._trainers:
            number = self._silo.rpartition("-")[2]
            rank = self._extra.get("rank") or (int(number) if number.isdecimal() else 1)
            of_rounds = {"comm_round": self._run_config.rounds, "epochs": self._run_config.local_epochs or 1}
            args = classes.arguments(self._trainer, self._extra, rank, **of_rounds)
            trainer = classes.find("trainer", self._extra["trainer"])(self._model, args)
            classes.call(trainer, "set_id", rank - 1)
            self._trainers[self._silo] = trainer, args
        return self._trainers[self._silo]

    def _train(self, files: Files, number: int, before: str | None, folder: str, is_dry: bool) -> TrainResult:
        prepared, (trainer, args), schema = self._trainer, self._client_trainer(), self._run_config.outline
        device, prefix = prepared.world.device, "module." * (prepared.world.size > 1)
        data = self._loader("train", number)
        test_data = self._loader("val", number)
        size = prepared.loaders.train_samples or 0
        args.round_idx, tests = number - 1, str(getattr(args, "test_on_clients", "no"))
        with seeds.seeded(
            seeds.derive(prepared.settings.seed, "silo", self._silo, number, prepared.world.rank), device
        ):
            classes.call(trainer, "update_dataset", data, test_data, size)
            trainer.set_model_params(classes.state_in(files, schema, prefix))
            if test_data and tests in ("after_aggregation", "both"):
                classes.call(trainer, "test", test_data, device, args)
            classes.call(trainer, "on_before_local_training", data, device, args)
            trainer.train(data, device, args)
            classes.call(trainer, "on_after_local_training", data, device, args)
            if test_data and tests in ("before_aggregation", "both"):
                classes.call(trainer, "test", test_data, device, args)
            state = trainer.get_model_params()
        prepared.world.on_first_rank(lambda: classes.write_state(state, schema, Path(folder, UPDATE), prefix))
        # FedML's examples move the model to the CPU to read it.
        self._model.to(device)
        samples = size * getattr(args, "epochs", 1)
        return TrainResult(size=size, counted=samples, figures=Metrics(samples=samples, means={}))


class _Reshuffled(DistributedSampler[int]):
    """Reshuffles on every pass, since FedML's trainers do not call `set_epoch`."""

    def __iter__(self) -> Any:
        self.epoch += 1
        return super().__iter__()


def _accumulator(model: nn.Module) -> Node | None:
    return next((get_gradient_edge(each).node for each in model.parameters() if each.requires_grad), None)


class MovableDDP(nn.parallel.DistributedDataParallel):
    """DDP that survives the model's leaving its device and coming back, as it does in FedML's `get_model_params`."""

    def __init__(self, module: nn.Module, group: ProcessGroup) -> None:
        super().__init__(module, process_group=group)
        self._hooked = _accumulator(module)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        # A move replaces the gradient accumulators that DDP has hooked, and the ranks would silently train apart.
        if torch.is_grad_enabled() and _accumulator(self.module) is not self._hooked:
            MovableDDP.__init__(self, self.module, self.process_group)
            self.training = self.module.training
        return super().forward(*inputs, **named)
