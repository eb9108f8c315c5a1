"""Take a DataLoader apart into a task's dataset, sampler, collate function and default settings."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)

from oarlock.errors import BadInput


class OfSplit(NamedTuple):
    """A sample or a batch, marked because its split has a collate function or a step of its own."""

    split: str
    data: Any


class _Marked(Dataset[OfSplit]):
    def __init__(self, dataset: Any, split: str) -> None:
        self.dataset, self._split = dataset, split

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> OfSplit:
        return OfSplit(self._split, self.dataset[index])


class _MarkedStream(IterableDataset[OfSplit]):
    def __init__(self, dataset: Any, split: str) -> None:
        self.dataset, self._split = dataset, split

    def __iter__(self) -> Iterator[OfSplit]:
        return (OfSplit(self._split, sample) for sample in self.dataset)


def checked(loader: Any, split: str) -> Any:
    """Return a split's one plain DataLoader, or None if it has none. Anything else is refused."""
    if isinstance(loader, list | tuple) and len(loader) == 1 and split != "train":
        [loader] = loader
    if split != "train" and (loader is None or (isinstance(loader, list) and not loader)):
        return None
    what = f"the {split} loader"
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        raise BadInput(
            f"{what} is a {type(loader).__name__}; give one plain DataLoader, and join datasets with ConcatDataset"
        )
    if type(loader.batch_sampler) is not BatchSampler:
        raise BadInput(
            f"{what} has its own batch_sampler, or no batch_size; give it a batch_size, and any sampler"
        )
    if loader.worker_init_fn and loader.num_workers:
        raise BadInput(
            f"{what} has a worker_init_fn, which Oarlock would not call; it seeds each sample by itself"
        )
    return loader


def _batching(loader: DataLoader[Any]) -> Any:
    return loader.batch_sampler


def _is_shuffle(sampler: Any) -> bool:
    return (
        type(sampler) is RandomSampler
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    )


def _has_plain_order(loader: DataLoader[Any]) -> bool:
    sampler = _batching(loader).sampler
    is_plain = type(sampler) in (SequentialSampler, SubsetRandomSampler) or _is_shuffle(sampler)
    return is_plain or isinstance(loader.dataset, IterableDataset)


def dataset_of(loader: DataLoader[Any], split: str, collate_fn: Any) -> Dataset[Any]:
    """Return the loader's dataset. Samples are marked with their split if it needs another step or collate."""
    dataset, sampler = loader.dataset, _batching(loader).sampler
    if type(sampler) is SubsetRandomSampler:
        dataset = Subset(dataset, [int(index) for index in sampler.indices])
    elif split != "train" and not _has_plain_order(loader):
        dataset = Subset(dataset, list(sampler))
    if split != "train" and _batching(loader).drop_last and not isinstance(dataset, IterableDataset):
        dataset = Subset(dataset, range(len(loader) * _batching(loader).batch_size))
    if split in ("train", "val") and loader.collate_fn == collate_fn:
        return dataset
    return _MarkedStream(dataset, split) if isinstance(dataset, IterableDataset) else _Marked(dataset, split)


def own_sampler(loader: DataLoader[Any], dataset: Any) -> Any:
    if _has_plain_order(loader):
        return None
    sampler = _batching(loader).sampler
    if dataset is not loader.dataset:
        raise BadInput(
            f"{type(sampler).__name__} draws from the whole dataset, not a partition; use shuffle=True"
        )
    return sampler


def settings_of(loader: DataLoader[Any]) -> dict[str, Any]:
    batching = _batching(loader)
    settings = {"batch_size": batching.batch_size, "drop_last": batching.drop_last}
    if type(batching.sampler) is SequentialSampler:
        settings["shuffle"] = False
    return settings | ({"workers": loader.num_workers} if loader.num_workers else {})
