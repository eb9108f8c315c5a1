"""Serve the read-only status page. Its three files come from the package, and it loads nothing from elsewhere."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

from aiohttp import web

from oarlock.comm.network import is_loopback
from oarlock.federation.coordinator.status import status
from oarlock.federation.stored import finite
from oarlock.federation.transport import web_thread

_FILES = {
    "": ("index.html", "text/html"),
    "page.js": ("page.js", "text/javascript"),
    "page.css": ("page.css", "text/css"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_DETAILED_ROUNDS = 12


def _view(folder: Path) -> dict[str, object]:
    found = status(folder)
    for line in found["lines"]:
        if line.get("round", 0) <= found["rounds_done"] - _DETAILED_ROUNDS:
            line.pop("silos", None)
    return finite(found) | {"name": folder.resolve().name}  # type: ignore[no-any-return]


@contextmanager
def served(folder: Path, address: str | None) -> Iterator[str]:
    """Serve the page for the run in `folder`, by default on a free loopback port, and yield its URL."""
    host, port = web_thread.split_address(address or "0", "127.0.0.1")

    async def answer(request: web.Request) -> web.Response:
        # Against DNS rebinding: any web site could otherwise read it, by pointing its name at this machine.
        if is_loopback(host) and not is_loopback(request.url.host or ""):
            raise web.HTTPForbidden
        if (name := request.match_info["name"]) == "status.json":
            return web.json_response(await asyncio.to_thread(_view, folder), headers=_HEADERS)
        if name not in _FILES:
            raise web.HTTPNotFound
        content = (
            resources.files("oarlock.federation.coordinator")
            .joinpath(f"page_files/{_FILES[name][0]}")
            .read_bytes()
        )
        return web.Response(body=content, content_type=_FILES[name][1], charset="utf-8", headers=_HEADERS)

    app = web.Application()
    app.add_routes([web.get("/{name:.*}", answer)])
    with web_thread.listen(host, port, "choose another --page") as listener:
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
        with web_thread.serving(app, [listener]):
            yield url
