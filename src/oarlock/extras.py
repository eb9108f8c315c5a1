"""Optional packages. A missing one is named, with the command that installs it."""

from importlib.util import find_spec

from oarlock.errors import BadInput

_MODULES = {
    "keras": ("keras",),
    "mqtt": ("paho", "boto3"),
    "mpi": ("mpi4py",),
    "privacy": ("opacus",),
    "wandb": ("wandb",),
}


def require(extra: str, user: str) -> None:
    for module in (module for module in _MODULES[extra] if find_spec(module) is None):
        raise BadInput(
            f"{user} needs {module}, which is not installed; run pip install '.[{extra}]' in Oarlock's folder"
        )
