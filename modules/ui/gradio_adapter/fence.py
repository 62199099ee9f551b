"""Gradio without its ways to fetch a URL or take a file for a visitor."""

import re
from typing import Any, Final

import gradio as gr
from gradio_client.utils import is_http_url_like, traverse
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from modules.core.limits import require_shallow
from modules.errors import InputError

NO_FETCHING: Final = "This server does not fetch URLs."

_PREFIX: Final = "/gradio_api/"
# An allow-list, so that a route which a later Gradio adds is closed.
_EVENTS: Final = r"(api|app_id|call|cancel|component_server|heartbeat|info|openapi\.json|queue|reset|run)(/|$)"
_FILES: Final = r"(custom_component|stream|upload|upload_progress)(/|$)|file[=/]"
_FETCHES_URL: Final = re.compile(r"proxy=|file[=/]\s*[a-z][a-z0-9+.-]+:/", re.IGNORECASE)


class GradioRoutes:
    """Middleware that refuses the Gradio routes that the page does not need. Only extensions need its file routes."""

    def __init__(self, app: ASGIApp, with_files: bool) -> None:
        self._app, self._open = app, re.compile(f"{_EVENTS}|{_FILES}" if with_files else _EVENTS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"].startswith(_PREFIX):
            if _FETCHES_URL.match(route := scope["path"].removeprefix(_PREFIX)):
                app = PlainTextResponse(NO_FETCHING, 403)
            elif not self._open.match(route):
                app = PlainTextResponse("This server does not offer that part of Gradio.", 403)
        await app(scope, receive, send)


class FencedBlocks(gr.Blocks):  # type: ignore[misc]
    """Blocks that refuse a remote file in an event's arguments, which Gradio would download before our code runs."""

    async def preprocess_data(self, block_fn: Any, inputs: list[Any], *rest: Any, **options: Any) -> Any:
        try:
            require_shallow("The request", inputs)
        except InputError as error:
            raise refusal(str(error)) from None
        traverse(inputs, _refuse_url, _names_a_url)
        left_out = [None] * (len(block_fn.inputs) - len(inputs))  # the function then says what it needs
        return await super().preprocess_data(block_fn, inputs + left_out, *rest, **options)


def refusal(message: str) -> Any:
    return gr.Error(message, print_exception=False)


def _names_a_url(value: object) -> bool:
    return isinstance(value, dict) and is_http_url_like(value.get("path"))


def _refuse_url(_: object) -> None:
    raise refusal(NO_FETCHING)
