"""Recognise Lightning's classes in either of its packages, and refuse the hooks that only its Trainer would call."""

import inspect
from collections.abc import Sequence
from typing import Any

from oarlock.errors import BadInput

_PACKAGES = ("lightning.pytorch.core.", "pytorch_lightning.core.")
AROUND = {
    split: [f"on_{stage}_{moment}" for moment in ("start", "epoch_start", "epoch_end", "end")]
    for split, stage in [("val", "validation"), ("test", "test")]
}
"""The hooks around a pass over a split, in their order."""
_HONOURED = {"on_after_batch_transfer", "on_train_epoch_start", "on_gpu", *AROUND["val"], *AROUND["test"]}
_REFUSED = {
    "configure_gradient_clipping": "give --clip-norm",
    "configure_callbacks": "give --callbacks, or --patience for EarlyStopping",
    "configure_sharded_model": "build the layers in configure_model(), and give --layout zero=3",
    "optimizer_step optimizer_zero_grad backward": "Oarlock makes that step itself",
    "lr_scheduler_step": "use one of torch's schedulers, or --schedule",
    "transfer_batch_to_device": "Oarlock moves nested data, and any object with a to()",
    "on_before_batch_transfer": "do that in collate_fn, or in on_after_batch_transfer()",
    "on_save_checkpoint on_load_checkpoint": "keep that state in buffers, or in get_extra_state()",
    "teardown": "clean up after the run",
    "validation_epoch_end test_epoch_end": "Lightning 2 has on_validation_epoch_end() and on_test_epoch_end() for it",
    "on_train_epoch_end training_epoch_end training_step_end validation_step_end": (
        "self.log values or torchmetrics objects in the step, which are then reduced over all samples and ranks"
    ),
}
_ADVICE = {name: advice for names, advice in _REFUSED.items() for name in names.split()}


def _of_lightning(kind: type[Any]) -> bool:
    return kind.__module__.startswith(_PACKAGES)


def _derives(kind: type[Any], name: str) -> bool:
    return any(each.__name__ == name and _of_lightning(each) for each in kind.__mro__)


def is_module(kind: type[Any]) -> bool:
    return _derives(kind, "LightningModule")


def is_data_module(kind: type[Any]) -> bool:
    return _derives(kind, "LightningDataModule")


def is_metric(value: object) -> bool:
    return any(each.__module__ == "torchmetrics.metric" for each in type(value).__mro__)


def overrides(owner: Any, name: str) -> bool:
    """Whether a module, a data module or its class has a hook of its own."""
    if not isinstance(owner, type) and callable(vars(owner).get(name)):
        return True
    kind = owner if isinstance(owner, type) else type(owner)
    definer = next((each for each in kind.__mro__ if name in vars(each)), None)
    return definer is not None and not _of_lightning(definer) and vars(definer)[name] is not None


def arguments_of(kind: type[Any], step: str) -> int:
    """How many of the batch, its index and the loader's index a step takes."""
    parameters = list(inspect.signature(getattr(kind, step)).parameters.values())[1:]
    if parameters and parameters[0].name == "dataloader_iter":
        raise BadInput(
            f"{step}(dataloader_iter) draws its own batches, which Oarlock deals out; take the batch"
        )
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return 2
    positional = [each for each in parameters if each.kind < each.VAR_POSITIONAL]
    return len(positional[:2]) + sum(each.default is each.empty for each in positional[2:3])


def check(owners: Sequence[Any]) -> None:
    """Refuse manual optimization and hooks that would never be called. The module is the last of `owners`."""
    module, faults = owners[-1], []
    name = type(module).__name__
    if not module.automatic_optimization:
        raise BadInput(
            f"{name} sets automatic_optimization = False, and Oarlock has no manual optimization; return the loss "
            "from training_step(), or write that loop with an oarlock.Engine for each model"
        )
    for needed in ("training_step", "configure_optimizers"):
        if not overrides(module, needed):
            raise BadInput(f"{name} lacks {needed}()")
    for owner in owners:
        bases = filter(_of_lightning, type(owner).__mro__)
        known = {hook for base in bases for hook in vars(base) if hook.startswith("on_")} - _HONOURED
        advice = dict.fromkeys(sorted(known), "remove it, or do its work in a callback") | _ADVICE
        if owner is not module:
            advice["state_dict"] = "Oarlock saves the position in the data itself"
        faults += [
            f"{type(owner).__name__}.{hook}(): {fix}"
            for hook, fix in advice.items()
            if overrides(owner, hook)
        ]
    if faults:
        raise BadInput("Oarlock would never call " + "\n  nor ".join(faults))
