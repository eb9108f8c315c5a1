"""Call a task's `dataset()`, and check what it returns."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, StackDataset

from oarlock import seeds
from oarlock.errors import BadInput, listing, must_fit
from oarlock.task import Task


def lies_on_gpu(data: Any, depth: int = 6) -> bool:
    """Return whether a dataset visibly holds CUDA tensors, looking through wrappers but reading no sample."""
    if isinstance(data, Tensor):
        return data.is_cuda
    held = data.values() if isinstance(data, dict) else data if isinstance(data, list | tuple) else ()
    held = vars(data).values() if isinstance(data, Dataset) else held
    return depth > 0 and any(lies_on_gpu(each, depth - 1) for each in itertools.islice(held, 16))


def open_dataset(task: Task, split: str, seed: int, device: torch.device, is_lone: bool) -> Any:
    """Build a split's dataset under the seed. `is_lone` says that each micro-batch is one sample."""
    with (
        seeds.seeded(seed, device),
        must_fit(f'the "{split}" dataset', "read its samples as they are asked for"),
    ):
        dataset: Any = task.dataset(split)
    if isinstance(dataset, dict) and dataset and all(isinstance(key, str) for key in dataset):
        raise BadInput(
            f'dataset("{split}") returned a {type(dataset).__name__} of {listing(dataset)}; '
            f'return one dataset, such as its ["{next(iter(dataset))}"]'
        )
    if isinstance(dataset, tuple) and _are_columns(
        dataset, stacks=type(task).collate is Task.collate and not is_lone
    ):
        dataset = StackDataset(*dataset)
    if isinstance(dataset, DataLoader):
        raise BadInput(f'dataset("{split}") returned a DataLoader; return its .dataset, and Oarlock loads it')
    return dataset if dataset is None else checked_dataset(dataset, f'dataset("{split}") should return')


def _are_columns(items: tuple[Any, ...], stacks: bool) -> bool:
    """Whether a tuple is (inputs, labels), and not a few samples. If samples are to be stacked, they have one shape."""
    shapes = {tuple(getattr(each, "shape", ())) for each in items}
    if not (len(items) <= 4 and len(shapes) > 1 and all(shapes) and len({shape[0] for shape in shapes}) == 1):
        return False
    return stacks or len({(each.ndim, each.dtype) for each in items}) > 1


def checked_dataset(dataset: Any, demand: str) -> Any:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) and not isinstance(
        dataset, IterableDataset
    ):
        raise BadInput(
            f"{demand} a dataset with __len__ and __getitem__, or an IterableDataset, not {type(dataset).__name__}"
        )
    return dataset
