"""Run through a user's own loader, and give each rank its share of every batch.

The batches are those of the loop on one process: rank 0 draws their indices from the loader's own sampler, and each
rank reads only its samples. What a rank draws besides, for augmentation, noise or dropout, is seeded apart, so that
the ranks' draws differ and the next epoch's order does not depend on them.
"""

import itertools
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import DataLoader, DistributedSampler

from oarlock import seeds
from oarlock.comm.group import Group
from oarlock.data.shares import Shares
from oarlock.errors import BadInput

_BATCHES_A_MESSAGE = 4096
_first_seeds: WeakKeyDictionary[DataLoader[Any], int] = WeakKeyDictionary()


class Share(NamedTuple):
    data: Any
    samples: int | None
    """0 for a dummy, which keeps this rank in the collectives. None if only the model's input can tell."""


def shares(
    loader: Iterable[Any], group: Group, device: torch.device, epoch: int, unequal: Shares | None = None
) -> Generator[Share, None, None]:
    """Yield this rank's share of each batch of one epoch."""
    if unequal and _is_divided(loader):
        raise BadInput("a DistributedSampler gives the ranks equal shares; leave it out, or rank_shares")
    if group.size == 1 or _is_divided(loader):
        return (Share(data, None) for data in loader)
    if not (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and loader.batch_sampler is not None
        and not isinstance(loader.dataset, torch.utils.data.IterableDataset)
    ):
        raise BadInput(
            f"ranks divide a batch by its indices, and this {type(loader).__name__} has none; give a DataLoader "
            "with a batch_size over a dataset with a length, or loop over data of each rank's own, without "
            "engine.batches()"
        )
    return _divided(loader, group, device, epoch, unequal)


def _is_divided(loader: Iterable[Any]) -> bool:
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    return isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1


def _workers_seed(loader: DataLoader[Any]) -> int:
    """The draw with which `iter(loader)` begins. Without it, the sampler would get another seed."""
    if not (loader.persistent_workers and loader in _first_seeds):
        _first_seeds[loader] = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
    return _first_seeds[loader]


def _divided(
    loader: DataLoader[Any], group: Group, device: torch.device, epoch: int, unequal: Shares | None
) -> Generator[Share, None, None]:
    if len(set(lengths := group.all_gather_json(len(loader.dataset)))) > 1:  # type: ignore[arg-type]
        raise BadInput(
            f"the ranks' datasets have {', '.join(map(str, lengths))} samples, and engine.batches() divides one "
            "between them; for data of each rank's own, loop over the loader itself"
        )
    first_seed, order = _workers_seed(loader), iter(loader.batch_sampler or ())
    while True:
        # Every rank draws, so that their generators stay alike.
        drawn = [[int(index) for index in batch] for batch in itertools.islice(order, _BATCHES_A_MESSAGE)]
        if not (batches := group.all_gather_json(None if group.rank else drawn)[0]):
            return
        first_seed = seeds.derive(first_seed, epoch, group.rank)
        mine = [_slice_of(batch, group.rank, group.size, unequal) for batch in batches]
        indices = [own or batch[:2] for own, batch in zip(mine, batches, strict=True)]
        loaded = iter(_reading(loader, indices, first_seed))
        for number, own in enumerate(mine):
            with seeds.generators_preserved(device):
                seeds.seed_generators(seeds.derive(first_seed, number), device)
                yield Share(next(loaded), len(own))


def _slice_of(batch: list[int], rank: int, ranks: int, unequal: Shares | None) -> list[int]:
    if unequal:
        counts = unequal.counts(len(batch))
        return batch[sum(counts[:rank]) : sum(counts[: rank + 1])]
    return batch[len(batch) * rank // ranks : len(batch) * (rank + 1) // ranks]


def _reading(loader: DataLoader[Any], batches: list[list[int]], seed: int) -> DataLoader[Any]:
    kept = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "prefetch_factor")
    return DataLoader(
        loader.dataset,
        batch_sampler=batches,
        generator=torch.Generator().manual_seed(seed),
        multiprocessing_context=loader.multiprocessing_context,
        **{name: getattr(loader, name) for name in kept},
    )
