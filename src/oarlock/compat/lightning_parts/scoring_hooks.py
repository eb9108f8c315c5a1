"""The hooks around a validation or a test, such as `on_validation_epoch_end`.

They read what the steps have left in the module: lists, counters, torchmetrics. Only the module knows how to join
those, so every rank runs all of the loader's batches, and ends with what one device would have.
"""

import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.compat.lightning_parts import hooks
from oarlock.compat.lightning_parts.logged import Logged
from oarlock.compat.lightning_parts.trainer import TrainerView
from oarlock.errors import BadInput, listing
from oarlock.task import Mean, WholeSet


class ScoringHooks:
    def __init__(self, module: Any, trainer: TrainerView, logged: Logged) -> None:
        self._module, self._trainer, self._logged = module, trainer, logged
        self.figures: dict[str, float] = {}
        """Those of the last pass that its steps did not report: the hooks', and those of torchmetrics objects."""
        self._changed: dict[str, Tensor] = {}

    def exist(self, split: str) -> bool:
        return any(hooks.overrides(self._module, name) for name in hooks.AROUND.get(split, ()))

    def around(self, split: str, batches: Iterable[Any]) -> Generator[Any, None, None]:
        self.figures, self._trainer.split = {}, split
        for each in filter(hooks.is_metric, self._module.modules()):
            each._to_sync = each.sync_on_compute = False
        with self._logged.keeping_metrics() as metrics:
            try:
                self._call(split, hooks.AROUND[split][:2])
                for number, batch in enumerate(batches):
                    self._trainer.scored_batch = number
                    yield batch
            finally:
                self._trainer.scored_batch = 0
            before = {name: each.clone() for name, each in self._module.named_buffers()}
            self._call(split, hooks.AROUND[split][2:3])
            self.figures |= {name: float(each.compute()) for name, each in metrics.items()}
        self._call(split, hooks.AROUND[split][3:])
        self._changed = self._buffers_unlike(before)

    def _call(self, split: str, names: Sequence[str]) -> None:
        with self._logged.recording(split) as figures:
            for name in names:
                getattr(self._module, name)()
        self.figures |= {name: _as_number(each) for name, each in figures.items()}

    def _buffers_unlike(self, others: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: each.clone()
            for name, each in self._module.named_buffers()
            if name in others and not (each.shape == others[name].shape and _is_same(each, others[name]))
        }

    def check(self, split: str, everyones: Sequence[Mapping[str, float]]) -> None:
        """After a pass, refuse hooks that changed buffers or logged different values on different ranks."""
        hook = hooks.AROUND[split][2]
        if undone := self._buffers_unlike(self._changed):
            raise BadInput(
                f"{hook}() changes the buffer {listing(undone)}, and Oarlock undoes what scoring does to a model's "
                "buffers; keep that in a plain attribute"
            )
        for name, value in everyones[0].items():
            theirs = [each.get(name, value) for each in everyones]
            if not all(
                math.isclose(each, value, rel_tol=1e-4) or (math.isnan(each) and math.isnan(value))
                for each in theirs
            ):
                raise BadInput(
                    f"{hook}() logs another {name} on each rank, so it reads what training steps left there, which "
                    "is one rank's share; self.log that in training_step()"
                )


def _is_same(first: Tensor, second: Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def _as_number(figure: Any) -> float:
    if isinstance(figure, WholeSet):
        figure = figure.function(*figure.tensors)
    return float(torch.as_tensor(figure.total) / figure.count if isinstance(figure, Mean) else figure)
