"""One login for every route: the page, Gradio's own routes, the WebSocket and the APIs. Only /health is open."""

import hmac
import secrets
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from typing import Final
from urllib.parse import parse_qs

from starlette.requests import HTTPConnection, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from modules.api.errors import error_body

_COOKIE: Final = "tokenloom"
_LONGEST_FORM: Final = 4096


class Login:
    """A program sends the key or a password as a bearer token. A browser asks its user for either."""

    def __init__(self, app: ASGIApp, logins: Sequence[tuple[str, str]], key: str | None) -> None:
        self._app, self._logins, self._key = app, logins, key
        self._session = secrets.token_urlsafe(32)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (scope["method"], scope["path"]) == ("POST", "/login"):
            app = await self._log_in(Request(scope, receive))
        elif scope["type"] != "lifespan" and scope["path"] != "/health" and not self._knows(HTTPConnection(scope)):
            app = _refusal() if scope["type"] == "http" else WebSocketClose(1008)
        await app(scope, receive, send)

    async def _log_in(self, request: Request) -> Response:
        """This is how `gradio_client` logs in."""
        form = parse_qs((await anext(request.stream()))[:_LONGEST_FORM].decode(errors="replace"))
        if not self._accepts(form.get("username", [""])[0], form.get("password", [""])[0]):
            return _refusal()
        response = JSONResponse({"success": True})
        response.set_cookie(_COOKIE, self._session, httponly=True, samesite="strict")
        return response

    def _knows(self, connection: HTTPConnection) -> bool:
        scheme, _, credentials = connection.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "basic":
            with suppress(ValueError):
                return self._accepts(*b64decode(credentials).decode().partition(":")[::2])
        key = credentials.strip() if scheme.lower() == "bearer" else connection.headers.get("x-api-key", "")
        return self._accepts(None, key) or _same(connection.cookies.get(_COOKIE, ""), self._session)

    def _accepts(self, user: str | None, password: str) -> bool:
        known = [secret for name, secret in self._logins if user in (None, name)]
        return any(_same(password, secret) for secret in [*known, self._key] if secret)


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


def _refusal() -> Response:
    body = error_body("This server needs its API key or a login.", "invalid_request_error", code="invalid_api_key")
    return JSONResponse(body, 401, {"WWW-Authenticate": 'Basic realm="Tokenloom", charset="UTF-8"'})
