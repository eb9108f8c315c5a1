"""`oarlock convert`: another tool's file as Oarlock's settings."""

from pathlib import Path

import yaml

from oarlock import settings as definitions
from oarlock.federation_settings import FederationSettings
from oarlock.formats import deepspeed
from oarlock.formats.keys import Conversion


def of_deepspeed(path: Path, nproc: int | None) -> Conversion:
    return deepspeed.read(path, {"nproc": nproc} if nproc else {}, nproc)


def as_yaml(conversion: Conversion, task: str | None) -> str:
    named = task or conversion.task
    values = definitions.as_json(conversion.values, FederationSettings)
    content = ({"task": named} if named else {}) | {name: values[name] for name in conversion.values}
    hint = "" if named else "# Add what to train, such as: task: file.py:Class\n"
    return hint + yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
