"""The public collectives for Python objects: plain data, tensors and NumPy arrays, nested in any way.

They carry no gradients, and nothing is unpickled without restriction.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.distributed import ProcessGroup

from oarlock.comm import serialization
from oarlock.comm.api import functional
from oarlock.comm.api.consistency import CollectiveCall, Fingerprint, check_consistent, message_of, no_compile
from oarlock.errors import BadInput

MOST_BYTES = 1 << 30
"""The largest size of one serialised value."""


@no_compile
def all_gather_object(value: Any, *, group: ProcessGroup | None = None) -> list[Any]:
    """Every rank's value, in rank order."""
    with CollectiveCall("all_gather_object", group) as call:
        message = _encoded(call, value)
    is_real = not call.is_dummy
    messages = call.group.all_gather_bytes(message if is_real else b"")
    values = _decoded(call, {rank: messages[rank] for rank in call.real_ranks})
    if not is_real:
        # The task's code expects its own value at its own rank, also in a dummy micro-batch.
        by_rank = dict(zip(call.real_ranks, values, strict=True))
        return [by_rank.get(rank, value) for rank in range(call.group.size)]
    return values


@no_compile
def gather_object(value: Any, destination: int = 0, *, group: ProcessGroup | None = None) -> list[Any] | None:
    """Every rank's value, in rank order, on `destination`. None on the other ranks."""
    with CollectiveCall("gather_object", group, destination=destination) as call:
        call.check_rank("destination", destination)
        message = _encoded(call, value)
        sent = [message if rank == destination else b"" for rank in range(call.group.size)]
        call.local.detail = [len(each) for each in sent]
    values = _decoded(call, _all_to_all(call, sent, call.real_ranks))
    return values if call.group.rank == destination else None


@no_compile
def broadcast_object(value: Any = None, source: int = 0, *, group: ProcessGroup | None = None) -> Any:
    """The source's value. The other ranks' values are ignored."""
    with CollectiveCall("broadcast_object", group, source=source) as call:
        call.check_rank("source", source)
        message = _encoded(call, value) if call.group.rank == source else b""
    call.require_real(source)
    return _decoded(call, {source: call.group.all_gather_bytes(message)[source]})[0]


@no_compile
def scatter_object(
    values: Sequence[Any] | None = None, source: int = 0, *, group: ProcessGroup | None = None
) -> Any:
    """This rank's entry of the source's list. The other ranks' lists are ignored."""
    with CollectiveCall("scatter_object", group, source=source) as call:
        call.check_rank("source", source)
        sent = []
        if call.group.rank == source:
            call.check_one_for_each_rank(values)
            sent = [_encoded(call, value) for value in values or ()]
            call.local.detail = [len(each) for each in sent]
    call.require_real(source)
    return _decoded(call, _all_to_all(call, sent, [source]))[0]


def _refusal(sender: int, error: serialization.Unsupported) -> BadInput:
    return BadInput(
        f"it cannot take rank {sender}'s value ({error}); send plain data, tensors and arrays, or allow the "
        "class with torch.serialization.add_safe_globals"
    )


def _encoded(call: CollectiveCall, value: Any) -> bytes:
    try:
        message = serialization.encode(value)
    except serialization.Unsupported as error:
        raise _refusal(call.group.rank, error) from None
    if len(message) > MOST_BYTES:
        raise BadInput(
            f"the value takes {len(message):,} bytes, and the limit is {MOST_BYTES:,}; send large tensors with "
            "the tensor collectives, and clone slices, which would bring their whole storage along"
        )
    return message


def _all_to_all(call: CollectiveCall, messages: list[bytes], senders: list[int]) -> dict[int, bytes]:
    """Send `messages[i]` to rank i. Returns the messages that this rank received, by sender."""
    group = call.group
    if group.size == 1:
        return {0: messages[0]}
    outgoing = messages if group.rank in senders else [b""] * group.size
    sent = [torch.from_numpy(np.frombuffer(bytearray(message), np.uint8)) for message in outgoing]
    shapes = [
        [fingerprint.detail[group.rank] if rank in senders else 0]
        for rank, fingerprint in enumerate(call.fingerprints)
    ]
    received = functional.all_to_all(group, sent, shapes)
    return {rank: part.numpy().tobytes() for rank, part in enumerate(received) if len(part)}


def _decoded(call: CollectiveCall, messages: Mapping[int, bytes]) -> list[Any]:
    """Decode the messages.

    Only a receiver can tell that one holds a forbidden class, so the ranks compare errors again.
    """
    on_gpu = torch.cuda.is_initialized()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    values, error_message = [], ""
    for sender, message in messages.items():
        try:
            values.append(serialization.decode(message, device))
        except Exception as error:
            error_message = message_of(
                _refusal(sender, error) if isinstance(error, serialization.Unsupported) else error
            )
            break
    check_consistent(call.group, Fingerprint(call.local.call, error_message))
    return values
