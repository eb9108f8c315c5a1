"""Run a user's `ArraySilo` for the silo's loop."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oarlock import seeds
from oarlock.comm import host
from oarlock.errors import BadInput, listing
from oarlock.federation import contract, flat_files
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
from oarlock.federation.final_model import Export
from oarlock.federation.plan import RunConfig
from oarlock.federation.protocol import JoinRequest, Metrics, ModelSchema, TrainResult
from oarlock.federation.silo import machine
from oarlock.federation.silo.learner import LOCAL, UPDATE, Files, Prepared, Role


class ArrayLearner:
    """The `RunLearner` of an `ArraySilo`."""

    def __init__(
        self, silo: ArraySilo, run_config: RunConfig, role: Role, name: str, arguments: contract.Arguments
    ) -> None:
        self._silo, self._run_config, self._name, self._arguments = silo, run_config, name, arguments
        host.keep_freed_memory()  # each round's arrays are as large as the last's
        self._scores = type(silo).score is not ArraySilo.score
        if role != "evaluate":
            check_rule(run_config.silo_side, run_config.privacy.sample_noise)
        elif not self._scores:
            raise BadInput(f"--evaluate-only needs a score(), which {type(silo).__name__} lacks")

    def describe(self) -> Prepared:
        tensors, aliases = tensors_of(self._silo.arrays(), "arrays()"), self._run_config.outline.aliases
        own = self._as_due({name: each for name, each in tensors.items() if name not in aliases})
        join_request = JoinRequest(
            outline=ModelSchema(forms=flat_files.specs_of(layouts_of(own)), roles={}),
            system=machine.description(seeds.CPU),
            layout="arrays",
            task=contract.identity_of(self._silo, self._arguments),
        )
        return Prepared(join=join_request, scores=self._scores)

    def _as_due(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Convert back to bfloat16 the tensors that NumPy had to hold as float32."""
        halved = {name for name, spec in self._run_config.outline.forms.items() if spec.dtype == "BF16"}
        return {
            name: each.bfloat16() if name in halved and each.dtype == torch.float32 else each
            for name, each in tensors.items()
        }

    def score(self, files: Files) -> Metrics | None:
        return scored(self._silo, files, self._run_config.outline)

    def train(
        self, files: Files, number: int, before: str | None, folder: str, is_dry: bool = False
    ) -> TrainResult:
        run_config = self._run_config
        length = (
            {"local_steps": 1 if is_dry else run_config.local_steps}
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
        trained = self._as_due(tensors_of(returned[0], "train()"))
        if local := run_config.outline.of("local"):
            if lacking := [name for name in local if name not in trained]:
                raise BadInput(
                    f"train() should return the local arrays too, and leaves out {listing(lacking)}"
                )
            write_tensors({name: trained.pop(name) for name in local}, Path(folder, LOCAL))
        write_tensors(
            {name: each for name, each in trained.items() if name not in staying},
            Path(folder, UPDATE),
            sync=False,
        )
        return TrainResult(size=float(returned[1]), counted=float(returned[1]), figures=metrics)

    def write_frozen(self, path: str) -> bool:
        return False

    def publish(self, files: Files, path: str, notes: dict[str, str]) -> None:
        Export(files, self._run_config.outline, Path(path), notes).write()

    def close(self) -> None:
        pass
