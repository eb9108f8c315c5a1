"""Serve an aiohttp application from a background thread."""

import asyncio
import logging
import socket
import ssl
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext

from aiohttp import web
from aiohttp.http import HttpProcessingError

from oarlock.errors import BadInput


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Anyone can send a malformed request or drop a connection, and that is not worth a traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], ConnectionError | HttpProcessingError))


_log = logging.getLogger(__name__)
_log.addFilter(_is_our_fault)


def split_address(address: str, default_host: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]") or default_host, int(port)


def listen(host: str, port: int, advice: str) -> socket.socket:
    """Open a listening socket. An empty host means every interface. `advice` goes into the error if that fails."""
    both = not host and socket.has_dualstack_ipv6()
    try:
        family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, dualstack_ipv6=both, backlog=1024)
    except (OSError, OverflowError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise BadInput(
            f"cannot listen on {host or 'port'}{':' if host else ' '}{port}: {reason}; {advice}"
        ) from None


@contextmanager
def serving(
    app: web.Application,
    listeners: Sequence[socket.socket],
    tls: ssl.SSLContext | None = None,
    meanwhile: Callable[[web.Server], AbstractAsyncContextManager[None]] = lambda _: nullcontext(),
) -> Iterator[None]:
    """Serve `app` until the block ends. `meanwhile` is entered on the server's event loop for as long as it serves."""
    started: Future[Callable[[], object]] = Future()

    async def serve() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        # Each thread may be checking an update, so their number bounds the memory.
        loop.set_default_executor(ThreadPoolExecutor(4))
        runner = web.AppRunner(app, access_log=None, logger=_log, shutdown_timeout=0.5)
        try:
            await runner.setup()
            assert runner.server
            async with meanwhile(runner.server):
                for listener in listeners:
                    await web.SockSite(runner, listener, ssl_context=tls, backlog=1024).start()
                started.set_result(lambda: loop.call_soon_threadsafe(stop.set))
                await stop.wait()
        except Exception as error:
            started.set_exception(error)
        finally:
            await runner.cleanup()

    thread = threading.Thread(target=lambda: asyncio.run(serve()), name="oarlock-web", daemon=True)
    thread.start()
    stop = started.result()
    try:
        yield
    finally:
        stop()
        thread.join()
