"""Check that an optional dependency is installed, and name the command that installs it if it is not."""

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
    """Raise if a module of `extra` is missing. `user` names the feature that needs it."""
    for module in _MODULES[extra]:
        if find_spec(module) is None:
            raise BadInput(
                f"{user} needs {module}, which is not installed; "
                f"run pip install '.[{extra}]' in Oarlock's folder"
            )
