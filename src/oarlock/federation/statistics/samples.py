"""Summarise any task's dataset from a bounded, seeded sample of it."""

import dataclasses
import itertools
import random
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, Subset, TensorDataset

from oarlock.errors import BadSample
from oarlock.federation.statistics.messages import LARGEST, MOST_NAMES, Column, Split

MOST_SAMPLES, _MOST_VALUES = 5000, 40_000_000
_MOST_FEATURES, _MOST_INPUTS, _MOST_CHANNELS, _MOST_NUMBERED_CLASSES = 256, 64, 4, 20
_LABEL_KEYS = ("labels", "label", "target", "targets", "y")

Floats = NDArray[np.float64]


class _Input(NamedTuple):
    """One tensor of one sample, as the mean and variance of each of its features or channels."""

    form: str
    means: Floats
    variances: Floats


@dataclass
class Drawn:
    total: int | None
    """The dataset's length, if it is known."""
    labels: list[Any] = field(default_factory=list)
    inputs: dict[str, list[_Input]] = field(default_factory=lambda: defaultdict(list))


def draw(dataset: Any, seed: int, with_inputs: bool) -> Drawn:
    """Read samples at random, or the start of a stream, until there are enough of them or of their values."""
    is_stream = isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized)
    drawn, values = Drawn(None if is_stream else len(dataset)), 0
    for sample in iter(dataset) if is_stream else _at_random(dataset, seed):
        if len(drawn.labels) == MOST_SAMPLES or values >= _MOST_VALUES:
            return drawn
        inputs, label = _parts(sample)
        drawn.labels.append(_label(label))
        for name, value in itertools.islice(_leaves(inputs, ""), _MOST_INPUTS):
            values += value.size
            if with_inputs and (name in drawn.inputs or len(drawn.inputs) < _MOST_INPUTS):
                drawn.inputs[name].append(_summary(value))
    drawn.total = len(drawn.labels) if is_stream else drawn.total
    return drawn


def _at_random(dataset: Any, seed: int) -> Iterator[Any]:
    for index in random.Random(seed).sample(range(len(dataset)), min(len(dataset), MOST_SAMPLES)):
        try:
            yield dataset[index]
        except BadSample:
            yield None


def _parts(sample: Any) -> tuple[Any, Any]:
    """The inputs and the label, by the conventions of `Task.inputs`."""
    if dataclasses.is_dataclass(sample):
        sample = {each.name: getattr(sample, each.name) for each in dataclasses.fields(sample)}
    if isinstance(sample, Mapping):
        key = next((key for key in _LABEL_KEYS if key in sample), None)
        return {name: value for name, value in sample.items() if name != key}, sample.get(key)
    if isinstance(sample, tuple | list) and sample:
        is_of_tokens = isinstance(sample, list) and len(sample) > 2 and isinstance(sample[0], int)
        return (sample, None) if is_of_tokens else (sample[0], sample[1] if len(sample) > 1 else None)
    return sample, None


def _numbers(value: Any) -> NDArray[Any] | None:
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_complex():
            return None
        value = (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()
    elif isinstance(value, list | tuple) and not all(isinstance(each, int | float | list) for each in value):
        return None
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    return array if array.dtype.kind in "biuf" else None


def _leaves(value: Any, name: str) -> Iterator[tuple[str, NDArray[Any]]]:
    if isinstance(value, str):
        yield name or "input", np.zeros(len(value), "S1")
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _leaves(inner, f"{name}.{key}" if name else str(key))
    elif (array := _numbers(value)) is not None:
        yield name or "input", array
    elif isinstance(value, list | tuple):
        for place, inner in enumerate(value):
            yield from _leaves(inner, f"{name or 'input'}.{place}")


def _summary(value: NDArray[Any]) -> _Input:
    is_whole = value.dtype.kind != "f"
    if (
        value.dtype.kind == "S"
        or not value.size
        or (value.ndim == 1 and is_whole and len(value) > _MOST_FEATURES)
    ):
        return _Input("length", np.array([float(value.size)]), np.zeros(1))
    value = value.astype(np.float64)
    if value.ndim <= 1 and value.size <= _MOST_FEATURES:
        return _Input("whole" if is_whole else "features", value.ravel(), np.zeros(value.size))
    if value.ndim >= 3 and min(value.shape[0], value.shape[-1]) <= _MOST_CHANNELS:
        value = value if value.shape[0] <= value.shape[-1] else np.moveaxis(value, -1, 0)
        form, parts = "channels", value.reshape(len(value), -1)
    else:
        form, parts = "values", value.reshape(1, -1)
    with np.errstate(all="ignore"):
        return _Input(form, parts.mean(1), parts.var(1))


def columns_of(drawn: Drawn, declared: Sequence[str] | None) -> list[Column]:
    columns = []
    for name, inputs in drawn.inputs.items():
        names, inputs = _named(name, inputs, declared)
        means, variances = (
            np.stack([each.means for each in inputs]),
            np.stack([each.variances for each in inputs]),
        )
        for place, each in enumerate(names):
            columns.append(_column(each, means[:, place], variances[:, place], len(drawn.labels)))
    return columns


def _named(name: str, inputs: list[_Input], declared: Sequence[str] | None) -> tuple[list[str], list[_Input]]:
    """The columns that one input makes, and its samples with that many values each."""
    forms, widths = {each.form for each in inputs}, {len(each.means) for each in inputs}
    form, width = inputs[0].form, len(inputs[0].means)
    is_regular = len(forms) == len(widths) == 1
    if is_regular and form in ("whole", "features", "channels") and declared and len(declared) == width:
        return list(map(str, declared)), inputs
    if forms <= {"whole", "length"} and not (is_regular and form == "whole" and width == 1):
        # Token ids are names, whose mean says nothing.
        lengths = (each.means[0] if each.form == "length" else len(each.means) for each in inputs)
        return [f"length of {name}"], [_Input("length", np.array([float(n)]), np.zeros(1)) for n in lengths]
    if is_regular and form == "channels":
        return [f"{'' if name == 'input' else f'{name} '}channel {place}" for place in range(width)], inputs
    if is_regular and width > 1:
        return [f"{name}[{place}]" for place in range(width)], inputs
    with np.errstate(all="ignore"):
        return [name], [
            _Input(form, each.means.mean()[None], (each.variances.mean() + each.means.var())[None])
            for each in inputs
        ]


def _column(name: str, means: Floats, variances: Floats, rows: int) -> Column:
    """A sample that has a NaN or an infinity there counts as missing."""
    known = (np.abs(means) < LARGEST / 2) & (variances < LARGEST)
    means, variances = means[known], variances[known]
    if not len(means):
        return Column(name=name, kind="empty", count=0, missing=rows)
    values, counts = np.unique(means, return_counts=True)
    return Column(
        name=name,
        kind="number",
        count=len(means),
        missing=rows - len(means),
        zeros=int(((means == 0) & (variances == 0)).sum()),
        mean=float(means.mean() if len(values) > 1 else values[0]),
        spread=float(np.sqrt(variances.mean() + (means.var() if len(values) > 1 else 0))),
        # The count, zeros, mean and standard deviation give four equations in the values' counts.
        rarest=int(counts.min() if np.count_nonzero(values) <= 3 else np.sort(counts)[:-2].sum()),
    )


def _label(label: Any) -> Any:
    """A number, a name, a one-hot row's place in a tuple with its length, or None for anything else."""
    if isinstance(label, str):
        return label
    if (array := _numbers(label)) is None:
        return None
    if array.size == 1:
        return array.item()
    is_one_hot = array.ndim == 1 and np.count_nonzero(array) == 1 and array.sum() == 1
    return (int(array.argmax()), len(array)) if is_one_hot else None


def _all_labels(dataset: Any) -> NDArray[Any] | None:
    """Every sample's class, where that needs no loading."""
    if type(dataset) is Subset:
        labels = _all_labels(dataset.dataset)
        return None if labels is None else labels[np.asarray(dataset.indices, np.int64)]
    if type(dataset) is TensorDataset and len(dataset.tensors) > 1:
        labels = _numbers(dataset.tensors[1])
    elif isinstance(dataset, Sized) and getattr(dataset, "target_transform", None) is None:
        labels = _numbers(getattr(dataset, "targets", None))
    else:
        return None
    is_classes = labels is not None and labels.shape == (len(dataset),) and labels.dtype.kind in "biu"
    return labels if is_classes else None


def _class_names(dataset: Any, declared: Sequence[str] | None) -> list[str]:
    """The dataset's own class names, which are what its labels mean, or else those that the task declares."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    own = getattr(dataset, "classes", None)
    has_own = isinstance(own, list | tuple) and getattr(dataset, "target_transform", None) is None
    return [unicodedata.normalize("NFC", str(name)) for name in (has_own and own) or declared or ()]


def labels_of(dataset: Any, drawn: Drawn, declared: Sequence[str] | None) -> tuple[Split, Column | None]:
    """The split with its classes' counts, or else the target as a number."""
    split, names, labels = Split(samples=drawn.total), _class_names(dataset, declared), drawn.labels
    if all(isinstance(each, tuple) and each[1] <= MOST_NAMES for each in labels):
        labels = [each[0] for each in labels]
    known = [each for each in labels if isinstance(each, str | int | float)]
    # __getitem__ may map the stored labels to others.
    if (every := _all_labels(dataset)) is not None and known and set(known) <= set(np.unique(every).tolist()):
        labels = every.tolist() if len(labels) != drawn.total else labels
    counts = Counter(each for each in labels if isinstance(each, str | int | float) and each == each)
    if not counts:
        return split, None
    if not _are_classes(counts, names):
        values = np.array([each if isinstance(each, int | float) else np.nan for each in drawn.labels], float)
        is_text = any(isinstance(each, str) for each in counts)
        return split, None if is_text else _column("target", values, np.zeros(len(values)), len(values))
    classes = dict.fromkeys(names[:MOST_NAMES], 0)
    for label, count in sorted(counts.items(), key=lambda pair: (isinstance(pair[0], str), pair[0])):
        if label != -100:
            name = (
                label
                if isinstance(label, str)
                else names[int(label)]
                if 0 <= label < len(names)
                else str(int(label))
            )
            classes[name] = classes.get(name, 0) + count
    return Split(
        samples=drawn.total,
        measured=None if len(labels) == drawn.total else len(labels),
        classes=dict(itertools.islice(classes.items(), MOST_NAMES)),
        unlabelled=len(labels) - sum(classes.values()),
    ), None


def _are_classes(counts: Counter[Any], names: Sequence[str]) -> bool:
    repeat = 5 * len(counts) <= counts.total()
    if any(isinstance(each, str) for each in counts):
        # Otherwise they may be captions or answers, which must not leave as the names of classes.
        return repeat or set(counts) <= set(names)
    if any(isinstance(each, float) for each in counts):
        return set(counts) <= set(range(max(2, len(names))))
    return bool(names) or repeat or len(counts) <= _MOST_NUMBERED_CLASSES
