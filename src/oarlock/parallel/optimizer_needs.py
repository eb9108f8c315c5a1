"""Check what the optimizers need of each parameter against the part of it that a layout leaves each rank."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from oarlock.errors import BadInput, listing
from oarlock.parallel.granularity import STACKED, Granularity, granularity, update_cost
from oarlock.parallel.model import ParallelModel


class OptimizerNeeds:
    def __init__(self, model: ParallelModel, optimizers: Sequence[Optimizer], is_divided: bool) -> None:
        """Unless the update `is_divided` among ranks, any optimizer will do, and none is tried."""
        self._model, self._is_divided = model, is_divided
        self.by_rows: set[str] = set()
        """The parameters whose rows can be updated apart."""
        self.costs: list[dict[str, float]] = []
        """For each optimizer, the parameters of this stage that need an owner, with the cost of their update."""
        self.wants_whole_tensors = False
        """The same on all ranks, whatever their stage holds."""
        if not is_divided:
            return
        names = {each: name for name, each in model.module.named_parameters()}
        left = set(model.trainable)
        for optimizer in optimizers:
            self.costs.append(costs := {})
            for group in optimizer.param_groups:
                held = [names[each] for each in group["params"]]
                left.difference_update(held)
                is_element_wise = self._is_element_wise(optimizer, group)
                self.wants_whole_tensors |= not is_element_wise
                if is_element_wise or group.get(STACKED):
                    self.by_rows.update(held)
                if not is_element_wise:
                    cut = (name for name in held if self._is_cut(name, group))
                    costs.update({name: update_cost(optimizer, model.spec.shapes[name]) for name in cut})
        if self.wants_whole_tensors:
            # A callback may yet give these to such an optimizer.
            later = [name for name in model.trainable if name in left and self._is_cut(name, {})]
            self.costs.append({name: update_cost(optimizers[0], model.spec.shapes[name]) for name in later})

    @property
    def owned(self) -> list[str]:
        """The parameters that need an owner."""
        return [name for costs in self.costs for name in costs]

    def _is_element_wise(self, optimizer: Optimizer, group: dict[str, Any]) -> bool:
        if (found := granularity(optimizer, group)) is Granularity.MODEL:
            raise BadInput(
                f"{type(optimizer).__name__} is not element-wise: it needs all tensors at once, or draws random "
                "numbers, so under "
                f"{self._model.mesh.layout} it would train another model; if it clips by their norm, switch that off "
                "and give --clip-norm, or else use a layout with dp alone, or an optimizer such as AdamW"
            )
        return found is Granularity.ELEMENT

    def _is_cut(self, name: str, group: Mapping[str, Any]) -> bool:
        """ZeRO and `ep` cut along the first dimension, which leaves the matrices of a stack whole."""
        model = self._model
        if name not in model.trainable or 0 in model.spec.shapes[name]:
            return False
        if group.get(STACKED):
            region = model.shardings[name].region
            return region is not None and region.local_shape[-2:] != region.shape[-2:]
        return name in model.split or bool(model.fsdp and name in model.fsdp.parameters)

    def check_added(self, optimizer: Optimizer, group: dict[str, Any], names: Sequence[str]) -> None:
        """Refuse a later parameter group that needs more than its parameters were laid out for."""
        if not self._is_divided or self._is_element_wise(optimizer, group):
            return
        owned = set(self.owned)
        if cut := [
            name
            for name in names
            if name not in owned and (name in self.by_rows or self._is_cut(name, group))
        ]:
            raise BadInput(
                f"under {self._model.mesh.layout}, {type(optimizer).__name__} must get {listing(cut)} in optimizer()"
            )
