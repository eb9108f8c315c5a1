"""The connection between an agent and the rendezvous server: newline-delimited JSON over TCP, with heartbeats."""

import contextlib
import json
import select
import socket
import threading
import time
from typing import Any

PROTOCOL = 1
BEAT_SECONDS, _SUSPENDED_SECONDS = 0.5, 3.0
_MOST_BYTES = 4 << 20
Message = dict[str, Any]


class JsonConnection:
    """Sends and receives messages, which are dicts with a "kind". It raises no network errors: poll `is_lost`."""

    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(2)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._buffer, self._sending = connected, b"", threading.Lock()
        self.local_address: str = connected.getsockname()[0]
        self.peer_address: str = connected.getpeername()[0]
        self.heard_at, self.is_open = time.monotonic(), True
        self._asked_at = self.heard_at

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, kind: str, **content: Any) -> None:
        """Send a message, from any thread. A failure shows later, in `is_lost`."""
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(json.dumps({"kind": kind, **content}).encode() + b"\n")

    def receive(self, seconds: float = 0) -> list[Message]:
        """Return the messages that have arrived, without heartbeats, waiting up to `seconds` for data.

        Anything that is not this protocol marks the connection as closed.
        """
        messages = []
        try:
            while self.is_open and select.select([self], [], [], seconds)[0]:
                data, seconds, self.heard_at = self._socket.recv(1 << 16), 0, time.monotonic()
                *complete, self._buffer = (self._buffer + data).split(b"\n")
                messages += [message for message in map(json.loads, complete) if message["kind"] != "beat"]
                self.is_open = bool(data) and len(self._buffer) < _MOST_BYTES
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            self.is_open = False
        return messages

    def is_lost(self, heartbeat_timeout: float) -> bool:
        """Whether the connection is closed, or has been silent for `heartbeat_timeout` seconds.

        Call it often: a long gap between calls is taken to mean that this process was suspended, and does not
        count.
        """
        now = time.monotonic()
        if now - self._asked_at > _SUSPENDED_SECONDS:
            self.heard_at = now
        self._asked_at = now
        return not self.is_open or now - self.heard_at > heartbeat_timeout

    def start_heartbeat(self) -> None:
        def beat() -> None:
            while self.is_open:
                self.send("beat")
                time.sleep(BEAT_SECONDS)

        threading.Thread(target=beat, name="oarlock-beat", daemon=True).start()

    def close(self) -> None:
        self.is_open = False
        with self._sending:
            # Forked ranks hold copies of the socket, which closing alone would leave open.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
