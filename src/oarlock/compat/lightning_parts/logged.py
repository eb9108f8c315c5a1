"""`self.log`: turn what a step logs into a task's metrics, which Oarlock reduces over all samples and ranks."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oarlock.compat.lightning_parts import hooks
from oarlock.errors import BadInput
from oarlock.task import Mean, WholeSet

_TAKEN = {"split", "step", "epoch", "loss", "samples", "lr", "grad_norm", "samples_per_second", "loss_scale"}
_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "max": torch.max, "min": torch.min}


class Logged:
    def __init__(self) -> None:
        self._values: dict[str, Any] | None = None
        self._split = "train"
        self._kept: dict[str, Any] | None = None

    @contextmanager
    def keeping_metrics(self) -> Iterator[dict[str, Any]]:
        """Collect logged torchmetrics objects and let them accumulate, as over one of Lightning's epochs."""
        self._kept = kept = dict[str, Any]()
        try:
            yield kept
        finally:
            self._kept = None
            for each in kept.values():
                each.reset()

    @contextmanager
    def recording(self, split: str) -> Iterator[dict[str, Any]]:
        """Collect what is logged inside the block. The yielded dict is complete after it."""
        values: dict[str, Any] = {}
        self._values, self._split = values, split
        try:
            yield values
        finally:
            self._values = None
        metrics = {name: each for name, each in values.items() if hooks.is_metric(each)}
        if self._kept is not None:
            self._kept.update({name: values.pop(name) for name in metrics})
            return
        values |= {
            name: _of_batch(each) if split == "train" else _of_set(each) for name, each in metrics.items()
        }
        # No sooner, since the metrics of a collection share their states.
        for each in metrics.values():
            each.reset()

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """`self.log`, with Lightning's signature. Every value is shown, stored and reduced over all ranks."""
        if self._values is None:
            raise BadInput(
                f"self.log({name!r}) came outside a training, validation or test step; log it in one"
            )
        reduction = str(getattr(reduce_fx, "__name__", reduce_fx)).lower()
        is_mean = reduction in ("mean", "avg") or (self._split == "train" and not on_epoch)
        if not (is_mean or (reduction in _REDUCTIONS and self._split != "train")):
            raise BadInput(
                f"self.log({name!r}) has reduce_fx={reduction}; training lines hold means, and a validation also "
                "sum, max and min"
            )
        if not hooks.is_metric(value):
            value = torch.as_tensor(value) if isinstance(value, int) else value
            value = torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else value
            if not (isinstance(value, Tensor) and value.numel() == 1):
                raise BadInput(f"self.log({name!r}) takes one number, or a torchmetrics object")
            if not is_mean:
                value = WholeSet(_REDUCTIONS[reduction], value.detach().reshape(1))
            elif batch_size is not None:
                value = Mean(value.detach().double() * batch_size, batch_size)
        self._values[reported_name(name)] = value


def reported_name(name: str) -> str:
    return f"logged_{name}" if name in _TAKEN else name


def _of_batch(metric: Any) -> Any:
    if metric._forward_cache is not None:
        return metric._forward_cache
    metric._to_sync = metric.sync_on_compute = False
    return metric.compute()


def _of_set(metric: Any) -> WholeSet:
    """Return a metric that is computed over the whole set, from this micro-batch's states."""
    states: Mapping[str, Any] = metric.metric_state
    if not states or any(
        isinstance(state, list) and metric._reductions[name] is None for name, state in states.items()
    ):
        raise BadInput(
            f"the states of {type(metric).__name__} cannot be joined over micro-batches; log its value on the batch, "
            "or use oarlock.WholeSet in a subclass of LightningTask"
        )
    rows = [
        torch.cat([torch.atleast_1d(each) for each in state or [torch.empty(0)]])
        if isinstance(state, list)
        else state[None].clone()
        for state in states.values()
    ]
    return WholeSet(partial(_computed, metric), *rows)


def _computed(metric: Any, *rows: Tensor) -> Any:
    """Reduce the micro-batches' states, as torchmetrics reduces those of ranks."""
    whole = copy.deepcopy(metric).cpu()
    whole._to_sync = whole.sync_on_compute = False
    for (name, first), stacked in zip(whole.metric_state.items(), rows, strict=True):
        reduce = whole._reductions[name] or (lambda each: each)
        setattr(whole, name, [stacked] if isinstance(first, list) else reduce(stacked))
    whole._update_count = 1
    return whole.compute()
