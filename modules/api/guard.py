"""One middleware for every route. Any web page can make a browser call localhost, so check who is being asked."""

import ipaddress
import re
from collections.abc import Iterable
from typing import Final
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

# Gradio would fetch such a URL for whoever asks.
_FETCHES_URL: Final = re.compile(r"/gradio_api/(proxy=|file[=/]\s*[a-z][a-z0-9+.-]*:/)", re.IGNORECASE)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    """`names` are the host names to answer to besides loopback. With `any_address`, bare IP addresses pass too."""

    def __init__(
        self, app: ASGIApp, names: Iterable[str] = (), any_address: bool = False, origins: Iterable[str] = ()
    ) -> None:
        self._app = app
        self._names = {name.lower() for name in names}
        self._any_address, self._origins = any_address, set(origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and (reason := self._objection(Headers(scope=scope), scope["path"])):
            app = PlainTextResponse(reason, 403) if scope["type"] == "http" else WebSocketClose(1008, reason)
        await app(scope, receive, send)

    def _objection(self, headers: Headers, path: str) -> str | None:
        host = headers.get("host", "").lower()
        if not self._is_ours(host):
            return "This server does not answer to that Host. Start it with --listen-host NAME to use a name."
        origin = headers.get("origin", f"http://{host}").lower()
        if origin not in (f"http://{host}", f"https://{host}") and self._origins.isdisjoint((origin, "*")):
            return "This server does not answer pages from that Origin. Start it with --cors-origins to allow one."
        if _FETCHES_URL.match(path):
            return "This server does not fetch URLs."
        return None

    def _is_ours(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            # An address cannot be rebound to us, as a stranger's domain name can.
            return is_loopback(name) or name in self._names or (self._any_address and bool(ipaddress.ip_address(name)))
        except ValueError:
            return False
