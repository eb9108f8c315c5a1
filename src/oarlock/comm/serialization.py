"""Serialise plain data, tensors and NumPy arrays for other ranks.

Decoding uses torch's restricted unpickler (`weights_only=True`), so a message cannot run code.
"""

import io
import pickle
from typing import Any

import numpy as np
import torch

_ALLOWED = [
    bytes,
    np.ndarray,
    np.dtype,
    np.empty(0).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *(type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDSU"),
]


class Unsupported(Exception):
    """The object is not plain data."""


def encode(value: Any) -> bytes:
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise Unsupported(str(error)) from None
    return buffer.getvalue()


def decode(message: bytes, device: torch.device) -> Any:
    """Read what `encode` wrote. Tensors that were on any GPU are put on `device`."""

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" or device.type == "cpu" else storage.cuda(device)

    try:
        with torch.serialization.safe_globals(_ALLOWED):  # type: ignore[arg-type]
            return torch.load(io.BytesIO(message), map_location=place, weights_only=True)
    except pickle.UnpicklingError:
        classes = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(message))
        foreign = [name for name in classes if not name.startswith("numpy")]
        raise Unsupported(", ".join(foreign) or "an array that is not of numbers or text") from None
