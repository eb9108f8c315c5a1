"""Serve the read-only status page. Its script and style come from the package, and it loads nothing from elsewhere."""

import asyncio
import hashlib
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

from aiohttp import web

from oarlock.comm.network import is_loopback
from oarlock.errors import BadInput
from oarlock.federation.coordinator.status import status
from oarlock.federation.report import live, results, sections
from oarlock.federation.transport import web_thread
from oarlock.markup import printable
from oarlock.strict_json import with_nulls

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_REST = 20
"""A page is reused for this many times the CPU time that it took, so viewers cost the coordinator 5% of a core."""


class _Pages:
    """Each run's page, shared by all who view it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._made: dict[str | None, tuple[bytes, float]] = {}

    def of(self, run: str | None) -> bytes:
        with self._lock:
            if run not in self._made or time.monotonic() >= self._made[run][1]:
                start, found = time.thread_time(), status(self._folder, run)
                page = live.html(found, results.title(found)).encode()
                self._made[run] = page, time.monotonic() + _REST * (time.thread_time() - start)
            return self._made[run][0]


def _json(folder: Path, run: str | None) -> dict[str, object]:
    found = status(folder, run)
    found["lines"] = [
        {key: value for key, value in line.items() if key != "silos"}
        if line.get("round", 0) <= found["rounds_done"] - live.DETAILED_ROUNDS
        else line
        for line in found["lines"]
    ]
    return with_nulls(found) | {"name": folder.resolve().name}  # type: ignore[no-any-return]


def _file(name: str) -> str:
    return resources.files(__package__).joinpath(f"page_files/{name}").read_text(encoding="utf-8")


@contextmanager
def served(folder: Path, address: str | None, run: str | None = None) -> Iterator[str]:
    """Serve the page of a run in `folder`, by default the latest on a free loopback port, and yield its URL."""
    host, port = web_thread.split_address(address or "0", "127.0.0.1")
    pages = _Pages(folder)

    async def answer(request: web.Request) -> web.Response:
        # Against DNS rebinding: any web site could otherwise read it, by pointing its name at this machine.
        if is_loopback(host) and not is_loopback(request.url.host or ""):
            raise web.HTTPForbidden
        name, asked = request.match_info["name"], request.query.get("run", run)
        if name == "page.js":
            return web.Response(text=_file(name), content_type="text/javascript", headers=_HEADERS)
        if name == "page.css":
            return web.Response(
                text=sections.style() + _file(name), content_type="text/css", headers=_HEADERS
            )
        if name not in ("", "status.json"):
            raise web.HTTPNotFound
        try:
            if name:
                return web.json_response(await asyncio.to_thread(_json, folder, asked), headers=_HEADERS)
            page = await asyncio.to_thread(pages.of, asked)
        except BadInput as error:
            return web.Response(status=404, text=printable(str(error)), headers=_HEADERS)
        headers = _HEADERS | {"ETag": f'"{hashlib.sha256(page).hexdigest()}"'}
        if request.headers.get("If-None-Match") == headers["ETag"]:
            return web.Response(status=304, headers=headers)
        return web.Response(body=page, content_type="text/html", charset="utf-8", headers=headers)

    app = web.Application()
    app.add_routes([web.get("/{name:.*}", answer)])
    with web_thread.listen(host, port, "choose another --page") as listener:
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
        with web_thread.serving(app, [listener]):
            yield url
