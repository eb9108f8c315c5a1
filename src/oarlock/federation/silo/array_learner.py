"""A silo for any framework: named NumPy arrays in, named arrays out."""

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

from oarlock import seeds
from oarlock.checkpoint.files import replace_file, writing
from oarlock.checkpoint.tensor_files import Spec, serialised, widest_first
from oarlock.errors import BadInput
from oarlock.federation import flat_files
from oarlock.federation.final_model import publish
from oarlock.federation.flat_files import FlatFile
from oarlock.federation.protocol import Figures, Introduction, Outline, Plan, Work
from oarlock.federation.silo import machine
from oarlock.federation.silo.loop import UPDATE

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Round:
    number: int
    """From 1."""
    seed: int
    """Of this silo in this round. NumPy's, Python's and torch's generators are seeded from it already."""
    settings: Mapping[str, Any]
    """The coordinator's training settings, such as lr, with local_epochs or local_steps. The silo applies them."""


class ArraySilo(ABC):
    """Subclass this in place of `Task`. Constructor arguments are filled by `--set key=value`."""

    @abstractmethod
    def arrays(self) -> Arrays:
        """The model's arrays by name. On the coordinator, these are the first weights."""

    @abstractmethod
    def train(
        self, arrays: Arrays, round: Round
    ) -> tuple[Arrays, float] | tuple[Arrays, float, Mapping[str, float]]:
        """The trained arrays and the count that they weigh as; and, if you like, figures such as the loss."""

    def score(self, arrays: Arrays) -> tuple[Mapping[str, float], int] | None:
        """Figures on validation data, and the number of its samples."""
        return None


def tensors_of(arrays: Any, source: str) -> dict[str, Tensor]:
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


def _specs_of(tensors: Mapping[str, Tensor]) -> dict[str, Spec]:
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


def outline_of(tensors: Mapping[str, Tensor]) -> Outline:
    forms = flat_files.forms_of(_specs_of(tensors))
    roles: dict[str, Any] = {
        name: "parameter" if each.is_floating_point() and each.isfinite().all() else "buffer"
        for name, each in tensors.items()
    }
    return Outline(forms=forms, roles=roles)


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    specs = widest_first(_specs_of(tensors))
    with writing(path):
        replace_file(path, serialised(specs, (tensors[name] for name in specs), {}))


def arrays_in(files: Mapping[str, str], outline: Outline) -> Arrays:
    """NumPy has no bfloat16, so that comes as float32."""
    tensors = {
        name: file.whole(name) for file in map(FlatFile, map(Path, files.values())) for name in file.forms
    }
    arrays = {
        name: (each.float() if each.dtype == torch.bfloat16 else each).numpy()
        for name, each in tensors.items()
    }
    return arrays | {alias: arrays[name] for alias, name in outline.aliases.items()}


def scored(silo: ArraySilo, files: Mapping[str, str], outline: Outline) -> dict[str, Any] | None:
    if type(silo).score is ArraySilo.score or (result := silo.score(arrays_in(files, outline))) is None:
        return None
    if not (isinstance(result, tuple) and len(result) == 2):
        raise BadInput("score() should return a dict of figures and the number of samples, or None")
    return _figures(*result, "score()").model_dump()


def _figures(means: Any, count: Any, source: str) -> Figures:
    if (
        not isinstance(count, Real)
        or not isinstance(means, Mapping)
        or not all(isinstance(each, Real) for each in means.values())
    ):
        raise BadInput(f"{source} should give its count as a number, and its figures as a dict of numbers")
    # An absurd count is for the coordinator to refuse.
    return Figures(
        samples=int(float(count)) if 0 <= float(count) < 2**53 else 0,
        means={str(k): float(v) for k, v in means.items()},
    )


class ArrayLearner:
    _plan: Plan

    def __init__(self, silo: ArraySilo, name: str) -> None:
        self._silo, self._name = silo, name

    def prepare(self, plan: dict[str, Any]) -> dict[str, Any]:
        self._plan = Plan(**plan)
        due = self._plan.outline
        check_rule(self._plan.local_rule, self._plan.privacy.sample_noise)
        tensors = tensors_of(self._silo.arrays(), "arrays()")
        own = self._as_due({name: each for name, each in tensors.items() if name not in due.aliases})
        forms = flat_files.forms_of(_specs_of(own))
        introduction = Introduction(
            outline=Outline(forms=forms, roles={}), system=machine.description(seeds.CPU), layout="arrays"
        )
        return introduction.model_dump() | {"scores": type(self._silo).score is not ArraySilo.score}

    def _as_due(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        halved = {name for name, form in self._plan.outline.forms.items() if form.dtype == "BF16"}
        return {
            name: each.bfloat16() if name in halved and each.dtype == torch.float32 else each
            for name, each in tensors.items()
        }

    def score(self, files: Mapping[str, str], model: int) -> dict[str, Any] | None:
        return scored(self._silo, files, self._plan.outline)

    def train(self, files: Mapping[str, str], number: int, before: str | None, folder: str) -> dict[str, Any]:
        plan = self._plan
        length = (
            {"local_steps": plan.local_steps}
            if plan.local_steps
            else {"local_epochs": plan.local_epochs or 1}
        )
        settings = plan.defaults | plan.given | length
        with seeds.seeded(seed := seeds.derive(settings.get("seed", 0), "silo", self._name, number) % 2**32):
            result: Any = self._silo.train(arrays_in(files, plan.outline), Round(number, seed, settings))
        if not (isinstance(result, tuple) and len(result) in (2, 3)):
            raise BadInput("train() should return the arrays and a count, and may add a dict of figures")
        figures = _figures(result[2] if len(result) == 3 else {}, result[1], "train()")
        staying = plan.outline.of("frozen").keys() | plan.outline.aliases.keys()
        sent = {name: each for name, each in tensors_of(result[0], "train()").items() if name not in staying}
        write_tensors(self._as_due(sent), Path(folder, UPDATE))
        return Work(size=float(result[1]), counted=float(result[1]), figures=figures).model_dump()

    def publish(self, files: Mapping[str, str], folder: str) -> None:
        publish(files, self._plan.outline, Path(folder), None)

    def close(self) -> None:
        pass


def check_rule(rule: str, sample_noise: float | None) -> None:
    if sample_noise:
        raise BadInput(
            "--sample-noise needs each sample's gradient, which only a Task gives; use --update-noise"
        )
    if rule != "plain":
        raise BadInput(
            f"{rule} changes each local step, which an ArraySilo takes by itself; use a Task, or another --algorithm"
        )
