"""`oarlock convert`: turn a DeepSpeed or FedML configuration, or Trainer's arguments, into an Oarlock settings file."""

from pathlib import Path

import yaml

from oarlock.compat import trainer_arguments
from oarlock.compat.deepspeed import config as deepspeed
from oarlock.compat.fedml import config as fedml
from oarlock.compat.fedml import files as fedml_files
from oarlock.compat.keys import Conversion
from oarlock.config import files, resolve
from oarlock.config.federation import FederationSettings
from oarlock.config.training import MOST_PROCESSES
from oarlock.errors import BadInput


def convert(path: Path, nproc: int | None, rank: int | None, task: str | None) -> Conversion:
    """Read `path` as Trainer's if it has its keys; or else as FedML's if it is YAML, and otherwise as DeepSpeed's."""
    is_yaml = path.suffix.lower() in files.SUFFIXES
    if not (is_yaml and fedml_files.is_one(path)) and (arguments := trainer_arguments.content_of(path)):
        if rank is not None:
            raise BadInput("--rank applies to FedML's files; for Trainer's arguments, give --nproc")
        return trainer_arguments.read(path, arguments, nproc, task)
    if not is_yaml:
        if rank is not None:
            raise BadInput("--rank applies to FedML's files; for DeepSpeed's, give --nproc")
        # More ranks than one machine may run are those of several, which the file need not name.
        return deepspeed.read(path, {"nproc": nproc} if nproc and nproc <= MOST_PROCESSES else {}, nproc)
    if not fedml_files.is_one(path):
        raise BadInput(
            f"{path} is not a FedML configuration, which has sections such as train_args, nor Trainer's "
            "arguments, such as learning_rate; name such a file"
        )
    if nproc:
        raise BadInput("--nproc applies to DeepSpeed's files; for a FedML silo's own settings, give --rank")
    conversion = fedml.read(path, rank, own_task=task is not None)
    if rank and (own := fedml.own_recipe(path, rank)):
        said = ", ".join(f"{name} {value}" for name, value in own.items())
        conversion.remarks.append(
            f"{path}: only fed join --cf follows this silo's own {said}; settings cannot hold that"
        )
    return conversion


def as_yaml(conversion: Conversion, task: str | None) -> str:
    """Write the converted settings as the text of a settings file."""
    named = task or conversion.task
    values = resolve.as_json(conversion.values, FederationSettings)
    content = ({"task": named} if named else {}) | {name: values[name] for name in conversion.values}
    hint = "" if named else "# Add what to train, such as: task: file.py:Class\n"
    return hint + yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
