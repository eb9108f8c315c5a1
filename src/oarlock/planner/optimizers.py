"""Find what a run's optimizers keep for each parameter."""

import contextlib
from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from oarlock.config.training import Settings
from oarlock.parallel.granularity import STACKED, Granularity, granularity, is_muon
from oarlock.planner.parameters import OptimizerState
from oarlock.planner.workload import MUON_FLOPS
from oarlock.task import Task
from oarlock.training.optim.factory import make_optimizers


def states_of(settings: Settings) -> float:
    """Return how many values the built-in optimizer and `--ema` keep for each value of a hidden matrix."""
    return float(_state_count(settings, settings.optimizer == "muon") + bool(settings.ema))


def _state_count(settings: Settings, under_muon: bool) -> int:
    """Return how many state tensors the built-in optimizer keeps for a parameter."""
    if under_muon:
        return 1
    return bool(settings.momentum) if settings.optimizer == "sgd" else 2 + settings.amsgrad


class Optimizers:
    def __init__(self, task: Task, model: nn.Module, settings: Settings) -> None:
        """Build the optimizers as training would. A task's own takes one step, to show its state."""
        self._made: Sequence[Optimizer] = make_optimizers(task, model, settings, frozenset())
        self._names, self._ema = {each: name for name, each in model.named_parameters()}, bool(settings.ema)
        self._values: dict[Tensor, float] = {}
        is_built_in = type(task).optimizer is Task.optimizer
        for optimizer in self._made:
            held = [each for group in optimizer.param_groups for each in group["params"]]
            if is_muon(optimizer) or is_built_in:
                count = _state_count(settings, is_muon(optimizer))
                self._values |= {each: count * each.numel() for each in held}
                continue
            self._values |= {each: 2 * each.numel() for each in held}
            # It may read a fake tensor's value, and is then taken for Adam.
            with contextlib.suppress(Exception):
                optimizer.step()
                for each in held:
                    kept = optimizer.state.get(each, {}).values()
                    self._values[each] = sum(value.numel() for value in kept if isinstance(value, Tensor))

    def describe(self) -> tuple[dict[str, OptimizerState], Granularity]:
        """Return each parameter's state, and the coarsest granularity, which is probed on real tensors."""
        states, coarsest = {}, Granularity.ELEMENT
        for optimizer in self._made:
            for group in optimizer.param_groups:
                coarsest = max(coarsest, found := granularity(optimizer, group))
                for each in group["params"]:
                    states[self._names[each]] = OptimizerState(
                        self._values[each] + self._ema * each.numel(),
                        found == Granularity.TENSOR,
                        MUON_FLOPS
                        * each.numel()
                        * _shorter_side(each, bool(group.get(STACKED)))
                        * is_muon(optimizer),
                    )
        return states, coarsest


def _shorter_side(weight: Tensor, is_stack: bool) -> int:
    return min(weight.shape[-2:] if is_stack else (weight.shape[:1].numel(), weight.shape[1:].numel()))
