"""`ArraySilo`, the interface for silos that train in any framework: named NumPy arrays in, named arrays out.

The functions here convert between those arrays and the federation's tensor files, for silos and for the
coordinator.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oarlock.checkpoint.tensor_files import Spec
from oarlock.errors import BadInput
from oarlock.federation import flat_files
from oarlock.federation.protocol import Metrics, ModelSchema

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Round:
    """What `ArraySilo.train` is told about the current round."""

    number: int
    """Counted from 1."""
    seed: int
    """This silo's seed for this round. NumPy's, Python's and torch's generators are already seeded from it."""
    settings: Mapping[str, Any]
    """The coordinator's training settings, such as lr, with local_epochs or local_steps. The silo applies them."""


class ArraySilo(ABC):
    """Subclass this in place of `Task`, for any framework. `--set key=value` fills constructor arguments."""

    @abstractmethod
    def arrays(self) -> Arrays:
        """Return the model's arrays by name. On the coordinator, these are the initial weights."""

    @abstractmethod
    def train(
        self, arrays: Arrays, round: Round
    ) -> tuple[Arrays, float] | tuple[Arrays, float, Mapping[str, float]]:
        """Train for one round. Return the new arrays, their weight in the mean, and optionally a dict of metrics."""

    def score(self, arrays: Arrays) -> tuple[Mapping[str, float], int] | None:
        """Evaluate on validation data. Return a dict of metrics, and the number of samples."""
        return None


def tensors_of(arrays: Any, source: str) -> dict[str, Tensor]:
    """Convert the arrays that the user's method `source` returned."""
    if not isinstance(arrays, Mapping) or not all(isinstance(name, str) for name in arrays):
        raise BadInput(f"{source} should give a dict of names and NumPy arrays, not {type(arrays).__name__}")
    tensors = {}
    for name, array in arrays.items():
        try:
            tensors[name] = torch.from_numpy(np.require(array, requirements=["C", "W", "E"]))
        except (TypeError, ValueError):
            raise BadInput(
                f"{source} gives {name} as {type(array).__name__}; use a NumPy array of numbers"
            ) from None
    return tensors


def layouts_of(tensors: Mapping[str, Tensor]) -> dict[str, Spec]:
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


def schema_of(tensors: Mapping[str, Tensor]) -> ModelSchema:
    """Finite floating-point arrays count as parameters, and all others as buffers."""
    specs = flat_files.specs_of(layouts_of(tensors))
    roles: dict[str, Any] = {
        name: "parameter" if each.is_floating_point() and each.isfinite().all() else "buffer"
        for name, each in tensors.items()
    }
    return ModelSchema(forms=specs, roles=roles)


def write_tensors(tensors: Mapping[str, Tensor], path: Path, sync: bool = True) -> None:
    flat_files.write_whole(path, flat_files.specs_of(layouts_of(tensors)), tensors, sync)


def arrays_in(files: Mapping[str, str], schema: ModelSchema) -> Arrays:
    """Read the model's files as arrays. NumPy has no bfloat16, so such tensors become float32."""
    tensors = flat_files.read_all(files.values())
    arrays = {
        name: (each.float() if each.dtype == torch.bfloat16 else each).numpy()
        for name, each in tensors.items()
    }
    return arrays | {alias: arrays[name] for alias, name in schema.aliases.items()}


def scored(silo: ArraySilo, files: Mapping[str, str], schema: ModelSchema) -> Metrics | None:
    """Call the silo's `score()`, if it has one."""
    if type(silo).score is ArraySilo.score or (returned := silo.score(arrays_in(files, schema))) is None:
        return None
    if not (isinstance(returned, tuple) and len(returned) == 2):
        raise BadInput("score() should return a dict of metrics and the number of samples, or None")
    return checked_metrics(*returned, "score()")


def checked_metrics(means: Any, count: Any, source: str) -> Metrics:
    if (
        not isinstance(count, Real)
        or not isinstance(means, Mapping)
        or not all(isinstance(each, Real) for each in means.values())
    ):
        raise BadInput(f"{source} should give its count as a number, and its metrics as a dict of numbers")
    # An absurd count is for the coordinator to refuse.
    return Metrics(
        samples=int(float(count)) if 0 <= float(count) < 2**53 else 0,
        means={str(k): float(v) for k, v in means.items()},
    )


def check_rule(rule: str, sample_noise: float | None) -> None:
    """Refuse what needs control of the local steps, which an `ArraySilo` takes by itself."""
    if sample_noise:
        raise BadInput(
            "--sample-noise needs each sample's gradient, which only a Task gives; use --update-noise"
        )
    if rule != "plain":
        raise BadInput(
            f"{rule} changes each local step, which an ArraySilo takes by itself; use a Task, or another --algorithm"
        )
