"""The packages that only some transports need."""

import importlib.util

from oarlock.errors import BadInput

_MODULES = {"mqtt": {"paho": "paho-mqtt", "boto3": "boto3"}, "mpi": {"mpi4py": "mpi4py"}}


def require(extra: str) -> None:
    for module, package in _MODULES[extra].items():
        if importlib.util.find_spec(module) is None:
            raise BadInput(
                f"a federation on {extra.upper()} needs {package}, which is not installed; "
                f"run pip install '.[{extra}]' in Oarlock's folder"
            )
