"""Open a task's datasets when they are first needed, and iterate over the batches of a run."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset

from oarlock import seeds
from oarlock.comm.group import Group
from oarlock.config.training import Settings
from oarlock.data.batch import Batch
from oarlock.data.compact import Twin, twin_of
from oarlock.data.indexed import MapLoader, outline
from oarlock.data.loading import LoaderConfig
from oarlock.data.order import Batching
from oarlock.data.poisson import PoissonLoader
from oarlock.data.stream import Bookmark, StreamLoader
from oarlock.errors import BadInput, listing
from oarlock.parallel.mesh import Mesh
from oarlock.task import Task
from oarlock.training import consistency, rank_shares
from oarlock.training.state import TrainState
from oarlock.training.task_datasets import checked_dataset, lies_on_gpu, open_dataset

Loader = MapLoader | StreamLoader
Narrowing = Callable[[str, Any], Any]
"""Takes a split's name and its dataset, and returns the subset to use. A split's rows are chosen only once."""
_SCORED_TRAIN = "train, in order"


class Loaders:
    """One loader for each split of a task, made on first use."""

    def __init__(self, task: Task, settings: Settings, mesh: Mesh, batching: Batching) -> None:
        self._task, self._settings, self._mesh = task, settings, mesh
        self._batching = batching
        self.dealer = rank_shares.dealer_for(settings, mesh)
        self._datasets: dict[str, Any] = {}
        self._twins: dict[str, Twin | None] = {}
        self._loaders: dict[str, Loader | None] = {}
        self._seed = settings.seed
        self._narrow: Narrowing | None = None
        self.bookmarks: deque[Bookmark] = deque(maxlen=2)
        """After the last batches of the training stream. A loop may have asked for one more than it has used."""
        self.always_array = False
        """The run was begun by a release that shuffled any number of samples in an array."""

    def reopen(self, seed: int, narrow: Narrowing | None) -> None:
        """Set the seed of shuffling and augmentation, and the subset. The task's datasets are not rebuilt."""
        self.bookmarks.clear()
        if seed != self._seed:
            self.close()
        self._seed, self._narrow = seed, narrow

    def dataset(self, split: str) -> Any:
        if split not in self._datasets:
            self._datasets[split] = self._fresh(split)
        full = self._datasets[split]
        return self._narrow(split, full) if self._narrow and full is not None else full

    def opened(self, split: str) -> Any:
        """The task's whole dataset for a split, or None if nothing has asked for it."""
        return self._datasets.get(split)

    def of(self, split: str) -> Loader | None:
        """Return a split's loader, or None if the task has no such split."""
        if split not in self._loaders:
            dataset = self.dataset(split)
            self._loaders[split] = (
                None if dataset is None else self._open_loader(dataset, self._loading(split, dataset))
            )
            self._check_shares(split, self._loaders[split], is_training=split == "train")
        return self._loaders[split]

    def train(self) -> Loader:
        if (loader := self.of("train")) is None:
            raise BadInput('dataset("train") returned None; return the training data')
        return loader

    def for_scoring(self, split: str) -> Loader | None:
        """Like `of`, but "train" too gives each sample once, in order."""
        if split != "train" or (dataset := self.dataset(split)) is None:
            return self.of(split)
        self._say_if_augmented(split)
        if _SCORED_TRAIN not in self._loaders:
            self._loaders[_SCORED_TRAIN] = self._in_order(split, dataset, self._settings.skip_bad_samples)
            self._check_shares(split, self._loaders[_SCORED_TRAIN])
        return self._loaders[_SCORED_TRAIN]

    def undivided(self, split: str, batch_size: int) -> Loader:
        """All of a split on every rank, in order, with one micro-batch in each batch."""
        if (loader := self._loaders.get(key := f"{split}, undivided")) is None:
            loader = self._loaders[key] = self._in_order(
                split,
                self.dataset(split),
                self._settings.skip_bad_samples,
                group=Group(),
                dealer=None,
                batching=Batching(batch_size, batch_size),
            )
        return loader

    def _say_if_augmented(self, split: str) -> None:
        if split == "train":
            self._mesh.world.say_once('the "train" samples come as in training, with any random augmentation')

    def for_prediction(self, data: Any) -> Loader:
        """Return an in-order loader over `data`, a split's name or a dataset. The caller closes it."""
        split = data if isinstance(data, str) else "val"

        if isinstance(data, Mapping | Tensor):
            raise BadInput(
                f"predict() needs a dataset of samples, not a {type(data).__name__}; use a TensorDataset"
            )
        self._say_if_augmented(split)
        if (
            dataset := self._fresh(split)
            if isinstance(data, str)
            else checked_dataset(data, "predict() needs")
        ) is None:
            raise BadInput(
                f'there is nothing to predict: dataset("{split}") returned None; choose another split'
            )
        self._check_shares(split, loader := self._in_order(split, dataset, can_reopen=isinstance(data, str)))
        return loader

    def _check_shares(self, split: str, loader: Loader | None, is_training: bool = False) -> None:
        spelled, say = self._settings.rank_shares, self._mesh.world.say_once
        if not (self.dealer and spelled and loader):
            return
        if isinstance(loader, StreamLoader) and loader.per_rank:
            if is_training:
                raise BadInput(
                    'each rank reads its own "train" stream, so --rank-shares would change which samples make a '
                    "batch; leave it out, or give all ranks the same stream"
                )
            say(f'--rank-shares does not apply to the "{split}" stream, since each rank reads its own')
        elif is_training or "train" not in self._loaders:
            rank_shares.warn_if_coarse(self.dealer, spelled, self._batching, loader.samples, say)

    def _in_order(
        self,
        split: str,
        dataset: Any,
        skip_bad_samples: bool = False,
        can_reopen: bool = True,
        **changes: Any,
    ) -> Loader:
        loading = replace(self._loading(split, dataset), **changes)
        loading = replace(
            loading, batching=replace(loading.batching, drop_last=False), skip_bad_samples=skip_bad_samples
        )
        if isinstance(dataset, IterableDataset) and not can_reopen:
            return StreamLoader.of_one_pass(dataset, loading)
        if isinstance(dataset, IterableDataset):
            return StreamLoader(dataset, loading, lambda: self._fresh(split))
        self._compare_across_ranks(dataset, split)
        return MapLoader(
            *_through(self._twin(dataset, loading), dataset, loading), shuffle=False, sampler=None
        )

    @contextmanager
    def look_ahead(self, split: str) -> Iterator[Loader]:
        """A loader that may be left half read. A stream is opened anew for that."""
        if isinstance(loader := self.of(split), MapLoader):
            yield loader
        else:
            with closing(self.for_prediction(split)) as fresh:
                yield fresh

    def example(self, split: str) -> Any:
        """Return a micro-batch of two samples for `to_device`, or None if this rank has none."""
        if isinstance(loader := self.of(split), MapLoader):
            return loader.dummy()
        with seeds.seeded(self._settings.seed):
            samples = list(itertools.islice(self._fresh(split), 2)) if loader else []
            return self._task.collate(samples) if samples else None

    def rebatch(self, batch_size: int, micro_batch_size: int) -> None:
        batching = replace(self._batching, batch_size=batch_size, micro_batch_size=micro_batch_size)
        if batching != self._batching:
            self._batching = batching
            self.close()

    @property
    def train_samples(self) -> int | None:
        loader = self.of("train")
        return loader.samples if loader else None

    @property
    def sampling_rate(self) -> float:
        """Under DP-SGD, the probability that a sample is in a batch."""
        loader = self.train()
        assert isinstance(loader, PoissonLoader)
        return loader.rate

    @property
    def expected_batch_size(self) -> float:
        return self.sampling_rate * (self.train_samples or 0)

    @property
    def train_streams(self) -> int:
        """The number of distinct training streams: one per data-parallel rank if they differ by rank, else 1."""
        loader = self.of("train")
        return self._mesh.data.size if isinstance(loader, StreamLoader) and loader.per_rank else 1

    @property
    def steps_per_epoch(self) -> int | None:
        return self._batching.steps(samples) if (samples := self.train_samples) else None

    @property
    def micro_batches_a_step(self) -> int:
        """Over all ranks, in the first batch of an epoch."""
        size = self._batching.batch_size
        return len(self._batching.cut(self._batching.take(self.train_samples or size)))

    def train_batches(self, position: TrainState, finished: Callable[[], bool]) -> Iterator[Batch]:
        """Yield batches from `position` until `finished()`, following it if a checkpoint is loaded meanwhile."""
        while not finished():
            loader, loads = self.train(), position.loads
            epoch, first = position.epochs_done, position.steps_in_epoch
            if isinstance(loader, StreamLoader):
                loader.bookmark = self.bookmark_at(position)
            else:
                loader.always_array = self.always_array
            batches, empty = loader.epoch(epoch, first), first == 0
            while not finished() and position.loads == loads and position.epochs_done == epoch:
                if self.train_streams > 1:
                    consistency.take(self._mesh.world.everyone, "batches()")
                if (batch := next(batches, None)) is not None:
                    empty = False
                    self.bookmarks.extend([batch.bookmark] if batch.bookmark else [])
                    yield batch
                elif empty:
                    raise BadInput(f'the "train" stream gave no batch in epoch {epoch + 1}')
                else:
                    position.end_epoch()

    def bookmark_at(self, position: TrainState) -> Bookmark | None:
        return next(
            (each for each in self.bookmarks if each[:2] == (position.epochs_done, position.steps_in_epoch)),
            None,
        )

    def _loading(self, split: str, dataset: Any) -> LoaderConfig:
        settings, world = self._settings, self._mesh.world
        on_gpu = world.device.type == "cuda"
        spare_cores = max(0, min(8, world.cores - 1)) if self._mesh.policy.loader_workers else 0
        workers = spare_cores if settings.workers is None else settings.workers
        if workers and lies_on_gpu(dataset):
            if settings.workers:
                raise BadInput(
                    f'the "{split}" dataset is on a GPU, which loader workers cannot use; '
                    "keep it on the CPU, or leave out --workers"
                )
            workers = 0
        return LoaderConfig(
            split,
            self._batching if split == "train" else replace(self._batching, drop_last=False),
            None if type(self._task).collate is Task.collate else self._task.collate,
            self._seed,
            self._mesh.data,
            workers=workers,
            pin=on_gpu,
            skip_bad_samples=settings.skip_bad_samples,
            dealer=self.dealer,
        )

    def _open_loader(self, dataset: Any, loading: LoaderConfig) -> Loader:
        training, shuffle, say = loading.split == "train", self._settings.shuffle, self._mesh.world.say_once
        with seeds.seeded(loading.seed):
            sampler = self._task.sampler(dataset) if training else None
        if training and self._settings.sample_noise:
            if sampler is not None or isinstance(dataset, IterableDataset):
                raise BadInput(
                    "DP-SGD draws each batch by itself; give it a dataset with a length, and no sampler()"
                )
            self._compare_across_ranks(dataset, loading.split)
            return PoissonLoader(*_through(self._twin_of_split(loading), dataset, loading))
        if not isinstance(dataset, IterableDataset):
            if sampler is not None and not shuffle:
                raise BadInput("the task's sampler() decides the order; leave out --no-shuffle")
            self._compare_across_ranks(dataset, loading.split)
            dataset, loading = _through(self._twin_of_split(loading), dataset, loading)
            loader = MapLoader(dataset, loading, training and shuffle, sampler)
            if loader.samples and not loading.batching.steps(loader.samples):
                raise BadInput(
                    f"--drop-last leaves nothing of {loader.samples} samples at a batch size of "
                    f"{loading.batching.batch_size}; lower --batch-size"
                )
            return loader
        if sampler is not None:
            raise BadInput("a stream has no indices for sampler() to draw; use a dataset with a length")
        if loading.skip_bad_samples:
            raise BadInput(
                "a stream cannot continue after an error; skip samples in it, not by --skip-bad-samples"
            )
        if (self._settings.workers or 0) > 1:
            say("a stream is read by one worker a rank, which keeps its order")
        stream = StreamLoader(dataset, loading, lambda: self._fresh(loading.split))
        if loading.group.size > 1:
            how = (
                "differs by rank, so each uses all of its own"
                if stream.per_rank
                else "is divided among the ranks"
            )
            say(f'the "{loading.split}" stream {how}')
        return stream

    def _twin(self, dataset: Any, loading: LoaderConfig) -> Twin | None:
        policy = self._mesh.policy
        # A task's own collate() expects the samples that its dataset gives.
        if not policy.prepare_on_device or loading.collate is not None:
            return None
        return twin_of(dataset, policy.experimental)

    def _twin_of_split(self, loading: LoaderConfig) -> Twin | None:
        """The twin is narrowed by itself, because a subset may be a copy, which offers none."""
        split = loading.split
        if split not in self._twins:
            self._twins[split] = self._twin(self._datasets[split], loading)
        twin = self._twins[split]
        return twin._replace(dataset=self._narrow(split, twin.dataset)) if twin and self._narrow else twin

    def _fresh(self, split: str) -> Any:
        """Build a new copy of a dataset. Reading may exhaust a stream, so each look-ahead needs its own."""
        is_lone = self._batching.micro_batch_size == 1
        return open_dataset(self._task, split, self._settings.seed, self._mesh.world.device, is_lone)

    def _compare_across_ranks(self, dataset: Any, split: str) -> None:
        world = self._mesh.world
        lengths, outlines = zip(
            *world.everyone.all_gather_json([len(dataset), outline(dataset)]), strict=True
        )
        advice = (
            "ranks divide one dataset between them, so build it inside dataset(), which runs under the seed"
        )
        if len(set(lengths)) > 1:
            raise BadInput(f'the ranks\' "{split}" datasets have {listing(lengths, 8)} samples; {advice}')
        if len(set(outlines)) > 1:
            world.say_once(f'warning: the ranks\' "{split}" datasets differ; {advice}')

    def close(self) -> None:
        for loader in filter(None, self._loaders.values()):
            loader.close()
        self._loaders.clear()


def _through(twin: Twin | None, dataset: Any, loading: LoaderConfig) -> tuple[Any, LoaderConfig]:
    """Return a loader's arguments: those for reading `twin` in place of `dataset`, if there is one."""
    if twin is None:
        return dataset, loading
    return twin.dataset, replace(loading, collate=twin.collate, finish=twin.finish)
