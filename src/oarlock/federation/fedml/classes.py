"""Load a user's FedML `ClientTrainer` or `ServerAggregator`, and give it what FedML would.

Both get a plain model, an `args` namespace and state dicts. The aggregator's adapter is here; the trainer's is in
learners.py.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from oarlock.checkpoint.tensor_files import DTYPES
from oarlock.compat.fedml import config
from oarlock.compat.fedml import files as fedml_files
from oarlock.config.training import Values
from oarlock.errors import BadInput, listing
from oarlock.federation import flat_files
from oarlock.federation.array_silo import write_tensors
from oarlock.federation.protocol import ModelSchema
from oarlock.launch import task_loading
from oarlock.parallel.spec import build_model
from oarlock.training.evaluator import Evaluator
from oarlock.training.trainer import Trainer

_METHODS = {"trainer": "train", "aggregator": "aggregate"}


def find(role: str, named: str) -> type[Any]:
    """Import the class named by `--trainer` or `--aggregator`, and check that it has the methods that FedML
    requires.
    """
    found = task_loading.find(named, (object,))
    needed = ("get_model_params", "set_model_params", _METHODS[role])
    absent = [name for name in needed if not (isinstance(found, type) and hasattr(found, name))]
    if lacking := absent or sorted(getattr(found, "__abstractmethods__", ())):
        raise BadInput(f"--{role} {named} lacks {listing(f'{name}()' for name in lacking)}")
    assert isinstance(found, type)
    return found


def arguments(evaluator: Evaluator, extra: Values, rank: int, **of_rounds: int) -> SimpleNamespace:
    """Build FedML's `args`.

    Later layers win: the FedML file's keys, then the settings in force, then the training keys of the silo's own
    file.
    """
    settings, place = evaluator.settings, extra.get("rank") if rank else 0
    flat = fedml_files.keys_of(extra["cf"], place, []) if "cf" in extra else {}
    own = fedml_files.own_keys(extra["cf"], place) if "cf" in extra and place else {}
    named = flat.get("client_optimizer") or "sgd"
    # A coordinator sends plain SGD no weight decay, and a trainer still wants the file's.
    decay = settings.weight_decay or (flat.get("weight_decay") if place is not None else 0)
    in_force = of_rounds | {
        "client_optimizer": named
        if settings.optimizer == ("sgd" if named == "sgd" else "adam")
        else settings.optimizer,
        "weight_decay": decay or 0.0,
        "batch_size": settings.batch_size_per_rank or settings.batch_size,
        "learning_rate": evaluator.optimizers.lr if isinstance(evaluator, Trainer) else settings.lr,
        "random_seed": settings.seed,
        "rank": rank,
        "local_rank": evaluator.world.rank,
        "round_idx": 0,
        "device": evaluator.world.device,
    }
    keys = flat | in_force | {key: own[key] for key in config.OF_A_TRAINER if key in own}
    return SimpleNamespace(**{key: _as_number(key, value) for key, value in keys.items()})


def _as_number(key: str, value: Any) -> Any:
    """Convert a numeric string to a number, since YAML reads 1e-3 as text, and people quote numbers."""
    if not isinstance(value, str) or not (key in config.OF_A_TRAINER or "e-" in value.lower()):
        return value
    try:
        return int(value) if key == "epochs" else float(value)
    except ValueError:
        return value


def plain_model(evaluator: Evaluator) -> nn.Module:
    """A fresh, unwrapped copy of the task's model on this rank's device."""
    model = build_model(evaluator.task, evaluator.settings.seed, evaluator.world.device)
    if any(each.is_meta for each in model.parameters()):
        raise BadInput("a FedML class needs a model with weights; do not build it on the meta device")
    return model.to(evaluator.world.device)


def state_in(files: Mapping[str, Any], schema: ModelSchema, prefix: str = "") -> "OrderedDict[str, Tensor]":
    """Read the model's files into one state dict, with tied weights under all their names."""
    tensors = flat_files.read_all(files.values())
    tensors |= {alias: tensors[name] for alias, name in schema.aliases.items()}
    return OrderedDict((prefix + name, tensors[name]) for name in (*schema.forms, *schema.aliases))


def write_state(state: Any, schema: ModelSchema, path: Path, prefix: str = "") -> None:
    """Write the parameters and buffers of the state dict that `get_model_params()` returned."""
    specs = schema.of("parameter", "buffer")
    found = (
        {key.removeprefix(prefix): each for key, each in state.items()} if isinstance(state, Mapping) else {}
    )
    if lacking := [name for name in specs if not isinstance(found.get(name), Tensor)]:
        raise BadInput(
            f"get_model_params() should give the model's state dict, and it lacks {listing(lacking)}"
        )
    with torch.no_grad():
        write_tensors(
            {name: found[name].detach().to("cpu", DTYPES[spec.dtype]) for name, spec in specs.items()}, path
        )


def call(target: Any, method: str, *arguments: Any) -> Any:
    """Call an optional method, which a class that does not inherit from our bases may lack."""
    return getattr(target, method)(*arguments) if hasattr(target, method) else None


class FedMLAggregator:
    """Drives the user's `ServerAggregator`, in the server model's process. It holds all of a round's updates in
    memory.
    """

    def __init__(self, evaluator: Evaluator, schema: ModelSchema, extra: Values) -> None:
        self._evaluator, self._schema = evaluator, schema
        self._args = arguments(evaluator, extra, 0)
        model = plain_model(evaluator).to(next(evaluator.model.module.parameters()).dtype)
        self._aggregator = find("aggregator", extra["aggregator"])(model, self._args)

    def combine(
        self, files: dict[str, str], updates: Sequence[tuple[float, str]], number: int, path: Path
    ) -> None:
        """Run FedML's aggregation hooks on the (weight, file) pairs in `updates`, and write the new model to `path`."""
        aggregator, self._args.round_idx = self._aggregator, number - 1
        aggregator.set_model_params(state_in(files, self._schema))
        weighted: Any = [
            (
                int(weight) if weight.is_integer() else weight,
                state_in(files | {"model": update}, self._schema),
            )
            for weight, update in updates
        ]
        weighted = (call(aggregator, "on_before_aggregation", weighted) or [weighted])[0]
        combined = aggregator.aggregate(weighted)
        aggregator.set_model_params(call(aggregator, "on_after_aggregation", combined) or combined)
        call(aggregator, "assess_contribution")
        write_state(aggregator.get_model_params(), self._schema, path)

    def test(self, files: dict[str, str]) -> None:
        """Call the class's `test()`, only for what that prints or logs by itself."""
        evaluator = self._evaluator
        self._aggregator.set_model_params(state_in(files, self._schema))
        data = DataLoader(
            evaluator.loaders.dataset("val"), evaluator.settings.batch_size, collate_fn=evaluator.task.collate
        )
        call(self._aggregator, "test", data, evaluator.world.device, self._args)
