"""What both ends of every transport agree on: the limits and timeouts of requests, and the frame format.

A frame is a 4-byte big-endian length, that many bytes of JSON, and then an optional binary payload. HTTPS needs no
frames; its route prefix, session header and status codes are at the end.
"""

import json
from typing import Any

from oarlock.federation.protocol import PROTOCOL, Refused

ENROL_BYTES, MESSAGE_BYTES = 16 << 10, 32 << 20
POLL_SECONDS, MESSAGE_SECONDS, CHUNK_SECONDS = 10.0, 60.0, 300.0
PROMPT = ("order", "heartbeat")
"""Requests that touch no file, and so never queue behind one that does."""
_BRIEF = (*PROMPT, "enrol", "prolong", "plan", "join", "score", "refuse", "leave")


def timeout_for(request: str) -> float:
    """Seconds to wait for a reply.

    Some take long: that to an "offer" comes only once the full update has been checked.
    """
    return MESSAGE_SECONDS if request in _BRIEF else CHUNK_SECONDS


def parse_json(text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Refused("invalid", "the message is not JSON") from None


def encode_frame(content: Any, payload: bytes = b"") -> bytes:
    return frame_around(json.dumps(content).encode(), payload)


def frame_around(text: bytes, payload: bytes) -> bytes:
    return b"".join([len(text).to_bytes(4, "big"), text, payload])


def decode_frame(frame: bytes) -> tuple[Any, bytes]:
    end = 4 + int.from_bytes(frame[:4], "big")
    return parse_json(frame[4:end]), frame[end:]


PREFIX = f"/v{PROTOCOL}/"
SESSION = "Oarlock-Session"
STATUS = {"denied": 403, "invalid": 400, "rejoin": 409, "stale": 409, "update": 422, "again": 503}
IDLE_SECONDS = 60.0
