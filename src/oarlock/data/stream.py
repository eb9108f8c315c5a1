"""The loader for an IterableDataset.

If the stream is the same on every rank, each rank reads all of it and keeps its own micro-batches, which gives
the one-process result. If it differs, each rank uses all of its own stream, and the epoch lasts until the
longest has ended.
"""

import contextlib
import copy
import hashlib
import itertools
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from oarlock import seeds
from oarlock.comm import serialization
from oarlock.data.batch import Batch, MicroBatch
from oarlock.data.loading import LoaderConfig, tell_epoch
from oarlock.data.order import Batching
from oarlock.data.prefetch import Prefetcher
from oarlock.data.samples import Sample
from oarlock.data.shares import Shares
from oarlock.errors import BadInput
from oarlock.shards import raw_bytes

PROBE_SAMPLES, PROBE_BYTES = 1024, 64 << 20
_STEPS_AHEAD = 2
_END = object()


def _is_hugging_face(dataset: Any) -> bool:
    return any(kind.__module__ == "datasets.iterable_dataset" for kind in type(dataset).__mro__)


def _same_in_any_process(hugging_face_stream: Any) -> Any:
    """Return a copy of a Hugging Face stream that yields the same samples in a rank and in a loader worker."""
    if torch.utils.data.get_worker_info():
        # It would reseed its shuffle on finding itself in a worker. This worker reads nothing else.
        torch.utils.data.get_worker_info = lambda: None
    # It keeps its epoch in shared memory, where forked ranks would change each other's.
    own = copy.copy(hugging_face_stream)
    vars(own)["_epoch"] = 0
    return own


class Bookmark(NamedTuple):
    """A place in a stream that has a `state_dict`, from which a resume continues without reading what came before."""

    epoch: int
    number: int
    """Of the batch that begins there."""
    state: Any
    fingerprint: str
    """Of that batch. A state may leave something out, as Hugging Face's does a shuffle's buffer."""


def _has_state(dataset: Any) -> bool:
    return all(callable(getattr(dataset, name, None)) for name in ("state_dict", "load_state_dict"))


def _opened(dataset: Any, epoch: int) -> Any:
    dataset = _same_in_any_process(dataset) if _is_hugging_face(dataset) else dataset
    tell_epoch(dataset, epoch)
    return dataset


def _samples(opened: Any, epoch: int, *key: int | str, first: int = 0) -> Iterator[Any]:
    """Iterate over one epoch, seeding the random generators by position before each sample."""
    seeds.seed_generators(seeds.derive(*key, epoch, "start"))
    iterator = iter(opened)
    for position in itertools.count(first):
        seeds.seed_generators(seeds.derive(*key, epoch, position))
        if (sample := next(iterator, _END)) is _END:
            return
        yield sample


def _bytes_of(item: Any) -> Iterator[bytes]:
    if isinstance(item, Tensor):
        yield bytes(raw_bytes(item))
    elif isinstance(item, Mapping | list | tuple):
        for inner in item.values() if isinstance(item, Mapping) else item:
            yield from _bytes_of(inner)
    else:
        yield pickle.dumps(item)


def _fingerprint(samples: Iterator[Any]) -> str:
    """Hash the start of a stream, for the ranks to compare."""
    digest, size = hashlib.blake2b(digest_size=16), 0
    for sample in itertools.islice(samples, PROBE_SAMPLES):
        content = b"".join(_bytes_of(sample))
        digest.update(b"sample" + content)
        if (size := size + len(content)) > PROBE_BYTES:
            break
    return digest.hexdigest()


@dataclass(frozen=True)
class _StepData:
    """What this rank read for one step. `mine` is what it keeps; `sizes` cover all that it read."""

    mine: list[MicroBatch]
    sizes: tuple[int, ...]
    """Of the micro-batches."""
    last: bool
    bookmark: Bookmark | None

    def pin_memory(self) -> "_StepData":
        return replace(self, mine=[micro.pin_memory() for micro in self.mine])


class _StreamReader:
    """Reads one step for each (epoch, step) request. It runs in a single worker, which keeps the stream's position.

    A request out of order, as after a resume, goes to its bookmark, or else restarts the epoch and skips ahead.
    """

    def __init__(self, dataset: Any, config: LoaderConfig, batching: Batching, per_rank: bool) -> None:
        self._dataset, self._batching, self._per_rank = dataset, batching, per_rank
        self._rank, self._ranks = config.group.rank, config.group.size
        self._key: tuple[int | str, ...] = (config.seed, config.split, *([self._rank] if per_rank else []))
        self._collate = config.collate or default_collate
        self._next: tuple[int, int] | None = None
        self._stream: Iterator[Any] = iter(())
        self._ahead: deque[Any] = deque()
        self._states: dict[int, Any] = {}
        """By the number of the batch that begins there."""
        self.keeps_samples = False

    def _open(self, dataset: Any, epoch: int, number: int, state: Any = None) -> None:
        opened, size = _opened(dataset, epoch), self._batching.batch_size
        if state is not None:
            opened.load_state_dict(copy.deepcopy(state))

        def noting_states() -> Iterator[Any]:
            for count, sample in enumerate(
                _samples(opened, epoch, *self._key, first=number * size), number * size + 1
            ):
                if count % size == 0 and _has_state(opened):
                    # It may be a method for another library, with other arguments.
                    with contextlib.suppress(Exception):
                        self._states[count // size] = copy.deepcopy(opened.state_dict())
                    self._states.pop(count // size - 4, None)
                yield sample

        self._stream, self._ahead, self._states = noting_states(), deque(), {}

    def _go_to(self, bookmark: Bookmark) -> bool:
        """On a copy, since a loaded state may outlast its epoch."""
        try:
            self._open(copy.deepcopy(self._dataset), *bookmark[:3])
            self._fill()
        except Exception:  # the user's code, on a state that may be from another version of it
            return False
        return self._fingerprint() == bookmark.fingerprint

    def _fingerprint(self) -> str:
        try:
            return _fingerprint(itertools.islice(self._ahead, self._batching.batch_size))
        except (pickle.PicklingError, TypeError, AttributeError):
            return ""

    def __call__(self, request: tuple[int, int, Bookmark | None, Shares]) -> _StepData:
        epoch, number, bookmark, shares = request
        if (epoch, number) != self._next and not (bookmark and self._go_to(bookmark)):
            self._open(self._dataset, epoch, 0)
            for _ in range(number):
                self._take()
        self._next = (epoch, number + 1)
        samples = self._take()
        state = self._states.get(number + 1)
        bookmark = None if state is None else Bookmark(epoch, number + 1, state, self._fingerprint())
        micro_batches = self._batching.cut(len(samples))
        mine, owners = [], shares.owners(len(micro_batches))
        for place, span in enumerate(micro_batches):
            index = place * self._ranks + self._rank if self._per_rank else place
            if self._per_rank or owners[place] == self._rank:
                seeds.seed_generators(seeds.derive(*self._key, epoch, number, index, "collate"))
                taken, first = (
                    samples[span.start : span.stop],
                    number * self._batching.batch_size + span.start,
                )
                kept = tuple(enumerate(taken, first)) if self.keeps_samples else ()
                mine.append(MicroBatch(index, len(span), self._collate(taken), kept=kept))
        return _StepData(
            mine,
            tuple(map(len, micro_batches)),
            last=not self._batching.take(len(self._ahead)),
            bookmark=bookmark,
        )

    def copies(self, sample: Any, position: int, copies: int) -> Any:
        with seeds.seeded(seeds.derive(*self._key, position, "collate")):
            return self._collate([sample] * copies)

    def _fill(self) -> None:
        # Reading a step ahead tells whether this step is the last.
        wanted = 2 * self._batching.batch_size + 1 - len(self._ahead)
        self._ahead.extend(itertools.islice(self._stream, wanted))

    def _take(self) -> list[Any]:
        self._fill()
        return [self._ahead.popleft() for _ in range(self._batching.take(len(self._ahead)))]


class StreamLoader:
    """Yields the batches of an IterableDataset. `fresh` opens it anew, to compare it between ranks."""

    def __init__(self, dataset: Any, config: LoaderConfig, fresh: Callable[[], Any]) -> None:
        self._group, self._split, batching = config.group, config.split, config.batching
        self.per_rank = self._group.size > 1 and self._differs_by_rank(dataset, config, fresh)
        self.samples: int | None = None
        self.bookmark: Bookmark | None = None
        """A checkpoint's."""
        if self.per_rank:
            micro_batches = batching.cut(batching.batch_size)
            if len(micro_batches) < self._group.size:
                raise BadInput(
                    f"each of the {self._group.size} ranks reads its own stream, but a batch has only "
                    f"{len(micro_batches)} micro-batches; raise --batch-size or lower --micro-batch-size"
                )
            batching = replace(
                batching, batch_size=sum(map(len, micro_batches[self._group.rank :: self._group.size]))
            )
        elif isinstance(dataset, Sized):
            with contextlib.suppress(TypeError, NotImplementedError):
                self.samples = len(dataset)
        self._config = replace(config, dealer=None) if self.per_rank else config
        self._reader = _StreamReader(dataset, config, batching, self.per_rank)
        self._prefetcher = Prefetcher(self._reader, min(config.workers, 1), config.pin, ahead=_STEPS_AHEAD)
        self._dummy: Any = None
        self._dummy_is_set = False

    @classmethod
    def of_one_pass(cls, dataset: Any, config: LoaderConfig) -> "StreamLoader":
        """Load a stream that can be read only once. The samples read to compare the ranks are buffered."""
        if config.group.size == 1 or getattr(dataset, "per_rank", None) is not None:
            return cls(dataset, config, lambda: dataset)
        readers = list(itertools.tee(dataset))
        return cls(readers.pop(), replace(config, workers=0), readers.pop)

    def _differs_by_rank(self, dataset: Any, config: LoaderConfig, fresh: Callable[[], Any]) -> bool:
        if (stated := getattr(dataset, "per_rank", None)) is not None:
            return bool(stated)

        def fingerprint() -> str:
            with seeds.generators_preserved():
                return _fingerprint(_samples(_opened(fresh(), 0), 0, config.seed, config.split))

        differs = len(set(self._group.all_gather_json(mine := fingerprint()))) > 1
        # Unseeded, its shuffle draws from the system, and each rank would take all samples for its own.
        if differs and _is_hugging_face(dataset) and any(self._group.all_gather_json(fingerprint() != mine)):
            raise BadInput(
                f'the "{config.split}" stream changes each time it is made, so the ranks cannot divide it; '
                "give its shuffle() a seed, or set per_rank = True on it if each rank has its own data"
            )
        return differs

    def epoch(self, epoch: int, first: int = 0) -> Iterator[Batch]:
        """Yield an epoch's batches, from number `first` on. All ranks take each batch together."""
        config, dealt = self._config, dict[int, Shares]()

        def deal_from(number: int) -> None:
            """A stream cannot be read again, so new shares begin after the steps that a worker may have read."""
            for ahead in range(number, number + _STEPS_AHEAD + 1):
                dealt.setdefault(ahead, config.shares)

        bookmark = self.bookmark if self.bookmark and self.bookmark[:2] == (epoch, first) else None
        requests = (
            (epoch, number, bookmark if number == first else None, dealt[number])
            for number in itertools.count(first)
        )
        deal_from(first)
        for number, read in enumerate(self._prefetcher.answers(requests), first):
            if self.per_rank:
                states = self._group.all_gather_json([sum(read.sizes), len(read.sizes), read.last])
                by_rank, counts, lasts = zip(*states, strict=True)
                samples, last = sum(by_rank), all(lasts)
            else:
                samples, counts, last = sum(read.sizes), dealt[number].counts(len(read.sizes)), read.last
            del dealt[number]
            if samples == 0:
                return
            self._set_dummy(read, every_rank_has_data=all(counts))
            yield Batch(
                epoch,
                number,
                samples,
                last,
                config.padded(read.mine, max(counts)),
                min(counts),
                self.dummy,
                bookmark=read.bookmark,
                dealer=config.dealer,
                sizes=read.sizes,
            )
            if last:
                return
            deal_from(number + 1)

    def keep_samples(self) -> None:
        """For `samples_of`. Call it before the first batch."""
        self._reader.keeps_samples = True

    def samples_of(self, batch: Batch) -> list[list[Sample]]:
        """Those of each of this rank's micro-batches."""
        return [
            [
                Sample(position, partial(self._reader.copies, sample, position))
                for position, sample in micro.kept
            ]
            for micro in batch.rounds
        ]

    def _set_dummy(self, read: _StepData, every_rank_has_data: bool) -> None:
        """Keep the first micro-batch as the dummy one. A rank whose stream is empty gets a peer's."""
        if self._dummy_is_set:
            return
        self._dummy_is_set = True
        self._dummy = read.mine[0].data if read.mine else None
        if every_rank_has_data:
            return
        donor = self._group.announce(len(read.mine) > 0)().index(1)
        message = b""
        with contextlib.suppress(serialization.Unsupported):
            message = serialization.encode(self._dummy) if self._group.rank == donor else b""
        message = self._group.all_gather_bytes(message)[donor]
        if self._dummy is None and message:
            with contextlib.suppress(serialization.Unsupported):
                self._dummy = serialization.decode(message, torch.device("cpu"))

    def dummy(self) -> Any:
        """Return the data to run as a dummy micro-batch."""
        if self._dummy is None:
            raise BadInput(
                f'this rank has no "{self._split}" data to keep step with, and a batch cannot be sent to it; '
                "make collate() return tensors and plain data"
            )
        return self._dummy

    def close(self) -> None:
        self._prefetcher.close()
