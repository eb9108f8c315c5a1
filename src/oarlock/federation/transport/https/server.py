"""The coordinator's side of the HTTPS transport, with mutual TLS. A silo is identified by its certificate alone."""

import asyncio
import contextlib
import ipaddress
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from aiohttp import web

from oarlock.errors import OarlockError
from oarlock.federation.coordinator.auth import Authenticator
from oarlock.federation.protocol import PROTOCOL, Refused
from oarlock.federation.transport import chunks
from oarlock.federation.transport.framing import (
    CHUNK_SECONDS,
    ENROL_BYTES,
    IDLE_SECONDS,
    MESSAGE_BYTES,
    MESSAGE_SECONDS,
    POLL_SECONDS,
    PREFIX,
    PROMPT,
    SESSION,
    STATUS,
    parse_json,
)

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
EXPIRY_SECONDS = 60.0
_CHUNK = PREFIX + r"{kind}/{digest:[0-9a-f]{64}}/{chunk:\d{1,9}}"


def _reply(content: Any, status: int = 200) -> web.Response:
    return web.Response(text=json.dumps(content), status=status, content_type="application/json")


async def _message(request: web.Request, most: int) -> Any:
    if request.content_length is None or request.content_length > most:
        raise Refused("invalid", f"a message must state its length, and have {most:,} bytes at most")
    async with asyncio.timeout(MESSAGE_SECONDS):
        return parse_json(await request.content.readexactly(request.content_length))


def _certificate(request: web.Request) -> Any:
    tls = request.get_extra_info("ssl_object")
    if tls is None:
        raise ConnectionResetError
    return tls.getpeercert(binary_form=True)


def _address(request: web.Request) -> str | None:
    """The peer's IP address. A socket that serves both families gives IPv4 ones as IPv6."""
    if not request.remote:
        return None
    address = ipaddress.ip_address(request.remote)
    return str(getattr(address, "ipv4_mapped", None) or address)


class Routes:
    """The aiohttp application that maps HTTP requests to the coordinator's `Service`."""

    def __init__(self, auth: Authenticator) -> None:
        self._auth, self._service = auth, auth.service
        self._news = asyncio.Event()
        self._deadlines: dict[Any, float] = {}
        self.app = web.Application(middlewares=[self._guarded], handler_args={"auto_decompress": False})
        self.app.add_routes(
            [
                web.post(PREFIX + "enrol", self._enrol),
                web.post(PREFIX + "prolong", self._prolong),
                web.post(PREFIX + "{request}", self._ask),
                web.get(_CHUNK.replace("{kind}", "models"), self._send_chunk, allow_head=False),
                web.put(_CHUNK.replace("{kind}", "updates"), self._receive_chunk),
                web.route("*", "/{path:.*}", self._unknown),
            ]
        )

    @contextlib.asynccontextmanager
    async def background_tasks(self, server: web.Server) -> AsyncIterator[None]:
        """While the server runs, wake long polls on new instructions, drop idle connections, and watch for expiry."""
        loop = asyncio.get_running_loop()
        self._service.listeners.append(listener := lambda: loop.call_soon_threadsafe(self._wake))
        tasks = [
            loop.create_task(each) for each in (self._drop_idle_connections(server), self._watch_expiry())
        ]
        try:
            yield
        finally:
            self._service.listeners.remove(listener)
            for task in tasks:
                task.cancel()

    async def _watch_expiry(self) -> None:
        while True:
            await asyncio.to_thread(self._auth.log_expired)
            await asyncio.sleep(EXPIRY_SECONDS)

    def _wake(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    async def _drop_idle_connections(self, server: web.Server) -> None:
        """aiohttp itself would wait for ever for a request's first line."""
        while True:
            await asyncio.sleep(IDLE_SECONDS / 6)
            now = time.monotonic()
            self._deadlines = {
                connection: self._deadlines.get(connection, now + IDLE_SECONDS)
                for connection in server.connections
            }
            for connection, deadline in self._deadlines.items():
                if now > deadline and connection.transport:
                    connection.transport.abort()

    @web.middleware
    async def _guarded(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._deadlines[request.protocol] = time.monotonic() + CHUNK_SECONDS
        try:
            return await handler(request)
        except (TimeoutError, ConnectionError, asyncio.IncompleteReadError):
            refusal = {"reason": "again", "error": "the request did not arrive in full in time"}
        except (OSError, OarlockError) as error:
            tls = request.get_extra_info("ssl_object")
            refusal = self._auth.refusal_for(error, tls and _certificate(request), _address(request))
        finally:
            self._deadlines[request.protocol] = time.monotonic() + IDLE_SECONDS
        return _reply(refusal, STATUS[refusal["reason"]])

    def _sender(self, request: web.Request) -> tuple[str, str]:
        silo = self._auth.identify(_certificate(request), _address(request))
        return silo, request.headers.get(SESSION, "")

    async def _unknown(self, request: web.Request) -> web.Response:
        raise Refused(
            "invalid",
            f"this coordinator speaks protocol {PROTOCOL}; use one version of Oarlock on both sides",
        )

    async def _enrol(self, request: web.Request) -> web.Response:
        content = await _message(request, ENROL_BYTES)
        return _reply(await asyncio.to_thread(self._auth.enrol, content, _address(request)))

    async def _prolong(self, request: web.Request) -> web.Response:
        return _reply(await asyncio.to_thread(self._auth.prolong, _certificate(request)))

    async def _ask(self, request: web.Request) -> web.Response:
        """Answer a JSON request.

        A "wait" instruction is long-polled: held until there is news, or for `POLL_SECONDS`.
        """
        sender, name = self._sender(request), request.match_info["request"]
        content = await _message(request, MESSAGE_BYTES)
        if name not in PROMPT:
            return _reply(await asyncio.to_thread(self._service.answer, *sender, name, content))
        news = self._news
        if (answer := self._service.answer(*sender, name, content)).get("do") == "wait":
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(news.wait(), POLL_SECONDS)
                answer = self._service.answer(*self._sender(request), name, content)
        return _reply(answer)

    async def _send_chunk(self, request: web.Request) -> web.StreamResponse:
        place = request.match_info["digest"], int(request.match_info["chunk"])
        path, offset, length = self._service.chunk_to_send(*self._sender(request), *place)
        response = web.StreamResponse(headers={"Content-Length": str(length)})
        for data in chunks.read_range(path, offset, length):
            await response.prepare(request)
            await response.write(data)
        await response.write_eof()
        return response

    async def _receive_chunk(self, request: web.Request) -> web.Response:
        place = request.match_info["digest"], int(request.match_info["chunk"])
        writer = self._service.chunk_to_receive(*self._sender(request), *place)
        async for data in request.content.iter_any():
            writer.write(data)
        writer.finish()
        return _reply({})
