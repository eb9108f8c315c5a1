"""The loader for a map-style dataset. Each rank reads only the samples of its own micro-batches."""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

from oarlock import seeds
from oarlock.comm.host import start_copy
from oarlock.data import order
from oarlock.data.batch import Batch, MicroBatch, Unfinished
from oarlock.data.loading import LoaderConfig, tell_epoch
from oarlock.data.permutation import Permutation
from oarlock.data.prefetch import Prefetcher
from oarlock.data.samples import Sample
from oarlock.data.shares import Shares
from oarlock.errors import BadInput, BadSample
from oarlock.shards import raw_bytes


@dataclass(frozen=True)
class _Request:
    """The samples to read for one micro-batch."""

    epoch: int
    index: int
    position: int
    """The position of its first sample in the epoch, which seeds the augmentation."""
    indices: list[int]


@dataclass(frozen=True)
class StepIndices:
    """The dataset indices of one step, over all ranks."""

    number: int
    position: int
    indices: list[int]
    is_last: bool
    is_fresh_draw: bool = False


class _MapReader:
    """Reads and collates one micro-batch. It runs in the loader workers, so it holds no process group."""

    def __init__(self, dataset: Any, config: LoaderConfig) -> None:
        self._dataset, self._collate, self._finish = dataset, config.collate, config.finish
        self._key, self._skip = (config.seed, config.split), config.skip_bad_samples
        self._epoch: int | None = None
        self._is_tensors = config.collate is None and _is_tensors(dataset)

    def __call__(self, request: _Request) -> MicroBatch:
        micro = self._read(request)
        if self._finish and micro.samples:
            return replace(micro, data=Unfinished(micro.data, self._finish))
        return micro

    def _read(self, request: _Request) -> MicroBatch:
        if self._is_tensors:
            return MicroBatch(request.index, len(request.indices), _rows(self._dataset, request.indices))
        if request.epoch != self._epoch:
            self._epoch = request.epoch
            tell_epoch(self._dataset, request.epoch)
        samples, bad = [], []
        for position, index in enumerate(request.indices, request.position):
            seeds.seed_generators(seeds.derive(*self._key, request.epoch, position))
            try:
                samples.append(self._dataset[index])
            except BadSample as error:
                if not self._skip:
                    raise BadSample(f"{error} (--skip-bad-samples leaves such samples out)") from None
                bad.append(str(error))
        data = (self._collate or default_collate)(samples) if samples else None
        return MicroBatch(request.index, len(samples), data, tuple(bad))

    def samples(self, request: _Request) -> list[Sample]:
        """The readable ones of a micro-batch, which an earlier call has read in full."""
        tell_epoch(self._dataset, request.epoch)
        found = []
        for position, index in enumerate(request.indices, request.position):
            seed = seeds.derive(*self._key, request.epoch, position)
            with suppress(BadSample), seeds.generators_preserved():
                seeds.seed_generators(seed)
                found.append(Sample(index, partial(self._copies, self._dataset[index], seed)))
        return found

    def _copies(self, sample: Any, seed: int, copies: int) -> Any:
        with seeds.seeded(seed):
            data = (self._collate or default_collate)([sample] * copies)
        return Unfinished(data, self._finish) if self._finish else data


def _is_tensors(dataset: Any) -> bool:
    """A `TensorDataset`, or a split of one, draws no random numbers. It needs no seeds, and is read in one go."""
    return _is_tensors(dataset.dataset) if type(dataset) is Subset else type(dataset) is TensorDataset


def _rows(dataset: Any, indices: list[int]) -> list[torch.Tensor]:
    if type(dataset) is Subset:
        return _rows(dataset.dataset, [int(dataset.indices[index]) for index in indices])
    rows = torch.tensor(indices)
    rows = torch.where(rows < 0, rows + len(dataset), rows)
    return [tensor.index_select(0, start_copy(rows, tensor.device)) for tensor in dataset.tensors]


def outline(dataset: Any) -> int:
    """Checksum what is known of a dataset without loading samples, such as a random split's indices."""
    if isinstance(dataset, Subset):
        return zlib.crc32(np.asarray(dataset.indices).tobytes(), outline(dataset.dataset))
    if isinstance(dataset, TensorDataset):
        return zlib.crc32(b"".join(raw_bytes(tensor[:8]) for tensor in dataset.tensors))
    return sum(map(outline, dataset.datasets)) % 2**32 if isinstance(dataset, ConcatDataset) else 0


class MapLoader:
    """Yields the batches of a map-style dataset: in order, shuffled, or in the order of `sampler`."""

    def __init__(
        self, dataset: Any, config: LoaderConfig, shuffle: bool, sampler: Iterable[int] | None
    ) -> None:
        self._config, self._shuffle, self._size = config, shuffle, len(dataset)
        if self._size == 0:
            raise BadInput(f'the "{config.split}" dataset is empty')
        self.always_array = False
        self._sampler = None if sampler is None else order.SeededSampler(sampler, self._size, config.seed)
        self.samples = len(self._order(0)) if self._sampler else self._size
        self._reader = _MapReader(dataset, config)
        batching = config.batching
        counts = config.shares.counts(len(batching.cut(min(batching.batch_size, self.samples))))
        rounds = counts[config.group.rank] if config.dealer else max(counts)
        self._prefetcher = Prefetcher(self._reader, config.workers, config.pin, ahead=2 * rounds)
        self._dummy: Any = None

    def _order(self, epoch: int) -> NDArray[np.int64] | range | Permutation:
        if self._sampler:
            return self._sampler.order(epoch)
        if self._shuffle:
            return order.shuffled(self._size, self._config.seed, epoch, self.always_array)
        return range(self._size)

    def _steps(self, epoch: int, first: int) -> Iterator[StepIndices]:
        indices, batching = self._order(epoch), self._config.batching
        steps = batching.steps(len(indices))
        for number in range(first, steps):
            start = number * batching.batch_size
            taken = indices[start : start + batching.take(len(indices) - start)]
            yield StepIndices(number, start, np.asarray(taken).tolist(), number == steps - 1)

    def epoch(self, epoch: int, first: int = 0) -> Iterator[Batch]:
        """Yield an epoch's batches, from number `first` on."""
        config, steps = self._config, self._steps(epoch, first)
        shares, loaded = None, iter(list[MicroBatch]())
        while (step := next(steps, None)) is not None:
            if shares != config.shares:
                # What the workers have read ahead under other shares is dropped.
                shares, (ahead, steps) = config.shares, itertools.tee(steps)
                requests = self._requests(epoch, itertools.chain([step], ahead), shares)
                loaded = self._prefetcher.answers(requests)
            sizes = tuple(map(len, config.batching.cut(len(step.indices))))
            counts = config.shares.counts(len(sizes))
            with config.dealer.timing(None) if config.dealer else nullcontext():
                rounds = config.padded([next(loaded) for _ in range(counts[config.group.rank])], max(counts))
            full_rounds = 0 if config.skip_bad_samples else min(counts)
            batch = Batch(
                epoch, step.number, len(step.indices), step.is_last, rounds, full_rounds, self.dummy
            )
            batch.is_fresh_draw, batch.dealer, batch.sizes = step.is_fresh_draw, config.dealer, sizes
            yield batch

    def _requests(self, epoch: int, steps: Iterable[StepIndices], shares: Shares) -> Iterator[_Request]:
        for step in steps:
            spans = self._config.batching.cut(len(step.indices))
            for index in shares.of_rank(self._config.group.rank, len(spans)):
                start, stop = spans[index].start, spans[index].stop
                yield _Request(epoch, index, step.position + start, step.indices[start:stop])

    def samples_of(self, batch: Batch) -> list[list[Sample]]:
        """Those of each of this rank's micro-batches, read again."""
        step = next(self._steps(batch.epoch, batch.number))
        spans = self._config.batching.cut(len(step.indices))
        found = []
        for micro in batch.rounds:
            span = spans[micro.index] if micro.samples else range(0)
            indices = step.indices[span.start : span.stop]
            found.append(
                self._reader.samples(_Request(batch.epoch, micro.index, step.position + span.start, indices))
            )
        return found

    def dummy(self) -> Any:
        """Return the data to run as a dummy micro-batch: the first one or two readable samples."""
        size = min(self._size, self._config.batching.micro_batch_size, 2)
        starts = iter(range(self._size - size + 1))
        while self._dummy is None:
            if (start := next(starts, None)) is None:
                raise BadInput(f'the "{self._config.split}" dataset has too few readable samples')
            with seeds.generators_preserved():
                micro = self._reader(_Request(0, 0, start, list(range(start, start + size))))
            self._dummy = micro.data if micro.samples == size else None
        return self._dummy

    def close(self) -> None:
        self._prefetcher.close()
