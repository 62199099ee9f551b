"""One login for every route: the page, Gradio's own routes, the WebSocket and the APIs. Only /health is open."""

import asyncio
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
from modules.api.guards.throttle import LONGEST_DELAY, Throttle

_COOKIE: Final = "tokenloom"
_LONGEST_FORM: Final = 4096


class Login:
    """Middleware that asks for the API key or a password.

    A program sends the key or a password as a bearer token. A browser asks its user for either.
    """

    def __init__(self, app: ASGIApp, logins: Sequence[tuple[str, str]], key: str | None) -> None:
        self._app, self._logins, self._key = app, logins, key
        self._session, self._throttle = secrets.token_urlsafe(32), Throttle()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (scope["method"], scope["path"]) == ("POST", "/login"):
            app = await self._log_in(Request(scope, receive))
        elif scope["type"] != "lifespan" and scope["path"] != "/health":
            connection = HTTPConnection(scope)
            has_session = _same(connection.cookies.get(_COOKIE, ""), self._session)
            if not has_session and (refusal := await self._verify(connection, *_credentials(connection))):
                app = refusal if scope["type"] == "http" else WebSocketClose(1008)
        await app(scope, receive, send)

    async def _log_in(self, request: Request) -> Response:
        """Answer a login form, which is how `gradio_client` logs in."""
        form = parse_qs((await anext(request.stream()))[:_LONGEST_FORM].decode(errors="replace"))
        if refusal := await self._verify(request, form.get("username", [""])[0], form.get("password", [""])[0]):
            return refusal
        response = JSONResponse({"success": True})
        response.set_cookie(_COOKIE, self._session, httponly=True, samesite="strict")
        return response

    async def _verify(self, connection: HTTPConnection, user: str | None, password: str) -> Response | None:
        """Return the refusal, or None for a right password."""
        if not password:  # not a guess: a browser's first request has none
            return _refusal()
        known = [secret for name, secret in self._logins if user in (None, name)]
        is_right = any(_same(password, secret) for secret in [*known, self._key] if secret)
        delay = self._throttle.attempt(connection.client.host if connection.client else "", is_right)
        if delay is None:
            return _too_many_attempts()
        await asyncio.sleep(delay)
        return None if is_right else _refusal()


def _credentials(connection: HTTPConnection) -> tuple[str | None, str]:
    """Return the user, if one is named, and the password or key."""
    scheme, _, credentials = connection.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return b64decode(credentials).decode().partition(":")[::2]
    return None, credentials.strip() if scheme.lower() == "bearer" else connection.headers.get("x-api-key", "")


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


def _refusal() -> Response:
    body = error_body("This server needs its API key or a login.", "invalid_request_error", code="invalid_api_key")
    return JSONResponse(body, 401, {"WWW-Authenticate": 'Basic realm="Tokenloom", charset="UTF-8"'})


def _too_many_attempts() -> Response:
    message = "Too many wrong passwords or keys came from this address. Try again in a few seconds."
    body = error_body(message, "rate_limit_error", code="rate_limit_exceeded")
    return JSONResponse(body, 429, {"Retry-After": str(LONGEST_DELAY)})
