"""Distributed PyTorch training that gives the same model on any hardware."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from oarlock.errors import BadInput, BadSample, Interrupted, OarlockError, TrainingFailed
from oarlock.version import __version__

if TYPE_CHECKING:
    from oarlock import comm, fed, metrics
    from oarlock.comm.debugger import breakpoint
    from oarlock.launch.api import evaluate, predict, train
    from oarlock.task import Contract, Mean, Splits, Task, WholeSet
    from oarlock.training.engine import Engine
    from oarlock.training.reports import Report, Result

__all__ = [
    "BadInput",
    "BadSample",
    "Contract",
    "Engine",
    "Interrupted",
    "Mean",
    "OarlockError",
    "Report",
    "Result",
    "Splits",
    "Task",
    "TrainingFailed",
    "WholeSet",
    "__version__",
    "breakpoint",
    "comm",
    "evaluate",
    "fed",
    "metrics",
    "predict",
    "train",
]

# Imported on first use, so that `oarlock --help` does not wait for torch.
_LAZY_IMPORTS = {
    "Contract": "oarlock.task",
    "Engine": "oarlock.training.engine",
    "Mean": "oarlock.task",
    "Report": "oarlock.training.reports",
    "Result": "oarlock.training.reports",
    "Splits": "oarlock.task",
    "Task": "oarlock.task",
    "WholeSet": "oarlock.task",
    "breakpoint": "oarlock.comm.debugger",
    "evaluate": "oarlock.launch.api",
    "predict": "oarlock.launch.api",
    "train": "oarlock.launch.api",
}


def __getattr__(name: str) -> Any:
    if name in ("comm", "fed", "metrics"):
        return import_module(f"oarlock.{name}")
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'oarlock' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_LAZY_IMPORTS[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
