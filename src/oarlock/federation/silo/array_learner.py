"""A silo for any framework: named NumPy arrays in, named arrays out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oarlock import seeds
from oarlock.errors import BadInput
from oarlock.federation import flat_files
from oarlock.federation.array_silo import (
    ArraySilo,
    Round,
    arrays_in,
    check_rule,
    checked_metrics,
    layouts_of,
    scored,
    tensors_of,
    write_tensors,
)
from oarlock.federation.flat_files import publish
from oarlock.federation.protocol import Introduction, Outline, Plan, Work
from oarlock.federation.silo import machine
from oarlock.federation.silo.loop import UPDATE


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
        forms = flat_files.forms_of(layouts_of(own))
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
        figures = checked_metrics(result[2] if len(result) == 3 else {}, result[1], "train()")
        staying = plan.outline.of("frozen").keys() | plan.outline.aliases.keys()
        sent = {name: each for name, each in tensors_of(result[0], "train()").items() if name not in staying}
        write_tensors(self._as_due(sent), Path(folder, UPDATE))
        return Work(size=float(result[1]), counted=float(result[1]), figures=figures).model_dump()

    def publish(self, files: Mapping[str, str], folder: str) -> None:
        publish(files, self._plan.outline, Path(folder), None)

    def close(self) -> None:
        pass
