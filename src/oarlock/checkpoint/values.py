"""Store small Python values as JSON, without pickle, keeping tuples, non-string dict keys and tensors."""

import base64
from typing import Any

import numpy as np
import torch
from safetensors.torch import load

from oarlock.checkpoint.tensor_files import code_of, serialised
from oarlock.errors import BadInput


def encode(value: Any, owner: str) -> Any:
    """Convert `value` to JSON types. `owner` names it in the error if it cannot be stored."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list):
        return [encode(item, owner) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), owner)}
    if isinstance(value, dict):
        return {"dict": [encode([key, item], owner) for key, item in value.items()]}
    if isinstance(value, torch.Tensor):
        code_of(owner, value.dtype)
        file = b"".join(serialised({"": (value.dtype, value.shape)}, [value], {}))
        return {"tensor": base64.b64encode(file).decode()}
    raise BadInput(
        f"{owner} holds a {type(value).__name__}, which cannot be saved without pickle; "
        "use tensors, numbers, strings, lists and dicts"
    )


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return load(base64.b64decode(content))[""]
    return tuple(decode(content)) if kind == "tuple" else dict(decode(content))
