"""Refuse a request that is too large before anything parses it, whichever route it is for."""

from collections import deque
from typing import Final

from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modules.api.errors import error_body
from modules.core.limits import (
    LARGEST_FILE,
    LARGEST_REQUEST,
    MOST_REQUEST_VALUES,
    json_values,
    require_at_most,
    require_size,
)
from modules.errors import InputError

_UPLOADS: Final = ("/page/", "/gradio_api/upload")


class SizeLimit:
    def __init__(self, app: ASGIApp) -> None:
        self._app, self._uploads = app, RequestBodyLimitMiddleware(app, LARGEST_FILE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            declared = int(Headers(scope=scope).get("content-length", 0))
            try:
                if scope["path"].startswith(_UPLOADS):
                    require_size("The file", declared)
                    app = self._uploads
                else:
                    require_size("The request", declared, LARGEST_REQUEST)
                    receive = await _read_ahead(receive)
            except InputError as error:
                app = JSONResponse(error_body(str(error), "invalid_request_error"), 413)
        await app(scope, receive, send)


async def _read_ahead(receive: Receive) -> Receive:
    """Read the body before the route does, which would read all of it anyway."""
    messages: deque[Message] = deque()
    size = values = 0
    while not messages or messages[-1].get("more_body"):
        messages.append(await receive())
        chunk = messages[-1].get("body", b"")
        require_size("The request", size := size + len(chunk), LARGEST_REQUEST)
        require_at_most("The request", values := values + json_values(chunk), MOST_REQUEST_VALUES, "values")

    async def replay() -> Message:
        return messages.popleft() if messages else await receive()

    return replay
