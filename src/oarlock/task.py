"""The `Task` that a user writes: a model, its data and its loss, independent of any parallelism."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset, default_collate

from oarlock.errors import BadInput, listing


@dataclass(frozen=True)
class Mean:
    """A mean that is not yet divided. Totals and counts are summed over the batch and divided once."""

    total: Tensor | float
    count: Tensor | float


class WholeSet:
    """A validation metric that needs all samples at once, such as AUC: `WholeSet(auc, scores, labels)`.

    Each tensor, or list of strings, is concatenated over the whole dataset, in its order, and `function`
    gets the results on the CPU. It returns a number, or a dict of numbers by name.
    """

    def __init__(
        self,
        function: Callable[..., Tensor | float | Mapping[str, Tensor | float]],
        *tensors: Tensor | Sequence[str],
    ) -> None:
        self.function = function
        self.tensors = tensors


@dataclass(frozen=True)
class Splits:
    """Where a model may be cut. Whatever is left as None is inferred."""

    blocks: Sequence[str] | None = None
    """Module names or patterns (`layers.*`), in the order that they run."""
    tensor: Mapping[str, str] | None = None
    """Module names or patterns, each with its rule: "column", "row", "column:3", "embedding", "head"..."""
    stages: Sequence[str | Sequence[str]] | None = None
    """Each pipeline stage's first module, or a list of its modules."""


@dataclass(frozen=True)
class Contract:
    """What the silos of a federation must agree on. Whatever is left as None is inferred, or not compared."""

    classes: Sequence[str] | None = None
    """The names of the model's outputs, in the order of their labels."""
    columns: Sequence[str] | None = None
    """The names of the model's inputs, in order."""
    arguments: Sequence[str] | None = None
    """The constructor's arguments that change the model or its loss. None means all but paths."""


class Task(ABC):
    """Subclass this. Constructor arguments are filled by `--set key=value`, converted by annotation."""

    logits_on_demand: bool | str = False
    """True, or the name of the model's head: losses and argmaxes of its logits then run in chunks, to save memory."""
    exports_frozen: bool = True
    """False leaves frozen weights that came from a file out of exported files, which name that file instead."""
    reports_perplexity: bool = False
    """True if the loss is a mean cross-entropy over tokens. Its exponential is then reported too."""

    @abstractmethod
    def model(self) -> nn.Module:
        """Build the model. Runs under the seed."""

    @abstractmethod
    def dataset(self, split: str) -> Dataset[Any] | None:
        """The data for "train", "val" or a split that `--split` names; None if there is none. Runs under the seed."""

    @abstractmethod
    def loss(self, output: Any, batch: Any) -> Tensor | Mean:
        """A scalar that is the mean over the samples, or a `Mean` over anything else, such as tokens."""

    def inputs(self, batch: Any) -> Any:
        """The model's arguments: a tensor, a tuple of positional ones, or a mapping of named ones."""
        if isinstance(batch, Mapping):
            return {key: value for key, value in batch.items() if key != "labels"}
        if isinstance(batch, tuple | list):
            return batch[0]
        return batch

    def forward(self, model: nn.Module, batch: Any) -> Any:
        """Call the model. Override it for any call that `inputs` cannot describe."""
        inputs = self.inputs(batch)
        if isinstance(inputs, Mapping):
            try:
                return model(**inputs)
            except TypeError as error:
                if not re.search("unexpected keyword argument|missing .* required", str(error)) or _takes(
                    model.forward, inputs
                ):
                    raise
                raise BadInput(
                    f"{error}: the model got the batch's {listing(inputs, 8)} by name; "
                    "choose its arguments in the task's inputs(batch)"
                ) from error
        if isinstance(inputs, tuple):
            return model(*inputs)
        return model(inputs)

    def collate(self, samples: list[Any]) -> Any:
        """Join the samples of one micro-batch."""
        return default_collate(samples)

    def metrics(self, output: Any, batch: Any) -> Mapping[str, Mean | WholeSet | Tensor | float]:
        """Metrics to report, by name. A scalar is a mean over the samples, as for `loss`."""
        return {}

    def predictions(self, output: Any, batch: Any) -> Any:
        """What `predict` keeps: a tensor or list with a row for each sample, or a dict or tuple of those."""
        return output

    def sampler(self, dataset: Dataset[Any]) -> Iterable[int] | None:
        """The indices of one training epoch, for example a `WeightedRandomSampler`. None shuffles."""
        return None

    def optimizer(self, model: nn.Module) -> Optimizer | Sequence[Optimizer] | None:
        """An optimizer over the model's parameters, or a list that divides them. None follows the settings."""
        return None

    def schedule(self, optimizer: Optimizer, total_steps: int) -> LRScheduler | None:
        """A scheduler for each optimizer, stepped once per update. None follows the settings."""
        return None

    def lr_factors(self, model: nn.Module) -> Mapping[str, float]:
        """Learning rate multipliers by parameter name, for the optimizer from the settings. The default is 1."""
        return {}

    def begin_epoch(self, model: nn.Module, epoch: int) -> None:  # noqa: B027 (optional)
        """Runs before each epoch, counted from 0, and again when a resume or a silo's round continues one.

        It may freeze parameters that `model()` left trainable, and unfreeze them again.
        """

    def splits(self, model: nn.Module) -> Splits | None:
        """Where the model may be cut, if that cannot be inferred."""
        return None

    def save_assets(self, folder: Path) -> None:  # noqa: B027 (optional)
        """Write files, such as a tokenizer's, that belong beside an exported Hugging Face model."""

    def preprocessing_state(self) -> Mapping[str, Any] | None:
        """What the task took from its training data, such as classes or a vocabulary, as JSON values.

        It is stored with the weights. Runs after `model()`.
        """
        return None

    def load_preprocessing_state(self, state: Mapping[str, Any]) -> None:  # noqa: B027 (optional)
        """Restore that state, before `model()` and `dataset()`, to resume, evaluate or predict."""

    def contract(self) -> Contract:
        """Classes and columns, which a federation compares by name and stores with the model. Runs after `model()`."""
        return Contract()

    def callbacks(self) -> Sequence[Callable[..., object]]:
        """Callbacks that belong to this task. They run before those that the caller gives."""
        return ()

    def defaults(self) -> Mapping[str, Any]:
        """Training settings that suit this task. A settings file and flags override them."""
        return {}


def _takes(function: Callable[..., Any], named: Mapping[str, Any], *positional: Any) -> bool:
    try:
        inspect.signature(function).bind(*positional, **named)
    except TypeError:
        return False
    return True


def contract_of(task: object) -> Contract:
    """Return the task's `contract()`, ignoring an unrelated attribute of that name."""
    method = getattr(type(task), "contract", None)
    if not (inspect.isfunction(method) and _takes(method, {}, task)):
        return Contract()
    if not isinstance(contract := method(task), Contract):
        raise BadInput(f"contract() should return oarlock.Contract, not {type(contract).__name__}")
    if any(isinstance(each, str) for each in vars(contract).values()):
        raise BadInput("contract() should give lists of names, not one string")
    return contract


_NEAR_MISSES = {
    "scheduler": "schedule",
    "lr_scheduler": "schedule",
    "configure_optimizers": "optimizer",
    "metric": "metrics",
    "collate_fn": "collate",
}


def near_misses(kind: type[Task]) -> dict[str, str]:
    """Map methods that look like misnamed `Task` methods, such as `scheduler`, to the right names."""
    return {
        near: meant
        for near, meant in _NEAR_MISSES.items()
        if callable(getattr(kind, near, None)) and getattr(kind, meant) is getattr(Task, meant)
    }


def own_parts(kind: type[Any]) -> tuple[bool, bool]:
    """Return whether a task class overrides `optimizer`, and whether it overrides `schedule`."""
    optimizer, schedule = (
        getattr(kind, name, None) not in (None, getattr(Task, name)) for name in ("optimizer", "schedule")
    )
    return optimizer, schedule
