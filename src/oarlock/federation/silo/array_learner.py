"""Run a user's `ArraySilo` for the silo's loop."""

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
from oarlock.federation.protocol import JoinRequest, ModelSchema, RunConfig, TrainResult
from oarlock.federation.silo import machine
from oarlock.federation.silo.loop import UPDATE


class ArrayLearner:
    """Adapts an `ArraySilo` to the calls that a `TaskLearner` answers, which are described there."""

    _run_config: RunConfig

    def __init__(self, silo: ArraySilo, name: str) -> None:
        self._silo, self._name = silo, name

    def prepare(self, run_config: dict[str, Any]) -> dict[str, Any]:
        self._run_config = RunConfig(**run_config)
        due = self._run_config.outline
        check_rule(self._run_config.local_rule, self._run_config.privacy.sample_noise)
        tensors = tensors_of(self._silo.arrays(), "arrays()")
        own = self._as_due({name: each for name, each in tensors.items() if name not in due.aliases})
        specs = flat_files.specs_of(layouts_of(own))
        join_request = JoinRequest(
            outline=ModelSchema(forms=specs, roles={}), system=machine.description(seeds.CPU), layout="arrays"
        )
        return join_request.model_dump() | {"scores": type(self._silo).score is not ArraySilo.score}

    def _as_due(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Convert back to bfloat16 the tensors that NumPy had to hold as float32."""
        halved = {name for name, spec in self._run_config.outline.forms.items() if spec.dtype == "BF16"}
        return {
            name: each.bfloat16() if name in halved and each.dtype == torch.float32 else each
            for name, each in tensors.items()
        }

    def score(self, files: Mapping[str, str], model: int) -> dict[str, Any] | None:
        return scored(self._silo, files, self._run_config.outline)

    def train(self, files: Mapping[str, str], number: int, before: str | None, folder: str) -> dict[str, Any]:
        run_config = self._run_config
        length = (
            {"local_steps": run_config.local_steps}
            if run_config.local_steps
            else {"local_epochs": run_config.local_epochs or 1}
        )
        settings = run_config.defaults | run_config.given | length
        with seeds.seeded(seed := seeds.derive(settings.get("seed", 0), "silo", self._name, number) % 2**32):
            returned: Any = self._silo.train(
                arrays_in(files, run_config.outline), Round(number, seed, settings)
            )
        if not (isinstance(returned, tuple) and len(returned) in (2, 3)):
            raise BadInput("train() should return the arrays and a count, and may add a dict of metrics")
        metrics = checked_metrics(returned[2] if len(returned) == 3 else {}, returned[1], "train()")
        staying = run_config.outline.of("frozen").keys() | run_config.outline.aliases.keys()
        sent = {
            name: each for name, each in tensors_of(returned[0], "train()").items() if name not in staying
        }
        write_tensors(self._as_due(sent), Path(folder, UPDATE))
        return TrainResult(size=float(returned[1]), counted=float(returned[1]), figures=metrics).model_dump()

    def write_frozen(self, path: str) -> bool:
        return False

    def publish(self, files: Mapping[str, str], folder: str) -> None:
        publish(files, self._run_config.outline, Path(folder), None)

    def close(self) -> None:
        pass
