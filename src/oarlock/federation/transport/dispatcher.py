"""The coordinator's side of a wire that carries whole frames. It answers them off the wire's own thread."""

import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from oarlock.errors import OarlockError
from oarlock.federation.coordinator.auth import Reception
from oarlock.federation.transport import chunks, framing

_CHUNK = re.compile(r"(models|updates)/([0-9a-f]{64})/(\d{1,9})")
# Each worker may hold a chunk or be checking an update, so their number bounds the memory.
_WORKERS, _MOST_HELD = 8, 4096


@dataclass(frozen=True)
class Call:
    certificate: bytes | None
    """In DER. The wire vouches that the caller holds its key."""
    session: str
    request: str
    read: Callable[[], bytes]
    """Gives the request's frame. It may be slow, as may `reply`."""
    reply: Callable[[bytes], None]


class Switchboard:
    def __init__(self, reception: Reception) -> None:
        self._reception, self._desk = reception, reception.desk
        self._slow = ThreadPoolExecutor(_WORKERS, "oarlock-answer")
        self._prompt = ThreadPoolExecutor(_MOST_HELD, "oarlock-order")
        self._news, self._guard, self._is_open = threading.Event(), threading.Lock(), True
        self._desk.listeners.append(self._wake)

    def take(self, call: Call) -> None:
        with self._guard:
            if self._is_open:
                (self._prompt if call.request in framing.PROMPT else self._slow).submit(self._attend, call)

    def close(self) -> None:
        """Answers that are under way still go out: the last silo's leave is what ends a run."""
        with self._guard:
            self._is_open = False
        self._desk.listeners.remove(self._wake)
        self._wake()
        for pool in (self._prompt, self._slow):
            pool.shutdown(cancel_futures=True)

    def _wake(self) -> None:
        with self._guard:
            news, self._news = self._news, threading.Event()
        news.set()

    def _attend(self, call: Call) -> None:
        try:
            answer, payload = self._answer(call)
            frame = framing.packed({"answer": answer}, payload)
        except (OSError, OarlockError) as error:
            frame = framing.packed(self._reception.refusal_for(error))
        except Exception:
            logging.getLogger(__name__).exception("the coordinator could not answer %r", call.request)
            frame = framing.packed(
                {"reason": "again", "error": "the coordinator failed, and its output says why"}
            )
        call.reply(frame)

    def _sender(self, call: Call) -> tuple[str, str]:
        return self._reception.roster.identify(call.certificate), call.session

    def _answer(self, call: Call) -> tuple[dict[str, Any], bytes]:
        if call.request == "enrol":
            return self._reception.enrol(framing.unpacked(call.read())[0]), b""
        sender = self._sender(call)
        content, payload = framing.unpacked(call.read())
        if call.request == "prolong":
            return self._reception.prolong(call.certificate), b""
        if chunk := _CHUNK.fullmatch(call.request):
            if chunk[1] == "models":
                return {}, b"".join(
                    chunks.pieces(*self._desk.chunk_to_send(*sender, chunk[2], int(chunk[3])))
                )
            writer = self._desk.chunk_to_receive(*sender, chunk[2], int(chunk[3]))
            writer.write(payload)
            writer.finish()
            return {}, b""
        news = self._news
        answer = self._desk.answer(*sender, call.request, content)
        is_held = call.request == "order" and answer.get("do") == "wait" and self._is_open
        if is_held and news.wait(framing.POLL_SECONDS):
            answer = self._desk.answer(*self._sender(call), call.request, content)
        return answer, b""
