"""The web application: one port serves the page and every API."""

import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi_offline import FastAPIOffline

from modules.api.errors import add_error_handlers
from modules.api.guards.guard import Guard, is_loopback
from modules.api.registry import ROUTES
from modules.api.request_tracker import RequestTracker
from modules.workspace.workspace import Workspace

_SHUTDOWN_SECONDS: Final = 1  # open streams never end by themselves


@dataclass(frozen=True)
class Access:
    """Who may reach the server."""

    address: str = "127.0.0.1"
    name: str | None = None
    logins: list[tuple[str, str]] | None = None
    key: str | None = None
    origins: Sequence[str] = ()

    @property
    def is_public(self) -> bool:
        return not is_loopback(self.address)

    @property
    def names(self) -> list[str]:
        machine = [socket.gethostname(), f"{socket.gethostname()}.local"] if self.is_public else []
        return [*machine, *filter(None, [self.name])]


def build_app(workspace: Workspace, tab: str | None, access: Access) -> FastAPI:
    """Build the application with its APIs and guards, and with the page if there is a `tab` to open on."""
    app: FastAPI = FastAPIOffline(title="Tokenloom", redoc_url=None, swagger_ui_parameters={"validatorUrl": None})
    tracker = RequestTracker(workspace.host)
    for routes in ROUTES:
        app.include_router(routes(workspace, tracker))
    add_error_handlers(app)

    @app.api_route("/v1/{path:path}", methods=["GET", "POST"], include_in_schema=False)
    async def unknown(request: Request) -> None:
        raise HTTPException(404, f"There is no {request.method} {request.url.path}. /docs lists what there is.")

    if tab:
        from modules.ui.gradio_adapter.mounting import mount_page  # Gradio takes seconds to import

        mount_page(app, workspace, tab)
    # The last one added is the first to see a request.
    app.add_middleware(Guard, access.names, access.is_public, access.origins, access.logins or (), access.key)
    return app


class Server(uvicorn.Server):
    """uvicorn's server, with a callback for when it is ready, and a quiet shutdown."""

    def __init__(
        self, app: FastAPI, on_ready: Callable[[], None], certificate: Path | None = None, key: Path | None = None
    ) -> None:
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_SHUTDOWN_SECONDS)
        config.ssl_certfile, config.ssl_keyfile = certificate, key
        super().__init__(config)
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for connection in list(self.server_state.connections):  # else each open stream ends in a traceback
            connection.transport.close()
        await super().shutdown(sockets)
