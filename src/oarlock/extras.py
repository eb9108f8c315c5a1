"""Check that an optional dependency is installed, and name the command that installs it if it is not."""

import logging
import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from oarlock.errors import BadInput

_MODULES = {
    "huggingface": ("transformers", "peft"),
    "keras": ("keras",),
    "mqtt": ("paho", "boto3"),
    "mpi": ("mpi4py",),
    "privacy": ("opacus",),
    "timm": ("timm",),
    "wandb": ("wandb",),
}


def require(extra: str, user: str) -> None:
    """Raise if a module of `extra` is missing. `user` names the feature that needs it."""
    for module in _MODULES[extra]:
        require_module(module, extra, user)


def require_module(module: str, extra: str, user: str) -> None:
    """Like `require`, for a feature that needs only one module of its extra."""
    if find_spec(module) is None:
        raise not_installed(module, extra, user)


def not_installed(package: str, extra: str, user: str) -> BadInput:
    """The error for a missing package, with the command that installs it."""
    return BadInput(
        f"{user} needs {package}, which is not installed; run pip install '.[{extra}]' in Oarlock's folder"
    )


def import_bitsandbytes() -> None:
    """Import bitsandbytes before peft does, so that it cannot download a CPU kernel from the hub."""
    if "bitsandbytes" in sys.modules or find_spec("bitsandbytes") is None:
        return
    log, kernels = logging.getLogger("bitsandbytes.backends.cpu.ops"), sys.modules.get("kernels")
    was_disabled, log.disabled, sys.modules["kernels"] = log.disabled, True, ModuleType("kernels")
    try:
        import_module("bitsandbytes")
    finally:
        log.disabled = was_disabled
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
