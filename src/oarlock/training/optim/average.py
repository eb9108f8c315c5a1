"""`--ema`: an exponential moving average of the weights, which is what is scored and exported.

It is torch's `AveragedModel` with `get_ema_multi_avg_fn`, over the trainable parameters and the norms' running
statistics. Each rank averages its share of the weights, so it costs as much as one more optimizer state.

A checkpoint has the average as its model, so that whatever reads weights gets it, and the live weights beside that.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from oarlock import torch_private
from oarlock.checkpoint.folder import Checkpoint
from oarlock.checkpoint.save import Snapshot
from oarlock.errors import BadInput
from oarlock.parallel.optimizer_sharding import OptimizerShards
from oarlock.training.state import Stateful

_LIVE = "live"


class WeightAverage(Stateful):
    def __init__(self, decay: float, shards: OptimizerShards) -> None:
        """With a `decay` of 0 it does nothing, except to resume a checkpoint that has an average."""
        self.decay, self._shards, self._model = decay, shards, shards.model
        held = self._model.state().parts if decay else {}
        self._statistics = {
            key: (module, name)
            for path, module in self._model.module.named_modules()
            if isinstance(module, torch_private.NormWithStatistics)
            for name in ("running_mean", "running_var")
            if (key := f"{path}.{name}".lstrip(".")) in held
        }
        self._averages: dict[str, Tensor] | None = None
        """None until the first update, which it copies."""
        self._set_aside: dict[str, Tensor] | None = None
        """The live values, while the model holds the average."""
        self._is_final = False

    def _held(self) -> dict[str, Tensor]:
        """The live tensors. Buffers are looked up each time, since a module may assign a new one."""
        weights = {name: part.tensor.detach() for name, part in self._shards.shares.items()}
        return weights | {key: torch_private.buffer_of(*slot) for key, slot in self._statistics.items()}

    def _copy(self) -> dict[str, Tensor]:
        return {key: each.clone() for key, each in self._held().items()}

    @torch.no_grad()
    def update(self, skip: Tensor | None = None) -> None:
        """After an update of the weights, unless `skip`, a flag on the device."""
        if not self.decay:
            return
        if self._averages is None:
            self._averages = self._copy()
        elif skip is None:
            if held := self._held():
                get_ema_multi_avg_fn(self.decay)(
                    [self._averages[key] for key in held], [*held.values()], None
                )
        else:
            share = (~skip).double() * (1 - self.decay)
            shares = {dtype: share.to(dtype) for dtype in {each.dtype for each in self._averages.values()}}
            for key, each in self._held().items():
                self._averages[key].lerp_(each, shares[each.dtype])

    @contextmanager
    def _changing_model(self) -> Iterator[None]:
        self._model.reshard()
        # Ranks that share one copy of the weights may still be reading it.
        self._model.mesh.world.everyone.barrier()
        with torch.no_grad(), self._shards.changing_shares():
            yield
        self._model.reshard()
        self._model.buffers.begin_step()

    def put_in_model(self) -> None:
        """Swap the average into the model, until `take_out`. All ranks call either together."""
        if self._averages is None or self._set_aside is not None:
            return
        with self._changing_model():
            self._set_aside = self._copy()
            for key, each in self._held().items():
                each.copy_(self._averages[key])

    def take_out(self) -> None:
        if self._set_aside is None:
            return
        with self._changing_model():
            for key, each in self._held().items():
                each.copy_(self._set_aside[key])
        self._set_aside = None

    def leave_in_model(self) -> None:
        """Replace the live weights by the average for good, when training is over."""
        self.put_in_model()
        self._is_final |= self._averages is not None
        self._averages = self._set_aside = None

    def save(self, snapshot: Snapshot) -> None:
        if self._is_final:
            raise BadInput("with ema, close() keeps only the average; call save() before it")
        if self._averages is None:
            return
        parts, shares = snapshot.model.parts, self._shards.shares
        keys = [
            key for key in (*self._model.trainable, *self._statistics) if 0 not in parts[key].region.shape
        ]
        live = snapshot.tensors[_LIVE] = {key: parts.pop(key) for key in keys}
        for key in filter(self._averages.__contains__, keys):
            parts[key] = replace(shares.get(key, live[key]), tensor=self._averages[key])

    def load(self, checkpoint: Checkpoint) -> None:
        """Call it when the model holds the checkpoint's weights."""
        self.reset()
        if not (live := checkpoint.tensors(_LIVE)).specs:
            return
        if self.decay:
            with self._changing_model():
                self._averages = self._copy()
        for key, part in self._model.state().parts.items():
            if key in live.specs:
                live.read_into(key, part.region, part.tensor)

    def reset(self) -> None:
        self._averages = self._set_aside = None
