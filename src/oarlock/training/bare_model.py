"""What `Engine(model, optimizer)` needs: a task around objects that exist already, and the settings that suit them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from oarlock import torch_private
from oarlock.config.layout import AUTO, Layout
from oarlock.config.training import Values
from oarlock.errors import BadInput
from oarlock.task import Task
from oarlock.training.optim import schedules

_WITH_A_TASK = "write an oarlock.Task, and call engine.step(batch)"
_REFUSED = {
    "batch_size batch_size_per_rank micro_batch_size shuffle drop_last workers skip_bad_samples": (
        "your DataLoader decides that"
    ),
    "epochs": "your loop decides that; a schedule takes its length from steps",
    "seed": "the model is built already; call torch.manual_seed before that",
    "deepspeed": "its batch sizes cannot reach your loader; give the rest of what oarlock convert prints for it",
    "towers sample_noise": f"it runs the passes itself, so {_WITH_A_TASK}",
}


class BareModel(Task):
    """The loop that owns the model also has its data and its loss."""

    def __init__(self, model: nn.Module, optimizer: Optimizer | Sequence[Optimizer] | None) -> None:
        self.optimizers: list[Any] = (
            list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer] * bool(optimizer)
        )
        self._model, self._names = model, {each: name for name, each in model.named_parameters()}
        self._modes = {module: module.training for module in model.modules()}
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise BadInput(f"Engine takes the place of {type(model).__name__}; give it the plain model")
        if not self._names:
            raise BadInput(f"{type(model).__name__} has no parameters to train")
        for each in self.optimizers:
            if not isinstance(each, Optimizer):
                raise BadInput(
                    f"Engine takes a model and a torch optimizer, not a {type(each).__name__}; a loader goes "
                    "into engine.batches(loader), and your loop steps its scheduler"
                )
            if any(weight not in self._names for group in each.param_groups for weight in group["params"]):
                raise BadInput(
                    "the optimizer holds tensors that are not the model's parameters, so no rank would share "
                    "their gradients; put all that it trains into one module, such as an nn.ModuleDict"
                )

    def model(self) -> nn.Module:
        # A model in evaluation mode would be taken for a pretrained one. `restore_modes` undoes this.
        for module in self._modes:
            module.training = True
        return self._model

    def restore_modes(self) -> None:
        for module, training in self._modes.items():
            module.training = training

    def dataset(self, split: str) -> None:
        return None

    def loss(self, output: Any, batch: Any) -> Tensor:
        raise NotImplementedError

    def optimizer(self, model: nn.Module) -> Any:
        """Sharding replaces the parameters. The optimizers stay the same objects, so their schedulers continue."""
        now = {old: model.get_parameter(name) for old, name in self._names.items()}
        for optimizer in self.optimizers:
            if optimizer.state and any(old is not new for old, new in now.items()):
                raise BadInput(
                    f"this {type(optimizer).__name__} has a state already, which zero=2 and zero=3 cannot shard; "
                    "use zero=1"
                )
            for group in optimizer.param_groups:
                group["params"] = [now[each] for each in group["params"]]
        return self.optimizers or None

    def checked(self, explicit: Values, ranks: int) -> Values:
        """Refuse the settings that a loop of the user's own cannot follow, and add those that keep its result."""
        for names, reason in _REFUSED.items():
            if given := explicit.keys() & names.split():
                raise BadInput(f"an Engine over a bare model has no {min(given)}: {reason}")
        layout = Layout() if explicit.get("layout") == AUTO else Layout.parse(explicit.get("layout", ""))
        for size, reason in [
            (layout.pp, "pp orders the passes itself"),
            (layout.tp, "tp must check the loss's use of split weights"),
            (layout.ep, "ep must check the loss's use of the experts' weights"),
            (layout.cp, "cp must check the loss's use of split sequences"),
        ]:
            if size > 1:
                raise BadInput(f"{reason}, so a bare model cannot have it; use zero=3, or {_WITH_A_TASK}")
        if explicit.get("schedule") == "plateau":
            raise BadInput(
                "the plateau schedule needs a task's validation; step a ReduceLROnPlateau in your loop"
            )
        groups = [group for each in self.optimizers for group in each.param_groups]
        of_rates = explicit.keys() & {"lr", "lr_scaling", "no_decay", *schedules.SETTINGS}
        if of_rates and any("initial_lr" in group for group in groups):
            raise BadInput(
                f"the optimizer has a scheduler, which decides its learning rates; leave out {min(of_rates)}"
            )
        # The loop's BatchNorm saw the whole batch.
        has_batch_norm = any(isinstance(each, torch_private.BatchNorm) for each in self._modes)
        return {"sync_batch_norm": True} | explicit if has_batch_norm and ranks > 1 else explicit
