"""The web application: one port serves the page and every API."""

import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

import gradio as gr
import uvicorn
from fastapi import FastAPI

from modules.api.gradio_cancel import add_cancel_route
from modules.api.guard import Guard, is_loopback
from modules.api.textgen import add_textgen
from modules.ui.page import build_page, page_options
from modules.workspace import Workspace

_SHUTDOWN_SECONDS: Final = 1  # open streams never end by themselves


@dataclass(frozen=True)
class Access:
    """Who may reach the server."""

    address: str = "127.0.0.1"
    name: str | None = None
    logins: list[tuple[str, str]] | None = None

    @property
    def is_public(self) -> bool:
        return not is_loopback(self.address)

    @property
    def names(self) -> list[str]:
        machine = [socket.gethostname(), f"{socket.gethostname()}.local"] if self.is_public else []
        return [*machine, *filter(None, [self.name])]


def build_app(workspace: Workspace, tab: str, access: Access) -> FastAPI:
    # Else Gradio tabulates its monitoring figures with pandas after every event, even with monitoring off.
    os.environ.setdefault("GRADIO_ANALYTICS_CACHE_FREQUENCY", str(sys.maxsize))
    blocks = build_page(workspace, tab)
    with blocks:
        add_textgen(workspace)
    app = FastAPI(openapi_url=None)
    app.add_middleware(Guard, names=access.names, any_address=access.is_public)
    add_cancel_route(app, blocks)
    gr.mount_gradio_app(
        app,
        blocks,
        "/",
        auth=access.logins,
        blocked_paths=[str(workspace.content.data_dir)],
        enable_monitoring=False,
        run_history=False,
        ssr_mode=False,
        mcp_server=False,
        **page_options(workspace),
    )
    return app


def serve(app: FastAPI, listener: socket.socket, on_ready: Callable[[], None] = lambda: None) -> None:
    """Until Ctrl-C."""
    Server(app, on_ready).run([listener])


class Server(uvicorn.Server):
    def __init__(self, app: FastAPI, on_ready: Callable[[], None]) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_SHUTDOWN_SECONDS))
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for connection in list(self.server_state.connections):  # else each open stream ends in a traceback
            connection.transport.close()
        await super().shutdown(sockets)
