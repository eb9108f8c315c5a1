"""The coordinator's side of MQTT and MPI: route each frame to the service, in a thread pool."""

import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from oarlock.errors import OarlockError
from oarlock.federation.coordinator.auth import Authenticator
from oarlock.federation.transport import chunks, framing

_CHUNK = re.compile(r"(models|updates)/([0-9a-f]{64})/(\d{1,9})")
# Each worker may hold a chunk or be checking an update, so their number bounds the memory.
_WORKERS, _MOST_HELD = 8, 4096


@dataclass(frozen=True)
class RpcCall:
    """One request, as a transport hands it to the `Dispatcher`."""

    certificate: bytes | None
    """The caller's certificate, in DER. The transport has verified that the caller holds its key."""
    session: str
    request: str
    read: Callable[[], bytes]
    """Returns the request's frame. It may be slow, as may `reply`."""
    reply: Callable[[bytes], None]


class Dispatcher:
    """Answers calls off the transport's thread.

    Long polls and heartbeats have their own pool, so no upload delays them.
    """

    def __init__(self, auth: Authenticator) -> None:
        self._auth, self._service = auth, auth.service
        self._slow = ThreadPoolExecutor(_WORKERS, "oarlock-answer")
        self._prompt = ThreadPoolExecutor(_MOST_HELD, "oarlock-order")
        self._news, self._guard, self._is_open = threading.Event(), threading.Lock(), True
        self._service.listeners.append(self._wake)

    def take(self, call: RpcCall) -> None:
        """Queue a call, without blocking."""
        with self._guard:
            if self._is_open:
                (self._prompt if call.request in framing.PROMPT else self._slow).submit(self._handle, call)

    def close(self) -> None:
        """Stop taking calls.

        Answers that are under way still go out, since the last silo's "leave" is what ends a run.
        """
        with self._guard:
            self._is_open = False
        self._service.listeners.remove(self._wake)
        self._wake()
        for pool in (self._prompt, self._slow):
            pool.shutdown(cancel_futures=True)

    def _wake(self) -> None:
        with self._guard:
            news, self._news = self._news, threading.Event()
        news.set()

    def _handle(self, call: RpcCall) -> None:
        try:
            answer, payload = self._answer(call)
            frame = framing.encode_frame({"answer": answer}, payload)
        except (OSError, OarlockError) as error:
            frame = framing.encode_frame(self._auth.refusal_for(error, call.certificate))
        except Exception:
            logging.getLogger(__name__).exception("the coordinator could not answer %r", call.request)
            frame = framing.encode_frame(
                {"reason": "again", "error": "the coordinator failed, and its output says why"}
            )
        call.reply(frame)

    def _sender(self, call: RpcCall) -> tuple[str, str]:
        return self._auth.identify(call.certificate), call.session

    def _answer(self, call: RpcCall) -> tuple[dict[str, Any], bytes]:
        if call.request == "enrol":
            return self._auth.enrol(framing.decode_frame(call.read())[0]), b""
        sender = self._sender(call)
        content, payload = framing.decode_frame(call.read())
        if call.request == "prolong":
            return self._auth.prolong(call.certificate), b""
        if chunk := _CHUNK.fullmatch(call.request):
            if chunk[1] == "models":
                return {}, b"".join(
                    chunks.read_range(*self._service.chunk_to_send(*sender, chunk[2], int(chunk[3])))
                )
            writer = self._service.chunk_to_receive(*sender, chunk[2], int(chunk[3]))
            writer.write(payload)
            writer.finish()
            return {}, b""
        news = self._news
        answer = self._service.answer(*sender, call.request, content)
        is_held = call.request == "order" and answer.get("do") == "wait" and self._is_open
        if is_held and news.wait(framing.POLL_SECONDS):
            answer = self._service.answer(*self._sender(call), call.request, content)
        return answer, b""
