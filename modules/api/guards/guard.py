"""One middleware for every route. Any web page can make a browser call localhost, so check who is being asked."""

import ipaddress
from collections.abc import Iterable, Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from modules.api.guards.browser_policy import with_policy
from modules.api.guards.login import Login
from modules.api.guards.size_limit import SizeLimit


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    """Middleware that checks a request's host, origin, size and login.

    `names` are the host names to answer to besides loopback. With `any_address`, bare IP addresses pass too.
    """

    def __init__(
        self,
        app: ASGIApp,
        names: Iterable[str],
        any_address: bool,
        origins: Sequence[str],
        logins: Sequence[tuple[str, str]],
        key: str | None,
    ) -> None:
        # Innermost first. CORS precedes login, as a preflight has none, and login precedes reading a body.
        app = SizeLimit(app)
        if logins or key:
            app = Login(app, logins, key)
        self._app: ASGIApp = CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"]) if origins else app
        self._names = {name.lower() for name in names}
        self._any_address, self._origins = any_address, set(origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and (reason := self._objection(Headers(scope=scope))):
            app = PlainTextResponse(reason, 403) if scope["type"] == "http" else WebSocketClose(1008, reason)
        await app(scope, receive, with_policy(send))

    def _objection(self, headers: Headers) -> str | None:
        host = headers.get("host", "").lower()
        if not self._is_ours(host):
            return "This server does not answer to that Host. Start it with --listen-host NAME to use a name."
        origin = headers.get("origin", f"http://{host}").lower()
        if origin not in (f"http://{host}", f"https://{host}") and self._origins.isdisjoint((origin, "*")):
            return "This server does not answer pages from that Origin. Start it with --cors-origins to allow one."
        return None

    def _is_ours(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            # An address cannot be rebound to us, as a stranger's domain name can.
            return is_loopback(name) or name in self._names or (self._any_address and bool(ipaddress.ip_address(name)))
        except ValueError:
            return False
